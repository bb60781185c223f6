// The convolution on CUDA: packs the weight, starts the kernel that Python named, and for the
// weight gradient adds up the partial sums in a fixed order.
#include <cstdio>

#include "cuda/chunks.cuh"
#include "cuda/means.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;

// mma.sync leaves a thread two adjacent columns of every eight. With the weight's rows in this
// order, four such pairs are eight adjacent channels.
__device__ __forceinline__ int interleaved_channel(int row) {
  return (row & 32) + (row & 6) * 4 + (row & 24) / 4 + (row & 1);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    pack_weight_kernel(const Weight weight, const PackedWeight packed, const bool interleave) {
  constexpr int kLanes = kPieceBytes / sizeof(T);
  const int index = blockIdx.x * kThreads + threadIdx.x, chunk = blockIdx.y, out_block = blockIdx.z;
  const int piece = index % kChunkPieces, tap = index / kChunkPieces % weight.taps;
  const int row = index / kChunkPieces / weight.taps;
  const int out = out_block * kBlockOutputs + (interleave ? interleaved_channel(row) : row);
  Pack<T, kLanes> values;
  OSLO_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const int in = (chunk * kChunkPieces + piece) * kLanes + i;
    const bool exists = out < weight.out_channels && in < weight.in_channels;
    float value =
        exists ? load_parameter<T>(weight.data, weight.dtype, weight.offset(out, in, tap)) : 0;
#if OSLO_HAS_MMA
    if (sizeof(T) == 4) value = bit_cast<float>(ptx::round_to_tf32(bit_cast<uint32_t>(value)));
#endif
    values.lane[i] = narrow<T>(value);
  }
  char* block = packed.block(packed.index(out_block, chunk, tap));
  *reinterpret_cast<Pack<T, kLanes>*>(block + piece_address(0, row, piece)) = values;
}

PackedWeight pack_weight(Dtype dtype, const ConvStep& step, bool interleave,
                         const Context& context) {
  PackedWeight packed{};
  visit_tensor_core(dtype, [&](auto element) {
    using T = decltype(element);
    require_whole_pieces<T>(step.x);
    packed.out_blocks = ceil_div(step.out.channels, kBlockOutputs);
    packed.chunks = ceil_div(step.x.channels, int(kChunkBytes / sizeof(T)));
    packed.taps = step.weight.taps;
    packed.data = static_cast<char*>(context.scratch(size_t(packed.blocks()) * kWeightBlockBytes));
    const dim3 blocks(kBlockOutputs * kChunkPieces / kThreads * packed.taps, packed.chunks,
                      packed.out_blocks);
    launch(pack_weight_kernel<T>, blocks, kThreads, 0, context, step.weight, packed, interleave);
  });
  return packed;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_up_kernel(const PartialSums sums, const Weight grad) {
  using Wide = Accumulator<T>;
  const int index = blockIdx.y * kThreads + threadIdx.x, out = blockIdx.x;
  const int tap = index % grad.taps, in = index / grad.taps;
  if (in >= grad.in_channels) return;
  Wide total = 0;
#pragma unroll 12
  for (int split = 0; split < sums.splits; ++split)
    total += __ldg(sums.row<Wide>(split, tap, out) + in);
  store_parameter<T>(grad.data, grad.dtype, grad.offset(out, in, tap), total);
}

// "hopper", or "hopper:<tile rows>:<halo stages>:<weight stages>".
bool is_hopper(const std::string& kernel) {
  return OSLO_WITH_HOPPER && kernel.rfind("hopper", 0) == 0;
}

// True of the input gradient of a strided 1x1 convolution alone, which the Hopper kernel leaves
// out.
bool has_empty_plane_pair(const Pass& pass) {
  return std::any_of(pass.taps, pass.taps + pass.target_planes * pass.source_planes,
                     [](const auto& taps) { return *std::max_element(taps, taps + kWindow) < 0; });
}

}  // namespace

GradLaunch plan_weight_grad(const WeightGradArgs& args, int outs, int ins, int blocks_per_sm,
                            int shares, const Context& context) {
  const Weight& grad = args.step.grad_weight;
  const Pass& pass = args.step.pass;
  const int64_t tiles = int64_t{args.step.x.batch} * pass.tiles;
  require(tiles < 1 << 28, "the signal is too large for one launch: split the batch");
  const int jobs = pass.source_planes * pass.target_planes * ceil_div(grad.out_channels, outs) *
                   ceil_div(grad.in_channels, ins);
  const int splits = std::clamp(multiprocessors(context) * blocks_per_sm / jobs, 1, int(tiles));
  PartialSums sums{nullptr, splits * shares, grad.taps, grad.out_channels,
                   ceil_div(grad.in_channels, 2) * 2};
  const size_t bytes = args.dtype == Dtype::float64 ? 8 : 4;
  sums.data = context.scratch(bytes * sums.splits * sums.taps * sums.out_channels * sums.pitch);
  return {dim3(jobs, splits), sums};
}

template <>
void run<Backend::cuda>(const ConvArgs& given, const Context& context) {
  ConvArgs args = given;
  for (ConvStep& step : args.steps)
    step.mean_rows = mean_rows(args.dtype, step.x, step.pass.means, context);
  if (args.kernel == "general") {
    for (const ConvStep& step : args.steps) conv_general(args.dtype, step, context);
  } else if (args.kernel == "mma" || has_empty_plane_pair(args.steps[0].pass)) {
    const PackedWeight packed = pack_weight(args.dtype, args.steps[0], true, context);
    for (const ConvStep& step : args.steps) conv_mma(args.dtype, step, packed, context);
  } else {
    require(is_hopper(args.kernel), "this build has no such kernel");
#if OSLO_WITH_HOPPER
    HopperShape shape{};
    sscanf(args.kernel.c_str(), "hopper:%d:%d:%d", &shape.tile_rows, &shape.halo_stages,
           &shape.weight_stages);
    const PackedWeight packed = pack_weight(args.dtype, args.steps[0], false, context);
    for (const ConvStep& step : args.steps) conv_hopper(args.dtype, step, packed, shape, context);
#endif
  }
}

template <>
void run<Backend::cuda>(const WeightGradArgs& given, const Context& context) {
  WeightGradArgs args = given;
  args.step.mean_rows = mean_rows(args.dtype, args.step.x, args.step.pass.means, context);
  require(args.kernel == "general" || args.kernel == "mma" || is_hopper(args.kernel),
          "this build has no such kernel");
  auto* kernel = args.kernel == "general" ? weight_grad_general : weight_grad_mma;
#if OSLO_WITH_HOPPER
  // wgmma transposes 16-bit operands alone, and this product needs both transposed.
  if (is_hopper(args.kernel) && args.dtype != Dtype::float32) kernel = weight_grad_hopper;
#endif
  const PartialSums sums = kernel(args, context);
  const Weight& grad = args.step.grad_weight;
  const dim3 blocks(grad.out_channels, ceil_div(grad.in_channels * grad.taps, kThreads));
  visit_floating(args.dtype, [&](auto element) {
    launch(add_up_kernel<decltype(element)>, blocks, kThreads, 0, context, sums, grad);
  });
}

}  // namespace oslo

// The convolution on CUDA: packs the weight, starts the kernel that Python named, and for the
// weight gradient adds up the partial sums in a fixed order.
#include <cstdio>

#include "cuda/conv/fragments.cuh"
#include "cuda/means.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;

// A thread packs one piece of two adjacent outputs. Adjacent threads differ in the index that is
// nearest in the weight's memory, whatever its layout, so that they read the same cache lines.
struct PackingOrder {
  enum Index { kTap, kPiece, kPair };
  Divisor sizes[3];  // fastest first
  Index indices[3] = {kTap, kPiece, kPair};

  explicit PackingOrder(const Weight& weight) {
    const int64_t strides[] = {weight.tap_stride, weight.in_stride, weight.out_stride};
    const int counts[] = {weight.taps, kChunkPieces, kBlockOutputs / 2};
    std::sort(indices, indices + 3, [&](Index a, Index b) { return strides[a] < strides[b]; });
    for (int n = 0; n < 3; ++n) sizes[n] = Divisor(counts[indices[n]]);
  }

  __device__ __forceinline__ int of(Index index, uint32_t thread) const {
    int found = 0;
    OSLO_UNROLL
    for (int n = 0; n < 3; ++n) {
      const int digit = sizes[n].split(thread);
      if (indices[n] == index) found = digit;
    }
    return found;
  }
};

template <class T>
__device__ __forceinline__ uint4 weight_piece(const Weight& weight, int out, int first_in,
                                              int tap) {
  constexpr int kLanes = kPieceBytes / sizeof(T);
  Pack<T, kLanes> values;
  OSLO_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const int in = first_in + i;
    const bool exists = out < weight.out_channels && in < weight.in_channels;
    float value =
        exists ? load_parameter<T>(weight.data, weight.dtype, weight.offset(out, in, tap)) : 0;
#if OSLO_HAS_MMA
    if (sizeof(T) == 4) value = bit_cast<float>(ptx::round_to_tf32(bit_cast<uint32_t>(value)));
#endif
    values.lane[i] = narrow<T>(value);
  }
  return bit_cast<uint4>(values);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    pack_weight_kernel(const Weight weight, const PackedWeight packed, const PackingOrder order) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, chunk = blockIdx.y,
            out_block = blockIdx.z;
  const int tap = order.of(order.kTap, thread), piece = order.of(order.kPiece, thread);
  const int pair = order.of(order.kPair, thread), out = out_block * kBlockOutputs + 2 * pair;
  const int in = (chunk * kChunkPieces + piece) * (kPieceBytes / sizeof(T));
  const uint4 pieces[2] = {weight_piece<T>(weight, out, in, tap),
                           weight_piece<T>(weight, out + 1, in, tap)};
  char* block = packed.block(packed.index(out_block, chunk, tap));
  OSLO_UNROLL
  for (int n = 0; n < 2; ++n) {
    if (packed.order == WeightOrder::cells) {
      *reinterpret_cast<uint4*>(block + piece_address(0, 2 * pair + n, piece)) = pieces[n];
    } else {
      const int offset = fragment_offset(piece / 4, n, pair % 4, pair / 4 * 4 + piece % 4);
      *reinterpret_cast<uint4*>(block + offset) = fragment_of(pieces[0], pieces[1], n);
    }
  }
}

PackedWeight pack_weight(Dtype dtype, const ConvStep& step, WeightOrder order,
                         const Context& context) {
  static_assert(kThreads == kChunkPieces * kBlockOutputs / 2, "a block of threads for each tap");
  PackedWeight packed{};
  visit_tensor_core(dtype, [&](auto element) {
    using T = decltype(element);
    require_whole_pieces<T>(step.x);
    packed.order = order;
    packed.out_blocks = ceil_div(step.out.channels, kBlockOutputs);
    packed.chunks = ceil_div(step.x.channels, int(kChunkBytes / sizeof(T)));
    packed.taps = step.weight.taps;
    packed.data = static_cast<char*>(context.scratch(size_t(packed.blocks()) * kWeightBlockBytes));
    launch(pack_weight_kernel<T>, dim3(packed.taps, packed.chunks, packed.out_blocks), kThreads, 0,
           context, step.weight, packed, PackingOrder(step.weight));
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

bool reads_centres_alone(const Pass& pass) {
  for (int n = 0; n < pass.source_planes * kWindow; ++n) {
    if (n % kWindow != kWindow / 2 && pass.tap(0, n / kWindow, n % kWindow) >= 0) return false;
  }
  return pass.target_planes == 1;
}

// Into how many parts to split the tiles of each job, where `slots` blocks run at once. More parts
// fill the last wave of blocks better, but each block also starts up and leaves a partial sum.
int quickest_splits(int jobs, int tiles, int slots) {
  constexpr int kMostWaves = 8, kBlockCost = 4;  // in tiles; an H100 takes about 3 us for one
  const auto cost = [&](int splits) {
    return int64_t{ceil_div(jobs * splits, slots)} * (ceil_div(tiles, splits) + kBlockCost);
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int splits = std::clamp(waves * slots / jobs, 1, tiles);
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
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
  const int splits = quickest_splits(jobs, int(tiles), multiprocessors(context) * blocks_per_sm);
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
    return;
  }
  require(args.kernel == "mma" || is_hopper(args.kernel), "this build has no such kernel");
  const bool on_hopper = is_hopper(args.kernel);
  const PackedWeight packed = pack_weight(
      args.dtype, args.steps[0], on_hopper ? WeightOrder::cells : WeightOrder::fragments, context);
  for (const ConvStep& step : args.steps) {
    if (&step != &args.steps[0] && reads_centres_alone(step.pass)) {
      conv_listed(args.dtype, step, packed, context);
    } else if (!on_hopper) {
      conv_mma(args.dtype, step, packed, context);
    } else {
#if OSLO_WITH_HOPPER
      HopperShape shape{};
      sscanf(args.kernel.c_str(), "hopper:%d:%d:%d", &shape.tile_rows, &shape.halo_stages,
             &shape.weight_stages);
      conv_hopper(args.dtype, step, packed, shape, context);
#endif
    }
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
  if (is_hopper(args.kernel)) kernel = weight_grad_hopper;
#endif
  const PartialSums sums = kernel(args, context);
  const Weight& grad = args.step.grad_weight;
  const dim3 blocks(grad.out_channels, ceil_div(grad.in_channels * grad.taps, kThreads));
  visit_floating(args.dtype, [&](auto element) {
    launch(add_up_kernel<decltype(element)>, blocks, kThreads, 0, context, sums, grad);
  });
}

}  // namespace oslo

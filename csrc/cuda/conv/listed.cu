// A small pass whose taps all lie at the window's centre, such as the one that adds what crosses
// the polar seams: sm_80 and later; bf16, fp16 and TF32.
//
// Such a pass has few tiles and many planes, most of them empty at any one pixel, so its time is
// latency. A block therefore makes 64 channels of only 32 pixels and skips their empty planes. Its
// eight warps share out the slices, read both operands from global memory, and add up at the end.
//
// Shared memory: each warp's sums, then each plane's rows; 68 KB.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/fragments.cuh"

namespace oslo {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kRuns = 4, kPixels = kRuns * kTileWidth;

// Most other GPUs have shared memory for one block alone, and would spill with the registers of
// two. So would CUDA 12.0's code.
#if __CUDA_ARCH__ == 900 && CUDART_VERSION > 12000
constexpr int kBlocksPerSm = 2;
#else
[[maybe_unused]] constexpr int kBlocksPerSm = 1;
#endif

struct Shared {
  Pack<float, 8> sums[kWarps][kPixels][kBlockOutputs / 8];
  int rows[kMaxPlanePairs][kPixels];
};

template <class T, WeightOrder kOrder>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_listed_mma_kernel([[maybe_unused]] const __grid_constant__ ConvStep step,
                           [[maybe_unused]] const PackedWeight packed,
                           [[maybe_unused]] const WorkItems items,
                           [[maybe_unused]] const bool aligned) {
#if OSLO_HAS_MMA
  constexpr int kLanes = kPieceBytes / sizeof(T);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Pass& pass = step.pass;
  const WorkItem item = items.at<kRuns>(blockIdx.x);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own_target = __ldg(item.outputs(pass) + lane);
  for (int plane = warp; plane < pass.source_planes; plane += kWarps) {
    shared.rows[plane][lane] = item.halo(pass, plane)[(1 + lane / 8) * kHaloWidth + 1 + lane % 8];
  }
  if (!__any_sync(~0u, own_target >= 0)) return;
  __syncthreads();

  RunSums sums[kRuns] = {};
  const int slices = ceil_div(step.x.channels, kSlicePieces * kLanes);
  for (int plane = 0, slice = warp; plane < pass.source_planes; ++plane) {
    const int tap = pass.tap(0, plane, kWindow / 2);
    if (tap < 0 || !__any_sync(~0u, shared.rows[plane][lane] >= 0)) continue;
#pragma unroll 1
    for (; slice < slices; slice += kWarps) {
      const int channel = (slice * kSlicePieces + lane % 4) * kLanes;
      uint4 pieces[kRuns] = {};
      OSLO_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const int row = shared.rows[plane][run * kTileWidth + lane / 4];
        if (row < 0 || channel >= step.x.channels) continue;
        const T* source = source_row<T>(step.x, step.mean_rows, item.sample, row);
        pieces[run] = __ldg(reinterpret_cast<const uint4*>(source + channel));
      }
      const auto weights_of = [&](int n) {
        return WeightStep::load<kOrder>(packed, item.out_block, slice, tap, n);
      };
      const WeightStep weights[2] = {weights_of(0), weights_of(1)};
      OSLO_UNROLL
      for (int run = 0; run < kRuns; ++run) pieces[run] = as_operand<T>(pieces[run]);
      OSLO_UNROLL
      for (int n = 0; n < 2; ++n) multiply_step<T>(sums, weights[n], pieces, n);
    }
    slice -= slices;  // the warps' turns go on from plane to plane
  }

  OSLO_UNROLL
  for (int n = 0; n < 2 * kRuns; ++n) {
    Pack<float, 8> values;
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i) values.lane[i] = sums[n / 2].at(n % 2, i);
    shared.sums[warp][n / 2 * kTileWidth + lane % 4 * 2 + n % 2][lane / 4] = values;
  }
  __syncthreads();
  const int pixel = threadIdx.x / 8, group = threadIdx.x % 8;
  float total[8] = {};
  OSLO_UNROLL
  for (int other = 0; other < kWarps; ++other) {
    const Pack<float, 8> values = shared.sums[other][pixel][group];
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i) total[i] += values.lane[i];
  }
  const int rows[1] = {__shfl_sync(~0u, own_target, pixel)};
  finish_outputs<T>(step, aligned, item.sample, rows, item.out_block * kBlockOutputs + 8 * group,
                    total);
#endif
}

}  // namespace

void conv_listed(Dtype dtype, const ConvStep& step, const PackedWeight& packed,
                 const Context& context) {
  visit_tensor_core(dtype, [&](auto element) {
    using T = decltype(element);
    const WorkItems items(step, packed.out_blocks, kRuns);
    launch(packed.order == WeightOrder::cells ? conv_listed_mma_kernel<T, WeightOrder::cells>
                                              : conv_listed_mma_kernel<T, WeightOrder::fragments>,
           items.count, kThreads, sizeof(Shared), context, step, packed, items,
           has_aligned_outputs<T>(step));
  });
}

}  // namespace oslo

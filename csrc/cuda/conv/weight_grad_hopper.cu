// The weight gradient on wgmma: sm_90a; bf16 and fp16.
//
// A block sums 64 output by 64 input channels, for all nine window spots, over its share of the
// tiles. Pixels are the depth of the product, so both operands are transposed. One warpgroup
// gathers; each of three others has a row of the window. Its three spots are one instruction,
// 192 wide, whose second and third chunks are the first one again, one and two cells further on.
//
// Shared memory: three stages of 256 cells of output gradient and 340 of halo, barriers; 224 KB.
#include "cuda/conv/pipeline_hopper.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 4 * kWarpgroup, kChannels = 64, kStages = 3;
constexpr int kStageBytes = (kTilePixels + kHaloCells) * kChunkBytes;
constexpr int kSharedBytes = kStages * (kStageBytes + Ring::kBytesPerStage);
static_assert(kSharedBytes <= kMaxSharedBytes);

template <class T>
__device__ __forceinline__ void load_tiles(const WeightGradStep& step, const GradJob& job,
                                           uint32_t stages, Ring ring, int warp) {
  const Pass& pass = step.pass;
  Gather<kTilePixels, 4> targets(pass.outputs(blockIdx.y % pass.tiles, job.target_plane), warp);
  Gather<kHaloCells, 4> sources(pass.halo(blockIdx.y % pass.tiles, job.source_plane), warp);
  for (int index = blockIdx.y; index < step.x.batch * pass.tiles;
       index += gridDim.y, ring.advance()) {
    const int sample = index / pass.tiles, next = (index + gridDim.y) % pass.tiles;
    const decltype(targets) next_targets(pass.outputs(next, job.target_plane), warp);
    const decltype(sources) next_sources(pass.halo(next, job.source_plane), warp);
    const uint32_t grads = stages + ring.stage * kStageBytes;
    ring.wait_until_empty();
    targets.copy(grads, Chunk::of<T>(step.grad_out, {}, sample, job.first_out), warp);
    sources.copy(grads + kTilePixels * kChunkBytes,
                 Chunk::of<T>(step.x, step.mean_rows, sample, job.first_in), warp);
    ptx::arrive_after_copies(ring.full());
    targets = next_targets;
    sources = next_sources;
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class T>
__device__ __forceinline__ void sum_window_row(const WeightGradStep& step, const GradJob& job,
                                               const PartialSums& partial, uint32_t stages,
                                               Ring ring, int window_row) {
  float sums[96] = {};
  ptx::pin(sums);
  for (int index = blockIdx.y; index < step.x.batch * step.pass.tiles;
       index += gridDim.y, ring.advance()) {
    const uint32_t grads = stages + ring.stage * kStageBytes;
    const uint32_t halo = grads + (kTilePixels + window_row * kHaloWidth) * kChunkBytes;
    ring.wait_until_full();
    ptx::fence_async_proxy();  // cp.async wrote the tiles, and wgmma reads them
    ptx::begin_products();
    OSLO_UNROLL
    for (int y = 0; y < kTileHeight; y += 2) {
      ptx::wgmma<T, true>(sums, operand(grads + y * kTileWidth * kChunkBytes, kTileWidth),
                          operand(halo + y * kHaloWidth * kChunkBytes, kHaloWidth, 1));
    }
    ptx::commit_products();
    ptx::wait_for_products<0>();  // the other warpgroups keep the tensor cores busy meanwhile
    release(ring.empty());
  }
  ptx::pin(sums);

  const int lane = threadIdx.x % 32, out = job.first_out + threadIdx.x / 32 % 4 * 16 + lane / 4;
  OSLO_UNROLL
  for (int pair = 0; pair < 48; ++pair) {
    const int tap = step.pass.tap(job.target_plane, job.source_plane, 3 * window_row + pair / 16);
    store_sum_pair(partial, blockIdx.y, tap, out + pair % 2 * 8,
                   job.first_in + pair / 2 % 8 * 8 + lane % 4 * 2, sums[2 * pair],
                   sums[2 * pair + 1]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_grad_hopper_kernel(const __grid_constant__ WeightGradStep step,
                              const PartialSums partial) {
  const GradJob job(step, kChannels, kChannels);
  const auto is_used = [&](int window_row) {
    const auto tap = [&](int dx) {
      return step.pass.tap(job.target_plane, job.source_plane, 3 * window_row + dx);
    };
    return tap(0) >= 0 || tap(1) >= 0 || tap(2) >= 0;
  };
  const uint32_t stages = ptx::shared_address(shared_memory());
  const Ring ring{stages + kStages * kStageBytes, kStages};
  const int warp = uniform_warp(), rows_used = is_used(0) + is_used(1) + is_used(2);
  if (rows_used == 0) return;
  if (threadIdx.x == 0) ring.init(kWarpgroup, 4 * rows_used);
  __syncthreads();
  if (warp < 4) {
    load_tiles<T>(step, job, stages, ring, warp);
  } else if (is_used(warp / 4 - 1)) {
    sum_window_row<T>(step, job, partial, stages, ring, warp / 4 - 1);
  }
}

}  // namespace

PartialSums weight_grad_hopper(const WeightGradArgs& args, const Context& context) {
  require(args.dtype == Dtype::bfloat16 || args.dtype == Dtype::float16,
          "expected a 16-bit signal");
  require_whole_pieces<Half>(args.step.x);
  require_whole_pieces<Half>(args.step.grad_out);
  const GradLaunch plan = plan_weight_grad(args, kChannels, kChannels, 1, 1, context);
  launch(args.dtype == Dtype::float16 ? weight_grad_hopper_kernel<Half>
                                      : weight_grad_hopper_kernel<BFloat16>,
         plan.blocks, kThreads, kSharedBytes, context, args.step, plan.sums);
  return plan.sums;
}

}  // namespace oslo

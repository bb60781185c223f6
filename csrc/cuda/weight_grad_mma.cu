// The weight gradient on mma.sync tensor cores: sm_80 and later; bf16, fp16 and TF32.
//
// A block sums one chunk of output channels by one of input channels, for all nine window places,
// over half tiles of 8 x 16 pixels. Each row of the window has four of its twelve warps.
//
// Shared memory: two stages of 128 cells of output gradient and 180 of halo; 77 KB.
#include "cuda/chunks.cuh"

namespace oslo {
namespace {

constexpr int kWarps = 12, kThreads = 32 * kWarps, kRows = 16;
constexpr int kPixels = kRows * kTileWidth, kCells = halo_cells(kRows);
constexpr int kStageBytes = (kPixels + kCells) * kChunkBytes;

// 64 by 64 channels. The four warps take 16 input channels each.
template <class T>
struct Sums {
  static constexpr int kShares = 1;
  float sums[3][4][2][4];

  __device__ __forceinline__ void add(uint32_t grads, uint32_t halo_row, int quarter) {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (int y = 0; y < kRows; y += 2) {
      uint32_t grad[4][4];
      OSLO_UNROLL
      for (int m = 0; m < 4; ++m) {
        const int pixel = (y + lane / 16) * kTileWidth + lane % 8;
        ptx::load_matrices_transposed(grad[m], piece_address(grads, pixel, 2 * m + lane / 8 % 2));
      }
      OSLO_UNROLL
      for (int dx = 0; dx < 3; ++dx) {
        uint32_t x[4];
        const int cell = (y + lane / 8 % 2) * kHaloWidth + lane % 8 + dx;
        ptx::load_matrices_transposed(x, piece_address(halo_row, cell, 2 * quarter + lane / 16));
        OSLO_UNROLL
        for (int m = 0; m < 4; ++m) {
          ptx::mma<T>(sums[dx][m][0], grad[m], x[0], x[1]);
          ptx::mma<T>(sums[dx][m][1], grad[m], x[2], x[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void store(const PartialSums& partial, const GradJob& job, int dx,
                                        int tap, int quarter) const {
    const int lane = threadIdx.x % 32;
    OSLO_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int m = i / 4, n = i / 2 % 2, half = i % 2;
      store_sum_pair(partial, blockIdx.y, tap, job.first_out + 16 * m + 8 * half + lane / 4,
                     job.first_in + 16 * quarter + 8 * n + 2 * (lane % 4), sums[dx][m][n][2 * half],
                     sums[dx][m][n][2 * half + 1]);
    }
  }
};

// 32 by 32 channels. The four warps take every fourth row of pixels, and leave a partial sum each.
// ldmatrix cannot transpose 32-bit elements. Instead, channels and pixels are dealt to fragments so
// that a lane needs whole pieces: piece lane / 4, of the pixels from 2 (lane % 4) on.
template <>
struct Sums<float> {
  static constexpr int kShares = 4;
  float sums[3][2][4][4];

  __device__ __forceinline__ static void load(uint32_t (&piece)[4], uint32_t tile, int first_cell) {
    const int lane = threadIdx.x % 32;
    const uint4 bits = ptx::load_shared(piece_address(tile, first_cell + 2 * (lane % 4), lane / 4));
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
    OSLO_UNROLL
    for (int i = 0; i < 4; ++i) piece[i] = ptx::round_to_tf32(words[i]);
  }

  __device__ __forceinline__ void add(uint32_t grads, uint32_t halo_row, int quarter) {
#pragma unroll 1
    for (int y = quarter; y < kRows; y += 4) {
      uint32_t grad[2][4], x[4][4];
      OSLO_UNROLL
      for (int i = 0; i < 2; ++i) load(grad[i], grads, y * kTileWidth + i);
      OSLO_UNROLL
      for (int i = 0; i < 4; ++i) load(x[i], halo_row, y * kHaloWidth + i);
      OSLO_UNROLL
      for (int i = 0; i < 24; ++i) {
        const int dx = i / 8, m = i / 4 % 2, n = i % 4;
        const uint32_t a[4] = {grad[0][2 * m], grad[0][2 * m + 1], grad[1][2 * m],
                               grad[1][2 * m + 1]};
        ptx::mma<float>(sums[dx][m][n], a, x[dx][n], x[dx + 1][n]);
      }
    }
  }

  __device__ __forceinline__ void store(const PartialSums& partial, const GradJob& job, int dx,
                                        int tap, int quarter) const {
    const int lane = threadIdx.x % 32;
    OSLO_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int m = i / 8, entry = i / 2 % 4, n = i % 2 * 2;
      store_sum_pair(partial, kShares * blockIdx.y + quarter, tap,
                     job.first_out + 4 * (lane / 4) + 2 * m + entry / 2,
                     job.first_in + 8 * (lane % 4) + 4 * (entry % 2) + n, sums[dx][m][n][entry],
                     sums[dx][m][n + 1][entry]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_grad_mma_kernel([[maybe_unused]] const __grid_constant__ WeightGradStep step,
                           [[maybe_unused]] const PartialSums partial) {
#if OSLO_HAS_MMA
  constexpr int kChannels = kChunkBytes / sizeof(T), kParts = kTileHeight / kRows;
  const Pass& pass = step.pass;
  const GradJob job(step, kChannels, kChannels);
  const uint32_t stages = ptx::shared_address(shared_memory());
  const int warp = threadIdx.x / 32, window_row = warp / 4, quarter = warp % 4;
  const auto tap = [&](int dx) {
    return pass.tap(job.target_plane, job.source_plane, 3 * window_row + dx);
  };
  const bool row_is_used = tap(0) >= 0 || tap(1) >= 0 || tap(2) >= 0;

  const auto start_copy = [&](int part, int stage) {
    const int top = part % kParts * kRows, tile = part / kParts % pass.tiles;
    const int sample = part / kParts / pass.tiles;
    const uint32_t grads = stages + stage * kStageBytes;
    const int last_first = kWarps - 1 - warp;  // the warps that the halo leaves idle
    const Gather<kPixels, kWarps> targets(pass.outputs(tile, job.target_plane) + top * kTileWidth,
                                          last_first);
    const Gather<kCells, kWarps> sources(pass.halo(tile, job.source_plane) + top * kHaloWidth,
                                         warp);
    targets.copy(grads, Chunk::of<T>(step.grad_out, {}, sample, job.first_out), last_first);
    sources.copy(grads + kPixels * kChunkBytes,
                 Chunk::of<T>(step.x, step.mean_rows, sample, job.first_in), warp);
    ptx::commit_copies();
  };

  Sums<T> sums{};
  const int parts = step.x.batch * pass.tiles * kParts;
  start_copy(blockIdx.y, 0);
  for (int part = blockIdx.y, stage = 0; part < parts; part += gridDim.y, stage ^= 1) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // this stage has landed, and the other has been read
    if (part + int(gridDim.y) < parts) start_copy(part + gridDim.y, stage ^ 1);
    const uint32_t grads = stages + stage * kStageBytes;
    if (row_is_used)
      sums.add(grads, grads + (kPixels + window_row * kHaloWidth) * kChunkBytes, quarter);
  }
  OSLO_UNROLL
  for (int dx = 0; dx < 3; ++dx) sums.store(partial, job, dx, tap(dx), quarter);
#endif
}

}  // namespace

PartialSums weight_grad_mma(const WeightGradArgs& args, const Context& context) {
  GradLaunch plan{};
  visit_tensor_core(args.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kChannels = kChunkBytes / sizeof(T);
    require_whole_pieces<T>(args.step.x);
    require_whole_pieces<T>(args.step.grad_out);
    plan = plan_weight_grad(args, kChannels, kChannels, 1, Sums<T>::kShares, context);
    launch(weight_grad_mma_kernel<T>, plan.blocks, kThreads, 2 * kStageBytes, context, args.step,
           plan.sums);
  });
  return plan.sums;
}

}  // namespace oslo

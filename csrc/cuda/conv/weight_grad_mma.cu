// The weight gradient on mma.sync tensor cores: sm_80 and later; bf16, fp16 and TF32.
//
// A block sums one chunk of output channels by one of input channels, for all nine window spots,
// over half tiles of 8 x 16 pixels. Each column of the window has four of its twelve warps, which
// go down the halo and load each of its rows once for all three taps.
//
// Shared memory: two stages of 128 cells of output gradient and 180 of halo; 77 KB.
#include "cuda/chunks.cuh"

namespace oslo {
namespace {

constexpr int kWarps = 12, kThreads = 32 * kWarps, kRows = 16;
constexpr int kPixels = kRows * kTileWidth, kCells = halo_cells(kRows);
constexpr int kStageBytes = (kPixels + kCells) * kChunkBytes;

// 64 by 64 channels. The four warps take 16 input channels each. A product is two rows deep, y and
// y + 8, so that the next tap's operand is the next product's.
template <class T>
struct Sums {
  static constexpr int kShares = 1;
  float sums[3][4][2][4];

  template <class Hook>
  __device__ __forceinline__ void add(uint32_t grads, uint32_t halo, int quarter, Hook&& early) {
    const int lane = threadIdx.x % 32;
    uint32_t x[kRows / 2 + 2][4];
    OSLO_UNROLL
    for (int row = 0; row < kRows / 2 + 2; ++row) {
      const int cell = (row + lane / 8 % 2 * 8) * kHaloWidth + lane % 8, y = row - 2;
      ptx::load_matrices_transposed(x[row], piece_address(halo, cell, 2 * quarter + lane / 16));
      if (y < 0) continue;
      if (y == 2) early();
      OSLO_UNROLL
      for (int m = 0; m < 4; ++m) {
        uint32_t grad[4];
        const uint32_t top =
            piece_address(grads, lane / 16 * 8 * kTileWidth + lane % 8, 2 * m + lane / 8 % 2);
        ptx::load_matrices_transposed(grad, top + y * kTileWidth * kChunkBytes);
        OSLO_UNROLL
        for (int dy = 0; dy < 3; ++dy) {
          ptx::mma<T>(sums[dy][m][0], grad, x[y + dy][0], x[y + dy][1]);
          ptx::mma<T>(sums[dy][m][1], grad, x[y + dy][2], x[y + dy][3]);
        }
      }
    }
  }

  __device__ __forceinline__ void store(const PartialSums& partial, const GradJob& job, int dy,
                                        int tap, int quarter) const {
    const int lane = threadIdx.x % 32;
    OSLO_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int m = i / 4, n = i / 2 % 2, half = i % 2;
      store_sum_pair(partial, blockIdx.y, tap, job.first_out + 16 * m + 8 * half + lane / 4,
                     job.first_in + 16 * quarter + 8 * n + 2 * (lane % 4), sums[dy][m][n][2 * half],
                     sums[dy][m][n][2 * half + 1]);
    }
  }
};

// 32 by 32 channels. The four warps take four rows of pixels each, and leave a partial sum each.
// ldmatrix cannot transpose 32-bit elements, so lanes load their own: of the two pixels from
// 2 (lane % 4) on, which keeps the banks apart.
template <>
struct Sums<float> {
  static constexpr int kShares = 4;
  float sums[3][2][4][4];

  template <class Hook>
  __device__ __forceinline__ void add(uint32_t grads, uint32_t halo, int quarter, Hook&& early) {
    constexpr int kOwnRows = kRows / kShares;
    const int lane = threadIdx.x % 32, top = quarter * kOwnRows, column = 2 * (lane % 4);
    uint32_t x[kOwnRows + 2][4][2];
    OSLO_UNROLL
    for (int row = 0; row < kOwnRows + 2; ++row) {
      OSLO_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int cell = (top + row) * kHaloWidth + column + i;
        const uint32_t first = swizzled(halo + cell * kChunkBytes + lane / 4 * 4);
        OSLO_UNROLL
        for (int n = 0; n < 4; ++n)
          x[row][n][i] = ptx::round_to_tf32(ptx::load_shared_word(first ^ 32 * n));
      }
      const int y = row - 2;
      if (y < 0) continue;
      if (y == 1) early();
      OSLO_UNROLL
      for (int m = 0; m < 2; ++m) {
        uint32_t grad[4];
        OSLO_UNROLL
        for (int i = 0; i < 2; ++i) {
          const uint32_t first = swizzled(grads + (top * kTileWidth + column + i) * kChunkBytes +
                                          64 * m + lane / 4 * 8);
          const uint2 pair = ptx::load_shared_pair(first + y * kTileWidth * kChunkBytes);
          grad[2 * i] = ptx::round_to_tf32(pair.x);
          grad[2 * i + 1] = ptx::round_to_tf32(pair.y);
        }
        OSLO_UNROLL
        for (int i = 0; i < 12; ++i) {
          const int dy = i / 4, n = i % 4;
          ptx::mma<float>(sums[dy][m][n], grad, x[y + dy][n][0], x[y + dy][n][1]);
        }
      }
    }
  }

  __device__ __forceinline__ void store(const PartialSums& partial, const GradJob& job, int dy,
                                        int tap, int quarter) const {
    const int lane = threadIdx.x % 32;
    OSLO_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int m = i / 8, n = i / 2 % 4, half = i % 2;
      store_sum_pair(partial, kShares * blockIdx.y + quarter, tap,
                     job.first_out + 16 * m + 2 * (lane / 4) + half,
                     job.first_in + 8 * n + 2 * (lane % 4), sums[dy][m][n][2 * half],
                     sums[dy][m][n][2 * half + 1]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_grad_mma_kernel([[maybe_unused]] const __grid_constant__ WeightGradStep step,
                           [[maybe_unused]] const PartialSums partial,
                           [[maybe_unused]] const Divisor tiles) {
#if OSLO_HAS_MMA
  constexpr int kChannels = kChunkBytes / sizeof(T), kParts = kTileHeight / kRows;
  const Pass& pass = step.pass;
  const GradJob job(step, kChannels, kChannels);
  const uint32_t stages = ptx::shared_address(shared_memory());
  const int warp = uniform_warp(), dx = warp / 4, quarter = warp % 4;
  const auto tap = [&](int dy) {
    return pass.tap(job.target_plane, job.source_plane, 3 * dy + dx);
  };
  const bool column_is_used = tap(0) >= 0 || tap(1) >= 0 || tap(2) >= 0;

  // A part's rows are read a step before its copy starts. Warps that the halo leaves idle gather
  // the targets.
  static_assert(ceil_div(kCells, 32) + kPixels / 32 <= kWarps);
  const int target_group = kWarps - 1 - warp;
  const bool gathers_targets = target_group < kPixels / 32;
  const auto own_row_of = [&](uint32_t part) {
    uint32_t sample = part / kParts;
    const int top = part % kParts * kRows, tile = tiles.split(sample);
    return gathers_targets
               ? lane_row(pass.outputs(tile, job.target_plane) + top * kTileWidth, kPixels,
                          target_group)
               : lane_row(pass.halo(tile, job.source_plane) + top * kHaloWidth, kCells, warp);
  };
  int own_row = own_row_of(blockIdx.y);
  const auto start_copy = [&](uint32_t part, int stage) {
    uint32_t sample = part / kParts;
    tiles.split(sample);
    const uint32_t grads = stages + stage * kStageBytes;
    if (gathers_targets) {
      gather_group<kChunkPieces>(grads, target_group, own_row,
                                 Chunk::of<T>(step.grad_out, {}, sample, job.first_out));
    } else if (32 * warp < kCells) {
      gather_group<kChunkPieces>(grads + kPixels * kChunkBytes, warp, own_row,
                                 Chunk::of<T>(step.x, step.mean_rows, sample, job.first_in));
    }
    ptx::commit_copies();
    own_row = own_row_of(part + gridDim.y);
  };

  Sums<T> sums{};
  const int parts = step.x.batch * pass.tiles * kParts;
  start_copy(blockIdx.y, 0);
  for (uint32_t part = blockIdx.y, stage = 0; part < parts; part += gridDim.y, stage ^= 1) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // this stage has landed, and the other has been read
    // Some warps start the next copy now and the others a little later, so that the tensor cores
    // never wait for all.
    const bool copies_later = dx > 0 && column_is_used;
    const auto copy_if = [&](bool now) {
      if (now && part + int(gridDim.y) < parts) start_copy(part + gridDim.y, stage ^ 1);
    };
    copy_if(!copies_later);
    if (!column_is_used) continue;
    const uint32_t grads = stages + stage * kStageBytes;
    sums.add(grads, grads + (kPixels + dx) * kChunkBytes, quarter, [&] { copy_if(copies_later); });
  }
  OSLO_UNROLL
  for (int dy = 0; dy < 3; ++dy) sums.store(partial, job, dy, tap(dy), quarter);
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
           plan.sums, Divisor(args.step.pass.tiles));
  });
  return plan.sums;
}

}  // namespace oslo

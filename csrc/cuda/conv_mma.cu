// The convolution on mma.sync tensor cores: sm_80 and later; bf16, fp16 and TF32.
//
// A block of four warps makes 64 channels of half a tile, 8 x 16 pixels; a warp takes four of the
// rows. Each chunk of the halo is loaded once for all taps, while the taps' weights stream through
// two buffers. Several blocks share a multiprocessor, so one computes while another loads.
//
// Shared memory: 2 x 8 KB of weights, then 180 cells of halo; 39 KB.
#include "cuda/chunks.cuh"

namespace oslo {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kRows = 16, kCells = halo_cells(kRows);
constexpr int kSharedBytes = 2 * kWeightBlockBytes + kCells * kChunkBytes;

#if OSLO_HAS_MMA
__device__ __forceinline__ void copy_weights(uint32_t buffer, const char* block) {
  OSLO_UNROLL
  for (int start = 0; start < kWeightBlockBytes; start += kThreads * kPieceBytes) {
    const int offset = start + threadIdx.x * kPieceBytes;
    ptx::copy_async(buffer + offset, block + offset);
  }
}

// sums[m][n] is the warp's rows 2m and 2m + 1, by the weight block's rows from 8n on.
template <class T>
__device__ __forceinline__ void multiply_tap(float (&sums)[2][8][4], uint32_t halo, int first_cell,
                                             uint32_t weights, int steps) {
  const int lane = threadIdx.x % 32;
  for (int step = 0; step < steps; ++step) {
    uint32_t pixels[2][4];
    OSLO_UNROLL
    for (int m = 0; m < 2; ++m) {
      const int cell = first_cell + (2 * m + lane / 8 % 2) * kHaloWidth + lane % 8;
      ptx::load_matrices(pixels[m], piece_address(halo, cell, 2 * step + lane / 16));
      OSLO_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (sizeof(T) == 4) pixels[m][i] = ptx::round_to_tf32(pixels[m][i]);
      }
    }
    OSLO_UNROLL
    for (int n = 0; n < 8; n += 2) {
      uint32_t factors[4];
      const int row = 8 * (n + lane / 16) + lane % 8;
      ptx::load_matrices(factors, piece_address(weights, row, 2 * step + lane / 8 % 2));
      OSLO_UNROLL
      for (int m = 0; m < 2; ++m) {
        ptx::mma<T>(sums[m][n], pixels[m], factors[0], factors[1]);
        ptx::mma<T>(sums[m][n + 1], pixels[m], factors[2], factors[3]);
      }
    }
  }
}
#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    conv_mma_kernel([[maybe_unused]] const __grid_constant__ ConvStep step,
                    [[maybe_unused]] const PackedWeight packed,
                    [[maybe_unused]] const WorkItems items, [[maybe_unused]] const bool aligned) {
#if OSLO_HAS_MMA
  const Pass& pass = step.pass;
  const WorkItem item = items.at<kRows>(blockIdx.x);
  const uint32_t weights = ptx::shared_address(shared_memory());
  const uint32_t halo = weights + 2 * kWeightBlockBytes;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  float sums[2][8][4] = {};
  for (int plane = 0; plane < pass.source_planes; ++plane) {
    const auto used_from = [&](int place) {
      while (place < kWindow && pass.tap(item.target_plane, plane, place) < 0) ++place;
      return place;
    };
    const Gather<kCells, kWarps> gather(item.halo(pass, plane), warp);
    for (int index = 0; index < packed.chunks && used_from(0) < kWindow; ++index) {
      const Chunk chunk =
          Chunk::of<T>(step.x, step.mean_rows, item.sample, index * (kChunkBytes / sizeof(T)));
      const auto start_copy = [&](int place, int buffer) {
        const int tap = pass.tap(item.target_plane, plane, place);
        copy_weights(weights + buffer * kWeightBlockBytes,
                     packed.block(packed.index(item.out_block, index, tap)));
        ptx::commit_copies();
      };
      __syncthreads();  // the last chunk has been read
      gather.copy(halo, chunk, warp);
      start_copy(used_from(0), 0);
      for (int place = used_from(0), buffer = 0; place < kWindow; buffer ^= 1) {
        const int next = used_from(place + 1);
        ptx::wait_for_copies<0>();
        __syncthreads();  // this tap has landed, and the one before has been read
        if (next < kWindow) start_copy(next, buffer ^ 1);
        multiply_tap<T>(sums, halo, 4 * warp * kHaloWidth + window_offset(place),
                        weights + buffer * kWeightBlockBytes, chunk.steps);
        place = next;
      }
    }
  }

  OSLO_UNROLL
  for (int y = 0; y < 4; ++y) {
    const int row = item.outputs(pass)[(4 * warp + y) * kTileWidth + lane / 4];
    OSLO_UNROLL
    for (int half = 0; half < 2; ++half) {
      float values[8];
      OSLO_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = sums[y / 2][4 * half + i / 2][2 * (y % 2) + i % 2];
      const int channel = item.out_block * kBlockOutputs + 32 * half + 8 * (lane % 4);
      finish_outputs<T>(step, aligned, item.sample, row, channel, values);
    }
  }
#endif
}

}  // namespace

void conv_mma(Dtype dtype, const ConvStep& step, const PackedWeight& packed,
              const Context& context) {
  visit_tensor_core(dtype, [&](auto element) {
    using T = decltype(element);
    const WorkItems items(step, packed.out_blocks, kRows);
    launch(conv_mma_kernel<T>, items.count, kThreads, kSharedBytes, context, step, packed, items,
           has_aligned_outputs<T>(step));
  });
}

}  // namespace oslo

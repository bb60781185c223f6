// The convolution on mma.sync tensor cores: sm_80 and later; bf16, fp16 and TF32.
//
// A block of four warps makes 64 channels of one tile, 8 x 32 pixels; a warp takes eight of the
// rows. The halo comes a slice at a time, into one half of each cell while the other is in use.
// Weights go from the L1 cache straight to registers, so warps meet only once for each slice.
// Two blocks share a multiprocessor: one computes while the other starts or stores.
//
// Shared memory: 340 cells of halo, and the tile's tables; 45 KB.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/fragments.cuh"

namespace oslo {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

// The tables wait here, since the products leave no register for them.
struct Shared {
  char halo[kHaloCells * kChunkBytes];
  Gather<kHaloCells, kWarps> gathers[kThreads];
  int targets[kTilePixels];
};

struct Params {
  ConvStep step;
  PackedWeight packed;
  WorkItems items;
  uint32_t slices;
  bool aligned;
};

#if OSLO_HAS_MMA
constexpr int kWarpRows = kTileHeight / kWarps;

__device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// The column of a run's n-th pixel. Cells that are read together lie four apart, in other banks.
__device__ __forceinline__ int column_of(int pixel) { return pixel / 2 + pixel % 2 * 4; }

// Calls `multiply(slice, first)` for each slice of one source plane, while the next is copied.
// `first` is where this lane's piece of the warp's first row lies, before the swizzle.
template <class T, class Multiply>
__device__ __forceinline__ void for_each_slice(const Params& params, const WorkItem& item,
                                               int plane, Multiply&& multiply) {
  const ConvStep& step = params.step;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const uint32_t halo = ptx::shared_address(shared().halo);
  const uint32_t own =
      lane % 4 * kPieceBytes + (warp * kWarpRows * kHaloWidth + column_of(lane / 4)) * kChunkBytes;
  shared().gathers[threadIdx.x] = {item.halo(step.pass, plane), warp};
  const auto start_copy = [&](uint32_t slice) {
    const int channel = slice * (kSliceBytes / sizeof(T));
    const uint32_t thread = ptx::fresh_thread_index();
    shared().gathers[thread].template copy_pieces<kSlicePieces>(
        halo + slice % 2 * kSliceBytes, Chunk::of<T>(step.x, step.mean_rows, item.sample, channel),
        thread / 32, thread % 32);
    ptx::commit_copies();
  };
  __syncthreads();  // the plane before has been read
  start_copy(0);
  for (uint32_t slice = 0; slice < params.slices; ++slice) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // this slice has landed, and the one before has been read
    if (slice + 1 < params.slices) start_copy(slice + 1);
    multiply(slice, halo + slice % 2 * kSliceBytes + own);
  }
}

template <class T, int kCount>
__device__ __forceinline__ void load_rows(uint4 (&pieces)[kCount], uint32_t first, int begin = 0,
                                          int end = kWarpRows) {
  constexpr int kRowBytes = kHaloWidth * kChunkBytes;
  OSLO_UNROLL
  for (int y = begin; y < end; ++y) {
    // The swizzle repeats after four rows.
    pieces[y] = as_operand<T>(
        ptx::load_shared(swizzled(first + y % 4 * kRowBytes) + y / 4 * 4 * kRowBytes));
  }
}

// Adds the one source plane of a pass that has all nine taps. A column of the window shares its
// ten rows of pixels, and weights are loaded ahead. Keep the column free of branches: a form with
// one for each tap ran a quarter slower. Registers are so scarce that a single pointer must find
// all the weights.
template <class T>
__device__ __forceinline__ void add_whole_window(RunSums (&sums)[kWarpRows], const Params& params,
                                                 const WorkItem& item) {
  const PackedWeight& packed = params.packed;
  const char* own = packed.block(packed.index(item.out_block, 0, 0)) +
                    fragment_offset(0, 0, 0, threadIdx.x % 32);  // of tap 0, in the current slice
  const auto weights_of = [&](int spot, int step) {
    const int tap = params.step.pass.tap(item.target_plane, 0, spot);
    return WeightStep::load(ptx::row_address(own, tap, kWeightBlockBytes), step);
  };
  WeightStep weights[3] = {weights_of(0, 0), weights_of(0, 1), {}};
  for_each_slice<T>(params, item, 0, [&](uint32_t slice, uint32_t first) {
    const int half_block = fragment_offset(1, 0, 0, 0);
    const int to_next_slice = slice + 1 == params.slices ? 0
                              : slice % 2 == 0 ? half_block
                                               : packed.taps * kWeightBlockBytes - half_block;
#pragma unroll 1
    for (int dx = 0; dx < 3; ++dx) {
      uint4 pieces[kWarpRows + 2];
      load_rows<T>(pieces, first + dx * kChunkBytes);
      OSLO_UNROLL
      for (int n = 0; n < 6; ++n) {
        const int dy = n / 2, step = n % 2, next_column = dx < 2 ? dx + 1 : 0;
        const int last = kWarpRows + dy - 1;  // this row takes the registers of one that is done
        if (dy > 0 && step == 0) load_rows<T>(pieces, first + dx * kChunkBytes, last, last + 1);
        if (n == 4 && dx == 2) own += to_next_slice;
        weights[(n + 2) % 3] = weights_of(dy < 2 ? 3 * (dy + 1) + dx : next_column, step);
        multiply_step<T>(sums, weights[n % 3], pieces + dy, step);
      }
    }
  });
}

// Adds one source plane of any pass.
template <class T>
__device__ __forceinline__ void add_plane(RunSums (&sums)[kWarpRows], const Params& params,
                                          const WorkItem& item, int plane, const TapList& list) {
  for_each_slice<T>(params, item, plane, [&](uint32_t slice, uint32_t first) {
#pragma unroll 1
    for (int n = 0; n < list.count; ++n) {
      const auto weights_of = [&](int step) {
        return WeightStep::load<WeightOrder::fragments>(params.packed, item.out_block, slice,
                                                        list.entries[n].tap, step);
      };
      const WeightStep weights[2] = {weights_of(0), weights_of(1)};
      uint4 pieces[kWarpRows];
      load_rows<T>(pieces, first + list.entries[n].first_piece * kPieceBytes);
      OSLO_UNROLL
      for (int step = 0; step < 2; ++step) multiply_step<T>(sums, weights[step], pieces, step);
    }
  });
}

template <class T, bool kAligned>
__device__ __forceinline__ void store(const RunSums (&sums)[kWarpRows], const Params& params,
                                      const WorkItem& item) {
  constexpr int kPixels = kAligned ? 16 / sizeof(T) : 2;  // at once: more would spill
  const uint32_t thread = ptx::fresh_thread_index();
  const int lane = thread % 32;
  OSLO_UNROLL
  for (int first = 0; first < 2 * kWarpRows; first += kPixels) {
    int rows[kPixels];
    float values[8 * kPixels];
    OSLO_UNROLL
    for (int n = 0; n < kPixels; ++n) {
      const int y = (first + n) / 2, column = column_of(lane % 4 * 2 + n % 2);
      rows[n] = shared().targets[(thread / 32 * kWarpRows + y) * kTileWidth + column];
      OSLO_UNROLL
      for (int i = 0; i < 8; ++i) values[8 * n + i] = sums[y].at(n % 2, i);
    }
    finish_outputs<T, kAligned>(params.step, item.sample, rows,
                                item.out_block * kBlockOutputs + lane / 4 * 8, values);
  }
}
#endif

template <class T, bool kWholeWindow>
__global__ void __launch_bounds__(kThreads, 2)
    conv_mma_kernel([[maybe_unused]] const __grid_constant__ Params params,
                    [[maybe_unused]] const __grid_constant__ TapLists lists) {
#if OSLO_HAS_MMA
  const Pass& pass = params.step.pass;
  const WorkItem item = params.items.at<kTileHeight>(blockIdx.x);
  constexpr int kPieceRows = kPieceBytes / sizeof(int);
  const int first = threadIdx.x * kPieceRows;
  ptx::copy_async(ptx::shared_address(shared().targets) + first * sizeof(int),
                  item.outputs(pass) + first, true, first < kTilePixels);
  ptx::commit_copies();
  RunSums sums[kWarpRows] = {};
  if (kWholeWindow) add_whole_window<T>(sums, params, item);
  for (int plane = 0; plane < pass.source_planes && !kWholeWindow; ++plane) {
    const TapList& list = lists.of_pair[item.target_plane * pass.source_planes + plane];
    if (list.count > 0) add_plane<T>(sums, params, item, plane, list);
  }
  if (!kWholeWindow) {  // a target plane may have no tap at all, and so no barrier
    ptx::wait_for_copies<0>();
    __syncthreads();
  }
  if (params.aligned) return store<T, true>(sums, params, item);
  store<T, false>(sums, params, item);
#endif
}

}  // namespace

void conv_mma(Dtype dtype, const ConvStep& step, const PackedWeight& packed,
              const Context& context) {
  require(reinterpret_cast<uintptr_t>(step.pass.targets) % kPieceBytes == 0,
          "a plan's targets are not aligned");
  const TapLists lists(step.pass);
  const bool whole = step.pass.source_planes == 1 &&
                     std::all_of(lists.of_pair, lists.of_pair + step.pass.target_planes,
                                 [](const TapList& list) { return list.count == kWindow; });
  visit_tensor_core(dtype, [&](auto element) {
    using T = decltype(element);
    const Params params{step, packed, WorkItems(step, packed.out_blocks, kTileHeight),
                        uint32_t(ceil_div(step.x.channels, int(kSliceBytes / sizeof(T)))),
                        has_aligned_outputs<T>(step)};
    launch(whole ? conv_mma_kernel<T, true> : conv_mma_kernel<T, false>, params.items.count,
           kThreads, sizeof(Shared), context, params, lists);
  });
}

}  // namespace oslo

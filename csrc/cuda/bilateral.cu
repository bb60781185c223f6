// The bilateral filter on CUDA. A block stages a tile in shared memory; then each warp takes whole
// rows of it, a thread summing pixels that are 32 apart. Where many channels or a wide window
// outgrow shared memory, a few blocks keep their tiles in global memory instead.
#include "common/bilateral_tile.h"
#include "cuda/ptx.cuh"

namespace oslo {
namespace {

constexpr int kWarps = 8, kTileRows = 16;
constexpr int64_t kSharedBytes = 64 << 10;  // what every supported GPU gives a block
constexpr int64_t kScratchBytes = 256 << 20;

template <class T, int kPixels>
struct CudaLanes {
  using Scalar = T;
  using Value = T;
  static constexpr int kStep = 32, kCount = kPixels, kWorkers = 32, kWidth = 32 * kPixels;

  static constexpr int kSumsPitch = kWidth;

  static __device__ __forceinline__ T load(const T* from) { return *from; }
  static __device__ __forceinline__ bool any(bool condition, bool) { return condition; }
  static __device__ __forceinline__ void scatter(T* to, int64_t, int, T value) { *to = value; }

  template <class Element>
  static __device__ __forceinline__ T gather(const Element* from, int64_t, int) {
    return __ldg(from);
  }

  template <class Element>
  static __device__ __forceinline__ T gather(const Element* from, int64_t stride, int,
                                             const int32_t* indices) {
    return __ldg(from + max(__ldg(indices), 0) * stride);
  }

  static __device__ __forceinline__ void scatter(T* to, int64_t stride, int, T value,
                                                 const int32_t* indices) {
    if (const int32_t index = __ldg(indices); index >= 0) to[index * stride] = value;
  }

  template <class Function>
  static __device__ __forceinline__ T each(T value, Function function) {
    return function(value);
  }

  static __device__ __forceinline__ T exp2(T x) {
    if constexpr (sizeof(T) == 4) {
      return ptx::exp2_flushed(x);
    } else {
      return ::exp2(x);
    }
  }
};

template <class T, int kChannels, bool kBackward>
using CudaTile = BilateralTile<CudaLanes<T, kChannels ? 4 : 1>, kChannels, kBackward>;

template <class Tile>
OSLO_HD int64_t block_size(const Tile& tile) {
  return kWarps * tile.sums_size() + tile.staged_size();
}

template <class T, int kChannels, bool kBackward>
__global__ void __launch_bounds__(32 * kWarps, kChannels == 1 ? 4
                                               : kChannels    ? 2
                                                              : 1)
    bilateral_kernel(const BilateralArgs args, T* scratch) {
  CudaTile<T, kChannels, kBackward> tile{args, kTileRows};
  T* const memory = kChannels || !scratch ? reinterpret_cast<T*>(shared_memory())
                                          : scratch + blockIdx.x * block_size(tile);
  const int lane = threadIdx.x, warp = threadIdx.y;
  T* const sums = memory + warp * tile.sums_size();
  tile.planes = memory + kWarps * tile.sums_size();
  for (int64_t index = blockIdx.x; index < tile.count(); index += gridDim.x) {
    tile.move_to(index);
    for (int row = warp; row < tile.staged_rows(); row += kWarps) tile.stage_row(row, lane);
    __syncthreads();
    for (int row = warp; row < kTileRows && tile.top + row < args.height; row += kWarps) {
      tile.sum_row(row, lane, sums);
      tile.store_row(row, lane, sums);
    }
    __syncthreads();
  }
}

}  // namespace

template <>
void run<Backend::cuda>(const BilateralArgs& args, const Context& context) {
  const int64_t fixed_size = args.x.channels == 1
                                 ? block_size(CudaTile<float, 1, false>{args, kTileRows})
                                 : block_size(CudaTile<float, 3, false>{args, kTileRows});
  const bool fits = !args.sphere.count && fixed_size * int64_t{sizeof(float)} <= kSharedBytes;
  visit_bilateral(args, fits, [&](auto element, auto channels, auto backward) {
    using T = decltype(element);
    constexpr int kChannels = decltype(channels)::value;
    constexpr bool kBackward = decltype(backward)::value;
    const CudaTile<T, kChannels, kBackward> tile{args, kTileRows};
    const int64_t bytes = block_size(tile) * sizeof(T);
    const bool shared = bytes <= kSharedBytes;
    const int64_t most =
        shared ? INT32_MAX
               : std::clamp<int64_t>(kScratchBytes / bytes, 1, 4 * multiprocessors(context));
    const int64_t blocks = std::min(tile.count(), most);
    T* const scratch = shared ? nullptr : static_cast<T*>(context.scratch(blocks * bytes));
    launch(bilateral_kernel<T, kChannels, kBackward>, dim3(blocks), dim3(32, kWarps),
           shared ? bytes : 0, context, args, scratch);
  });
}

}  // namespace oslo

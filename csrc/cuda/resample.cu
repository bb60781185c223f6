// Resampling on CUDA. To the sphere, rings go in runs whose blended rows fit the L2 cache.
#include "common/resample.h"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;
constexpr int kBlended = 8;  // elements of a row for each thread
constexpr int64_t kRunBytes = 32 << 20;
// A warp covers 8 x 4 pixels of the photo, which read far fewer rows of a face than 32 x 1 do.
constexpr int kTileWidth = 8, kTileHeight = 16, kTilesAcross = 4;

// One thread of the block does the ring's trigonometry.
__device__ __forceinline__ RingFilter block_filter(const ResampleArgs& args, int first_ring) {
  auto* const filter = reinterpret_cast<RingFilter*>(shared_memory());
  if (threadIdx.x == 0) *filter = ring_filter(args, first_ring + blockIdx.y);
  __syncthreads();
  return *filter;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    blend_kernel(const ResampleArgs args, int first_ring, float* rows) {
  const RingFilter filter = block_filter(args, first_ring);
  const int size = args.width * args.channels;
  const int first = blockIdx.x * kThreads * kBlended + threadIdx.x;
  if (first >= size) return;
  blend_rows<T, kBlended>(args, filter, first, kThreads, rows + int64_t{size} * blockIdx.y);
}

template <int kLanes>
__global__ void __launch_bounds__(kThreads)
    ring_kernel(const ResampleArgs args, int first_ring, const float* rows) {
  const RingFilter filter = block_filter(args, first_ring);
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= filter.pixels) return;
  filter_ring<kLanes>(args, filter, index, rows + int64_t{args.width} * args.channels * blockIdx.y);
}

template <int kLanes>
__global__ void __launch_bounds__(kTileWidth* kTileHeight) photo_kernel(const ResampleArgs args) {
  const int row = blockIdx.y * kTileHeight + threadIdx.y;
  if (row >= args.height) return;
  const double ring = ring_of_row(args, row);
  const int left = blockIdx.x * kTileWidth * kTilesAcross;
  const int right = smaller(left + kTileWidth * kTilesAcross, args.width);
  for (int column = left + threadIdx.x; column < right; column += kTileWidth) {
    const SphereWindows<1> windows(args, ring, column);
    write_pixel(args, row, column, read_window<kLanes>(args.sphere, args.nside, windows, 0));
  }
}

void to_sphere(const ResampleArgs& args, const Context& context) {
  const int size = args.width * args.channels, rings = 4 * args.nside - 1;
  const int64_t row_bytes = size * sizeof(float);
  const int run = int(std::clamp<int64_t>(kRunBytes / row_bytes, 1, rings));
  auto* const rows = static_cast<float*>(context.scratch(run * row_bytes));
  for (int first = 1; first <= rings; first += run) {
    const int count = std::min(run, rings + 1 - first);
    visit_photo(args, [&](auto element) {
      launch(blend_kernel<decltype(element)>, dim3(ceil_div(size, kThreads * kBlended), count),
             dim3(kThreads), sizeof(RingFilter), context, args, first, rows);
    });
    visit_lanes(args, [&](auto lanes) {
      launch(ring_kernel<decltype(lanes)::value>, dim3(ceil_div(4 * args.nside, kThreads), count),
             dim3(kThreads), sizeof(RingFilter), context, args, first, rows);
    });
  }
}

}  // namespace

template <>
void run<Backend::cuda>(const ResampleArgs& args, const Context& context) {
  if (!args.to_photo) return to_sphere(args, context);
  const dim3 blocks(ceil_div(args.width, kTileWidth * kTilesAcross),
                    ceil_div(args.height, kTileHeight));
  visit_lanes(args, [&](auto lanes) {
    launch(photo_kernel<decltype(lanes)::value>, blocks, dim3(kTileWidth, kTileHeight), 0, context,
           args);
  });
}

}  // namespace oslo

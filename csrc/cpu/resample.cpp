// Resampling on the CPU: threads share runs of rings, or tiles of the photo.
#include "common/resample.h"

#include <omp.h>

#include "common/backend.h"
#include "cpu/memory.h"

namespace oslo {
namespace {

constexpr int kBlended = 64;  // elements of a row at a time
constexpr int kTile = 64;     // a photo's row crosses the faces' rows, so tiles keep those cached

void to_sphere(const ResampleArgs& args, const Context& context) {
  const int size = args.width * args.channels;
  const Buffers<float> rows(context, context.threads, size);
  ask_for_huge_pages(args.sphere, sizeof(float) * args.lanes * 12 * args.nside * args.nside);
#pragma omp parallel for schedule(dynamic, 32) num_threads(context.threads) firstprivate(args)
  for (int ring = 1; ring < 4 * args.nside; ++ring) {
    float* const blended = rows[omp_get_thread_num()];
    const RingFilter filter = ring_filter(args, ring);
    visit_photo(args, [&](auto element) {
      for (int first = 0; first < size; first += kBlended) {
        blend_rows<decltype(element), kBlended>(args, filter, first, 1, blended);
      }
    });
    visit_lanes(args, [&](auto lanes) {
      for (int index = 0; index < filter.pixels; ++index) {
        filter_ring<lanes.value>(args, filter, index, blended);
      }
    });
  }
}

// One pixel is a long chain of dependent steps. In short loops, many of them overlap.
template <int kLanes>
__attribute__((noinline, flatten)) void interpolate_run(const ResampleArgs args, double ring,
                                                        int row, int left) {
  const int count = smaller(kTile, args.width - left);
  const SphereWindows<kTile> windows(args, ring, left);
  Pixel<kLanes> pixels[kTile];
  for (int i = 0; i < count; ++i)
    pixels[i] = read_window<kLanes>(args.sphere, args.nside, windows, i);
  for (int i = 0; i < count; ++i) write_pixel(args, row, left + i, pixels[i]);
}

void to_photo(const ResampleArgs& args, const Context& context) {
  ask_for_huge_pages(args.photo, sizeof(float) * args.channels * args.width * args.height);
  const int band = smaller(kTile, ceil_div(args.height, 4 * context.threads));
#pragma omp parallel for schedule(dynamic) num_threads(context.threads) firstprivate(args)
  for (int top = 0; top < args.height; top += band) {
    const int rows = smaller(band, args.height - top);
    double rings[kTile];
    for (int j = 0; j < rows; ++j) rings[j] = ring_of_row(args, top + j);
    visit_lanes(args, [&](auto lanes) {
      for (int left = 0; left < args.width; left += kTile) {
        for (int j = 0; j < rows; ++j) {
          interpolate_run<lanes.value>(args, rings[j], top + j, left);
        }
      }
    });
  }
}

}  // namespace

template <>
void run<kIsa>(const ResampleArgs& args, const Context& context) {
  args.to_photo ? to_photo(args, context) : to_sphere(args, context);
}

}  // namespace oslo

// Lanczos-4 resampling between an equirectangular photo and a HEALPix sphere in xy order.
// The CPU and CUDA kernels are loops around blend_rows and filter_ring one way, and around
// SphereWindows, read_window and write_pixel the other.
//
// To the sphere, the filter is separable: photo rows blend into one row at a ring's latitude, which
// is then filtered along the ring. Both filters widen where the sphere is the coarser grid.
// To the photo, it spans 8 x 8 pixels along the axes of the faces.
#pragma once

#include <array>

#include "common/rings.h"
#include "common/tensor.h"

// Marks a short loop whose steps are independent.
#ifdef __CUDACC__
#define OSLO_VECTOR_LOOP OSLO_UNROLL
#elif defined(_OPENMP)
#define OSLO_VECTOR_LOOP _Pragma("omp simd simdlen(8)")
#else
#define OSLO_VECTOR_LOOP
#endif

namespace oslo {

constexpr int kLanczosTaps = 8;

struct ResampleArgs {
  bool to_photo;
  Dtype dtype;    // of the photo: float32, or to the sphere also uint8 or uint16
  void* photo;    // (height, width, channels)
  float* sphere;  // (12 nside^2, lanes): three channels may be padded to four lanes
  int height, width, channels, lanes, nside;
  double west, north;  // the photo's corner
  double column_angle, row_angle;
  bool wraps, has_north_pole, has_south_pole;
};

// `view` is west, east, south and north, in degrees.
inline ResampleArgs resample_args(Tensor photo, Tensor sphere, int nside,
                                  std::array<double, 4> view, bool to_photo) {
  require(photo.rank == 3 && sphere.rank == 2, "a photo or a sphere has the wrong rank");
  const int64_t height = photo.shape[0], width = photo.shape[1], channels = photo.shape[2];
  const int64_t lanes = sphere.shape[1];
  require(height > 0 && width > 0 && height < 1 << 24 && width < 1 << 24,
          "a photo's size is wrong");
  require(channels == 1 ? lanes == 1 : channels == 3 && (lanes == 3 || lanes == 4),
          "resampling takes one channel or three");
  require(nside > 0 && nside <= 13377, "nside is out of range");
  require(
      photo.dtype == Dtype::uint8 || photo.dtype == Dtype::uint16 || photo.dtype == Dtype::float32,
      "a photo must be uint8, uint16 or float32");
  require(!to_photo || photo.dtype == Dtype::float32, "a photo is written in float32");
  require(photo.is_contiguous(), "a photo must be contiguous");
  require(sphere.has_shape({int64_t{12} * nside * nside, lanes}) && sphere.is_contiguous() &&
              sphere.dtype == Dtype::float32 &&
              (lanes != 4 || reinterpret_cast<uintptr_t>(sphere.data) % 16 == 0),
          "a sphere must be whole, contiguous, aligned and float32");
  const auto [west, east, south, north] = view;
  constexpr double kRadians = kPi / 180, kSlack = 1e-9;
  require(fabs(west) <= 720 && east - west <= 360 + kSlack && south >= -90 - kSlack &&
              north <= 90 + kSlack && (east - west) / width > 1e-4 &&
              (north - south) / height > 1e-4,
          "the view is out of range");
  const bool wraps = east - west > 360 - kSlack;
  return {to_photo,
          photo.dtype,
          photo.data,
          static_cast<float*>(sphere.data),
          int(height),
          int(width),
          int(channels),
          int(lanes),
          nside,
          west * kRadians,
          north * kRadians,
          (east - west) * kRadians / width,
          (north - south) * kRadians / height,
          wraps,
          wraps && north > 90 - kSlack,
          wraps && south < kSlack - 90};
}

// sinc(x) sinc(x / 4), to 1.2e-4: its zeros times a fitted polynomial, which vectorises.
OSLO_HD float lanczos(float x) {
  const float s = smaller(x * x, 16.0f), end = 16 - s;
  const float rest =
      1.08498066e-04f +
      s * (-2.82777283e-05f +
           s * (3.39238743e-06f +
                s * (-2.35303785e-07f + s * (9.23422568e-09f + s * -1.57951865e-10f))));
  return (1 - s) * (4 - s) * (9 - s) * end * end * rest;
}

OSLO_HD int mirrored(int index, int size) {
  const int folded = wrapped(index, 2 * size);
  return folded < size ? folded : 2 * size - 1 - folded;
}

// How one ring reads the photo. A stretch widens the filter.
struct RingFilter {
  int ring, pixels;
  double row;
  float row_stretch, column_stretch;
  double columns_per_phase;
};

OSLO_HD RingFilter ring_filter(const ResampleArgs& args, int ring) {
  const int nside = args.nside, quarter = ring_quarter(nside, ring);
  const double row = (args.north - ring_latitude(nside, ring)) / args.row_angle - 0.5;
  const double columns_per_pixel = kPi / 2 / quarter / args.column_angle;
  // Rings are staggered, so together they hold finer detail than one of them does.
  const double equator = kPi / 2 / nside / args.column_angle;
  const double across = columns_per_pixel / smaller(larger(equator, 1.0), 4.0 / 3);
  const double down = 0.9 / nside / args.row_angle;
  return {ring,
          4 * quarter,
          row,
          float(larger(down, 1.0)),
          float(larger(across, 1.0)),
          columns_per_pixel / 2};
}

// Writes the elements first + i * stride, for i < kCount, of the row at the ring's latitude.
template <class T, int kCount>
OSLO_HD void blend_rows(const ResampleArgs& args, const RingFilter& filter, int first, int stride,
                        float* blended) {
  const int size = args.width * args.channels;
  const int top = int(ceil(filter.row - 4 * filter.row_stretch));
  const int taps = int(ceilf(kLanczosTaps * filter.row_stretch));
  const float start = float(top - filter.row), step = 1 / filter.row_stretch;
  float sums[kCount] = {}, total = 0;
  for (int tap = 0; tap < taps; ++tap) {
    const float weight = lanczos((start + tap) * step);
    const int y = top + tap;
    const bool inside = y >= 0 && y < args.height;
    const bool over_pole = !inside && wrapped(y, 2 * args.height) >= args.height &&
                           (y < 0 ? args.has_north_pole : args.has_south_pole);
    const T* row =
        static_cast<const T*>(args.photo) + int64_t{inside ? y : mirrored(y, args.height)} * size;
    total += weight;
    if (!over_pole && first + (kCount - 1) * stride < size) {
      OSLO_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += weight * row[first + i * stride];
    } else {
      const int shift = over_pole ? args.width / 2 * args.channels : 0;
      OSLO_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += weight * row[(first + i * stride + shift) % size];
    }
  }
  const float scale = 1 / total;
  OSLO_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (first + i * stride < size) blended[first + i * stride] = sums[i] * scale;
  }
}

template <int kLanes>
struct alignas(kLanes == 4 ? 16 : 4) Pixel {
  static constexpr int kChannels = kLanes == 1 ? 1 : 3;
  float lane[kLanes];
};

// Writes the `index`-th pixel of the ring from its blended row.
template <int kLanes>
OSLO_HD void filter_ring(const ResampleArgs& args, const RingFilter& filter, int index,
                         const float* blended) {
  constexpr int kChannels = Pixel<kLanes>::kChannels;
  const int phase = 2 * index + first_phase(args.nside, filter.ring);
  const double turn = 2 * filter.pixels * filter.columns_per_phase;
  double column = phase * filter.columns_per_phase - args.west * (1 / args.column_angle) - 0.5;
  column -= turn * floor((column - (args.width - 1) / 2.0) * (1 / turn) + 0.5);
  const int left = int(ceil(column - 4 * filter.column_stretch));
  const float start = float(left - column), step = 1 / filter.column_stretch;

  Pixel<kLanes> sum{};
  float total = 0;
  for (int done = 0; done < kLanczosTaps * filter.column_stretch; done += kLanczosTaps) {
    float weights[kLanczosTaps];
    OSLO_VECTOR_LOOP
    for (int i = 0; i < kLanczosTaps; ++i) weights[i] = lanczos((start + (done + i)) * step);
    const auto add = [&](int i, const float* values) {
      total += weights[i];
      OSLO_UNROLL
      for (int c = 0; c < kChannels; ++c) sum.lane[c] += weights[i] * values[c];
    };
    const int x = left + done;
    if (x >= 0 && x + kLanczosTaps <= args.width) {
      const float* const run = blended + x * kChannels;
      OSLO_UNROLL
      for (int i = 0; i < kLanczosTaps; ++i) add(i, run + i * kChannels);
    } else {
      OSLO_UNROLL
      for (int i = 0; i < kLanczosTaps; ++i) {
        add(i, blended + kChannels * (args.wraps ? wrapped(x + i, args.width)
                                                 : mirrored(x + i, args.width)));
      }
    }
  }
  const float scale = 1 / total;
  OSLO_UNROLL
  for (int c = 0; c < kChannels; ++c) sum.lane[c] *= scale;
  reinterpret_cast<Pixel<kLanes>*>(args.sphere)[ring_pixel(args.nside, filter.ring, phase)] = sum;
}

OSLO_HD double ring_of_row(const ResampleArgs& args, int row) {
  return ring_at(args.nside, args.north - (row + 0.5) * args.row_angle);
}

// The 8 x 8 pixels around each of kCount points, from (x, y) on in a quadrant's frame. The CPU
// places a run of them at once, in vectors.
template <int kCount>
struct SphereWindows {
  int quadrant[kCount], x[kCount], y[kCount];
  float across[kLanczosTaps][kCount], down[kLanczosTaps][kCount], scale[kCount];

  OSLO_HD SphereWindows(const ResampleArgs& args, double ring, int first_column) {
    const double sum = 2 * args.nside - 1 - ring, quarter = ring_quarter(args.nside, ring);
    float left[kCount], top[kCount];
    for (int n = 0; n < kCount; ++n) {
      // The nudge puts a column on a seam in the same quadrant after any quarter turn.
      const double quadrants =
          (args.west + (first_column + n + 0.5) * args.column_angle) * (2 / kPi) + 1e-12;
      const double whole = floor(quadrants), difference = (2 * (quadrants - whole) - 1) * quarter;
      const double exact_x = (sum + difference) / 2, exact_y = (sum - difference) / 2;
      quadrant[n] = int(whole) & 3;
      x[n] = int(floor(exact_x)) - 3;
      y[n] = int(floor(exact_y)) - 3;
      left[n] = float(x[n] - exact_x);
      top[n] = float(y[n] - exact_y);
    }
    for (int n = 0; n < kCount; ++n) {
      float across_sum = 0, down_sum = 0;
      OSLO_UNROLL
      for (int i = 0; i < kLanczosTaps; ++i) {
        across_sum += across[i][n] = lanczos(left[n] + i);
        down_sum += down[i][n] = lanczos(top[n] + i);
      }
      scale[n] = 1 / (across_sum * down_sum);
    }
  }
};

template <int kLanes, int kCount>
OSLO_HD Pixel<kLanes> read_window(const float* sphere, int nside,
                                  const SphereWindows<kCount>& windows, int n) {
  const int quadrant = windows.quadrant[n], x = windows.x[n], y = windows.y[n];
  const auto* pixels = reinterpret_cast<const Pixel<kLanes>*>(sphere);
  const auto fits = [&](int start) {
    return start >= -nside && (start < 0 ? start + nside : start) + kLanczosTaps <= nside;
  };
#ifdef __CUDACC__
  float columns[kLanczosTaps * kLanes] = {};
#else
  typedef float Run
      __attribute__((vector_size(kLanczosTaps * sizeof(float)), aligned(4), may_alias));
  Run runs[kLanes] = {};
  const float* const columns = reinterpret_cast<const float*>(runs);
#endif
  const auto add_row = [&](const Pixel<kLanes>* row, float weight) {
#ifdef __CUDACC__
    OSLO_UNROLL
    for (int i = 0; i < kLanczosTaps; ++i) {
      const Pixel<kLanes> pixel = row[i];
      OSLO_UNROLL
      for (int c = 0; c < kLanes; ++c) columns[i * kLanes + c] += weight * pixel.lane[c];
    }
#else
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) runs[i] += weight * reinterpret_cast<const Run*>(row)[i];
#endif
  };
  if (fits(x) && fits(y)) {
    const Pixel<kLanes>* corner = pixels + frame_pixel(nside, quadrant, x, y);
    OSLO_UNROLL
    for (int j = 0; j < kLanczosTaps; ++j) add_row(corner + j * nside, windows.down[j][n]);
  } else {
    for (int j = 0; j < kLanczosTaps; ++j) {
      Pixel<kLanes> row[kLanczosTaps];
      for (int i = 0; i < kLanczosTaps; ++i) {
        row[i] = pixels[continued_pixel(nside, quadrant, x + i, y + j)];
      }
      add_row(row, windows.down[j][n]);
    }
  }
  Pixel<kLanes> sum{};
  OSLO_UNROLL
  for (int i = 0; i < kLanczosTaps; ++i) {
    OSLO_UNROLL
    for (int c = 0; c < kLanes; ++c) {
      sum.lane[c] += windows.across[i][n] * columns[i * kLanes + c];
    }
  }
  OSLO_UNROLL
  for (int c = 0; c < kLanes; ++c) sum.lane[c] *= windows.scale[n];
  return sum;
}

template <int kLanes>
OSLO_HD void write_pixel(const ResampleArgs& args, int row, int column, Pixel<kLanes> pixel) {
  constexpr int kChannels = Pixel<kLanes>::kChannels;
  float* const values =
      static_cast<float*>(args.photo) + (int64_t{row} * args.width + column) * kChannels;
  OSLO_UNROLL
  for (int c = 0; c < kChannels; ++c) values[c] = pixel.lane[c];
}

// Calls `function` with the sphere's lanes as a compile-time constant.
template <class Function>
void visit_lanes(const ResampleArgs& args, Function&& function) {
  if (args.lanes == 1) return function(std::integral_constant<int, 1>{});
  if (args.lanes == 3) return function(std::integral_constant<int, 3>{});
  function(std::integral_constant<int, 4>{});
}

// Calls `function` with a value of the photo's type.
template <class Function>
void visit_photo(const ResampleArgs& args, Function&& function) {
  if (args.dtype == Dtype::uint8) return function(uint8_t{});
  if (args.dtype == Dtype::uint16) return function(uint16_t{});
  function(float{});
}

}  // namespace oslo

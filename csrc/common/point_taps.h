// Makes the table with which regrid.h reads a whole HEALPix sphere at any points: those at given
// longitudes and latitudes, or given directions after a rotation. A point that is not on the sphere
// gets no weight.
#pragma once

#include "common/points.h"
#include "common/regrid.h"
#include "common/resample.h"

// Unrolled, a loop over a window's taps would spill a GPU's registers.
#ifdef __CUDA_ARCH__
#define OSLO_WINDOW_LOOP _Pragma("unroll 1")
#else
#define OSLO_WINDOW_LOOP
#endif

namespace oslo {

enum class Interpolation { nearest, bilinear, lanczos };

template <Interpolation kMethod>
constexpr int kPointTaps = kMethod == Interpolation::nearest    ? 1
                           : kMethod == Interpolation::bilinear ? 4
                                                                : kLanczosTaps * kLanczosTaps;

struct PointTapsArgs {
  Interpolation method;
  PixelOrder order;
  Dtype dtype;  // of the weights: float32 or float64
  int nside, tables, points;
  // Longitudes and latitudes in degrees and float64, or x, y and z in the weights' type.
  const void* coordinates;
  int64_t coordinate_stride;
  const void* rotations;    // (tables, 3, 3) in the weights' type, or null
  const void* colatitudes;  // of rings 0 to 4 nside, the poles too, in the coordinates' type
  int32_t* sources;         // (tables, points, taps)
  void* weights;
};

inline PointTapsArgs point_taps_args(Tensor sources, Tensor weights, Tensor coordinates,
                                     std::optional<Tensor> rotations, Tensor colatitudes, int nside,
                                     int order, int method) {
  require(nside > 0 && nside <= 13377, "nside is out of range");
  require(order >= 0 && order < 4 && method >= 0 && method < 3, "no such order or method");
  require(weights.dtype == accumulator_of(weights.dtype), "weights are float32 or float64");
  const Dtype real = rotations ? weights.dtype : Dtype::float64;
  require(coordinates.has_shape({rotations ? 3 : 2, Tensor::kAny}) && coordinates.dtype == real &&
              (coordinates.strides[1] == 1 || coordinates.shape[1] == 1),
          "the points have the wrong shape or dtype");
  require(!rotations || (rotations->has_shape({Tensor::kAny, 3, 3}) && rotations->is_contiguous() &&
                         rotations->dtype == real),
          "the rotations have the wrong shape or dtype");
  require(colatitudes.has_shape({4 * nside + 1}) && colatitudes.is_contiguous() &&
              colatitudes.dtype == real,
          "the rings have the wrong shape or dtype");
  const int64_t tables = rotations ? rotations->shape[0] : 1, points = coordinates.shape[1];
  const int widths[] = {kPointTaps<Interpolation::nearest>, kPointTaps<Interpolation::bilinear>,
                        kPointTaps<Interpolation::lanczos>};
  const int64_t taps = tables * points * widths[method];
  require(int32_list(sources) && sources.has_shape({taps}) && weights.has_shape({taps}) &&
              weights.is_contiguous() && reinterpret_cast<uintptr_t>(sources.data) % 16 == 0 &&
              reinterpret_cast<uintptr_t>(weights.data) % 16 == 0,
          "the table does not fit the points");
  return {Interpolation(method),
          PixelOrder(order),
          weights.dtype,
          nside,
          int(tables),
          int(points),
          coordinates.data,
          coordinates.strides[0],
          rotations ? rotations->data : nullptr,
          colatitudes.data,
          static_cast<int32_t*>(sources.data),
          weights.data};
}

// The inverse of ring_pixel.
OSLO_HD RingPlace<int> ring_place(int nside, int xy) {
  const int line = xy / nside, face = line / nside, x = xy - line * nside, y = line - face * nside;
  const int ring = (face / 4 + 2) * nside - 1 - x - y, quarter = ring_quarter(nside, ring);
  const int phase = (face % 4 * 2 + (face / 4 != 1)) * quarter + x - y;
  return {ring, phase < 0 ? phase + 8 * quarter : phase};
}

constexpr int kCentredRings = 5;

// Near a pole the faces' axes bend, and a window's centre of weight is over half a pixel from its
// point. This tilts the weights, each in proportion to its size, until the two coincide.
template <class Wide>
OSLO_HD void centre_window(int nside, double ring, float quadrants, const int32_t* xy,
                           Wide* weights) {
  constexpr int kTaps = kPointTaps<Interpolation::lanczos>;
  const bool north = ring < 2 * nside;
  // The taps as seen from above the pole, with the point at the origin and the pole along -u.
  float us[kTaps], vs[kTaps];
  OSLO_WINDOW_LOOP
  for (int tap = 0; tap < kTaps; ++tap) {
    const RingPlace<int> place = ring_place(nside, xy[tap]);
    us[tap] = north ? place.ring : 4 * nside - place.ring;
    vs[tap] = place.phase / (8.0f * ring_quarter(nside, place.ring)) - quadrants / 4;
  }
  const float from_pole = north ? ring : 4 * nside - ring;
  OSLO_WINDOW_LOOP
  for (int tap = 0; tap < kTaps; ++tap) {
    const float radius = us[tap], angle = (vs[tap] - floorf(vs[tap] + 0.5f)) * float(2 * kPi);
    const float half_sine = angle / 2 * sine_series<5>(angle * angle / 4);
    us[tap] = radius * (1 - 2 * half_sine * half_sine) - from_pole;
    vs[tap] = radius * angle * sine_series<8>(angle * angle);
  }
  float mass = 0, miss_u = 0, miss_v = 0, mean_u = 0, mean_v = 0, uu = 0, uv = 0, vv = 0;
  OSLO_WINDOW_LOOP
  for (int tap = 0; tap < kTaps; ++tap) {
    const float u = us[tap], v = vs[tap], weight = weights[tap], size = fabsf(weight);
    mass += size, miss_u += weight * u, miss_v += weight * v;
    mean_u += size * u, mean_v += size * v;
    uu += size * u * u, uv += size * u * v, vv += size * v * v;
  }
  mean_u /= mass, mean_v /= mass;
  constexpr float kRidge = 1e-4f;  // for a point on a pixel, whose window is that pixel alone
  uu += kRidge - mass * mean_u * mean_u, vv += kRidge - mass * mean_v * mean_v;
  uv -= mass * mean_u * mean_v;
  const float scale = 1 / (uu * vv - uv * uv);
  const float tilt_u = (uv * miss_v - vv * miss_u) * scale;
  const float tilt_v = (uv * miss_u - uu * miss_v) * scale;
  OSLO_WINDOW_LOOP
  for (int tap = 0; tap < kTaps; ++tap) {
    weights[tap] +=
        fabsf(float(weights[tap])) * (tilt_u * (us[tap] - mean_u) + tilt_v * (vs[tap] - mean_v));
  }
}

// The window that resample.h reads for a photo's pixel.
template <class Real, class Wide>
OSLO_HD void lanczos_taps(const PointTapsArgs& args, Point<Real> point, int32_t* sources,
                          Wide* weights) {
  const int nside = args.nside;
  ResampleArgs one_column{};
  one_column.nside = nside;
  one_column.west = point.quadrants * (kPi / 2);
  const Real ring = point.ring(nside);
  const SphereWindows<1> window(one_column, ring, 0);
  const int quadrant = window.quadrant[0], x = window.x[0], y = window.y[0];
  const auto on_one_face = [&](int start) {
    return start >= (start < 0 ? -nside : 0) && start + kLanczosTaps <= (start < 0 ? 0 : nside);
  };
  const int corner = on_one_face(x) && on_one_face(y) ? frame_pixel(nside, quadrant, x, y) : -1;
  OSLO_UNROLL
  for (int j = 0; j < kLanczosTaps; ++j) {
    const float down = window.down[j][0] * window.scale[0] * float(point.presence);
    OSLO_VECTOR_LOOP
    for (int i = 0; i < kLanczosTaps; ++i) {
      weights[j * kLanczosTaps + i] = down * window.across[i][0];
      sources[j * kLanczosTaps + i] = corner + j * nside + i;
    }
  }
  constexpr int kTaps = kPointTaps<Interpolation::lanczos>;
  OSLO_WINDOW_LOOP
  for (int tap = 0; corner < 0 && tap < kTaps; ++tap) {
    sources[tap] = continued_pixel(nside, quadrant, x + tap % kLanczosTaps, y + tap / kLanczosTaps);
  }
  if (point.presence && smaller(ring, 4 * nside - ring) < smaller(kCentredRings, nside)) {
    centre_window(nside, ring, point.quadrants, sources, weights);
  }
  if (args.order == PixelOrder::nested) {
    const int bits = int(log2f(nside) + 0.5f), last = nside - 1;
    OSLO_WINDOW_LOOP
    for (int tap = 0; tap < kTaps; ++tap) {
      const int xy = sources[tap];
      sources[tap] = (xy & -(nside * nside)) | interleaved(xy & last, xy >> bits & last);
    }
  } else if (args.order != PixelOrder::xy) {
    OSLO_WINDOW_LOOP
    for (int tap = 0; tap < kTaps; ++tap) {
      sources[tap] = pixel_number(args.order, nside, ring_place(nside, sources[tap]));
    }
  }
}

// One kind of table, with its choices made at compile time. A Real is a Scalar or a vector of them.
template <class WideType, bool kRotated, Interpolation kMethod>
struct PointTaps {
  using Wide = WideType;
  using Scalar = std::conditional_t<kRotated, Wide, double>;
  static constexpr int kWidth = kPointTaps<kMethod>;
  static constexpr bool kIsLanczos = kMethod == Interpolation::lanczos;

  // Where a result reads. load(pointer) gives the Real that stands there.
  template <class Load>
  OSLO_HD static auto point(const PointTapsArgs& args, int table, int index, Load load) {
    const Scalar* const given = static_cast<const Scalar*>(args.coordinates) + index;
    const auto first = load(given), second = load(given + args.coordinate_stride);
    if constexpr (kRotated) {
      return turned_back(static_cast<const Scalar*>(args.rotations) + 9 * table, first, second,
                         load(given + 2 * args.coordinate_stride));
    } else {
      return point_at(first, second);
    }
  }

  // Not for Lanczos, whose windows follow the faces.
  template <class Real, class Int, class Weight>
  OSLO_HD static void find(const PointTapsArgs& args, Point<Real> point, Real ring,
                           RingPlace<Int>* places, Weight* weights) {
    if constexpr (kMethod == Interpolation::nearest) {
      *places = nearest_pixel(args.nside, point, ring);
      *weights = point.presence;
    } else {
      bilinear_taps(args.nside, static_cast<const Scalar*>(args.colatitudes), point, ring, places,
                    weights);
    }
  }
};

// Calls `function` with an enumerator, at most kLast, as a compile-time constant.
template <auto kLast, class Enum, class Function>
void visit_enum(Enum value, Function&& function) {
  if (value == kLast) return function(std::integral_constant<Enum, kLast>{});
  constexpr int kNumber = int(kLast);
  if constexpr (kNumber > 0) visit_enum<Enum(kNumber - 1)>(value, function);
}

// Calls `function` with the PointTaps that `args` asks for.
template <class Function>
void visit_point_taps(const PointTapsArgs& args, Function&& function) {
  visit_enum<Interpolation::lanczos>(args.method, [&](auto method) {
    constexpr Interpolation kMethod = decltype(method)::value;
    const bool single = args.dtype == Dtype::float32;
    if (single && args.rotations) return function(PointTaps<float, true, kMethod>{});
    if (single) return function(PointTaps<float, false, kMethod>{});
    if (args.rotations) return function(PointTaps<double, true, kMethod>{});
    function(PointTaps<double, false, kMethod>{});
  });
}

}  // namespace oslo

// Points on the sphere, and the HEALPix pixels at and around them. rings.h explains the terms.
//
// A new rotation should cost little more than moving the signal. So nothing here branches on a
// point or calls a library: a Real is one number on a GPU and a vector on the CPU, and an Int has
// as many lanes.
#pragma once

#include "common/rings.h"

namespace oslo {

enum class PixelOrder { nested, ring, xy, pad_xy };

// The CPU specialises this for its vectors.
template <class Real>
struct Maths {
  using Scalar = Real;
  using Int = int32_t;

  OSLO_HD static Int truncated(Real value) { return Int(value); }
  OSLO_HD static Real real(Int value) { return Real(value); }
  OSLO_HD static Real floor(Real value) { return std::floor(value); }
  OSLO_HD static Real sqrt(Real value) { return std::sqrt(value); }
  OSLO_HD static Real look_up(const Scalar* table, Int index) { return table[index]; }
};

// `value` in each lane.
template <class Real>
OSLO_HD Real every(double value) {
  return typename Maths<Real>::Scalar(value) - Real{};
}

template <class Value>
OSLO_HD Value clamped(Value value, Value low, Value high) {
  return larger(smaller(value, high), low);
}

// 1 - s / (n (n + 1)) (1 - s / ((n + 2) (n + 3)) (...)): sin(x) / x at s = x^2.
template <int kTerms, int kN = 2, class Real>
OSLO_HD Real sine_series(Real s) {
  Real rest = every<Real>(1);
  if constexpr (kTerms > 1) rest = sine_series<kTerms - 1, kN + 2>(s);
  return 1 - s * every<Real>(1.0 / (kN * (kN + 1))) * rest;
}

// 1 / n - s (1 / (n + 2) - ...): atan(x) / x at s = x^2.
template <int kTerms, int kN = 1, class Real>
OSLO_HD Real arctangent_series(Real s) {
  Real rest = every<Real>(1.0 / (kN + 2));
  if constexpr (kTerms > 1) rest = arctangent_series<kTerms - 1, kN + 2>(s);
  return every<Real>(1.0 / kN) - s * rest;
}

template <class Real>
constexpr bool kIsSingle = sizeof(typename Maths<Real>::Scalar) == 4;

// atan2, from 0 to pi for y >= 0.
template <class Real>
OSLO_HD Real half_turn_angle(Real y, Real x) {
  const Real along = larger(x, -x), low = smaller(along, y), high = larger(along, y);
  const auto steep = low > every<Real>(0.41421356) * high;  // then measured from 45 degrees
  const Real t = (steep ? low - high : low) / larger(steep ? low + high : high, every<Real>(1e-30));
  const Real octant = t * arctangent_series<(kIsSingle<Real> ? 7 : 18)>(t * t) +
                      (steep ? every<Real>(kPi / 4) : Real{});
  const Real quadrant = y > along ? every<Real>(kPi / 2) - octant : octant;
  return x < 0 ? every<Real>(kPi) - quadrant : quadrant;
}

template <class Real>
struct Point {
  Real colatitude;
  Real quadrants;  // the longitude, from 0 to 4
  Real presence;   // 1, or 0 if the point is not on the sphere

  OSLO_HD static Point checked(Real colatitude, Real quadrants) {
    const auto valid =
        (colatitude >= 0) & (colatitude <= every<Real>(kPi)) & (quadrants >= 0) & (quadrants <= 4);
    return {valid ? colatitude : Real{}, valid ? quadrants : Real{},
            valid ? every<Real>(1) : Real{}};
  }

  // As ring_at.
  OSLO_HD Real ring(int nside) const {
    const Real half = smaller(colatitude, every<Real>(kPi) - colatitude) / 2,
               side = every<Real>(nside);
    const Real sine = half * sine_series<(kIsSingle<Real> ? 4 : 8)>(half * half);
    const Real in_cap = every<Real>(2.449489742783178) * sine;  // the root of 6
    const Real from_pole = side * (in_cap < 1 ? in_cap : every<Real>(0.5) + 3 * sine * sine);
    return colatitude < every<Real>(kPi / 2) ? from_pole : 4 * side - from_pole;
  }
};

// In degrees. A latitude that rounding has carried just past a pole is that pole.
template <class Real>
OSLO_HD Point<Real> point_at(Real lon, Real lat) {
  const Real turns = lon / 360, kept = clamped(lat, every<Real>(-90), every<Real>(90));
  lat = larger(lat - kept, kept - lat) < 1e-4 ? kept : lat;
  return Point<Real>::checked((90 - lat) / 180 * kPi, 4 * (turns - Maths<Real>::floor(turns)));
}

// The point that a 3 x 3 rotation carries to direction (a, b, c).
template <class Scalar, class Real>
OSLO_HD Point<Real> turned_back(const Scalar* rotation, Real a, Real b, Real c) {
  const Real x = rotation[0] * a + rotation[3] * b + rotation[6] * c;
  const Real y = rotation[1] * a + rotation[4] * b + rotation[7] * c;
  const Real z = rotation[2] * a + rotation[5] * b + rotation[8] * c;
  const Real zero_or_nan = 0 * (x + y + z);
  const Real east = half_turn_angle(larger(y, -y), x) * Scalar(2 / kPi) + zero_or_nan;
  return Point<Real>::checked(half_turn_angle(Maths<Real>::sqrt(x * x + y * y), z),
                              y < 0 ? 4 - east : east);
}

template <class Int>
struct RingPlace {
  Int ring, phase;
};

// ring_quarter, for vectors too.
template <class Value>
OSLO_HD Value quarter_of(Value nside, Value ring) {
  return smaller(smaller(ring, 4 * nside - ring), nside);
}

// The bits of x and y, both below 2^15, in turn.
template <class Int>
OSLO_HD Int interleaved(Int x, Int y) {
  Int word = y << 16 | x;
  const auto swap_bits = [&](int mask, int distance) {
    const Int differing = (word ^ word >> distance) & mask;
    word ^= differing ^ differing << distance;
  };
  swap_bits(0x0000ff00, 8), swap_bits(0x00f000f0, 4), swap_bits(0x0c0c0c0c, 2),
      swap_bits(0x22222222, 1);
  return word;
}

// As ring_pixel, in any order.
template <class Int>
OSLO_HD Int pixel_number(PixelOrder order, int nside, RingPlace<Int> place) {
  const auto [ring, phase] = place;
  const Int side = Int{} + nside, quarter = quarter_of(side, ring);
  if (order == PixelOrder::ring) {
    const Int north = 2 * quarter * (quarter - 1) + 4 * side * (ring - quarter);
    return (ring > 3 * side ? 12 * side * side - 2 * quarter * (quarter + 1) : north) +
           (phase >> 1);
  }
  const auto far_half = phase >= 4 * quarter;
  const Int in_half = far_half ? phase - 4 * quarter : phase;
  const auto odd = in_half >= 2 * quarter;
  const Int quadrant = (far_half ? Int{} + 2 : Int{}) + (odd ? Int{} + 1 : Int{});
  const Int sum = 2 * side - 1 - ring, difference = in_half - (odd ? 3 * quarter : quarter);
  const Int x = (sum + difference) >> 1, y = (sum - difference) >> 1;
  const Int x_below = x >> 31, y_below = y >> 31;  // all ones on the next face to the south
  const Int face = ((quadrant - (y_below & ~x_below)) & 3) - 4 * (x_below + y_below);
  const Int column = x + (side & x_below), row = y + (side & y_below);
  const Int first = face * (nside * nside);
  if (order == PixelOrder::nested) return first + interleaved(column, row);
  return order == PixelOrder::xy ? first + row * nside + column
                                 : first + (nside * nside - 1) - (column * nside + row);
}

// The pixel that holds the point. Here and below, `exact` is point.ring(nside).
template <class Real, class Int = typename Maths<Real>::Int>
OSLO_HD RingPlace<Int> nearest_pixel(int nside, Point<Real> point, Real exact) {
  using M = Maths<Real>;
  const Int side = Int{} + nside, quadrant = smaller(M::truncated(point.quadrants), Int{} + 3);
  const Real east =
      (2 * (point.quadrants - M::real(quadrant)) - 1) * quarter_of(M::real(side), exact);
  const auto along = [&](Real offset) {  // an axis of the quadrant's frame
    return clamped(M::truncated(M::floor(M::real(side) + (offset - exact) / 2)), -side, side - 1);
  };
  const Int x = along(east), y = along(-east), ring = 2 * side - 1 - x - y;
  const Int quarter = quarter_of(side, ring), phase = (2 * quadrant + 1) * quarter + x - y;
  return {ring, phase < 8 * quarter ? phase : Int{}};
}

// Two pixels on the ring above the point and two on the ring below, weighted linearly in longitude
// and colatitude. A pole counts as the mean of the four pixels around it. This is healpy's rule.
template <class Scalar, class Real, class Int, class Weight>
OSLO_HD void bilinear_taps(int nside, const Scalar* colatitudes, Point<Real> point, Real exact,
                           RingPlace<Int>* places, Weight* weights) {
  using M = Maths<Real>;
  const Int side = Int{} + nside, last = 4 * side - 1;
  const Int above = smaller(M::truncated(exact), last);
  const Real top = M::look_up(colatitudes, above), bottom = M::look_up(colatitudes + 1, above);
  const Real down = clamped((point.colatitude - top) / (bottom - top), Real{}, every<Real>(1));
  const Real of_pole = (M::real(above) == 0          ? 1 - down
                        : M::real(above - last) == 0 ? down
                                                     : Real{}) /
                       4;
  const auto add_pair = [&](Int wanted, Real share, int first) {
    const Int ring = clamped(wanted, Int{} + 1, last), quarter = quarter_of(side, ring),
              turn = 8 * quarter;
    const Int shift = quarter < side ? Int{} + 1 : ~(ring - side) & 1;  // as first_phase
    const Real along = point.quadrants * M::real(quarter) - M::real(shift) / 2,
               whole = M::floor(along);
    const Int phase = 2 * M::truncated(whole) + shift + (ring == wanted ? Int{} : Int{} + 4);
    const Int west = phase < 0 ? phase + turn : phase < turn ? phase : phase - turn;
    const Real own = M::real(ring - wanted) == 0 ? share : Real{}, east = own * (along - whole);
    places[first] = {ring, west};
    places[first + 1] = {ring, west + 2 < turn ? west + 2 : shift};
    weights[first] = point.presence * (own - east + of_pole);
    weights[first + 1] = point.presence * (east + of_pole);
  };
  add_pair(above, 1 - down, 0);
  add_pair(above + 1, down, 2);
}

}  // namespace oslo

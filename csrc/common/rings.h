// HEALPix as rings of equal latitude (Górski et al., 2005), and where their pixels lie in xy order.
// Rings count from 1 in the north to 4 nside - 1 in the south. Angles are in radians.
#pragma once

#include <cmath>

#include "common/scalar.h"

namespace oslo {

constexpr double kPi = 3.14159265358979323846;

template <class T>
OSLO_HD T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OSLO_HD T larger(T a, T b) {
  return a < b ? b : a;
}

OSLO_HD int wrapped(int value, int period) {
  if (value >= 0 && value < period) return value;
  const int rest = value % period;
  return rest < 0 ? rest + period : rest;
}

// A quarter of the ring's pixels.
template <class T>
OSLO_HD T ring_quarter(int nside, T ring) {
  return smaller<T>(smaller<T>(ring, 4 * nside - ring), nside);
}

OSLO_HD double ring_latitude(int nside, int ring) {
  const int quarter = ring_quarter(nside, ring);
  if (quarter == nside) return asin((2 * nside - ring) / (1.5 * nside));
  const double north = kPi / 2 - 2 * asin(quarter / (sqrt(6.0) * nside));
  return ring < nside ? north : -north;
}

// The inverse of ring_latitude, between rings too.
OSLO_HD double ring_at(int nside, double latitude) {
  const double from_pole = sqrt(6.0) * nside * sin(kPi / 4 - fabs(latitude) / 2);
  if (from_pole >= nside) return nside * (2 - 1.5 * sin(latitude));
  return latitude > 0 ? from_pole : 4 * nside - from_pole;
}

// A pixel's longitude is `phase` half pixels of its ring. This is the phase of the ring's first.
OSLO_HD int first_phase(int nside, int ring) {
  return ring < nside || ring > 3 * nside || (ring - nside) % 2 == 0;
}

// Each quadrant of longitude has a frame: that of its northern face, continued southwards. So x and
// y from -nside to nside - 1 cover that face, two equatorial ones, and the southern one.
OSLO_HD int frame_pixel(int nside, int quadrant, int x, int y) {
  const int face = x >= 0 && y >= 0 ? quadrant
                   : x < 0 && y < 0 ? 8 + quadrant
                   : x < 0          ? 4 + quadrant
                                    : 4 + (quadrant + 1) % 4;
  return (face * nside + (y < 0 ? y + nside : y)) * nside + (x < 0 ? x + nside : x);
}

// `phase` is from 0 to 8 ring_quarter - 1.
OSLO_HD int ring_pixel(int nside, int ring, int phase) {
  const int quarter = ring_quarter(nside, ring), span = 2 * quarter;
  const int quadrant = (phase >= span) + (phase >= 2 * span) + (phase >= 3 * span);
  const int sum = 2 * nside - 1 - ring, difference = phase - quadrant * span - quarter;
  return frame_pixel(nside, quadrant, (sum + difference) / 2, (sum - difference) / 2);
}

// frame_pixel for any x and y. Beyond a polar seam the frame follows the rings, on which it is
// smooth, and beyond a pole it goes down the far side.
OSLO_HD int continued_pixel(int nside, int quadrant, int x, int y) {
  if (smaller(x, y) >= -nside && larger(x, y) < nside) return frame_pixel(nside, quadrant, x, y);
  int ring = 2 * nside - 1 - x - y, octant = 2 * quadrant + 1;
  if (ring < 1 || ring >= 4 * nside) {
    ring = smaller(larger(ring < 1 ? -ring : 8 * nside - ring, 1), 4 * nside - 1);
    octant += 4;
  }
  const int quarter = ring_quarter(nside, ring);
  const int phase = wrapped(octant * quarter + x - y, 8 * quarter);
  return ring_pixel(nside, ring, phase / 2 * 2 + first_phase(nside, ring));
}

}  // namespace oslo

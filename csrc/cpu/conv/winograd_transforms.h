// Winograd's F(4 x 4, 3 x 3) at the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2016):
//
//   outputs = A^T [(G taps G^T) . (B^T inputs B)] A
//
// takes 36 products for a square where the direct sum takes 144. The weight gradient uses the same
// 36 points through the adjoints of A^T and G. Every value here is a vector of channels.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/schedule.h"

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kSpan = kSquare + 2, kPoints = kSpan * kSpan;

struct InputsToPoints {  // B^T
  static constexpr int kFrom = kSpan, kTo = kSpan;
  static OSLO_INLINE void apply(const Floats* d, Floats* p) {
    const Floats even1 = d[4] - 4 * d[2], odd1 = d[3] - 4 * d[1];
    const Floats even2 = d[4] - d[2], odd2 = d[3] - d[1];
    p[0] = even2 + 4 * (d[0] - d[2]);
    p[1] = even1 + odd1;
    p[2] = even1 - odd1;
    p[3] = even2 + 2 * odd2;
    p[4] = even2 - 2 * odd2;
    p[5] = (d[5] - d[3]) - 4 * odd2;
  }
};

struct TapsToPoints {  // G
  static constexpr int kFrom = 3, kTo = kSpan;
  static OSLO_INLINE void apply(const Floats* g, Floats* p) {
    const Floats even1 = (g[0] + g[2]) * (-1.f / 6), even2 = g[0] * (1.f / 24) + g[2] * (1.f / 6);
    p[0] = g[0] * 0.25f;
    p[1] = even1 - g[1] * (1.f / 6);
    p[2] = even1 + g[1] * (1.f / 6);
    p[3] = even2 + g[1] * (1.f / 12);
    p[4] = even2 - g[1] * (1.f / 12);
    p[5] = g[2];
  }
};

struct PointsToTaps {  // G^T
  static constexpr int kFrom = kSpan, kTo = 3;
  static OSLO_INLINE void apply(const Floats* p, Floats* g) {
    const Floats sum1 = (p[1] + p[2]) * (-1.f / 6), sum2 = p[3] + p[4];
    g[0] = sum1 + p[0] * 0.25f + sum2 * (1.f / 24);
    g[1] = (p[2] - p[1]) * (1.f / 6) + (p[3] - p[4]) * (1.f / 12);
    g[2] = sum1 + p[5] + sum2 * (1.f / 6);
  }
};

struct PointsToOutputs {  // A^T
  static constexpr int kFrom = kSpan, kTo = kSquare;
  static OSLO_INLINE void apply(const Floats* p, Floats* y) {
    const Floats sum1 = p[1] + p[2], difference1 = p[1] - p[2];
    const Floats sum2 = p[3] + p[4], difference2 = p[3] - p[4];
    y[0] = p[0] + sum1 + sum2;
    y[1] = difference1 + 2 * difference2;
    y[2] = sum1 + 4 * sum2;
    y[3] = difference1 + 8 * difference2 + p[5];
  }
};

struct OutputsToPoints {  // A
  static constexpr int kFrom = kSquare, kTo = kSpan;
  static OSLO_INLINE void apply(const Floats* y, Floats* p) {
    const Floats even1 = y[0] + y[2], odd1 = y[1] + y[3];
    const Floats even2 = y[0] + 4 * y[2], odd2 = y[1] + 4 * y[3];
    p[0] = y[0];
    p[1] = even1 + odd1;
    p[2] = even1 - odd1;
    p[3] = even2 + 2 * odd2;
    p[4] = even2 - 2 * odd2;
    p[5] = y[3];
  }
};

// Applies `Matrix` along both axes of the square that get(y, x) gives, and calls put(y, x, value)
// for the results, row by row.
template <class Matrix, class Get, class Put>
OSLO_INLINE void transform(Get&& get, Put&& put) {
  Floats half[Matrix::kTo][Matrix::kFrom], from[Matrix::kFrom], to[Matrix::kTo];
  OSLO_UNROLLED
  for (int x = 0; x < Matrix::kFrom; ++x) {
    OSLO_UNROLLED
    for (int y = 0; y < Matrix::kFrom; ++y) from[y] = get(y, x);
    Matrix::apply(from, to);
    OSLO_UNROLLED
    for (int y = 0; y < Matrix::kTo; ++y) half[y][x] = to[y];
  }
  OSLO_UNROLLED
  for (int y = 0; y < Matrix::kTo; ++y) {
    Matrix::apply(half[y], to);
    OSLO_UNROLLED
    for (int x = 0; x < Matrix::kTo; ++x) put(y, x, to[x]);
  }
}

// A `put` for points that lie `stride` apart.
struct PointWriter {
  float* next;
  int64_t stride;

  OSLO_INLINE void operator()(int, int, Floats value) {
    store(next, value);
    hide_from_optimiser(next += stride);
  }
};

// A `get` for them. It reads in memory's order, which transposes: `put` then takes (x, y, value).
struct PointReader {
  const float* next;
  int64_t stride;

  OSLO_INLINE Floats operator()(int, int) {
    const Floats value = load(next);
    hide_from_optimiser(next += stride);
    return value;
  }
};

// The transforms smear a NaN, an infinity or healpy's UNSEEN over a whole square. The argument is
// a square's energy: the sum of its values, each squared.
OSLO_INLINE bool is_tame(float energy) { return energy < 1e24f; }

// They also spread about 1e-6 of each value over the square, which shows where one quarter of its
// inputs is far larger than another. Such inputs are uneven.
enum class Values { even, uneven, too_large };

// Bit 6 y + x is set where the weights that join two planes can be non-zero at that point. The
// planes of a stride of 2 lack the window's edges, so they need 81 products between them.
inline uint64_t points_in_use(const Pass& pass, int target_plane, int source_plane) {
  constexpr uint64_t kReach[3] = {0b011111, 0b011110, 0b111110};
  uint64_t points = 0;
  for (int spot = 0; spot < kWindow; ++spot) {
    if (pass.tap(target_plane, source_plane, spot) < 0) continue;
    for (int y = 0; y < kSpan; ++y) {
      if (kReach[spot / 3] >> y & 1) points |= kReach[spot % 3] << y * kSpan;
    }
  }
  return points;
}

// The transformed inputs of a group of squares: (source planes, chunks, points, squares, depth).
// A chunk is `depth` input channels, a multiple of kLanes<float>.
struct InputLayout {
  int channels, depth, chunks;
  int64_t stride;

  InputLayout(int channels, int depth, int squares)
      : channels(channels),
        depth(depth),
        chunks(ceil_div(channels, depth)),
        stride(odd_lines<float>(int64_t{squares} * depth)) {}

  int64_t offset(int plane, int chunk) const { return (plane * chunks + chunk) * kPoints * stride; }
  Range chunk(int index) const { return {index * depth, std::min((index + 1) * depth, channels)}; }
};

class InputTransform {
 public:
  InputTransform(const Pass& pass, const Sources& read, Dtype dtype, const InputLayout& layout);

  // Writes row `slot` of each matrix in `points`. Tells what kind of values it read.
  Values operator()(const Square& square, float* points, int slot);

 private:
  const Pass& pass_;
  const Sources read_;
  const Dtype dtype_;
  const InputLayout layout_;
  const std::vector<float> zeros_;
};

}  // namespace OSLO_ISA
}  // namespace oslo

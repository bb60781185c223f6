// The CPU's sums for a float32 signal on the sphere, of one or three channels, that guides itself.
// From positions to a weight is one long chain of dependent instructions, on which a core would
// wait. So one loop finds the exponents, and a second turns them into weights and sums.
#pragma once

#include <vector>

#include "common/bilateral_tile.h"
#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

template <class Lanes, int kChannels>
class SphereSums {
 public:
  using Tile = BilateralTile<Lanes, kChannels, false, true>;

  // As Tile::sum_row. It must see each row in turn from 0 on.
  void sum_row(const Tile& tile, int row, float* sums) {
    const int y = tile.top + row, columns = std::min(Lanes::kWidth, tile.args.width - tile.left);
    if (row == 0 || y % kSpanRows == 0) {
      for (int x = 0; x < columns; x += kSpanColumns) list_neighbours(tile, y, x);
    }
    const auto sum = tile.arc_needed() == Tile::Arc::tiny ? sum_vector<Tile::Arc::tiny>
                                                          : sum_vector<Tile::Arc::small>;
    const auto scales = tile.scales();
    for (int x = 0; x < columns; x += kLanes<float>) {
      sum(tile, scales, tile.centres(row) + x, neighbours_[x / kSpanColumns], sums + x);
    }
  }

 private:
  static constexpr int kAtOnce = 64;

  void list_neighbours(const Tile& tile, int y, int x) {
    std::vector<int>& offsets = neighbours_[x / kSpanColumns];
    const int32_t* const spans = tile.spans_at(y, tile.left + x);
    offsets.clear();
    for (int dy = -tile.args.reach_y; dy <= tile.args.reach_y; ++dy) {
      const int last = spans ? spans[2 * dy + 1] : tile.args.reach_x;
      for (int dx = spans ? spans[2 * dy] : -last; dx <= last; ++dx) {
        if (dx || dy) offsets.push_back(dy * tile.pitch() + dx);
      }
    }
  }

  template <typename Tile::Arc kArc>
  static __attribute__((noinline, flatten)) void sum_vector(const Tile& tile,
                                                            typename Tile::Scales scales,
                                                            const float* here,
                                                            const std::vector<int>& offsets,
                                                            float* sums) {
    const int64_t plane = tile.plane_size();
    Floats centre[kChannels + 3], sum[kChannels] = {}, total = splat(1.f), exponents[kAtOnce];
    for (int p = 0; p < kChannels + 3; ++p) centre[p] = load(here + p * plane);
    scales.arc = kArc;
    for (size_t first = 0; first < offsets.size(); first += kAtOnce) {
      const int* const some = offsets.data() + first;
      const int count = std::min<int>(kAtOnce, offsets.size() - first);
      const auto difference = [&](int n, int p) OSLO_INLINE_LAMBDA {
        return load(here + some[n] + p * plane) - centre[p];
      };
      for (int n = 0; n < count; ++n) {
        const auto towards = [&](int p) OSLO_INLINE_LAMBDA { return difference(n, p); };
        exponents[n] =
            tile.exponent(tile.on_sphere_exponent(towards, scales), towards, scales.range);
      }
      for (int n = 0; n < count; ++n) {
        const Floats weight = Lanes::exp2(exponents[n]);
        for (int c = 0; c < kChannels; ++c) sum[c] += weight * difference(n, c);
        total += weight;
      }
    }
    for (int c = 0; c < kChannels; ++c) store(sums + c * Lanes::kSumsPitch, sum[c]);
    store(sums + kChannels * Lanes::kSumsPitch, total);
  }

  std::vector<int> neighbours_[Lanes::kWidth / kSpanColumns];
};

}  // namespace OSLO_ISA
}  // namespace oslo

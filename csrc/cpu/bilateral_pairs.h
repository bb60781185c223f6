// The CPU's sums for a float32 image of one or three channels that guides itself. Two pixels give
// each other the same weight, so the upper one computes it and leaves it for the lower one.
#pragma once

#include <vector>

#include "common/bilateral_tile.h"
#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

template <class Lanes, int kChannels>
class PairedSums {
 public:
  using Tile = BilateralTile<Lanes, kChannels, false>;
  // Pixels further apart each compute their weight, which bounds the weights that are kept. Rows
  // are summed from this far outside the tile, where lanes may read beyond a staged row, to no
  // effect.
  static constexpr int kMargin = 8, kSpan = Lanes::kWidth + 2 * kMargin;

  explicit PairedSums(const Tile& tile) : tile_(tile) {
    const BilateralArgs& args = tile.args;
    const float space = tile.space_scale() * tile.space_scale();
    int kept = kMargin;
    for (int dy = -args.reach_y; dy <= args.reach_y; ++dy) {
      for (int dx = -args.reach_x; dx <= args.reach_x; ++dx) {
        const double squared = double(dx) * dx + double(dy) * dy;
        if (squared == 0 || squared > args.radius_squared) continue;
        const Tap tap{dy * tile.pitch() + dx, -float(squared) * space};
        if (dy == 0 || std::abs(dy) > kMargin || std::abs(dx) > kMargin) {
          singles_.push_back(tap);
        } else if (dy > 0) {
          pairs_.push_back({tap, dx, dy, kept, nullptr, nullptr});
          kept += (dy + 1) * kSpan;
        }
      }
    }
    weights_.resize((kept + 2 * kMargin) / kStep + 1);
  }

  // As Tile::sum_row, with kMargin numbers to spare on both sides of `sums` and of the planes. It
  // must see each row in turn from -reach_y on, since those above the tile leave weights too.
  // between(x, count) is called before each group of columns.
  template <class Between>
  void sum_row(int row, int columns, float* sums, Between&& between) {
    if (row < -kMargin) return;
    for (Pair& pair : pairs_) {
      float* const ring = reinterpret_cast<float*>(weights_.data()) + kMargin + pair.ring;
      const int slot = (row + kMargin) % (pair.dy + 1);
      pair.ours = ring + slot * kSpan;
      pair.theirs = ring + (slot == pair.dy ? 0 : slot + 1) * kSpan - pair.dx;
    }
    for (int x = 0; x < columns + 2 * kMargin; x += kStep * kCount) {
      between(x, kStep * kCount);
      if (row < 0) sum_group<false>(row, x, sums);
      if (row >= 0) sum_group<true>(row, x, sums);
    }
  }

 private:
  static constexpr int kStep = kLanes<float>;
  static constexpr int kCount = (kChannels == 1 ? 2 : 1) * (kVectorRegisters == 32 ? 2 : 1);

  struct Tap {
    int offset;
    float exponent;
  };
  struct Pair : Tap {
    int dx, dy;
    int ring;  // where the weights of the last dy + 1 rows are
    float *ours, *theirs;
  };

  template <bool kInside>
  OSLO_INLINE void sum_group(int row, int x, float* sums) const {
    const float* const here = tile_.centres(row) - kMargin + x;
    const int64_t plane = tile_.plane_size();
    const float range = range_;
    Floats centre[kCount][kChannels], sum[kCount][kChannels] = {}, total[kCount];
    OSLO_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      total[i] = splat(1.f);
      for (int c = 0; c < kChannels; ++c) centre[i][c] = load(here + c * plane + i * kStep);
    }
    // Adds the neighbours at `offset`. weigh(i, difference) gives the weights of vector i.
    const auto add = [&](int offset, auto&& weigh) OSLO_INLINE_LAMBDA {
      OSLO_UNROLLED
      for (int i = 0; i < kCount; ++i) {
        Floats difference[kChannels];
        for (int c = 0; c < kChannels; ++c) {
          difference[c] = load(here + offset + c * plane + i * kStep) - centre[i][c];
        }
        const Floats weight = weigh(i, [&](int c) OSLO_INLINE_LAMBDA { return difference[c]; });
        for (int c = 0; c < kChannels; ++c) sum[i][c] += weight * difference[c];
        total[i] += weight;
      }
    };
    for (const Pair& pair : pairs_) {
      const int offset = pair.offset;
      const Floats exponent = splat(pair.exponent);
      float *const ours = pair.ours + x, *const theirs = pair.theirs + x;
      if (kInside) {
        add(-offset, [&](int i, auto&&) OSLO_INLINE_LAMBDA {
          Floats weight = load(theirs + i * kStep);
          keep_in_register(weight);  // or it is loaded twice, across two cache lines each time
          return weight;
        });
      }
      add(offset, [&](int i, auto&& difference) OSLO_INLINE_LAMBDA {
        const Floats weight = tile_.weight(exponent, difference, range);
        store(ours + i * kStep, weight);
        return weight;
      });
    }
    if (!kInside) return;
    for (const Tap& tap : singles_) {
      add(tap.offset, [&](int, auto&& difference) OSLO_INLINE_LAMBDA {
        return tile_.weight(splat(tap.exponent), difference, range);
      });
    }
    OSLO_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      float* const to = sums - kMargin + x + i * kStep;
      for (int c = 0; c < kChannels; ++c) store(to + c * Lanes::kSumsPitch, sum[i][c]);
      store(to + kChannels * Lanes::kSumsPitch, total[i]);
    }
  }

  const Tile tile_;
  const float range_ = tile_.range_scale();
  std::vector<Tap> singles_;
  std::vector<Pair> pairs_;
  std::vector<Floats> weights_;
};

}  // namespace OSLO_ISA
}  // namespace oslo

// Pooling and pixel-shuffle, and their adjoints: what one parent and its four children exchange.
// The CPU and CUDA kernels are loops around `exchange`.
#pragma once

#include <optional>
#include <string>

#include "common/tensor.h"

namespace oslo {

enum class Exchange { sum, max, shuffle };

struct HierarchyArgs {
  Dtype dtype;
  Rows coarse, fine;
  Rows guide;               // on the fine grid: its largest child is the one that `max` takes
  const int32_t* children;  // (coarse.rows, 4), -1 where a child is absent
  Exchange mode;
  bool mean;  // divides the sum by the number of children present
  bool up;    // from parent to children
};

inline HierarchyArgs hierarchy_args(Tensor coarse, Tensor fine, std::optional<Tensor> guide,
                                    Tensor children, int64_t child_rows, std::string mode,
                                    bool up) {
  require(mode == "sum" || mode == "mean" || mode == "max" || mode == "shuffle", "unknown mode");
  const Dtype dtype = fine.dtype;
  const HierarchyArgs args{dtype,
                           rows_of(coarse, dtype),
                           rows_of(fine, dtype),
                           rows_of(guide.value_or(fine), dtype),
                           static_cast<const int32_t*>(children.data),
                           mode == "max"       ? Exchange::max
                           : mode == "shuffle" ? Exchange::shuffle
                                               : Exchange::sum,
                           mode == "mean",
                           up};
  const int64_t channels = fine.shape[1] * (args.mode == Exchange::shuffle ? 4 : 1);
  require(children.has_shape({coarse.shape[2], 4}) && children.is_contiguous() &&
              children.dtype == Dtype::int32 && fine.shape[2] == child_rows,
          "the table of children is for other grids");
  require(coarse.has_shape({fine.shape[0], channels, Tensor::kAny}), "the signals do not match");
  require(guide ? guide->has_shape({fine.shape[0], fine.shape[1], fine.shape[2]})
                : !(up && args.mode == Exchange::max),
          "the guide does not match the children");
  return args;
}

// Handles `kLanes` of the children's channels, from `channel` on.
template <class T, int kLanes, Exchange kMode, bool kUp>
OSLO_HD void exchange(const HierarchyArgs& args, int sample, int parent, int channel) {
  using Lanes = Pack<T, kLanes>;
  using Wide = Accumulator<T>;
  constexpr int kParentPacks = kMode == Exchange::shuffle ? 4 : 1;
  const auto rows = reinterpret_cast<const Pack<int32_t, 4>*>(args.children)[parent];
  const auto child = [&](const Rows& signal, int j) {
    return reinterpret_cast<Lanes*>(signal.row<T>(sample, rows.lane[j]) + channel);
  };
  auto* const coarse = reinterpret_cast<Pack<T, kLanes * kParentPacks>*>(
      args.coarse.row<T>(sample, parent) + channel * kParentPacks);

  Pack<T, kLanes * kParentPacks> above{};
  Lanes below[4] = {}, guide[4] = {};
  if (kUp) above = *coarse;
  int present = 0;
  OSLO_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (rows.lane[j] < 0) continue;
    ++present;
    if (!kUp) below[j] = *child(args.fine, j);
    if (kMode == Exchange::max) guide[j] = *child(args.guide, j);
  }

  const Wide scale = args.mean && present > 1 ? Wide{1} / present : Wide{1};
  OSLO_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (kMode == Exchange::shuffle) {
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (kUp) below[j].lane[i] = above.lane[4 * i + j];
        if (!kUp) above.lane[4 * i + j] = below[j].lane[i];
      }
    } else if constexpr (kMode == Exchange::max) {
      // As in torch's max_pool2d: the first of equals wins, and a NaN beats all.
      int winner = -1;
      Wide largest = 0;
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Wide value = widen(guide[j].lane[i]);
        const bool wins =
            (rows.lane[j] >= 0) & ((winner < 0) | (value > largest) | (value != value));
        winner = wins ? j : winner;
        largest = wins ? value : largest;
        if (!kUp) above.lane[i] = wins ? below[j].lane[i] : above.lane[i];
      }
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (kUp) below[j].lane[i] = winner == j ? above.lane[i] : T{};
      }
    } else if constexpr (kUp) {
      const T share = narrow<T>(widen(above.lane[i]) * scale);
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) below[j].lane[i] = share;
    } else {
      Wide total = 0;
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) total += widen(below[j].lane[i]) * scale;
      above.lane[i] = narrow<T>(total);
    }
  }

  if (!kUp) *coarse = above;
  OSLO_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (kUp && rows.lane[j] >= 0) *child(args.fine, j) = below[j];
  }
}

// Calls `function(T{}, mode, up)` with the last two as compile-time constants.
template <class Function>
void visit_exchange(const HierarchyArgs& args, Function&& function) {
  visit_floating(args.dtype, [&](auto element) {
    const auto with_mode = [&](auto mode) {
      if (args.mode != mode) return;
      if (args.up) return function(element, mode, std::true_type{});
      function(element, mode, std::false_type{});
    };
    with_mode(std::integral_constant<Exchange, Exchange::sum>{});
    with_mode(std::integral_constant<Exchange, Exchange::max>{});
    with_mode(std::integral_constant<Exchange, Exchange::shuffle>{});
  });
}

template <class T>
bool is_aligned(const HierarchyArgs& args) {
  constexpr int kLanes = 16 / sizeof(T);
  return args.coarse.is_aligned<T>(kLanes) && args.fine.is_aligned<T>(kLanes) &&
         args.guide.is_aligned<T>(kLanes);
}

}  // namespace oslo

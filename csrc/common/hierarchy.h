// Pooling and pixel-shuffle, and their adjoints: what one parent and its four children exchange.
#pragma once

#include <optional>
#include <string>

#include "common/pooling.h"
#include "common/tensor.h"

namespace oslo {

enum class Exchange { sum, max, shuffle };

struct HierarchyArgs {
  Dtype dtype;
  Rows coarse, fine;
  Rows guide;               // on the fine grid: its largest child is the one that `max` takes
  const int32_t* children;  // (coarse.rows, 4), -1 where a child is absent
  // If not 0, parents stand in lines of this many, and their children in two lines twice as long.
  // It is 1 in NESTED order.
  int line;
  Exchange mode;
  bool mean;  // divides the sum by the number of children present
  bool up;    // from parent to children
};

inline HierarchyArgs hierarchy_args(Tensor coarse, Tensor fine, std::optional<Tensor> guide,
                                    Tensor children, int64_t child_rows, int line, std::string mode,
                                    bool up) {
  require(mode == "sum" || mode == "mean" || mode == "max" || mode == "shuffle", "unknown mode");
  const Dtype dtype = fine.dtype;
  const HierarchyArgs args{dtype,
                           rows_of(coarse, dtype),
                           rows_of(fine, dtype),
                           rows_of(guide.value_or(fine), dtype),
                           static_cast<const int32_t*>(children.data),
                           line,
                           mode == "max"       ? Exchange::max
                           : mode == "shuffle" ? Exchange::shuffle
                                               : Exchange::sum,
                           mode == "mean",
                           up};
  const int64_t channels = fine.shape[1] * (args.mode == Exchange::shuffle ? 4 : 1);
  require(children.has_shape({coarse.shape[2], 4}) && children.is_contiguous() &&
              children.dtype == Dtype::int32 && fine.shape[2] == child_rows,
          "the table of children is for other grids");
  require(
      line == 0 || (line > 0 && coarse.shape[2] % line == 0 && child_rows == 4 * coarse.shape[2]),
      "the lines do not match the grids");
  require(coarse.has_shape({fine.shape[0], channels, Tensor::kAny}), "the signals do not match");
  require(guide ? guide->has_shape({fine.shape[0], fine.shape[1], fine.shape[2]})
                : !(up && args.mode == Exchange::max),
          "the guide does not match the children");
  return args;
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

}  // namespace oslo

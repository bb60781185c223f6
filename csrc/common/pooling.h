// The rules of pooling, which the kernels of both devices follow.
#pragma once

#include "common/scalar.h"

namespace oslo {

// True where `value` takes the lead from `largest`, for numbers or vectors of them. As in torch's
// max_pool2d, the first of equals wins, and a NaN beats all.
template <class Value>
OSLO_HD auto beats(Value value, Value largest) {
  return (value > largest) | (value != value);
}

// The weight of each child in its parent's sum, or in its mean over the `present` children.
template <class A>
OSLO_HD A child_weight(bool mean, int present) {
  return !mean || present < 2 ? A(1) : present == 2 ? A(0.5) : present == 3 ? A(1 / 3.0) : A(0.25);
}

}  // namespace oslo

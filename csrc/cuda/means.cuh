// The rows that a plan's `Means` stand for.
#pragma once

#include "common/conv.h"
#include "cuda/runtime.cuh"

namespace oslo {

// Dense rows with the channels of `x`, in scratch memory. With no means, nothing is launched.
Rows mean_rows(Dtype dtype, const Rows& x, const Means& means, const Context& context);

}  // namespace oslo

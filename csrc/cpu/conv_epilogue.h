// Finishes one vector of output channels: adds the bias and the residual, rectifies and stores.
#pragma once

#include <algorithm>

#include "common/conv.h"
#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

template <class T>
class Epilogue {
 public:
  OSLO_INLINE Epilogue(const ConvStep& step, int channel)
      : out_(step.out),
        residual_(step.residual),
        channel_(channel),
        count_(std::min(kLanes<T>, step.out.channels - channel)),
        floor_(splat<Accumulator<T>>(step.relu ? 0 : -__builtin_inf())) {
    if (!step.bias) return;
    if (sizeof(T) == 2 && step.weight.dtype == Dtype::float32) {
      bias_ = load(static_cast<const Accumulator<T>*>(step.bias) + channel, count_);
    } else {
      bias_ = load(static_cast<const T*>(step.bias) + channel, count_);
    }
  }

  OSLO_INLINE void operator()(int sample, int row, Vector<T> sum) const {
    if (row < 0) return;
    sum += bias_;
    if (residual_.data) sum += load(residual_.row<T>(sample, row) + channel_, count_);
    store(out_.row<T>(sample, row) + channel_, floor_ > sum ? floor_ : sum, count_);  // keeps NaN
  }

 private:
  Rows out_, residual_;
  int channel_, count_;
  Vector<T> floor_, bias_ = {};
};

}  // namespace OSLO_ISA
}  // namespace oslo

// How a convolution ends: where its rows go, and the bias, the residual and ReLU.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/pairs.h"

namespace oslo {
inline namespace OSLO_ISA {

// The addresses of some target rows, in one signal and in its residual. So that stores need no
// branches, an absent row is `spare()`, which holds zeros until it is written.
class Targets {
 public:
  Targets(const Rows& signal, const Rows& residual, Dtype dtype, int capacity)
      : signal_(signal),
        residual_(residual),
        dtype_(dtype),
        capacity_(capacity),
        spare_(signal.channels),
        addresses_(2 * capacity, spare()) {}

  // Takes a rectangle of a plan's targets, row by row.
  template <int kHeight, int kWidth>
  OSLO_INLINE void write(int sample, const int32_t* rows, int at) {
    for (int part = 0; part < (residual_.data ? 2 : 1); ++part) {
      const RowAddresses addresses(part ? residual_ : signal_, dtype_, sample, spare());
      addresses.write<kHeight, kWidth>(rows, kTileWidth, &addresses_[part * capacity_ + at]);
    }
  }
  void clear(int at, int count) {
    for (int part = 0; part < 2; ++part)
      std::fill_n(&addresses_[part * capacity_ + at], count, spare());
  }

  const void* spare() const { return spare_.data(); }
  const void* const* rows() const { return addresses_.data(); }
  // Null without a residual.
  const void* const* residuals() const { return residual_.data ? rows() + capacity_ : nullptr; }

 private:
  const Rows signal_, residual_;
  const Dtype dtype_;
  const int capacity_;
  std::vector<double> spare_;
  std::vector<const void*> addresses_;
};

// Finishes adjacent vectors of output channels, of which only the last may be partial.
template <class T, int kVectors = 1, bool kPaired = false>
class Epilogue {
 public:
  OSLO_INLINE Epilogue(const ConvStep& step, const Targets& targets, int channel)
      : rows_(targets.rows()),
        residuals_(targets.residuals()),
        channel_(channel),
        last_(std::min(kLanes<T>, step.out.channels - channel - (kVectors - 1) * kLanes<T>)),
        floor_(splat<Accumulator<T>>(step.relu ? 0 : -__builtin_inf())) {
    for (int v = 0; v < kVectors && step.bias; ++v) {
      const bool wide = sizeof(T) == 2 && step.weight.dtype == Dtype::float32;
      bias_[v] = wide ? read<Accumulator<T>>(step.bias, v) : read<T>(step.bias, v);
    }
  }

  OSLO_INLINE void operator()(int64_t target, const Vector<T>* sums) const {
    T* const to = static_cast<T*>(const_cast<void*>(rows_[target])) + channel_;
    OSLO_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      Vector<T> sum = sums[v] + bias_[v];
      if (residuals_) sum += read<T>(residuals_[target], v);
      sum = floor_ > sum ? floor_ : sum;  // keeps NaN
      if constexpr (kPaired) {
        const int count = v + 1 < kVectors ? kLanes<T> : last_;
        store_bytes(to + v * kLanes<T>, rounded_in_hardware(sum), count * sizeof(T));
      } else {
        v + 1 < kVectors ? store(to + v * kLanes<T>, sum) : store(to + v * kLanes<T>, sum, last_);
      }
    }
  }

 private:
  template <class From>
  OSLO_INLINE Vector<T> read(const void* row, int v) const {
    const From* const from = static_cast<const From*>(row) + channel_ + v * kLanes<T>;
    return v + 1 < kVectors ? load(from) : load(from, last_);
  }

  const void *const *rows_, *const *residuals_;
  int64_t channel_;
  int last_;
  Vector<T> floor_, bias_[kVectors] = {};
};

}  // namespace OSLO_ISA
}  // namespace oslo

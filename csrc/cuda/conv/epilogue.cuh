// How every convolution kernel ends: it adds the bias, then the residual, applies ReLU and narrows
// the result. Kernels differ only in which of the sums a thread holds.
#pragma once

#include "cuda/conv/kernels.cuh"

namespace oslo {

// The bias of kCount channels that lie `apart`. Those past the last are never stored.
template <class T, int kCount>
class Bias {
 public:
  __device__ __forceinline__ Bias(const ConvStep& step, int first, int apart) : step_(step) {
    OSLO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int channel = min(first + i * apart, step.out.channels - 1);
      values_[i] = step.bias ? load_parameter<T>(step.bias, step.weight.dtype, channel) : 0;
    }
  }

  // The sums take the channels in turn, kRun sums at a time.
  template <int kRun, int kSums>
  __device__ __forceinline__ void add_to(Accumulator<T> (&sums)[kSums]) const {
    if (!step_.bias) return;
    OSLO_UNROLL
    for (int n = 0; n < kSums; ++n) sums[n] += values_[n / kRun % kCount];
  }

 private:
  const ConvStep& step_;
  Accumulator<T> values_[kCount];
};

// Keeps a NaN, as torch.relu does.
template <class Number>
__device__ __forceinline__ Number at_least(Number sum, float floor) {
#if OSLO_HAS_MMA
  if constexpr (sizeof(Number) == 4) return ptx::max_or_nan(sum, floor);
#endif
  return sum < floor ? floor : sum;
}

// Which steps a branch goes round when a layer lacks them. One can cost more than it saves, in
// instructions or in registers. A missing residual that is not skipped must read as zero.
enum class Skip { nothing, residual, residual_and_relu };

// A `Sum` is a number, or anything else with + and `at_least`. `read_residual(add)` calls
// add(n, residual) for each of the sums.
template <Skip kSkip, class Sum, int kSums, class Read>
__device__ __forceinline__ void add_residual_and_activate(const ConvStep& step, Sum (&sums)[kSums],
                                                          Read&& read_residual) {
  if (kSkip == Skip::nothing || step.residual.data) {
    read_residual([&](int n, Sum residual) { sums[n] = sums[n] + residual; });
  }
  if (kSkip != Skip::residual_and_relu || step.relu) {
    OSLO_UNROLL
    for (int n = 0; n < kSums; ++n) sums[n] = at_least(sums[n], step.relu ? 0.f : -INFINITY);
  }
}

template <class T>
__device__ __forceinline__ Pack<T, 8> narrow_eight(const Accumulator<T>* values) {
  Pack<T, 8> narrowed;
#if OSLO_HAS_MMA
  if constexpr (sizeof(T) == 2) {
    const auto pair = [&](int i) { return ptx::narrow_pair<T>(values[i], values[i + 1]); };
    narrowed = bit_cast<Pack<T, 8>>(uint4{pair(0), pair(2), pair(4), pair(6)});
  } else
#endif
  {
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i) narrowed.lane[i] = narrow<T>(values[i]);
  }
  return narrowed;
}

// Whether outputs can be written, and the residual read, in whole pieces.
template <class T>
bool has_aligned_outputs(const ConvStep& step) {
  return step.out.is_aligned<T>(8) && step.residual.is_aligned<T>(8);
}

// For a thread that holds eight adjacent channels of some pixels. It stores those that exist: as
// one piece or two if kAligned, else element by element.
template <class T, bool kAligned, int kPixels>
__device__ __forceinline__ void finish_outputs(const ConvStep& step, int sample,
                                               const int (&rows)[kPixels], int channel,
                                               Accumulator<T> (&sums)[8 * kPixels]) {
  const int count = step.out.channels - channel;
  if (count <= 0) return;
  if (step.bias) Bias<T, 8>(step, channel, 1).template add_to<1>(sums);
  add_residual_and_activate<Skip::residual_and_relu>(step, sums, [&](auto&& add) {
    Pack<T, 8> residuals[kPixels] = {};
    const T* first = step.residual.row<T>(sample, 0) + channel;
    OSLO_UNROLL
    for (int n = 0; n < 8 * kPixels; ++n) {
      const int pixel = n / 8, i = n % 8;
      if (rows[pixel] < 0) continue;
      const T* residual = first + rows[pixel] * step.residual.row_stride;
      if (kAligned && i == 0) residuals[pixel] = *reinterpret_cast<const Pack<T, 8>*>(residual);
      if (!kAligned && i < count) residuals[pixel].lane[i] = residual[i];
    }
    OSLO_UNROLL
    for (int n = 0; n < 8 * kPixels; ++n) add(n, widen(residuals[n / 8].lane[n % 8]));
  });
  T* first = step.out.row<T>(sample, 0) + channel;
  OSLO_UNROLL
  for (int pixel = 0; pixel < kPixels; ++pixel) {
    const Pack<T, 8> values = narrow_eight<T>(sums + 8 * pixel);
    T* out = first + rows[pixel] * step.out.row_stride;
    if (kAligned && rows[pixel] >= 0) *reinterpret_cast<Pack<T, 8>*>(out) = values;
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (!kAligned && rows[pixel] >= 0 && i < count) out[i] = values.lane[i];
    }
  }
}

template <class T, int kPixels>
__device__ __forceinline__ void finish_outputs(const ConvStep& step, bool aligned, int sample,
                                               const int (&rows)[kPixels], int channel,
                                               Accumulator<T> (&sums)[8 * kPixels]) {
  if (aligned) return finish_outputs<T, true>(step, sample, rows, channel, sums);
  finish_outputs<T, false>(step, sample, rows, channel, sums);
}

}  // namespace oslo

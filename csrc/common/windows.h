// What the depth networks see of each pixel's 9x9 window, unfolded so that their first layer is a
// matrix product. Taps go column by column. models/srcnn.py says why the features have this form.
#pragma once

#include "common/tensor.h"

namespace oslo {

constexpr int kWindowSide = 9, kWindowTaps = kWindowSide * kWindowSide;
constexpr int kWindowFeatures = 248;  // three for each tap, then zeros up to a multiple of 8

struct WindowsArgs {
  Dtype dtype;
  const float *estimate, *residual;  // (batch, height + 8, width + 8), NaN where unknown
  void* out;                         // (batch, height, width, kWindowFeatures)
  int64_t rows;                      // batch * height
  int height, width;

  // Of the first cell of the first window in a row of the result.
  OSLO_HD int64_t offset(int64_t row) const {
    return (row + row / height * (kWindowSide - 1)) * pitch();
  }
  OSLO_HD int pitch() const { return width + kWindowSide - 1; }
};

inline WindowsArgs windows_args(Tensor out, Tensor estimate, Tensor residual) {
  constexpr int64_t kAny = Tensor::kAny;
  require(out.has_shape({kAny, kAny, kAny, kWindowFeatures}) && out.is_contiguous() &&
              out.shape[1] < 1 << 26 && out.shape[2] < 1 << 26,
          "the windows have the wrong shape");
  for (const Tensor& map : {estimate, residual}) {
    require(map.has_shape(
                {out.shape[0], out.shape[1] + kWindowSide - 1, out.shape[2] + kWindowSide - 1}) &&
                map.is_contiguous() && map.dtype == Dtype::float32,
            "expected padded float32 maps");
  }
  return {out.dtype,
          static_cast<const float*>(estimate.data),
          static_cast<const float*>(residual.data),
          out.data,
          out.shape[0] * out.shape[1],
          int(out.shape[1]),
          int(out.shape[2])};
}

// A Value is a float, or a vector of them.
template <class Value>
struct TapFeatures {
  Value relief, noise, absence;
};

template <class Value>
OSLO_HD TapFeatures<Value> tap_features(float centre, Value estimate, Value residual) {
  constexpr float kHalfGate = 6;  // the step, in units of the noise, at which the gate is half shut
  const Value zero = {}, step = estimate - centre, squared = step * step;
  const Value gate = kHalfGate * kHalfGate / (kHalfGate * kHalfGate + squared);
  const auto known = squared < 1e30f;
  const auto measured = known & (residual == residual);
  return {known ? gate * step : zero, measured ? gate * residual : zero,
          measured ? 1 - gate : zero + 1};
}

// Calls function(T{}) for the type of the result.
template <class Function>
void visit_windows(const WindowsArgs& args, Function&& function) {
  if (args.dtype == Dtype::bfloat16) return function(BFloat16{});
  if (args.dtype == Dtype::float16) return function(Half{});
  require(args.dtype == Dtype::float32, "windows are float32 or narrower");
  function(float{});
}

}  // namespace oslo

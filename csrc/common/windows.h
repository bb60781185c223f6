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

// The gradients of both padded maps, from that of the windows, which is at `windows.out`.
struct WindowsGradArgs {
  WindowsArgs windows;
  float* grads;  // (2, batch, height + 8, width + 8): the estimate's, then the residual's

  OSLO_HD int64_t cells() const { return windows.offset(windows.rows); }
};

inline WindowsGradArgs windows_grad_args(Tensor grads, Tensor grad, Tensor estimate,
                                         Tensor residual) {
  const WindowsArgs windows = windows_args(grad, estimate, residual);
  require(windows.height > 0 &&
              grads.has_shape({2, estimate.shape[0], estimate.shape[1], estimate.shape[2]}) &&
              grads.is_contiguous() && grads.dtype == Dtype::float32,
          "expected two float32 gradients of the maps' shape");
  return {windows, static_cast<float*>(grads.data)};
}

constexpr float kHalfGate = 6;  // the step, in units of the noise, at which the gate is half shut

// A Value is a float, or a vector of them.
template <class Value>
struct TapFeatures {
  Value relief, noise, absence;
};

template <class Value>
OSLO_HD TapFeatures<Value> tap_features(float centre, Value estimate, Value residual) {
  const Value zero = {}, step = estimate - centre, squared = step * step;
  const Value gate = kHalfGate * kHalfGate / (kHalfGate * kHalfGate + squared);
  const auto known = squared < 1e30f;
  const auto measured = known & (residual == residual);
  return {known ? gate * step : zero, measured ? gate * residual : zero,
          measured ? 1 - gate : zero + 1};
}

template <class Value>
struct TapGradients {
  Value step, residual;  // the step is the tap's estimate less the centre's
};

// The derivative of tap_features.
template <class Value>
OSLO_HD TapGradients<Value> tap_gradients(float centre, Value estimate, Value residual,
                                          TapFeatures<Value> grad) {
  const Value zero = {}, step = estimate - centre, squared = step * step;
  const Value gate = kHalfGate * kHalfGate / (kHalfGate * kHalfGate + squared);
  const Value slope = -2 / (kHalfGate * kHalfGate) * step * gate * gate;  // of the gate
  const auto known = squared < 1e30f;
  const auto measured = known & (residual == residual);
  const Value through_gate = measured ? grad.noise * residual - grad.absence : zero;
  return {known ? grad.relief * (gate + step * slope) + through_gate * slope : zero,
          measured ? grad.noise * gate : zero};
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

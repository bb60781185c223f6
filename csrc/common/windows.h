// What the depth networks see of each pixel's 9x9 window, unfolded so that their first layer is a
// matrix product. Taps go column by column. models/srcnn.py says why the features have this form.
#pragma once

#include <cmath>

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

struct TapFeatures {
  float relief, noise, absence;
};

OSLO_HD TapFeatures tap_features(float centre, float estimate, float residual) {
  constexpr float kHalfGate = 6;  // the step, in units of the noise, at which the gate is half shut
  const float difference = estimate - centre;
  const bool known = std::fabs(difference) < 1e15f;
  const float step = known ? difference : 1e15f;
  const float gate = kHalfGate * kHalfGate / (kHalfGate * kHalfGate + step * step);
  const bool measured = known & (residual == residual);
  const float relief = gate * step, noise = gate * residual, absence = 1 - gate;
  return {known ? relief : 0, measured ? noise : 0, measured ? absence : 1};
}

}  // namespace oslo

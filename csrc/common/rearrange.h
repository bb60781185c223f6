// Two copies that only the CPU has kernels for, since torch's are slow there.
#pragma once

#include "common/backend.h"
#include "common/tensor.h"

namespace oslo {

// Row n of `out` is row `rows[n]` of `x`.
struct ReorderArgs {
  Dtype dtype;
  Rows x, out;
  const int32_t* rows;
};

// From a signal in which each channel's pixels are adjacent to a pixel-major one.
struct TransposeArgs {
  Dtype dtype;
  const void* x;
  int64_t batch_stride, channel_stride;
  Rows out;
};

template <>
inline constexpr bool kHasCudaKernel<ReorderArgs> = false;
template <>
inline constexpr bool kHasCudaKernel<TransposeArgs> = false;

inline ReorderArgs reorder_args(Tensor x, Tensor out, Tensor rows) {
  require(out.rank == 3 && x.has_shape({out.shape[0], out.shape[1], Tensor::kAny}) &&
              rows.has_shape({out.shape[2]}) && rows.dtype == Dtype::int32 && rows.is_contiguous(),
          "the signals and the table of rows do not match");
  require(out.strides[2] == out.shape[1], "the output must be dense");
  return {x.dtype, rows_of(x, x.dtype), rows_of(out, x.dtype),
          static_cast<const int32_t*>(rows.data)};
}

inline TransposeArgs transpose_args(Tensor x, Tensor out) {
  const Rows rows = rows_of(out, x.dtype);
  require(
      x.has_shape({rows.batch, rows.channels, rows.rows}) && (x.strides[2] == 1 || rows.rows == 1),
      "the signals do not match, or a channel's pixels are not adjacent");
  return {x.dtype, x.data, x.strides[0], x.strides[1], rows};
}

}  // namespace oslo

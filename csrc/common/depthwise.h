// The depthwise convolution, in which each channel has a window of its own. For each tile and each
// spot (y, x) in it, channel by channel,
//
//   out[targets[tile, y, x]] = bias + sum over (wy, wx) in size x size of
//       weight[wy, wx] * x[sources[tile, stride * y + wy, stride * x + wx]]
//
// Sources and targets are numbered as in conv.h. Dilation is in the tables alone. The adjoint is
// such a pass with the weight mirrored, and then adds its `Seams`.
#pragma once

#include <optional>
#include <tuple>

#include "common/conv.h"

namespace oslo {

// Kernels cut a tile into squares of outputs.
constexpr int kSquareSide = 4, kDepthwiseWidth = 8, kDepthwiseMaxHeight = 16;

OSLO_HD constexpr int halo_side(int outputs, int size, int stride) {
  return (outputs - 1) * stride + size;
}

struct DepthwisePass {
  const int32_t* sources;  // (tiles, halo_height, halo_width)
  const int32_t* targets;  // (tiles, height, kDepthwiseWidth); no row stands twice
  Means means;
  int tiles, height, size, stride;

  OSLO_HD int taps() const { return size * size; }
  OSLO_HD int pixels() const { return height * kDepthwiseWidth; }
  OSLO_HD int halo_width() const { return halo_side(kDepthwiseWidth, size, stride); }
  OSLO_HD int halo_cells() const { return halo_side(height, size, stride) * halo_width(); }
  // The cell of the halo that a pixel of the tile reads at a spot of its window.
  OSLO_HD int cell(int pixel, int wy, int wx) const {
    return (pixel / kDepthwiseWidth * stride + wy) * halo_width() +
           pixel % kDepthwiseWidth * stride + wx;
  }
  OSLO_HD const int32_t* halo(int tile) const { return sources + int64_t{tile} * halo_cells(); }
  OSLO_HD const int32_t* outputs(int tile) const { return targets + int64_t{tile} * pixels(); }
};

// The terms of an adjoint that no tile holds: those across a turned seam or a filled corner.
// Row rows[i] of the output gains the terms from starts[i] up to starts[i + 1].
struct Seams {
  struct alignas(8) Term {
    int32_t source;
    int16_t tap;
    int16_t halves;  // 1 if the row was read as half of a mean, else 2
  };
  const int32_t *rows, *starts;
  const Term* terms;
  int count;
};

// A contiguous (channels, taps) weight and its bias or null, of a dtype that `Weight` allows.
struct DepthwiseWeight {
  void *data, *bias;
  Dtype dtype;
  int taps;

  template <class T>
  OSLO_HD Accumulator<T> at(int channel, int tap) const {
    return load_parameter<T>(data, dtype, int64_t{channel} * taps + tap);
  }
  template <class T>
  OSLO_HD Accumulator<T> bias_at(int channel) const {
    return bias ? load_parameter<T>(bias, dtype, channel) : 0;
  }
  // The bias stands after the last tap.
  template <class T>
  OSLO_HD void set(int channel, int tap, Accumulator<T> value) const {
    if (tap == taps) return store_parameter<T>(bias, dtype, channel, value);
    store_parameter<T>(data, dtype, int64_t{channel} * taps + tap, value);
  }
};

struct DepthwiseArgs {
  Dtype dtype;
  Rows x, out;
  DepthwiseWeight weight;
  DepthwisePass pass;
  bool adjoint;
  Seams seams;

  // The weight's tap at a spot of the window, counted row by row.
  OSLO_HD int tap(int spot) const { return adjoint ? weight.taps - 1 - spot : spot; }
};

// The gradients of a pass's weight and bias.
struct DepthwiseGradArgs {
  Dtype dtype;
  Rows x, grad_out;
  DepthwiseWeight grad;
  DepthwisePass pass;
};

inline const int32_t* table_of(const Tensor& table, std::initializer_list<int64_t> shape) {
  require(table.has_shape(shape) && table.dtype == Dtype::int32 && table.is_contiguous(),
          "a plan's tables are malformed");
  return static_cast<const int32_t*>(table.data);
}

// Sources, targets, means, the stride, and the number of rows that sources and targets index.
using DepthwiseTables = std::tuple<Tensor, Tensor, std::optional<Tensor>, int, int64_t, int64_t>;

inline DepthwisePass depthwise_pass_of(const DepthwiseTables& tables, int size, const Rows& x,
                                       const Rows& out) {
  const auto& [sources, targets, means, stride, source_rows, target_rows] = tables;
  DepthwisePass pass{};
  pass.targets = table_of(targets, {Tensor::kAny, Tensor::kAny, kDepthwiseWidth});
  pass.means = means_of(means);
  pass.tiles = targets.shape[0], pass.height = targets.shape[1];
  pass.size = size, pass.stride = stride;
  require(stride > 0 && pass.height > 0 && pass.height % kSquareSide == 0 &&
              pass.height <= kDepthwiseMaxHeight,
          "a plan's tiles are malformed");
  pass.sources =
      table_of(sources, {pass.tiles, halo_side(pass.height, size, stride), pass.halo_width()});
  require(x.rows == source_rows && out.rows == target_rows, "the plan is for another grid");
  require(x.batch == out.batch && x.channels == out.channels, "the signals do not match");
  return pass;
}

using SeamTables = std::tuple<Tensor, Tensor, Tensor>;

inline Seams seams_of(const SeamTables& tables) {
  const auto& [rows, starts, terms] = tables;
  const int64_t count = rows.shape[0];
  return {table_of(rows, {count}), table_of(starts, {count + 1}),
          reinterpret_cast<const Seams::Term*>(table_of(terms, {Tensor::kAny, 2})), int(count)};
}

// Takes (channels, 1, size, size).
inline DepthwiseWeight depthwise_weight_of(const Tensor& weight, const std::optional<Tensor>& bias,
                                           const Tensor& x) {
  const bool mixed = x.dtype != Dtype::float64 && weight.dtype == Dtype::float32;
  require(weight.dtype == x.dtype || mixed, "the weight has the wrong dtype");
  const int64_t size = weight.shape[2];
  require(weight.has_shape({x.shape[1], 1, size, size}) && weight.is_contiguous() && size > 0 &&
              size * size <= INT16_MAX,
          "the weight does not match the signal");
  require(!bias || (bias->has_shape({x.shape[1]}) && bias->is_contiguous() &&
                    bias->dtype == weight.dtype),
          "the bias does not match the weight");
  return {weight.data, bias ? bias->data : nullptr, weight.dtype, int(size * size)};
}

// An adjoint has `seams`.
inline DepthwiseArgs depthwise_args(Tensor x, Tensor weight, std::optional<Tensor> bias, Tensor out,
                                    DepthwiseTables tables, std::optional<SeamTables> seams) {
  DepthwiseArgs args{};
  args.dtype = x.dtype, args.x = rows_of(x, x.dtype), args.out = rows_of(out, x.dtype);
  args.weight = depthwise_weight_of(weight, bias, x);
  args.pass = depthwise_pass_of(tables, weight.shape[2], args.x, args.out);
  args.adjoint = seams.has_value();
  if (seams) args.seams = seams_of(*seams);
  return args;
}

inline DepthwiseGradArgs depthwise_grad_args(Tensor x, Tensor grad_out, Tensor grad_weight,
                                             Tensor grad_bias, DepthwiseTables tables) {
  DepthwiseGradArgs args{};
  args.dtype = x.dtype, args.x = rows_of(x, x.dtype), args.grad_out = rows_of(grad_out, x.dtype);
  args.grad = depthwise_weight_of(grad_weight, grad_bias, x);
  args.pass = depthwise_pass_of(tables, grad_weight.shape[2], args.x, args.grad_out);
  return args;
}

// Calls `function(size, stride)` with compile-time constants, if kernels are tuned for this window.
template <class Function>
bool visit_tuned_window(const DepthwisePass& pass, Function&& function) {
  const auto with_size = [&](auto size) {
    if (pass.size != size || pass.stride > 2) return false;
    if (pass.stride == 1) function(size, std::integral_constant<int, 1>{});
    if (pass.stride == 2) function(size, std::integral_constant<int, 2>{});
    return true;
  };
  return with_size(std::integral_constant<int, 3>{}) ||
         with_size(std::integral_constant<int, 5>{}) || with_size(std::integral_constant<int, 7>{});
}

}  // namespace oslo

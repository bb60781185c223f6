// The convolution as kernels see it: tiles of rows, with no knowledge of HEALPix.
//
// A pass computes, for each tile, each of its target planes q and each spot (y, x) in the tile,
//
//   out[targets[tile, q, y, x]] = sum over source planes p and window spots (wy, wx) in 3 x 3 of
//       weight[:, :, taps[q][p][3 wy + wx]] @ x[sources[tile, p, y + wy, x + wx]]
//
// A source of -1 reads zero, a target of -1 is not written, and a tap of -1 is left out. Sources
// past the last row of x read the pass's `Means`.
// A 3 x 3 window has one plane of each kind, and with a dilation its tiles skip pixels. A wider
// window has a source plane for each 3 x 3 block of taps. Stride 2 has source planes for each child
// of an output pixel, and upsampling has four target planes. An input gradient is a pass with the
// weight transposed, and then small passes that add what crosses the polar seams.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/tensor.h"

namespace oslo {

constexpr int kTileWidth = 8, kTileHeight = 32, kTilePixels = kTileWidth * kTileHeight;
constexpr int kHaloWidth = kTileWidth + 2, kHaloHeight = kTileHeight + 2;
constexpr int kHaloCells = kHaloWidth * kHaloHeight;
constexpr int kWindow = 9;
constexpr int kMaxPlanePairs = 32;

// Cells that hold the mean of two rows. Source number x.rows + i reads (x[a] + x[b]) / 2, where
// (a, b) is the i-th pair, and -1 counts as zero.
struct Means {
  const int32_t* pairs;  // (count, 2)
  int count;
};

inline Means means_of(const std::optional<Tensor>& pairs) {
  if (!pairs) return {};
  require(
      pairs->has_shape({Tensor::kAny, 2}) && pairs->dtype == Dtype::int32 && pairs->is_contiguous(),
      "a plan's means are malformed");
  return {static_cast<const int32_t*>(pairs->data), int(pairs->shape[0])};
}

// Where a source of 0 or more lies. A back end computes `mean_rows` before it runs a pass.
template <class T>
OSLO_HD const T* source_row(const Rows& x, const Rows& mean_rows, int sample, int source) {
  return source < x.rows ? x.row<T>(sample, source) : mean_rows.row<T>(sample, source - x.rows);
}

struct Pass {
  const int32_t* sources;  // (tiles, source_planes, kHaloHeight, kHaloWidth)
  const int32_t* targets;  // (tiles, target_planes, kTileHeight, kTileWidth); no row stands twice
  int tiles, source_planes, target_planes;
  int8_t taps[kMaxPlanePairs][kWindow];
  Means means;

  OSLO_HD const int32_t* halo(int tile, int plane) const {
    return sources + (int64_t{tile} * source_planes + plane) * kHaloCells;
  }
  OSLO_HD const int32_t* outputs(int tile, int plane) const {
    return targets + (int64_t{tile} * target_planes + plane) * kTilePixels;
  }
  OSLO_HD int tap(int target_plane, int source_plane, int spot) const {
    return taps[target_plane * source_planes + source_plane][spot];
  }
};

// (out_channels, in_channels, taps), with any strides. Its dtype is the signal's, or float32
// beside a 16-bit signal, so that mixed-precision training needs no casts. A signal that is read
// may have more channels than the weight: zeros, which pad its rows for the tensor-core kernels.
struct Weight {
  void* data;
  Dtype dtype;
  int out_channels, in_channels, taps;
  int64_t out_stride, in_stride, tap_stride;

  OSLO_HD int64_t offset(int out, int in, int tap) const {
    return out * out_stride + in * in_stride + tap * tap_stride;
  }
};

// Reads from a weight or bias that stands beside a signal of type T.
template <class T>
OSLO_HD Accumulator<T> load_parameter(const void* data, Dtype dtype, int64_t offset) {
  if (sizeof(T) == 2 && dtype == Dtype::float32) return static_cast<const float*>(data)[offset];
  return widen(static_cast<const T*>(data)[offset]);
}

template <class T>
OSLO_HD void store_parameter(void* data, Dtype dtype, int64_t offset, Accumulator<T> value) {
  if (sizeof(T) == 2 && dtype == Dtype::float32) {
    static_cast<float*>(data)[offset] = float(value);
  } else {
    static_cast<T*>(data)[offset] = narrow<T>(value);
  }
}

// One pass: out = relu(sum + bias + residual). `residual` may be `out` itself.
struct ConvStep {
  Rows x, mean_rows, residual, out;
  Weight weight;
  const void* bias;  // contiguous, of the weight's dtype, or null
  bool relu;
  Pass pass;
};

// Steps run in order and share one weight. The first writes every row; the others add to some.
struct ConvArgs {
  Dtype dtype;
  std::vector<ConvStep> steps;
  std::string kernel;
};

// grad_weight[:, :, tap] = the sum of grad_out[target] x[source]^T over what `pass` pairs through
// that tap. Each tap stands in the pass exactly once.
struct WeightGradStep {
  Rows x, mean_rows, grad_out;
  Weight grad_weight;
  Pass pass;
};

struct WeightGradArgs {
  Dtype dtype;
  WeightGradStep step;
  std::string kernel;
};

// Sources, targets, taps and means.
using PassTables = std::tuple<Tensor, Tensor, std::string, std::optional<Tensor>>;

// The passes of one convolution, checked once. It borrows their tables.
struct ConvPlan {
  std::vector<Pass> passes;
  int64_t source_rows, target_rows;
  int taps = 0;  // that a weight must have
  int cuda_device;

  ConvPlan(const std::vector<PassTables>& tables, int64_t source_rows, int64_t target_rows)
      : source_rows(source_rows), target_rows(target_rows) {
    require(!tables.empty(), "a plan needs a pass");
    cuda_device = std::get<0>(tables[0]).cuda_device;
    for (const PassTables& one : tables) add(one);
  }

  void require_fits(const Rows& x, const Rows& out, const Weight& weight) const {
    require(x.rows == source_rows && out.rows == target_rows, "the plan is for another grid");
    require(weight.taps >= taps, "the weight has too few taps");
  }

 private:
  void add(const PassTables& tables) {
    const auto& [sources, targets, pass_taps, means] = tables;
    require(sources.has_shape({Tensor::kAny, Tensor::kAny, kHaloHeight, kHaloWidth}) &&
                targets.has_shape({sources.shape[0], Tensor::kAny, kTileHeight, kTileWidth}) &&
                sources.dtype == Dtype::int32 && targets.dtype == Dtype::int32 &&
                sources.is_contiguous() && targets.is_contiguous(),
            "a plan's tables are malformed");
    require(sources.cuda_device == cuda_device && targets.cuda_device == cuda_device &&
                (!means || means->cuda_device == cuda_device),
            "a plan's tables must be on one device");
    Pass pass{static_cast<const int32_t*>(sources.data),
              static_cast<const int32_t*>(targets.data),
              int(sources.shape[0]),
              int(sources.shape[1]),
              int(targets.shape[1]),
              {},
              means_of(means)};
    const size_t pairs = size_t(pass.source_planes) * pass.target_planes;
    require(pairs <= kMaxPlanePairs && pass_taps.size() == pairs * kWindow,
            "a plan's taps are malformed");
    for (const char tap : pass_taps) taps = std::max(taps, int8_t(tap) + 1);
    memcpy(pass.taps, pass_taps.data(), pass_taps.size());
    passes.push_back(pass);
  }
};

// Takes (out_channels, in_channels, height, width), or with `transposed` the first two swapped.
inline Weight weight_of(Tensor weight, bool transposed, const Rows& x, const Rows& out,
                        Dtype dtype) {
  const bool mixed = dtype != Dtype::float64 && weight.dtype == Dtype::float32;
  require(weight.dtype == dtype || mixed, "the weight has the wrong dtype");
  const int64_t *shape = weight.shape, *strides = weight.strides;
  require(
      weight.rank == 4 && (shape[2] == 1 || shape[3] == 1 || strides[2] == shape[3] * strides[3]),
      "the weight's taps must be evenly spaced");
  const int outs = transposed, ins = !transposed;
  require(shape[outs] <= out.channels && shape[ins] <= x.channels && x.batch == out.batch,
          "the weight, input and output do not match");
  return {weight.data,
          weight.dtype,
          int(shape[outs]),
          int(shape[ins]),
          int(shape[2] * shape[3]),
          strides[outs],
          strides[ins],
          strides[shape[3] == 1 ? 2 : 3]};
}

inline ConvArgs conv_args(Tensor x, Tensor weight, bool transposed, std::optional<Tensor> bias,
                          std::optional<Tensor> residual, Tensor out, const ConvPlan& plan,
                          bool relu, std::string kernel) {
  ConvStep step{};
  step.x = rows_of(x, x.dtype);
  step.out = rows_of(out, x.dtype);
  step.weight = weight_of(weight, transposed, step.x, step.out, x.dtype);
  step.relu = relu;
  require(step.weight.in_channels > 0, "a convolution needs an input channel");
  require(step.weight.out_channels == step.out.channels, "the weight does not match the output");
  require(!relu || plan.passes.size() == 1, "ReLU needs a plan of one pass");
  plan.require_fits(step.x, step.out, step.weight);
  if (bias) {
    require(bias->has_shape({out.shape[1]}) && bias->is_contiguous() && bias->dtype == weight.dtype,
            "the bias does not match the weight");
    step.bias = bias->data;
  }
  if (residual) {
    require(residual->has_shape({out.shape[0], out.shape[1], out.shape[2]}),
            "the residual does not match the output");
    step.residual = rows_of(*residual, x.dtype);
  }
  ConvArgs args{x.dtype, {}, kernel};
  for (const Pass& pass : plan.passes) {
    step.pass = pass;
    args.steps.push_back(step);
    step.bias = nullptr;
    step.residual = step.out;
  }
  return args;
}

inline WeightGradArgs weight_grad_args(Tensor x, Tensor grad_out, Tensor grad_weight,
                                       const ConvPlan& plan, std::string kernel) {
  WeightGradStep step{};
  step.x = rows_of(x, x.dtype);
  step.grad_out = rows_of(grad_out, x.dtype);
  step.grad_weight = weight_of(grad_weight, false, step.x, step.grad_out, x.dtype);
  require(plan.passes.size() == 1, "a weight gradient needs a plan of one pass");
  plan.require_fits(step.x, step.grad_out, step.grad_weight);
  step.pass = plan.passes[0];
  return {x.dtype, step, kernel};
}

}  // namespace oslo

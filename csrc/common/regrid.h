// Regridding: each pixel of the result is a weighted sum of some pixels of a signal, its taps. The
// kernels know no geometry. They follow a table, and the adjoint follows the table's transpose.
//
// A NaN in the signal is a hole: it is left out, and the other weights are scaled to sum to 1.
// The host never waits to learn of holes. A flag on the device tells the backward pass.
#pragma once

#include <array>
#include <limits>
#include <optional>

#include "common/tensor.h"

namespace oslo {

enum class RegridPass {
  mean,     // the forward pass; raises the flag if it meets a hole
  rescale,  // if the flag is up: the gradient, `guide`, over the weight that was not in holes
  sum,      // the adjoint. If the flag is up it reads `rescaled`, and is 0 in the holes of `guide`
  spread,   // CPU only: the adjoint from the untransposed table; later bands add to `out`
};

// A (batch, channels, pixels) tensor in any layout.
struct Strided {
  void* data;
  int64_t batch_stride, channel_stride, pixel_stride;

  template <class T>
  OSLO_HD T* at(int sample, int channel, int64_t pixel) const {
    return static_cast<T*>(data) + sample * batch_stride + channel * channel_stride +
           pixel * pixel_stride;
  }
};

struct TapRange {
  int begin, end;
};

// An entry holds the taps of one pixel of the result.
struct TapTable {
  const int32_t* starts;  // where each entry's taps begin; null if all entries have `width` taps
  const int32_t* sources;
  const void* weights;     // in the type that the kernel computes in
  const int32_t* targets;  // each entry's pixel; null if they count up from `first_target`
  int entries, taps, width, first_target;
  int entries_per_sample;  // 0 if all samples share the table
  // For a GPU, entries with many taps come first, and a team of threads shares each of them.
  int long_entries, medium_entries;

  OSLO_HD TapRange range(int sample, int entry) const {
    const int index = sample * entries_per_sample + entry;
    if (starts) return {starts[index], starts[index + 1]};
    return {index * width, (index + 1) * width};
  }
  OSLO_HD int target(int entry) const { return targets ? targets[entry] : first_target + entry; }
};

struct RegridArgs {
  RegridPass pass;
  Dtype dtype;
  Strided out, x, guide;
  void* rescaled;  // laid out as x is
  int32_t* flag;   // null: `mean` tells no one, and `sum` and `spread` are plain sums
  int batch, channels, out_pixels, x_pixels;
  TapTable table;
  float least_weight;  // a result with no more than this outside holes is itself a hole
};

inline Dtype accumulator_of(Dtype dtype) {
  return dtype == Dtype::float64 ? dtype : Dtype::float32;
}

inline const int32_t* int32_list(const std::optional<Tensor>& list) {
  if (!list) return nullptr;
  require(list->rank == 1 && list->dtype == Dtype::int32 && list->is_contiguous() &&
              list->shape[0] <= INT32_MAX - 1024,
          "a list of taps must be contiguous int32, and not too long");
  return static_cast<const int32_t*>(list->data);
}

inline Strided strided_of(const Tensor& signal) {
  return {signal.data, signal.shape[0] == 1 ? 0 : signal.strides[0],
          signal.shape[1] == 1 ? 1 : signal.strides[1], signal.strides[2]};
}

// `counts` is the number of tables (1, or one for each sample), and TapTable's entries,
// first_target, long_entries and medium_entries. Sources and targets are trusted to lie within
// their signals.
inline RegridArgs regrid_args(Tensor out, Tensor x, int pass_number, std::optional<Tensor> starts,
                              Tensor sources, Tensor weights, std::optional<Tensor> targets,
                              std::array<int, 5> counts, std::optional<Tensor> flag,
                              std::optional<Tensor> guide, std::optional<Tensor> rescaled,
                              float least_weight) {
  const auto [tables, entries, first_target, long_entries, medium_entries] = counts;
  const auto pass = RegridPass(pass_number);
  const bool spreads = pass == RegridPass::spread;
  require(out.rank == 3 && x.has_shape({out.shape[0], out.shape[1], Tensor::kAny}) &&
              out.dtype == (spreads ? accumulator_of(x.dtype) : x.dtype),
          "regridding needs two signals of one batch, channel count and dtype");
  for (const int64_t size : {out.shape[0], out.shape[1], out.shape[2], x.shape[2]}) {
    require(size > 0 && size <= INT32_MAX - 1024, "a signal is empty or too long");
  }
  const int32_t* const source_list = int32_list(sources);
  const int64_t taps = sources.shape[0], all_entries = int64_t{tables} * entries;
  require((tables == 1 || tables == out.shape[0]) && entries > 0 && first_target >= 0 &&
              int64_t{first_target} + entries <= (spreads ? x : out).shape[2] &&
              (starts ? starts->has_shape({all_entries + 1}) : taps % all_entries == 0) &&
              (!targets || targets->has_shape({entries})) && long_entries >= 0 &&
              medium_entries >= 0 && long_entries <= entries - medium_entries,
          "the table does not fit the signals");
  require(weights.has_shape({taps}) && weights.is_contiguous() &&
              weights.dtype == accumulator_of(x.dtype),
          "the weights do not fit the table");
  require(flag ? flag->has_shape({1}) : pass != RegridPass::rescale, "the flag is missing");
  if (flag && (pass == RegridPass::rescale || pass == RegridPass::sum)) {
    require(guide && guide->dtype == out.dtype &&
                guide->has_shape({out.shape[0], out.shape[1], out.shape[2]}),
            "the guide must be like the result");
  }
  if (flag && (pass == RegridPass::sum || spreads)) {
    require(rescaled && rescaled->dtype == x.dtype &&
                rescaled->has_shape({x.shape[0], x.shape[1], x.shape[2]}),
            "the rescaled gradient must be like the gradient");
    for (int axis = 0; axis < 3; ++axis) {
      require(x.shape[axis] == 1 || rescaled->strides[axis] == x.strides[axis],
              "the rescaled gradient must be laid out as the gradient is");
    }
  }
  return {pass,
          x.dtype,
          strided_of(out),
          strided_of(x),
          guide ? strided_of(*guide) : Strided{},
          rescaled ? rescaled->data : nullptr,
          const_cast<int32_t*>(int32_list(flag)),
          int(out.shape[0]),
          int(out.shape[1]),
          int(out.shape[2]),
          int(x.shape[2]),
          {int32_list(starts), source_list, weights.data, int32_list(targets), entries, int(taps),
           int(taps / all_entries), first_target, tables > 1 ? entries : 0, long_entries,
           medium_entries},
          least_weight};
}

// Sums that leave holes out. A Value is a number, or a vector of them.
template <class Wide, class Value = Wide>
struct HoledSum {
  Value sum = {}, present = {};

  OSLO_HD void add(Wide weight, Value value) {
    if (weight == 0) return;  // lest it meet an infinity
    sum += value == value ? weight * value : Value{};
    present += value == value ? weight - Value{} : Value{};
  }

  OSLO_HD Value mean(Wide least_weight) const {
    return present > least_weight ? sum / present
                                  : std::numeric_limits<Wide>::quiet_NaN() - Value{};
  }

  OSLO_HD Value rescaled(Value gradient, Wide least_weight) const {
    return present > least_weight ? gradient / present : Value{};
  }
};

}  // namespace oslo

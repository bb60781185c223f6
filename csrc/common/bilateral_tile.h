// The bilateral filter and its gradients on one tile: CPU and CUDA, plane and sphere.
//
// A tile and its halo are first staged as dense planes, where a pixel that must get no weight holds
// kAbsent: so far from any value that its weight is exactly zero, with no test in the inner loop.
// Each row then goes through `sum_row` and `store_row`. Weights are symmetric, so the gradients are
// gathers too: no atomics, and no memory that grows with the window.
#pragma once

#include <cmath>

#include "common/bilateral.h"

namespace oslo {

// `Lanes` is a back end's arithmetic:
//   Scalar, Value    a number, and the numbers that one instruction handles
//   kStep, kCount    a worker sums kCount Values at once, kStep pixels apart
//   kWorkers         workers that share a row, each starting one pixel after the last
//   kWidth           of a tile; kSumsPitch, at least as much, parts the rows of sums
//   gather, scatter  move a Value's numbers from and to a stride, but no more than a count; also
//                    through a list of indices, in which -1 reads anything and writes nothing
//   load, exp2, each(value, function), any(condition, whether it must be exact)
// With kChannels > 0 the image has that many channels, guides itself, and lies on the sphere or not
// as kOnSphere says; `sum_row` then keeps its sums in registers. With 0, anything goes.
template <class Lanes, int kChannels, bool kBackward, bool kOnSphere = false>
struct BilateralTile {
  using T = typename Lanes::Scalar;
  using Value = typename Lanes::Value;
  static constexpr int kStep = Lanes::kStep, kCount = Lanes::kCount, kWidth = Lanes::kWidth;
  static constexpr int kSumsPitch = Lanes::kSumsPitch;
  static constexpr T kLargest = sizeof(T) == 4 ? T(1e37) : T(1e307), kAbsent = 8 * kLargest;
  static constexpr T kLargestScale = sizeof(T) == 4 ? T(1e30) : T(1e300);
  static constexpr T kScalePerSigma = T(0.84932180028801904272);  // sqrt(log2(e) / 2)

  const BilateralArgs& args;
  int rows, columns = kWidth;
  T* planes = nullptr;
  int sample = 0, sphere_tile = 0, top = 0, left = 0;

  // The planes: x, the guide if there is one, the positions, then grad / total and out.
  OSLO_HD int channels() const { return kChannels ? kChannels : args.x.channels; }
  OSLO_HD bool guided() const { return !kChannels && args.guide.channels; }
  OSLO_HD bool on_sphere() const { return kChannels ? kOnSphere : args.sphere.count; }
  OSLO_HD int guides() const { return guided() ? args.guide.channels : channels(); }
  OSLO_HD int guide_plane() const { return guided() ? channels() : 0; }
  OSLO_HD int position_plane() const { return guide_plane() + guides(); }
  OSLO_HD int grad_plane() const { return position_plane() + 3 * on_sphere(); }
  OSLO_HD int out_plane() const { return grad_plane() + channels(); }

  OSLO_HD int pitch() const { return columns + 2 * args.reach_x; }
  OSLO_HD int staged_rows() const { return rows + 2 * args.reach_y; }
  OSLO_HD int64_t plane_size() const { return int64_t{pitch()} * staged_rows(); }
  OSLO_HD int64_t staged_size() const {
    return plane_size() * (grad_plane() + 2 * kBackward * channels());
  }
  OSLO_HD int64_t sums_size() const {
    return int64_t{kSumsPitch} * (channels() + (kBackward ? guides() + 2 : 1));
  }
  OSLO_HD int64_t count() const {
    return int64_t{args.samples} * ceil_div(args.height, rows) * ceil_div(args.width, kWidth);
  }

  OSLO_HD void move_to(int64_t index) {
    const int across = ceil_div(args.width, kWidth), down = ceil_div(args.height, rows);
    left = int(index % across) * kWidth;
    top = int(index / across % down) * rows;
    sample = int(index / across / down);
    if (on_sphere()) sphere_tile = sample % args.sphere.count, sample /= args.sphere.count;
  }

  // Calls function(x, pixels from x on) for this worker's Values of begin..end. A worker meets the
  // same columns whatever `begin` is, so sweeps need no barrier between them.
  template <class Function>
  OSLO_HD static void sweep(int begin, int end, int worker, Function&& function) {
    int x = begin + ((worker - begin) & (Lanes::kWorkers - 1));
    if constexpr (kOnSphere) {  // with a constant count, much of `function` falls away
      for (; x + kStep <= end; x += kStep) function(x, kStep);
    }
    for (; x < end; x += kStep) function(x, end - x);
  }

  template <class Element>
  OSLO_HD const Element* in_table(const Image& table, int channel, int y, int x) const {
    return table.row<Element>(sphere_tile, channel, y) + x;
  }

  template <class Element = T>
  OSLO_HD Value read(const Image& image, int channel, int y, int x, int count) const {
    const Element* const row = image.row<Element>(sample, channel, on_sphere() ? 0 : y);
    if (!on_sphere())
      return Lanes::gather(row + x * image.column_stride, image.column_stride, count);
    const int32_t* const sources = in_table<int32_t>(args.sphere.sources, 0, y, x);
    return Lanes::gather(row, image.column_stride, count, sources);
  }

  OSLO_HD void write(const Image& image, int channel, int y, int x, int count, Value value) const {
    T* const row = image.row<T>(sample, channel, on_sphere() ? 0 : y);
    if (!on_sphere())
      return Lanes::scatter(row + x * image.column_stride, image.column_stride, count, value);
    const int32_t* const targets = in_table<int32_t>(args.sphere.targets, 0, y, x);
    Lanes::scatter(row, image.column_stride, count, value, targets);
  }

  OSLO_HD void stage_row(int row, int worker) const {
    const int y = top - args.reach_y + row, origin = left - args.reach_x;
    const int border = on_sphere() ? args.sphere.border : 0, rest = args.width + border - origin;
    const bool inside = y >= -border && y < args.height + border;
    const int begin = origin < -border ? -border - origin : 0;
    const int end = !inside ? 0 : rest < pitch() ? rest : pitch();
    const Value absent = Value{} + kAbsent;
    const auto put = [&](int plane, int x, int count, Value value) {
      Lanes::scatter(planes + plane * plane_size() + row * pitch() + x, 1, count, value);
    };
    // One absent guide, the first, is enough to zero the weight.
    const auto blank = [&](int x, int count) {
      for (int plane = 0; plane < grad_plane() + 2 * kBackward * channels(); ++plane) {
        put(plane, x, count, plane == guide_plane() ? absent : Value{});
      }
    };
    sweep(0, begin, worker, blank);
    sweep(end, pitch(), worker, blank);
    sweep(begin, end, worker, [&](int x, int count) {
      const auto pixel = [&](const Image& image, int channel) {
        return read(image, channel, y, origin + x, count);
      };
      const auto input = [&](int plane) {
        return plane < channels() ? pixel(args.x, plane) : pixel(args.guide, plane - channels());
      };
      const auto is_usable = [](Value value) { return (value <= kLargest) & (value >= -kLargest); };
      Value key = input(guide_plane());
      key = is_usable(key) ? key : absent;
      for (int plane = 0; plane < position_plane(); ++plane) {
        if (plane == guide_plane()) continue;
        const Value value = input(plane);
        key = is_usable(value) ? key : absent;
        put(plane, x, count, is_usable(value) ? value : Value{});
      }
      if (args.mask.channels) {
        key = read<uint8_t>(args.mask, 0, y, origin + x, count) != 0 ? key : absent;
      }
      if (on_sphere()) {
        const SphereTiles& sphere = args.sphere;
        const int32_t* const sources = in_table<int32_t>(sphere.sources, 0, y, origin + x);
        key = Lanes::gather(sources, 1, count) >= 0 ? key : absent;
        for (int axis = 0; axis < 3; ++axis) {
          const T* const positions = in_table<T>(sphere.positions, axis, y, origin + x);
          put(position_plane() + axis, x, count, Lanes::gather(positions, 1, count));
        }
      }
      put(guide_plane(), x, count, key);
      for (int c = 0; kBackward && c < channels(); ++c) {
        const Value grad = pixel(args.grad, c) / pixel(args.total, 0), out = pixel(args.out, c);
        put(grad_plane() + c, x, count, key == absent ? Value{} : grad);
        put(out_plane() + c, x, count, key == absent ? Value{} : out);
      }
    });
  }

  // A weight is 2 ** -(distance * scale) ** 2. The limits keep 0 * scale zero, and kAbsent far
  // away.
  OSLO_HD static T scale_of(T sigma, T largest) {
    const T scale = kScalePerSigma / sigma;
    return scale > largest ? largest : scale < 1 / largest ? 1 / largest : scale;
  }
  OSLO_HD T space_scale() const {
    return scale_of(args.sigmas ? static_cast<const T*>(args.sigmas)[0] : args.sigma_space, 1e9);
  }
  OSLO_HD T range_scale() const {
    return scale_of(args.sigmas ? static_cast<const T*>(args.sigmas)[1] : args.sigma_range,
                    kLargestScale);
  }

  // How the length of an arc comes from its chord: by two terms of a series, by six, or exactly.
  enum class Arc { tiny, small, any };

  // The cheapest that is exact to T's precision within the radius.
  OSLO_HD Arc arc_needed() const {
    const double squared = args.radius_squared * args.sphere.pixel_angle * args.sphere.pixel_angle;
    if (sizeof(T) == 4 && squared < 0.003) return Arc::tiny;
    return squared < (sizeof(T) == 4 ? 0.5 : 0.02) ? Arc::small : Arc::any;
  }

  // The squared length of the great circle's arc over a chord.
  OSLO_HD Value arc_squared(Value chord_squared, Arc arc, T angle) const {
    if (arc == Arc::tiny) return chord_squared * (1 + chord_squared * (angle * angle / 12));
    const Value c = chord_squared * (angle * angle);
    if (kChannels || arc == Arc::small) {
      const Value tail = T(1.0 / 560) + c * (T(1.0 / 3150) + c * T(1.0 / 16632));
      return chord_squared * (1 + c * (T(1.0 / 12) + c * (T(1.0 / 90) + c * tail)));
    }
    return Lanes::each(c, [angle](T squared) {
      const T length = 2 * std::asin(std::sqrt(squared < 4 ? squared : 4) / 2) / angle;
      return length * length;
    });
  }

  // What `visit` needs of the arguments, where no store can change it.
  struct Scales {
    T space, range, radius_squared, angle;
    Arc arc;
  };

  OSLO_HD Scales scales() const {
    return {space_scale(), range_scale(), T(args.radius_squared), T(args.sphere.pixel_angle),
            arc_needed()};
  }

  // The spatial exponent on the sphere, from difference(plane). Beyond the radius it gives no
  // weight.
  template <class Difference>
  OSLO_HD Value on_sphere_exponent(Difference&& difference, const Scales& scales) const {
    const int first = position_plane();
    Value chord = difference(first) * difference(first);
    for (int plane = first + 1; plane < first + 3; ++plane)
      chord += difference(plane) * difference(plane);
    const Value arc = arc_squared(chord, scales.arc, scales.angle);
    return arc <= scales.radius_squared ? arc * -(scales.space * scales.space) : Value{} - kAbsent;
  }

  // Equation 1's whole exponent, from its spatial part and difference(g) in each guiding channel.
  template <class Difference>
  OSLO_HD Value exponent(Value spatial, Difference&& difference, T range) const {
    for (int g = 0; g < guides(); ++g) {
      const Value scaled = difference(g) * range;
      spatial -= scaled * scaled;
    }
    return spatial;
  }

  template <class Difference>
  OSLO_HD Value weight(Value spatial, Difference&& difference, T range) const {
    return Lanes::exp2(exponent(spatial, difference, range));
  }

  // Adds the neighbour at `there` to the sums of the pixel at `here`. sum(k) is the k-th of them.
  template <class Sum>
  OSLO_HD void visit(const T* here, const T* there, T planar_squared, const Scales& scales,
                     Sum&& sum) const {
    const T space = scales.space, range = scales.range;
    const auto at = [&](const T* cell, int plane) {
      return Lanes::load(cell + plane * plane_size());
    };
    const auto difference = [&](int plane) { return at(there, plane) - at(here, plane); };
    const Value spatial = on_sphere() ? on_sphere_exponent(difference, scales)
                                      : Value{} - planar_squared * (space * space);
    const Value weight =
        this->weight(spatial, [&](int g) { return difference(guide_plane() + g); }, range);

    if constexpr (!kBackward) {
      for (int c = 0; c < channels(); ++c) sum(c) += weight * difference(c);
      sum(channels()) += weight;
    } else {
      Value pull = {};  // the loss's derivative by the log of this weight, which both pixels use
      for (int c = 0; c < channels(); ++c) {
        const Value ours = weight * at(here, grad_plane() + c);
        const Value theirs = weight * at(there, grad_plane() + c);
        pull += ours * (at(there, c) - at(here, out_plane() + c)) +
                theirs * (at(here, c) - at(there, out_plane() + c));
        sum(c) += theirs;
      }
      Value ranged = {};
      for (int guide = 0; guide < guides(); ++guide) {
        Value scaled = difference(guide_plane() + guide) * range;
        scaled = weight > 0 ? scaled : Value{};  // it may be infinite
        sum(channels() + guide) += pull * scaled;
        ranged += scaled * scaled;
      }
      sum(channels() + guides()) -= pull * spatial;
      sum(channels() + guides() + 1) += pull * ranged;
    }
  }

  OSLO_HD const T* centres(int row) const {
    return planes + (row + args.reach_y) * pitch() + args.reach_x;
  }

  // The span for dy = 0 in this pixel's block, or null.
  OSLO_HD const int32_t* spans_at(int y, int x) const {
    if (!args.sphere.spans) return nullptr;
    const int64_t line = int64_t{sphere_tile} * ceil_div(args.height, kSpanRows) + y / kSpanRows;
    const int64_t block = line * ceil_div(args.width, kSpanColumns) + x / kSpanColumns;
    return args.sphere.spans + 2 * (block * (2 * args.reach_y + 1) + args.reach_y);
  }

  // `sums` holds sums_size() numbers, aligned as a Value is.
  OSLO_HD void sum_row(int row, int worker, T* sums) const {
    const Scales scales = this->scales();
    const int count = int(sums_size() / kSumsPitch);
    for (int x = worker; x < kWidth && left + x < args.width; x += kStep * kCount) {
      Value held[kCount][kChannels + 1];
      const auto stored = [&](int i, int k) -> Value& {
        return *reinterpret_cast<Value*>(sums + k * kSumsPitch + x + i * kStep);
      };
      const auto sum = [&](int i, int k) -> Value& {
        return kChannels ? held[i][k] : stored(i, k);
      };
      for (int k = 0; k < count; ++k) {
        for (int i = 0; i < kCount; ++i) sum(i, k) = Value{};
      }
      const T* const here = centres(row) + x;
      const int32_t* const spans = on_sphere() ? spans_at(top + row, left + x) : nullptr;
      for (int dy = -args.reach_y; dy <= args.reach_y; ++dy) {
        const T dy_squared = T(dy) * T(dy);
        int last = args.reach_x;
        while (!on_sphere() && last > 0 && T(last) * T(last) + dy_squared > scales.radius_squared)
          --last;
        int first = -last;
        if (spans) first = spans[2 * dy], last = spans[2 * dy + 1];
        const T* there = here + dy * pitch() + first;
        for (T dx = T(first); first <= last; ++first, ++dx, ++there) {
          OSLO_UNROLL
          for (int i = 0; i < kCount; ++i) {
            visit(here + i * kStep, there + i * kStep, dx * dx + dy_squared, scales,
                  [&](int k) -> Value& { return sum(i, k); });
          }
        }
      }
      for (int k = 0; kChannels && k < count; ++k) {
        for (int i = 0; i < kCount; ++i) stored(i, k) = held[i][k];
      }
    }
  }

  // An absent pixel keeps its value, and so passes its gradient straight through.
  OSLO_HD void store_row(int row, int worker, const T* sums) const {
    const int y = top + row, end = args.width - left < kWidth ? args.width - left : kWidth;
    const T ln2 = T(0.69314718055994530942);
    const T space = kBackward ? space_scale() : 0, range = kBackward ? range_scale() : 0;
    sweep(0, end, worker, [&](int x, int count) {
      const auto sum = [&](int k) { return Lanes::load(sums + k * kSumsPitch + x); };
      const auto centre = [&](int plane) {
        return Lanes::load(centres(row) + plane * plane_size() + x);
      };
      const auto absent = centre(guide_plane()) == kAbsent;
      const auto store = [&](const Image& image, int channel, Value value, Value if_absent) {
        write(image, channel, y, left + x, count, absent ? if_absent : value);
      };
      const auto given = [&](const Image& image, int channel) {
        return Lanes::any(absent, kOnSphere) ? read(image, channel, y, left + x, count) : Value{};
      };
      if constexpr (!kBackward) {
        const Value total = sum(channels()), share = 1 / total;
        for (int c = 0; c < channels(); ++c) {
          store(args.out, c, centre(c) + sum(c) * share, given(args.x, c));
        }
        if (args.total.channels) store(args.total, 0, total, Value{} + 1);
      } else {
        const auto as_guide = [&](int g) { return sum(channels() + g) * (2 * ln2 * range); };
        for (int c = 0; c < channels(); ++c) {
          store(args.grad_x, c, guided() ? sum(c) : sum(c) + as_guide(c), given(args.grad, c));
        }
        for (int g = 0; g < args.grad_guide.channels; ++g) {
          store(args.grad_guide, g, as_guide(g), Value{});
        }
        for (int k = 0; k < 2; ++k) {  // each pair was counted at both of its pixels
          const T per_sigma = ln2 / kScalePerSigma * (k ? range : space);
          store(args.grad_sigmas, k, sum(channels() + guides() + k) * per_sigma, Value{});
        }
      }
    });
  }
};

// Calls function(T{}, channels, backward), the last two as constants, for the tile that serves.
template <class Function>
void visit_bilateral(const BilateralArgs& args, bool allow_fixed, Function&& function) {
  using Any = std::integral_constant<int, 0>;
  if (args.dtype == Dtype::float64) {
    if (args.backward) return function(double{}, Any{}, std::true_type{});
    return function(double{}, Any{}, std::false_type{});
  }
  if (args.backward) return function(float{}, Any{}, std::true_type{});
  const bool plain = allow_fixed && !args.guide.channels;
  if (plain && args.x.channels == 1) {
    return function(float{}, std::integral_constant<int, 1>{}, std::false_type{});
  }
  if (plain && args.x.channels == 3) {
    return function(float{}, std::integral_constant<int, 3>{}, std::false_type{});
  }
  function(float{}, Any{}, std::false_type{});
}

}  // namespace oslo

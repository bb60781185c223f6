// The bilateral filter and its gradients on one tile, for the CPU and CUDA, the plane and the
// sphere.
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
//   kWidth           of a tile
//   load, exp2, each(value, function)
// With kChannels > 0 the image is planar, has that many channels and guides itself, and the sums
// stay in registers. With 0, anything goes.
template <class Lanes, int kChannels, bool kBackward>
struct BilateralTile {
  using T = typename Lanes::Scalar;
  using Value = typename Lanes::Value;
  static constexpr int kStep = Lanes::kStep, kCount = Lanes::kCount, kWidth = Lanes::kWidth;
  static constexpr T kLargest = sizeof(T) == 4 ? T(1e37) : T(1e307), kAbsent = 8 * kLargest;
  static constexpr T kLargestScale = sizeof(T) == 4 ? T(1e30) : T(1e300);
  static constexpr T kScalePerSigma = T(0.84932180028801904272);  // sqrt(log2(e) / 2)

  const BilateralArgs& args;
  int rows;
  T* planes = nullptr;
  int sample = 0, top = 0, left = 0;

  // The planes: x, the guide if there is one, the places, then grad / total and out.
  OSLO_HD int channels() const { return kChannels ? kChannels : args.x.channels; }
  OSLO_HD bool guided() const { return !kChannels && args.guide.channels; }
  OSLO_HD bool on_sphere() const { return !kChannels && args.places.channels; }
  OSLO_HD int guides() const { return guided() ? args.guide.channels : channels(); }
  OSLO_HD int guide_plane() const { return guided() ? channels() : 0; }
  OSLO_HD int place_plane() const { return guide_plane() + guides(); }
  OSLO_HD int grad_plane() const { return place_plane() + 3 * on_sphere(); }
  OSLO_HD int out_plane() const { return grad_plane() + channels(); }

  OSLO_HD int pitch() const { return kWidth + 2 * args.reach_x; }
  OSLO_HD int staged_rows() const { return rows + 2 * args.reach_y; }
  OSLO_HD int64_t plane_size() const { return int64_t{pitch()} * staged_rows(); }
  OSLO_HD int64_t staged_size() const {
    return plane_size() * (grad_plane() + 2 * kBackward * channels());
  }
  OSLO_HD int64_t sums_size() const {
    return int64_t{kWidth} * (channels() + (kBackward ? guides() + 2 : 1));
  }
  OSLO_HD int64_t count() const {
    return int64_t{args.x.batch} * ceil_div(args.height, rows) * ceil_div(args.width, kWidth);
  }

  OSLO_HD void move_to(int64_t index) {
    const int across = ceil_div(args.width, kWidth), down = ceil_div(args.height, rows);
    left = int(index % across) * kWidth;
    top = int(index / across % down) * rows;
    sample = int(index / across / down);
  }

  // Calls function(column, offset in the image's row) for this worker's share of begin..end.
  template <class Function>
  OSLO_HD static void sweep(const Image& image, int begin, int end, int worker,
                            Function&& function) {
    constexpr int kWorkers = Lanes::kWorkers;
    // A worker meets the same columns whatever `begin` is, so sweeps need no barrier between them.
    const int first = begin + ((worker - begin) & (kWorkers - 1));
    const int64_t stride = image.column_stride;
    if (kWorkers == 1 && stride == 1) {
      for (int64_t x = first; x < end; ++x) function(x, x);
    } else if (kChannels == 3 && kWorkers == 1 && stride == 3) {
      for (int64_t x = first; x < end; ++x) function(x, 3 * x);
    } else {
      for (int x = first; x < end; x += kWorkers) function(x, x * stride);
    }
  }

  OSLO_HD void stage_row(int row, int worker) const {
    const int y = top - args.reach_y + row, origin = left - args.reach_x;
    const bool inside = y >= 0 && y < args.height;
    const int begin = origin < 0 ? -origin : 0;
    const int end = !inside ? 0 : args.width - origin < pitch() ? args.width - origin : pitch();
    const auto cells = [&](int plane) { return planes + plane * plane_size() + row * pitch(); };
    const auto pixels = [&](const Image& image, int channel) {
      return image.row<T>(sample % image.batch, channel, y) + origin * image.column_stride;
    };
    T* const key = cells(guide_plane());  // one absent guide is enough to zero the weight
    for (int plane = 0; plane < grad_plane() + 2 * kBackward * channels(); ++plane) {
      T* const to = cells(plane);
      const T blank = to == key ? kAbsent : 0;
      sweep({}, 0, begin, worker, [&](int64_t x, int64_t) { to[x] = blank; });
      sweep({}, end, pitch(), worker, [&](int64_t x, int64_t) { to[x] = blank; });
    }
    if (!inside) return;

    for (int step = 0; step < place_plane(); ++step) {
      const int plane = (guide_plane() + step) % place_plane();  // the key first
      const Image& image = plane < channels() ? args.x : args.guide;
      const T* const from = pixels(image, plane < channels() ? plane : plane - channels());
      T* const to = cells(plane);
      sweep(image, begin, end, worker, [&](int64_t x, int64_t at) {
        const T value = from[at];
        to[x] = std::fabs(value) <= kLargest ? value : kAbsent;
      });
      if (step == 0) continue;
      sweep({}, begin, end, worker, [&](int64_t x, int64_t) {
        const T kept = key[x];
        key[x] = to[x] == kAbsent ? kAbsent : kept;
      });
    }
    if (args.mask.channels) {
      const uint8_t* const mask =
          args.mask.row<uint8_t>(sample, 0, y) + origin * args.mask.column_stride;
      sweep(args.mask, begin, end, worker, [&](int64_t x, int64_t at) {
        const T kept = key[x];
        key[x] = mask[at] ? kept : kAbsent;
      });
    }
    const auto stage_present = [&](const Image& image, int first_plane) {
      for (int channel = 0; channel < image.channels; ++channel) {
        const T* const from = pixels(image, channel);
        T* const to = cells(first_plane + channel);
        sweep(image, begin, end, worker, [&](int64_t x, int64_t at) {
          const T value = from[at];
          to[x] = key[x] == kAbsent ? 0 : value;
        });
      }
    };
    if (on_sphere()) stage_present(args.places, place_plane());
    if constexpr (kBackward) {
      stage_present(args.grad, grad_plane());
      stage_present(args.out, out_plane());
      const T* const total = pixels(args.total, 0);
      for (int channel = 0; channel < channels(); ++channel) {
        T* const to = cells(grad_plane() + channel);
        sweep(args.total, begin, end, worker, [&](int64_t x, int64_t at) { to[x] /= total[at]; });
      }
    }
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

  // The squared length of the great circle's arc over a chord.
  OSLO_HD Value arc_squared(Value chord_squared) const {
    const T angle = T(args.pixel_angle);
    const Value c = chord_squared * (angle * angle);
    if (args.radius_squared * args.pixel_angle * args.pixel_angle < 0.02) {
      const Value tail = T(1.0 / 560) + c * (T(1.0 / 3150) + c * T(1.0 / 16632));
      return chord_squared * (1 + c * (T(1.0 / 12) + c * (T(1.0 / 90) + c * tail)));
    }
    return Lanes::each(c, [angle](T squared) {
      const T arc = 2 * std::asin(std::sqrt(squared < 4 ? squared : 4) / 2) / angle;
      return arc * arc;
    });
  }

  // Adds the neighbour at `there` to the sums of the pixel at `here`. sum(k) is the k-th of them.
  template <class Sum>
  OSLO_HD void visit(const T* here, const T* there, T planar_squared, T space, T range,
                     Sum&& sum) const {
    const auto at = [&](const T* cell, int plane) {
      return Lanes::load(cell + plane * plane_size());
    };
    const auto difference = [&](int plane) { return at(there, plane) - at(here, plane); };
    Value spatial = planar_squared * (space * space) - Value{}, exponent = -spatial;
    if (on_sphere()) {
      Value chord = {};
      for (int axis = 0; axis < 3; ++axis) {
        chord += difference(place_plane() + axis) * difference(place_plane() + axis);
      }
      const Value arc = arc_squared(chord);
      spatial = arc * (space * space);
      exponent = arc <= T(args.radius_squared) ? -spatial : Value{} - kAbsent;
    }
    for (int guide = 0; guide < guides(); ++guide) {
      const Value scaled = difference(guide_plane() + guide) * range;
      exponent -= scaled * scaled;
    }
    const Value weight = Lanes::exp2(exponent);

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
      sum(channels() + guides()) += pull * spatial;
      sum(channels() + guides() + 1) += pull * ranged;
    }
  }

  OSLO_HD const T* centres(int row) const {
    return planes + (row + args.reach_y) * pitch() + args.reach_x;
  }

  // `sums` holds sums_size() numbers, aligned as a Value is.
  OSLO_HD void sum_row(int row, int worker, T* sums) const {
    const T space = space_scale(), range = range_scale();
    const T radius_squared = on_sphere() ? kLargest : T(args.radius_squared);
    const int count = int(sums_size() / kWidth);
    for (int x = worker; x < kWidth && left + x < args.width; x += kStep * kCount) {
      Value held[kCount][kChannels + 1];
      const auto stored = [&](int i, int k) -> Value& {
        return *reinterpret_cast<Value*>(sums + k * kWidth + x + i * kStep);
      };
      const auto sum = [&](int i, int k) -> Value& {
        return kChannels ? held[i][k] : stored(i, k);
      };
      for (int k = 0; k < count; ++k) {
        for (int i = 0; i < kCount; ++i) sum(i, k) = Value{};
      }
      const T* const here = centres(row) + x;
      for (int dy = -args.reach_y; dy <= args.reach_y; ++dy) {
        const T dy_squared = T(dy) * T(dy);
        int reach = args.reach_x;
        while (reach > 0 && T(reach) * T(reach) + dy_squared > radius_squared) --reach;
        const T* there = here + dy * pitch() - reach;
        for (T dx = T(-reach), last = T(reach); dx <= last; ++dx, ++there) {
          OSLO_UNROLL
          for (int i = 0; i < kCount; ++i) {
            visit(here + i * kStep, there + i * kStep, dx * dx + dy_squared, space, range,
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
    const T* const key = centres(row) + guide_plane() * plane_size();
    const auto pixels = [&](const Image& image, int channel) {
      return image.row<T>(sample, channel, y) + left * image.column_stride;
    };
    const auto store = [&](const Image& image, int channel, auto value, T if_absent) {
      T* const to = pixels(image, channel);
      sweep(image, 0, end, worker, [&](int64_t x, int64_t at) {
        const T present = value(x);
        to[at] = key[x] == kAbsent ? if_absent : present;
      });
    };
    int absent = 0;
    sweep({}, 0, end, worker, [&](int64_t x, int64_t) { absent |= key[x] == kAbsent; });
    const auto pass_absent = [&](const Image& source, const Image& target) {
      for (int c = 0; absent && c < channels(); ++c) {
        sweep(target, 0, end, worker, [&](int64_t x, int64_t at) {
          if (key[x] == kAbsent)
            pixels(target, c)[at] = pixels(source, c)[x * source.column_stride];
        });
      }
    };
    const T* const rest = sums + channels() * kWidth;
    if constexpr (!kBackward) {
      for (int c = 0; c < channels(); ++c) {
        const T *const centre = centres(row) + c * plane_size(), *const sum = sums + c * kWidth;
        store(args.out, c, [&](int64_t x) { return centre[x] + sum[x] / rest[x]; }, 0);
      }
      pass_absent(args.x, args.out);
      if (args.total.channels) store(args.total, 0, [&](int64_t x) { return rest[x]; }, 1);
    } else {
      const T ln2 = T(0.69314718055994530942), per_guide = 2 * ln2 * range_scale();
      for (int c = 0; c < channels(); ++c) {
        const T *const direct = sums + c * kWidth, *const as_guide = rest + c * kWidth;
        const auto both = [&](int64_t x) {
          return guided() ? direct[x] : direct[x] + as_guide[x] * per_guide;
        };
        store(args.grad_x, c, both, 0);
      }
      pass_absent(args.grad, args.grad_x);
      for (int g = 0; g < args.grad_guide.channels; ++g) {
        store(args.grad_guide, g, [&](int64_t x) { return rest[g * kWidth + x] * per_guide; }, 0);
      }
      for (int k = 0; k < 2; ++k) {
        // Each pair was counted at both of its pixels.
        const T per_sigma = ln2 / kScalePerSigma * (k ? range_scale() : space_scale());
        const T* const sum = rest + (guides() + k) * kWidth;
        store(args.grad_sigmas, k, [&](int64_t x) { return sum[x] * per_sigma; }, 0);
      }
    }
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
  const bool plain = allow_fixed && !args.guide.channels && !args.places.channels;
  if (plain && args.x.channels == 1) {
    return function(float{}, std::integral_constant<int, 1>{}, std::false_type{});
  }
  if (plain && args.x.channels == 3) {
    return function(float{}, std::integral_constant<int, 3>{}, std::false_type{});
  }
  function(float{}, Any{}, std::false_type{});
}

}  // namespace oslo

// Pooling and pixel-shuffle on the CPU: threads share the parents, and vectors span the channels.
#include "common/hierarchy.h"

#include <array>

#include "cpu/threads.h"

namespace oslo {
namespace {

// So that vectors need no branches, an absent child is a row that changes nothing, or is thrown
// away.
template <class T>
struct Family {
  T* parent;
  T* children[4];
  const T* guides[4];
  int present;
};

template <bool kUp, class T>
OSLO_INLINE void shuffle_lanes(const Family<T>& family, int channel, int count) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  using V = typename VectorOf<Bits<T>, kCount>::Type;
  const auto bytes = [&](int j) {
    return std::clamp(4 * count - j * kCount, 0, kCount) * sizeof(T);
  };
  T* const parent = family.parent + 4 * channel;
  V lanes[4];
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    if (kUp) lanes[j] = bytes(j) ? load_bytes<V>(parent + j * kCount, bytes(j)) : V{};
    if (!kUp) lanes[j] = load_bytes<V>(family.children[j] + channel, count * sizeof(T));
  }
  kUp ? deinterleave(lanes) : interleave(lanes);
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    if (kUp) store_bytes(family.children[j] + channel, lanes[j], count * sizeof(T));
    if (!kUp && bytes(j)) store_bytes(parent + j * kCount, lanes[j], bytes(j));
  }
}

template <bool kUp, class T>
OSLO_INLINE void sum_lanes(const Family<T>& family, bool mean, int channel, int count) {
  static constexpr Accumulator<T> kShares[] = {1, 1, 0.5, 1 / 3.0, 0.25};
  const Accumulator<T> share = kShares[mean ? family.present : 1];
  Vector<T> value = kUp ? load(family.parent + channel, count) * share : Vector<T>{};
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    if (kUp) store(family.children[j] + channel, value, count);
    if (!kUp) value += load(family.children[j] + channel, count) * share;
  }
  if (!kUp) store(family.parent + channel, value, count);
}

// As in torch's max_pool2d: the first of equals wins, and a NaN beats all.
template <bool kUp, class T>
OSLO_INLINE void max_lanes(const Family<T>& family, int channel, int count) {
  using A = Accumulator<T>;
  Vector<T> largest = {}, taken = {};  // the winner's value on the way down, and its number up
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    const Vector<T> guide = load(family.guides[j] + channel, count);
    const Vector<T> value = kUp ? splat<A>(j) : load(family.children[j] + channel, count);
    if (j == 0) taken = value, largest = guide;
    taken = guide != guide ? value : guide > largest ? value : taken;
    largest = guide != guide ? guide : guide > largest ? guide : largest;
  }
  if (!kUp) return store(family.parent + channel, taken, count);
  const Vector<T> value = load(family.parent + channel, count);
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    store(family.children[j] + channel, taken == A(j) ? value : Vector<T>{}, count);
  }
}

// The rows of a parent with absent children. For `max` these come last, where they lose a tie.
inline std::array<int32_t, 4> partial_family(const int32_t* children, Exchange mode) {
  std::array<int32_t, 4> rows{-1, -1, -1, -1};
  for (int j = 0, next = 0; j < 4; ++j) {
    if (children[j] >= 0 || mode != Exchange::max) rows[next++] = children[j];
  }
  return rows;
}

template <class T, Exchange kMode, bool kUp>
__attribute__((noinline)) void exchange_run(const HierarchyArgs& args, int sample, int first,
                                            int end, T* absent, const T* lowest) {
  constexpr int kStep = kMode == Exchange::shuffle ? kVectorBytes / sizeof(T) : kLanes<T>;
  const int whole = args.fine.channels / kStep * kStep, rest = args.fine.channels - whole;
  const int64_t coarse_stride = args.coarse.row_stride, fine_stride = args.fine.row_stride,
                guide_stride = args.guide.row_stride;
  T *const coarse = args.coarse.row<T>(sample, 0), *const fine = args.fine.row<T>(sample, 0);
  const T* const guide = args.guide.row<T>(sample, 0);
  const int32_t* rows = args.children + int64_t{first} * 4;
  const bool mean = args.mean;
  for (int parent = first; parent < end; ++parent, rows += 4) {
    Family<T> family{coarse + parent * coarse_stride, {}, {}, 4};
    const auto take = [&](int j, int row) OSLO_INLINE_LAMBDA {
      family.children[j] = fine + row * fine_stride, family.guides[j] = guide + row * guide_stride;
    };
    if (__builtin_expect((rows[0] | rows[1] | rows[2] | rows[3]) >= 0, 1)) {
      OSLO_UNROLLED
      for (int j = 0; j < 4; ++j) take(j, rows[j]);
    } else {
      const std::array<int32_t, 4> some = partial_family(rows, kMode);
      OSLO_UNROLLED
      for (int j = 0; j < 4; ++j) {
        take(j, std::max(some[j], 0));
        if (some[j] < 0) family.children[j] = absent, family.guides[j] = lowest, --family.present;
      }
    }
    const auto lanes = [&](int channel, int count) OSLO_INLINE_LAMBDA {
      if constexpr (kMode == Exchange::shuffle) shuffle_lanes<kUp>(family, channel, count);
      if constexpr (kMode == Exchange::sum) sum_lanes<kUp>(family, mean, channel, count);
      if constexpr (kMode == Exchange::max) max_lanes<kUp>(family, channel, count);
    };
    for (int channel = 0; channel < whole; channel += kStep) lanes(channel, kStep);
    if (rest) lanes(whole, rest);
  }
}

}  // namespace

template <>
void run<kIsa>(const HierarchyArgs& args, const Context& context) {
  ask_for_huge_pages(args.up ? args.fine : args.coarse, args.dtype);
  visit_exchange(args, [&](auto element, auto mode, auto up) {
    using T = decltype(element);
#pragma omp parallel num_threads(copying_threads(args.fine, context))
    {
      std::vector<T> absent(args.fine.channels);
      const std::vector<T> lowest(args.fine.channels, narrow<T>(-__builtin_inff()));
      for_each_run(args.coarse, [&](int sample, int first, int end) {
        exchange_run<T, mode.value, up.value>(args, sample, first, end, absent.data(),
                                              lowest.data());
      });
    }
  });
}

}  // namespace oslo

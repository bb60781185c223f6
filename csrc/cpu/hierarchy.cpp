// Pooling and pixel-shuffle on the CPU: threads share the parents, and vectors span the channels.
// This is `exchange` of common/hierarchy.h in vectors, which compilers do not make of it
// themselves.
#include "common/hierarchy.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

template <class T>
struct Family {
  T* parent;
  T* children[4];  // null where absent
  const T* guides[4];
};

// Moves bits, so T stands only for a size.
template <bool kUp, class T>
OSLO_INLINE void shuffle_lanes(const Family<T>& family, int channel, int count) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  using V = typename VectorOf<T, kCount>::Type;
  const auto bytes = [&](int j) {
    return std::clamp(4 * count - j * kCount, 0, kCount) * sizeof(T);
  };
  T* const parent = family.parent + 4 * channel;
  V lanes[4];
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    const T* const child = family.children[j];
    if (kUp) lanes[j] = bytes(j) ? load_bytes<V>(parent + j * kCount, bytes(j)) : V{};
    if (!kUp) lanes[j] = child ? load_bytes<V>(child + channel, count * sizeof(T)) : V{};
  }
  kUp ? deinterleave(lanes) : interleave(lanes);
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    T* const child = family.children[j];
    if (kUp && child) store_bytes(child + channel, lanes[j], count * sizeof(T));
    if (!kUp && bytes(j)) store_bytes(parent + j * kCount, lanes[j], bytes(j));
  }
}

template <bool kUp, class T>
OSLO_INLINE void sum_lanes(const Family<T>& family, bool mean, int channel, int count) {
  constexpr Accumulator<T> kShares[] = {1, 1, 0.5, 1 / 3.0, 0.25};
  int present = 0;
  for (const T* child : family.children) present += child != nullptr;
  const Accumulator<T> share = kShares[mean ? present : 1];
  Vector<T> value = kUp ? load(family.parent + channel, count) * share : Vector<T>{};
  OSLO_UNROLLED
  for (T* child : family.children) {
    if (child && kUp) store(child + channel, value, count);
    if (child && !kUp) value += load(child + channel, count) * share;
  }
  if (!kUp) store(family.parent + channel, value, count);
}

// As in torch's max_pool2d: the first of equals wins, and a NaN beats all.
template <bool kUp, class T>
OSLO_INLINE void max_lanes(const Family<T>& family, int channel, int count) {
  using A = Accumulator<T>;
  Vector<T> largest = {}, taken = {};  // the winner's value on the way down, and its number up
  bool first = true;
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    if (!family.children[j]) continue;
    const Vector<T> guide = load(family.guides[j] + channel, count);
    const Vector<T> value = kUp ? splat<A>(j) : load(family.children[j] + channel, count);
    if (first) largest = guide, taken = value, first = false;
    taken = guide != guide ? value : guide > largest ? value : taken;
    largest = guide != guide ? guide : guide > largest ? guide : largest;
  }
  if (!kUp) return store(family.parent + channel, taken, count);
  const Vector<T> value = load(family.parent + channel, count);
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    T* const child = family.children[j];
    if (child) store(child + channel, taken == A(j) ? value : Vector<T>{}, count);
  }
}

template <class T, Exchange kMode, bool kUp>
void exchange_all(const HierarchyArgs& given, int threads) {
  constexpr int kStep = kMode == Exchange::shuffle ? kVectorBytes / sizeof(T) : kLanes<T>;
#pragma omp parallel num_threads(threads)
  {
    const HierarchyArgs args = given;  // a copy, which no store can change
    const int channels = args.fine.channels;
    for_each_run(args.coarse, [&](int sample, int first, int end) {
      for (int parent = first; parent < end; ++parent) {
        Family<T> family{args.coarse.row<T>(sample, parent), {}, {}};
        OSLO_UNROLLED
        for (int j = 0; j < 4; ++j) {
          const int row = args.children[int64_t{parent} * 4 + j];
          family.children[j] = row < 0 ? nullptr : args.fine.row<T>(sample, row);
          family.guides[j] = args.guide.row<T>(sample, row);
        }
        const auto lanes = [&](int channel, int count) OSLO_INLINE_LAMBDA {
          if constexpr (kMode == Exchange::shuffle) shuffle_lanes<kUp>(family, channel, count);
          if constexpr (kMode == Exchange::sum) sum_lanes<kUp>(family, args.mean, channel, count);
          if constexpr (kMode == Exchange::max) max_lanes<kUp>(family, channel, count);
        };
        for (int channel = 0; channel + kStep <= channels; channel += kStep) lanes(channel, kStep);
        if (channels % kStep) lanes(channels / kStep * kStep, channels % kStep);
      }
    });
  }
}

}  // namespace

template <>
void run<kIsa>(const HierarchyArgs& args, const Context& context) {
  ask_for_huge_pages(args.up ? args.fine : args.coarse, args.dtype);
  visit_exchange(args, [&](auto element, auto mode, auto up) {
    using T = decltype(element);
    using Moved = std::conditional_t<mode.value == Exchange::shuffle, Bits<T>, T>;
    exchange_all<Moved, mode.value, up.value>(args, copying_threads(args.fine, context));
  });
}

}  // namespace oslo

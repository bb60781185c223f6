// Pooling and pixel-shuffle on the CPU: threads share the parents, and vectors span the channels of
// one parent or, if those are few, of several.
#include <array>

#include "cpu/hierarchy_families.h"
#include "cpu/threads.h"

namespace oslo {
namespace {

template <class L, bool kUp, class Families>
OSLO_INLINE void shuffle_lanes(const Families& families) {
  const auto count = [&](int j) {
    return std::clamp(4 * families.count - j * L::kCount, 0, L::kCount);
  };
  auto* const parent = families.coarse(4);
  typename L::V lanes[4];
  if (!kUp) families.read_fine(false, lanes), interleave(lanes);
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) {
    if (kUp) lanes[j] = count(j) ? L::read(parent + j * L::kCount, count(j)) : typename L::V{};
    if (!kUp && count(j)) L::write(parent + j * L::kCount, lanes[j], count(j));
  }
  if (kUp) deinterleave(lanes), families.write_fine(lanes);
}

template <class T, bool kUp, class Families>
OSLO_INLINE void sum_lanes(const Families& families, bool mean) {
  const auto share = child_weight<Accumulator<T>>(mean, families.present);
  Vector<T> value = {}, children[4];
  if (kUp) value = load(families.coarse(1), families.count) * share;
  if (!kUp) families.read_fine(false, children);
  OSLO_UNROLLED
  for (int j = 0; j < 4; ++j) kUp ? children[j] = value : value += children[j] * share;
  kUp ? families.write_fine(children) : store(families.coarse(1), value, families.count);
}

template <class T, bool kUp, class Families>
OSLO_INLINE void max_lanes(const Families& families, bool guided) {
  using A = Accumulator<T>;
  Vector<T> guides[4], values[4];
  families.read_fine(true, guides);
  const auto of_winner = [&](const Vector<T>* choices) OSLO_INLINE_LAMBDA {
    Vector<T> largest = guides[0], taken = choices[0];
    OSLO_UNROLLED
    for (int j = 1; j < 4; ++j) {
      const auto wins = beats(guides[j], largest);
      taken = wins ? choices[j] : taken, largest = wins ? guides[j] : largest;
    }
    return choices == guides ? largest : taken;
  };
  if constexpr (kUp) {
    const Vector<T> numbers[] = {splat<A>(0), splat<A>(1), splat<A>(2), splat<A>(3)};
    const Vector<T> taken = of_winner(numbers), value = load(families.coarse(1), families.count);
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j) values[j] = taken == A(j) ? value : Vector<T>{};
    families.write_fine(values);
  } else if (guided) {
    families.read_fine(false, values);
    store(families.coarse(1), of_winner(values), families.count);
  } else {
    store(families.coarse(1), of_winner(guides), families.count);
  }
}

template <class T, Exchange kMode, bool kUp, class Families>
OSLO_INLINE void exchange(const Families& families, bool mean, bool guided) {
  if constexpr (kMode == Exchange::shuffle) shuffle_lanes<Lanes<T, kMode>, kUp>(families);
  if constexpr (kMode == Exchange::sum) sum_lanes<T, kUp>(families, mean);
  if constexpr (kMode == Exchange::max) max_lanes<T, kUp>(families, guided);
}

// The children's rows, where some are absent. For `max` the absent come last, and so lose a tie.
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
  using L = Lanes<T, kMode>;
  constexpr int kStep = L::kCount;
  const int whole = args.fine.channels / kStep * kStep, rest = args.fine.channels - whole;
  const int64_t coarse_stride = args.coarse.row_stride, fine_stride = args.fine.row_stride,
                guide_stride = args.guide.row_stride;
  T *const coarse = args.coarse.row<T>(sample, 0), *const fine = args.fine.row<T>(sample, 0);
  const T* const guide = args.guide.row<T>(sample, 0);
  const int32_t* rows = args.children + int64_t{first} * 4;
  const bool mean = args.mean, guided = guide != fine || guide_stride != fine_stride;
  for (int parent = first; parent < end; ++parent, rows += 4) {
    OneFamily<T, L> family{coarse + parent * coarse_stride, {}, {}, 4, 0, kStep};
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
    for (; family.channel < whole; family.channel += kStep) {
      family.prefetch();
      exchange<T, kMode, kUp>(family, mean, guided);
    }
    family.count = rest;
    if (rest) exchange<T, kMode, kUp>(family, mean, guided);
  }
}

// Families that `exchange_adjacent` would take at once, or less than 2 where it does not apply.
inline int adjacent_families(const HierarchyArgs& args, int lanes) {
  for (const Rows& signal : {args.coarse, args.fine, args.guide}) {
    if (signal.row_stride != signal.channels) return 0;
  }
  return std::min(lanes / args.fine.channels, args.line == 1 ? lanes : args.line);
}

// Takes the parents from `first` to `end`, `step` at a time. They must lie in one line, unless the
// order is NESTED. Returns the first parent that is left over.
template <class T, Exchange kMode, bool kUp, bool kNested>
__attribute__((noinline)) int exchange_adjacent(
    const HierarchyArgs& args, int sample, int first, int end, int step,
    const RowShuffle<typename Lanes<T, kMode>::V>& rows) {
  const int line = args.line, channels = args.fine.channels, count = step * channels;
  const int child = kNested ? 4 * first : 4 * first - 2 * (first % line);
  AdjacentFamilies<T, Lanes<T, kMode>, kNested> families{
      args.coarse.row<T>(sample, first),
      args.fine.row<T>(sample, child),
      args.guide.row<T>(sample, child),
      kNested ? 2 * count : int64_t{2} * line * channels,
      count,
      rows};
  const int coarse_step = step * args.coarse.channels, fine_step = (kNested ? 4 : 2) * count;
  const bool mean = args.mean, guided = families.guides != families.children;
  for (; end - first >= step; first += step) {
    if (!kUp) families.prefetch();
    exchange<T, kMode, kUp>(families, mean, guided);
    families.parent += coarse_step, families.children += fine_step, families.guides += fine_step;
  }
  return first;
}

template <class T, Exchange kMode, bool kUp>
void exchange_part(const HierarchyArgs& args) {
  using L = Lanes<T, kMode>;
  std::vector<T> absent(args.fine.channels);
  const std::vector<T> lowest(args.fine.channels, narrow<T>(-__builtin_inff()));
  const int step = adjacent_families(args, L::kCount), line = args.line;
  const RowShuffle<typename L::V> rows(step, args.fine.channels);
  for_each_run(args.coarse, [&](int sample, int first, int end) {
    while (first < end) {
      const int stop = step > 1 && line > 1 ? std::min(first - first % line + line, end) : end;
      if (step > 1) {
        first = (line == 1 ? exchange_adjacent<T, kMode, kUp, true>
                           : exchange_adjacent<T, kMode, kUp, false>)(args, sample, first, stop,
                                                                      step, rows);
      }
      if (first < stop)
        exchange_run<T, kMode, kUp>(args, sample, first, stop, absent.data(), lowest.data());
      first = stop;
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const HierarchyArgs& args, const Context& context) {
  ask_for_huge_pages(args.up ? args.fine : args.coarse, args.dtype);
  visit_exchange(args, [&](auto element, auto mode, auto up) {
#pragma omp parallel num_threads(copying_threads(args.fine, context))
    exchange_part<decltype(element), mode.value, up.value>(args);
  });
}

}  // namespace oslo

// The bilateral filter on the CPU: threads share the tiles, vectors span adjacent pixels.
#include <algorithm>
#include <atomic>

#include "cpu/bilateral_pairs.h"
#include "cpu/bilateral_sphere.h"
#include "cpu/memory.h"

namespace oslo {
namespace {

constexpr int kTileRows = 64;
constexpr int kSpare = 64;  // around each buffer, for the lanes that lie beyond a row

// 2 ** x for x <= 0, within 3e-6 of its size. It is exactly 1 at 0, and exactly 0 far below.
OSLO_INLINE Floats exp2_of_negative(Floats x) {
#ifdef __AVX512F__
  const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats tail = 0.241280296f + f * (0.0522422802f + f * 0.0134268051f);
  return _mm512_scalef_ps(1 + f * (0.693044833f + f * tail), x);
#else
  constexpr float kShifter = 0x1.8p23f + 127;  // the sum's low bits are a biased exponent
#ifdef __AVX2__
  x = _mm256_max_ps(x, splat(-127.f));  // GCC would compare and blend
#else
  x = x > -127 ? x : splat(-127.f);
#endif
  const Floats shifted = x + kShifter, f = x - (shifted - kShifter);
  const Floats tail = 0.240240988f + f * (0.0559064677f + f * 0.0095828558f);
  return (1 + f * (0.693124189f + f * tail)) * Floats(Ints(shifted) << 23);
#endif
}

// Every third lane of three vectors, in two shuffles.
struct ThirdsOfTwo {
  static constexpr int lane(int i, int lanes) { return 3 * i < 2 * lanes ? 3 * i : 0; }
};
struct ThirdsOfLast {  // whose last vector starts two elements early, to end with the last pixel
  static constexpr int lane(int i, int lanes) { return 3 * i < 2 * lanes ? i : 3 * i + 2 - lanes; }
};

// One of the three vectors that hold each lane three times.
template <int kPart>
struct Tripled {
  static constexpr int lane(int i, int lanes) { return (kPart * lanes + i) / 3; }
};

template <class T>
struct CpuLanes {
  using Scalar = T;
  using Value = Vector<T>;
  static constexpr int kStep = kLanes<T>, kCount = 1, kWorkers = 1;
  static constexpr int kWidth = 240, kSumsPitch = 256;

  static OSLO_INLINE Value load(const T* from) { return oslo::load(from); }

  using Indices = typename VectorOf<int32_t, kStep>::Type;

  static OSLO_INLINE Indices indices_at(const int32_t* from) {
    Indices indices;
    memcpy(&indices, from, sizeof(indices));
    return indices;
  }

  // True if a whole Value's indices count upwards, as those along a face in xy order do.
  static OSLO_INLINE bool is_run(const int32_t* indices, int count) {
    if (count < kStep || indices[0] < 0 || indices[kStep - 1] - indices[0] != kStep - 1)
      return false;
    Indices run;
    for (int i = 0; i < kStep; ++i) run[i] = i;
    run += indices[0];
    return memcmp(&run, indices, sizeof(run)) == 0;
  }

  template <class Element>
  static __attribute__((noinline)) Value gather_slowly(const Element* from, int64_t stride,
                                                       int count) {
    T lanes[kStep] = {};
    if (stride == 1 && count >= kStep) {
      for (int i = 0; i < kStep; ++i) lanes[i] = from[i];
    } else {
      const int some = std::min(count, kStep);
      OSLO_ROLLED
      for (int i = 0; i < some; ++i) lanes[i] = from[i * stride];
    }
    return load(lanes);
  }

  template <class Element>
  static OSLO_INLINE Value gather(const Element* from, int64_t stride, int count) {
    if constexpr (std::is_same_v<Element, int32_t>) {
      if (count >= kStep) return __builtin_convertvector(indices_at(from), Value);
    } else if constexpr (std::is_same_v<Element, T>) {
      if (stride == 1 && count >= kStep) return load(from);
      if (stride == 3 && count >= kStep) {
        const Value most = shuffle<ThirdsOfTwo>(load(from), load(from + kStep));
        return shuffle<ThirdsOfLast>(most, load(from + 2 * kStep - 2));
      }
    }
    return gather_slowly(from, stride, count);
  }

  static __attribute__((noinline)) void scatter_slowly(T* to, int64_t stride, int count,
                                                       Value value) {
    if (stride == 1) return store(to, value, count);
    if (count >= kStep) {
      OSLO_UNROLLED
      for (int i = 0; i < kStep; ++i) to[i * stride] = value[i];
    } else {
      OSLO_ROLLED
      for (int i = 0; i < count; ++i) to[i * stride] = value[i];
    }
  }

  static OSLO_INLINE void scatter(T* to, int64_t stride, int count, Value value) {
    if (stride == 1 && count >= kStep) return store(to, value);
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) {
      if (stride == 3 && count >= kStep) {
        _mm512_mask_storeu_ps(to, 0x9249, shuffle<Tripled<0>>(value, value));
        _mm512_mask_storeu_ps(to + 16, 0x4924, shuffle<Tripled<1>>(value, value));
        _mm512_mask_storeu_ps(to + 32, 0x2492, shuffle<Tripled<2>>(value, value));
        return;
      }
    }
#endif
    scatter_slowly(to, stride, count, value);
  }

  template <class Element, int... kLane>
  static OSLO_INLINE Value gather_each(const Element* from, int64_t stride, int count,
                                       const int32_t* indices,
                                       std::integer_sequence<int, kLane...>) {
    return Value{T(from[std::max(indices[kLane < count ? kLane : 0], 0) * stride])...};
  }

  template <class Element>
  static OSLO_INLINE Value gather(const Element* from, int64_t stride, int count,
                                  const int32_t* indices) {
    constexpr auto kEach = std::make_integer_sequence<int, kStep>{};
    if (__builtin_expect(is_run(indices, count), 1))
      return gather(from + indices[0] * stride, stride, kStep);
    return gather_each(from, stride, count, indices, kEach);
  }

  static OSLO_INLINE void scatter(T* to, int64_t stride, int count, Value value,
                                  const int32_t* indices) {
    if (is_run(indices, count)) return scatter(to + indices[0] * stride, stride, kStep, value);
    for (int i = 0; i < std::min(count, kStep); ++i) {
      if (indices[i] >= 0) to[indices[i] * stride] = value[i];
    }
  }

  // In the plane, reading pixels that are not needed costs less than finding that out.
  template <class Condition>
  static OSLO_INLINE bool any(Condition condition, bool exact) {
    const Condition none = {};
    return !exact || memcmp(&condition, &none, sizeof(none)) != 0;
  }

  template <class Function>
  static OSLO_INLINE Value each(Value value, Function function) {
    OSLO_ROLLED
    for (int i = 0; i < kStep; ++i) value[i] = function(value[i]);
    return value;
  }

  static OSLO_INLINE Value exp2(Value x) {
    if constexpr (sizeof(T) == 4) {
      return exp2_of_negative(x);
    } else {
      return each(x, [](T lane) { return std::exp2(lane); });
    }
  }
};

// If the channels are interleaved, each fetches every third cache line, so together all of them.
OSLO_INLINE void prefetch(const Image& image, int sample, int channel, int y, int x, int count) {
  const float* const row = image.row<float>(sample, channel, y);
  const int own_line = image.channel_stride == 1 ? channel * 16 : 0;
  for (int i = 0; i < count; i += 16)
    __builtin_prefetch(row + (x + i) * image.column_stride + own_line, 0, 2);
}

template <class T, int kChannels, bool kBackward, bool kOnSphere>
__attribute__((flatten)) void filter_tiles(const BilateralArgs args, int rows, int columns,
                                           T* memory, std::atomic<int64_t>& next) {
  using Lanes = CpuLanes<T>;
  BilateralTile<Lanes, kChannels, kBackward, kOnSphere> tile{
      args, rows, kOnSphere || !kChannels ? columns : Lanes::kWidth};
  T* const sums = memory + kSpare;
  tile.planes = sums + tile.sums_size() + kSpare;
  const auto each_row = [&](auto&& sum_row) {
    for (int64_t index; (index = next++) < tile.count();) {
      tile.move_to(index);
      for (int row = -2 * args.reach_y; row < std::min(rows, args.height - tile.top); ++row) {
        tile.stage_row(row + 2 * args.reach_y, 0);
        if (row >= -args.reach_y) sum_row(row);
        if (row >= 0) tile.store_row(row, 0, sums);
      }
    }
  };
  if constexpr (kOnSphere) {
    SphereSums<Lanes, kChannels> sphere;
    each_row([&](int row) {
      if (row >= 0) sphere.sum_row(tile, row, sums);
    });
  } else if constexpr (kChannels) {
    PairedSums<Lanes, kChannels> paired(tile);
    each_row([&](int row) {
      // A tile's rows are too short for the hardware to see the next ones coming.
      const auto fetch_ahead = [&](int x, int count) OSLO_INLINE_LAMBDA {
        const int y = tile.top + row;
        for (int c = 0; c < kChannels; ++c) {
          prefetch(args.x, tile.sample, c, y + args.reach_y + 2, tile.left + x, count);
          prefetch(args.out, tile.sample, c, y + 1, tile.left + x, count);
        }
      };
      paired.sum_row(row, std::min(Lanes::kWidth, args.width - tile.left), sums, fetch_ahead);
    });
  } else {
    each_row([&](int row) {
      if (row >= 0) tile.sum_row(row, 0, sums);
    });
  }
}

template <class T, int kChannels, bool kBackward, bool kOnSphere>
void filter(const BilateralArgs& args, const Context& context) {
  using Lanes = CpuLanes<T>;
  const int rows = ceil_div(args.height, ceil_div(args.height, kTileRows + args.reach_y));
  const int columns = std::min(
      Lanes::kWidth, args.sphere.count ? round_up(args.width, Lanes::kStep) : Lanes::kWidth);
  const BilateralTile<Lanes, kChannels, kBackward, kOnSphere> tile{args, rows, columns};
  const int threads = int(std::min<int64_t>(context.threads, tile.count()));
  const Buffers<T> memory(context, threads, tile.sums_size() + tile.staged_size() + 3 * kSpare);
  const Image& result = kBackward ? args.grad_x : args.out;
  if (args.sphere.count) {  // its result is dense, and has fewer pixels than the tiles have cells
    ask_for_huge_pages(result.data, sizeof(T) * result.batch * result.batch_stride);
  } else {
    ask_for_huge_pages(result.data,
                       sizeof(T) * result.batch * result.channels * args.height * args.width);
  }
  std::atomic<int64_t> next{0};
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    filter_tiles<T, kChannels, kBackward, kOnSphere>(args, rows, columns, memory[thread], next);
  }
}

// True if a cell of the block at (top, left) has one within the radius at (dy, dx).
bool is_within_radius(const SpansArgs& args, int tile, int top, int left, int dy, int dx) {
  const Image& positions = args.positions;
  const int64_t offset = dy * positions.row_stride + dx;
  Floats least = splat(INFINITY);
  for (int y = top; y < std::min(top + kSpanRows, args.side); ++y) {
    for (int x = left; x < left + kSpanColumns; x += kLanes<float>) {
      Floats squared = {};
      for (int axis = 0; axis < 3; ++axis) {
        const float* const here = positions.row<float>(tile, axis, y) + x;
        const Floats difference = load(here + offset) - load(here);
        squared += difference * difference;
      }
      least = squared < least ? squared : least;
    }
  }
  // A chord is no longer than its arc. The slack covers rounding.
  return lane_sum(least <= args.radius_squared * 1.001f + 0.001f) != 0;
}

}  // namespace

template <>
void run<kIsa>(const BilateralArgs& args, const Context& context) {
  using Plain = BilateralTile<CpuLanes<float>, 0, false>;
  const bool has_series = Plain{args, 0}.arc_needed() != Plain::Arc::any;
  visit_bilateral(args, has_series, [&](auto element, auto channels, auto backward) {
    using T = decltype(element);
    constexpr int kChannels = decltype(channels)::value;
    if (args.sphere.count) return filter<T, kChannels, backward, (kChannels > 0)>(args, context);
    filter<T, kChannels, backward, false>(args, context);
  });
}

template <>
void run<kIsa>(const SpansArgs& args, const Context& context) {
  const int down = ceil_div(args.side, kSpanRows), across = ceil_div(args.side, kSpanColumns);
  const int64_t blocks = int64_t{args.positions.batch} * down * across;
#pragma omp parallel for num_threads(context.threads)
  for (int64_t block = 0; block < blocks; ++block) {
    const int tile = block / across / down, top = block / across % down * kSpanRows;
    const int left = std::min<int>(block % across * kSpanColumns, args.side - kSpanColumns);
    int32_t* span = args.spans + 2 * block * (2 * args.reach + 1);
    for (int dy = -args.reach; dy <= args.reach; ++dy) {
      int first = -args.reach, last = args.reach;
      while (first <= last && !is_within_radius(args, tile, top, left, dy, first)) ++first;
      while (first < last && !is_within_radius(args, tile, top, left, dy, last)) --last;
      *span++ = first;
      *span++ = last;
    }
  }
}

}  // namespace oslo

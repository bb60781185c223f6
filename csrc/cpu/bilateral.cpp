// The bilateral filter on the CPU: threads share the tiles, vectors span adjacent pixels.
#include <algorithm>
#include <atomic>

#include "cpu/bilateral_pairs.h"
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
  x = x > -127 ? x : splat(-127.f);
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
    if constexpr (std::is_same_v<Element, T>) {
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

  // Reading pixels that are not needed costs less than finding that out.
  template <class Condition>
  static OSLO_INLINE bool any(Condition) {
    return true;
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

template <class T, int kChannels, bool kBackward>
__attribute__((flatten)) void filter_tiles(const BilateralArgs args, int rows, T* memory,
                                           std::atomic<int64_t>& next) {
  using Lanes = CpuLanes<T>;
  BilateralTile<Lanes, kChannels, kBackward> tile{args, rows};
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
  if constexpr (kChannels) {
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

}  // namespace

template <>
void run<kIsa>(const BilateralArgs& args, const Context& context) {
  visit_bilateral(args, true, [&](auto element, auto channels, auto backward) {
    using T = decltype(element);
    constexpr int kChannels = decltype(channels)::value;
    constexpr bool kBackward = decltype(backward)::value;
    const int rows = ceil_div(args.height, ceil_div(args.height, kTileRows + args.reach_y));
    const BilateralTile<CpuLanes<T>, kChannels, kBackward> tile{args, rows};
    const int threads = int(std::min<int64_t>(context.threads, tile.count()));
    const int64_t size = tile.sums_size() + tile.staged_size() + 3 * kSpare;
    const Buffers<T> memory(context, threads, size);
    const Image& result = kBackward ? args.grad_x : args.out;
    ask_for_huge_pages(result.data,
                       sizeof(T) * result.batch * result.channels * args.height * args.width);
    std::atomic<int64_t> next{0};
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) {
      filter_tiles<T, kChannels, kBackward>(args, rows, memory[thread], next);
    }
  });
}

}  // namespace oslo

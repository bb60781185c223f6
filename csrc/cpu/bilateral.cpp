// The bilateral filter on the CPU: threads share the tiles, vectors span adjacent pixels.
#include <algorithm>
#include <atomic>

#include "common/bilateral_tile.h"
#include "cpu/simd.h"

namespace oslo {
namespace {

constexpr int kTileRows = 32;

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

template <class T, int kVectors>
struct CpuLanes {
  using Scalar = T;
  using Value = Vector<T>;
  static constexpr int kStep = kLanes<T>, kCount = kVectors, kWorkers = 1, kWidth = 256;

  static OSLO_INLINE Value load(const T* from) { return oslo::load(from); }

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

template <class Tile>
void filter(const BilateralArgs& args, const Context& context) {
  using T = typename Tile::T;
  const Tile shape{args, std::min(std::max(kTileRows, 2 * args.reach_y), args.height)};
  const int threads = int(std::min<int64_t>(context.threads, shape.count()));
  const int64_t share = ceil_div(shape.sums_size() + shape.staged_size(), 64) * 64;
  const auto memory =
      reinterpret_cast<uintptr_t>(context.scratch(threads * share * sizeof(T) + 63));
  std::atomic<int64_t> next{0};
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    T* const sums = reinterpret_cast<T*>(ceil_div(memory, 64) * 64) + thread * share;
    const BilateralArgs own = args;  // so that the compiler knows that no store changes it
    Tile tile{own, shape.rows, sums + shape.sums_size()};
    for (int64_t index; (index = next++) < shape.count();) {
      tile.move_to(index);
      const int rows = std::min(tile.rows, args.height - tile.top);
      for (int row = -2 * args.reach_y; row < rows; ++row) {
        tile.stage_row(row + 2 * args.reach_y, 0);
        if (row < 0) continue;
        tile.sum_row(row, 0, sums);
        tile.store_row(row, 0, sums);
      }
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const BilateralArgs& args, const Context& context) {
  visit_bilateral(args, true, [&](auto element, auto channels, auto backward) {
    constexpr int kChannels = decltype(channels)::value;
    constexpr int kVectors = kChannels == 1 ? 4 : kChannels == 3 && kIsa == Backend::avx512 ? 2 : 1;
    using Lanes = CpuLanes<decltype(element), kVectors>;
    filter<BilateralTile<Lanes, kChannels, decltype(backward)::value>>(args, context);
  });
}

}  // namespace oslo

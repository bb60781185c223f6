// Max pooling on the CPU. Threads share the tiles, and a vector spans the channels of one row.
#include "common/max_pool.h"

#include <vector>

#include "cpu/threads.h"

namespace oslo {
namespace {

// Row numbers, as memory holds them and as wide as the lanes of a Vector<T>.
template <class T>
using StoredNumbers = typename VectorOf<int32_t, kLanes<T>>::Type;
template <class T>
using Numbers = decltype(Vector<T>{} < Vector<T>{});

// The rows that one row of the result reads.
struct Window {
  const int32_t* rows;
  int count;
};

template <class T, bool kWithWinners>
OSLO_INLINE void pool(const MaxPoolArgs& args, int sample, int row, Window window) {
  for_each_vector<T>(args.x.channels, [&](int channel, int count) OSLO_INLINE_LAMBDA {
    Vector<T> largest = splat<Accumulator<T>>(-__builtin_inff());
    Numbers<T> winners = Numbers<T>{} + (window.count ? window.rows[0] : -1);
    for (int n = 0; n < window.count; ++n) {
      const Vector<T> value = load(args.x.row<T>(sample, window.rows[n]) + channel, count);
      const Numbers<T> wins = beats(value, largest);
      largest = wins ? value : largest, winners = wins ? window.rows[n] : winners;
    }
    store(args.out.row<T>(sample, row) + channel, largest, count);
    if (kWithWinners) {
      store_bytes(args.winners.row<int32_t>(sample, row) + channel,
                  __builtin_convertvector(winners, StoredNumbers<T>), count * sizeof(int32_t));
    }
  });
}

template <class T, bool kAdds>
OSLO_INLINE void collect(const MaxPoolArgs& args, int sample, int row, Window window) {
  T* const out = args.out.row<T>(sample, row);
  for_each_vector<T>(args.x.channels, [&](int channel, int count) OSLO_INLINE_LAMBDA {
    Vector<T> sum = kAdds ? load(out + channel, count) : Vector<T>{};
    for (int n = 0; n < window.count; ++n) {
      const auto winners = load_bytes<StoredNumbers<T>>(
          args.winners.row<int32_t>(sample, window.rows[n]) + channel, count * sizeof(int32_t));
      const Vector<T> value = load(args.x.row<T>(sample, window.rows[n]) + channel, count);
      sum += __builtin_convertvector(winners, Numbers<T>) == row ? value : Vector<T>{};
    }
    store(out + channel, sum, count);
  });
}

// `args` is a copy, so that the compiler knows that no store changes it.
template <class T>
void pool_part(const MaxPoolArgs args) {
  const DepthwisePass& pass = args.pass;
  std::vector<int32_t> rows(pass.taps());
#pragma omp for schedule(static)
  for (int64_t item = 0; item < int64_t{pass.tiles} * args.x.batch; ++item) {
    const int sample = item / pass.tiles, tile = item % pass.tiles;
    for (int pixel = 0; pixel < pass.pixels(); ++pixel) {
      const int row = pass.outputs(tile)[pixel];
      if (row < 0) continue;
      Window window{rows.data(), 0};
      for (int wy = 0; wy < pass.size; ++wy) {
        const int32_t* line = pass.halo(tile) + pass.cell(pixel, wy, 0);
        for (int wx = 0; wx < pass.size; ++wx) {
          rows[window.count] = line[wx];
          window.count += line[wx] >= 0;
        }
      }
      if (args.adjoint) {
        collect<T, false>(args, sample, row, window);
      } else if (args.winners.data) {
        pool<T, true>(args, sample, row, window);
      } else {
        pool<T, false>(args, sample, row, window);
      }
    }
  }
  if (!args.adjoint) return;
  const Seams& seams = args.seams;
#pragma omp for schedule(static, 16)
  for (int64_t item = 0; item < int64_t{seams.count} * args.x.batch; ++item) {
    const int sample = item / seams.count, seam = item % seams.count;
    rows.clear();
    for (int n = seams.starts[seam]; n < seams.starts[seam + 1]; ++n)
      rows.push_back(seams.terms[n].source);
    collect<T, true>(args, sample, seams.rows[seam], {rows.data(), int(rows.size())});
  }
}

}  // namespace

template <>
void run<kIsa>(const MaxPoolArgs& args, const Context& context) {
  ask_for_huge_pages(args.out, args.dtype);
  if (!args.adjoint && args.winners.data) ask_for_huge_pages(args.winners, Dtype::float32);
  visit_floating(args.dtype, [&](auto element) {
#pragma omp parallel num_threads(copying_threads(args.adjoint ? args.out : args.x, context))
    pool_part<decltype(element)>(args);
  });
}

}  // namespace oslo

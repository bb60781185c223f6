// The depthwise convolution on the CPU. A job is one tile of one sample for a block of channels. It
// goes down the tile a line of 8 outputs at a time, with a vector across channels. It first copies
// the line's new cells into a buffer, where they are wide and adjacent, and asks for the next
// line's rows, so that they arrive during the arithmetic.
#include "common/depthwise.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

constexpr int kWidth = kDepthwiseWidth;

template <class T>
constexpr int kBlock = 8 * kCacheLine / sizeof(Accumulator<T>);  // channels

// Buffers of cells or taps are (channels / kLanes, length, kLanes), so that a vector's are
// adjacent.
template <class T>
OSLO_INLINE int64_t index_of(int channel, int length, int item) {
  return (int64_t{channel / kLanes<T>} * length + item) * kLanes<T> + channel % kLanes<T>;
}

// True if the output is too large to stay in the caches, so that it had better go past them. That
// spares reading each line before it is written.
template <class T>
bool streams(const Rows& out) {
  constexpr int64_t kCachedBytes = 16 << 20;
  return kVectorBytes > 16 && sizeof(T) > 2 && out.is_aligned<T>(kCacheLine / sizeof(T)) &&
         int64_t{out.batch} * out.rows * out.channels * int{sizeof(T)} > kCachedBytes;
}

template <class T>
OSLO_INLINE void stream([[maybe_unused]] T* to, [[maybe_unused]] Vector<T> value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
#endif
}

// Streamed stores are not ordered with others, such as a barrier's.
OSLO_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <class T>
struct Job {
  int sample, tile, channel, channels;

  static int blocks(const Rows& x) { return ceil_div(x.channels, kBlock<T>); }
  static int64_t count(const DepthwisePass& pass, const Rows& x) {
    return int64_t{x.batch} * pass.tiles * blocks(x);
  }

  Job(const DepthwisePass& pass, const Rows& x, int64_t index)
      : sample(index / blocks(x) / pass.tiles),
        tile(index / blocks(x) % pass.tiles),
        channel(index % blocks(x) * kBlock<T>),
        channels(std::min(x.channels - channel, kBlock<T>)) {}
};

// The job's channels of the row that a table names `ahead` entries later, if there is such a row.
// It is only ever prefetched, so any other row will do.
template <class T>
OSLO_INLINE const T* upcoming(const Rows& signal, const Job<T>& job, const int32_t* entry,
                              int ahead, const int32_t* end) {
  const unsigned row = end - entry > ahead ? entry[ahead] : 0;
  return signal.row<T>(job.sample, row < unsigned(signal.rows) ? row : 0) + job.channel;
}

// Copies the cells from `first` up to `end` into `halo`.
template <class T>
void gather(Accumulator<T>* halo, const Rows x, const DepthwisePass& pass, const Job<T> job,
            int first, int end) {
  const int32_t *const sources = pass.halo(job.tile), *const table_end = pass.halo(pass.tiles);
  const int ahead = pass.stride * pass.halo_width(), cells = pass.halo_cells();
  for (int cell = first; cell < end; ++cell) {
    const int source = sources[cell];
    const T* const next = upcoming(x, job, sources + cell, ahead, table_end);
    const auto copy = [&](auto&& value) OSLO_INLINE_LAMBDA {
      for_each_vector<T>(job.channels, [&](int lane, int count) OSLO_INLINE_LAMBDA {
        __builtin_prefetch(next + lane);
        store(halo + lane * cells + cell * kLanes<T>, value(lane, count));
      });
    };
    const auto row = [&](int index, int lane, int count) OSLO_INLINE_LAMBDA {
      return index < 0 ? Vector<T>{}
                       : load(x.row<T>(job.sample, index) + job.channel + lane, count);
    };
    if (__builtin_expect(source >= x.rows, 0)) {
      const int32_t* pair = pass.means.pairs + 2 * (source - x.rows);
      copy([&](int lane, int count) OSLO_INLINE_LAMBDA {
        return row(pair[0], lane, count) / 2 + row(pair[1], lane, count) / 2;
      });
    } else if (source >= 0) {
      copy([&](int lane, int count) OSLO_INLINE_LAMBDA { return row(source, lane, count); });
    } else {
      copy([](int, int) OSLO_INLINE_LAMBDA { return Vector<T>{}; });
    }
  }
}

// Calls visit(rows, cells, lane, count) for each vector of each line of the job's outputs. `rows`
// are the line's in `outputs`, or null, and `cells` is the first cell of its windows.
template <class T, class Visit>
OSLO_INLINE void for_each_line(const Rows& x, const Rows outputs, const DepthwisePass pass,
                               const Job<T> job, Accumulator<T>* halo, bool prefetches_outputs,
                               Visit&& visit) {
  const int32_t* targets = pass.outputs(job.tile);
  for (int y = 0, gathered = 0; y < pass.height; ++y, targets += kWidth) {
    const int needed = halo_side(y + 1, pass.size, pass.stride) * pass.halo_width();
    gather(halo, x, pass, job, std::exchange(gathered, needed), needed);
    T* rows[kWidth];
    const T* next[kWidth];
    OSLO_UNROLLED
    for (int i = 0; i < kWidth; ++i) {
      rows[i] = targets[i] < 0 ? nullptr : outputs.row<T>(job.sample, targets[i]) + job.channel;
      next[i] = upcoming(outputs, job, targets + i, kWidth, pass.outputs(pass.tiles));
    }
    const Accumulator<T>* const cells = halo + pass.cell(y * kWidth, 0, 0) * kLanes<T>;
    for_each_vector<T>(job.channels, [&](int lane, int count) OSLO_INLINE_LAMBDA {
      if (prefetches_outputs && lane * sizeof(T) % kCacheLine == 0) {
        OSLO_UNROLLED
        for (const T* row : next) __builtin_prefetch(row + lane);
      }
      visit(rows, cells + lane * pass.halo_cells(), lane, count);
    });
  }
}

// Calls visit(spot, cell) for each spot of a line's windows, where cell(i) is what its i-th
// output reads there. A `kSize` of 0 takes any window.
template <class T, int kSize, int kStride, class Visit>
OSLO_INLINE void for_each_spot(const DepthwisePass& pass, const Accumulator<T>* cells,
                               Visit&& visit) {
  const int size = kSize ? kSize : pass.size, stride = kSize ? kStride : pass.stride;
  OSLO_ROLLED
  for (int wy = 0; wy < size; ++wy, cells += halo_side(kWidth, size, stride) * kLanes<T>) {
    const auto at = [&](int wx) OSLO_INLINE_LAMBDA {
      visit(wy * size + wx,
            [&](int i) OSLO_INLINE_LAMBDA { return load(cells + (i * stride + wx) * kLanes<T>); });
    };
    OSLO_UNROLLED
    for (int wx = 0; wx < kSize; ++wx) at(wx);
    for (int wx = kSize; wx < size; ++wx) at(wx);
  }
}

// `weights` has each spot of the window, and then the bias.
template <class T, int kSize, int kStride>
void convolve(const DepthwiseArgs& args, const Job<T> job, Accumulator<T>* halo,
              const Accumulator<T>* weights) {
  const DepthwisePass pass = args.pass;
  const bool streamed = streams<T>(args.out);
  for_each_line(
      args.x, args.out, pass, job, halo, !streamed,
      [&](T* const* rows, const Accumulator<T>* cells, int lane, int count) OSLO_INLINE_LAMBDA {
        const Accumulator<T>* const own = weights + int64_t{job.channel + lane} * (pass.taps() + 1);
        Vector<T> sums[kWidth];
        OSLO_UNROLLED
        for (Vector<T>& sum : sums) sum = load(own + pass.taps() * kLanes<T>);
        for_each_spot<T, kSize, kStride>(pass, cells,
                                         [&](int spot, auto&& cell) OSLO_INLINE_LAMBDA {
                                           const Vector<T> weight = load(own + spot * kLanes<T>);
                                           OSLO_UNROLLED
                                           for (int i = 0; i < kWidth; ++i)
                                             sums[i] += weight * cell(i);
                                         });
        OSLO_UNROLLED
        for (int i = 0; i < kWidth; ++i) {
          if (!rows[i]) continue;
          streamed ? stream(rows[i] + lane, sums[i]) : store(rows[i] + lane, sums[i], count);
        }
      });
}

// Adds the tile's terms to `sums`, which is laid out as the block's weights are.
template <class T, int kSize, int kStride>
void correlate(const DepthwiseGradArgs& args, const Job<T> job, Accumulator<T>* halo,
               Accumulator<T>* sums) {
  const DepthwisePass pass = args.pass;
  for_each_line(
      args.x, args.grad_out, pass, job, halo, true,
      [&](T* const* rows, const Accumulator<T>* cells, int lane, int count) OSLO_INLINE_LAMBDA {
        Vector<T> grads[kWidth];
        OSLO_UNROLLED
        for (int i = 0; i < kWidth; ++i)
          grads[i] = rows[i] ? load(rows[i] + lane, count) : Vector<T>{};
        const auto add = [&](int spot, auto&& cell) OSLO_INLINE_LAMBDA {
          Accumulator<T>* const sum = sums + lane * (pass.taps() + 1) + spot * kLanes<T>;
          Vector<T> even = load(sum) + grads[0] * cell(0), odd = grads[1] * cell(1);
          OSLO_UNROLLED
          for (int i = 2; i < kWidth; i += 2)
            even += grads[i] * cell(i), odd += grads[i + 1] * cell(i + 1);
          store(sum, even + odd);
        };
        for_each_spot<T, kSize, kStride>(pass, cells, add);
        add(pass.taps(), [](int) OSLO_INLINE_LAMBDA { return Accumulator<T>{1}; });
      });
}

// Adds the terms of `kCount` vectors of one row. Several at once share the cost of reading a term.
template <class T, int kCount>
OSLO_INLINE void add_terms(const DepthwiseArgs& args, int sample, int seam, int channel, int count,
                           const Accumulator<T>* weights) {
  const Seams& seams = args.seams;
  const int length = args.weight.taps + 1;
  T* const out = args.out.row<T>(sample, seams.rows[seam]) + channel;
  Vector<T> sums[kCount];
  OSLO_UNROLLED
  for (int i = 0; i < kCount; ++i) sums[i] = load(out + i * kLanes<T>, count);
  for (int n = seams.starts[seam]; n < seams.starts[seam + 1]; ++n) {
    const Seams::Term term = seams.terms[n];
    const T* const source = args.x.row<T>(sample, term.source) + channel;
    const Accumulator<T>* const weight =
        weights + int64_t{channel} * length + args.tap(term.tap) * kLanes<T>;
    const Accumulator<T> share = term.halves == 1 ? 0.5 : 1;
    OSLO_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      sums[i] +=
          share * load(weight + i * kLanes<T> * length) * load(source + i * kLanes<T>, count);
    }
  }
  OSLO_UNROLLED
  for (int i = 0; i < kCount; ++i) store(out + i * kLanes<T>, sums[i], count);
}

template <class T>
void add_seams(const DepthwiseArgs& args, const Accumulator<T>* weights) {
  constexpr int kSeveral = 4;
  const int seams = args.seams.count, channels = args.x.channels;
#pragma omp for collapse(3) schedule(static, 16)
  for (int sample = 0; sample < args.x.batch; ++sample) {
    for (int first = 0; first < channels; first += kBlock<T>) {
      for (int seam = 0; seam < seams; ++seam) {
        const int count = std::min(channels - first, kBlock<T>);
        int lane = 0;
        for (; lane + kSeveral * kLanes<T> <= count; lane += kSeveral * kLanes<T>) {
          add_terms<T, kSeveral>(args, sample, seam, first + lane, kLanes<T>, weights);
        }
        for (; lane < count; lane += kLanes<T>) {
          add_terms<T, 1>(args, sample, seam, first + lane, std::min(count - lane, kLanes<T>),
                          weights);
        }
      }
    }
  }
}

// Calls `function(T{}, size, stride)`, with a size of 0 for windows that have no loop of their own.
template <class Function>
void visit_kernel(Dtype dtype, const DepthwisePass& pass, Function&& function) {
  visit_floating(dtype, [&](auto element) {
    const auto with_window = [&](auto size, auto stride) { function(element, size, stride); };
    if constexpr (std::is_same_v<decltype(element), float>) {
      if (visit_tuned_window(pass, with_window)) return;
    }
    with_window(std::integral_constant<int, 0>{}, std::integral_constant<int, 0>{});
  });
}

int threads_for(const DepthwisePass& pass, const Rows& x, const Context& context) {
  const int64_t terms =
      int64_t{x.batch} * pass.tiles * pass.pixels() * pass.taps() * std::max(x.channels, 8);
  return int(std::clamp<int64_t>(terms >> 17, 1, context.threads));
}

// Calls work(job) for this thread's jobs.
template <class T, class Work>
void for_each_job(const DepthwisePass& pass, const Rows& x, Work&& work) {
  const Range part = part_of(Job<T>::count(pass, x), omp_get_thread_num(), omp_get_num_threads());
  for (int64_t index = part.begin; index < part.end; ++index) work(Job<T>(pass, x, index));
}

}  // namespace

template <>
void run<kIsa>(const DepthwiseArgs& args, const Context& context) {
  ask_for_huge_pages(args.out, args.dtype);
  const DepthwisePass& pass = args.pass;
  const int threads = threads_for(pass, args.x, context), taps = pass.taps();
  visit_kernel(args.dtype, pass, [&](auto element, auto size, auto stride) {
    using T = decltype(element);
    const int lanes = round_up(args.x.channels, kLanes<T>);
    const Buffers<Accumulator<T>> weights(context, 1, int64_t{lanes} * (taps + 1)),
        halos(context, threads, pass.halo_cells() * kBlock<T>);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (int lane = 0; lane < lanes; ++lane) {
        Accumulator<T>* const own = weights[0] + index_of<T>(lane, taps + 1, 0);
        const int channel = std::min(lane, args.x.channels - 1);
        for (int spot = 0; spot < taps; ++spot) {
          own[spot * kLanes<T>] = args.weight.at<T>(channel, args.tap(spot));
        }
        own[taps * kLanes<T>] = args.weight.bias_at<T>(channel);
      }
      for_each_job<T>(pass, args.x, [&](const Job<T>& job) {
        convolve<T, size.value, stride.value>(args, job, halos[omp_get_thread_num()], weights[0]);
      });
      finish_streaming();
#pragma omp barrier
      add_seams<T>(args, weights[0]);
    }
  });
}

template <>
void run<kIsa>(const DepthwiseGradArgs& args, const Context& context) {
  const DepthwisePass& pass = args.pass;
  const int threads = threads_for(pass, args.x, context), length = pass.taps() + 1;
  visit_kernel(args.dtype, pass, [&](auto element, auto size, auto stride) {
    using T = decltype(element);
    const int64_t all = int64_t{round_up(args.x.channels, kLanes<T>)} * length;
    const Buffers<Accumulator<T>> totals(context, threads, all),
        scratch(context, threads, (length + pass.halo_cells()) * kBlock<T>);
#pragma omp parallel num_threads(threads)
    {
      const int thread = omp_get_thread_num();
      Accumulator<T>* const sums = scratch[thread];
      std::fill_n(totals[thread], all, 0);
      // Adding up tile by tile keeps the rounding errors of a long sum small.
      for_each_job<T>(pass, args.x, [&](const Job<T>& job) {
        const int count = round_up(job.channels, kLanes<T>) * length;
        std::fill_n(sums, count, 0);
        correlate<T, size.value, stride.value>(args, job, sums + length * kBlock<T>, sums);
        Accumulator<T>* const total = totals[thread] + int64_t{job.channel} * length;
        for (int i = 0; i < count; ++i) total[i] += sums[i];
      });
#pragma omp barrier
#pragma omp for
      for (int channel = 0; channel < args.x.channels; ++channel) {
        for (int tap = 0; tap < length; ++tap) {
          Accumulator<T> total = 0;
          for (int other = 0; other < omp_get_num_threads(); ++other) {
            total += totals[other][index_of<T>(channel, length, tap)];
          }
          args.grad.set<T>(channel, tap, total);
        }
      }
    }
  });
}

}  // namespace oslo

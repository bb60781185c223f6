// The depthwise convolution on the CPU, for any window. A job is one tile of one sample for a block
// of channels. It gathers the halo into a dense buffer that stays in L1, and then works on a line
// of 8 outputs at a time, with a vector across channels.
#include "common/depthwise.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

constexpr int kWidth = kDepthwiseWidth;

// Channels in a block: a cache line of sums.
template <class T>
constexpr int kBlock = kCacheLine / sizeof(Accumulator<T>);

// Calls visit(lane, count) for each vector of a block of `channels`. A whole block has a loop of
// its own, in which the counts are constants.
template <class T, class Visit>
OSLO_INLINE void for_each_vector(int channels, Visit&& visit) {
  if (__builtin_expect(channels == kBlock<T>, 1)) {
    OSLO_UNROLLED
    for (int lane = 0; lane < kBlock<T>; lane += kLanes<T>) visit(lane, kLanes<T>);
  } else {
    OSLO_ROLLED
    for (int lane = 0; lane < channels; lane += kLanes<T>) {
      visit(lane, std::min(channels - lane, kLanes<T>));
    }
  }
}

template <class T>
struct Job {
  int sample, tile, block, channel, channels;

  static int blocks(const Rows& x) { return ceil_div(x.channels, kBlock<T>); }
  static int64_t count(const DepthwisePass& pass, const Rows& x) {
    return int64_t{x.batch} * pass.tiles * blocks(x);
  }

  Job(const DepthwisePass& pass, const Rows& x, int64_t index)
      : sample(index / blocks(x) / pass.tiles),
        tile(index / blocks(x) % pass.tiles),
        block(index % blocks(x)),
        channel(block * kBlock<T>),
        channels(std::min(x.channels - channel, kBlock<T>)) {}
};

// Asks, line by line, for the rows that the next tile will touch. Each of a tile's blocks asks for
// a share of them whole, so that memory is read in order.
template <class T>
class Prefetch {
 public:
  Prefetch(const Rows& signal, const int32_t* table, int cells, const DepthwisePass& pass,
           const Job<T>& job)
      : signal_(signal), sample_(job.sample + (job.tile + 1 == pass.tiles)) {
    const Range share = part_of(cells, job.block, Job<T>::blocks(signal));
    next_ = table + int64_t{(job.tile + 1) % pass.tiles} * cells + share.begin;
    end_ = next_ + (sample_ < signal.batch ? share.size() : 0);
    row_lines_ = ceil_div(signal.channels * sizeof(T), kCacheLine);
    step_ = ceil_div(share.size() * row_lines_, pass.height);
  }

  OSLO_INLINE void advance() {
    for (credit_ += step_; credit_ > 0 && next_ < end_; ++next_, credit_ -= row_lines_) {
      if (unsigned(*next_) >= unsigned(signal_.rows)) continue;
      const char* row = reinterpret_cast<const char*>(signal_.row<T>(sample_, *next_));
      for (int line = 0; line < row_lines_; ++line)
        __builtin_prefetch(row + line * kCacheLine, 0, 2);
    }
  }

 private:
  const Rows signal_;
  const int sample_;
  const int32_t *next_, *end_;
  int row_lines_, step_, credit_ = 0;
};

// `halo` is (cells, kBlock).
template <class T>
void gather(Accumulator<T>* halo, const Rows x, const DepthwisePass& pass, const Job<T> job) {
  const int32_t* sources = pass.halo(job.tile);
  const T* const first_row = x.row<T>(job.sample, 0) + job.channel;
  for (int cell = 0, cells = pass.halo_cells(); cell < cells; ++cell, halo += kBlock<T>) {
    const int source = sources[cell];
    if (__builtin_expect(source < x.rows && source >= 0, 1)) {
      for_each_vector<T>(job.channels, [&](int lane, int count) OSLO_INLINE_LAMBDA {
        store(halo + lane, load(first_row + source * x.row_stride + lane, count));
      });
      continue;
    }
    for_each_vector<T>(job.channels, [&](int lane, int count) OSLO_INLINE_LAMBDA {
      Vector<T> mean = {};
      for (int half = 0; half < 2 && source >= 0; ++half) {
        const int row = pass.means.pairs[2 * (source - x.rows) + half];
        if (row >= 0) mean += load(first_row + row * x.row_stride + lane, count) / 2;
      }
      store(halo + lane, mean);
    });
  }
}

// Calls visit(place, first cell) for each place of the window of a line of outputs.
template <class T, int kSize, class Visit>
OSLO_INLINE void for_each_place(const Accumulator<T>* halo, int size, int halo_width,
                                Visit&& visit) {
  OSLO_ROLLED
  for (int wy = 0; wy < size; ++wy, halo += halo_width * kBlock<T>) {
    if constexpr (kSize > 0) {
      OSLO_UNROLLED
      for (int wx = 0; wx < kSize; ++wx) visit(wy * kSize + wx, halo + wx * kBlock<T>);
    } else {
      for (int wx = 0; wx < size; ++wx) visit(wy * size + wx, halo + wx * kBlock<T>);
    }
  }
}

// `weights` is (places + 1, kBlock), with the bias last. A `kSize` of 0 takes any window.
template <class T, int kSize, int kStride>
void convolve(const DepthwiseArgs& args, const Job<T> job, const Accumulator<T>* halo,
              const Accumulator<T>* weights) {
  const DepthwisePass pass = args.pass;
  const int step = (kSize ? kStride : pass.stride) * kBlock<T>;
  T* const first_row = args.out.row<T>(job.sample, 0) + job.channel;
  const int64_t row_stride = args.out.row_stride;
  Prefetch<T> reads(args.x, pass.sources, pass.halo_cells(), pass, job),
      writes(args.out, pass.targets, pass.pixels(), pass, job);
  for (int y = 0; y < pass.height; ++y, halo += pass.halo_width() * step) {
    const int32_t* targets = pass.outputs(job.tile) + y * kWidth;
    for_each_vector<T>(job.channels, [&](int lane, int count) OSLO_INLINE_LAMBDA {
      Vector<T> sums[kWidth];
      OSLO_UNROLLED
      for (Vector<T>& sum : sums) sum = load(weights + pass.taps() * kBlock<T> + lane);
      for_each_place<T, kSize>(halo + lane, pass.size, pass.halo_width(),
                               [&](int place, const Accumulator<T>* cell) OSLO_INLINE_LAMBDA {
                                 const Vector<T> weight = load(weights + place * kBlock<T> + lane);
                                 OSLO_UNROLLED
                                 for (int x = 0; x < kWidth; ++x)
                                   sums[x] += weight * load(cell + x * step);
                               });
      OSLO_UNROLLED
      for (int x = 0; x < kWidth; ++x) {
        if (targets[x] >= 0) store(first_row + targets[x] * row_stride + lane, sums[x], count);
      }
    });
    reads.advance(), writes.advance();
  }
}

// Adds the tile's terms to `totals`, which is laid out as `weights` is. So is `sums`, a scratch
// array: adding tile by tile keeps the rounding errors of a long sum small.
template <class T, int kSize, int kStride>
void correlate(const DepthwiseGradArgs& args, const Job<T> job, const Accumulator<T>* halo,
               Accumulator<T>* sums, Accumulator<T>* totals) {
  const DepthwisePass pass = args.pass;
  const int step = (kSize ? kStride : pass.stride) * kBlock<T>;
  const int length = (pass.taps() + 1) * kBlock<T>;
  const T* const first_row = args.grad_out.row<T>(job.sample, 0) + job.channel;
  const int64_t row_stride = args.grad_out.row_stride;
  Prefetch<T> reads(args.x, pass.sources, pass.halo_cells(), pass, job),
      grad_reads(args.grad_out, pass.targets, pass.pixels(), pass, job);
  std::fill_n(sums, length, 0);
  for (int y = 0; y < pass.height; ++y, halo += pass.halo_width() * step) {
    const int32_t* targets = pass.outputs(job.tile) + y * kWidth;
    for_each_vector<T>(job.channels, [&](int lane, int count) OSLO_INLINE_LAMBDA {
      Vector<T> grads[kWidth];
      OSLO_UNROLLED
      for (int x = 0; x < kWidth; ++x) {
        grads[x] =
            targets[x] < 0 ? Vector<T>{} : load(first_row + targets[x] * row_stride + lane, count);
      }
      const auto add = [&](int place, auto&& term) OSLO_INLINE_LAMBDA {
        Accumulator<T>* const sum = sums + place * kBlock<T> + lane;
        Vector<T> even = load(sum) + term(0), odd = term(1);
        OSLO_UNROLLED
        for (int x = 2; x < kWidth; x += 2) even += term(x), odd += term(x + 1);
        store(sum, even + odd);
      };
      add(pass.taps(), [&](int x) OSLO_INLINE_LAMBDA { return grads[x]; });
      for_each_place<T, kSize>(
          halo + lane, pass.size, pass.halo_width(),
          [&](int place, const Accumulator<T>* cell) OSLO_INLINE_LAMBDA {
            add(place, [&](int x) OSLO_INLINE_LAMBDA { return grads[x] * load(cell + x * step); });
          });
    });
    reads.advance(), grad_reads.advance();
  }
  for (int i = 0; i < length; ++i) totals[i] += sums[i];
}

template <class T>
void add_seams(const DepthwiseArgs& args, const Buffers<Accumulator<T>>& weights) {
  const Seams& seams = args.seams;
  const Rows x = args.x;
#pragma omp for schedule(static, 16)
  for (int64_t item = 0; item < int64_t{seams.count} * x.batch; ++item) {
    const int sample = item / seams.count, seam = item % seams.count;
    for (int channel = 0; channel < x.channels; channel += kBlock<T>) {
      T* const out = args.out.row<T>(sample, seams.rows[seam]) + channel;
      const Accumulator<T>* const block = weights[channel / kBlock<T>];
      for_each_vector<T>(
          std::min(x.channels - channel, kBlock<T>), [&](int lane, int count) OSLO_INLINE_LAMBDA {
            Vector<T> sum = load(out + lane, count);
            for (int n = seams.starts[seam]; n < seams.starts[seam + 1]; ++n) {
              const Seams::Term term = seams.terms[n];
              Vector<T> value = load(x.row<T>(sample, term.source) + channel + lane, count);
              if (__builtin_expect(term.halves == 1, 0)) value /= 2;
              sum += value * load(block + args.tap(term.tap) * kBlock<T> + lane);
            }
            store(out + lane, sum, count);
          });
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

// Calls work(job) for this thread's jobs, with each one's halo gathered.
template <class T, class Work>
void for_each_job(const DepthwisePass& pass, const Rows& x, Accumulator<T>* halo, Work&& work) {
  const Range part = part_of(Job<T>::count(pass, x), omp_get_thread_num(), omp_get_num_threads());
  for (int64_t index = part.begin; index < part.end; ++index) {
    const Job<T> job(pass, x, index);
    gather(halo, x, pass, job);
    work(job);
  }
}

}  // namespace

template <>
void run<kIsa>(const DepthwiseArgs& args, const Context& context) {
  ask_for_huge_pages(args.out, args.dtype);
  const DepthwisePass& pass = args.pass;
  const int threads = threads_for(pass, args.x, context), taps = pass.taps();
  visit_kernel(args.dtype, pass, [&](auto element, auto size, auto stride) {
    using T = decltype(element);
    const int blocks = Job<T>::blocks(args.x);
    const Buffers<Accumulator<T>> weights(context, blocks, (taps + 1) * kBlock<T>),
        halos(context, threads, pass.halo_cells() * kBlock<T>);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (int block = 0; block < blocks; ++block) {
        for (int lane = 0; lane < kBlock<T>; ++lane) {
          const int channel = std::min(block * kBlock<T> + lane, args.x.channels - 1);
          for (int place = 0; place < taps; ++place) {
            weights[block][place * kBlock<T> + lane] = args.weight.at<T>(channel, args.tap(place));
          }
          weights[block][taps * kBlock<T> + lane] = args.weight.bias_at<T>(channel);
        }
      }
      Accumulator<T>* const halo = halos[omp_get_thread_num()];
      for_each_job<T>(pass, args.x, halo, [&](const Job<T>& job) {
        convolve<T, size.value, stride.value>(args, job, halo, weights[job.block]);
      });
#pragma omp barrier
      add_seams<T>(args, weights);
    }
  });
}

template <>
void run<kIsa>(const DepthwiseGradArgs& args, const Context& context) {
  const DepthwisePass& pass = args.pass;
  const int threads = threads_for(pass, args.x, context), taps = pass.taps();
  visit_kernel(args.dtype, pass, [&](auto element, auto size, auto stride) {
    using T = decltype(element);
    const int64_t length = (taps + 1) * kBlock<T>, all = Job<T>::blocks(args.x) * length;
    const Buffers<Accumulator<T>> totals(context, threads, all),
        scratch(context, threads, length + pass.halo_cells() * kBlock<T>);
#pragma omp parallel num_threads(threads)
    {
      Accumulator<T>*const own = totals[omp_get_thread_num()], *const sums =
                                                                   scratch[omp_get_thread_num()];
      Accumulator<T>* const halo = sums + length;
      std::fill_n(own, all, 0);
      for_each_job<T>(pass, args.x, halo, [&](const Job<T>& job) {
        correlate<T, size.value, stride.value>(args, job, halo, sums, own + job.block * length);
      });
#pragma omp barrier
#pragma omp for
      for (int channel = 0; channel < args.x.channels; ++channel) {
        for (int tap = 0; tap <= taps; ++tap) {
          const int64_t index =
              channel / kBlock<T> * length + tap * kBlock<T> + channel % kBlock<T>;
          Accumulator<T> total = 0;
          for (int thread = 0; thread < omp_get_num_threads(); ++thread)
            total += totals[thread][index];
          args.grad.set<T>(channel, tap, total);
        }
      }
    }
  });
}

}  // namespace oslo

// Regridding on the CPU. The signal is pixel-major, and a vector holds adjacent channels. A result
// in planes is made a run of pixels at a time in the cache, and then transposed.
#include "common/regrid.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

constexpr int kRun = 256;    // entries that a thread takes at a time
constexpr int kVectors = 4;  // of one entry's channels that are summed together
constexpr int kAhead = 48;   // taps between a prefetch and its use

// Up to kVectors vectors of one sample's channels.
template <class T>
struct Slice {
  int sample, channel, count;
  const T* x;
};

template <class T>
OSLO_INLINE Vector<T> load_channels(const T* from, int64_t stride, int count) {
  if (stride == 1) return load(from, count);
  T values[kLanes<T>] = {};
  for (int i = 0; i < count; ++i) values[i] = from[i * stride];
  return load(values);
}

template <class T>
__attribute__((noinline)) Vector<T> load_guide(const RegridArgs& args, int sample, int channel,
                                               int pixel, int count) {
  return load_channels(args.guide.at<T>(sample, channel, pixel), args.guide.channel_stride, count);
}

template <class V>
OSLO_INLINE bool has_nan(V values) {
#if defined(__AVX512F__)
  if constexpr (sizeof(values[0]) == 4) return _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
#elif defined(__AVX2__)
  if constexpr (sizeof(values[0]) == 4) return _mm256_movemask_ps(__m256(values != values));
#endif
  const auto sum = lane_sum(values);
  return sum != sum;
}

// The slow way, which minds holes and reads any layout, for the vector at `offset` in the slice.
template <class T>
__attribute__((noinline)) Vector<T> around_holes(const RegridArgs& args, const Slice<T>& slice,
                                                 int entry, int offset, bool& met_hole) {
  using Wide = Accumulator<T>;
  const int count = std::min(kLanes<T>, slice.count - offset);
  const TapRange range = args.table.range(slice.sample, entry);
  const T* const x = slice.x + offset * args.x.channel_stride;
  HoledSum<Wide, Vector<T>> sums;
  Vector<T> any = {};
  for (int tap = range.begin; tap < range.end; ++tap) {
    const Vector<T> values = load_channels(x + args.table.sources[tap] * args.x.pixel_stride,
                                           args.x.channel_stride, count);
    sums.add(static_cast<const Wide*>(args.table.weights)[tap], values);
    any += values;
  }
  met_hole |= has_nan(any);
  if (args.pass == RegridPass::mean) return sums.mean(args.least_weight);
  const int pixel = args.table.target(entry);
  return sums.rescaled(load_guide<T>(args, slice.sample, slice.channel + offset, pixel, count),
                       args.least_weight);
}

// Makes the entries of `run`. They go to `staged`, kVectors vectors apart, or else to the result.
// The last of the kCount vectors may be partial unless kWhole. Returns true if there were holes.
template <class T, int kCount, bool kWhole>
__attribute__((noinline)) bool gather_run(const RegridArgs& args, const Slice<T> slice, Range run,
                                          bool holed, Vector<T>* staged) {
  using Wide = Accumulator<T>;
  constexpr int kWidth = kLanes<T>;
  const TapTable table = args.table;
  const RegridPass pass = args.pass;
  const int64_t stride = args.x.pixel_stride, out_stride = args.out.pixel_stride;
  T* const out = args.out.at<T>(slice.sample, slice.channel, 0);
  const auto lanes = [&](int v) {
    return kWhole || v < kCount - 1 ? kWidth : slice.count - v * kWidth;
  };
  const bool is_slow = pass == RegridPass::rescale || args.x.channel_stride != 1;
  bool met_hole = false;
  for (int entry = run.begin; entry < run.end; ++entry) {
    const TapRange range = table.range(slice.sample, entry);
    Vector<T> sums[kCount] = {};
    Wide total = 0;
    for (int tap = range.begin; tap < range.end && !is_slow; ++tap) {
      const T* const from = slice.x + table.sources[tap] * stride;
      const T* const later =
          slice.x + table.sources[std::min(tap + kAhead, table.taps - 1)] * stride;
      const Wide weight = static_cast<const Wide*>(table.weights)[tap];
      total += weight;
      OSLO_UNROLLED
      for (int v = 0; v < kCount; ++v) {
        if (v * kWidth * sizeof(T) % kCacheLine == 0) __builtin_prefetch(later + v * kWidth);
        sums[v] += weight * load(from + v * kWidth, lanes(v));
      }
    }
    const int pixel = table.target(entry);
    if (pass != RegridPass::sum) {
      Vector<T> any = sums[0];
      OSLO_UNROLLED
      for (int v = 1; v < kCount; ++v) any += sums[v];
      if (__builtin_expect(total == 0 || has_nan(any), 0)) {
        OSLO_UNROLLED
        for (int v = 0; v < kCount; ++v) {
          if (total == 0 || has_nan(sums[v]))
            sums[v] = around_holes(args, slice, entry, v * kWidth, met_hole);
        }
      }
    } else if (holed) {
      OSLO_UNROLLED
      for (int v = 0; v < kCount; ++v) {
        const Vector<T> source =
            load_guide<T>(args, slice.sample, slice.channel + v * kWidth, pixel, lanes(v));
        sums[v] = source == source ? sums[v] : Vector<T>{};
      }
    }
    OSLO_UNROLLED
    for (int v = 0; v < kCount; ++v) {
      if (staged) staged[(entry - run.begin) * kVectors + v] = sums[v];
      if (!staged) store(out + pixel * out_stride + v * kWidth, sums[v], lanes(v));
    }
  }
  return met_hole;
}

template <class T, int kCount = kVectors>
auto gatherer(int channels) {
  if constexpr (kCount > 1) {
    if (channels <= (kCount - 1) * kLanes<T>) return gatherer<T, kCount - 1>(channels);
  }
  return channels == kCount * kLanes<T> ? &gather_run<T, kCount, true>
                                        : &gather_run<T, kCount, false>;
}

template <class T>
void store_planes(const RegridArgs& args, const Slice<T>& slice, Range run,
                  const Vector<T>* staged) {
  constexpr int kSide = kLanes<T>;
  const int64_t stride = args.out.channel_stride;
  for (int v = 0; v * kSide < slice.count; ++v) {
    T* const to =
        args.out.at<T>(slice.sample, slice.channel + v * kSide, args.table.target(run.begin));
    for (int first = 0; first < run.size(); first += kSide) {
      const int pixels = std::min(kSide, run.size() - first);
      Vector<T> block[kSide];
      OSLO_UNROLLED
      for (int i = 0; i < kSide; ++i)
        block[i] = staged[(first + std::min(i, pixels - 1)) * kVectors + v];
      interleave(block);
      OSLO_UNROLLED
      for (int i = 0; i < kSide; ++i) {
        if (v * kSide + i < slice.count) store(to + i * stride + first, block[i], pixels);
      }
    }
  }
}

template <class T>
void gather(const RegridArgs& args, const T* x, bool holed, int threads) {
  constexpr int kChannels = kVectors * kLanes<T>;
  const bool planes = args.out.channel_stride != 1;
  require(!planes || (args.out.pixel_stride == 1 && !args.table.targets),
          "a result in planes must be made in its own order");
  const int64_t runs = ceil_div(args.table.entries, kRun), all_runs = runs * args.batch;
  const int64_t share = std::clamp<int64_t>(all_runs / (8 * threads), 1, 64);
  bool met_hole = false;
#pragma omp parallel for schedule(dynamic, share) num_threads(threads) reduction(| : met_hole)
  for (int64_t item = 0; item < all_runs; ++item) {
    const int sample = item / runs;
    const int64_t first = item % runs * kRun;
    const Range run{first, std::min<int64_t>(first + kRun, args.table.entries)};
    Vector<T> staged[kRun * kVectors];
    for (int channel = 0; channel < args.channels; channel += kChannels) {
      const Slice<T> slice{sample, channel, std::min(kChannels, args.channels - channel),
                           x + sample * args.x.batch_stride + channel * args.x.channel_stride};
      met_hole |= gatherer<T>(slice.count)(args, slice, run, holed, planes ? staged : nullptr);
      if (planes) store_planes(args, slice, run, staged);
    }
  }
  if (args.pass == RegridPass::mean)
    *args.flag = met_hole || (args.table.first_target && *args.flag);
}

// Each thread owns a part of the result and reads the whole table, so that the order of every sum
// is the table's.
template <class T>
void spread(const RegridArgs args, const T* x, Range own) {
  using Wide = Accumulator<T>;
  const TapTable& table = args.table;
  for (int sample = own.begin / args.out_pixels; int64_t{sample} * args.out_pixels < own.end;
       ++sample) {
    const int64_t start = int64_t{sample} * args.out_pixels, low = own.begin - start,
                  high = own.end - start;
    if (table.first_target == 0) {
      std::fill(args.out.at<Wide>(sample, 0, std::max<int64_t>(low, 0)),
                args.out.at<Wide>(sample, 0, std::min<int64_t>(high, args.out_pixels)), Wide{});
    }
    for (int channel = 0; channel < args.channels; channel += kLanes<T>) {
      const int count = std::min(kLanes<T>, args.channels - channel);
      Wide* const out = args.out.at<Wide>(sample, channel, 0);
      for (int entry = 0; entry < table.entries; ++entry) {
        const TapRange range = table.range(sample, entry);
        const Vector<T> value = load(
            x + sample * args.x.batch_stride + table.target(entry) * args.x.pixel_stride + channel,
            count);
        for (int tap = range.begin; tap < range.end; ++tap) {
          const int pixel = table.sources[tap];
          const Wide weight = static_cast<const Wide*>(table.weights)[tap];
          if (pixel < low || pixel >= high || weight == 0) continue;
          Wide* const to = out + pixel * args.out.pixel_stride;
          if (count == kLanes<T>) {
            store(to, load(to) + weight * value);
          } else {  // a masked load would wait for the masked store before it
            for (int i = 0; i < count; ++i) to[i] += weight * value[i];
          }
        }
      }
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const RegridArgs& args, const Context& context) {
  const bool holed = args.pass != RegridPass::mean && args.flag && *args.flag;
  if (args.pass == RegridPass::rescale && !holed) return;
  const bool spreads = args.pass == RegridPass::spread;
  require(
      (args.x.channel_stride == 1 || args.pass == RegridPass::mean) &&
          (!spreads || (args.out.channel_stride == 1 && args.out.pixel_stride == args.channels)),
      "a signal must be pixel-major");
  const int64_t work = int64_t{args.batch} * args.table.entries * (args.table.width + 1) *
                       std::max(args.channels, 8);
  const int threads = std::clamp<int64_t>(work >> 17, 1, context.threads);
  if (args.table.first_target == 0) {
    ask_for_huge_pages(Rows{args.out.data, 0, 0, args.batch, args.channels, args.out_pixels},
                       spreads ? accumulator_of(args.dtype) : args.dtype);
  }
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    const T* const x = static_cast<const T*>(holed && args.rescaled ? args.rescaled : args.x.data);
    if (!spreads) return gather(args, x, holed, threads);
#pragma omp parallel num_threads(threads)
    spread(args, x,
           part_of(int64_t{args.batch} * args.out_pixels, omp_get_thread_num(),
                   omp_get_num_threads()));
  });
}

}  // namespace oslo

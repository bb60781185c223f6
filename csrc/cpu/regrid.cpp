// Regridding on the CPU. The signal is pixel-major, and a vector holds adjacent channels. A result
// in planes is made a run of pixels at a time in the cache, and then transposed.
#include "common/regrid.h"

#include <numeric>

#include "cpu/threads.h"

namespace oslo {
namespace {

constexpr int kRun = 256;    // entries that a thread takes at a time
constexpr int kVectors = 4;  // of one entry's channels that are summed together

// What a thread makes at a time: a run of entries, for up to kVectors vectors of channels.
template <class T>
struct Slice {
  int sample, channel, count;
  const T* x;
  Range run;
  Vector<T>* staged;  // if the result is in planes: room for kVectors vectors of each entry

  OSLO_INLINE void put(const RegridArgs& args, int entry, int v, Vector<T> values,
                       int lanes) const {
    if (staged) return void(staged[(entry - run.begin) * kVectors + v] = values);
    T* const row = static_cast<T*>(args.out.data) + sample * args.out.batch_stride +
                   args.table.target(entry) * args.out.pixel_stride;
    store(row + channel + v * kLanes<T>, values, lanes);
  }
};

template <class T>
OSLO_INLINE Vector<T> load_channels(const T* from, int64_t stride, int count) {
  if (stride == 1) return load(from, count);
  T values[kLanes<T>] = {};
  for (int i = 0; i < count; ++i) values[i] = from[i * stride];
  return load(values);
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

// Makes one entry the slow way, which minds holes and reads any layout. True if it met a hole.
template <class T>
bool make_carefully(const RegridArgs& args, const Slice<T>& slice, int entry) {
  using Wide = Accumulator<T>;
  const TapRange range = args.table.range(slice.sample, entry);
  Vector<T> any = {};
  for (int v = 0; v * kLanes<T> < slice.count; ++v) {
    const int offset = v * kLanes<T>, lanes = std::min(kLanes<T>, slice.count - offset);
    const T* const x = slice.x + offset * args.x.channel_stride;
    HoledSum<Wide, Vector<T>> sums;
    Vector<T> result = {};
    for (int tap = range.begin; tap < range.end; ++tap) {
      const Wide weight = static_cast<const Wide*>(args.table.weights)[tap];
      const Vector<T> values = load_channels(x + args.table.sources[tap] * args.x.pixel_stride,
                                             args.x.channel_stride, lanes);
      sums.add(weight, values);
      result += weight * values;
    }
    any += result;
    if (args.pass == RegridPass::mean) {
      result = sums.mean(args.least_weight);
    } else {
      const Vector<T> guide = load_channels(
          args.guide.at<T>(slice.sample, slice.channel + offset, args.table.target(entry)),
          args.guide.channel_stride, lanes);
      result = args.pass == RegridPass::rescale ? sums.rescaled(guide, args.least_weight)
               : guide == guide                 ? result
                                                : Vector<T>{};
    }
    slice.put(args, entry, v, result, lanes);
  }
  return has_nan(any);
}

// Makes plain sums of kCount vectors, of which the last is partial unless kWhole. Lists the entries
// that came out NaN or had no weight in `doubtful`, and returns their number.
template <class T, int kCount, bool kWhole>
__attribute__((noinline)) int make_quickly(const RegridArgs args, const Slice<T> slice,
                                           int* doubtful) {
  using Wide = Accumulator<T>;
  constexpr int kWidth = kLanes<T>, kAhead = 256 / kCount;  // taps from a prefetch to its use
  const TapTable& table = args.table;
  const int last_lanes = kWhole ? kWidth : slice.count - (kCount - 1) * kWidth;
  const auto lanes = [&](int v) { return v < kCount - 1 ? kWidth : last_lanes; };
  int doubts = 0;
  for (int entry = slice.run.begin; entry < slice.run.end; ++entry) {
    const TapRange range = table.range(slice.sample, entry);
    const int32_t* const later = table.sources + (range.end <= table.taps - kAhead ? kAhead : 0);
    Vector<T> sums[kCount] = {};
    Wide total = 0;
    const auto add = [&](int64_t tap) OSLO_INLINE_LAMBDA {
      const T* const from = slice.x + table.sources[tap] * args.x.pixel_stride;
      const Wide weight = static_cast<const Wide*>(table.weights)[tap];
      total += weight;
      OSLO_UNROLLED
      for (int v = 0; v < kCount; ++v) {
        if (v * kWidth * sizeof(T) % kCacheLine == 0) {
          __builtin_prefetch(slice.x + later[tap] * args.x.pixel_stride + v * kWidth);
        }
        sums[v] += weight * load(from + v * kWidth, lanes(v));
      }
    };
    int64_t tap = range.begin;
    if (range.end - tap == 4) add(tap), add(tap + 1), add(tap + 2), add(tap + 3), tap += 4;
    OSLO_ROLLED
    for (; tap < range.end; ++tap) add(tap);
    Vector<T> any = sums[0];
    OSLO_UNROLLED
    for (int v = 0; v < kCount; ++v) {
      if (v) any += sums[v];
      slice.put(args, entry, v, sums[v], lanes(v));
    }
    doubtful[doubts] = entry;
    doubts += (total == 0) | has_nan(any);
  }
  return doubts;
}

template <class T, int kCount = kVectors>
auto quick_maker(int channels) {
  if constexpr (kCount > 1) {
    if (channels <= (kCount - 1) * kLanes<T>) return quick_maker<T, kCount - 1>(channels);
  }
  return channels == kCount * kLanes<T> ? &make_quickly<T, kCount, true>
                                        : &make_quickly<T, kCount, false>;
}

// True if it met a hole.
template <class T>
bool make(const RegridArgs& args, const Slice<T>& slice, bool holed) {
  int doubtful[kRun], doubts = slice.run.size();
  if (holed || args.x.channel_stride != 1) {
    std::iota(doubtful, doubtful + doubts, slice.run.begin);
  } else {
    doubts = quick_maker<T>(slice.count)(args, slice, doubtful);
    if (args.pass == RegridPass::sum) return false;
  }
  bool met_hole = false;
  for (int i = 0; i < doubts; ++i) met_hole |= make_carefully(args, slice, doubtful[i]);
  return met_hole;
}

template <class T>
void store_planes(const RegridArgs& args, const Slice<T>& slice) {
  const Range run = slice.run;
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
        block[i] = slice.staged[(first + std::min(i, pixels - 1)) * kVectors + v];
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
      const Slice<T> slice{sample,
                           channel,
                           std::min(kChannels, args.channels - channel),
                           x + sample * args.x.batch_stride + channel * args.x.channel_stride,
                           run,
                           planes ? staged : nullptr};
      met_hole |= make(args, slice, holed);
      if (planes) store_planes(args, slice);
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

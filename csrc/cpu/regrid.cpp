// Regridding on the CPU. A vector holds adjacent channels, and a thread makes a run of entries at a
// time. Planes are transposed within the cache: a signal's on their way in, a result's on the way
// out.
#include "common/regrid.h"

#include <numeric>

#include "common/rearrange.h"
#include "cpu/threads.h"

namespace oslo {

template <>
void run<kIsa>(const TransposeArgs& args, const Context& context);

namespace {

constexpr int kRun = 256;
constexpr int kVectors = 8;             // of one entry's channels that are summed together, at most
constexpr int kStagedPitch = kRun + 2;  // so that an entry's vectors fall in different cache sets

// One sample's pixels. Only the bits of `mask` in a pixel's number say where it is.
template <class T>
struct Source {
  const T* first;
  int64_t channel_stride, pixel_stride;
  int mask = -1;

  OSLO_INLINE const T* at(int pixel) const { return first + (pixel & mask) * pixel_stride; }
};

// A run of entries, for up to kVectors vectors of channels.
template <class T>
struct Slice {
  int sample, channel, count;
  Source<T> x;  // from `channel` on
  Range run;
  Vector<T>* staged;  // if the result is in planes: kStagedPitch entries of each vector

  OSLO_INLINE T* row(const RegridArgs& args, int entry) const {
    return static_cast<T*>(args.out.data) + sample * args.out.batch_stride + channel +
           args.table.target(entry) * args.out.pixel_stride;
  }

  OSLO_INLINE void put(T* row, int entry, int v, Vector<T> values, int lanes) const {
    if (staged) staged[v * kStagedPitch + entry - run.begin] = values;
    if (!staged) store(row + v * kLanes<T>, values, lanes);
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
bool make_carefully(const RegridArgs& args, const Slice<T>& slice, int entry, bool holed) {
  using Wide = Accumulator<T>;
  const TapRange range = args.table.range(slice.sample, entry);
  Vector<T> any = {};
  for (int v = 0; v * kLanes<T> < slice.count; ++v) {
    const int offset = v * kLanes<T>, lanes = std::min(kLanes<T>, slice.count - offset);
    const int64_t stride = slice.x.channel_stride;
    HoledSum<Wide, Vector<T>> sums;
    Vector<T> result = {};
    for (int tap = range.begin; tap < range.end; ++tap) {
      const Wide weight = static_cast<const Wide*>(args.table.weights)[tap];
      const Vector<T> values =
          load_channels(slice.x.at(args.table.sources[tap]) + offset * stride, stride, lanes);
      sums.add(weight, values);
      result += weight * values;
    }
    any += result;
    if (args.pass == RegridPass::mean) {
      result = sums.mean(args.least_weight);
    } else if (holed) {
      const Vector<T> guide = load_channels(
          args.guide.at<T>(slice.sample, slice.channel + offset, args.table.target(entry)),
          args.guide.channel_stride, lanes);
      result = args.pass == RegridPass::rescale ? sums.rescaled(guide, args.least_weight)
               : guide == guide                 ? result
                                                : Vector<T>{};
    }
    slice.put(slice.row(args, entry), entry, v, result, lanes);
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
  const auto starts_line = [](int v) { return v * kWidth * sizeof(T) % kCacheLine == 0; };
  int doubts = 0;
  for (int entry = slice.run.begin; entry < slice.run.end; ++entry) {
    const TapRange range = table.range(slice.sample, entry);
    const int32_t* const later = table.sources + (range.end <= table.taps - kAhead ? kAhead : 0);
    Vector<T> sums[kCount] = {};
    Wide total = 0;
    const auto add = [&](int64_t tap) OSLO_INLINE_LAMBDA {
      const T* const from = slice.x.at(table.sources[tap]);
      const Wide weight = static_cast<const Wide*>(table.weights)[tap];
      total += weight;
      OSLO_UNROLLED
      for (int v = 0; v < kCount; ++v) {
        if (starts_line(v)) {
          __builtin_prefetch(slice.x.at(later[tap]) + v * kWidth, 0, 2);
        }
        sums[v] += weight * load(from + v * kWidth, lanes(v));
      }
    };
    int64_t tap = range.begin;
    if (range.end - tap == 4) add(tap), add(tap + 1), add(tap + 2), add(tap + 3), tap += 4;
    OSLO_ROLLED
    for (; tap < range.end; ++tap) add(tap);
    T* const row = slice.row(args, entry);
    T* const later_row = slice.row(args, std::min(entry + 8, table.entries - 1));
    Vector<T> any = sums[0];
    OSLO_UNROLLED
    for (int v = 0; v < kCount; ++v) {
      if (v) any += sums[v];
      if (table.targets && starts_line(v)) __builtin_prefetch(later_row + v * kWidth, 1);
      slice.put(row, entry, v, sums[v], lanes(v));
    }
    doubtful[doubts] = entry;
    doubts += (total == 0) | has_nan(any);
  }
  return doubts;
}

// For all kVectors vectors, or at most half as many.
template <class T, int kCount = kVectors / 2>
auto quick_maker(int channels) {
  if (channels == kVectors * kLanes<T>) return &make_quickly<T, kVectors, true>;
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
  if (holed || slice.x.channel_stride != 1) {
    std::iota(doubtful, doubtful + doubts, slice.run.begin);
  } else {
    doubts = quick_maker<T>(slice.count)(args, slice, doubtful);
    if (args.pass == RegridPass::sum) return false;
  }
  bool met_hole = false;
  for (int i = 0; i < doubts; ++i) met_hole |= make_carefully(args, slice, doubtful[i], holed);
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
        block[i] = slice.staged[v * kStagedPitch + first + std::min(i, pixels - 1)];
      interleave(block);
      OSLO_UNROLLED
      for (int i = 0; i < kSide; ++i) {
        if (v * kSide + i < slice.count) store(to + i * stride + first, block[i], pixels);
      }
    }
  }
}

Range taps_of(const TapTable& table, int sample, Range run) {
  return {table.range(sample, run.begin).begin, table.range(sample, run.end - 1).end};
}

Range run_of(const TapTable& table, int64_t number) {
  return {number * kRun, std::min<int64_t>((number + 1) * kRun, table.entries)};
}

// A pixel-major copy of the blocks of a signal in planes that the latest runs have read.
template <class T>
class SlidingCopy {
 public:
  static constexpr int kBlock = 256;  // pixels

  // How many pixels it must hold, so that no run pushes out a block that the same run reads.
  static int64_t pixels_needed(const TapTable& table, int threads) {
    int span = 0;
#pragma omp parallel for num_threads(threads) reduction(max : span)
    for (int number = 0; number < ceil_div(table.entries, kRun); ++number) {
      const Range taps = taps_of(table, 0, run_of(table, number));
      int low = INT32_MAX, high = 0;
      for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
        low = std::min(low, table.sources[tap]), high = std::max(high, table.sources[tap]);
      }
      span = std::max(span, high / kBlock - low / kBlock);
    }
    int64_t blocks = 1;
    while (blocks <= span) blocks *= 2;
    return blocks * kBlock;
  }

  SlidingCopy(T* rows, int pixels) : rows_(rows), mask_(pixels - 1), held_(pixels / kBlock, -1) {}

  Source<T> covering(const RegridArgs& args, const Context& alone, int sample, Range run) {
    if (std::exchange(sample_, sample) != sample) std::fill(held_.begin(), held_.end(), -1);
    const Range taps = taps_of(args.table, sample, run);
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const int first = args.table.sources[tap] & -kBlock, slot = first & mask_;
      if (held_[unsigned(slot) / kBlock] == first) continue;
      held_[slot / kBlock] = first;
      const Rows block{rows_ + int64_t{slot} * args.channels,  0, args.channels, 1, args.channels,
                       std::min(kBlock, args.x_pixels - first)};
      oslo::run<kIsa>(TransposeArgs{args.dtype, args.x.at<T>(sample, 0, first), 0,
                                    args.x.channel_stride, block},
                      alone);
    }
    return {rows_, 1, args.channels, mask_};
  }

 private:
  T* rows_;
  int mask_, sample_ = 0;
  std::vector<int> held_;  // the first pixel of the block at each slot
};

template <class T>
bool make_run(const RegridArgs& args, int sample, Range run, Source<T> x, bool holed) {
  constexpr int kMost = kVectors * kLanes<T>;
  const bool planes = args.out.channel_stride != 1;
  Vector<T> staged[kVectors * kStagedPitch];
  bool met_hole = false;
  for (int channel = 0; channel < args.channels;) {
    const int left = args.channels - channel,
              count = left >= kMost ? kMost : std::min(left, kMost / 2);
    const Slice<T> slice{sample, channel, count, x, run, planes ? staged : nullptr};
    met_hole |= make(args, slice, holed);
    if (planes) store_planes(args, slice);
    channel += count;
    x.first += count * x.channel_stride;
  }
  return met_hole;
}

template <class T>
void gather(RegridArgs args, const Context& context, bool holed, int threads) {
  const TapTable& table = args.table;
  require(args.out.channel_stride == 1 || (args.out.pixel_stride == 1 && !table.targets),
          "a result in planes must be made in its own order");
  // A few taps are not worth a copy, and a table that jumps about needs all of the signal at once.
  const bool copies = args.x.channel_stride != 1 && args.x.pixel_stride == 1 &&
                      !table.entries_per_sample && table.taps > args.x_pixels / 64;
  const int64_t needed = copies ? SlidingCopy<T>::pixels_needed(table, threads) : 0;
  const int64_t pixels = int64_t{args.batch} * args.x_pixels;
  const bool slides = copies && needed * threads < pixels && needed < INT32_MAX;
  const Buffers<T> rows(context, slides ? threads : 1,
                        (slides ? needed : copies * pixels) * args.channels);
  if (copies && !slides) {
    const Rows whole{rows[0],       int64_t{args.x_pixels} * args.channels,
                     args.channels, args.batch,
                     args.channels, args.x_pixels};
    run<kIsa>(
        TransposeArgs{args.dtype, args.x.data, args.x.batch_stride, args.x.channel_stride, whole},
        context);
    args.x = {whole.data, whole.batch_stride, 1, whole.row_stride};
  }
  const Context alone{kIsa, 1, -1, nullptr, nullptr};
  const int64_t runs = ceil_div(table.entries, kRun), all_runs = runs * args.batch;
  const int64_t share = std::clamp<int64_t>(all_runs / (4 * threads), 1, 256);
  bool met_hole = false;
#pragma omp parallel num_threads(threads) reduction(| : met_hole)
  {
    SlidingCopy<T> copy(rows[slides * omp_get_thread_num()], slides * needed);
#pragma omp for schedule(dynamic, share)
    for (int64_t item = 0; item < all_runs; ++item) {
      const int sample = item / runs;
      const Range run = run_of(table, item % runs);
      const Source<T> in_place{args.x.at<T>(sample, 0, 0), args.x.channel_stride,
                               args.x.pixel_stride};
      met_hole |= make_run(args, sample, run,
                           slides ? copy.covering(args, alone, sample, run) : in_place, holed);
    }
  }
  if (args.pass == RegridPass::mean && args.flag) {
    *args.flag = met_hole || (table.first_target && *args.flag);
  }
}

// Each thread owns a part of the result and reads the whole table, so that the order of every sum
// is the table's.
template <class T>
void spread(const RegridArgs args, Range own) {
  const T* const x = static_cast<const T*>(args.x.data);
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
void run<kIsa>(const RegridArgs& given, const Context& context) {
  RegridArgs args = given;
  const bool holed = args.pass != RegridPass::mean && args.flag && *args.flag;
  if (args.pass == RegridPass::rescale && !holed) return;
  if (holed && args.rescaled) args.x.data = args.rescaled;
  const bool spreads = args.pass == RegridPass::spread;
  require(!spreads || (args.x.channel_stride == 1 && args.out.channel_stride == 1 &&
                       args.out.pixel_stride == args.channels),
          "spreading needs pixel-major signals, and a dense result");
  const int64_t taps = int64_t{args.batch} * args.table.entries * (args.table.width + 1);
  const int threads =
      std::clamp<int64_t>(taps * std::max(args.channels, 8) >> 17, 1, context.threads);
  if (args.table.first_target == 0) {
    ask_for_huge_pages(Rows{args.out.data, 0, 0, args.batch, args.channels, args.out_pixels},
                       spreads ? accumulator_of(args.dtype) : args.dtype);
  }
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (!spreads) return gather<T>(args, context, holed, threads);
#pragma omp parallel num_threads(threads)
    spread<T>(args, part_of(int64_t{args.batch} * args.out_pixels, omp_get_thread_num(),
                            omp_get_num_threads()));
  });
}

}  // namespace oslo

// Reorders pixels a row at a time, and transposes signals in square blocks of one vector a side.
#include "common/rearrange.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

// Moves each row in steps of kBytes, of which the last overlaps the one before it.
template <int kBytes, bool kWhole>
__attribute__((noinline)) void reorder_rows(const char* x, int64_t stride, char* to, int64_t bytes,
                                            const int32_t* rows, int count) {
  constexpr int kAhead = std::max(32, 2048 / kBytes);  // rows
  const int64_t last = kWhole ? 0 : bytes - kBytes;
  for (int n = 0; n < count; ++n, to += bytes) {
    const char* const from = x + rows[n] * stride;
    const char* const later = x + rows[std::min(n + kAhead, count - 1)] * stride;
    for (int64_t at = 0; at < last; at += kBytes) {
      if (kBytes == kVectorBytes) __builtin_prefetch(later + at, 0, 2);
      memcpy(to + at, from + at, kBytes);
    }
    __builtin_prefetch(later + last, 0, 2);
    memcpy(to + last, from + last, kBytes);
  }
}

template <int kBytes = kVectorBytes>
decltype(&reorder_rows<2, true>) row_mover(int64_t bytes) {
  if constexpr (kBytes > 2) {
    if (bytes < kBytes) return row_mover<kBytes / 2>(bytes);
  }
  return bytes == kBytes ? &reorder_rows<kBytes, true> : &reorder_rows<kBytes, false>;
}

template <class T>
void transpose_rows(const TransposeArgs args, int sample, int first, int end) {
  // A channel is read in runs that hardware prefetches, while the rows written stay in L2.
  constexpr int kSide = kLanes<T>, kRun = 256;
  const T* const x = static_cast<const T*>(args.x) + sample * args.batch_stride;
  for (int run = first; run < end; run += std::min(kRun, end - run)) {
    for (int channel = 0; channel < args.out.channels; channel += kSide) {
      const int channels = std::min(kSide, args.out.channels - channel);
      for (int64_t pixel = run; pixel < std::min<int64_t>(int64_t{run} + kRun, end);
           pixel += kSide) {
        const int pixels = std::min<int>(kSide, end - pixel);
        const T* const from = x + channel * args.channel_stride + pixel;
        Vector<T> block[kSide];
        OSLO_UNROLLED
        for (int i = 0; i < kSide; ++i) {
          block[i] = i < channels ? load(from + i * args.channel_stride, pixels) : Vector<T>{};
        }
        interleave(block);
        T* const to = args.out.row<T>(sample, pixel) + channel;
        OSLO_UNROLLED
        for (int i = 0; i < kSide; ++i) {
          if (i < pixels) store(to + i * args.out.row_stride, block[i], channels);
        }
      }
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const ReorderArgs& args, const Context& context) {
  ask_for_huge_pages(args.out, args.dtype);
  visit_floating(args.dtype, [&](auto element) {
#pragma omp parallel num_threads(copying_threads(args.out, context))
    for_each_run(args.out, [&](int sample, int first, int end) {
      using T = decltype(element);
      const int64_t bytes = args.out.channels * sizeof(T);
      row_mover(bytes)(reinterpret_cast<const char*>(args.x.row<T>(sample, 0)),
                       args.x.row_stride * sizeof(T),
                       reinterpret_cast<char*>(args.out.row<T>(sample, first)), bytes,
                       args.rows + first, end - first);
    });
  });
}

template <>
void run<kIsa>(const TransposeArgs& args, const Context& context) {
  ask_for_huge_pages(args.out, args.dtype);
  visit_floating(args.dtype, [&](auto element) {
#pragma omp parallel num_threads(copying_threads(args.out, context))
    for_each_run(args.out, [&](int sample, int first, int end) {
      transpose_rows<decltype(element)>(args, sample, first, end);
    });
  });
}

}  // namespace oslo

// Reorders pixels a row at a time, and transposes signals in square blocks of one vector a side.
#include "common/rearrange.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

template <class T>
__attribute__((noinline)) void reorder_rows(const Rows x, const Rows out, const int32_t* rows,
                                            int sample, int first, int end) {
  if (x.channels == 1) {
    for (int n = first; n < end; ++n) *out.row<T>(sample, n) = *x.row<T>(sample, rows[n]);
    return;
  }
  constexpr int kStep = kVectorBytes / sizeof(T), kAhead = 16;

  const int whole = (x.channels - 1) / kStep * kStep, rest = (x.channels - whole) * sizeof(T);
  for (int n = first; n < end; ++n) {
    const T* const from = x.row<T>(sample, rows[n]);
    const T* const later = x.row<T>(sample, rows[std::min(n + kAhead, end - 1)]);
    T* const to = out.row<T>(sample, n);
    for (int i = 0; i < whole; i += kStep) {
      __builtin_prefetch(later + i, 0, 2);
      memcpy(to + i, from + i, kVectorBytes);
    }
    __builtin_prefetch(later + whole, 0, 2);
    store_bytes(to + whole, load_bytes<Ints>(from + whole, rest), rest);
  }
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
      reorder_rows<Bits<decltype(element)>>(args.x, args.out, args.rows, sample, first, end);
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

// What the CPU kernels do about page faults and cache misses.
#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "common/tensor.h"
#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kCacheLine = 64;

template <class A, class B>
constexpr A round_up(A value, B step) {
  return ceil_div(value, step) * step;
}

// Faulting fresh memory in 4 KB at a time costs more than a convolution that fills it.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline int element_bytes(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

// Takes a dense signal.
inline void ask_for_huge_pages(const Rows& signal, Dtype dtype) {
  const size_t elements = size_t(signal.batch) * signal.rows * signal.channels;
  ask_for_huge_pages(signal.data, elements * element_bytes(dtype));
}

// `count` arrays of `size` uninitialised elements, each starting on a cache line.
template <class A>
class Buffers {
 public:
  Buffers(const Context& context, int64_t count, int64_t size)
      : stride_(round_up(size, kCacheLine / sizeof(A))) {
    const size_t bytes = count * stride_ * sizeof(A);
    if (bytes > 0) data_ = static_cast<A*>(context.scratch(bytes));
    ask_for_huge_pages(data_, bytes);
  }

  A* operator[](int64_t index) const { return data_ + index * stride_; }

 private:
  int64_t stride_;
  A* data_ = nullptr;
};

}  // namespace OSLO_ISA
}  // namespace oslo

// What the CPU kernels do about page faults and cache misses.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "common/tensor.h"
#include "cpu/shuffles.h"

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;

template <class A, class B>
constexpr A round_up(A value, B step) {
  return ceil_div(value, step) * step;
}

// At least `size` elements, in an odd number of cache lines. Arrays that lie so far apart spread
// over all of the cache's sets.
template <class A>
constexpr int64_t odd_lines(int64_t size) {
  constexpr int kLine = kCacheLine / sizeof(A);
  return (ceil_div(size, kLine) | 1) * kLine;
}

// The caches' sizes in bytes. Where the system does not tell them, they are Zen 3's.
struct Caches {
  int64_t second, third;

  static const Caches& get() {
    const auto told = [](long size, int64_t otherwise) { return size > 0 ? size : otherwise; };
    static const Caches caches{told(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10),
                               told(sysconf(_SC_LEVEL3_CACHE_SIZE), 32 << 20)};
    return caches;
  }
};

// Faulting fresh memory in 4 KB at a time costs more than a convolution that fills it.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage) return;
  // Out to whole pages, since an allocation often stops just short of a huge page's end.
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = start / page * page;
  madvise(reinterpret_cast<void*>(first), start + bytes - first, MADV_HUGEPAGE);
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

constexpr size_t kKeptBytes = 32 << 20;

struct KeptBlock {
  void* data = nullptr;
  size_t size = 0;
  bool in_use = false;

  ~KeptBlock() { free(data); }

  void* reserve(size_t bytes) {
    if (bytes <= size) return data;
    free(data);
    size = round_up(bytes, kHugePage);
    data = aligned_alloc(kHugePage, size);
    if (!data) size = 0, throw std::bad_alloc();
    ask_for_huge_pages(data, size);
    return data;
  }
};

inline thread_local KeptBlock kept_blocks[2];

// `count` arrays of `size` uninitialised elements, each starting on a cache line.
//
// Faulting fresh pages in would cost a small layer more than its arithmetic. So the calling thread
// keeps two blocks of up to kKeptBytes between calls; their contents are never used again.
template <class A>
class Buffers {
 public:
  Buffers(const Context& context, int64_t count, int64_t size)
      : stride_(round_up(size, kCacheLine / sizeof(A))) {
    const size_t bytes = count * stride_ * sizeof(A);
    for (KeptBlock& block : kept_blocks) {
      if (!kept_ && !block.in_use && bytes <= kKeptBytes) kept_ = &block;
    }
    if (kept_) {
      data_ = static_cast<A*>(kept_->reserve(bytes));
      kept_->in_use = true;
    } else {
      data_ = static_cast<A*>(context.scratch(bytes));
      ask_for_huge_pages(data_, bytes);
    }
  }
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    if (kept_) kept_->in_use = false;
  }

  A* operator[](int64_t index) const { return data_ + index * stride_; }

 private:
  int64_t stride_;
  A* data_;
  KeptBlock* kept_ = nullptr;
};

}  // namespace OSLO_ISA
}  // namespace oslo

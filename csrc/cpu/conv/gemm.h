// The matrix product under every convolution kernel. A register tile is kTileRows rows by one or
// two vectors: 8 x 32 floats with AVX-512, 6 x 16 with AVX2, 8 x 8 with NEON, else 6 x 8. Elements
// of the left matrix are broadcast. The right matrix is a slab: rows of kSlab<A> adjacent columns.
#pragma once

#include "cpu/conv/pairs.h"

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kTileRows = kVectorRegisters == 32 ? 8 : 6;

template <class A>
constexpr int kSlab = 2 * kLanes<A>;

// Cache lines to prefetch.
struct Lines {
  const char* const* next;
  int64_t count;

  OSLO_INLINE void fetch_one() { __builtin_prefetch(*next++, 0, 2), --count; }
  OSLO_INLINE void fetch_all() {
    while (count > 0) fetch_one();
  }
};

template <class A, int kVectors, int kRows = kTileRows>
struct RegisterTile {
  Vector<A> sums[kRows][kVectors];

  // Calls visit(sum, its offset in a slab).
  template <class Visit>
  OSLO_INLINE void for_each(Visit&& visit) {
    OSLO_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      OSLO_UNROLLED
      for (int v = 0; v < kVectors; ++v) visit(sums[r][v], r * kSlab<A> + v * kLanes<A>);
    }
  }

  OSLO_INLINE void clear() {
    for_each([](Vector<A>& sum, int) OSLO_INLINE_LAMBDA { sum = Vector<A>{}; });
  }
  OSLO_INLINE void read(const A* slab) {
    for_each([&](Vector<A>& sum, int at) OSLO_INLINE_LAMBDA { sum = load(slab + at); });
  }
  OSLO_INLINE void write(A* slab) {
    for_each([&](Vector<A>& sum, int at) OSLO_INLINE_LAMBDA { store(slab + at, sum); });
  }

  // Adds left(row, k) * slab[k] for each k below `depth`. It prefetches one of `lines` for each k,
  // since a burst would fill the miss queue and stall. With `kPaired`, each element of either side
  // is two bfloat16 values: see pairs.h.
  template <bool kPaired = false, class Left>
  OSLO_INLINE void multiply(Left&& left, const A* slab, int64_t depth, Lines& lines) {
    for (int64_t k = 0; k < depth; ++k, slab += kSlab<A>) {
      if (lines.count > 0) lines.fetch_one();
      Vector<A> right[kVectors];
      OSLO_UNROLLED
      for (int v = 0; v < kVectors; ++v) right[v] = load(slab + v * kLanes<A>);
      OSLO_UNROLLED
      for (int r = 0; r < kRows; ++r) {
        const A factor = left(r, k);
        OSLO_UNROLLED
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kPaired) add_pair_products(sums[r][v], splat(factor), right[v]);
          if constexpr (!kPaired) sums[r][v] += factor * right[v];
        }
      }
    }
  }
};

// Calls function(vectors), a compile-time 1 or 2, for a slab with `columns` columns in use.
template <class A, class Function>
OSLO_INLINE void visit_width(int columns, Function&& function) {
  if (columns > kLanes<A>) return function(std::integral_constant<int, 2>{});
  function(std::integral_constant<int, 1>{});
}

}  // namespace OSLO_ISA
}  // namespace oslo

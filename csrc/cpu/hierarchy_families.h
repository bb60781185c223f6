// Two ways to move a vector of parents' channels, and the same lanes of each of their children.
#pragma once

#include "common/hierarchy.h"
#include "cpu/shuffles.h"

namespace oslo {
inline namespace OSLO_ISA {

// How far ahead to prefetch children: they are read in more streams than the hardware follows.
template <class T>
constexpr int kAhead = 4096 / sizeof(T);

// What a mode computes on. Pixel-shuffle moves bits, so its vectors hold more 16-bit elements.
template <class T, Exchange kMode>
struct Lanes {
  static constexpr bool kBits = kMode == Exchange::shuffle;
  static constexpr int kCount = kBits ? kVectorBytes / sizeof(T) : kLanes<T>;
  using V = typename VectorOf<std::conditional_t<kBits, Bits<T>, Accumulator<T>>, kCount>::Type;

  static OSLO_INLINE V read(const T* from, int count) {
    if constexpr (kBits) return load_bytes<V>(from, count * sizeof(T));
    if constexpr (!kBits) return load(from, count);
  }
  static OSLO_INLINE void write(T* to, V value, int count) {
    if constexpr (kBits) store_bytes(to, value, count * sizeof(T));
    if constexpr (!kBits) store(to, value, count);
  }
};

// Some channels of one family, found through the table. So that vectors need no branches, an
// absent child is a row that changes nothing, or is thrown away.
template <class T, class L>
struct OneFamily {
  T* parent;
  T* children[4];
  const T* guides[4];
  int present, channel, count;

  OSLO_INLINE T* coarse(int widening) const { return parent + channel * widening; }
  OSLO_INLINE void prefetch() const {
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j) __builtin_prefetch(children[j] + channel + kAhead<T>);
  }
  OSLO_INLINE void read_fine(bool guide, typename L::V* values) const {
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j)
      values[j] = L::read((guide ? guides[j] : children[j]) + channel, count);
  }
  OSLO_INLINE void write_fine(const typename L::V* values) const {
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j) L::write(children[j] + channel, values[j], count);
  }
};

// Sorts the rows that two vectors hold, `rows` in each, into even and odd ones, and back.
template <class V>
class RowShuffle {
 public:
  RowShuffle(int rows, int channels) {
    constexpr int kCount = sizeof(V) / sizeof(V{}[0]);
    const int count = rows * channels;
    for (int i = 0; i < 2 * count; ++i) {
      const int odd = i / channels % 2, sorted = i / channels / 2 * channels + i % channels;
      unzip_[odd][sorted] = i / count * kCount + i % count;
      zip_[i / count][i % count] = odd * kCount + sorted;
    }
  }

  OSLO_INLINE void unzip(V& a, V& b) const { apply(unzip_, a, b); }
  OSLO_INLINE void zip(V& a, V& b) const { apply(zip_, a, b); }

 private:
  using Index = decltype(V{} < V{});

  static OSLO_INLINE void apply(const Index* lanes, V& a, V& b) {
    const V first = shuffle(a, b, lanes[0]);
    b = shuffle(a, b, lanes[1]), a = first;
  }

  Index unzip_[2] = {}, zip_[2] = {};
};

// All channels of as many adjacent families as fit in a vector. It needs no table, and dense rows.
template <class T, class L, bool kNested>
struct AdjacentFamilies {
  using V = typename L::V;
  static constexpr int present = 4;

  T *parent, *children;
  const T* guides;
  int64_t second_half;  // from the first two vectors of children to the last two
  int count;
  RowShuffle<V> rows;

  OSLO_INLINE T* coarse(int) const { return parent; }
  OSLO_INLINE void read_fine(bool guide, V* values) const {
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j) values[j] = L::read((guide ? guides : children) + offset(j), count);
    rows.unzip(values[0], values[1]), rows.unzip(values[2], values[3]);
    if (kNested) rows.unzip(values[0], values[2]), rows.unzip(values[1], values[3]);
  }
  OSLO_INLINE void write_fine(V* values) const {
    if (kNested) rows.zip(values[0], values[2]), rows.zip(values[1], values[3]);
    rows.zip(values[0], values[1]), rows.zip(values[2], values[3]);
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j) L::write(children + offset(j), values[j], count);
  }
  OSLO_INLINE void prefetch() const {
    OSLO_UNROLLED
    for (int j = 0; j < 4; ++j) __builtin_prefetch(children + offset(j) + kAhead<T>);
  }
  OSLO_INLINE int64_t offset(int j) const { return j / 2 * second_half + j % 2 * count; }
};

}  // namespace OSLO_ISA
}  // namespace oslo

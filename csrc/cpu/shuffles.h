// Moves lanes within and between vectors.
#pragma once

#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

// Lane i of the result is lane Choice::lane(i, lanes) of `a` followed by `b`.
template <class Choice, class V, int... kIndex>
OSLO_INLINE V shuffle(V a, V b, std::integer_sequence<int, kIndex...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Choice::lane(kIndex, sizeof...(kIndex))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Choice::lane(kIndex, sizeof...(kIndex))...});
#endif
}

template <class Choice, class V>
OSLO_INLINE V shuffle(V a, V b) {
  return shuffle<Choice>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// The same, with lanes that are chosen at run time.
template <class V>
OSLO_INLINE V shuffle(V a, V b, decltype(V{} < V{}) lanes) {
#ifdef __clang__
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
  const auto within = lanes & (kCount - 1);
  V of_a, of_b;  // clang makes one permutation of each
  OSLO_UNROLLED
  for (int i = 0; i < kCount; ++i) of_a[i] = a[within[i]], of_b[i] = b[within[i]];
  return lanes == within ? of_a : of_b;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

// The first or the second halves of two vectors, interleaved.
template <int kHalf>
struct Zip {
  static constexpr int lane(int i, int lanes) { return i % 2 * lanes + (kHalf * lanes + i) / 2; }
};

// The even or the odd lanes of two vectors.
template <int kOdd>
struct Unzip {
  static constexpr int lane(int i, int) { return 2 * i + kOdd; }
};

// Each lane's partner kDistance away.
template <int kDistance>
struct Across {
  static constexpr int lane(int i, int) { return i ^ kDistance; }
};

template <class V, int kDistance = sizeof(V) / sizeof(V{}[0]) / 2>
OSLO_INLINE auto lane_sum(V value) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    return lane_sum<V, kDistance / 2>(value + shuffle<Across<kDistance>>(value, value));
  }
}

// AVX2 is slow to move lanes between the halves of a vector. There, rounds of shuffles work on each
// half alone, and one more round exchanges halves.
template <class V>
constexpr bool kByHalves = kIsa == Backend::avx2 && sizeof(V) == 32;

template <class Choice>
struct InEachHalf {
  static constexpr int lane(int i, int lanes) {
    const int half = lanes / 2, chosen = Choice::lane(i % half, half);
    return chosen / half * lanes + i / half * half + chosen % half;
  }
};

// The first or the second halves of two vectors, one after the other.
template <int kHalf>
struct Halves {
  static constexpr int lane(int i, int lanes) {
    return 2 * i / lanes * lanes + kHalf * lanes / 2 + i % (lanes / 2);
  }
};

// One round: pairs of neighbours go to opposite halves of the list, or with kFromApart come from
// there.
template <class First, class Second, bool kFromApart, int kCount, class V>
OSLO_INLINE void shuffle_round(V* vectors) {
  V next[kCount];
  OSLO_UNROLLED
  for (int j = 0; j < kCount / 2; ++j) {
    const V a = vectors[kFromApart ? j : 2 * j],
            b = vectors[kFromApart ? j + kCount / 2 : 2 * j + 1];
    next[kFromApart ? 2 * j : j] = shuffle<First>(a, b);
    next[kFromApart ? 2 * j + 1 : j + kCount / 2] = shuffle<Second>(a, b);
  }
  OSLO_UNROLLED
  for (int j = 0; j < kCount; ++j) vectors[j] = next[j];
}

// Calls shuffle_round once for each bit of kCount.
template <class First, class Second, bool kFromApart, int kCount, class V>
OSLO_INLINE void shuffle_rounds(V* vectors) {
  OSLO_UNROLLED
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    shuffle_round<First, Second, kFromApart, kCount>(vectors);
  }
}

// Lane i of vector j becomes element i * kCount + j of them all. With as many vectors as lanes,
// this transposes.
template <int kCount, class V>
OSLO_INLINE void interleave(V (&vectors)[kCount]) {
  using First = InEachHalf<Zip<0>>;
  using Second = InEachHalf<Zip<1>>;
  if constexpr (!kByHalves<V> || kCount == 1) {
    shuffle_rounds<Zip<0>, Zip<1>, true, kCount>(vectors);
  } else if constexpr (kCount < sizeof(V) / sizeof(vectors[0][0])) {
    shuffle_rounds<First, Second, true, kCount>(vectors);
    shuffle_round<Halves<0>, Halves<1>, false, kCount>(vectors);
  } else {
    shuffle_rounds<First, Second, true, kCount / 2>(vectors);
    shuffle_rounds<First, Second, true, kCount / 2>(vectors + kCount / 2);
    OSLO_UNROLLED
    for (int j = 0; j < kCount / 2; ++j) {
      const V a = vectors[j], b = vectors[j + kCount / 2];
      vectors[j] = shuffle<Halves<0>>(a, b), vectors[j + kCount / 2] = shuffle<Halves<1>>(a, b);
    }
  }
}

// The reverse of `interleave`.
template <int kCount, class V>
OSLO_INLINE void deinterleave(V (&vectors)[kCount]) {
  if constexpr (!kByHalves<V> || kCount == 1) {
    shuffle_rounds<Unzip<0>, Unzip<1>, false, kCount>(vectors);
  } else if constexpr (kCount < sizeof(V) / sizeof(vectors[0][0])) {
    shuffle_round<Halves<0>, Halves<1>, true, kCount>(vectors);
    shuffle_rounds<InEachHalf<Unzip<0>>, InEachHalf<Unzip<1>>, false, kCount>(vectors);
  } else {
    interleave(vectors);
  }
}

// Lane j of the result is the sum of the lanes of vector j. Overwrites the vectors.
OSLO_INLINE Floats lane_sums(Floats (&vectors)[kLanes<float>]) {
  using Even = std::conditional_t<kByHalves<Floats>, InEachHalf<Unzip<0>>, Unzip<0>>;
  using Odd = std::conditional_t<kByHalves<Floats>, InEachHalf<Unzip<1>>, Unzip<1>>;
  OSLO_UNROLLED
  for (int round = 1; round <= __builtin_ctz(kLanes<float>) - kByHalves<Floats>; ++round) {
    OSLO_UNROLLED
    for (int j = 0; j < kLanes<float> >> round; ++j) {
      const Floats a = vectors[2 * j], b = vectors[2 * j + 1];
      vectors[j] = shuffle<Even>(a, b) + shuffle<Odd>(a, b);
    }
  }
  if (!kByHalves<Floats>) return vectors[0];
  return shuffle<Halves<0>>(vectors[0], vectors[1]) + shuffle<Halves<1>>(vectors[0], vectors[1]);
}

}  // namespace OSLO_ISA
}  // namespace oslo

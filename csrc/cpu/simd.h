// Vectors as wide as the instruction set's registers: 64, 32 or 16 bytes. They are GCC vector
// extensions, so arithmetic, comparisons, ?: and [] work on them, and a scalar operand is splatted.
#pragma once

#include <utility>

#include "common/backend.h"
#include "common/scalar.h"

#ifdef __AVX2__
// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define OSLO_INLINE inline __attribute__((always_inline))
#define OSLO_INLINE_LAMBDA __attribute__((always_inline))
#define OSLO_UNROLLED _Pragma("GCC unroll 36")
#define OSLO_ROLLED _Pragma("GCC unroll 1")

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kVectorBytes = kIsa == Backend::avx512 ? 64 : kIsa == Backend::avx2 ? 32 : 16;

// Lanes in the vector that elements of type T are computed in.
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Accumulator<T>);

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T>
using Vector = typename VectorOf<Accumulator<T>, kLanes<T>>::Type;
using Floats = Vector<float>;
using Ints = VectorOf<int32_t, kLanes<float>>::Type;

template <class A>
OSLO_INLINE Vector<A> splat(A value) {
  return value - Vector<A>{};
}

// Loads and stores need no alignment, and convert 16-bit elements.
template <class T>
OSLO_INLINE Vector<T> load(const T* from) {
  Vector<T> value;
  if constexpr (sizeof(T) > 2) {
    typedef Vector<T> Unaligned __attribute__((aligned(sizeof(T))));
    value = *reinterpret_cast<const Unaligned*>(from);
  } else {
#if defined(__AVX512F__)
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    value = std::is_same_v<T, Half> ? Floats(_mm512_cvtph_ps(bits))
                                    : Floats(Ints(_mm512_cvtepu16_epi32(bits)) << 16);
#elif defined(__AVX2__)
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    value = std::is_same_v<T, Half> ? Floats(_mm256_cvtph_ps(bits))
                                    : Floats(Ints(_mm256_cvtepu16_epi32(bits)) << 16);
#else
    float wide[kLanes<T>];
    OSLO_ROLLED
    for (int i = 0; i < kLanes<T>; ++i) wide[i] = widen(from[i]);
    value = load(wide);
#endif
  }
  return value;
}

template <class T>
OSLO_INLINE void store(T* to, Vector<T> value) {
  if constexpr (sizeof(T) > 2) {
    typedef Vector<T> Unaligned __attribute__((aligned(sizeof(T))));
    *reinterpret_cast<Unaligned*>(to) = value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    using Words = typename VectorOf<uint32_t, kLanes<T>>::Type;
    const Words bits = Words(value), rounded = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    const auto packed = __builtin_convertvector(value != value ? Words{} + 0x7fc0u : rounded,
                                                typename VectorOf<uint16_t, kLanes<T>>::Type);
    memcpy(to, &packed, sizeof(packed));
  } else {
#if defined(__AVX512F__)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(value, 0));
#elif defined(__AVX2__)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, 0));
#else
    OSLO_ROLLED
    for (int i = 0; i < kLanes<T>; ++i) to[i] = narrow<T>(value[i]);
#endif
  }
}

// Reads only the first `count` elements, from 0 to kLanes<T>. The other lanes are zero.
template <class T>
OSLO_INLINE Vector<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, from);
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 2) {
    const __m256i bits = _mm256_maskz_loadu_epi16(mask, from);
    return load(reinterpret_cast<const T*>(&bits));
  }
#else
  if (count == kLanes<T>) return load(from);
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count));
  }
#endif
  T part[kLanes<T>] = {};
  memcpy(part, from, count * sizeof(T));
  return load(part);
#endif
}

// Writes only the first `count` elements.
template <class T>
OSLO_INLINE void store(T* to, Vector<T> value, int count) {
  T part[kLanes<T>];
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, mask, value);
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, value);
  if constexpr (sizeof(T) == 2) {
    store(part, value);
    _mm256_mask_storeu_epi16(to, mask, bit_cast<__m256i>(part));
  }
#else
  if (count == kLanes<T>) return store(to, value);
  store(part, value);
  memcpy(to, part, count * sizeof(T));
#endif
}

// Copies `count` elements, converting them.
template <class To, class From>
OSLO_INLINE void convert(To* to, const From* from, int count) {
  int i = 0;
  for (; i + kLanes<To> <= count; i += kLanes<To>) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

// As `convert`, but fills the last vector with zeros.
template <class T>
OSLO_INLINE void widen_row(Accumulator<T>* to, const T* from, int count) {
  int i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i));
}

// Keeps a pointer that steps through an unrolled loop in one register. GCC would precompute its
// every value, and spill them.
template <class T>
OSLO_INLINE void hide_from_optimiser(T*& pointer) {
  asm("" : "+r"(pointer));
}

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

template <class V>
OSLO_INLINE auto lane_sum(V value) {
  OSLO_UNROLLED
  for (int round = 0; round < __builtin_ctz(sizeof(V) / sizeof(value[0])); ++round) {
    value = shuffle<Unzip<0>>(value, value) + shuffle<Unzip<1>>(value, value);
  }
  return value[0];
}

// Lane i of vector j goes to place i * kCount + j. With as many vectors as lanes, this transposes.
template <int kCount, class V>
OSLO_INLINE void interleave(V (&vectors)[kCount]) {
  OSLO_UNROLLED
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    V zipped[kCount];
    OSLO_UNROLLED
    for (int j = 0; j < kCount / 2; ++j) {
      zipped[2 * j] = shuffle<Zip<0>>(vectors[j], vectors[j + kCount / 2]);
      zipped[2 * j + 1] = shuffle<Zip<1>>(vectors[j], vectors[j + kCount / 2]);
    }
    OSLO_UNROLLED
    for (int j = 0; j < kCount; ++j) vectors[j] = zipped[j];
  }
}

}  // namespace OSLO_ISA
}  // namespace oslo

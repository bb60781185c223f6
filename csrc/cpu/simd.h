// Vectors as wide as the instruction set's registers: 64, 32 or 16 bytes. They are the vector
// extensions of GCC and clang, so arithmetic, comparisons, ?: and [] work on them, and a scalar
// operand is splatted.
#pragma once

#include <utility>

#include "common/backend.h"
#include "common/scalar.h"

#ifdef __AVX2__
// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define OSLO_INLINE inline __attribute__((always_inline))
#define OSLO_INLINE_LAMBDA __attribute__((always_inline))
#define OSLO_UNROLLED _Pragma("GCC unroll 36")
#define OSLO_ROLLED _Pragma("GCC unroll 1")

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kVectorBytes = kIsa == Backend::avx512 ? 64 : kIsa == Backend::avx2 ? 32 : 16;
constexpr int kVectorRegisters = kIsa == Backend::avx512 || kIsa == Backend::neon ? 32 : 16;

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
using Words = VectorOf<uint32_t, kLanes<float>>::Type;

template <class A>
OSLO_INLINE Vector<A> splat(A value) {
  return value - Vector<A>{};
}

// An unsigned integer of T's size.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// A vector's elements as memory holds them.
template <class T>
using Stored = typename VectorOf<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kLanes<T>>::Type;

template <class T>
OSLO_INLINE Vector<T> widened(Stored<T> bits) {
  if constexpr (sizeof(T) > 2) {
    return bits;
  } else {
    constexpr bool kHalf = std::is_same_v<T, Half>;
#if defined(__AVX512F__)
    if (kHalf) return _mm512_cvtph_ps(__m256i(bits));
    return Floats(Ints(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif defined(__AVX2__)
    if (kHalf) return _mm256_cvtph_ps(__m128i(bits));
    return Floats(Ints(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#elif defined(__aarch64__)
    if (kHalf) return Floats(vcvt_f32_f16(float16x4_t(bits)));
    return Floats(vshll_n_u16(uint16x4_t(bits), 16));
#else
    if (!kHalf) return Floats(__builtin_convertvector(bits, Ints) << 16);
    Floats value = {};
    OSLO_ROLLED
    for (int i = 0; i < kLanes<T>; ++i) value[i] = widen(T{bits[i]});
    return value;
#endif
  }
}

// In the low half of each word.
OSLO_INLINE Words bfloat16_bits(Floats value) {
  const Words bits = Words(value), rounded = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  return value != value ? Words{} + 0x7fc0u : rounded;
}

template <class T>
OSLO_INLINE Stored<T> narrowed(Vector<T> value) {
  if constexpr (sizeof(T) > 2) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const Words words = bfloat16_bits(value);
#if defined(__AVX512F__)
    return Stored<T>(_mm512_cvtepi32_epi16(__m512i(words)));
#elif defined(__aarch64__)
    return Stored<T>(vmovn_u32(uint32x4_t(words)));
#else
    return __builtin_convertvector(words, Stored<T>);
#endif
  } else {
#if defined(__AVX512F__)
    return Stored<T>(_mm512_cvtps_ph(value, 0));
#elif defined(__AVX2__)
    return Stored<T>(_mm256_cvtps_ph(value, 0));
#elif defined(__aarch64__)
    return Stored<T>(vcvt_f16_f32(float32x4_t(value)));
#else
    Stored<T> bits = {};
    OSLO_ROLLED
    for (int i = 0; i < kLanes<T>; ++i) bits[i] = narrow<T>(value[i]).bits;
    return bits;
#endif
  }
}

// Loads and stores need no alignment, and convert 16-bit elements.
template <class T>
OSLO_INLINE Vector<T> load(const T* from) {
  Stored<T> bits;
  memcpy(&bits, from, sizeof(bits));
  return widened<T>(bits);
}

template <class T>
OSLO_INLINE void store(T* to, Vector<T> value) {
  if constexpr (sizeof(T) > 2) {
    // Unlike memcpy, this tells the compiler that only elements of type T change.
    typedef Vector<T> Unaligned __attribute__((aligned(sizeof(T))));
    *reinterpret_cast<Unaligned*>(to) = value;
  } else {
    const Stored<T> bits = narrowed<T>(value);
    memcpy(static_cast<void*>(to), &bits, sizeof(bits));
  }
}

// Four bytes of any type, at any address.
typedef uint32_t AnyWord __attribute__((may_alias, aligned(1)));

#ifdef __AVX2__
// Fewer than 16 bytes, an even number, in the moves that make up that number.
OSLO_INLINE __m128i load_few_bytes(const char* from, int bytes) {
  uint64_t low = 0, rest = 0;
  uint32_t word = 0;
  uint16_t half = 0;
  if (bytes & 8) memcpy(&low, from, 8), from += 8;
  if (bytes & 2) memcpy(&half, from + (bytes & 4), 2), rest = half;
  if (bytes & 4) memcpy(&word, from, 4), rest = rest << 32 | word;
  return bytes & 8 ? _mm_set_epi64x(rest, low) : _mm_cvtsi64_si128(rest);
}

OSLO_INLINE void store_few_bytes(char* to, __m128i value, int bytes) {
  if (bytes & 8) _mm_storeu_si64(to, value), value = _mm_srli_si128(value, 8), to += 8;
  if (bytes & 4) _mm_storeu_si32(to, value), value = _mm_srli_si128(value, 4), to += 4;
  if (bytes & 2) _mm_storeu_si16(to, value);
}
#endif

// Reads only the first `bytes` bytes of a vector of any type. The others are zero.
template <class V>
OSLO_INLINE V load_bytes(const void* from, int bytes) {
#if defined(__AVX512F__)
  static_assert(sizeof(V) == 64 || sizeof(V) == 32);
  const uint64_t mask = bytes < 64 ? (uint64_t{1} << bytes) - 1 : ~uint64_t{0};
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(mask, from));
#else
  V value;
  if (__builtin_expect(bytes == sizeof(V), 1)) return memcpy(&value, from, sizeof(V)), value;
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const auto mask = __m256i(Ints{0, 4, 8, 12, 16, 20, 24, 28} < bytes);
    if (bytes % 4 == 0) return V(_mm256_maskload_ps(static_cast<const float*>(from), mask));
    const __m128i last = load_few_bytes(static_cast<const char*>(from) + (bytes & 16), bytes & 15);
    if (bytes < 16) return V(_mm256_zextsi128_si256(last));
    return V(_mm256_set_m128i(last, _mm_loadu_si128(static_cast<const __m128i*>(from))));
  } else if constexpr (sizeof(V) == 16) {
    return V(load_few_bytes(static_cast<const char*>(from), bytes));
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(V) == 16) {
    if (bytes % 4 == 0) {  // NEON has no masks, but loads single lanes
      const auto* const words = static_cast<const AnyWord*>(from);
      return V(Words{bytes > 0 ? words[0] : 0, bytes > 4 ? words[1] : 0, bytes > 8 ? words[2] : 0});
    }
  }
#endif
  V part = {};
  memcpy(&part, from, bytes);
  return part;
#endif
}

// Writes only the first `bytes` bytes.
template <class V>
OSLO_INLINE void store_bytes(void* to, V value, int bytes) {
#if defined(__AVX512F__)
  const uint64_t mask = bytes < 64 ? (uint64_t{1} << bytes) - 1 : ~uint64_t{0};
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi8(to, mask, __m512i(value));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi8(to, mask, __m256i(value));
#else
  if (__builtin_expect(bytes == sizeof(V), 1)) return void(memcpy(to, &value, sizeof(V)));
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    // A masked store takes AMD's processors several times as long.
    __m128i last = _mm256_castsi256_si128(__m256i(value));
    if (bytes & 16) {
      _mm_storeu_si128(static_cast<__m128i*>(to), last);
      last = _mm256_extracti128_si256(__m256i(value), 1);
    }
    return store_few_bytes(static_cast<char*>(to) + (bytes & 16), last, bytes);
  } else if constexpr (sizeof(V) == 16) {
    return store_few_bytes(static_cast<char*>(to), __m128i(value), bytes);
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(V) == 16) {
    if (bytes % 4 == 0) {
      auto* const words = static_cast<AnyWord*>(to);
      if (bytes > 0) words[0] = Words(value)[0];
      if (bytes > 4) words[1] = Words(value)[1];
      if (bytes > 8) words[2] = Words(value)[2];
      return;
    }
  }
#endif
  const V part = value;
  memcpy(to, &part, bytes);
#endif
}

// Reads only the first `count` elements, from 0 to kLanes<T>. The other lanes are zero.
template <class T>
OSLO_INLINE Vector<T> load(const T* from, int count) {
  return widened<T>(load_bytes<Stored<T>>(from, count * sizeof(T)));
}

// Writes only the first `count` elements.
template <class T>
OSLO_INLINE void store(T* to, Vector<T> value, int count) {
  store_bytes(to, narrowed<T>(value), count * sizeof(T));
}

// Calls visit(lane, count) for each vector of `channels`. For whole vectors the count is constant.
template <class T, class Visit>
OSLO_INLINE void for_each_vector(int channels, Visit&& visit) {
  int lane = 0;
  OSLO_ROLLED
  for (; lane + kLanes<T> <= channels; lane += kLanes<T>) visit(lane, kLanes<T>);
  if (lane < channels) visit(lane, channels - lane);
}

// Copies `count` elements, converting them.
template <class To, class From>
OSLO_INLINE void convert(To* to, const From* from, int count) {
  int i = 0;
  for (; i + kLanes<To> <= count; i += kLanes<To>) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

// Stops GCC from working out, ahead of a loop, more addresses from a pointer than registers hold.
template <class T>
OSLO_INLINE void hide_from_optimiser(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Stops GCC from loading a value again for each of its uses.
OSLO_INLINE void keep_in_register([[maybe_unused]] Floats& value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#endif
}

}  // namespace OSLO_ISA
}  // namespace oslo

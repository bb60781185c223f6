// The element types that kernels store, and their conversion to the type that kernels compute in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define OSLO_HD __host__ __device__ __forceinline__
#else
#define OSLO_HD inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define OSLO_UNROLL _Pragma("unroll")
#else
#define OSLO_UNROLL
#endif

namespace oslo {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Adjacent channels that move as one access. A GPU needs the alignment that this states.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Pack {
  T lane[kLanes];
};

template <class To, class From>
OSLO_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, class B>
OSLO_HD constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

OSLO_HD double widen(double value) { return value; }
OSLO_HD float widen(float value) { return value; }
OSLO_HD float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
OSLO_HD float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  // The product moves the exponent's bias from 15 to 127, for subnormal numbers too.
  const uint32_t magnitude = uint32_t{value.bits & 0x7fffu} << 13;
  const uint32_t finite = bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112f);
  const uint32_t wide = magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite;
  return bit_cast<float>(wide | uint32_t{value.bits & 0x8000u} << 16);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
OSLO_HD T narrow(Accumulator<T> value) {
  return value;
}

template <>
OSLO_HD BFloat16 narrow<BFloat16>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {uint16_t(value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
OSLO_HD Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // Floats near 0.5 are spaced as subnormal halves are, so the sum does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  const uint32_t overflow = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  const uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
  return {uint16_t((magnitude >= 143u << 23 ? overflow : finite) | (bits >> 16 & 0x8000u))};
#endif
}

}  // namespace oslo

// AVX512-BF16 multiplies two pairs of bfloat16 in each lane, and adds both products to a float.
// A pair travels in the bits of a float, the first of the two in the low half.
#pragma once

#include "common/conv.h"
#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

template <class T>
constexpr bool kCanPair = kIsa == Backend::avx512 && std::is_same_v<T, BFloat16>;

// Whether the direct kernels do. Intel's CPUs have the instruction too, but are slower with it.
inline bool multiplies_pairs([[maybe_unused]] Dtype dtype, [[maybe_unused]] const Weight& weight,
                             [[maybe_unused]] bool weight_grad) {
#ifdef __AVX512F__
  // A convolution reads pairs of channels in place. Its weight gradient must first pair pixels.
  const bool suits = weight_grad
                         ? weight.taps * weight.in_channels >= 16 && weight.out_channels > 16
                         : weight.in_channels % 2 == 0;
  return suits && dtype == Dtype::bfloat16 && __builtin_cpu_is("amd") &&
         __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// In assembly, so that the compiler uses the extension nowhere else.
template <class V>
OSLO_INLINE void add_pair_products(V& sums, V left, V right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
}

// As `narrowed`, but for values too small for a normal float, which become zero, as in the
// products.
template <class V>
OSLO_INLINE Stored<BFloat16> rounded_in_hardware(V value) {
  Stored<BFloat16> bits;
  asm("vcvtneps2bf16 %1, %0" : "=v"(bits) : "v"(value));
  return bits;
}

OSLO_INLINE float pair_at(const void* row, int64_t index) {
  float bits;
  memcpy(&bits, static_cast<const char*>(row) + index * sizeof(bits), sizeof(bits));
  return bits;
}

// Rounds a matrix to bfloat16, and joins rows 2k and 2k + 1 in row k. An odd row is joined to
// zeros.
inline void pair_rows(float* matrix, int64_t rows, int columns, int64_t stride) {
  for (int64_t row = 0; row < rows; row += 2) {
    for (int column = 0; column < columns; column += kLanes<float>) {
      const float* const from = matrix + row * stride + column;
      const Floats second = row + 1 < rows ? load(from + stride) : Floats{};
      store(matrix + row / 2 * stride + column,
            Floats(bfloat16_bits(load(from)) | bfloat16_bits(second) << 16));
    }
  }
}

}  // namespace OSLO_ISA
}  // namespace oslo

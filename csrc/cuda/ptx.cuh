// One wrapper for each PTX instruction that kernels use, from sm_80 on. The tests have a host twin.
// Shared memory is named by its 32-bit address.
#pragma once

#include "common/scalar.h"
#include "cuda/runtime.cuh"

// Kernels that need these instructions compile to nothing for older GPUs, and are not chosen there.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define OSLO_HAS_MMA 1
#else
#define OSLO_HAS_MMA 0
#endif

namespace oslo::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ uint2 load_shared_pair(uint32_t address) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

__device__ __forceinline__ uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// threadIdx.x, read anew. What is worked out from it then holds no register between two uses.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// One instruction, where the compiler would spend six.
__device__ __forceinline__ const char* row_address(const char* first, int row, int row_bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(row_bytes));
  return first;
}

// If `wanted`, starts to copy 16 bytes, or to write zeros without reading `source`.
__device__ __forceinline__ void copy_async(uint32_t address, const void* source,
                                           bool present = true, bool wanted = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::
          "r"(address),
      "l"(source), "r"(present ? 16 : 0), "r"(int(wanted))
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kStillPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Four 8x8 matrices of 16-bit elements, transposed. Lane 8m + r names row r of matrix m.
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&m)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row_address)
               : "memory");
}

// 2 ** x in one instruction: results too small to be normal numbers are zero.
__device__ __forceinline__ float exp2_flushed(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction, where a comparison and a choice are two.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// To the nearest. The forms differ on ties; the first is one instruction, and the second three.
// CUDA 12.0 compiles the first to more, and to spills.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION > 12000
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// Two 16-bit elements in one register.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// d (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8). T = float multiplies in TF32.
template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define OSLO_MMA(shape, type)                                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) OSLO_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, Half>) OSLO_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, BFloat16>) OSLO_MMA("m16n8k16", "bf16");
#undef OSLO_MMA
}

}  // namespace oslo::ptx

// One wrapper for each PTX instruction of sm_90a that kernels use. The tests have a host twin.
#pragma once

#include "cuda/ptx.cuh"

namespace oslo::ptx {

// An mbarrier is 8 bytes of shared memory. A phase ends after `arrivals`, and all expected bytes.
__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until the copy engine has moved the bytes.
__device__ __forceinline__ void copy_bulk(uint32_t address, const void* source, int bytes,
                                          uint32_t barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// Waits until the phase of this parity is over. On a new barrier, parity 1 is.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, int parity) {
  asm volatile(
      "{\n.reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders ordinary accesses to shared memory before those of the tensor cores and the copy engine.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Named barriers. Number 0 is __syncthreads'.
__device__ __forceinline__ void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The inverse of load_matrices_transposed.
__device__ __forceinline__ void store_matrices_transposed(uint32_t row_address,
                                                          const uint32_t (&m)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
      : "memory");
}

__device__ __forceinline__ uint16_t load_shared_half(uint32_t address) {
  uint16_t bits;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(bits) : "r"(address) : "memory");
  return bits;
}

// Stores to global memory under a predicate, where `if` would become a branch.
__device__ __forceinline__ void store_if(bool wanted, uint4* at, uint4 v) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int(wanted)),
      "l"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, float* at, float v) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int(wanted)),
      "l"(at), "f"(v)
      : "memory");
}

// a + b on pairs of 16-bit elements.
template <class T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// max(a, b) on such pairs. A NaN stays.
template <class T>
__device__ __forceinline__ uint32_t max_pairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across this point.
template <int kCount>
__device__ __forceinline__ void pin(float (&d)[kCount]) {
  OSLO_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// clang-format off
#define OSLO_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OSLO_NAMES_96 OSLO_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define OSLO_NAMES_128 OSLO_NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OSLO_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OSLO_SUMS_16(i) OSLO_SUMS_4(i), OSLO_SUMS_4(i + 4), OSLO_SUMS_4(i + 8), OSLO_SUMS_4(i + 12)
#define OSLO_SUMS_64 OSLO_SUMS_16(0), OSLO_SUMS_16(16), OSLO_SUMS_16(32), OSLO_SUMS_16(48)
#define OSLO_SUMS_96 OSLO_SUMS_64, OSLO_SUMS_16(64), OSLO_SUMS_16(80)
#define OSLO_SUMS_128 OSLO_SUMS_96, OSLO_SUMS_16(96), OSLO_SUMS_16(112)
#define OSLO_WGMMA(count, shape, type, adding, rest) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adding ", 0; wgmma.mma_async.sync.aligned." shape \
               ".f32." type "." type " {" OSLO_NAMES_##count "}, " rest ";}" \
               : OSLO_SUMS_##count : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransposed)))
#define OSLO_WGMMA_TYPES(count, n, ab, adding, flip) \
  if constexpr (kCount == count && std::is_same_v<T, float>) \
    OSLO_WGMMA(count, "m64n" n "k8", "tf32", adding, ab ", p, 1, 1"); \
  if constexpr (kCount == count && std::is_same_v<T, Half>) \
    OSLO_WGMMA(count, "m64n" n "k16", "f16", adding, ab ", p, 1, 1, " flip ", " flip); \
  if constexpr (kCount == count && std::is_same_v<T, BFloat16>) \
    OSLO_WGMMA(count, "m64n" n "k16", "bf16", adding, ab ", p, 1, 1, " flip ", " flip)
// clang-format on

// Starts d (64 x 2 kCount) += a b, 32 bytes deep, for a warpgroup. Both are in shared memory, with
// the depth along each 128-byte row or, if kTransposed, from row to row. Without `add`, d = a b.
template <class T, bool kTransposed, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool add = true) {
  static_assert(kCount == 64 || kCount == 96 || kCount == 128);
  static_assert(sizeof(T) == 2 || !kTransposed);
  OSLO_WGMMA_TYPES(64, "128", "%64, %65", "%66", "%67");
  OSLO_WGMMA_TYPES(96, "192", "%96, %97", "%98", "%99");
  OSLO_WGMMA_TYPES(128, "256", "%128, %129", "%130", "%131");
}

}  // namespace oslo::ptx

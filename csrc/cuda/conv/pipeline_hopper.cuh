// What the Hopper kernels share: rings of stages between loading and multiplying warps, and wgmma's
// description of an operand.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/ptx_hopper.cuh"

namespace oslo {

constexpr int kWarpgroup = 128;
constexpr int kMaxSharedBytes = 227 << 10;

// A thread's position in a ring. Each stage has two mbarriers, "full" and "empty".
struct Ring {
  static constexpr int kBytesPerStage = 16;

  uint32_t barriers;
  int stages;
  int stage = 0, parity = 0;

  __device__ __forceinline__ uint32_t full() const { return barriers + kBytesPerStage * stage; }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
  __device__ __forceinline__ void wait_until_full() const { ptx::wait_for_phase(full(), parity); }
  __device__ __forceinline__ void wait_until_empty() const {
    ptx::wait_for_phase(empty(), parity ^ 1);
  }

  __device__ __forceinline__ void init(int filling_arrivals, int emptying_arrivals) const {
    for (Ring ring = *this; ring.stage < stages; ++ring.stage) {
      ptx::init_barrier(ring.full(), filling_arrivals);
      ptx::init_barrier(ring.empty(), emptying_arrivals);
    }
  }

  __device__ __forceinline__ void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  __device__ __forceinline__ void skip(uint32_t count, const Divisor& by_stages) {
    uint32_t laps = stage + count;
    stage = by_stages.split(laps);
    parity ^= laps % 2;
  }
};

// Arrives once for the warp, unless `barrier` is 0.
__device__ __forceinline__ void release(uint32_t barrier) {
  if (barrier != 0 && threadIdx.x % 32 == 0) ptx::arrive(barrier);
}

// An operand made of swizzled cells, in runs of eight that start `run_cells` apart. A transposed
// operand wider than one chunk goes on `next_chunk_cells` further.
__device__ __forceinline__ uint64_t operand(uint32_t address, int run_cells,
                                            int next_chunk_cells = 1) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t(run_cells * kChunkPieces) << 32 |
         (uint32_t(next_chunk_cells * kChunkPieces) << 16 | (address & 0x3ffff) >> 4);
}

}  // namespace oslo

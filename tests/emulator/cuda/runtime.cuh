// The host twin of csrc/cuda/runtime.cuh, with the parts of CUDA C++ that kernels use.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstring>

#include "common/backend.h"
#include "machine.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using std::max;
using std::min;

inline void __syncthreads() { emulator::named_barrier(0, 0, true); }
inline void __syncwarp() {
  emulator::gather_warp(nullptr, [](void* const*) {});
}

template <class T>
T __ldg(const T* pointer) {
  return *pointer;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  struct Lane {
    T value;
    int source;
    T result;
  } own{value, source & 31, value};
  emulator::expect(mask == ~0u, "only whole warps can shuffle here");
  emulator::gather_warp(&own, [](void* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      auto* to = static_cast<Lane*>(lanes[lane]);
      if (!to) continue;
      emulator::expect(lanes[to->source], "a shuffle reads a lane that takes no part");
      to->result = static_cast<Lane*>(lanes[to->source])->value;
    }
  });
  return own.result;
}

inline bool __any_sync(unsigned mask, bool own) {
  emulator::expect(mask == ~0u, "only whole warps can vote here");
  emulator::gather_warp(&own, [](void* const* lanes) {
    const auto vote = [&](int lane) -> bool& { return *static_cast<bool*>(lanes[lane]); };
    bool any = false;
    for (int lane = 0; lane < 32; ++lane) any |= lanes[lane] && vote(lane);
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes[lane]) vote(lane) = any;
    }
  });
  return own;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, emulator::this_thread().index ^ bits);
}

namespace oslo {

// Few, so that small tests give each persistent block several items.
inline int multiprocessors(const Context&) { return 3; }

inline char* shared_memory() { return emulator::shared(emulator::kSharedStart, 0); }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
            const Context&, const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "kernel parameters are limited to 4 KB");
  emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
}

}  // namespace oslo

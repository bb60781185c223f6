// All that kernels use of the CUDA runtime. The tests have a host twin of this header.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "common/backend.h"

namespace oslo {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next launch does not report it again
  throw std::runtime_error(cudaGetErrorName(status) + std::string(": ") +
                           cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors(const Context& context) {
  return device_attribute(cudaDevAttrMultiProcessorCount, context.cuda_device);
}

// The block's shared memory, of the size given to `launch`.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
            const Context& context, const Arguments&... arguments) {
  if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0) return;
  if (shared_bytes > 48 << 10) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    int(shared_bytes)));
  }
  kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(context.stream)>>>(
      arguments...);
  check_cuda(cudaGetLastError());
}

}  // namespace oslo

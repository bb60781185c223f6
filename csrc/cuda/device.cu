// Selects a device, and says which kernels of this build it can run.
#include "common/tensor.h"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

__global__ void probe() {}

}  // namespace

CudaVersions cuda_versions() {
  CudaVersions versions{CUDART_VERSION, 0};
  cudaDriverGetVersion(&versions.driver);
  return versions;
}

void on_cuda_device(int device, const std::function<void()>& work) {
  require(device >= 0, "the CUDA kernels need tensors on a GPU");
  struct Restore {
    int previous, current;
    ~Restore() {
      if (previous != current) cudaSetDevice(previous);
    }
  } restore{device, device};
  check_cuda(cudaGetDevice(&restore.previous));
  if (restore.previous != device) check_cuda(cudaSetDevice(device));
  work();
}

std::vector<std::string> cuda_conv_kernels(int device) {
  // What counts is the code that the driver picked: a new GPU may be running sm_75's PTX.
  cudaFuncAttributes code{};
  on_cuda_device(device, [&] { check_cuda(cudaFuncGetAttributes(&code, probe)); });
  std::vector<std::string> kernels{"general"};
  if (code.ptxVersion >= 80) kernels.push_back("mma");
  if (OSLO_WITH_HOPPER && device_attribute(cudaDevAttrComputeCapabilityMajor, device) == 9) {
    kernels.push_back("hopper");
  }
  return kernels;
}

}  // namespace oslo

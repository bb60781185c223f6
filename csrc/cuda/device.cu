// Selects a device, and says which kernels of this build it can run.
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

__global__ void probe() {}

}  // namespace

void on_cuda_device(int device, const std::function<void()>& work) {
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

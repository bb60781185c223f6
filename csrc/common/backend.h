// How an op reaches its kernels. common/<op>.h holds a plain struct of arguments and the function
// that checks them; cpu/<op>.cpp and cuda/<op>.cu each specialise `run` for that struct.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace oslo {

enum class Backend { portable, avx2, avx512, neon, cuda };

struct Context {
  Backend backend;
  int threads;
  int cuda_device;
  void* stream;
  // Uninitialised memory from torch's allocator, on the op's device, valid until the op returns.
  // Call it from the op's own thread.
  std::function<void*(size_t bytes)> scratch;
};

template <Backend kBackend, class Args>
void run(const Args& args, const Context& context);

template <class Args>
inline constexpr bool kHasCudaKernel = true;

#ifdef OSLO_ISA
// Each file in cpu/ is compiled once for each instruction set. Its helpers therefore go in an
// unnamed namespace, or in `inline namespace OSLO_ISA`.
constexpr Backend kIsa = Backend::OSLO_ISA;
#endif

// setup.py writes the definition.
extern const struct BuildFacts {
  const char *source_digest, *cuda_architectures, *notes;
} kBuild;

// As 1000 major + 10 minor. The driver's is the newest CUDA that it can run, or 0 without one.
struct CudaVersions {
  int toolkit, driver;
};
CudaVersions cuda_versions();

// Runs `work` with `device` as the current CUDA device.
void on_cuda_device(int device, const std::function<void()>& work);

// The convolution kernels of this build that the device can run.
std::vector<std::string> cuda_conv_kernels(int device);

}  // namespace oslo

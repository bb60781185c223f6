// The Python module: one function for each op, which checks its tensors and runs one back end.
// With OSLO_EMULATED, the tests' build, the CUDA back end alone is present and takes CPU tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/backend.h"
#include "common/bilateral.h"
#include "common/conv.h"
#include "common/depthwise.h"
#include "common/dlpack.h"
#include "common/hierarchy.h"
#include "common/max_pool.h"
#include "common/point_taps.h"
#include "common/rearrange.h"
#include "common/regrid.h"
#include "common/resample.h"
#include "common/windows.h"

namespace py = pybind11;

namespace oslo {
namespace {

#ifdef OSLO_EMULATED
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// Widest first.
std::vector<Backend> usable_instruction_sets() {
  std::vector<Backend> usable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back(Backend::avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    usable.push_back(Backend::avx2);
  }
#endif
  usable.push_back(Backend::portable);
  return usable;
}

template <class Args>
void dispatch(const Args& args, const Context& context) {
#ifdef OSLO_CUDA_ARCHITECTURES
  if constexpr (kHasCudaKernel<Args>) {
    if (context.backend == Backend::cuda) {
      return on_cuda_device(context.cuda_device, [&] { run<Backend::cuda>(args, context); });
    }
  }
#endif
#ifndef OSLO_EMULATED
  const py::gil_scoped_release released;
#ifdef __x86_64__
  if (context.backend == Backend::avx512) return run<Backend::avx512>(args, context);
  if (context.backend == Backend::avx2) return run<Backend::avx2>(args, context);
#endif
  if (context.backend == Backend::portable) return run<Backend::portable>(args, context);
#endif
  require(false, "this back end was not built");
}

template <class Other>
void require_device(const Other&, int) {}

void require_device(const Tensor& tensor, int cuda_device) {
  require(tensor.cuda_device == cuda_device, "all tensors must be on one device");
}

void require_device(const std::optional<Tensor>& tensor, int cuda_device) {
  if (tensor) require_device(*tensor, cuda_device);
}

void require_device(const ConvPlan& plan, int cuda_device) {
  require(plan.cuda_device == cuda_device, "the plan is for another device");
}

template <class... Items>
void require_device(const std::tuple<Items...>& items, int cuda_device) {
  std::apply([&](const auto&... item) { (require_device(item, cuda_device), ...); }, items);
}

void require_device(const std::optional<SeamTables>& tables, int cuda_device) {
  if (tables) require_device(*tables, cuda_device);
}

// Defines name(backend, threads, cuda_device, stream, allocate, *parameters).
template <class Args, class... Parameters>
void define_op(py::module_& module, const char* name, Args (*checked)(Parameters...)) {
  module.def(name, [checked](int backend, int threads, int cuda_device, uintptr_t stream,
                             py::function allocate, Parameters... parameters) {
    require(kEmulated || (Backend(backend) == Backend::cuda) == (cuda_device >= 0),
            "the back end does not match the device");
    (require_device(parameters, cuda_device), ...);
    std::vector<py::object> allocations;
    const auto scratch = [&](size_t bytes) {
      const py::gil_scoped_acquire held;
      allocations.push_back(allocate(bytes));
      return tensor_of(allocations.back()).data;
    };
    dispatch(checked(parameters...),
             {Backend(backend), threads, cuda_device, reinterpret_cast<void*>(stream), scratch});
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  const char* const names[] = {"portable", "avx2", "avx512", "cuda"};
  py::dict backends;
  for (const Backend usable : usable_instruction_sets()) backends[names[int(usable)]] = int(usable);
#ifdef OSLO_CUDA_ARCHITECTURES
  backends[names[int(Backend::cuda)]] = int(Backend::cuda);
  module.attr("cuda_architectures") = OSLO_CUDA_ARCHITECTURES;
  module.def("cuda_conv_kernels", &cuda_conv_kernels);
#else
  module.attr("cuda_architectures") = "";
#endif
  module.attr("backends") = backends;

  py::class_<ConvPlan>(module, "ConvPlan", py::module_local())
      .def(py::init<const std::vector<PassTables>&, int64_t, int64_t>());

  define_op(module, "bilateral", &bilateral_args);
  define_op(module, "conv", &conv_args);
  define_op(module, "conv_weight_grad", &weight_grad_args);
  define_op(module, "depthwise", &depthwise_args);
  define_op(module, "depthwise_grad", &depthwise_grad_args);
  define_op(module, "hierarchy", &hierarchy_args);
  define_op(module, "max_pool", &max_pool_args);
  define_op(module, "reorder", &reorder_args);
  define_op(module, "transpose", &transpose_args);
  define_op(module, "windows", &windows_args);
  define_op(module, "windows_grad", &windows_grad_args);
  define_op(module, "resample", &resample_args);
  define_op(module, "regrid", &regrid_args);
  define_op(module, "point_taps", &point_taps_args);
}

}  // namespace oslo

// The Python module: one function for each op, which checks its tensors and runs one back end.
// The build defines OSLO_WITH_CUDA, and OSLO_INSTRUCTION_SETS as a list of `Backend`s.
#include <omp.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/backend.h"
#include "common/bilateral.h"
#include "common/conv.h"
#include "common/cpu_choice.h"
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

bool cpu_can_run([[maybe_unused]] Backend backend) {
#ifdef __x86_64__
  if (backend == Backend::avx512) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
  if (backend == Backend::avx2) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }
#endif
  return true;
}

template <Backend... kBuilt, class Args>
void run_on_cpu([[maybe_unused]] const Args& args, const Context& context) {
  require(context.cuda_device < 0, "the CPU kernels need tensors on the CPU");
#ifdef KMP_VERSION_MAJOR
  kmp_set_blocktime(0);  // clang's OpenMP threads are not torch's, and must not spin beside them
#endif
  const py::gil_scoped_release released;
  require(((context.backend == kBuilt && (run<kBuilt>(args, context), true)) || ...),
          "this back end was not built");
}

template <class Args>
void dispatch(const Args& args, const Context& context) {
  if constexpr (OSLO_WITH_CUDA && kHasCudaKernel<Args>) {
    if (context.backend == Backend::cuda) {
      return on_cuda_device(context.cuda_device, [&] { run<Backend::cuda>(args, context); });
    }
  }
  run_on_cpu<OSLO_INSTRUCTION_SETS>(args, context);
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

template <class... Items>
void require_device(const std::optional<std::tuple<Items...>>& tables, int cuda_device) {
  if (tables) require_device(*tables, cuda_device);
}

// Defines name(backend, threads, cuda_device, stream, allocate, *parameters).
template <class Args, class... Parameters>
void define_op(py::module_& module, const char* name, Args (*checked)(Parameters...)) {
  module.def(name, [checked](int backend, int threads, int cuda_device, uintptr_t stream,
                             py::function allocate, Parameters... parameters) {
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
  const char* const names[] = {"portable", "avx2", "avx512", "neon", "cuda"};
  py::dict backends;
  for (const Backend built : std::vector<Backend>{OSLO_INSTRUCTION_SETS}) {
    if (cpu_can_run(built)) backends[names[int(built)]] = int(built);
  }
#if OSLO_WITH_CUDA
  backends[names[int(Backend::cuda)]] = int(Backend::cuda);
  module.def("cuda_conv_kernels", &cuda_conv_kernels);
  module.def("cuda_versions", [] {
    const CudaVersions versions = cuda_versions();
    return std::pair(versions.toolkit, versions.driver);
  });
#endif
  module.attr("source_digest") = kBuild.source_digest;
  module.attr("cuda_architectures") = kBuild.cuda_architectures;
  module.attr("build_notes") = kBuild.notes;
  module.attr("backends") = backends;

  module.def("last_cpu_choice", [] {
    const char* const kernels[] = {"direct", "thin", "winograd"};
    const CpuChoice& last = last_cpu_choice;
    return std::tuple(kernels[int(last.kernel)], last.paired, last.steps);
  });

  py::class_<ConvPlan>(module, "ConvPlan", py::module_local())
      .def(py::init<const std::vector<PassTables>&, int64_t, int64_t>());

  define_op(module, "bilateral", &bilateral_args);
  define_op(module, "bilateral_spans", &spans_args);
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

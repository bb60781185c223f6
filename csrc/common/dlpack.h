// Reads a torch tensor through DLPack's C exchange table, which copies nothing and links nothing.
// The tensor is only borrowed: Python must keep it for as long as a kernel or a plan reads it.
#pragma once

#include <pybind11/pybind11.h>

#include "common/tensor.h"

namespace oslo {

// DLPack's DLTensor.
struct DlpackTensor {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// The start of DLPack's DLPackExchangeAPI, in major version 1.
struct DlpackExchange {
  uint32_t major, minor;
  const void *previous, *unused[3];
  int (*borrow)(void* object, DlpackTensor* into);
};

struct TensorClass {
  PyTypeObject* type;
  const DlpackExchange* exchange;
};

inline const TensorClass& torch_tensor_class() {
  static TensorClass found{};
  if (found.type) return found;
  pybind11::object type = pybind11::module_::import("torch").attr("Tensor");
  const pybind11::capsule table = type.attr("__dlpack_c_exchange_api__");
  const auto* exchange = table.get_pointer<DlpackExchange>();
  while (exchange && exchange->major > 1) {
    exchange = static_cast<const DlpackExchange*>(exchange->previous);
  }
  require(exchange && exchange->borrow, "this torch cannot lend its tensors through DLPack 1");
  return found = {reinterpret_cast<PyTypeObject*>(type.release().ptr()), exchange};
}

inline Dtype dtype_of(const DlpackTensor& tensor) {
  enum : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6 };
  const auto is = [&](uint8_t code, int bits) {
    return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
  };
  if (is(kFloat, 32)) return Dtype::float32;
  if (is(kBfloat, 16)) return Dtype::bfloat16;
  if (is(kFloat, 16)) return Dtype::float16;
  if (is(kFloat, 64)) return Dtype::float64;
  if (is(kInt, 32)) return Dtype::int32;
  if (is(kUnsigned, 16)) return Dtype::uint16;
  require(is(kUnsigned, 8) || is(kBool, 8), "no kernel takes this dtype");
  return Dtype::uint8;
}

inline Tensor tensor_of(pybind11::handle object) {
  enum { kCpu = 1, kCuda = 2, kPinned = 3 };
  DlpackTensor from{};
  if (torch_tensor_class().exchange->borrow(object.ptr(), &from)) {
    throw pybind11::error_already_set();
  }
  require(from.device_type == kCpu || from.device_type == kCuda || from.device_type == kPinned,
          "kernels run on the CPU and on CUDA devices");
  require(from.rank <= Tensor::kMaxRank, "a tensor has too many dimensions");
  Tensor tensor{};
  tensor.data = static_cast<char*>(from.data) + from.byte_offset;
  tensor.dtype = dtype_of(from);
  tensor.cuda_device = from.device_type == kCuda ? from.device_id : -1;
  tensor.rank = from.rank;
  int64_t dense_stride = 1;
  for (int axis = from.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = from.shape[axis];
    tensor.strides[axis] = from.strides ? from.strides[axis] : dense_stride;
    dense_stride *= from.shape[axis];
  }
  return tensor;
}

}  // namespace oslo

template <>
struct pybind11::detail::type_caster<oslo::Tensor> {
  PYBIND11_TYPE_CASTER(oslo::Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    if (!PyObject_TypeCheck(source.ptr(), oslo::torch_tensor_class().type)) return false;
    value = oslo::tensor_of(source);
    return true;
  }
};

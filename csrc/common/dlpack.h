// Reads the capsule that torch.utils.dlpack.to_dlpack returns. The capsule is only borrowed, so it
// keeps the tensor alive and can be passed again.
#pragma once

#include <pybind11/pybind11.h>

#include "common/tensor.h"

namespace oslo {

// The first member of DLPack's DLManagedTensor.
struct DlpackTensor {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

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

inline Tensor tensor_of(pybind11::handle capsule) {
  enum { kCpu = 1, kCuda = 2, kPinned = 3 };
  const auto* from = static_cast<DlpackTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!from) throw pybind11::error_already_set();
  require(from->device_type == kCpu || from->device_type == kCuda || from->device_type == kPinned,
          "kernels run on the CPU and on CUDA devices");
  require(from->rank <= Tensor::kMaxRank, "a tensor has too many dimensions");
  Tensor tensor{};
  tensor.data = static_cast<char*>(from->data) + from->byte_offset;
  tensor.dtype = dtype_of(*from);
  tensor.cuda_device = from->device_type == kCuda ? from->device_id : -1;
  tensor.rank = from->rank;
  int64_t dense_stride = 1;
  for (int axis = from->rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = from->shape[axis];
    tensor.strides[axis] = from->strides ? from->strides[axis] : dense_stride;
    dense_stride *= from->shape[axis];
  }
  return tensor;
}

}  // namespace oslo

template <>
struct pybind11::detail::type_caster<oslo::Tensor> {
  PYBIND11_TYPE_CASTER(oslo::Tensor, const_name("dltensor"));

  bool load(handle source, bool) {
    if (!PyCapsule_CheckExact(source.ptr())) return false;
    value = oslo::tensor_of(source);
    return true;
  }
};

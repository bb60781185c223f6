// A borrowed view of a torch tensor, and the checks that turn one into what a kernel reads.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "common/scalar.h"

namespace oslo {

enum class Dtype { float64, float32, bfloat16, float16, int32, uint16, uint8 };

// Becomes a ValueError. Users meet Python's checks first; these keep kernels inside their memory.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(std::string("oslo_ext: ") + message);
}

// Calls `function` with a value of the floating type that `dtype` names.
template <class Function>
void visit_floating(Dtype dtype, Function&& function) {
  switch (dtype) {
    case Dtype::float64:
      return function(double{});
    case Dtype::float32:
      return function(float{});
    case Dtype::bfloat16:
      return function(BFloat16{});
    case Dtype::float16:
      return function(Half{});
    default:
      require(false, "expected a floating-point tensor");
  }
}

struct Tensor {
  static constexpr int kMaxRank = 5;
  static constexpr int64_t kAny = -1;

  void* data;
  Dtype dtype;
  int cuda_device;  // -1 on the CPU
  int rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];  // in elements

  bool has_shape(std::initializer_list<int64_t> expected) const {
    if (rank != int(expected.size())) return false;
    const int64_t* size = shape;
    for (const int64_t wanted : expected) {
      if (wanted != kAny && wanted != *size) return false;
      ++size;
    }
    return true;
  }

  bool is_contiguous() const {
    int64_t step = 1;
    bool dense = true;
    for (int axis = rank - 1; axis >= 0; --axis) {
      dense &= shape[axis] == 1 || strides[axis] == step;
      step *= shape[axis];
    }
    return dense || step == 0;
  }
};

// A spherical signal in pixel-major memory: one row of adjacent channels for each pixel.
struct Rows {
  void* data;  // null for an optional signal that is absent
  int64_t batch_stride, row_stride;
  int batch, channels, rows;

  template <class T>
  OSLO_HD T* row(int sample, int index) const {
    return static_cast<T*>(data) + sample * batch_stride + index * row_stride;
  }

  // Whether every row starts and ends on a multiple of `elements` elements in memory.
  template <class T>
  bool is_aligned(int elements) const {
    return reinterpret_cast<uintptr_t>(data) % (elements * sizeof(T)) == 0 &&
           batch_stride % elements == 0 && row_stride % elements == 0 && channels % elements == 0;
  }
};

// Takes a (batch, channels, pixels) tensor.
inline Rows rows_of(const Tensor& tensor, Dtype dtype) {
  require(tensor.rank == 3 && tensor.dtype == dtype, "a signal has the wrong rank or dtype");
  const int64_t batch = tensor.shape[0], channels = tensor.shape[1], rows = tensor.shape[2];
  require(batch <= INT32_MAX && channels <= INT32_MAX && rows <= INT32_MAX, "a signal is too long");
  require(channels == 1 || tensor.strides[1] == 1, "a signal must be pixel-major");
  return {tensor.data,
          batch == 1 ? 0 : tensor.strides[0],
          rows == 1 ? 0 : tensor.strides[2],
          int(batch),
          int(channels),
          int(rows)};
}

}  // namespace oslo

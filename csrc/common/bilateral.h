// The bilateral filter: its arguments, and the checks that make them from tensors.
#pragma once

#include <optional>

#include "common/tensor.h"

namespace oslo {

// A (batch, channels, height, width) tensor with any strides. One that is absent has no channels.
struct Image {
  void* data;
  int64_t batch_stride, channel_stride, row_stride, column_stride;
  int batch, channels;

  template <class T>
  OSLO_HD T* row(int sample, int channel, int y) const {
    return static_cast<T*>(data) + sample * batch_stride + channel * channel_stride +
           y * row_stride;
  }
};

struct BilateralArgs {
  Dtype dtype;
  int height, width;
  Image x, guide, mask;
  // On the sphere, each pixel's place in space, in units of the mean pixel size. Sample n uses
  // places[n % places.batch]. In the plane, distance comes from the pixels' indices.
  Image places;
  double pixel_angle;
  int reach_y, reach_x;  // the rectangle that holds the window
  double radius_squared;
  double sigma_space, sigma_range;
  const void* sigmas;  // both, on the device; null if the numbers above hold
  Image out, total;    // the result, and each pixel's sum of weights, which the gradients need

  bool backward;
  Image grad, grad_x, grad_guide;
  Image grad_sigmas;  // each pixel's share of the two
};

inline Image image_of(const std::optional<Tensor>& tensor, Dtype dtype, const Tensor& like,
                      int64_t batch, int64_t channels) {
  if (!tensor) return {};
  require(
      tensor->dtype == dtype && tensor->has_shape({batch, channels, like.shape[2], like.shape[3]}),
      "an image has the wrong shape or dtype");
  for (int axis = 0; axis < 4; ++axis) {
    require(tensor->shape[axis] >= 1 && tensor->shape[axis] < 1 << 30, "an image's size is wrong");
  }
  const int64_t* strides = tensor->strides;
  return {tensor->data,          strides[0],           strides[1], strides[2], strides[3],
          int(tensor->shape[0]), int(tensor->shape[1])};
}

inline BilateralArgs bilateral_args(Tensor x, std::optional<Tensor> guide,
                                    std::optional<Tensor> mask, std::optional<Tensor> places,
                                    std::optional<Tensor> sigmas, double sigma_space,
                                    double sigma_range, int64_t reach, double radius_squared,
                                    double pixel_angle, Tensor out, std::optional<Tensor> total,
                                    std::optional<Tensor> grad, std::optional<Tensor> grad_x,
                                    std::optional<Tensor> grad_guide,
                                    std::optional<Tensor> grad_sigmas) {
  constexpr int64_t kAny = Tensor::kAny;
  const Dtype dtype = x.dtype;
  require(x.rank == 4 && (dtype == Dtype::float32 || dtype == Dtype::float64),
          "expected a batch of float32 or float64 images");
  require(reach >= 0 && radius_squared >= 0, "the window is empty");
  require(!sigmas || (sigmas->dtype == dtype && sigmas->has_shape({2}) && sigmas->is_contiguous()),
          "expected two sigmas");
  require(!grad || (total && grad_x && grad_sigmas && bool(guide) == bool(grad_guide)),
          "the gradients lack a tensor");
  const int64_t batch = x.shape[0], channels = x.shape[1];
  const Image guide_image = image_of(guide, dtype, x, batch, kAny);
  return {dtype,
          int(x.shape[2]),
          int(x.shape[3]),
          image_of(x, dtype, x, batch, channels),
          guide_image,
          image_of(mask, Dtype::uint8, x, batch, 1),
          image_of(places, dtype, x, kAny, 3),
          pixel_angle,
          int(reach < x.shape[2] ? reach : x.shape[2] - 1),
          int(reach < x.shape[3] ? reach : x.shape[3] - 1),
          radius_squared,
          sigma_space,
          sigma_range,
          sigmas ? sigmas->data : nullptr,
          image_of(out, dtype, x, batch, channels),
          image_of(total, dtype, x, batch, 1),
          bool(grad),
          image_of(grad, dtype, x, batch, channels),
          image_of(grad_x, dtype, x, batch, channels),
          image_of(grad_guide, dtype, x, batch, guide_image.channels),
          image_of(grad_sigmas, dtype, x, batch, 2)};
}

}  // namespace oslo

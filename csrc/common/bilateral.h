// The bilateral filter: its arguments, and the checks that make them from tensors.
#pragma once

#include <algorithm>
#include <optional>
#include <tuple>

#include "common/backend.h"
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

// For each block of a sphere's tiles, a span gives the first and last dx worth visiting at each dy.
constexpr int kSpanColumns = 16, kSpanRows = 8;

// The sphere as square images, each inside a halo of `border` cells, which coordinates from -border
// on reach. A signal is then an Image of one row, and sample n is tile n % count of its sample
// n / count.
struct SphereTiles {
  int count, border;  // no tiles in the plane
  Image sources;      // int32: each cell's column in a signal, or -1
  Image targets;      // the same for results, without the halo
  Image positions;    // three channels: where a cell is in space, in mean pixel sizes
  double pixel_angle;
  const int32_t* spans;  // (count, blocks down, blocks across, 2 reach + 1, 2), or null
};

struct BilateralArgs {
  Dtype dtype;
  int samples, height, width;
  Image x, guide, mask;
  SphereTiles sphere;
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

// Sources, targets, positions, the mean pixel size in radians, and spans.
using SphereTables = std::tuple<Tensor, Tensor, Tensor, double, std::optional<Tensor>>;

inline int32_t* spans_of(const Tensor& spans, int64_t count, int height, int width, int reach) {
  require(spans.dtype == Dtype::int32 && spans.is_contiguous() &&
              spans.has_shape({count, ceil_div(height, kSpanRows), ceil_div(width, kSpanColumns),
                               2 * reach + 1, 2}),
          "the spans are malformed");
  return static_cast<int32_t*>(spans.data);
}

inline Image inside_border(Image image, int border, int element_bytes) {
  image.data = static_cast<char*>(image.data) +
               border * (image.row_stride + image.column_stride) * element_bytes;
  return image;
}

inline void lay_out_sphere(BilateralArgs& args, const SphereTables& tables, int64_t reach) {
  const auto& [sources, targets, positions, pixel_angle, spans] = tables;
  require(sources.rank == 4 && targets.rank == 4 && sources.is_contiguous() &&
              targets.is_contiguous() && args.height == 1,
          "the sphere's tables are malformed");
  const int64_t count = sources.shape[0], border = (sources.shape[2] - targets.shape[2]) / 2;
  require(border >= 0 && sources.shape[3] == targets.shape[3] + 2 * border,
          "the sphere's halo is malformed");
  require(count * args.samples <= INT32_MAX, "the batch is too large");
  args.samples *= int(count);
  args.height = int(targets.shape[2]);
  args.width = int(targets.shape[3]);
  const int position_bytes = args.dtype == Dtype::float64 ? 8 : 4;
  args.sphere = {
      int(count),
      int(border),
      inside_border(image_of(sources, Dtype::int32, sources, count, 1), border, 4),
      image_of(targets, Dtype::int32, targets, count, 1),
      inside_border(image_of(positions, args.dtype, sources, count, 3), border, position_bytes),
      pixel_angle,
      spans ? spans_of(*spans, count, args.height, args.width, reach) : nullptr};
  require(!spans || reach == border, "spans need a halo as wide as the window");
}

inline BilateralArgs bilateral_args(Tensor x, std::optional<Tensor> guide,
                                    std::optional<Tensor> mask, std::optional<Tensor> sigmas,
                                    std::optional<SphereTables> sphere, double sigma_space,
                                    double sigma_range, int64_t reach, double radius_squared,
                                    Tensor out, std::optional<Tensor> total,
                                    std::optional<Tensor> grad, std::optional<Tensor> grad_x,
                                    std::optional<Tensor> grad_guide,
                                    std::optional<Tensor> grad_sigmas) {
  const Dtype dtype = x.dtype;
  require(x.rank == 4 && (dtype == Dtype::float32 || dtype == Dtype::float64),
          "expected a batch of float32 or float64 images");
  require(reach >= 0 && radius_squared >= 0, "the window is empty");
  require(!sigmas || (sigmas->dtype == dtype && sigmas->has_shape({2}) && sigmas->is_contiguous()),
          "expected two sigmas");
  require(!grad || (total && grad_x && grad_sigmas && bool(guide) == bool(grad_guide)),
          "the gradients lack a tensor");
  const int64_t batch = x.shape[0], channels = x.shape[1];
  const Image guide_image = image_of(guide, dtype, x, batch, Tensor::kAny);
  BilateralArgs args{dtype,
                     int(batch),
                     int(x.shape[2]),
                     int(x.shape[3]),
                     image_of(x, dtype, x, batch, channels),
                     guide_image,
                     image_of(mask, Dtype::uint8, x, batch, 1),
                     {},
                     0,
                     0,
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
  if (sphere) lay_out_sphere(args, *sphere, reach);
  args.reach_y = int(std::min<int64_t>(reach, args.height + args.sphere.border - 1));
  args.reach_x = int(std::min<int64_t>(reach, args.width + args.sphere.border - 1));
  return args;
}

// Finds the spans outside which no two cells are within the radius.
struct SpansArgs {
  Image positions;  // float32, NaN where a cell has no pixel
  int side, reach;
  float radius_squared;
  int32_t* spans;
};

template <>
inline constexpr bool kHasCudaKernel<SpansArgs> = false;

inline SpansArgs spans_args(Tensor positions, int reach, double radius_squared, Tensor spans) {
  require(positions.rank == 4 && positions.is_contiguous() &&
              positions.shape[2] == positions.shape[3] && reach >= 0 &&
              positions.shape[2] >= 2 * reach + kSpanColumns,
          "the positions are malformed");
  const Image image = image_of(positions, Dtype::float32, positions, Tensor::kAny, 3);
  const int side = int(positions.shape[2]) - 2 * reach;
  return {inside_border(image, reach, 4), side, reach, float(radius_squared),
          spans_of(spans, image.batch, side, side, reach)};
}

}  // namespace oslo

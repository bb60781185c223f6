// Gathers a patch's 6 x 6 window and transforms it, one vector of channels at a time. Whole vectors
// of float32 are read in place; other rows are first widened and padded in a small buffer.
#include "cpu/conv_winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kStep = kLanes<float>;

// Returns the sum of the squares of the values.
OSLO_INLINE Floats transform_window(const float* const* rows, int64_t channel, float* to,
                                    int64_t stride) {
  Floats squares[2] = {};
  hide_from_optimiser(rows);
  transform<InputsToPoints>(
      [&](int y, int x) OSLO_INLINE_LAMBDA {
        const Floats value = load(rows[y * kSpan + x] + channel);
        squares[y % 2] += value * value;
        return value;
      },
      PointWriter{to, stride});
  return squares[0] + squares[1];
}

}  // namespace

InputTransform::InputTransform(const Pass& pass, const Rows& x, Dtype dtype,
                               const InputLayout& layout)
    : pass_(pass),
      x_(x),
      dtype_(dtype),
      layout_(layout),
      padded_(round_up(layout.channels, kStep)),
      rows_((1 + kPoints) * padded_ / kStep) {}

bool InputTransform::operator()(const Patch& patch, float* points, int slot) {
  const int channels = layout_.channels, depth = layout_.depth;
  float* const zeros = reinterpret_cast<float*>(rows_.data());
  Floats squares = {};
  for (int p = 0; p < pass_.source_planes; ++p) {
    const int32_t* const cells = patch.sources(pass_, p);
    const float* rows[kPoints];
    const RowAddresses addresses(x_, dtype_, patch.sample, zeros);
    for (int y = 0; y < kSpan; ++y) {
      addresses.write<4>(cells + y * kHaloWidth, rows + y * kSpan);
      addresses.write<2>(cells + y * kHaloWidth + 4, rows + y * kSpan + 4);
    }
    if (dtype_ != Dtype::float32 || channels != padded_) {
      visit_narrow(dtype_, [&](auto element) {
        const int padded = padded_;
        for (int n = 0; n < kPoints; ++n) {
          if (rows[n] == zeros) continue;
          float* const wide = zeros + (1 + n) * padded;
          widen_row(wide, reinterpret_cast<const decltype(element)*>(rows[n]), channels);
          rows[n] = wide;
        }
      });
    }
    for (int chunk = 0; chunk < layout_.chunks; ++chunk) {
      float* to = points + layout_.offset(p, chunk) + slot * depth;
      const Range range = layout_.chunk(chunk);
      for (int64_t channel = range.begin; channel < range.end; channel += kStep, to += kStep) {
        squares += transform_window(rows, channel, to, layout_.stride);
      }
    }
  }
  return is_tame(squares);
}

}  // namespace OSLO_ISA
}  // namespace oslo

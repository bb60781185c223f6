// Gathers a patch's 6 x 6 window in place and transforms it, one vector of channels at a time.
#include "cpu/conv_winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kStep = kLanes<float>;

// Returns the sum of the squares of the values.
template <class T, bool kWhole>
__attribute__((noinline)) Floats transform_window(const void* const* rows, int64_t channel,
                                                  int count, float* to, int64_t stride) {
  Floats squares[2] = {};
  transform<InputsToPoints>(
      [&](int y, int x) OSLO_INLINE_LAMBDA {
        const T* const from = static_cast<const T*>(rows[y * kSpan + x]) + channel;
        const Floats value = kWhole ? load(from) : load(from, count);
        squares[y % 2] += value * value;
        return value;
      },
      PointWriter{to, stride});
  return squares[0] + squares[1];
}

}  // namespace

InputTransform::InputTransform(const Pass& pass, const Rows& x, Dtype dtype,
                               const InputLayout& layout)
    : pass_(pass), x_(x), dtype_(dtype), layout_(layout), zeros_(layout.channels) {}

bool InputTransform::operator()(const Patch& patch, float* points, int slot) {
  Floats squares = {};
  for (int p = 0; p < pass_.source_planes; ++p) {
    const int32_t* const cells = patch.sources(pass_, p);
    const void* rows[kPoints];
    const RowAddresses addresses(x_, dtype_, patch.sample, zeros_.data());
    for (int y = 0; y < kSpan; ++y) {
      addresses.write<4>(cells + y * kHaloWidth, rows + y * kSpan);
      addresses.write<2>(cells + y * kHaloWidth + 4, rows + y * kSpan + 4);
    }
    visit_narrow(dtype_, [&](auto element) {
      using T = decltype(element);
      for (int chunk = 0; chunk < layout_.chunks; ++chunk) {
        float* to = points + layout_.offset(p, chunk) + slot * layout_.depth;
        const Range range = layout_.chunk(chunk);
        for (int64_t channel = range.begin; channel < range.end; channel += kStep, to += kStep) {
          const int count = std::min<int>(kStep, range.end - channel);
          const auto window =
              count == kStep ? transform_window<T, true> : transform_window<T, false>;
          squares += window(rows, channel, count, to, layout_.stride);
        }
      }
    });
  }
  return is_tame(squares);
}

}  // namespace OSLO_ISA
}  // namespace oslo

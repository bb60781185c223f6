// Gathers a square's 6 x 6 window in place and transforms it, one vector of channels at a time.
#include "cpu/conv/winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kStep = kLanes<float>;

// The largest ratio of an even window's energy to that of any of its quarters.
constexpr float kMostUneven = 1e3f;

// Adds each value, squared, to the `energy` of its 3 x 3 quarter of the window.
template <class T, bool kWhole>
__attribute__((noinline)) void transform_window(const void* const* rows, int64_t channel, int count,
                                                float* to, int64_t stride,
                                                Floats* __restrict energy) {
  transform<InputsToPoints>(
      [&](int y, int x) OSLO_INLINE_LAMBDA {
        const T* const from = static_cast<const T*>(rows[y * kSpan + x]) + channel;
        const Floats value = kWhole ? load(from) : load(from, count);
        energy[y / 3 * 2 + x / 3] += value * value;
        return value;
      },
      PointWriter{to, stride});
}

bool is_absent(const int32_t* cells, int quarter) {
  const int32_t* const first = cells + quarter / 2 * 3 * kHaloWidth + quarter % 2 * 3;
  int32_t signs = -1;
  for (int n = 0; n < 9; ++n) signs &= first[n / 3 * kHaloWidth + n % 3];
  return signs < 0;
}

// A quarter that has no pixels is not compared. One that is left alone could hide anything.
OSLO_INLINE Values kind_of(const Floats* energy, const int32_t* cells) {
  float sums[4];
  for (int quarter = 0; quarter < 4; ++quarter) sums[quarter] = lane_sum(energy[quarter]);
  const float all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  if (!is_tame(all)) return Values::too_large;
  for (int quarter = 0, absent = 0; quarter < 4; ++quarter) {
    if (all <= kMostUneven * sums[quarter]) continue;
    if (!is_absent(cells, quarter) || ++absent == 3) return Values::uneven;
  }
  return Values::even;
}

}  // namespace

InputTransform::InputTransform(const Pass& pass, const Sources& read, Dtype dtype,
                               const InputLayout& layout)
    : pass_(pass), read_(read), dtype_(dtype), layout_(layout), zeros_(layout.channels) {}

Values InputTransform::operator()(const Square& square, float* points, int slot) {
  Values worst = Values::even;
  const RowAddresses addresses(read_, dtype_, square.sample, zeros_.data());
  for (int p = 0; p < pass_.source_planes; ++p) {
    const int32_t* const cells = square.sources(pass_, p);
    const void* rows[kPoints];
    for (int y = 0; y < kSpan; ++y) {
      addresses.write<4>(cells + y * kHaloWidth, rows + y * kSpan);
      addresses.write<2>(cells + y * kHaloWidth + 4, rows + y * kSpan + 4);
    }
    Floats energy[4] = {};
    visit_narrow(dtype_, [&](auto element) {
      using T = decltype(element);
      for (int chunk = 0; chunk < layout_.chunks; ++chunk) {
        float* to = points + layout_.offset(p, chunk) + slot * layout_.depth;
        const Range range = layout_.chunk(chunk);
        for (int64_t channel = range.begin; channel < range.end; channel += kStep, to += kStep) {
          const int count = std::min<int>(kStep, range.end - channel);
          const auto window =
              count == kStep ? transform_window<T, true> : transform_window<T, false>;
          window(rows, channel, count, to, layout_.stride, energy);
        }
      }
    });
    worst = std::max(worst, kind_of(energy, cells));
  }
  return worst;
}

}  // namespace OSLO_ISA
}  // namespace oslo

// The depth networks' windows on the CPU: threads share the rows, vectors span a window.
#include "common/windows.h"

#include <algorithm>

#include "cpu/simd.h"

namespace oslo {

template <>
void run<kIsa>(const WindowsArgs& args, const Context& context) {
  visit_windows(args, [&](auto element) {
    using T = decltype(element);
    constexpr int kRun = 64, kSpan = (kRun + kWindowSide - 1) * kWindowSide;
#pragma omp parallel for num_threads(context.threads)
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int left = 0; left < args.width; left += kRun) {
        // Column by column, each pixel's window is one dense run, nine cells after the last one's.
        float estimate[kSpan], residual[kSpan];
        const int pixels = args.width - left < kRun ? args.width - left : kRun;
        for (int y = 0; y < kWindowSide; ++y) {
          const int64_t first = args.offset(row) + int64_t{y} * args.pitch() + left;
          for (int x = 0; x < pixels + kWindowSide - 1; ++x) {
            estimate[x * kWindowSide + y] = args.estimate[first + x];
            residual[x * kWindowSide + y] = args.residual[first + x];
          }
        }
        for (int x = 0; x < pixels; ++x) {
          T* const to = static_cast<T*>(args.out) + (row * args.width + left + x) * kWindowFeatures;
          const float centre = estimate[x * kWindowSide + kWindowTaps / 2];
          OSLO_ROLLED
          for (int next = 0; next < kWindowTaps; next += kLanes<T>) {
            const int tap = std::min(next, kWindowTaps - kLanes<T>), cell = x * kWindowSide + tap;
            const auto seen = tap_features(centre, load(estimate + cell), load(residual + cell));
            store(to + tap, seen.relief);
            store(to + kWindowTaps + tap, seen.noise);
            store(to + 2 * kWindowTaps + tap, seen.absence);
          }
          for (int spare = 3 * kWindowTaps; spare < kWindowFeatures; ++spare) to[spare] = T{};
        }
      }
    }
  });
}

}  // namespace oslo

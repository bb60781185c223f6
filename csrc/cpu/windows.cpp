// The depth networks' windows on the CPU: threads share the rows, vectors span a window.
#include "common/windows.h"

#include "common/backend.h"

namespace oslo {

template <>
void run<kIsa>(const WindowsArgs& args, const Context& context) {
  visit_floating(args.dtype, [&](auto element) {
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
#pragma omp simd
          for (int tap = 0; tap < kWindowTaps; ++tap) {
            const int cell = x * kWindowSide + tap;
            const TapFeatures seen = tap_features(centre, estimate[cell], residual[cell]);
            to[tap] = narrow<T>(seen.relief);
            to[kWindowTaps + tap] = narrow<T>(seen.noise);
            to[2 * kWindowTaps + tap] = narrow<T>(seen.absence);
          }
          for (int spare = 3 * kWindowTaps; spare < kWindowFeatures; ++spare) to[spare] = T{};
        }
      }
    }
  });
}

}  // namespace oslo

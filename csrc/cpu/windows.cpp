// The depth networks' windows on the CPU: threads share the rows, vectors span a window.
#include "common/windows.h"

#include <algorithm>

#include "cpu/simd.h"

namespace oslo {
namespace {

constexpr int kRun = 64;  // pixels of a row that are worked on together

// The cells of both maps under a run's windows. They are held column by column, so that each
// pixel's window is dense, and starts nine cells after the last one's.
struct Strip {
  float estimate[(kRun + kWindowSide - 1) * kWindowSide];
  float residual[(kRun + kWindowSide - 1) * kWindowSide];
};

// Calls function(index in a strip, index in a map) for each cell under a run.
template <class Function>
OSLO_INLINE void for_each_cell(const WindowsArgs& args, int64_t row, int left, int pixels,
                               Function&& function) {
  for (int y = 0; y < kWindowSide; ++y) {
    const int64_t first = args.offset(row) + int64_t{y} * args.pitch() + left;
    for (int x = 0; x < pixels + kWindowSide - 1; ++x) function(x * kWindowSide + y, first + x);
  }
}

// Calls function(strip, left, pixels) for each run of a row.
template <class Function>
OSLO_INLINE void for_each_run(const WindowsArgs& args, int64_t row, Function&& function) {
  for (int left = 0; left < args.width; left += kRun) {
    Strip strip;
    const int pixels = args.width - left < kRun ? args.width - left : kRun;
    for_each_cell(args, row, left, pixels, [&](int cell, int64_t at) {
      strip.estimate[cell] = args.estimate[at];
      strip.residual[cell] = args.residual[at];
    });
    function(strip, left, pixels);
  }
}

// Adds one window's gradients to `sums`. Its first cell in both strips is `first`.
template <class T>
OSLO_INLINE void add_window_gradients(Strip& sums, const Strip& strip, int first, const T* grad) {
  const int middle = first + kWindowTaps / 2;
  Floats of_centre = {};
  OSLO_ROLLED
  for (int tap = 0; tap < kWindowTaps; tap += kLanes<T>) {
    const int count = std::min(kWindowTaps - tap, +kLanes<T>), cell = first + tap;
    const auto found =
        tap_gradients<Floats>(strip.estimate[middle], load(strip.estimate + cell, count),
                              load(strip.residual + cell, count),
                              {load(grad + tap, count), load(grad + kWindowTaps + tap, count),
                               load(grad + 2 * kWindowTaps + tap, count)});
    store(sums.estimate + cell, load(sums.estimate + cell, count) + found.step, count);
    store(sums.residual + cell, load(sums.residual + cell, count) + found.residual, count);
    of_centre += found.step;
  }
  for (int lane = 0; lane < kLanes<T>; ++lane) sums.estimate[middle] -= of_centre[lane];
}

}  // namespace

template <>
void run<kIsa>(const WindowsArgs& args, const Context& context) {
  visit_windows(args, [&](auto element) {
    using T = decltype(element);
#pragma omp parallel for num_threads(context.threads)
    for (int64_t row = 0; row < args.rows; ++row) {
      for_each_run(args, row, [&](const Strip& strip, int left, int pixels) {
        for (int x = 0; x < pixels; ++x) {
          T* const to = static_cast<T*>(args.out) + (row * args.width + left + x) * kWindowFeatures;
          const float centre = strip.estimate[x * kWindowSide + kWindowTaps / 2];
          OSLO_ROLLED
          for (int next = 0; next < kWindowTaps; next += kLanes<T>) {
            const int tap = std::min(next, kWindowTaps - kLanes<T>), cell = x * kWindowSide + tap;
            const auto seen =
                tap_features(centre, load(strip.estimate + cell), load(strip.residual + cell));
            store(to + tap, seen.relief);
            store(to + kWindowTaps + tap, seen.noise);
            store(to + 2 * kWindowTaps + tap, seen.absence);
          }
          for (int spare = 3 * kWindowTaps; spare < kWindowFeatures; ++spare) to[spare] = T{};
        }
      });
    }
  });
}

template <>
void run<kIsa>(const WindowsGradArgs& args, const Context& context) {
  const WindowsArgs& maps = args.windows;
  memset(args.grads, 0, 2 * args.cells() * sizeof(float));
  visit_windows(maps, [&](auto element) {
    const auto* const grad = static_cast<const decltype(element)*>(maps.out);
    // Rows that are nine apart share no cell, so threads can add to the gradients side by side.
    for (int phase = 0; phase < kWindowSide; ++phase) {
#pragma omp parallel for num_threads(context.threads)
      for (int64_t row = phase; row < maps.rows; row += kWindowSide) {
        float *const estimates = args.grads, *const residuals = args.grads + args.cells();
        for_each_run(maps, row, [&](const Strip& strip, int left, int pixels) {
          Strip sums = {};
          for (int x = 0; x < pixels; ++x) {
            add_window_gradients(sums, strip, x * kWindowSide,
                                 grad + (row * maps.width + left + x) * kWindowFeatures);
          }
          for_each_cell(maps, row, left, pixels, [&](int cell, int64_t at) {
            estimates[at] += sums.estimate[cell];
            residuals[at] += sums.residual[cell];
          });
        });
      }
    }
  });
}

}  // namespace oslo

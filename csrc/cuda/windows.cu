// The depth networks' windows on CUDA: a block fills a run of pixels in shared memory, a thread to
// a tap, and then writes them out in 16-byte pieces.
#include "common/windows.h"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256, kRun = 16;

struct alignas(16) Piece {
  uint32_t words[4];
};

template <class T>
__global__ void __launch_bounds__(kThreads) windows_kernel(const WindowsArgs args) {
  T* const staged = reinterpret_cast<T*>(shared_memory());
  const unsigned runs = ceil_div(args.width, kRun), row = blockIdx.x / runs;
  const int left = blockIdx.x % runs * kRun;
  const int pixels = args.width - left < kRun ? args.width - left : kRun;
  const int64_t corner = args.offset(row) + left;
  const float *const estimate = args.estimate + corner, *const residual = args.residual + corner;
  for (int item = threadIdx.x; item < pixels * kWindowTaps; item += kThreads) {
    const int pixel = item / kWindowTaps, tap = item % kWindowTaps;
    const int cell = tap % kWindowSide * args.pitch() + tap / kWindowSide + pixel;
    const float centre = __ldg(estimate + kWindowSide / 2 * (args.pitch() + 1) + pixel);
    const auto seen = tap_features(centre, __ldg(estimate + cell), __ldg(residual + cell));
    T* const to = staged + pixel * kWindowFeatures + tap;
    to[0] = narrow<T>(seen.relief);
    to[kWindowTaps] = narrow<T>(seen.noise);
    to[2 * kWindowTaps] = narrow<T>(seen.absence);
    if (tap < kWindowFeatures - 3 * kWindowTaps) to[3 * kWindowTaps] = T{};
  }
  __syncthreads();
  T* const out = static_cast<T*>(args.out) + (int64_t{row} * args.width + left) * kWindowFeatures;
  for (int piece = threadIdx.x; piece < pixels * int(kWindowFeatures * sizeof(T) / 16);
       piece += kThreads) {
    reinterpret_cast<Piece*>(out)[piece] = reinterpret_cast<const Piece*>(staged)[piece];
  }
}

// A warp to a cell of the maps, and a lane to a tap. The cell is that tap of one window, and the
// centre of another. Gathering both keeps the sums in a fixed order, which atomics would not.
template <class T>
__global__ void __launch_bounds__(kThreads) windows_grad_kernel(const WindowsGradArgs args) {
  const WindowsArgs& maps = args.windows;
  const int64_t cell = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  if (cell >= args.cells()) return;
  const int pitch = maps.pitch(), lines = maps.height + kWindowSide - 1, half = kWindowSide / 2;
  const int64_t line = cell / pitch, sample = line / lines;
  const int x = cell - line * pitch, y = line - sample * lines;
  // Of one tap of the window whose first cell lies `up` and `left` of this one.
  const auto gradients = [&](int up, int left, int tap) -> TapGradients<float> {
    if (y < up || y - up >= maps.height || x < left || x - left >= maps.width) return {};
    const int64_t pixel = (sample * maps.height + y - up) * maps.width + x - left;
    const T* const grad = static_cast<const T*>(maps.out) + pixel * kWindowFeatures + tap;
    const int64_t corner = cell - int64_t{up} * pitch - left;
    const int64_t at = corner + tap % kWindowSide * pitch + tap / kWindowSide;
    return tap_gradients<float>(
        maps.estimate[corner + half * (pitch + 1)], maps.estimate[at], maps.residual[at],
        {widen(grad[0]), widen(grad[kWindowTaps]), widen(grad[2 * kWindowTaps])});
  };
  float estimate = 0, residual = 0;
  for (int tap = threadIdx.x % 32; tap < kWindowTaps; tap += 32) {
    const auto as_tap = gradients(tap % kWindowSide, tap / kWindowSide, tap);
    estimate += as_tap.step - gradients(half, half, tap).step;
    residual += as_tap.residual;
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    estimate += __shfl_xor_sync(~0u, estimate, distance);
    residual += __shfl_xor_sync(~0u, residual, distance);
  }
  if (threadIdx.x % 32 == 0) {
    args.grads[cell] = estimate;
    args.grads[args.cells() + cell] = residual;
  }
}

}  // namespace

template <>
void run<Backend::cuda>(const WindowsGradArgs& args, const Context& context) {
  const int64_t blocks = (args.cells() + kThreads / 32 - 1) / (kThreads / 32);
  require(blocks <= INT32_MAX, "the windows are too many");
  visit_windows(args.windows, [&](auto element) {
    launch(windows_grad_kernel<decltype(element)>, dim3(blocks), dim3(kThreads), 0, context, args);
  });
}

template <>
void run<Backend::cuda>(const WindowsArgs& args, const Context& context) {
  const int64_t blocks = args.rows * ceil_div(args.width, kRun);
  require(blocks <= INT32_MAX && reinterpret_cast<uintptr_t>(args.out) % 16 == 0,
          "the windows are too many, or not aligned");
  visit_windows(args, [&](auto element) {
    using T = decltype(element);
    launch(windows_kernel<T>, dim3(blocks), dim3(kThreads), kRun * kWindowFeatures * sizeof(T),
           context, args);
  });
}

}  // namespace oslo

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

}  // namespace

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

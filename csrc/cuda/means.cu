// One block averages one pair of rows of one sample.
#include "cuda/means.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    mean_rows_kernel(const Rows x, const Means means, const Rows out) {
  const int index = blockIdx.x % means.count, sample = blockIdx.x / means.count;
  const int first = means.pairs[2 * index], second = means.pairs[2 * index + 1];
  for (int channel = threadIdx.x; channel < x.channels; channel += kThreads) {
    const auto half = [&](int row) {
      return row < 0 ? 0 : widen(x.row<T>(sample, row)[channel]) / 2;
    };
    out.row<T>(sample, index)[channel] = narrow<T>(half(first) + half(second));
  }
}

}  // namespace

Rows mean_rows(Dtype dtype, const Rows& x, const Means& means, const Context& context) {
  if (means.count == 0) return {};
  const int64_t rows = int64_t{x.batch} * means.count;
  require(rows <= INT32_MAX, "the signal is too large for one launch: split the batch");
  Rows out{nullptr,    int64_t{means.count} * x.channels, x.channels, x.batch, x.channels,
           means.count};
  visit_floating(dtype, [&](auto element) {
    out.data = context.scratch(rows * x.channels * sizeof(element));
    launch(mean_rows_kernel<decltype(element)>, unsigned(rows), kThreads, 0, context, x, means,
           out);
  });
  return out;
}

}  // namespace oslo

// The convolution and its weight gradient on the CPU: chooses a kernel, and lists its squares.
#include "cpu/conv/choice.h"

namespace oslo {
namespace {

bool writes(const Pass& pass, const Square& square) {
  for (int q = 0; q < pass.target_planes; ++q) {
    for (int n = 0; n < kSquarePixels; ++n) {
      if (square.targets(pass, q)[n / kSquare * kTileWidth + n % kSquare] >= 0) return true;
    }
  }
  return false;
}

// Those that write something. `rows` is how many rows the pass writes, or 0 if that is not known.
Squares squares_of(const Pass& pass, int batch, int64_t rows) {
  const bool full = rows == int64_t{pass.tiles} * pass.target_planes * kTilePixels;
  Squares squares;
  squares.reserve(size_t(batch) * pass.tiles * (kTilePixels / kSquarePixels));
  for (int tile = 0; tile < pass.tiles; ++tile) {
    for (int16_t y = 0; y < kTileHeight; y += kSquare) {
      for (int16_t x = 0; x < kTileWidth; x += kSquare) {
        if (full || writes(pass, {0, tile, y, x})) squares.push_back({0, tile, y, x});
      }
    }
  }
  const size_t each = squares.size();
  for (int sample = 1; sample < batch; ++sample) {
    for (size_t n = 0; n < each; ++n) {
      squares.push_back({sample, squares[n].tile, squares[n].y, squares[n].x});
    }
  }
  return squares;
}

// Waking a thread costs about as much as this many cycles of work.
Context with_useful_threads(Context context, double cycles) {
  context.threads = int(std::clamp(cycles / 3e4, 1.0, double(context.threads)));
  return context;
}

// Returns `step` with its mean rows computed.
template <class Step>
Step with_means(Step step, Dtype dtype, const Context& context) {
  const Rows& x = step.x;
  const int32_t* const pairs = step.pass.means.pairs;
  const int count = step.pass.means.count;
  if (count == 0) return step;
  const int64_t size = int64_t{count} * x.channels;
  void* const memory = context.scratch(x.batch * size * element_bytes(dtype));
  step.mean_rows = {memory, size, x.channels, x.batch, x.channels, count};
  visit_floating(dtype, [&](auto element) {
    using T = decltype(element);
    for (int n = 0; n < x.batch * count; ++n) {
      const int sample = n / count, mean = n % count;
      for (int channel = 0; channel < x.channels; channel += kLanes<T>) {
        const int lanes = std::min(kLanes<T>, x.channels - channel);
        Vector<T> sum = {};
        for (const int row : {pairs[2 * mean], pairs[2 * mean + 1]}) {
          if (row >= 0) sum += load(x.row<T>(sample, row) + channel, lanes) / 2;
        }
        store(step.mean_rows.template row<T>(sample, mean) + channel, sum, lanes);
      }
    }
  });
  return step;
}

}  // namespace

template <>
void run<kIsa>(const ConvArgs& args, const Context& given) {
  const ConvStep step = with_means(args.steps[0], args.dtype, given);
  const CpuChoice choice = last_cpu_choice =
      choose_kernel(args.kernel, args.dtype, step.pass, step.weight, step.out, false);
  const Context context = with_useful_threads(given, choice.cycles);
  ask_for_huge_pages(step.out, args.dtype);
  if (choice.kernel == CpuKernel::thin) {
    thin_conv(step, args.dtype, context);
  } else {
    Squares squares = squares_of(step.pass, step.x.batch, step.out.rows);
    if (choice.kernel == CpuKernel::winograd)
      squares = winograd_conv(step, args.dtype, squares, context);
    direct_conv(step, args.dtype, squares, context);
  }
  for (size_t n = 1; n < args.steps.size(); ++n) {
    const ConvStep seam = with_means(args.steps[n], args.dtype, context);
    direct_conv(seam, args.dtype, squares_of(seam.pass, seam.x.batch, 0), context);
  }
}

template <>
void run<kIsa>(const WeightGradArgs& args, const Context& given) {
  const WeightGradStep step = with_means(args.step, args.dtype, given);
  const CpuChoice choice = last_cpu_choice =
      choose_kernel(args.kernel, args.dtype, step.pass, step.grad_weight, step.grad_out, true);
  const Context context = with_useful_threads(given, choice.cycles);
  const Weight& grad = step.grad_weight;
  ask_for_huge_pages(grad.data, grad.out_channels * grad.out_stride * element_bytes(grad.dtype));
  if (choice.kernel == CpuKernel::thin && thin_weight_grad(step, args.dtype, context)) return;
  const Squares squares = squares_of(step.pass, step.x.batch, step.grad_out.rows);
  if (choice.kernel == CpuKernel::winograd &&
      winograd_weight_grad(step, args.dtype, squares, context))
    return;
  direct_weight_grad(step, args.dtype, squares, context);
}

}  // namespace oslo

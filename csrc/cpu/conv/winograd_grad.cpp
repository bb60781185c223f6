// The Winograd weight gradient, F(3 x 3, 4 x 4), for 3 x 3 windows in float32, bfloat16 and
// float16. For a group of squares it transforms the inputs, and then one slab of the output
// gradient at a time. Each chunk of inputs takes 36 products (inputs x squares) (squares x slab),
// which are transformed to nine taps at once: sums at all 36 points would not fit in the cache.
#include <atomic>
#include <numeric>

#include "cpu/conv/partial_sums.h"
#include "cpu/conv/prefetch.h"
#include "cpu/conv/winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kColumns = kSlab<float>, kStep = kLanes<float>;
constexpr int kDepth = std::lcm(kTileRows, kStep);  // of a chunk: whole tiles and whole vectors
constexpr int64_t kProductsStride = odd_lines<float>(kDepth * kColumns);

// More squares pay better for the way back to taps; fewer keep a narrow layer inside L2.
constexpr int group_squares(int ins) { return ins <= 32 ? 32 : ins < 256 ? 48 : 64; }

// Writes (points, squares, kColumns), and returns whether all that it read is tame.
template <class T>
__attribute__((noinline)) bool transform_grads(const WeightGradStep& step, const Square* squares,
                                               int count, int q, int channel, int columns,
                                               float* points, int64_t stride) {
  const Rows grad = step.grad_out;
  bool tame = true;
  for (int n = 0; n < count; ++n) {
    const int32_t* const targets = squares[n].targets(step.pass, q);
    const T* const first = grad.row<T>(squares[n].sample, 0) + channel;
    Floats energy[2] = {};
    for (int column = 0; column < columns; column += kStep) {
      const int lanes = std::min(kStep, columns - column);

      transform<OutputsToPoints>(
          [&](int y, int x) OSLO_INLINE_LAMBDA {
            const int row = targets[y * kTileWidth + x];
            const Floats value =
                row < 0 ? Floats{} : load(first + row * grad.row_stride + column, lanes);
            energy[y % 2] += value * value;
            return value;
          },
          PointWriter{points + n * kColumns + column, stride});
    }
    tame &= is_tame(lane_sum(energy[0] + energy[1]));
  }
  return tame;
}

// Writes (points, kDepth, kColumns) at the points in `used`, the only ones that reach a tap.
__attribute__((noinline)) void multiply(const float* inputs, int64_t inputs_stride, int ins,
                                        const float* grads, int64_t grads_stride, int columns,
                                        int count, uint64_t used, float* products,
                                        Prefetcher& prefetcher) {
  visit_width<float>(columns, [&](auto vectors) OSLO_INLINE_LAMBDA {
    for (int point = 0; point < kPoints; ++point) {
      if (!(used >> point & 1)) continue;
      Lines lines = prefetcher.take();
      for (int in = 0; in < ins; in += kTileRows) {
        const float* const left = inputs + point * inputs_stride + in;
        RegisterTile<float, vectors> tile;
        tile.clear();
        const auto input = [&](int r, int64_t k) OSLO_INLINE_LAMBDA {
          if (r == 0) __builtin_prefetch(left + inputs_stride + k * kDepth);  // the next point's
          return left[k * kDepth + r];
        };
        tile.multiply(input, grads + point * grads_stride, count, lines);
        tile.write(products + point * kProductsStride + in * kColumns);
      }
      lines.fetch_all();
    }
  });
}

// `taps` gives each window spot's sums for these inputs, or null.
__attribute__((noinline)) void add_taps(const float* products, int ins, int columns,
                                        float* const* taps) {
  for (int in = 0; in < ins; ++in) {
    for (int at = in * kColumns; at < in * kColumns + columns; at += kStep) {
      transform<PointsToTaps>(
          [&](int y, int x) OSLO_INLINE_LAMBDA {
            return load(products + (y * kSpan + x) * kProductsStride + at);
          },
          [&](int y, int x, Floats value) OSLO_INLINE_LAMBDA {
            float* const sums = taps[3 * y + x];
            if (sums) store(sums + at, load(sums + at) + value);
          });
    }
  }
}

}  // namespace

bool winograd_weight_grad(const WeightGradStep& step, Dtype dtype, const Squares& squares,
                          const Context& context) {
  const Pass& pass = step.pass;
  const Weight& w = step.grad_weight;
  const int ins = w.in_channels;
  const PartialSums<float> sums(w, squares.size(), context);
  const int most = std::min<int64_t>(sums.largest_part(), group_squares(ins));
  const InputLayout layout(ins, kDepth, most);
  const int64_t grads_stride = odd_lines<float>(most * kColumns);
  const int64_t size =
      kPoints * (kProductsStride + grads_stride) + layout.offset(pass.source_planes, 0);
  const Buffers<float> buffers(context, context.threads, size);
  std::atomic<bool> tame = true;

  sums.compute([&](int part, Range range, Range share) {
    float* const products = buffers[omp_get_thread_num()];
    float* const grads = products + kPoints * kProductsStride;
    float* const inputs = grads + kPoints * grads_stride;
    // Tiles reach past the last input channel. What they read there is dropped, but must be quick.
    if (ins % kDepth) std::fill(inputs, products + size, 0.f);
    InputTransform transform_input(pass, Sources::of(step), dtype, layout);
    Prefetcher prefetcher(pass, dtype, step.x, step.grad_out);
    const int groups = ceil_div(range.size(), most);
    const auto group_at = [&](int index) {
      const Range group = part_of(range.size(), std::min(index, groups), groups);
      return Range{range.begin + group.begin, range.begin + group.end};
    };
    for (int index = 0; index < groups && tame; ++index) {
      const Square* const first = &squares[group_at(index).begin];
      const int count = group_at(index).size();
      for (int n = 0; n < count; ++n) {
        if (transform_input(first[n], inputs, n) == Values::too_large) tame = false;
      }
      prefetcher.start(squares, group_at(index + 1),
                       share.size() * layout.chunks * w.taps / kWindow * kPoints);
      for (int q = 0; q < pass.target_planes; ++q) {
        for (int slab = share.begin; slab < share.end; ++slab) {
          const int channel = slab * kColumns;
          const int columns = std::min(kColumns, w.out_channels - channel);
          visit_narrow(dtype, [&](auto element) {
            const auto transform = transform_grads<decltype(element)>;
            if (!transform(step, first, count, q, channel, columns, grads, grads_stride)) {
              tame = false;
            }
          });
          for (int p = 0; p < pass.source_planes; ++p) {
            const uint64_t used = points_in_use(pass, q, p);
            for (int chunk = 0; chunk < layout.chunks; ++chunk) {
              const Range some = layout.chunk(chunk);
              multiply(inputs + layout.offset(p, chunk), layout.stride, some.size(), grads,
                       grads_stride, columns, count, used, products, prefetcher);
              float* taps[kWindow];
              for (int spot = 0; spot < kWindow; ++spot) {
                const int64_t tap = pass.tap(q, p, spot);
                taps[spot] =
                    tap < 0 ? nullptr : sums.slab(part, slab) + (tap * ins + some.begin) * kColumns;
              }
              add_taps(products, some.size(), columns, taps);
            }
          }
        }
      }
    }
  });
  return tame;
}

}  // namespace OSLO_ISA
}  // namespace oslo

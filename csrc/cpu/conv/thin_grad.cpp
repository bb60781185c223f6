// The weight gradient for thin layers, in any stencil, in float32, bfloat16 and float16. A register
// tile holds as many sums as a vector has lanes: four products by kOuts output channels. Each runs
// over a tile's pixels, and their lanes are added up together at the end.
#include <atomic>

#include "cpu/conv/partial_sums.h"
#include "cpu/conv/thin.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kProducts = 4, kOuts = kChunk / kProducts;

// Lane kOuts k + o is the sum for product k and output o.
OSLO_INLINE Floats multiply(const float* const* inputs, const float* grads, Lines lines) {
  Floats tile[kChunk] = {};
  for (int x = 0; x < kTileWidth; ++x) {
    OSLO_ROLLED
    for (int y = 0; y < kTileHeight; y += kChunk) {
      if (lines.count > 0) lines.fetch_one();
      OSLO_UNROLLED
      for (int k = 0; k < kProducts; ++k) {
        Floats value = load(inputs[k] + x * Halo::kHeight + y);
        keep_in_register(value);
        OSLO_UNROLLED
        for (int o = 0; o < kOuts; ++o) {
          tile[k * kOuts + o] += value * load(grads + o * Core::kStride + x * Core::kHeight + y);
        }
      }
    }
  }
  lines.fetch_all();
  return lane_sums(tile);
}

// Adds to (taps, ins, kSlab) sums, and returns zeros unless one of the additions was not finite.
Floats add_products(const float* images, const Products& products, Range some, int ins,
                    const float* grads, int outs, float* sums, Prefetcher& prefetcher) {
  Floats poison = {};
  for (int first = some.begin; first < some.end; first += kProducts) {
    const int count = std::min<int>(kProducts, some.end - first);
    const float* inputs[kProducts];
    for (int k = 0; k < kProducts; ++k)
      inputs[k] = images + products[first + std::min(k, count - 1)].offset;
    for (int out = 0; out < outs; out += kOuts) {
      const Floats totals = multiply(inputs, grads + out * Core::kStride, prefetcher.take());
      poison += totals * 0;
      for (int k = 0; k < count; ++k) {
        const Product& product = products[first + k];
        float* const to = sums + (int64_t{product.tap} * ins + product.in) * kSlab<float> + out;
        for (int o = 0; o < kOuts; ++o) to[o] += totals[k * kOuts + o];
      }
    }
  }
  return poison;
}

}  // namespace

bool thin_weight_grad(const WeightGradStep& step, Dtype dtype, const Context& context) {
  const Pass& pass = step.pass;
  const int ins = step.grad_weight.in_channels, outs = step.grad_weight.out_channels;
  std::vector<Products> products;
  for (int q = 0; q < pass.target_planes; ++q) products.emplace_back(pass, q, ins);
  const PartialSums<float> sums(step.grad_weight, int64_t{step.x.batch} * pass.tiles, context);
  const Buffers<float> buffers(context, context.threads,
                               kChunk * Core::kStride + InputImages::size(pass));
  const int steps = ceil_div(step.grad_weight.taps * ins, kProducts) * ceil_div(outs, kOuts);
  std::atomic<bool> finite = true;
  sums.compute([&](int part, Range tiles, Range share) {
    float* const grads = buffers[omp_get_thread_num()];
    std::fill_n(grads, kChunk * Core::kStride, 0.f);  // register tiles reach past the last output
    InputImages images(pass, Sources::of(step), dtype, grads + kChunk * Core::kStride);
    Prefetcher prefetcher(pass, dtype, step.x, step.grad_out);
    const int end = std::min<int>(share.end * kSlab<float>, outs);
    Floats poison = {};
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const int sample = index / pass.tiles, tile = index % pass.tiles;
      prefetcher.start_tile(std::min(index + 1, tiles.end - 1), steps);
      for (int q = 0; q < pass.target_planes; ++q) {
        for (int out = share.begin * kSlab<float>; out < end; out += kChunk) {
          const Range some = chunk_from(out, outs);
          gather_images({step.grad_out, {}}, dtype, sample, pass.outputs(tile, q), false, some,
                        grads);
          float* const to = sums.slab(part, out / kSlab<float>) + out % kSlab<float>;
          for (int in = 0; in < ins; in += kChunk) {
            const Range read = chunk_from(in, ins);
            poison += add_products(images.get(sample, tile, read), products[q],
                                   products[q].of(read), ins, grads, some.size(), to, prefetcher);
          }
        }
      }
    }
    if (lane_sum(poison) != 0) finite = false;
  });
  return finite;
}

}  // namespace OSLO_ISA
}  // namespace oslo

// The convolution for thin layers, in any stencil, in float32, bfloat16 and float16. A register
// tile is four vectors of pixels by up to kMostOuts output channels, whose weights are broadcast.
// It computes whole tiles, however few of their spots are in use.
#include "cpu/conv/thin.h"

#include "cpu/conv/epilogue.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kVectors = 4, kMostOuts = kVectorRegisters == 32 ? 4 : 3;
constexpr int kTilesInImage = kTilePixels / kChunk / kVectors;

template <class Shape, class T>
void gather(const Sources& read, int sample, const int32_t* table, Range channels, float* images) {
  const T* const first = read.x.row<T>(sample, 0) + channels.begin;
  const int64_t stride = read.x.row_stride;
  const uint32_t rows = read.x.rows;
  const auto mean = [&](int row) {
    return source_row<T>(read.x, read.mean_rows, sample, row) + channels.begin;
  };
  const int count = channels.size();
  for (const int cell : Shape::kDownwards) {
    const auto row_at = [&](int i) { return table[Shape::kTableIndex[cell + i]]; };
    if (count == 1) {
      for (int i = 0; i < kChunk; ++i) {
        const int row = row_at(i);
        images[cell + i] = uint32_t(row) < rows ? widen(first[row * stride])
                           : row < 0            ? 0
                                                : widen(*mean(row));
      }
      continue;
    }
    Floats block[kChunk];
    OSLO_UNROLLED
    for (int i = 0; i < kChunk; ++i) {
      const int row = row_at(i);
      block[i] = uint32_t(row) < rows ? load(first + row * stride, count)
                 : row < 0            ? Floats{}
                                      : load(mean(row), count);
    }
    interleave(block);
    OSLO_UNROLLED
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) store(images + i * Shape::kStride + cell, block[i]);
    }
  }
}

// `weights` is (products, kChunk), and `sums` one image for each output.
template <int kOuts>
void multiply(const float* images, const Product* products, int count, const float* weights,
              bool first, float* sums, Prefetcher& prefetcher) {
  for (int n = 0; n < kTilePixels / kChunk; n += kVectors) {
    const float* const inputs = images + Halo::vector_start(n);
    Lines lines = prefetcher.take();
    Floats tile[kOuts][kVectors];
    const auto for_each = [&](auto visit) OSLO_INLINE_LAMBDA {
      OSLO_UNROLLED
      for (int i = 0; i < kOuts * kVectors; ++i) visit(i % kOuts, i / kOuts);
    };
    const auto sum = [&](int o, int v) { return sums + o * Core::kStride + (n + v) * kChunk; };
    for_each([&](int o, int v) { tile[o][v] = first ? Floats{} : load(sum(o, v)); });
    for (int64_t k = 0; k < count; ++k) {
      if (lines.count > 0) lines.fetch_one();
      const float* const from = inputs + products[k].offset;
      OSLO_UNROLLED
      for (int v = 0; v < kVectors; ++v) {
        Floats value = load(from + Halo::vector_start(v));
        keep_in_register(value);
        OSLO_UNROLLED
        for (int o = 0; o < kOuts; ++o) tile[o][v] += weights[k * kChunk + o] * value;
      }
    }
    for_each([&](int o, int v) { store(sum(o, v), tile[o][v]); });
    lines.fetch_all();
  }
}

template <class T>
__attribute__((noinline)) void scatter(const ConvStep& step, const Targets& targets, Range outs,
                                       const float* sums) {
  const Epilogue<T> finish(step, targets, outs.begin);
  for (const int cell : Core::kDownwards) {
    Floats block[kChunk];
    OSLO_UNROLLED
    for (int i = 0; i < kChunk; ++i) {
      block[i] = i < outs.size() ? load(sums + i * Core::kStride + cell) : Floats{};
    }
    interleave(block);
    const int64_t top = Core::kTableIndex[cell];
    OSLO_UNROLLED
    for (int i = 0; i < kChunk; ++i) finish(top + i * kTileWidth, block + i);
  }
}

// (output chunks, products, kChunk)
std::vector<float> weights_for(const Weight& weight, const Products& products) {
  std::vector<float> packed(size_t(round_up(weight.out_channels, kChunk)) * products.size());
  visit_narrow(weight.dtype, [&](auto element) {
    const auto* const data = static_cast<const decltype(element)*>(weight.data);
    for (int o = 0; o < weight.out_channels && products.size(); ++o) {
      float* const to =
          packed.data() + (size_t(o / kChunk) * products.size() * kChunk + o % kChunk);
      for (int64_t k = 0; k < products.size(); ++k) {
        to[k * kChunk] = widen(data[weight.offset(o, products[k].in, products[k].tap)]);
      }
    }
  });
  return packed;
}

}  // namespace

void gather_images(const Sources& read, Dtype dtype, int sample, const int32_t* table, bool halo,
                   Range channels, float* images) {
  visit_narrow(dtype, [&](auto element) {
    using T = decltype(element);
    (halo ? gather<Halo, T> : gather<Core, T>)(read, sample, table, channels, images);
  });
}

void thin_conv(const ConvStep& step, Dtype dtype, const Context& context) {
  const Pass& pass = step.pass;
  const int ins = step.weight.in_channels, outs = step.weight.out_channels;
  std::vector<Products> products;
  std::vector<std::vector<float>> weights;
  for (int q = 0; q < pass.target_planes; ++q) {
    products.emplace_back(pass, q, ins);
    weights.push_back(weights_for(step.weight, products[q]));
  }
  const int64_t tiles = int64_t{step.x.batch} * pass.tiles;
  const int steps =
      pass.target_planes * ceil_div(ins, kChunk) * ceil_div(outs, kMostOuts) * kTilesInImage;
  const Schedule schedule(tiles, 1, 1, 1, context.threads);
  const Buffers<float> buffers(context, context.threads,
                               kChunk * Core::kStride + InputImages::size(pass));
#pragma omp parallel num_threads(context.threads)
  {
    float* const sums = buffers[omp_get_thread_num()];
    InputImages images(pass, Sources::of(step), dtype, sums + kChunk * Core::kStride);
    Prefetcher prefetcher(pass, dtype, step.x, step.out, step.residual);
    Targets targets(step.out, step.residual, dtype, kTilePixels);
    schedule.share_out([&](int64_t index, Range) {
      const int sample = index / pass.tiles, tile = index % pass.tiles;
      prefetcher.start_tile(std::min(index + 1, tiles - 1), steps);
      for (int q = 0; q < pass.target_planes; ++q) {
        targets.write<kTileHeight, kTileWidth>(sample, pass.outputs(tile, q), 0);
        for (int out = 0; out < outs; out += kChunk) {
          const Range written = chunk_from(out, outs);
          for (int in = 0; in < ins; in += kChunk) {
            const float* const inputs = images.get(sample, tile, chunk_from(in, ins));
            const Range some = products[q].of(chunk_from(in, ins));
            const float* const w =
                weights[q].data() + int64_t{out} * products[q].size() + some.begin * kChunk;
            for (int o = 0; o < written.size(); o += kMostOuts) {
              const int left = written.size() - o;
              const auto kernel = left >= kMostOuts ? multiply<kMostOuts>
                                  : left == 3       ? multiply<3>
                                  : left == 2       ? multiply<2>
                                                    : multiply<1>;
              kernel(inputs, products[q].data() + some.begin, some.size(), w + o, in == 0,
                     sums + o * Core::kStride, prefetcher);
            }
          }
          visit_narrow(dtype, [&](auto element) {
            scatter<decltype(element)>(step, targets, written, sums);
          });
        }
      }
    });
  }
}

}  // namespace OSLO_ISA
}  // namespace oslo

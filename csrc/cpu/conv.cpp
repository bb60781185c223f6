// The convolution and its weight gradient on the CPU, by direct summation.
#include "common/conv.h"

#include "common/backend.h"

namespace oslo {
namespace {

// Calls visit(target row, source row, tap) for each pair that a tile joins.
template <class Visit>
void for_each_read(const Pass& pass, int tile, int q, int pixel, Visit&& visit) {
  for (int p = 0; p < pass.source_planes; ++p) {
    for (int place = 0; place < kWindow; ++place) {
      const int cell =
          (pixel / kTileWidth + place / 3) * kHaloWidth + pixel % kTileWidth + place % 3;
      const int tap = pass.tap(q, p, place), source = pass.halo(tile, p)[cell];
      if (tap >= 0 && source >= 0) visit(source, tap);
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const ConvArgs& args, const Context& context) {
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    using Wide = Accumulator<T>;
    const Weight& w = args.steps[0].weight;
    const int outs = w.out_channels, ins = w.in_channels;
    std::vector<Wide> packed(size_t(w.taps) * ins * outs);
    for (size_t n = 0; n < packed.size(); ++n) {
      packed[n] =
          load_parameter<T>(w.data, w.dtype, w.offset(n % outs, n / outs % ins, n / outs / ins));
    }
    for (const ConvStep& s : args.steps) {
#pragma omp parallel for collapse(2) num_threads(context.threads)
      for (int b = 0; b < s.x.batch; ++b) {
        for (int tile = 0; tile < s.pass.tiles; ++tile) {
          std::vector<Wide> sum(outs);
          for (int n = 0; n < s.pass.target_planes * kTilePixels; ++n) {
            const int target = s.pass.outputs(tile, 0)[n];
            if (target < 0) continue;
            for (int o = 0; o < outs; ++o) {
              sum[o] = s.bias ? load_parameter<T>(s.bias, w.dtype, o) : 0;
              if (s.residual.data) sum[o] += widen(s.residual.row<T>(b, target)[o]);
            }
            for_each_read(s.pass, tile, n / kTilePixels, n % kTilePixels, [&](int source, int tap) {
              for (int i = 0; i < ins; ++i) {
                const Wide value = widen(s.x.row<T>(b, source)[i]);
                const Wide* row = &packed[(size_t(tap) * ins + i) * outs];
                for (int o = 0; o < outs; ++o) sum[o] += value * row[o];
              }
            });
            for (int o = 0; o < outs; ++o)
              s.out.row<T>(b, target)[o] = narrow<T>(s.relu ? relu(sum[o]) : sum[o]);
          }
        }
      }
    }
  });
}

template <>
void run<kIsa>(const WeightGradArgs& args, const Context& context) {
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    const WeightGradStep& s = args.step;
    const Weight& w = s.grad_weight;
#pragma omp parallel for num_threads(context.threads)
    for (int o = 0; o < w.out_channels; ++o) {
      std::vector<Accumulator<T>> sum(size_t(w.taps) * w.in_channels);
      for (int b = 0; b < s.x.batch; ++b) {
        for (int tile = 0; tile < s.pass.tiles; ++tile) {
          for (int n = 0; n < s.pass.target_planes * kTilePixels; ++n) {
            const int target = s.pass.outputs(tile, 0)[n];
            if (target < 0) continue;
            const auto grad = widen(s.grad_out.row<T>(b, target)[o]);
            for_each_read(s.pass, tile, n / kTilePixels, n % kTilePixels, [&](int source, int tap) {
              for (int i = 0; i < w.in_channels; ++i)
                sum[tap * w.in_channels + i] += grad * widen(s.x.row<T>(b, source)[i]);
            });
          }
        }
      }
      for (size_t n = 0; n < sum.size(); ++n) {
        store_parameter<T>(w.data, w.dtype, w.offset(o, n % w.in_channels, n / w.in_channels),
                           sum[n]);
      }
    }
  });
}

}  // namespace oslo

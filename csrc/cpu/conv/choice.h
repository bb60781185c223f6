// Chooses a convolution kernel by the cycles that each should take on one core: a sum of counts of
// its steps, each times a cost. `python benchmarks layers/fit_costs` fits the costs to timings.
#pragma once

#include <numeric>

#include "common/cpu_choice.h"
#include "cpu/conv/gemm.h"
#include "cpu/conv/winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {

// Cycles for each count below, of the direct, thin and Winograd kernels. They come from timings on
// Zen 5. Fitting them to Zen 3 made its choices only 1% quicker, so one table serves every CPU.
constexpr StepCounts kCosts[] = {
    {1, 2, 1.5, 1, 5, 3, 8}, {0.75, 3, 0.6, 3, 0.8, 2}, {0.5, 200, 500, 150, 150}};

// What the counts are made of. The pass writes every row of `out`.
struct LayerSizes {
  double sources, targets, taps, ins, outs, in_vectors, out_vectors, tiles, pixels;

  LayerSizes(const Pass& pass, const Weight& weight, const Rows& out)
      : sources(pass.source_planes),
        targets(pass.target_planes),
        taps(weight.taps),
        ins(weight.in_channels),
        outs(weight.out_channels),
        in_vectors(ceil_div(weight.in_channels, kLanes<float>)),
        out_vectors(ceil_div(weight.out_channels, kLanes<float>)),
        tiles(double(out.batch) * pass.tiles),
        pixels(double(out.batch) * out.rows / targets) {}
};

inline StepCounts direct_steps(const LayerSizes& n, bool paired, bool copies) {
  const double pixels = std::max<double>(n.pixels, kTileRows), reads = pixels * n.taps;
  const double sums = reads * std::max(n.out_vectors / 2, 0.7);  // a lone vector waits for itself
  const double products = sums * (paired ? n.ins / 2 : n.ins);
  const double copied = copies ? reads * (1 + (1 + paired) * n.in_vectors) : 0;
  const double results = pixels * n.targets, packed = n.taps * n.ins * n.out_vectors;
  return {products, sums, reads, copied, results, results * n.out_vectors, packed};
}

inline StepCounts thin_steps(const LayerSizes& n, bool weight_grad) {
  constexpr int kStep = kLanes<float>;
  const double weights = n.taps * n.ins * (weight_grad ? round_up(int(n.outs), kStep / 4) : n.outs);
  const double cells = n.tiles * kTilePixels, reads = cells * n.sources, writes = cells * n.targets;
  return {cells * weights / kStep, reads, reads * n.ins, writes, writes * n.outs, weights};
}

inline StepCounts winograd_steps(const LayerSizes& n, const Pass& pass, bool weight_grad) {
  double points = 0;
  for (int pair = 0; pair < n.sources * n.targets; ++pair) {
    points += __builtin_popcountll(
        points_in_use(pass, pair / pass.source_planes, pair % pass.source_planes));
  }
  const double squares =
      std::max({n.pixels / kSquarePixels, n.tiles, weight_grad ? 1.0 : kTileRows});
  const double depth = weight_grad ? round_up(int(n.ins), kTileRows) : n.ins + 3;
  const double windows = squares * n.sources, results = squares * n.targets * n.out_vectors;
  const double transformed = n.sources * n.targets * n.ins * n.out_vectors;
  return {squares * points * n.out_vectors * depth, windows * n.in_vectors, windows, results,
          transformed};
}

// `asked` is "auto", or the name of a kernel, which then runs wherever it applies.
inline CpuChoice choose_kernel(const std::string& asked, Dtype dtype, const Pass& pass,
                               const Weight& weight, const Rows& out, bool weight_grad) {
  const auto priced = [&](CpuKernel kernel, const StepCounts& steps, bool paired = false) {
    const double cycles =
        std::inner_product(steps.begin(), steps.end(), kCosts[int(kernel)].begin(), 0.0);
    return CpuChoice{kernel, paired, steps, cycles};
  };
  const LayerSizes sizes(pass, weight, out);
  const bool paired = multiplies_pairs(dtype, weight, weight_grad);
  const bool copies = weight_grad || (element_bytes(dtype) == 2 && !paired);
  CpuChoice best = priced(CpuKernel::direct, direct_steps(sizes, paired, copies), paired);
  if (dtype == Dtype::float64 || asked == "direct") return best;

  if (std::min(sizes.ins, sizes.outs) <= 16) {  // beyond that, vectors of channels are full enough
    const CpuChoice thin = priced(CpuKernel::thin, thin_steps(sizes, weight_grad));
    if (asked == "thin") return thin;
    if (thin.cycles < best.cycles) best = thin;
  }
  if (weight.taps >= kWindow) {
    const CpuChoice winograd =
        priced(CpuKernel::winograd, winograd_steps(sizes, pass, weight_grad));
    if (asked == "winograd" || winograd.cycles < best.cycles) return winograd;
  }
  return best;
}

}  // namespace OSLO_ISA
}  // namespace oslo

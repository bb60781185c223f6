// Chooses a convolution kernel from a rough count of the cycles that each would take on one core,
// at two vector multiplications a cycle. The other constants are fitted to timings on Zen 5.
#pragma once

#include "cpu/conv/gemm.h"
#include "cpu/conv/winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {

enum class Kernel { direct, thin, winograd };

struct Choice {
  Kernel kernel;
  double cycles;
};

// `asked` is "auto", "winograd" (wherever it applies) or "direct" (anything but Winograd).
// The pass writes every row of `out`.
inline Choice choose_kernel(const std::string& asked, Dtype dtype, const Pass& pass,
                            const Weight& weight, const Rows& out, bool weight_grad) {
  constexpr int kStep = kLanes<float>;
  const double sources = pass.source_planes, targets = pass.target_planes, taps = weight.taps;
  const double ins = weight.in_channels, outs = weight.out_channels;
  const double in_vectors = ceil_div(weight.in_channels, kStep);
  const double out_vectors = ceil_div(weight.out_channels, kStep);
  const double tiles = double(out.batch) * pass.tiles;
  const double pixels = double(out.batch) * out.rows / targets;

  const bool paired = multiplies_pairs(dtype, weight, weight_grad);
  const bool copies = weight_grad || (element_bytes(dtype) == 2 && !paired);
  const double depth = paired ? ins / 2 : ins, copied = copies ? 1 + (1 + paired) * in_vectors : 0;
  const double per_pixel = taps * (std::max(out_vectors / 2, 0.7) * (depth + 2) + 1.5 + copied) +
                           targets * (5 + 3 * out_vectors);
  Choice best{Kernel::direct,
              std::max<double>(pixels, kTileRows) * per_pixel + taps * ins * out_vectors * 8};
  if (dtype == Dtype::float64) return best;

  if (std::min(ins, outs) <= kStep) {
    const double products =
        taps * ins * (weight_grad ? round_up(weight.out_channels, kStep / 4) : outs);
    const double per_place =
        products * 0.75 / kStep + sources * (3 + 0.6 * ins) + targets * (3 + 0.8 * outs);
    const double cycles = tiles * kTilePixels * per_place + 2 * products;
    if (cycles < best.cycles) best = {Kernel::thin, cycles};
  }

  if (weight.taps >= kWindow && asked != "direct") {
    double points = 0;
    for (int pair = 0; pair < sources * targets; ++pair) {
      points += __builtin_popcountll(
          points_in_use(pass, pair / pass.source_planes, pair % pass.source_planes));
    }
    const double patches = std::max({pixels / kPatchPixels, tiles, weight_grad ? 1.0 : kTileRows});
    const double rows = weight_grad ? round_up(weight.in_channels, kTileRows) : ins + 3;
    const double per_patch = points * out_vectors * rows / 2 + sources * (in_vectors * 200 + 500) +
                             targets * out_vectors * 150;
    const double cycles = patches * per_patch + sources * targets * ins * out_vectors * 150;
    if (cycles < best.cycles || asked == "winograd") best = {Kernel::winograd, cycles};
  }
  return best;
}

}  // namespace OSLO_ISA
}  // namespace oslo

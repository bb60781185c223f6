// The convolution and its weight gradient on the CPU: lists the patches, and chooses a kernel.
#include "cpu/conv_kernels.h"
#include "cpu/memory.h"

namespace oslo {
namespace {

bool writes(const Pass& pass, const Patch& patch) {
  for (int q = 0; q < pass.target_planes; ++q) {
    for (int n = 0; n < kPatchPixels; ++n) {
      if (patch.targets(pass, q)[n / kPatch * kTileWidth + n % kPatch] >= 0) return true;
    }
  }
  return false;
}

Patches patches_of(const Pass& pass, int batch) {
  Patches patches;
  patches.reserve(size_t(batch) * pass.tiles * (kTilePixels / kPatchPixels));
  for (int tile = 0; tile < pass.tiles; ++tile) {
    for (int16_t y = 0; y < kTileHeight; y += kPatch) {
      for (int16_t x = 0; x < kTileWidth; x += kPatch) {
        if (writes(pass, {0, tile, y, x})) patches.push_back({0, tile, y, x});
      }
    }
  }
  const size_t each = patches.size();
  for (int sample = 1; sample < batch; ++sample) {
    for (size_t n = 0; n < each; ++n) {
      patches.push_back({sample, patches[n].tile, patches[n].y, patches[n].x});
    }
  }
  return patches;
}

// `pixels` is how many the layer has for each weight that it must transform.
bool use_winograd(const std::string& kernel, Dtype dtype, const Pass& pass, const Weight& weight,
                  const Patches& patches) {
  const bool applies = dtype != Dtype::float64 && weight.taps >= kWindow;
  if (!applies || kernel != "auto") return applies && kernel == "winograd";
  return weight.in_channels >= 8 && weight.out_channels >= 8 && patches.size() >= 8 && pass.tiles;
}

}  // namespace

template <>
void run<kIsa>(const ConvArgs& args, const Context& context) {
  ask_for_huge_pages(args.steps[0].out, args.dtype);
  for (const ConvStep& step : args.steps) {
    Patches patches = patches_of(step.pass, step.x.batch);
    // Redoing a patch needs its residual, so a step that adds in place is direct from the start.
    if (!patches.empty() && step.residual.data != step.out.data &&
        use_winograd(args.kernel, args.dtype, step.pass, step.weight, patches)) {
      patches = winograd_conv(step, args.dtype, patches, context);
    }
    if (!patches.empty()) direct_conv(step, args.dtype, patches, context);
  }
}

template <>
void run<kIsa>(const WeightGradArgs& args, const Context& context) {
  const WeightGradStep& step = args.step;
  const Patches patches = patches_of(step.pass, step.x.batch);
  require(!patches.empty(), "the weight gradient needs a pixel");
  if (!use_winograd(args.kernel, args.dtype, step.pass, step.grad_weight, patches) ||
      !winograd_weight_grad(step, args.dtype, patches, context)) {
    direct_weight_grad(step, args.dtype, patches, context);
  }
}

}  // namespace oslo

// The CPU convolution kernels, and the unit of work that they share: a patch of 4 x 4 places.
#pragma once

#include <vector>

#include "common/conv.h"
#include "cpu/simd.h"

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kPatch = 4, kPatchPixels = kPatch * kPatch;

struct Patch {
  int sample, tile;
  int16_t y, x;  // of its first place in the tile

  // Rows of these are kHaloWidth and kTileWidth apart.
  const int32_t* sources(const Pass& pass, int plane) const {
    return pass.halo(tile, plane) + y * kHaloWidth + x;
  }
  const int32_t* targets(const Pass& pass, int plane) const {
    return pass.outputs(tile, plane) + y * kTileWidth + x;
  }
};

using Patches = std::vector<Patch>;

void direct_conv(const ConvStep& step, Dtype dtype, const Patches& patches, const Context& context);

void direct_weight_grad(const WeightGradStep& step, Dtype dtype, const Patches& patches,
                        const Context& context);

}  // namespace OSLO_ISA
}  // namespace oslo

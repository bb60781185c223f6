// What conv.cu hands to each convolution kernel.
#pragma once

#include "common/conv.h"
#include "cuda/ptx.cuh"

namespace oslo {

// Tensor-core kernels see a signal in chunks: 128 bytes of each row, in eight 16-byte pieces.
constexpr int kPieceBytes = 16, kChunkPieces = 8, kChunkBytes = kPieceBytes * kChunkPieces;
constexpr int kBlockOutputs = 64, kWeightBlockBytes = kBlockOutputs * kChunkBytes;

// The weight in the signal's dtype, in blocks of one chunk of input channels by 64 output channels.
// A block is either a swizzled cell for each output, to be copied to shared memory as it is, or
// mma.sync's fragments in the order of fragments.cuh.
enum class WeightOrder { cells, fragments };

struct PackedWeight {
  char* data;
  WeightOrder order;
  int out_blocks, chunks, taps;

  OSLO_HD int blocks() const { return out_blocks * chunks * taps; }
  OSLO_HD int index(int out_block, int chunk, int tap) const {
    return (out_block * chunks + chunk) * taps + tap;
  }
  OSLO_HD char* block(int index) const { return data + int64_t{index} * kWeightBlockBytes; }
};

// The taps between one target plane and one source plane.
struct TapList {
  int count;
  struct Entry {
    int tap, first_piece;  // the piece is counted from the first cell of a pixel's window
  };
  Entry entries[kWindow + 1];  // the last may be read ahead, and is never used
};

// One for each pair of planes, in the order of `Pass::taps`.
struct TapLists {
  TapList of_pair[kMaxPlanePairs] = {};

  TapLists() = default;
  explicit TapLists(const Pass& pass) {
    for (int n = 0; n < pass.target_planes * pass.source_planes * kWindow; ++n) {
      const int spot = n % kWindow, tap = pass.taps[n / kWindow][spot];
      TapList& list = of_pair[n / kWindow];
      if (tap < 0) continue;
      list.entries[list.count++] = {tap, (spot / 3 * kHaloWidth + spot % 3) * kChunkPieces};
    }
  }
};

// The Hopper kernel's pipeline. Zeros leave the choice to it.
struct HopperShape {
  int tile_rows, halo_stages, weight_stages;
};

// Each split's share of the weight gradient: (splits, taps, out_channels, pitch) accumulators.
struct PartialSums {
  void* data;
  int splits, taps, out_channels, pitch;

  template <class A>
  OSLO_HD A* row(int split, int tap, int out) const {
    return static_cast<A*>(data) + ((int64_t{split} * taps + tap) * out_channels + out) * pitch;
  }
};

// How a weight-gradient kernel's blocks share the work: blockIdx.x is a pair of planes and a block
// of channels; blockIdx.y takes every gridDim.y-th tile of the batch.
struct GradJob {
  int target_plane, source_plane, first_out, first_in;

  __device__ __forceinline__ GradJob(const WeightGradStep& step, int outs, int ins) {
    const int in_blocks = ceil_div(step.grad_weight.in_channels, ins);
    const int out_blocks = ceil_div(step.grad_weight.out_channels, outs);
    const int pair = blockIdx.x / (in_blocks * out_blocks);
    first_in = blockIdx.x % in_blocks * ins;
    first_out = blockIdx.x / in_blocks % out_blocks * outs;
    source_plane = pair % step.pass.source_planes;
    target_plane = pair / step.pass.source_planes;
  }
};

struct GradLaunch {
  dim3 blocks;
  PartialSums sums;
};

// Splits the tiles among blocks of `outs` by `ins` channels, of which a multiprocessor runs
// `blocks_per_sm` at once. Each block leaves `shares` partial sums.
GradLaunch plan_weight_grad(const WeightGradArgs& args, int outs, int ins, int blocks_per_sm,
                            int shares, const Context& context);

void conv_general(Dtype, const ConvStep&, const Context&);
void conv_mma(Dtype, const ConvStep&, const PackedWeight&, const Context&);
void conv_listed(Dtype, const ConvStep&, const PackedWeight&, const Context&);
void conv_hopper(Dtype, const ConvStep&, const PackedWeight&, HopperShape, const Context&);
PartialSums weight_grad_general(const WeightGradArgs&, const Context&);
PartialSums weight_grad_mma(const WeightGradArgs&, const Context&);
PartialSums weight_grad_hopper(const WeightGradArgs&, const Context&);

// As visit_floating, for the types that tensor cores take.
template <class Function>
void visit_tensor_core(Dtype dtype, Function&& function) {
  if (dtype == Dtype::bfloat16) return function(BFloat16{});
  if (dtype == Dtype::float16) return function(Half{});
  require(dtype == Dtype::float32, "tensor-core kernels do not take this dtype");
  function(float{});
}

// Divides numbers below 2^31 by a multiplication; a GPU's division is some forty instructions.
struct Divisor {
  uint32_t value = 1, factor = 0;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    while (uint64_t{1} << shift < divisor) ++shift;
    factor = uint32_t((uint64_t{1} << (31 + shift)) / divisor + 1);
  }

  // Leaves the quotient in `number`, and returns the remainder.
  __device__ __forceinline__ uint32_t split(uint32_t& number) const {
    const uint32_t quotient = uint32_t(uint64_t{2 * number} * factor >> 32) >> shift;
    const uint32_t remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

// One block's or warpgroup's share of a pass: some rows of a tile, for one block of channels.
struct WorkItem {
  int out_block, target_plane, first_row, tile, sample;

  __device__ __forceinline__ const int32_t* halo(const Pass& pass, int plane) const {
    return pass.halo(tile, plane) + first_row * kHaloWidth;
  }
  __device__ __forceinline__ const int32_t* outputs(const Pass& pass) const {
    return pass.outputs(tile, target_plane) + first_row * kTileWidth;
  }
};

// A pass's items. Those that read the same halo are adjacent, so the L2 cache serves all but one.
struct WorkItems {
  Divisor out_blocks, planes, tiles;
  int count = 0;

  WorkItems() = default;
  WorkItems(const ConvStep& step, int channel_blocks, int rows)
      : out_blocks(channel_blocks), planes(step.pass.target_planes), tiles(step.pass.tiles) {
    const int64_t all =
        int64_t{step.x.batch} * tiles.value * planes.value * channel_blocks * (kTileHeight / rows);
    require(all < 1 << 30, "the signal is too large for one launch: split the batch");
    count = int(all);
  }

  template <int kRows>
  __device__ __forceinline__ WorkItem at(uint32_t index) const {
    constexpr uint32_t kParts = kTileHeight / kRows;
    WorkItem item;
    item.out_block = out_blocks.split(index);
    // Planes differ in cost; rotating them gives each persistent block a mixture.
    uint32_t rotated = planes.split(index);
    rotated += index;
    item.target_plane = planes.split(rotated);
    item.first_row = index % kParts * kRows;
    index /= kParts;
    item.tile = tiles.split(index);
    item.sample = index;
    return item;
  }
};

}  // namespace oslo

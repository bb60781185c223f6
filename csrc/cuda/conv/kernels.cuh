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
      const int place = n % kWindow, tap = pass.taps[n / kWindow][place];
      TapList& list = of_pair[n / kWindow];
      if (tap < 0) continue;
      list.entries[list.count++] = {tap, (place / 3 * kHaloWidth + place % 3) * kChunkPieces};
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

// Whether outputs can be written, and the residual read, in whole pieces.
template <class T>
bool has_aligned_outputs(const ConvStep& step) {
  return step.out.is_aligned<T>(8) && step.residual.is_aligned<T>(8);
}

template <class T>
__device__ __forceinline__ Pack<T, 8> narrow_eight(const Accumulator<T> (&values)[8]) {
  Pack<T, 8> narrowed;
#if OSLO_HAS_MMA
  if constexpr (sizeof(T) == 2) {
    const auto pair = [&](int i) { return ptx::narrow_pair<T>(values[i], values[i + 1]); };
    narrowed = bit_cast<Pack<T, 8>>(uint4{pair(0), pair(2), pair(4), pair(6)});
  } else
#endif
  {
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i) narrowed.lane[i] = narrow<T>(values[i]);
  }
  return narrowed;
}

// Adds the residual and the bias to eight adjacent channels of some pixels, and stores those that
// exist: as one piece or two if kAligned, else element by element.
template <class T, bool kAligned, int kPixels>
__device__ __forceinline__ void finish_outputs(const ConvStep& step, int sample,
                                               const int (&rows)[kPixels], int channel,
                                               Accumulator<T> (&sums)[kPixels][8]) {
  const int count = step.out.channels - channel;
  if (count <= 0) return;
  const auto for_each_sum = [&](auto&& visit) {
    OSLO_UNROLL
    for (int n = 0; n < 8 * kPixels; ++n) visit(sums[n / 8][n % 8], n / 8, n % 8);
  };
  if (step.residual.data) {
    Pack<T, 8> residuals[kPixels] = {};
    const T* first = step.residual.row<T>(sample, 0) + channel;
    for_each_sum([&](auto&, int pixel, int i) {
      if (rows[pixel] < 0) return;
      const T* residual = first + rows[pixel] * step.residual.row_stride;
      if (kAligned && i == 0) residuals[pixel] = *reinterpret_cast<const Pack<T, 8>*>(residual);
      if (!kAligned && i < count) residuals[pixel].lane[i] = residual[i];
    });
    for_each_sum([&](auto& sum, int pixel, int i) { sum += widen(residuals[pixel].lane[i]); });
  }
  if (step.bias) {
    Accumulator<T> bias[8];
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i)
      bias[i] = load_parameter<T>(step.bias, step.weight.dtype, channel + min(i, count - 1));
    for_each_sum([&](auto& sum, int, int i) { sum += bias[i]; });
  }
  if (step.relu) for_each_sum([](auto& sum, int, int) { sum = relu(sum); });
  T* first = step.out.row<T>(sample, 0) + channel;
  OSLO_UNROLL
  for (int pixel = 0; pixel < kPixels; ++pixel) {
    const Pack<T, 8> values = narrow_eight<T>(sums[pixel]);
    T* out = first + rows[pixel] * step.out.row_stride;
    if (kAligned && rows[pixel] >= 0) *reinterpret_cast<Pack<T, 8>*>(out) = values;
    OSLO_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (!kAligned && rows[pixel] >= 0 && i < count) out[i] = values.lane[i];
    }
  }
}

template <class T, int kPixels>
__device__ __forceinline__ void finish_outputs(const ConvStep& step, bool aligned, int sample,
                                               const int (&rows)[kPixels], int channel,
                                               Accumulator<T> (&sums)[kPixels][8]) {
  if (aligned) return finish_outputs<T, true>(step, sample, rows, channel, sums);
  finish_outputs<T, false>(step, sample, rows, channel, sums);
}

}  // namespace oslo

// Max pooling on CUDA. A thread takes 16 bytes of one row of the result. Blocks follow the tiles,
// so that the rows which windows share come from the L1 cache.
#include "common/max_pool.h"
#include "cuda/depthwise_tiles.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 3;  // sources whose loads overlap

// One thread's channels of one row of the result.
template <class T, int kLanes, bool kAdjoint>
struct Pooled {
  using Wide = Accumulator<T>;
  using Numbers = Pack<int32_t, kLanes>;

  const MaxPoolArgs& args;
  const int sample, row, channel;
  Wide values[kLanes];
  Numbers winners;
  bool is_first = true;

  __device__ __forceinline__ Pooled(const MaxPoolArgs& args, int sample, int row, int channel)
      : args(args), sample(sample), row(row), channel(channel) {
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) values[i] = kAdjoint ? 0 : -INFINITY, winners.lane[i] = -1;
  }

  __device__ __forceinline__ T* out() const { return args.out.row<T>(sample, row) + channel; }
  __device__ __forceinline__ Numbers& winners_at(int pooled_row) const {
    return *reinterpret_cast<Numbers*>(args.winners.row<int32_t>(sample, pooled_row) + channel);
  }

  // Takes in source(0) to source(count - 1).
  template <class SourceAt>
  __device__ __forceinline__ void take(int count, SourceAt&& source) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      int rows[kBatch];
      Words<T, kLanes> stored[kBatch] = {};
      Numbers won[kBatch] = {};
      OSLO_UNROLL
      for (int n = 0; n < kBatch; ++n) rows[n] = first + n < count ? source(first + n) : -1;
      OSLO_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        if (rows[n] < 0) continue;
        stored[n] =
            *reinterpret_cast<const Words<T, kLanes>*>(args.x.row<T>(sample, rows[n]) + channel);
        if (kAdjoint) won[n] = winners_at(rows[n]);
      }
      OSLO_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        if (rows[n] < 0) continue;
        Wide found[kLanes];
        load_lanes<T>(found, &stored[n]);
        OSLO_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (kAdjoint && won[n].lane[i] == row) values[i] += found[i];
          if (!kAdjoint && (is_first | beats(found[i], values[i]))) {
            values[i] = found[i], winners.lane[i] = rows[n];
          }
        }
        is_first = false;
      }
    }
  }
};

// Blocks are (parts of a tile, items), where an item is one tile of one sample.
template <class T, int kLanes, bool kAdjoint>
__global__ void __launch_bounds__(kThreads, 3)
    max_pool_kernel(const __grid_constant__ MaxPoolArgs args) {
  const DepthwisePass& pass = args.pass;
  const unsigned across = args.x.channels / kLanes, thread = blockIdx.x * kThreads + threadIdx.x;
  const int pixel = thread / across, channel = thread % across * kLanes;
  if (pixel >= pass.pixels()) return;
  for (unsigned item = blockIdx.y; item < unsigned(pass.tiles) * args.x.batch; item += gridDim.y) {
    const int sample = item / pass.tiles, tile = item % pass.tiles;
    Pooled<T, kLanes, kAdjoint> pooled(args, sample, pass.outputs(tile)[pixel], channel);
    if (pooled.row < 0) continue;
    const int32_t* line = pass.halo(tile) + pass.cell(pixel, 0, 0);
    for (int wy = 0; wy < pass.size; ++wy, line += pass.halo_width()) {
      pooled.take(pass.size, [&](int wx) { return line[wx]; });
    }
    store_lanes<T>(pooled.out(), pooled.values);
    if (!kAdjoint && args.winners.data) pooled.winners_at(pooled.row) = pooled.winners;
  }
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads, 3)
    max_pool_seam_kernel(const __grid_constant__ MaxPoolArgs args) {
  const Seams& seams = args.seams;
  const int across = args.x.channels / kLanes;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= int64_t{seams.count} * across) return;
  const int seam = thread / across, channel = thread % across * kLanes, first = seams.starts[seam];
  for (int sample = blockIdx.y; sample < args.x.batch; sample += gridDim.y) {
    Pooled<T, kLanes, true> pooled(args, sample, seams.rows[seam], channel);
    load_lanes<T>(pooled.values, pooled.out());
    pooled.take(seams.starts[seam + 1] - first,
                [&](int n) { return seams.terms[first + n].source; });
    store_lanes<T>(pooled.out(), pooled.values);
  }
}

template <class T, int kLanes>
void launch_max_pool(const MaxPoolArgs& args, const Context& context) {
  const int64_t across = args.x.channels / kLanes;
  const dim3 blocks(ceil_div(args.pass.pixels() * across, kThreads),
                    std::min(items_of(args.pass.tiles, args.x), kMaxGridHeight));
  if (!args.adjoint)
    return launch(max_pool_kernel<T, kLanes, false>, blocks, kThreads, 0, context, args);
  launch(max_pool_kernel<T, kLanes, true>, blocks, kThreads, 0, context, args);
  const dim3 seam_blocks(ceil_div(args.seams.count * across, kThreads),
                         std::min(args.x.batch, kMaxGridHeight));
  launch(max_pool_seam_kernel<T, kLanes>, seam_blocks, kThreads, 0, context, args);
}

}  // namespace

template <>
void run<Backend::cuda>(const MaxPoolArgs& args, const Context& context) {
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kLanes = 16 / sizeof(T);
    const bool aligned = args.x.is_aligned<T>(kLanes) && args.out.is_aligned<T>(kLanes) &&
                         args.winners.is_aligned<int32_t>(kLanes);
    (aligned ? launch_max_pool<T, kLanes> : launch_max_pool<T, 1>)(args, context);
  });
}

}  // namespace oslo

// The depthwise convolution on CUDA: the choice of kernel, the plain kernels that take any window
// and float64, and the seams of the adjoint.
#include "cuda/depthwise_tiles.cuh"

namespace oslo {
namespace {

constexpr int kChunk = 32;  // channels in a block
constexpr int kThreads = 256;
constexpr int kMaxSharedBytes = 64 << 10;  // what every supported GPU gives a block

// A warp takes the chunk's channels of one output at a time.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    depthwise_plain_kernel(const __grid_constant__ DepthwiseArgs args) {
  const DepthwisePass& pass = args.pass;
  const int channel = blockIdx.x * kChunk + threadIdx.x % kChunk;
  if (channel >= args.x.channels) return;
  for (unsigned item = blockIdx.y; item < unsigned(pass.tiles) * args.x.batch; item += gridDim.y) {
    const int sample = item / pass.tiles, tile = item % pass.tiles;
    for (int pixel = threadIdx.x / kChunk; pixel < pass.pixels(); pixel += kThreads / kChunk) {
      const int target = pass.outputs(tile)[pixel];
      if (target < 0) continue;
      Accumulator<T> sum = args.weight.bias_at<T>(channel);
      for (int wy = 0; wy < pass.size; ++wy) {
        const int32_t* sources = pass.halo(tile) + pass.cell(pixel, wy, 0);
        for (int wx = 0; wx < pass.size; ++wx) {
          sum += args.weight.at<T>(channel, args.tap(wy * pass.size + wx)) *
                 Source<T>(args.x, pass.means, sample, sources[wx])[channel];
        }
      }
      args.out.row<T>(sample, target)[channel] = narrow<T>(sum);
    }
  }
}

// A warp takes one tap at a time. `partial` is as for the tuned kernel.
template <class T>
__global__ void __launch_bounds__(kThreads)
    depthwise_plain_grad_kernel(const __grid_constant__ DepthwiseGradArgs args,
                                Accumulator<T>* const partial) {
  const DepthwisePass& pass = args.pass;
  const int channel = blockIdx.x * kChunk + threadIdx.x % kChunk, taps = pass.taps();
  if (channel >= args.x.channels) return;
  for (int tap = threadIdx.x / kChunk; tap <= taps; tap += kThreads / kChunk) {
    const int wy = tap / pass.size, wx = tap % pass.size;
    Accumulator<T> total = 0;
    for (unsigned item = blockIdx.y; item < unsigned(pass.tiles) * args.x.batch;
         item += gridDim.y) {
      const int sample = item / pass.tiles, tile = item % pass.tiles;
      Accumulator<T> sum = 0;
      for (int pixel = 0; pixel < pass.pixels(); ++pixel) {
        const int target = pass.outputs(tile)[pixel];
        if (target < 0) continue;
        Accumulator<T> term = widen(args.grad_out.row<T>(sample, target)[channel]);
        if (tap < taps) {
          const int source = pass.halo(tile)[pass.cell(pixel, wy, wx)];
          term *= Source<T>(args.x, pass.means, sample, source)[channel];
        }
        sum += term;
      }
      total += sum;
    }
    partial[(int64_t{blockIdx.y} * (taps + 1) + tap) * args.x.channels + channel] = total;
  }
}

// Block (chunk, tap) adds up the splits, always in the same order.
template <class T>
__global__ void __launch_bounds__(kThreads)
    depthwise_total_kernel(const DepthwiseWeight grad, const Accumulator<T>* const partial,
                           const int splits, const int channels) {
  auto* const staged = reinterpret_cast<Accumulator<T>*>(shared_memory());
  const int channel = blockIdx.x * kChunk + threadIdx.x % kChunk, tap = blockIdx.y;
  Accumulator<T> total = 0;
#pragma unroll 8
  for (int split = threadIdx.x / kChunk; split < splits; split += kThreads / kChunk) {
    total += partial[(int64_t{split} * gridDim.y + tap) * channels + min(channel, channels - 1)];
  }
  staged[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= kChunk || channel >= channels) return;
  for (int other = kChunk; other < kThreads; other += kChunk) total += staged[threadIdx.x + other];
  grad.set<T>(channel, tap, total);
}

// A thread adds the terms of `kLanes` channels of one row. With more than one, the block's weights
// are in shared memory.
template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads, 4)
    depthwise_seam_kernel(const __grid_constant__ DepthwiseArgs args) {
  using Wide = Accumulator<T>;
  constexpr int kAcross = kChunk / kLanes, kBatch = 4;  // terms whose loads overlap
  const Seams& seams = args.seams;
  const int lane = threadIdx.x % kAcross * kLanes, channel = blockIdx.x * kChunk + lane;
  const StagedWeights<kChunk> weights{kLanes > 1 ? reinterpret_cast<float*>(shared_memory())
                                                 : nullptr};
  if constexpr (kLanes > 1) weights.fill<T>(args, args.weight.taps, false), __syncthreads();
  if (channel >= args.x.channels) return;

  // Rows with like numbers of terms stand together, so samples come first.
  const unsigned items = seams.count * args.x.batch;
  for (unsigned item = blockIdx.y * (kThreads / kAcross) + threadIdx.x / kAcross; item < items;
       item += gridDim.y * (kThreads / kAcross)) {
    const int seam = item / args.x.batch, sample = item % args.x.batch;
    const int end = seams.starts[seam + 1];
    T* const out = args.out.row<T>(sample, seams.rows[seam]) + channel;
    Wide sums[kLanes];
    load_lanes<T>(sums, out);
    for (int first = seams.starts[seam]; first < end; first += kBatch) {
      Seams::Term terms[kBatch];
      Wide sources[kBatch][kLanes];
      OSLO_UNROLL
      for (int n = 0; n < kBatch; ++n) terms[n] = seams.terms[min(first + n, end - 1)];
      OSLO_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        load_lanes<T>(sources[n], args.x.row<T>(sample, terms[n].source) + channel);
      }
      OSLO_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        Wide weight[kLanes];
        if constexpr (kLanes > 1) weights.read(weight, terms[n].tap, lane);
        if constexpr (kLanes == 1) weight[0] = args.weight.at<T>(channel, terms[n].tap);
        const Wide share = terms[n].halves == 1 ? 0.5f : 1;
        OSLO_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (first + n < end) sums[i] += share * weight[i] * sources[n][i];
        }
      }
    }
    store_lanes<T>(out, sums);
  }
}

template <class T>
void add_seams(const DepthwiseArgs& args, bool whole_pieces, const Context& context) {
  const auto launch_with = [&](auto lanes, int shared_bytes) {
    const int64_t threads = int64_t{items_of(args.seams.count, args.x)} * (kChunk / lanes);
    const dim3 blocks(ceil_div(args.x.channels, kChunk),
                      std::min<int64_t>(ceil_div(threads, kThreads), kMaxGridHeight));
    launch(depthwise_seam_kernel<T, lanes>, blocks, kThreads, shared_bytes, context, args);
  };
  if constexpr (sizeof(T) < 8) {
    const int shared_bytes = StagedWeights<kChunk>::bytes(args.weight.taps);
    if (whole_pieces && shared_bytes <= kMaxSharedBytes) {
      return launch_with(std::integral_constant<int, 16 / sizeof(T)>{}, shared_bytes);
    }
  }
  launch_with(std::integral_constant<int, 1>{}, 0);
}

// A thread's channels, and how many blocks of the tallest tile a multiprocessor must have the
// registers for. These were the fastest on an H100.
struct Tuning {
  int lanes, resident_blocks;
};

// A short tile has too few threads for its halo and weights, unless each takes one channel.
constexpr Tuning pass_tuning(int size, int stride, bool is_short) {
  if (stride == 2 || (is_short && size > 3)) return {1, 3};
  return {2, size == 3 ? 8 : 4};
}

// A 7x7 window has so many sums that a thread can keep only one channel's.
constexpr Tuning gradient_tuning(int size, int stride) {
  if (size == 3) return {2, stride == 1 ? 6 : 5};
  return size == 5 && stride == 1 ? Tuning{2, 3} : Tuning{1, 2};
}

// Calls `function(Tiling{}, resident_blocks)` if there is a tuned kernel for this pass onto
// `target`.
template <class T, bool kGradient, class Function>
bool visit_tiling(const DepthwisePass& pass, const Rows& target, Function&& function) {
  bool tuned = false;
  if constexpr (sizeof(T) < 8) {
    visit_tuned_window(pass, [&](auto size, auto stride) {
      const auto with_height = [&](auto is_short) {
        constexpr int kSize = decltype(size)::value, kStride = decltype(stride)::value;
        constexpr Tuning kTuning = kGradient
                                       ? gradient_tuning(kSize, kStride)
                                       : pass_tuning(kSize, kStride, decltype(is_short)::value);
        using Tiles = Tiling<T, kSize, kStride, kTuning.lanes, kChunk / kTuning.lanes>;
        tuned = Tiles::shared_bytes(pass) <= kMaxSharedBytes && target.row_stride < 1 << 28;
        if (tuned) function(Tiles{}, std::integral_constant<int, kTuning.resident_blocks>{});
      };
      pass.height < kDepthwiseMaxHeight ? with_height(std::true_type{})
                                        : with_height(std::false_type{});
    });
  }
  return tuned;
}

}  // namespace

template <>
void run<Backend::cuda>(const DepthwiseArgs& args, const Context& context) {
  const DepthwisePass& pass = args.pass;
  const int chunks = ceil_div(args.x.channels, kChunk);
  const int64_t items = items_of(pass.tiles, args.x);
  // A block that takes several items reads its weights once, but every multiprocessor needs work.
  const int run = std::clamp<int64_t>(items * chunks / (8 * multiprocessors(context)), 1,
                                      pass.size > 3 ? 4 : 2);
  const dim3 blocks(chunks, std::min<int64_t>(ceil_div(items, run), kMaxGridHeight));
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    const bool whole_pieces = has_whole_pieces<T>(args.x) && has_whole_pieces<T>(args.out);
    const bool tuned = visit_tiling<T, false>(pass, args.out, [&](auto tiles, auto resident) {
      using Tiles = decltype(tiles);
      launch(depthwise_tile_kernel<Tiles, decltype(resident)::value>, blocks, Tiles::threads(pass),
             Tiles::shared_bytes(pass), context, args, whole_pieces);
    });
    if (!tuned) launch(depthwise_plain_kernel<T>, blocks, kThreads, 0, context, args);
    add_seams<T>(args, whole_pieces, context);
  });
}

template <>
void run<Backend::cuda>(const DepthwiseGradArgs& args, const Context& context) {
  const DepthwisePass& pass = args.pass;
  const int channels = args.x.channels, chunks = ceil_div(channels, kChunk);
  const int64_t items = items_of(pass.tiles, args.x);
  // One wave of blocks, each with the same number of items.
  const int wave = multiprocessors(context) *
                   gradient_tuning(pass.size, pass.stride).resident_blocks *
                   (kDepthwiseMaxHeight / pass.height);
  const int splits = ceil_div(items, ceil_div(items, std::max(wave / chunks, 1)));
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    using Wide = Accumulator<T>;
    auto* const partial =
        static_cast<Wide*>(context.scratch(sizeof(Wide) * splits * (pass.taps() + 1) * channels));
    const dim3 blocks(chunks, splits);
    const bool tuned = visit_tiling<T, true>(pass, args.grad_out, [&](auto tiles, auto resident) {
      using Tiles = decltype(tiles);
      launch(depthwise_tile_grad_kernel<Tiles, decltype(resident)::value>, blocks,
             Tiles::threads(pass), Tiles::halo_bytes(pass), context, args,
             has_whole_pieces<T>(args.x) && has_whole_pieces<T>(args.grad_out), partial);
    });
    if (!tuned) launch(depthwise_plain_grad_kernel<T>, blocks, kThreads, 0, context, args, partial);
    launch(depthwise_total_kernel<T>, dim3(chunks, pass.taps() + 1), kThreads,
           kThreads * sizeof(Wide), context, args.grad, partial, splits, channels);
  });
}

}  // namespace oslo

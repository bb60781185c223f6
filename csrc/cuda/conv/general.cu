// The convolution and its weight gradient without tensor cores: every dtype, every GPU, any
// alignment. Both keep widened values in at most 48 KB of shared memory.
#include "cuda/conv/epilogue.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;

template <class T>
__device__ __forceinline__ Accumulator<T> read(const Rows& signal, int sample, int row,
                                               int channel) {
  return row >= 0 && channel < signal.channels ? widen(signal.row<T>(sample, row)[channel]) : 0;
}

template <class T, class Step>
__device__ __forceinline__ Accumulator<T> read_source(const Step& step, int sample, int source,
                                                      int channel) {
  if (source < 0 || channel >= step.x.channels) return 0;
  return widen(source_row<T>(step.x, step.mean_rows, sample, source)[channel]);
}

// A block makes 32 channels of one tile, and a thread 8 channels of 4 pixels in a column.
template <class Wide>
struct ConvShared {
  static constexpr int kOuts = 32, kIns = 64 / sizeof(Wide);
  Pack<Wide, 8> weight[kWindow][kIns][kOuts / 8];
  Wide halo[kIns][kHaloCells + 1];
};

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    conv_general_kernel(const __grid_constant__ ConvStep step, const WorkItems items,
                        const bool aligned) {
  using Wide = Accumulator<T>;
  using Shared = ConvShared<Wide>;
  constexpr int kIns = Shared::kIns, kOuts = Shared::kOuts;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Pass& pass = step.pass;
  const Weight& weight = step.weight;
  const WorkItem item = items.at<kTileHeight>(blockIdx.x);
  const int column = threadIdx.x % 8, top = threadIdx.x / 8 % 8 * 4, group = threadIdx.x / 64;

  Wide sums[4 * 8] = {};
  for (int plane = 0; plane < pass.source_planes; ++plane) {
    for (int first = 0; first < weight.in_channels; first += kIns) {
      __syncthreads();
      for (int n = threadIdx.x; n < kHaloCells * kIns; n += kThreads) {
        const int row = item.halo(pass, plane)[n / kIns];
        shared.halo[n % kIns][n / kIns] = read_source<T>(step, item.sample, row, first + n % kIns);
      }
      for (int n = threadIdx.x; n < kWindow * kIns * kOuts; n += kThreads) {
        const int o = n % kOuts, i = n / kOuts % kIns, spot = n / kOuts / kIns;
        const int out = item.out_block * kOuts + o, tap = pass.tap(item.target_plane, plane, spot);
        const bool exists = tap >= 0 && out < weight.out_channels && first + i < weight.in_channels;
        shared.weight[spot][i][o / 8].lane[o % 8] =
            exists
                ? load_parameter<T>(weight.data, weight.dtype, weight.offset(out, first + i, tap))
                : 0;
      }
      __syncthreads();
      for (int spot = 0; spot < kWindow; ++spot) {
        if (pass.tap(item.target_plane, plane, spot) < 0) continue;
        const int cell = (top + spot / 3) * kHaloWidth + column + spot % 3;
#pragma unroll 4
        for (int i = 0; i < kIns; ++i) {
          const Pack<Wide, 8> factors = shared.weight[spot][i][group];
          OSLO_UNROLL
          for (int y = 0; y < 4; ++y) {
            const Wide value = shared.halo[i][cell + y * kHaloWidth];
            OSLO_UNROLL
            for (int o = 0; o < 8; ++o) sums[8 * y + o] += value * factors.lane[o];
          }
        }
      }
    }
  }
  int rows[4];
  OSLO_UNROLL
  for (int y = 0; y < 4; ++y) rows[y] = item.outputs(pass)[(top + y) * kTileWidth + column];
  finish_outputs<T>(step, aligned, item.sample, rows, item.out_block * kOuts + 8 * group, sums);
}

// A block sums 64 by 16 channels over strips of 8 rows, and a thread 4 by 1 for all nine spots.
constexpr int kGradOuts = 64, kGradIns = 16, kStripRows = 8;

template <class Wide>
struct GradShared {
  Pack<Wide, 4> grad_out[kStripRows * kTileWidth][kGradOuts / 4];
  Wide halo[(kStripRows + 2) * kHaloWidth][kGradIns];
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    weight_grad_general_kernel(const __grid_constant__ WeightGradStep step,
                               const PartialSums partial) {
  using Wide = Accumulator<T>;
  GradShared<Wide>& shared = *reinterpret_cast<GradShared<Wide>*>(shared_memory());
  const Pass& pass = step.pass;
  const GradJob job(step, kGradOuts, kGradIns);
  const int in = threadIdx.x % kGradIns, group = threadIdx.x / kGradIns;

  Wide sums[kWindow][4] = {};
  for (int index = blockIdx.y; index < step.x.batch * pass.tiles; index += gridDim.y) {
    const int tile = index % pass.tiles, sample = index / pass.tiles;
    for (int top = 0; top < kTileHeight; top += kStripRows) {
      const int32_t* targets = pass.outputs(tile, job.target_plane) + top * kTileWidth;
      const int32_t* sources = pass.halo(tile, job.source_plane) + top * kHaloWidth;
      __syncthreads();
      for (int n = threadIdx.x; n < kStripRows * kTileWidth * kGradOuts; n += kThreads) {
        const int o = n % kGradOuts, pixel = n / kGradOuts;
        shared.grad_out[pixel][o / 4].lane[o % 4] =
            read<T>(step.grad_out, sample, targets[pixel], job.first_out + o);
      }
      for (int cell = group; cell < (kStripRows + 2) * kHaloWidth; cell += kThreads / kGradIns) {
        shared.halo[cell][in] = read_source<T>(step, sample, sources[cell], job.first_in + in);
      }
      __syncthreads();
#pragma unroll 1
      for (int y = 0; y < kStripRows; ++y) {
#pragma unroll 2
        for (int x = 0; x < kTileWidth; ++x) {
          const Pack<Wide, 4> grads = shared.grad_out[y * kTileWidth + x][group];
          OSLO_UNROLL
          for (int spot = 0; spot < kWindow; ++spot) {
            const Wide value = shared.halo[(y + spot / 3) * kHaloWidth + x + spot % 3][in];
            OSLO_UNROLL
            for (int o = 0; o < 4; ++o) sums[spot][o] += value * grads.lane[o];
          }
        }
      }
    }
  }
  OSLO_UNROLL
  for (int n = 0; n < kWindow * 4; ++n) {
    const int tap = pass.tap(job.target_plane, job.source_plane, n / 4);
    const int out = job.first_out + 4 * group + n % 4;
    if (tap < 0 || out >= partial.out_channels || job.first_in + in >= partial.pitch) continue;
    partial.row<Wide>(blockIdx.y, tap, out)[job.first_in + in] = sums[n / 4][n % 4];
  }
}

}  // namespace

void conv_general(Dtype dtype, const ConvStep& step, const Context& context) {
  visit_floating(dtype, [&](auto element) {
    using T = decltype(element);
    using Shared = ConvShared<Accumulator<T>>;
    const WorkItems items(step, ceil_div(step.out.channels, Shared::kOuts), kTileHeight);
    launch(conv_general_kernel<T>, items.count, kThreads, sizeof(Shared), context, step, items,
           has_aligned_outputs<T>(step));
  });
}

PartialSums weight_grad_general(const WeightGradArgs& args, const Context& context) {
  const GradLaunch plan = plan_weight_grad(args, kGradOuts, kGradIns, 3, 1, context);
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    launch(weight_grad_general_kernel<T>, plan.blocks, kThreads, sizeof(GradShared<Accumulator<T>>),
           context, args.step, plan.sums);
  });
  return plan.sums;
}

}  // namespace oslo

// How a warpgroup of conv_hopper.cu turns its sums into rows of the output.
//
// Warp w holds channels 16 w to 16 w + 15. In lane 4 g + t, sums[4 y + 2 h + i] is channel 8 h + g
// of those, at the tile's row y and column 2 t + i.
#pragma once

#include "cuda/pipeline_hopper.cuh"

namespace oslo {

constexpr int kRoundPixels = 32;
constexpr int kStagingBytes = 2 * kRoundPixels * kChunkBytes;

__device__ __forceinline__ int first_own_channel(const WorkItem& item) {
  return item.out_block * kBlockOutputs + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

template <class T, int kCount>
__device__ __forceinline__ void start_from_bias(float (&sums)[kCount], const ConvStep& step,
                                                const WorkItem& item) {
  float bias[2];
  OSLO_UNROLL
  for (int h = 0; h < 2; ++h) {
    const int channel = first_own_channel(item) + 8 * h;
    const bool exists = step.bias && channel < step.out.channels;
    bias[h] = exists ? load_parameter<T>(step.bias, step.weight.dtype, channel) : 0;
  }
  OSLO_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = bias[i / 2 % 2];
}

// 16-bit outputs in whole pieces. Rounds of four tile rows are transposed through two alternating
// buffers; then each warp takes one of the rows, and a lane one piece of two of its pixels.
template <class T, int kRows>
class StagedStore {
 public:
  // Made before the products start, so that the table has been read by the time that they end.
  __device__ __forceinline__ StagedStore(const ConvStep& step, const WorkItem& item)
      : step_(step), item_(item) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    OSLO_UNROLL
    for (int i = 0; i < kRounds / 4; ++i) {
      const int round = 4 * i + lane / 8;
      rows_[i] = __ldg(item.outputs(step.pass) + kRoundPixels * round + 8 * warp + lane % 8);
    }
  }

  __device__ __forceinline__ void operator()(const float (&sums)[4 * kRows], uint32_t staging,
                                             int barrier) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, piece = lane % 8;
    const int channel = item_.out_block * kBlockOutputs + 8 * piece;
    const auto row_of = [&](int n) {  // n counts this lane's pixels, two to a round
      const int row = __shfl_sync(~0u, rows_[n / 8], n % 8 * 4 + lane / 8);
      return channel < step_.out.channels ? row : -1;
    };

    // All loads start before the first store, which for all the compiler knows could alias them.
    uint4 residuals[2 * kRounds] = {};
    if (step_.residual.data) {
      const T* first = step_.residual.row<T>(item_.sample, 0) + channel;
      OSLO_UNROLL
      for (int n = 0; n < 2 * kRounds; ++n) {
        const int row = row_of(n);
        if (row >= 0)
          residuals[n] = *reinterpret_cast<const uint4*>(first + row * step_.residual.row_stride);
      }
    }

    T* first = step_.out.row<T>(item_.sample, 0) + channel;
    const float lowest = step_.relu ? 0.f : -INFINITY;
    const uint32_t floor = ptx::narrow_pair<T>(lowest, lowest);
    OSLO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t buffer = staging + round % 2 * kRoundPixels * kChunkBytes;
      OSLO_UNROLL
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4];
        OSLO_UNROLL
        for (int m = 0; m < 4; ++m) {
          const int at = 16 * round + 8 * half + 2 * m;
          pairs[m] = ptx::narrow_pair<T>(sums[at], sums[at + 1]);
        }
        const int pixel = 16 * half + lane / 16 * 8 + lane % 8;
        ptx::store_matrices_transposed(piece_address(buffer, pixel, 2 * warp + lane / 8 % 2),
                                       pairs);
      }
      ptx::sync_named(barrier, kWarpgroup);  // this buffer is written, and the other has been read
      OSLO_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint4 sum =
            ptx::load_shared(piece_address(buffer, 8 * warp + 4 * half + lane / 8, piece));
        const uint4& residual = residuals[2 * round + half];
        const int row = row_of(2 * round + half);
        const uint4 result{ptx::add_pairs_above<T>(sum.x, residual.x, floor),
                           ptx::add_pairs_above<T>(sum.y, residual.y, floor),
                           ptx::add_pairs_above<T>(sum.z, residual.z, floor),
                           ptx::add_pairs_above<T>(sum.w, residual.w, floor)};
        if (row >= 0) *reinterpret_cast<uint4*>(first + row * step_.out.row_stride) = result;
      }
    }
  }

 private:
  static constexpr int kRounds = kRows * kTileWidth / kRoundPixels;
  const ConvStep& step_;
  const WorkItem& item_;
  int rows_[kRounds / 4];
};

// Any dtype and alignment: each thread stores the elements that it holds. In float32, eight lanes
// fill one 32-byte sector.
template <class T, int kRows>
class DirectStore {
 public:
  __device__ __forceinline__ DirectStore(const ConvStep& step, const WorkItem& item)
      : step_(step), item_(item) {
    OSLO_UNROLL
    for (int i = 0; i < kRows / 4; ++i)
      rows_[i] = lane_row(item.outputs(step.pass), kRows * kTileWidth, i);
  }

  __device__ __forceinline__ void operator()(float (&sums)[4 * kRows], uint32_t, int) const {
    const int channel = first_own_channel(item_), channels_left = step_.out.channels - channel;
    if (channels_left + int(threadIdx.x % 32 / 4) <= 0)
      return;  // true of the whole warp or none of it
    const auto for_each_element = [&](const Rows& signal, auto&& visit) {
      T* first = signal.row<T>(item_.sample, 0) + channel;
      OSLO_UNROLL
      for (int n = 0; n < 2 * kRows; ++n) {
        const int y = n / 2, i = n % 2;
        const int row = __shfl_sync(~0u, rows_[y / 4], y % 4 * 8 + threadIdx.x % 4 * 2 + i);
        T* element = first + row * signal.row_stride;
        visit(sums[4 * y + i], element, row >= 0 && channels_left > 0);
        visit(sums[4 * y + 2 + i], element + 8, row >= 0 && channels_left > 8);
        if (sizeof(T) == 2 && n % 16 == 15) __syncwarp();  // more loads in flight would spill
      }
    };
    if (step_.residual.data) {
      for_each_element(step_.residual, [](float& sum, const T* element, bool exists) {
        sum += widen(exists ? *element : T{});
      });
    }
    const float lowest = step_.relu ? 0.f : -INFINITY;
    for_each_element(step_.out, [lowest](float& sum, T* element, bool exists) {
      if (exists) *element = narrow<T>(sum < lowest ? lowest : sum);
    });
  }

 private:
  const ConvStep& step_;
  const WorkItem& item_;
  int rows_[kRows / 4];
};

}  // namespace oslo

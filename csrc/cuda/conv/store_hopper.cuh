// How a warpgroup of hopper.cu turns its sums into rows of the output.
//
// Warp w holds channels 16 w to 16 w + 15. In lane 4 g + t, sums[4 y + 2 h + i] is channel 8 h + g
// of those, at the tile's row y and column 2 t + i.
#pragma once

#include "cuda/conv/pipeline_hopper.cuh"

namespace oslo {

constexpr int kRoundPixels = 32;
constexpr int kStagingBytes = 2 * kRoundPixels * kChunkBytes;

__device__ __forceinline__ int first_own_channel(const WorkItem& item) {
  return item.out_block * kBlockOutputs + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

// That of a thread's two channels.
struct Bias {
  float values[2];

  template <class T>
  __device__ __forceinline__ static Bias of(const ConvStep& step, const WorkItem& item) {
    const auto value = [&](int channel) {
      const bool exists = step.bias && channel < step.out.channels;
      return exists ? load_parameter<T>(step.bias, step.weight.dtype, channel) : 0.f;
    };
    return {{value(first_own_channel(item)), value(first_own_channel(item) + 8)}};
  }

  template <int kCount>
  __device__ __forceinline__ void add_to(float (&sums)[kCount]) const {
    OSLO_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] += values[i / 2 % 2];
  }
};

// 16-bit outputs. Rounds of four tile rows are transposed through two alternating buffers, and each
// warp then stores one of the rows: in whole pieces if kAligned, else element by element.
template <class T, int kRows, bool kAligned>
class StagedStore {
 public:
  // Made before the products start, so that the table has been read by the time that they end.
  __device__ __forceinline__ StagedStore(const ConvStep& step, const WorkItem& item)
      : step_(step), sample_(item.sample), first_channel_(item.out_block * kBlockOutputs) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    OSLO_UNROLL
    for (int i = 0; i < kRounds / 4; ++i) {
      const int round = 4 * i + lane / 8;
      rows_[i] = __ldg(item.outputs(step.pass) + kRoundPixels * round + 8 * warp + lane % 8);
    }
  }

  __device__ __forceinline__ void operator()(const float (&sums)[4 * kRows], uint32_t staging,
                                             int barrier) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    // All loads start before the first store, which for all the compiler knows could alias them.
    uint4 residuals[kRounds][2] = {};
    if (kAligned && step_.residual.data) {
      OSLO_UNROLL
      for (int n = 0; n < 2 * kRounds; ++n) {
        const auto [piece, exists] = own_piece(step_.residual, n / 2, n % 2);
        if (exists) residuals[n / 2][n % 2] = *piece;
      }
    }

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
      const uint32_t own_row = buffer + warp * kTileWidth * kChunkBytes;
      if (kAligned) store_pieces(own_row, round, residuals[round]);
      if (!kAligned) store_elements(own_row, round);
    }
  }

 private:
  static constexpr int kRounds = kRows * kTileWidth / kRoundPixels;

  struct Piece {
    uint4* at;
    bool exists;
  };

  __device__ __forceinline__ int row_of(int round, int column) const {
    return __shfl_sync(~0u, rows_[round / 4], round % 4 * 8 + column);
  }

  // A lane has the same piece of two pixels in each round.
  __device__ __forceinline__ Piece own_piece(const Rows& signal, int round, int half) const {
    const int lane = threadIdx.x % 32, channel = first_channel_ + 8 * (lane % 8);
    const int row = row_of(round, 4 * half + lane / 8);
    char* first = reinterpret_cast<char*>(signal.row<T>(sample_, 0) + channel);
    return {reinterpret_cast<uint4*>(first + int64_t{row} * int(signal.row_stride * sizeof(T))),
            row >= 0 && channel < signal.channels};
  }

  __device__ __forceinline__ void store_pieces(uint32_t cells, int round,
                                               const uint4 (&residuals)[2]) const {
    const int lane = threadIdx.x % 32;
    const float lowest = step_.relu ? 0.f : -INFINITY;
    const uint32_t floor = ptx::narrow_pair<T>(lowest, lowest);
    const Piece pieces[2] = {own_piece(step_.out, round, 0), own_piece(step_.out, round, 1)};
    const uint4 sums[2] = {ptx::load_shared(piece_address(cells, lane / 8, lane % 8)),
                           ptx::load_shared(piece_address(cells, 4 + lane / 8, lane % 8))};
    OSLO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint4 &sum = sums[half], &residual = residuals[half];
      ptx::store_if(pieces[half].exists, pieces[half].at,
                    {ptx::add_pairs_above<T>(sum.x, residual.x, floor),
                     ptx::add_pairs_above<T>(sum.y, residual.y, floor),
                     ptx::add_pairs_above<T>(sum.z, residual.z, floor),
                     ptx::add_pairs_above<T>(sum.w, residual.w, floor)});
    }
  }

  // Four lanes share a pixel.
  __device__ __forceinline__ void store_elements(uint32_t cells, int round) const {
    const int lane = threadIdx.x % 32, row = row_of(round, lane / 4);
    const int count = row < 0 ? 0 : min(step_.out.channels - first_channel_, kBlockOutputs);
#pragma unroll 1
    for (int i = lane % 4; i < count; i += 4) {
      float value =
          widen(T{ptx::load_shared_half(piece_address(cells, lane / 4, i / 8) + i % 8 * 2)});
      if (step_.residual.data)
        value += widen(step_.residual.row<T>(sample_, row)[first_channel_ + i]);
      step_.out.row<T>(sample_, row)[first_channel_ + i] =
          narrow<T>(step_.relu ? relu(value) : value);
    }
    __syncwarp();
  }

  const ConvStep& step_;
  int sample_, first_channel_;
  int rows_[kRounds / 4];
};

// float32 outputs. Each thread stores the elements that it holds; eight lanes fill a 32-byte
// sector.
template <int kRows>
class DirectStore {
 public:
  __device__ __forceinline__ DirectStore(const ConvStep& step, const WorkItem& item)
      : step_(step), sample_(item.sample), channel_(first_own_channel(item)) {
    OSLO_UNROLL
    for (int i = 0; i < kRows / 4; ++i)
      rows_[i] = lane_row(item.outputs(step.pass), kRows * kTileWidth, i);
  }

  __device__ __forceinline__ void operator()(float (&sums)[4 * kRows], uint32_t, int) const {
    const int channels_left = step_.out.channels - channel_;
    const auto for_each_element = [&](const Rows& signal, auto&& visit) {
      float* first = signal.row<float>(sample_, 0) + channel_;
      OSLO_UNROLL
      for (int n = 0; n < 2 * kRows; ++n) {
        const int y = n / 2, i = n % 2;
        const int row = __shfl_sync(~0u, rows_[y / 4], y % 4 * 8 + threadIdx.x % 4 * 2 + i);
        float* element = first + int64_t{row} * int(signal.row_stride);
        visit(sums[4 * y + i], element, row >= 0 && channels_left > 0);
        visit(sums[4 * y + 2 + i], element + 8, row >= 0 && channels_left > 8);
      }
    };
    if (step_.residual.data) {
      for_each_element(step_.residual, [](float& sum, const float* element, bool exists) {
        sum += exists ? *element : 0.f;
      });
    }
    const float lowest = step_.relu ? 0.f : -INFINITY;
    for_each_element(step_.out, [lowest](float& sum, float* element, bool exists) {
      ptx::store_if(exists, element, sum < lowest ? lowest : sum);
    });
  }

 private:
  const ConvStep& step_;
  int sample_, channel_;
  int rows_[kRows / 4];
};

}  // namespace oslo

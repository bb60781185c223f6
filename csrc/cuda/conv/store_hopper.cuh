// How a warpgroup of hopper.cu turns its sums into rows of the output.
//
// Warp w holds channels 16 w to 16 w + 15. In lane 4 g + t, sums[4 y + 2 h + i] is channel 8 h + g
// of those, at the tile's row y and column 2 t + i.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/pipeline_hopper.cuh"

namespace oslo {

constexpr int kRoundPixels = 32;
constexpr int kStagingBytes = 2 * kRoundPixels * kChunkBytes;

__device__ __forceinline__ int first_own_channel(const WorkItem& item) {
  return item.out_block * kBlockOutputs + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

// Two 16-bit sums in one register, which one instruction handles.
template <class T>
struct SumPair {
  uint32_t bits;

  __device__ __forceinline__ SumPair operator+(SumPair other) const {
    return {ptx::add_pairs<T>(bits, other.bits)};
  }
  friend __device__ __forceinline__ SumPair at_least(SumPair sum, float floor) {
    return {ptx::max_pairs<T>(sum.bits, ptx::narrow_pair<T>(floor, floor))};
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
        const auto pairs =
            bit_cast<Pack<uint32_t, 4>>(narrow_eight<T>(sums + 16 * round + 8 * half));
        const int pixel = 16 * half + lane / 16 * 8 + lane % 8;
        ptx::store_matrices_transposed(piece_address(buffer, pixel, 2 * warp + lane / 8 % 2),
                                       pairs.lane);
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
    const Piece pieces[2] = {own_piece(step_.out, round, 0), own_piece(step_.out, round, 1)};
    const uint4 staged[2] = {ptx::load_shared(piece_address(cells, lane / 8, lane % 8)),
                             ptx::load_shared(piece_address(cells, 4 + lane / 8, lane % 8))};
    using Sums = Pack<SumPair<T>, 8>;
    Sums sums = bit_cast<Sums>(staged);
    add_residual_and_activate<Skip::nothing>(step_, sums.lane, [&](auto&& add) {
      OSLO_UNROLL
      for (int n = 0; n < 8; ++n) add(n, bit_cast<Sums>(residuals).lane[n]);
    });
    OSLO_UNROLL
    for (int half = 0; half < 2; ++half) {
      ptx::store_if(pieces[half].exists, pieces[half].at,
                    bit_cast<Pack<uint4, 2>>(sums).lane[half]);
    }
  }

  // Four lanes share a pixel.
  __device__ __forceinline__ void store_elements(uint32_t cells, int round) const {
    const int lane = threadIdx.x % 32, row = row_of(round, lane / 4);
    const int count = row < 0 ? 0 : min(step_.out.channels - first_channel_, kBlockOutputs);
#pragma unroll 1
    for (int i = lane % 4; i < count; i += 4) {
      const int channel = first_channel_ + i;
      float sum[1] = {
          widen(T{ptx::load_shared_half(piece_address(cells, lane / 4, i / 8) + i % 8 * 2)})};
      add_residual_and_activate<Skip::residual>(step_, sum, [&](auto&& add) {
        add(0, widen(step_.residual.row<T>(sample_, row)[channel]));
      });
      step_.out.row<T>(sample_, row)[channel] = narrow<T>(sum[0]);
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
        visit(4 * y + i, element, row >= 0 && channels_left > 0);
        visit(4 * y + 2 + i, element + 8, row >= 0 && channels_left > 8);
      }
    };
    add_residual_and_activate<Skip::residual>(step_, sums, [&](auto&& add) {
      for_each_element(step_.residual, [&](int n, const float* element, bool exists) {
        add(n, exists ? *element : 0.f);
      });
    });
    for_each_element(step_.out, [&](int n, float* element, bool exists) {
      ptx::store_if(exists, element, sums[n]);
    });
  }

 private:
  const ConvStep& step_;
  int sample_, channel_;
  int rows_[kRows / 4];
};

}  // namespace oslo

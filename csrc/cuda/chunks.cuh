// Chunks of rows in shared memory, as the tensor-core kernels keep them.
//
// A cell is one row's chunk: 128 bytes, whose pieces are permuted by bits 7 to 9 of the address.
// That is wgmma's 128-byte swizzle, and it also frees ldmatrix of bank conflicts. Since it depends
// on the address alone, a tap's shifted view of a halo tile is the same tile at another offset.
#pragma once

#include "cuda/conv/kernels.cuh"
#include "cuda/ptx.cuh"

namespace oslo {

OSLO_HD uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

OSLO_HD uint32_t piece_address(uint32_t tile, int cell, int piece) {
  return swizzled(tile + cell * kChunkBytes + piece * kPieceBytes);
}

OSLO_HD constexpr int halo_cells(int tile_rows) { return (tile_rows + 2) * kHaloWidth; }

// One chunk of one sample in global memory.
struct Chunk {
  const char* first_row;
  int row_bytes, pieces;
  int steps;  // tensor cores take two pieces at a step: 1, 2 or 4, and zeros follow the last piece
  int rows;   // those from here on are means
  const char* first_mean;
  int mean_bytes;

  template <class T>
  OSLO_HD static Chunk of(const Rows& signal, const Rows& mean_rows, int sample, int channel) {
    const int pieces = (signal.channels - channel) / int(kPieceBytes / sizeof(T));
    return {reinterpret_cast<const char*>(signal.row<T>(sample, 0) + channel),
            int(signal.row_stride * sizeof(T)),
            pieces,
            pieces > 4 ? 4 : (pieces + 1) / 2,
            signal.rows,
            reinterpret_cast<const char*>(mean_rows.row<T>(sample, 0) + channel),
            int(mean_rows.row_stride * sizeof(T))};
  }
};

// Calls `function` with a chunk's steps as a compile-time constant.
template <class Function>
__device__ __forceinline__ void visit_steps(int steps, Function&& function) {
  if (steps == 4) return function(std::integral_constant<int, 4>{});
  if (steps == 2) return function(std::integral_constant<int, 2>{});
  function(std::integral_constant<int, 1>{});
}

template <class T>
void require_whole_pieces(const Rows& signal) {
  require(signal.is_aligned<T>(kPieceBytes / sizeof(T)) && signal.row_stride < 1 << 28,
          "tensor-core kernels need rows of whole 16-byte pieces");
}

// The same in every lane, in a way that the compiler can see.
__device__ __forceinline__ int uniform_warp() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

constexpr int kNoCell = INT32_MAX;  // what lies past a table's end

// This lane's entry in a group of 32 from a table of rows.
__device__ __forceinline__ int lane_row(const int32_t* table, int cells, int group) {
  const int cell = 32 * group + threadIdx.x % 32;
  return cell < cells ? __ldg(table + cell) : kNoCell;
}

// A warp starts to copy a group of 32 cells, whose rows came from `lane_row`. Missing rows and
// pieces become zeros.
template <int kPieces>
__device__ __forceinline__ void gather_group(uint32_t tile, int group, int own_row,
                                             const Chunk& chunk, int lane = threadIdx.x % 32) {
  constexpr int kRoundCells = 32 / kPieces;
  const int piece = lane % kPieces, cell = 32 * group + lane / kPieces;
  const uint32_t address = piece_address(tile, cell, piece);
  const char* source = chunk.first_row + piece * kPieceBytes;
  int rows[kPieces], least = 0;
  OSLO_UNROLL
  for (int round = 0; round < kPieces; ++round) {
    rows[round] = __shfl_sync(~0u, own_row, round * kRoundCells + lane / kPieces);
    least = min(least, rows[round]);
  }
  // No row is below -1. Asking makes every copy wait for all shuffles, which then overlap; left
  // alone, ptxas puts each before its own copy, and they are slow while wgmma has shared memory.
  const int lowest_row = (piece < chunk.pieces) & (least >= -1) ? 0 : INT32_MAX;
  OSLO_UNROLL
  for (int round = 0; round < kPieces; ++round) {
    // The swizzle repeats after eight cells, and four cells flip its highest bit.
    const int ahead = round * kRoundCells;
    ptx::copy_async((address ^ ahead % 8 * kPieceBytes) + ahead * kChunkBytes,
                    ptx::row_address(source, rows[round], chunk.row_bytes),
                    rows[round] >= lowest_row, rows[round] < chunk.rows);
  }
  if (own_row >= chunk.rows && own_row != kNoCell) {  // means are few: one lane copies each
    const char* mean = ptx::row_address(chunk.first_mean, own_row - chunk.rows, chunk.mean_bytes);
#pragma unroll 1
    for (int i = 0; i < kPieces; ++i) {
      ptx::copy_async(piece_address(tile, 32 * group + lane, i), mean + i * kPieceBytes,
                      i < chunk.pieces);
    }
  }
}

// One warp's rows of a table that `kWarps` warps gather together. Reading them is a step of its
// own, so that it can run ahead of the copy.
template <int kCells, int kWarps>
struct Gather {
  static constexpr int kGroups = ceil_div(kCells, 32 * kWarps);
  int rows[kGroups];

  __device__ __forceinline__ Gather(const int32_t* table, int warp) {
    OSLO_UNROLL
    for (int i = 0; i < kGroups; ++i) rows[i] = lane_row(table, kCells, warp + i * kWarps);
  }

  // The first `kPieces` pieces of each row's chunk.
  template <int kPieces>
  __device__ __forceinline__ void copy_pieces(uint32_t tile, const Chunk& chunk, int warp,
                                              int lane = threadIdx.x % 32) const {
    Gather left = *this;  // shifts, since registers cannot be indexed and unrolling spills
#pragma unroll 1
    for (int group = warp; 32 * group < kCells; group += kWarps) {
      gather_group<kPieces>(tile, group, left.rows[0], chunk, lane);
      OSLO_UNROLL
      for (int i = 1; i < kGroups; ++i) left.rows[i - 1] = left.rows[i];
    }
  }

  __device__ __forceinline__ void copy(uint32_t tile, const Chunk& chunk, int warp) const {
    visit_steps(chunk.steps, [&](auto steps) {
      this->template copy_pieces<2 * decltype(steps)::value>(tile, chunk, warp);
    });
  }
};

// Stores two adjacent input channels of a weight gradient's partial sum, if they exist.
__device__ __forceinline__ void store_sum_pair(const PartialSums& sums, int split, int tap, int out,
                                               int in, float first, float second) {
  if (tap < 0 || out >= sums.out_channels || in >= sums.pitch) return;
  *reinterpret_cast<Pack<float, 2>*>(sums.row<float>(split, tap, out) + in) = {{first, second}};
}

}  // namespace oslo

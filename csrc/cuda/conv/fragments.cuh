// How mma.cu and listed.cu feed mma.sync.
//
// A slice is half a chunk: four pieces, which are two steps deep. The weights are mma's A, and a
// run of eight pixels its B. Both may take the depth in any one order, so lane 4 g + t simply takes
// piece t of pixel g, half of it for each step. Outputs are dealt to A's rows so that the lane sums
// channels 8 g to 8 g + 7, of pixels 2 t and 2 t + 1.
#pragma once

#include "cuda/chunks.cuh"

namespace oslo {

constexpr int kSlicePieces = 4, kSliceBytes = kSlicePieces * kPieceBytes;

// Where, in a block of `WeightOrder::fragments`, a lane's registers for one product lie. `pair` is
// which two of its eight outputs they serve.
OSLO_HD int fragment_offset(int slice, int step, int pair, int lane) {
  return (((slice * 2 + step) * 4 + pair) * 32 + lane) * kPieceBytes;
}

// A lane's registers for one product, from the same half of a piece of two outputs' weights.
OSLO_HD uint4 fragment_of(const uint4& first, const uint4& second, int half) {
  return half == 0 ? uint4{first.x, second.x, first.y, second.y}
                   : uint4{first.z, second.z, first.w, second.w};
}

// One step of one tap's weights, for 64 outputs.
struct WeightStep {
  uint4 of_pair[4];

  // `own` is this lane's first fragment of a slice, in a block of `WeightOrder::fragments`.
  __device__ __forceinline__ static WeightStep load(const char* own, int step) {
    WeightStep loaded;
    OSLO_UNROLL
    for (int pair = 0; pair < 4; ++pair)
      loaded.of_pair[pair] = piece_at(own + fragment_offset(0, step, pair, 0));
    return loaded;
  }

  template <WeightOrder kOrder>
  __device__ __forceinline__ static WeightStep load(const PackedWeight& packed, int out_block,
                                                    uint32_t slice, int tap, int step) {
    const char* block = packed.block(packed.index(out_block, slice / 2, tap));
    const int lane = threadIdx.x % 32;
    if constexpr (kOrder == WeightOrder::fragments) {
      return load(block + fragment_offset(slice % 2, 0, 0, lane), step);
    } else {
      const int piece = slice % 2 * kSlicePieces + lane % 4;
      WeightStep loaded;
      OSLO_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const int out = lane / 4 * 8 + 2 * pair;
        loaded.of_pair[pair] =
            fragment_of(piece_at(block + piece_address(0, out, piece)),
                        piece_at(block + piece_address(0, out + 1, piece)), step);
      }
      return loaded;
    }
  }

  __device__ __forceinline__ static uint4 piece_at(const char* address) {
    return __ldg(reinterpret_cast<const uint4*>(address));
  }
};

// A lane's sums for one run of eight pixels.
struct RunSums {
  float of_pair[4][4];

  __device__ __forceinline__ float at(int pixel, int channel) const {
    return of_pair[channel / 2][channel % 2 * 2 + pixel];
  }
};

#if OSLO_HAS_MMA
template <class T>
__device__ __forceinline__ uint4 as_operand(const uint4& piece) {
  if (sizeof(T) == 2) return piece;
  return {ptx::round_to_tf32(piece.x), ptx::round_to_tf32(piece.y), ptx::round_to_tf32(piece.z),
          ptx::round_to_tf32(piece.w)};
}

// `pieces` has this lane's piece of each run.
template <class T, int kRuns>
__device__ __forceinline__ void multiply_step(RunSums (&sums)[kRuns], const WeightStep& weights,
                                              const uint4* pieces, int step) {
  OSLO_UNROLL
  for (int n = 0; n < 4 * kRuns; ++n) {
    const uint4 &a = weights.of_pair[n % 4], &b = pieces[n / 4];
    ptx::mma<T>(sums[n / 4].of_pair[n % 4], {a.x, a.y, a.z, a.w}, step ? b.z : b.x,
                step ? b.w : b.y);
  }
}
#endif

}  // namespace oslo

// The tuned depthwise kernels: windows of 3, 5 and 7 at stride 1 and 2, in all dtypes but float64.
//
// A block takes one chunk of channels and a run of tiles. It gathers a tile's halo into shared
// memory, cell by cell, and a thread then holds a square of 4 x 4 outputs for a few adjacent
// channels in registers. Blocks are small, so that some compute while others wait for their halos.
#pragma once

#include "common/depthwise.h"
#include "cuda/ptx.cuh"

namespace oslo {

constexpr int kMaxGridHeight = 65535;  // in blocks

inline int items_of(int per_sample, const Rows& x) {
  const int64_t items = int64_t{per_sample} * x.batch;
  require(items <= INT32_MAX, "a signal is too long");
  return items;
}

// A source of any kind, to read one channel at a time.
template <class T>
struct Source {
  const T *first, *second;  // null for zeros
  bool is_mean;

  __device__ __forceinline__ Source(const Rows& x, const Means& means, int sample, int source)
      : is_mean(source >= x.rows) {
    const auto row = [&](int index) { return index < 0 ? nullptr : x.row<T>(sample, index); };
    first = row(is_mean ? means.pairs[2 * (source - x.rows)] : source);
    second = row(is_mean ? means.pairs[2 * (source - x.rows) + 1] : -1);
  }

  __device__ __forceinline__ Accumulator<T> operator[](int channel) const {
    const Accumulator<T> one = first ? widen(first[channel]) : 0;
    const Accumulator<T> other = second ? widen(second[channel]) : 0;
    return is_mean ? one / 2 + other / 2 : one;
  }
};

// Adjacent 16-bit channels move as words, which are cheaper to take apart.
template <class T, int kLanes>
using Words = std::conditional_t<(sizeof(T) > 2 || kLanes == 1), Pack<T, kLanes>,
                                 Pack<uint32_t, (kLanes + 1) / 2>>;

// From aligned memory.
template <class T, int kLanes>
__device__ __forceinline__ void load_lanes(Accumulator<T> (&to)[kLanes], const void* from) {
  if constexpr (sizeof(T) > 2 || kLanes == 1) {
    const Pack<T, kLanes> pack = *static_cast<const Pack<T, kLanes>*>(from);
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) to[i] = widen(pack.lane[i]);
  } else {
    const auto words = *static_cast<const Words<T, kLanes>*>(from);
    OSLO_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const uint32_t word = words.lane[i];
      to[2 * i] = widen(T{uint16_t(word)});
      to[2 * i + 1] = std::is_same_v<T, Half> ? widen(T{uint16_t(word >> 16)})
                                              : bit_cast<float>(word & 0xffff0000u);
    }
  }
}

template <class T, int kLanes>
__device__ __forceinline__ void store_lanes(void* to, const Accumulator<T> (&from)[kLanes]) {
  if constexpr (sizeof(T) > 2 || kLanes == 1 || !OSLO_HAS_MMA) {
    Pack<T, kLanes> pack;
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) pack.lane[i] = narrow<T>(from[i]);
    *static_cast<Pack<T, kLanes>*>(to) = pack;
  } else {
    Words<T, kLanes> words;
    OSLO_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      words.lane[i] = ptx::narrow_pair<T>(from[2 * i], from[2 * i + 1]);
    }
    *static_cast<Words<T, kLanes>*>(to) = words;
  }
}

// True if rows are whole 16-byte pieces, a number of bytes apart that fits an int.
template <class T>
bool has_whole_pieces(const Rows& signal) {
  return signal.is_aligned<T>(16 / sizeof(T)) && signal.row_stride < 1 << 28;
}

// A chunk's weights in shared memory, as floats, tap by tap.
template <int kChunk>
struct StagedWeights {
  static constexpr int kPitch = kChunk + 4;  // spreads one channel's taps over the banks
  float* const data;

  static OSLO_HD constexpr int bytes(int taps) { return taps * kPitch * sizeof(float); }

  template <class T>
  __device__ __forceinline__ void fill(const DepthwiseArgs& args, int taps, bool mirrored) const {
    if (args.weight.dtype == Dtype::float32) return fill_from<float>(args, taps, mirrored);
    fill_from<T>(args, taps, mirrored);
  }

  // Eight threads share a channel, so that a warp's load touches few cache lines.
  template <class Element>
  __device__ __forceinline__ void fill_from(const DepthwiseArgs& args, int taps,
                                            bool mirrored) const {
    constexpr int kTeam = 8, kBatch = 7;  // a thread starts a batch of loads before it waits
    const int first_channel = blockIdx.x * kChunk, own = threadIdx.x % kTeam;
    const int channels = min(kChunk, args.x.channels - first_channel),
              step = mirrored ? -kPitch : kPitch;
    const Element* const chunk =
        static_cast<const Element*>(args.weight.data) + int64_t{first_channel} * taps;
#pragma unroll 1
    for (int channel = threadIdx.x / kTeam; channel < channels; channel += blockDim.x / kTeam) {
#pragma unroll 1
      for (int first = 0; first < taps; first += kBatch * kTeam) {
        const Element* const from = chunk + channel * taps + first + own;
        float* const to =
            data + channel + (mirrored ? taps - 1 : 0) * kPitch + (first + own) * step;
        Element values[kBatch] = {};
        OSLO_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (first + own + i * kTeam < taps) values[i] = from[i * kTeam];
        }
        OSLO_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (first + own + i * kTeam < taps) to[i * kTeam * step] = widen(values[i]);
        }
      }
    }
  }

  template <int kLanes>
  __device__ __forceinline__ void read(float (&to)[kLanes], int tap, int lane) const {
    load_lanes<float>(to, data + tap * kPitch + lane);
  }
};

// A thread has `kLanes` channels, and `kAcross` threads span a chunk.
template <class Element, int kWindowSize, int kWindowStride, int kThreadLanes, int kThreadsAcross>
struct Tiling {
  using T = Element;
  static constexpr int kSize = kWindowSize, kStride = kWindowStride, kTaps = kSize * kSize;
  static constexpr int kLanes = kThreadLanes, kAcross = kThreadsAcross, kChunk = kLanes * kAcross;
  static constexpr int kCellBytes = kChunk * sizeof(T), kPieces = kCellBytes / 16;
  static constexpr int kWeightBytes = ceil_div(StagedWeights<kChunk>::bytes(kTaps), 128) * 128;
  static constexpr int kHaloWidth = halo_side(kDepthwiseWidth, kSize, kStride);
  static constexpr int kSquareHalo = halo_side(kSquareSide, kSize, kStride);
  static constexpr int kSquaresAcross = kDepthwiseWidth / kSquareSide;
  static constexpr int kMaxThreads = kAcross * kSquaresAcross * kDepthwiseMaxHeight / kSquareSide;

  static int threads(const DepthwisePass& pass) {
    return kAcross * kSquaresAcross * pass.height / kSquareSide;
  }
  static int halo_bytes(const DepthwisePass& pass) { return pass.halo_cells() * kCellBytes; }
  static int shared_bytes(const DepthwisePass& pass) { return kWeightBytes + halo_bytes(pass); }

  // This thread's first channel in the chunk, and the corner of its square in the tile.
  static __device__ __forceinline__ int lane() { return threadIdx.x % kAcross * kLanes; }
  static __device__ __forceinline__ int top() {
    return threadIdx.x / (kAcross * kSquaresAcross) * kSquareSide;
  }
  static __device__ __forceinline__ int left() {
    return threadIdx.x / kAcross % kSquaresAcross * kSquareSide;
  }

  // Starts to gather a tile's halo. The block waits for it with `wait_for_halo`.
  static __device__ __forceinline__ void gather(char* halo, const Rows& x,
                                                const DepthwisePass& pass, int sample, int tile,
                                                bool whole_pieces) {
    constexpr int kPieceLanes = 16 / sizeof(T), kWarpCells = 32 / kPieces, kPastTheEnd = -2;
    // A warp looks up a group of cells at once: its share of a square tile, if registers allow.
    constexpr int kShare =
        ceil_div(kHaloWidth * kHaloWidth * kPieces, kAcross * kSquaresAcross * kSquaresAcross);
    constexpr int kRounds = kShare <= 14 ? kShare : 10;
    const int32_t* sources = pass.halo(tile);
    const int cells = pass.halo_cells();
    const int channel = blockIdx.x * kChunk + threadIdx.x % kPieces * kPieceLanes;
    char* const pieces = halo + threadIdx.x % kPieces * 16;
    if (channel >= x.channels) return;
    const char* first_row = reinterpret_cast<const char*>(x.row<T>(sample, 0) + channel);
    const int row_bytes = x.row_stride * sizeof(T);
#pragma unroll 1
    for (int first = threadIdx.x / 32 * kRounds * kWarpCells + threadIdx.x % 32 / kPieces;
         first < cells; first += blockDim.x / 32 * kRounds * kWarpCells) {
      const int32_t* group = sources + first;
      if (whole_pieces) {
        int rows[kRounds], largest = -1;
        OSLO_UNROLL
        for (int i = 0; i < kRounds; ++i) {
          rows[i] = i * kWarpCells < cells - first ? __ldg(group + i * kWarpCells) : kPastTheEnd;
          largest = max(largest, rows[i]);
        }
        OSLO_UNROLL
        for (int i = 0; i < kRounds; ++i) {
          const int offset = (first + i * kWarpCells) * kCellBytes;
          const char* source = ptx::row_address(first_row, rows[i], row_bytes);
          const bool wanted = unsigned(rows[i]) + 1 <= unsigned(x.rows);  // a row, or -1
          if constexpr (OSLO_HAS_MMA) {
            ptx::copy_async(ptx::shared_address(pieces) + offset, source, rows[i] >= 0, wanted);
          } else if (wanted) {
            *reinterpret_cast<uint4*>(pieces + offset) =
                rows[i] >= 0 ? *reinterpret_cast<const uint4*>(source) : uint4{};
          }
        }
        if (largest < x.rows) continue;
      }
      // Means, and all cells of rows that are not whole pieces.
#pragma unroll 1
      for (int cell = 0; cell < min(kRounds * kWarpCells, cells - first); cell += kWarpCells) {
        if (whole_pieces && group[cell] < x.rows) continue;
        const Source<T> source(x, pass.means, sample, group[cell]);
        float values[kPieceLanes];
        OSLO_UNROLL
        for (int i = 0; i < kPieceLanes; ++i) values[i] = source[min(channel + i, x.channels - 1)];
        store_lanes<T>(pieces + (first + cell) * kCellBytes, values);
      }
    }
  }

  static __device__ __forceinline__ void wait_for_halo() {
    if constexpr (OSLO_HAS_MMA) ptx::commit_copies(), ptx::wait_for_copies<0>();
    __syncthreads();
  }

  // Calls visit(y, x, tap, source) for each output of this thread's square and each of its taps.
  // Every cell is read once.
  template <class Visit>
  static __device__ __forceinline__ void for_each_term(const char* halo, Visit&& visit) {
    const char* corner =
        halo + (top() * kHaloWidth + left()) * kStride * kCellBytes + lane() * sizeof(T);
    OSLO_UNROLL
    for (int row = 0; row < kSquareHalo; ++row) {
      float cells[kSquareHalo][kLanes];
      OSLO_UNROLL
      for (int column = 0; column < kSquareHalo; ++column) {
        load_lanes<T>(cells[column], corner + (row * kHaloWidth + column) * kCellBytes);
      }
      OSLO_UNROLL
      for (int y = 0; y < kSquareSide; ++y) {
        const int wy = row - y * kStride;
        if (wy < 0 || wy >= kSize) continue;
        OSLO_UNROLL
        for (int wx = 0; wx < kSize; ++wx) {
          OSLO_UNROLL
          for (int x = 0; x < kSquareSide; ++x)
            visit(y, x, wy * kSize + wx, cells[x * kStride + wx]);
        }
      }
    }
  }

  // Calls visit(y, x, address) for each output of the square that `signal` has.
  template <class Visit>
  static __device__ __forceinline__ void for_each_output(const Rows& signal,
                                                         const DepthwisePass& pass, int sample,
                                                         int tile, Visit&& visit) {
    char* const first_row =
        reinterpret_cast<char*>(signal.row<T>(sample, 0) + blockIdx.x * kChunk + lane());
    const unsigned row_bytes = signal.row_stride * sizeof(T);
    Pack<int32_t, kSquareSide> rows[kSquareSide];
    OSLO_UNROLL
    for (int y = 0; y < kSquareSide; ++y) {
      rows[y] = *reinterpret_cast<const Pack<int32_t, kSquareSide>*>(
          pass.outputs(tile) + (top() + y) * kDepthwiseWidth + left());
    }
    OSLO_UNROLL
    for (int y = 0; y < kSquareSide; ++y) {
      OSLO_UNROLL
      for (int x = 0; x < kSquareSide; ++x) {
        const int row = rows[y].lane[x];
        if (row >= 0)
          visit(y, x, reinterpret_cast<T*>(first_row + uint64_t{row_bytes} * unsigned(row)));
      }
    }
  }
};

// Code for other GPUs than Hopper needs more registers, and would spill them.
constexpr int resident_here(int blocks_on_hopper) {
#if __CUDA_ARCH__ == 900
  return blocks_on_hopper;
#else
  return ceil_div(5 * blocks_on_hopper, 8);
#endif
}

// Blocks are (chunks, runs). An item is one tile of one sample.
template <class Tiles, int kResident>
__global__ void __launch_bounds__(Tiles::kMaxThreads, resident_here(kResident))
    depthwise_tile_kernel(const __grid_constant__ DepthwiseArgs args, const bool whole_pieces) {
  using T = typename Tiles::T;
  constexpr int kLanes = Tiles::kLanes, kChunk = Tiles::kChunk;
  const DepthwisePass& pass = args.pass;
  const StagedWeights<kChunk> weights{reinterpret_cast<float*>(shared_memory())};
  char* const halo = shared_memory() + Tiles::kWeightBytes;
  const int channel = blockIdx.x * kChunk + Tiles::lane(), lanes = args.x.channels - channel;

  for (unsigned item = blockIdx.y; item < unsigned(pass.tiles) * args.x.batch; item += gridDim.y) {
    const int sample = item / pass.tiles, tile = item % pass.tiles;
    if (item != blockIdx.y) __syncthreads();
    Tiles::gather(halo, args.x, pass, sample, tile, whole_pieces);
    if (item == blockIdx.y) weights.template fill<T>(args, Tiles::kTaps, args.adjoint);
    float sums[kSquareSide][kSquareSide][kLanes];
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const float bias = i < lanes ? args.weight.bias_at<T>(channel + i) : 0;
      OSLO_UNROLL
      for (int n = 0; n < kSquareSide * kSquareSide; ++n) {
        sums[n / kSquareSide][n % kSquareSide][i] = bias;
      }
    }
    Tiles::wait_for_halo();
    if (lanes <= 0) continue;
    Tiles::for_each_term(halo, [&](int y, int x, int tap, const float (&source)[kLanes]) {
      float weight[kLanes];
      weights.read(weight, tap, Tiles::lane());
      OSLO_UNROLL
      for (int i = 0; i < kLanes; ++i) sums[y][x][i] += weight[i] * source[i];
    });
    if (whole_pieces) {
      Tiles::for_each_output(args.out, pass, sample, tile,
                             [&](int y, int x, T* out) { store_lanes<T>(out, sums[y][x]); });
    } else {
      Tiles::for_each_output(args.out, pass, sample, tile, [&](int y, int x, T* out) {
        OSLO_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < lanes) out[i] = narrow<T>(sums[y][x][i]);
        }
      });
    }
  }
}

constexpr int kSummedTaps = 8;  // at a time, when a block adds up its threads' gradients

// Block (chunk, split) leaves its sums in `partial`, which is (splits, taps + 1, channels).
template <class Tiles, int kResident>
__global__ void __launch_bounds__(Tiles::kMaxThreads, kResident)
    depthwise_tile_grad_kernel(const __grid_constant__ DepthwiseGradArgs args,
                               const bool whole_pieces, float* const partial) {
  using T = typename Tiles::T;
  constexpr int kLanes = Tiles::kLanes, kChunk = Tiles::kChunk, kTaps = Tiles::kTaps;
  const DepthwisePass& pass = args.pass;
  char* const halo = shared_memory();
  const int first_channel = blockIdx.x * kChunk;
  const int lanes = args.x.channels - first_channel - Tiles::lane();

  float sums[kTaps + 1][kLanes] = {};
  for (unsigned item = blockIdx.y; item < unsigned(pass.tiles) * args.x.batch; item += gridDim.y) {
    const int sample = item / pass.tiles, tile = item % pass.tiles;
    Tiles::gather(halo, args.x, pass, sample, tile, whole_pieces);
    // As stored, so that nothing waits for these loads before the halo has come.
    using Stored = Words<T, kLanes>;
    Stored stored[kSquareSide][kSquareSide] = {};
    if (whole_pieces && lanes > 0) {
      Tiles::for_each_output(args.grad_out, pass, sample, tile, [&](int y, int x, const T* grad) {
        stored[y][x] = *reinterpret_cast<const Stored*>(grad);
      });
    } else if (lanes > 0) {
      Tiles::for_each_output(args.grad_out, pass, sample, tile, [&](int y, int x, const T* grad) {
        Pack<T, kLanes> pack;
        OSLO_UNROLL
        for (int i = 0; i < kLanes; ++i) pack.lane[i] = i < lanes ? grad[i] : T{};
        stored[y][x] = bit_cast<Stored>(pack);
      });
    }
    Tiles::wait_for_halo();
    if (lanes > 0) {
      float grads[kSquareSide][kSquareSide][kLanes];
      OSLO_UNROLL
      for (int n = 0; n < kSquareSide * kSquareSide; ++n) {
        load_lanes<T>(grads[n / kSquareSide][n % kSquareSide],
                      &stored[n / kSquareSide][n % kSquareSide]);
      }
      Tiles::for_each_term(halo, [&](int y, int x, int tap, const float (&source)[kLanes]) {
        OSLO_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          sums[tap][i] += grads[y][x][i] * source[i];
          if (tap == 0) sums[kTaps][i] += grads[y][x][i];
        }
      });
    }
    __syncthreads();
  }

  float* const staged = reinterpret_cast<float*>(shared_memory());
  const int squares = blockDim.x / Tiles::kAcross;
  OSLO_UNROLL
  for (int first = 0; first <= kTaps; first += kSummedTaps) {
    OSLO_UNROLL
    for (int n = 0; n < kSummedTaps && first + n <= kTaps; ++n) {
      store_lanes<float>(staged + (n * blockDim.x + threadIdx.x) * kLanes, sums[first + n]);
    }
    __syncthreads();
    const int lane = threadIdx.x % kChunk;
#pragma unroll 1
    for (int n = threadIdx.x / kChunk; n < min(kSummedTaps, kTaps + 1 - first);
         n += blockDim.x / kChunk) {
      if (first_channel + lane >= args.x.channels) break;
      float total = 0;
#pragma unroll 2
      for (int square = 0; square < squares; ++square) {
        total += staged[(n * squares + square) * kChunk + lane];
      }
      const int64_t row = int64_t{blockIdx.y} * (kTaps + 1) + first + n;
      partial[row * args.x.channels + first_channel + lane] = total;
    }
    __syncthreads();
  }
}

}  // namespace oslo

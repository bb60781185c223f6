// Regridding on CUDA, between any two layouts in one pass.
//
// A piece is 16 bytes of one pixel's channels. A block makes a tile of entries by pieces. Adjacent
// threads take adjacent pieces if the signal is pixel-major, and else adjacent entries, which the
// table orders so that their taps lie side by side. Where the result is laid out the other way, the
// tile turns in shared memory. The first blocks take the entries with many taps, in teams.
#include "common/regrid.h"
#include "cuda/ptx.cuh"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;
constexpr int kBatchedTaps = 4;  // whose loads start together
constexpr int kMostPieces = 16;  // across a tile
constexpr int kLongTeam = 32, kMediumTeam = 8;

struct Tiling {
  int piece_bits;   // a tile is 1 << piece_bits pieces wide
  int thread_bits;  // and 1 << thread_bits threads share each entry
  int chunks;       // tiles across the channels
  int medium_entries;
  int long_blocks, medium_blocks, blocks;
  bool reads_planes, writes_planes, writes_packed, staged;

  OSLO_HD int pieces() const { return 1 << piece_bits; }
  OSLO_HD int entries() const { return kThreads >> thread_bits; }
  OSLO_HD int pitch() const { return pieces() | 1; }  // odd, so that banks do not conflict
};

template <class T, bool kPacked>
struct Regridder {
  static constexpr int kLanes = 16 / sizeof(T);
  using Wide = Accumulator<T>;
  using Piece = Pack<T, kLanes>;
  using Words = Pack<uint32_t, 4>;

  struct Values {
    Wide lane[kLanes];
  };

  struct Taps {
    int source[kBatchedTaps];
    Wide weight[kBatchedTaps];
  };

  const RegridArgs& args;
  const Tiling& tiling;
  const T* x;  // this sample's
  int sample, first_channel;
  bool holed;

  // Beyond the range, the last tap repeats with no weight.
  __device__ __forceinline__ Taps taps(int first, int end, int step) const {
    Taps found;
    OSLO_UNROLL
    for (int k = 0; k < kBatchedTaps; ++k) {
      const int tap = min(first + k * step, end - 1);
      const Wide weight = __ldg(static_cast<const Wide*>(args.table.weights) + tap);
      found.source[k] = __ldg(args.table.sources + tap);
      found.weight[k] = first + k * step < end ? weight : 0;
    }
    return found;
  }

  // Beyond the last channel there are zeros.
  __device__ __forceinline__ Values load(int source, int channel) const {
    const T* const first = x + channel * (kPacked ? 1 : args.x.channel_stride);
    const char* from = ptx::row_address(reinterpret_cast<const char*>(first), source,
                                        args.x.pixel_stride * sizeof(T));
    Values values;
    if constexpr (kPacked) {
      const auto piece = bit_cast<Piece>(__ldg(reinterpret_cast<const uint4*>(from)));
      OSLO_UNROLL
      for (int i = 0; i < kLanes; ++i) values.lane[i] = widen(piece.lane[i]);
    } else {
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
      OSLO_UNROLL
      for (int i = 0; i < kLanes; ++i, from += args.x.channel_stride * sizeof(T)) {
        const Bits bits =
            i == 0 || i < args.channels - channel ? __ldg(reinterpret_cast<const Bits*>(from)) : 0;
        values.lane[i] = widen(bit_cast<T>(bits));
      }
    }
    return values;
  }

  __device__ __forceinline__ void add(Values& sums, const Taps& taps, int channel) const {
    Values values[kBatchedTaps];
    OSLO_UNROLL
    for (int k = 0; k < kBatchedTaps; ++k) values[k] = load(taps.source[k], channel);
    OSLO_UNROLL
    for (int k = 0; k < kBatchedTaps; ++k) {
      OSLO_UNROLL
      for (int i = 0; i < kLanes; ++i) sums.lane[i] += taps.weight[k] * values[k].lane[i];
    }
  }

  __device__ __forceinline__ Wide guide(int entry, int channel) const {
    return widen(
        *args.guide.at<T>(sample, min(channel, args.channels - 1), args.table.target(entry)));
  }

  template <int kTeam>
  __device__ __forceinline__ static Wide team_sum(Wide value) {
    OSLO_UNROLL
    for (int bits = kTeam / 2; bits; bits /= 2) value += __shfl_xor_sync(~0u, value, bits);
    return value;
  }

  // The slow way, which minds holes.
  template <int kTeam>
  __device__ __forceinline__ Values around_holes(TapRange range, int channel) const {
    HoledSum<Wide> sums[kLanes];
    bool met_hole = false;
#pragma unroll 1
    for (int tap = range.begin; tap < range.end; tap += kTeam) {
      const Wide weight = __ldg(static_cast<const Wide*>(args.table.weights) + tap);
      const Values values = load(__ldg(args.table.sources + tap), channel);
      OSLO_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        sums[i].add(weight, values.lane[i]);
        met_hole |= values.lane[i] != values.lane[i];
      }
    }
    if (met_hole && args.flag && !*args.flag) *args.flag = 1;
    Values result;
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      sums[i] = {team_sum<kTeam>(sums[i].sum), team_sum<kTeam>(sums[i].present)};
      result.lane[i] = sums[i].mean(args.least_weight);
    }
    return result;
  }

  // `range` is this thread's taps, kTeam apart. If they are few, they stay `held` after an
  // entry's first piece.
  template <int kTeam>
  __device__ __forceinline__ Piece piece(TapRange range, Taps& held, bool is_first, int entry,
                                         int channel) const {
    Values sums = {};
    Wide total = 0;
    if (range.begin < range.end) {
      if (is_first || range.end - range.begin > kBatchedTaps * kTeam)
        held = taps(range.begin, range.end, kTeam);
#pragma unroll 1
      for (int tap = range.begin;;) {
        add(sums, held, channel);
        OSLO_UNROLL
        for (int k = 0; k < kBatchedTaps; ++k) total += held.weight[k];
        if ((tap += kBatchedTaps * kTeam) >= range.end) break;
        held = taps(tap, range.end, kTeam);
      }
    }
    Wide any = 0;
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) any += sums.lane[i] = team_sum<kTeam>(sums.lane[i]);
    if (args.pass != RegridPass::sum) {
      // Teams shuffle, so a whole warp of them must go the same way.
      const Wide doubt = team_sum<kTeam>(total) == 0 || any != any;
      if (team_sum<kTeam == 1 ? 1 : 32>(doubt)) sums = around_holes<kTeam>(range, channel);
    } else if (holed) {
      OSLO_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const Wide source = guide(entry, channel + i);
        if (source != source) sums.lane[i] = 0;
      }
    }
    Piece result;
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) result.lane[i] = narrow<T>(sums.lane[i]);
    return result;
  }

  __device__ __forceinline__ void store(int target, int channel, const Piece& piece) const {
    T* const to = args.out.at<T>(sample, channel, target);
    if (tiling.writes_packed) {
      *reinterpret_cast<Words*>(to) = bit_cast<Words>(piece);
      return;
    }
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (channel + i < args.channels) to[i * args.out.channel_stride] = piece.lane[i];
    }
  }

  // A team makes one piece. Teams with nothing to make still take part in their warp's shuffles.
  template <int kTeam>
  __device__ __forceinline__ void run_teams(int block, int begin, int end) const {
    constexpr int kWarpTeams = 32 / kTeam;
    const int64_t team = int64_t{block} * (kThreads / kTeam) + threadIdx.x / kTeam;
    const int together = tiling.reads_planes ? kWarpTeams : 1;  // entries on adjacent teams
    const int64_t rest = tiling.reads_planes ? team / kWarpTeams : team;
    const int64_t wanted = begin + (rest >> tiling.piece_bits) * together + (team & (together - 1));
    const int channel = first_channel + (int(rest) & (tiling.pieces() - 1)) * kLanes;
    const bool active = wanted < end && channel < args.channels;
    const int entry = active ? wanted : begin;
    TapRange range = args.table.range(sample, entry);
    range.begin = active ? range.begin + threadIdx.x % kTeam : range.end;
    Taps held = {};
    const Piece made = piece<kTeam>(range, held, true, entry, channel);
    if (active && threadIdx.x % kTeam == 0) store(args.table.target(entry), channel, made);
  }

  struct Seat {
    int entry, piece;  // within the tile; the thread goes on to further pieces of that entry
  };

  __device__ __forceinline__ Seat seat(bool planes) const {
    const int thread = threadIdx.x, bits = tiling.thread_bits;
    if (planes) return {thread & (tiling.entries() - 1), (thread << bits) / kThreads};
    return {thread >> bits, thread & ((1 << bits) - 1)};
  }

  __device__ __forceinline__ void run_tile(int first_entry) const {
    auto* const staged = reinterpret_cast<Words*>(shared_memory());
    const int entries = min(tiling.entries(), args.table.entries - first_entry);
    const int channels = min(tiling.pieces() * kLanes, args.channels - first_channel);
    const int step = 1 << tiling.thread_bits;
    const Seat in = seat(tiling.reads_planes), out = seat(tiling.writes_planes);
    const int target = args.table.target(first_entry + min(out.entry, entries - 1));
    if (in.entry < entries) {
      const int entry = first_entry + in.entry;
      const TapRange range = args.table.range(sample, entry);
      Taps held = {};
#pragma unroll 1
      for (int n = in.piece; n * kLanes < channels; n += step) {
        const Piece made = piece<1>(range, held, n == in.piece, entry, first_channel + n * kLanes);
        if (tiling.staged) staged[in.entry * tiling.pitch() + n] = bit_cast<Words>(made);
        if (!tiling.staged) store(target, first_channel + n * kLanes, made);
      }
    }
    if (!tiling.staged) return;
    __syncthreads();
    if (tiling.writes_planes || tiling.writes_packed) {
      for (int n = out.piece; out.entry < entries && n * kLanes < channels; n += step) {
        store(target, first_channel + n * kLanes,
              bit_cast<Piece>(Words(staged[out.entry * tiling.pitch() + n])));
      }
    } else {  // rows that are not whole pieces: adjacent threads store adjacent channels
      const int bits = min(tiling.piece_bits + 2, 5);
      for (int entry = threadIdx.x >> bits; entry < entries; entry += kThreads >> bits) {
        const T* const from = reinterpret_cast<const T*>(staged + entry * tiling.pitch());
        T* const to = args.out.at<T>(sample, first_channel, args.table.target(first_entry + entry));
        for (int c = threadIdx.x & ((1 << bits) - 1); c < channels; c += 1 << bits) to[c] = from[c];
      }
    }
  }
};

template <class T, bool kPacked>
__global__ void __launch_bounds__(kThreads, kPacked && sizeof(T) < 8 ? 4 : 3)
    regrid_kernel(const __grid_constant__ RegridArgs args, const __grid_constant__ Tiling tiling) {
  using Own = Regridder<T, kPacked>;
  const bool holed = args.pass == RegridPass::sum && args.flag && *args.flag;
  const T* const x = static_cast<const T*>(holed ? args.rescaled : args.x.data);
  const int sample = blockIdx.z, channel = blockIdx.y * tiling.pieces() * Own::kLanes;
  const Own own{args, tiling, x + sample * args.x.batch_stride, sample, channel, holed};
  const int first_medium = args.table.long_entries;
  const int first_short = first_medium + tiling.medium_entries;
  const int medium = int(blockIdx.x) - tiling.long_blocks, tile = medium - tiling.medium_blocks;
  if (tile >= 0) {
    own.run_tile(first_short + tile * tiling.entries());
  } else if (medium >= 0) {
    own.template run_teams<kMediumTeam>(medium, first_medium, first_short);
  } else {
    own.template run_teams<kLongTeam>(blockIdx.x, 0, first_medium);
  }
}

// It mostly has nothing to do, which few blocks find out sooner. A thread takes one element at a
// time.
template <class T>
__global__ void __launch_bounds__(kThreads) rescale_kernel(const RegridArgs args) {
  using Wide = Accumulator<T>;
  if (!*args.flag) return;
  const TapTable& table = args.table;
  const int64_t per_sample = int64_t{table.entries} * args.channels;
  const bool planes = args.x.channel_stride != 1;
  for (int64_t item = blockIdx.x * kThreads + threadIdx.x; item < per_sample * args.batch;
       item += gridDim.x * kThreads) {
    const int sample = item / per_sample;
    const int64_t within = item - sample * per_sample;
    const int across = planes ? table.entries : args.channels, major = within / across;
    const int minor = within - int64_t{major} * across;
    const int entry = planes ? minor : major, channel = planes ? major : minor;
    const TapRange range = table.range(sample, entry);
    HoledSum<Wide> sum;
    for (int tap = range.begin; tap < range.end; ++tap) {
      sum.add(static_cast<const Wide*>(table.weights)[tap],
              widen(*args.x.at<T>(sample, channel, table.sources[tap])));
    }
    const Wide gradient = widen(*args.guide.at<T>(sample, channel, table.target(entry)));
    *args.out.at<T>(sample, channel, table.target(entry)) =
        narrow<T>(sum.rescaled(gradient, args.least_weight));
  }
}

__global__ void lower_flag_kernel(int32_t* flag) { *flag = 0; }

template <class T>
bool is_packed(const Strided& signal, int channels) {
  const Rows rows{signal.data, signal.batch_stride, signal.pixel_stride, 1, channels, 1};
  return signal.channel_stride == 1 && rows.is_aligned<T>(16 / sizeof(T));
}

template <class T>
Tiling tiling_of(const RegridArgs& args, int multiprocessors) {
  const TapTable& table = args.table;
  const int pieces = ceil_div(args.channels, int(16 / sizeof(T)));
  Tiling tiling{};
  tiling.reads_planes = args.x.channel_stride != 1;
  tiling.writes_planes = args.out.channel_stride != 1 || args.channels == 1;
  tiling.writes_packed = is_packed<T>(args.out, args.channels);
  tiling.staged = pieces > 1 && tiling.reads_planes != tiling.writes_planes;
  tiling.staged |= !tiling.writes_planes && !tiling.writes_packed;
  while (tiling.pieces() < std::min(pieces, kMostPieces)) ++tiling.piece_bits;
  // A thread that makes several pieces reads its taps once for all of them. These counts were the
  // fastest on an H100, as long as two threads share a pixel's row and there are threads enough.
  int repeat_bits = tiling.writes_planes ? 3 : tiling.reads_planes ? 2 : 1;
  if (table.width > 2 * kBatchedTaps) repeat_bits = 0;
  const int64_t all_pieces = int64_t{args.batch} * table.entries * pieces;
  while (repeat_bits && all_pieces >> repeat_bits < 4096 * multiprocessors) --repeat_bits;
  tiling.thread_bits = std::max(tiling.piece_bits - repeat_bits, std::min(tiling.piece_bits, 1));
  tiling.chunks = ceil_div(pieces, tiling.pieces());
  // Pixel-major taps are read whole by one thread each, so only the longest entries need teams.
  tiling.medium_entries = tiling.reads_planes || pieces == 1 ? table.medium_entries : 0;
  const auto team_blocks = [&](int64_t entries, int team) {
    return ceil_div(ceil_div(entries, 32 / team) * 32 * tiling.pieces(), kThreads);
  };
  tiling.long_blocks = team_blocks(table.long_entries, kLongTeam);
  tiling.medium_blocks = team_blocks(tiling.medium_entries, kMediumTeam);
  tiling.blocks =
      tiling.long_blocks + tiling.medium_blocks +
      ceil_div(table.entries - table.long_entries - tiling.medium_entries, tiling.entries());
  return tiling;
}

// The arguments for samples from `first` on.
template <class T>
RegridArgs from_sample(RegridArgs args, int first) {
  if (args.rescaled) args.rescaled = static_cast<T*>(args.rescaled) + first * args.x.batch_stride;
  for (Strided* signal : {&args.out, &args.x, &args.guide})
    signal->data = signal->at<T>(first, 0, 0);
  return args;
}

}  // namespace

template <>
void run<Backend::cuda>(const RegridArgs& args, const Context& context) {
  constexpr int kMostBlocks = 65535;  // along y and z
  require(args.pass != RegridPass::spread, "a GPU needs the transposed table");
  require(args.batch <= kMostBlocks || !args.table.entries_per_sample, "the batch is too large");
  require(args.x.pixel_stride < 1 << 28, "a signal's pixels are too far apart");
  if (args.pass == RegridPass::mean && args.flag && args.table.first_target == 0) {
    launch(lower_flag_kernel, dim3(1), dim3(1), 0, context, args.flag);
  }
  visit_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.pass == RegridPass::rescale) {
      return launch(rescale_kernel<T>, dim3(8 * multiprocessors(context)), dim3(kThreads), 0,
                    context, args);
    }
    const Tiling tiling = tiling_of<T>(args, multiprocessors(context));
    require(tiling.chunks <= kMostBlocks, "there are too many channels");
    const bool packed =
        is_packed<T>(args.x, args.channels) && reinterpret_cast<uintptr_t>(args.rescaled) % 16 == 0;
    for (int64_t first = 0; first < args.batch; first += kMostBlocks) {
      launch(packed ? regrid_kernel<T, true> : regrid_kernel<T, false>,
             dim3(tiling.blocks, tiling.chunks, std::min<int64_t>(args.batch - first, kMostBlocks)),
             dim3(kThreads), tiling.staged * tiling.entries() * tiling.pitch() * 16, context,
             from_sample<T>(args, first), tiling);
    }
  });
}

}  // namespace oslo

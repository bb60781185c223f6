// The convolution on wgmma: sm_90a; bf16, fp16 and TF32.
//
// A work item is 64 output channels of one tile, 8 x 32 pixels (or half of one). The weights are
// wgmma's A and the pixels its B, so that even a 64-channel layer runs the widest instruction,
// which asks least of shared memory. A tap is the same halo tile, described from another first
// cell.
//
// One persistent block runs on each multiprocessor. Three warps gather halo chunks, and one thread
// streams weight blocks, or loads them once if all fit. Two warpgroups take items in turn, so that
// one stores its results while the other has the tensor cores.
//
// Shared memory by default: 9 x 8 KB of weights, 2 x 8 KB for stores, 3 x 42.5 KB of halo,
// barriers.
#include "cuda/conv/pipeline_hopper.cuh"
#include "cuda/conv/store_hopper.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 3 * kWarpgroup, kHaloWarps = 3, kChunkSteps = kChunkPieces / 2;
constexpr int kTurnBarrier = 1, kStoreBarrier = 3;  // each is followed by the second warpgroup's

struct Params {
  ConvStep step;
  PackedWeight packed;
  int last_steps;  // of two pieces, in the last chunk
  WorkItems items;
  Divisor halo_stages, weight_stages;
  bool resident;  // weight block i stays in stage i
  int taps_of_target[4];
  TapLists lists;  // none is empty

  __device__ __forceinline__ const TapList& list(const WorkItem& item, int plane) const {
    return lists.of_pair[item.target_plane * step.pass.source_planes + plane];
  }
};

template <int kRows>
struct SharedMap {
  static constexpr int kHaloBytes = halo_cells(kRows) * kChunkBytes;
  uint32_t weights, staging, halos, weight_barriers, halo_barriers, end;

  OSLO_HD SharedMap(uint32_t start, const Params& params)
      : weights(start),
        staging(weights + params.weight_stages.value * kWeightBlockBytes),
        halos(staging + 2 * kStagingBytes),
        weight_barriers(halos + params.halo_stages.value * kHaloBytes),
        halo_barriers(weight_barriers + params.weight_stages.value * Ring::kBytesPerStage),
        end(halo_barriers + params.halo_stages.value * Ring::kBytesPerStage) {}
};

template <class T, int kRows>
__device__ __forceinline__ void load_halos(const Params& params, uint32_t halos, Ring ring,
                                           int warp) {
  using HaloGather = Gather<halo_cells(kRows), kHaloWarps>;
  const Pass& pass = params.step.pass;
  WorkItem item = params.items.at<kRows>(blockIdx.x);
  HaloGather next(item.halo(pass, 0), warp);
  for (int index = blockIdx.x; index < params.items.count; index += gridDim.x) {
    const int later = index + gridDim.x;
    const WorkItem following = params.items.at<kRows>(later < params.items.count ? later : index);
    for (int plane = 0; plane < pass.source_planes; ++plane) {
      const HaloGather gather = next;
      const bool last = plane + 1 == pass.source_planes;
      next = HaloGather(last ? following.halo(pass, 0) : item.halo(pass, plane + 1), warp);
      for (int chunk = 0; chunk < params.packed.chunks; ++chunk, ring.advance()) {
        ring.wait_until_empty();
        const Chunk source = Chunk::of<T>(params.step.x, params.step.mean_rows, item.sample,
                                          chunk * (kChunkBytes / sizeof(T)));
        gather.copy(halos + ring.stage * SharedMap<kRows>::kHaloBytes, source, warp);
        ptx::arrive_after_copies(ring.full());
      }
    }
    item = following;
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <int kRows>
__device__ __forceinline__ void load_weights(const Params& params, uint32_t weights, Ring ring) {
  const Pass& pass = params.step.pass;
  const PackedWeight& packed = params.packed;
  const auto copy = [&](int block) {
    ptx::copy_bulk(weights + ring.stage * kWeightBlockBytes, packed.block(block), kWeightBlockBytes,
                   ring.full());
  };
  if (params.resident) {
    for (ring.stage = 0; ring.stage < packed.blocks(); ++ring.stage) copy(ring.stage);
    return;
  }
  for (int index = blockIdx.x; index < params.items.count; index += gridDim.x) {
    const WorkItem item = params.items.at<kRows>(index);
    for (int plane = 0; plane < pass.source_planes; ++plane) {
      const TapList& list = params.list(item, plane);
      for (int chunk = 0; chunk < packed.chunks; ++chunk) {
#pragma unroll 1
        for (int n = 0; n < list.count; ++n, ring.advance()) {
          ring.wait_until_empty();
          copy(packed.index(item.out_block, chunk, list.entries[n].tap));
        }
      }
    }
  }
}

// Runs all of an item's products, up to four for each tap of each chunk, and lets the other
// warpgroup start before the last tap. No loop here can be skipped: if one could, ptxas would
// serialise them.
template <class T, int kRows, bool kResident>
__device__ __forceinline__ void multiply(float (&sums)[4 * kRows], const Params& params,
                                         const WorkItem& item, const SharedMap<kRows>& map,
                                         Ring& halos, Ring& weights, int next_turn) {
  constexpr int kBlockPieces = kWeightBlockBytes / kPieceBytes;  // descriptors count in pieces
  const int taps = params.taps_of_target[item.target_plane] * params.packed.chunks;
  uint32_t held_halo = 0, held_weights = 0;  // the "empty" barriers of stages still being read
  int plane = 0, chunk = 0, started = 0;
  do {
    const TapList& list = params.list(item, plane);
    const uint64_t halo =
        operand(map.halos + halos.stage * SharedMap<kRows>::kHaloBytes, kHaloWidth);
    const uint64_t blocks =
        operand(map.weights, 8) +
        (kResident ? params.packed.index(item.out_block, chunk, 0) * kBlockPieces : 0);
    halos.wait_until_full();
    ptx::fence_async_proxy();  // cp.async wrote the halo, and wgmma reads it
    visit_steps(
        chunk + 1 < params.packed.chunks ? kChunkSteps : params.last_steps, [&](auto steps) {
          int n = 0;
          TapList::Entry next = list.entries[0];
#pragma unroll 1
          do {
            const uint64_t a = blocks + (kResident ? next.tap : weights.stage) * kBlockPieces;
            const uint64_t b = halo + next.first_piece;
            next = list.entries[++n];
            if (!kResident) weights.wait_until_full();
            if (started + 1 == taps && next_turn) ptx::arrive_named(next_turn, 2 * kWarpgroup);
            ptx::begin_products();
            OSLO_UNROLL
            for (int step = 0; step < decltype(steps)::value; ++step) {
              ptx::wgmma<T, false>(sums, a + 2 * step, b + 2 * step, step > 0 || started > 0);
            }
            ptx::commit_products();
            ++started;
            if (!kResident) {
              ptx::wait_for_products<1>();
              release(held_halo);
              release(held_weights);
              held_halo = 0;
              held_weights = weights.empty();
              weights.advance();
            }
          } while (n < list.count);
        });
    if (kResident) {
      ptx::wait_for_products<1>();
      release(held_halo);
    }
    held_halo = halos.empty();
    halos.advance();
    if (++chunk == params.packed.chunks) chunk = 0, ++plane;
  } while (started < taps);
  ptx::wait_for_products<0>();
  ptx::pin(sums);
  release(held_halo);
  release(held_weights);
}

template <class T, int kRows, class Store>
__device__ __forceinline__ void compute(const Params& params, const SharedMap<kRows>& map,
                                        Ring halos, Ring weights, int group) {
  const ConvStep& step = params.step;
  if (params.resident) {
    for (Ring all = weights; all.stage < params.packed.blocks(); ++all.stage) all.wait_until_full();
  }
  // An item's first product overwrites the sums, but CUDA 12 serialises products on unset ones.
  float sums[4 * kRows] = {};
  ptx::pin(sums);
  for (int index = blockIdx.x + group * gridDim.x; index < params.items.count;
       index += 2 * gridDim.x) {
    const WorkItem item = params.items.at<kRows>(index);
    const Store store(step, item);
    const Bias<T, 2> bias(step, first_own_channel(item), 8);
    const int next_turn =
        index + int(gridDim.x) < params.items.count ? kTurnBarrier + 1 - group : 0;
    if (index >= int(gridDim.x)) {
      // The other warpgroup has the item before. Its turn must end first: a wait on a barrier can
      // tell one phase from the next, but not from the one after.
      const int taps =
          params.taps_of_target[params.items.at<kRows>(index - gridDim.x).target_plane];
      halos.skip(params.packed.chunks * step.pass.source_planes, params.halo_stages);
      weights.skip(taps * params.packed.chunks, params.weight_stages);
      ptx::sync_named(kTurnBarrier + group, 2 * kWarpgroup);
    }
    if (params.resident) {
      multiply<T, kRows, true>(sums, params, item, map, halos, weights, next_turn);
    } else {
      multiply<T, kRows, false>(sums, params, item, map, halos, weights, next_turn);
    }
    bias.template add_to<2>(sums);
    store(sums, map.staging + group * kStagingBytes, kStoreBarrier + group);
  }
}

template <class T, int kRows, class Store>
__global__ void __launch_bounds__(kThreads, 1)
    conv_hopper_kernel(const __grid_constant__ Params params) {
  const SharedMap<kRows> map(ptx::shared_address(shared_memory()), params);
  const Ring halos{map.halo_barriers, int(params.halo_stages.value)};
  const Ring weights{map.weight_barriers, int(params.weight_stages.value)};
  const int warp = uniform_warp();
  if (threadIdx.x == 0) {
    halos.init(32 * kHaloWarps, 4);
    weights.init(1, 4);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (warp < 4) {
    ptx::give_up_registers<56>();
    if (warp < kHaloWarps) {
      load_halos<T, kRows>(params, map.halos, halos, warp);
    } else if (threadIdx.x % 32 == 0) {
      load_weights<kRows>(params, map.weights, weights);
    }
  } else {
    ptx::take_registers<224>();
    compute<T, kRows, Store>(params, map, halos, weights, warp / 4 - 1);
  }
}

template <class T, int kRows, class Store>
void launch_hopper(Params params, HopperShape shape, const Context& context) {
  params.items = WorkItems(params.step, params.packed.out_blocks, kRows);
  params.halo_stages = Divisor(shape.halo_stages ? shape.halo_stages : 3 * kTileHeight / kRows);
  params.weight_stages = Divisor(shape.weight_stages ? shape.weight_stages : kWindow);
  params.resident = params.packed.blocks() <= int(params.weight_stages.value);
  const int last_chunk = (params.packed.chunks - 1) * (kChunkBytes / sizeof(T));
  params.last_steps = Chunk::of<T>(params.step.x, {}, 0, last_chunk).steps;
  const SharedMap<kRows> map(0, params);
  require(std::min(params.halo_stages.value, params.weight_stages.value) >= 2 &&
              std::max(params.halo_stages.value, params.weight_stages.value) <= 32 &&
              map.end <= kMaxSharedBytes,
          "the Hopper kernel needs two stages of each kind, and all must fit in shared memory");
  launch(conv_hopper_kernel<T, kRows, Store>,
         std::min(params.items.count, multiprocessors(context)), kThreads, map.end, context,
         params);
}

}  // namespace

void conv_hopper(Dtype dtype, const ConvStep& step, const PackedWeight& packed, HopperShape shape,
                 const Context& context) {
  const Pass& pass = step.pass;
  require(std::max(step.out.row_stride, step.residual.row_stride) < 1 << 28,
          "rows lie too far apart");
  require(pass.target_planes <= 4, "a pass has too many target planes");
  require(shape.tile_rows == 0 || shape.tile_rows == 16 || shape.tile_rows == 32,
          "the Hopper kernel's tiles have 16 or 32 rows");
  Params params{};
  params.step = step;
  params.packed = packed;
  params.lists = TapLists(pass);
  for (int pair = 0; pair < pass.target_planes * pass.source_planes; ++pair) {
    const TapList& list = params.lists.of_pair[pair];
    require(list.count > 0, "the Hopper kernel needs a tap between each pair of planes");
    params.taps_of_target[pair / pass.source_planes] += list.count;
  }
  if (shape.tile_rows == 0) {
    const int items = WorkItems(step, packed.out_blocks, kTileHeight).count;
    // A stride's four planes have few taps each, so their gathers want the deeper ring of half
    // tiles.
    shape.tile_rows = 2 * items <= multiprocessors(context) || pass.source_planes == 4 ? 16 : 32;
  }
  visit_tensor_core(dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 4) {
      launch_hopper<T, 32, DirectStore<32>>(params, shape, context);
    } else if (!has_aligned_outputs<T>(step)) {
      launch_hopper<T, 32, StagedStore<T, 32, false>>(params, shape, context);
    } else if (shape.tile_rows == 16) {
      launch_hopper<T, 16, StagedStore<T, 16, true>>(params, shape, context);
    } else {
      launch_hopper<T, 32, StagedStore<T, 32, true>>(params, shape, context);
    }
  });
}

}  // namespace oslo

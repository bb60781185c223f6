// Pooling and pixel-shuffle on CUDA. A thread moves 16 bytes of each child of one parent, and
// starts all its loads before it uses any.
#include "common/hierarchy.h"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;

// `kLanes` channels of four children, and what their parent has for them.
template <class T, int kLanes, bool kAligned, Exchange kMode, bool kUp>
struct Family {
  using Lanes = Pack<T, kLanes>;
  using Wide = Accumulator<T>;
  static constexpr int kParentLanes = kMode == Exchange::shuffle ? 4 * kLanes : kLanes;

  struct Unaligned {
    T lane[kParentLanes];
  };

  std::conditional_t<kAligned, Pack<T, kParentLanes>, Unaligned> above;
  Lanes below[4], guide[4];

  __device__ __forceinline__ void shuffle(const int32_t (&rows)[4]) {
    OSLO_UNROLL
    for (int n = 0; n < kParentLanes; ++n) {
      if (kUp) below[n % 4].lane[n / 4] = above.lane[n];
      if (!kUp) above.lane[n] = rows[n % 4] >= 0 ? below[n % 4].lane[n / 4] : T{};
    }
  }

  __device__ __forceinline__ void sum(const int32_t (&rows)[4], bool mean) {
    const int present = (rows[0] >= 0) + (rows[1] >= 0) + (rows[2] >= 0) + (rows[3] >= 0);
    const Wide share = child_weight<Wide>(mean, present);
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Wide total = 0;
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (kUp) below[j].lane[i] = narrow<T>(widen(above.lane[i]) * share);
        if (!kUp && rows[j] >= 0) total += widen(below[j].lane[i]) * share;
      }
      if (!kUp) above.lane[i] = narrow<T>(total);
    }
  }

  // An absent child was loaded as a copy of the first one present.
  __device__ __forceinline__ void max(const int32_t (&rows)[4], const Lanes (&judged)[4],
                                      int first_present) {
    OSLO_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Wide largest = widen(judged[0].lane[i]), taken = kUp ? 0 : widen(below[0].lane[i]);
      int winner = first_present;
      OSLO_UNROLL
      for (int j = 1; j < 4; ++j) {
        const Wide value = widen(judged[j].lane[i]);
        if (!beats(value, largest) || rows[j] < 0) continue;
        largest = value;
        winner = j;
        if (!kUp) taken = widen(below[j].lane[i]);
      }
      if (!kUp) above.lane[i] = narrow<T>(taken);
      OSLO_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (kUp) below[j].lane[i] = winner == j ? above.lane[i] : T{};
      }
    }
  }
};

// Copies in whole words, so that 16-bit elements are not taken apart on the way.
template <class Value>
__device__ __forceinline__ void copy(Value& to, const Value& from) {
  if constexpr (alignof(Value) < 4 || alignof(Value) < std::min<size_t>(sizeof(Value), 16)) {
    to = from;
  } else {
    to = bit_cast<Value>(Pack<uint32_t, sizeof(Value) / 4>(
        reinterpret_cast<const Pack<uint32_t, sizeof(Value) / 4>&>(from)));
  }
}

// A block is blockDim.x threads along the channels by blockDim.y parents. Each thread handles
// kRepeat packs, blockDim.x packs apart.
template <class T, int kLanes, int kRepeat, Exchange kMode, bool kUp>
__global__ void __launch_bounds__(kThreads)
    hierarchy_kernel(const HierarchyArgs args, const bool guided) {
  using Own = Family<T, kLanes, (kLanes * kRepeat > 1), kMode, kUp>;
  const unsigned parent = blockIdx.x * blockDim.y + threadIdx.y;
  if (parent >= unsigned(args.coarse.rows)) return;
  const Pack<int32_t, 4> children =
      reinterpret_cast<const Pack<int32_t, 4>*>(args.children)[parent];
  const int32_t (&rows)[4] = children.lane;
  const int first_present = rows[0] >= 0 ? 0 : rows[1] >= 0 ? 1 : rows[2] >= 0 ? 2 : 3;
  const int stand_in = rows[0] >= 0   ? rows[0]
                       : rows[1] >= 0 ? rows[1]
                       : rows[2] >= 0 ? rows[2]
                                      : max(rows[3], 0);

  const int span = blockDim.x * kLanes;
  for (int sample = blockIdx.y; sample < args.coarse.batch; sample += gridDim.y) {
    for (int first = threadIdx.x * kLanes; first < args.fine.channels; first += span * kRepeat) {
      const auto child = [&](const Rows& signal, int j, int n) -> typename Own::Lanes& {
        T* row = signal.row<T>(sample, rows[j] >= 0 ? rows[j] : stand_in);
        return *reinterpret_cast<typename Own::Lanes*>(row + first + n * span);
      };
      const auto above = [&](int n) -> decltype(Own::above)& {
        const int channel = (first + n * span) * (Own::kParentLanes / kLanes);
        return *reinterpret_cast<decltype(Own::above)*>(args.coarse.row<T>(sample, parent) +
                                                        channel);
      };
      Own families[kRepeat];
      OSLO_UNROLL
      for (int n = 0; n < kRepeat; ++n) {
        if (kUp) copy(families[n].above, above(n));
        OSLO_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (!kUp) copy(families[n].below[j], child(args.fine, j, n));
          if (kMode == Exchange::max && guided) copy(families[n].guide[j], child(args.guide, j, n));
        }
      }
      OSLO_UNROLL
      for (int n = 0; n < kRepeat; ++n) {
        Own& family = families[n];
        if constexpr (kMode == Exchange::shuffle) family.shuffle(rows);
        if constexpr (kMode == Exchange::sum) family.sum(rows, args.mean);
        if constexpr (kMode == Exchange::max) {
          kUp || guided ? family.max(rows, family.guide, first_present)
                        : family.max(rows, family.below, first_present);
        }
        if (!kUp) above(n) = family.above;
        OSLO_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (kUp && rows[j] >= 0) child(args.fine, j, n) = family.below[j];
        }
      }
    }
  }
}

template <class T, int kLanes, int kRepeat, Exchange kMode, bool kUp>
void launch_hierarchy(const HierarchyArgs& args, const Context& context) {
  const int needed = args.fine.channels / (kLanes * kRepeat);
  int across = std::min(needed, kThreads);
  while (kRepeat > 1 && needed % across) --across;  // repeats are not checked against the row's end
  const int parents = kThreads / across;
  const dim3 blocks(ceil_div(int64_t{args.coarse.rows}, parents),
                    std::min(args.coarse.batch, 65535));
  const bool guided = kUp || args.guide.data != args.fine.data ||
                      args.guide.row_stride != args.fine.row_stride ||
                      args.guide.batch_stride != args.fine.batch_stride;
  launch(hierarchy_kernel<T, kLanes, kRepeat, kMode, kUp>, blocks, dim3(across, parents), 0,
         context, args, guided);
}

}  // namespace

template <>
void run<Backend::cuda>(const HierarchyArgs& args, const Context& context) {
  visit_exchange(args, [&](auto element, auto mode, auto up) {
    constexpr Exchange kMode = decltype(mode)::value;
    constexpr bool kUp = decltype(up)::value, kShuffle = kMode == Exchange::shuffle;
    using Element = decltype(element);
    using T = std::conditional_t<kShuffle && sizeof(Element) == 2, Half, Element>;  // only moved
    constexpr int kLanes = 16 / sizeof(T);
    if (!args.coarse.is_aligned<T>(kLanes) || !args.fine.is_aligned<T>(kLanes) ||
        !args.guide.is_aligned<T>(kLanes)) {
      return launch_hierarchy<T, 1, 1, kMode, kUp>(args, context);
    }
    // Unshuffling makes four elements of the parent from each of a child. A thread that stored 64
    // bytes would write half a 32-byte sector at a time, so it loads less, and stores 16 bytes.
    constexpr int kRepeat = kShuffle && !kUp ? std::min(kLanes, 4) : 1;
    launch_hierarchy<T, kLanes / kRepeat, kRepeat, kMode, kUp>(args, context);
  });
}

}  // namespace oslo

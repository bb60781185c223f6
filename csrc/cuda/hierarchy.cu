// Pooling and pixel-shuffle on CUDA: a thread moves 16 bytes of each child of one parent.
#include "common/hierarchy.h"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 256;

// A block is blockDim.x packs of channels by blockDim.y parents.
template <class T, int kLanes, Exchange kMode, bool kUp>
__global__ void __launch_bounds__(kThreads) hierarchy_kernel(const HierarchyArgs args) {
  const unsigned parent = blockIdx.x * blockDim.y + threadIdx.y;
  if (parent >= unsigned(args.coarse.rows)) return;
  for (int sample = blockIdx.y; sample < args.coarse.batch; sample += gridDim.y) {
    for (int channel = threadIdx.x * kLanes; channel < args.fine.channels;
         channel += blockDim.x * kLanes) {
      exchange<T, kLanes, kMode, kUp>(args, sample, parent, channel);
    }
  }
}

template <class T, int kLanes, Exchange kMode, bool kUp>
void launch_hierarchy(const HierarchyArgs& args, const Context& context) {
  const int packs = std::min(args.fine.channels / kLanes, kThreads), parents = kThreads / packs;
  const dim3 blocks(ceil_div(int64_t{args.coarse.rows}, parents),
                    std::min(args.coarse.batch, 65535));
  launch(hierarchy_kernel<T, kLanes, kMode, kUp>, blocks, dim3(packs, parents), 0, context, args);
}

}  // namespace

template <>
void run<Backend::cuda>(const HierarchyArgs& args, const Context& context) {
  visit_exchange(args, [&](auto element, auto mode, auto up) {
    using T = decltype(element);
    constexpr Exchange kMode = decltype(mode)::value;
    constexpr bool kUp = decltype(up)::value;
    if (is_aligned<T>(args)) return launch_hierarchy<T, 16 / sizeof(T), kMode, kUp>(args, context);
    launch_hierarchy<T, 1, kMode, kUp>(args, context);
  });
}

}  // namespace oslo

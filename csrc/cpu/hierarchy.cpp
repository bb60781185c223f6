// Pooling and pixel-shuffle on the CPU: threads share the parents, vectors span the channels.
#include "common/hierarchy.h"

#include "common/backend.h"

namespace oslo {

template <>
void run<kIsa>(const HierarchyArgs& args, const Context& context) {
  visit_exchange(args, [&](auto element, auto mode, auto up) {
    using T = decltype(element);
    constexpr int kLanes = 16;
    const int channels = args.fine.channels;
    const int packed = is_aligned<T>(args) ? channels / kLanes * kLanes : 0;
    const bool large = int64_t{args.fine.batch} * args.fine.rows * channels > 1 << 15;
#pragma omp parallel for collapse(2) num_threads(context.threads) if (large)
    for (int sample = 0; sample < args.coarse.batch; ++sample) {
      for (int parent = 0; parent < args.coarse.rows; ++parent) {
        int channel = 0;
        for (; channel < packed; channel += kLanes) {
          exchange<T, kLanes, mode.value, up.value>(args, sample, parent, channel);
        }
        for (; channel < channels; ++channel) {
          exchange<T, 1, mode.value, up.value>(args, sample, parent, channel);
        }
      }
    }
  });
}

}  // namespace oslo

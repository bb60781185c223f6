// Tables for points on CUDA: a thread finds the taps of one point.
#include "common/point_taps.h"
#include "cuda/runtime.cuh"

namespace oslo {
namespace {

constexpr int kThreads = 128;

template <class Kind>
__global__ void __launch_bounds__(kThreads, 1) point_taps_kernel(const PointTapsArgs args) {
  using Sources = Pack<int32_t, Kind::kWidth>;
  using Weights = Pack<typename Kind::Wide, Kind::kWidth>;
  const int entry = blockIdx.x * kThreads + threadIdx.x;
  if (entry >= args.tables * args.points) return;
  Sources sources;
  Weights weights;
  const auto point =
      Kind::point(args, entry / args.points, entry % args.points, [](auto* at) { return *at; });
  if constexpr (Kind::kIsLanczos) {
    lanczos_taps(args, point, sources.lane, weights.lane);
  } else {
    RingPlace<int> places[Kind::kWidth];
    Kind::find(args, point, point.ring(args.nside), places, weights.lane);
    OSLO_UNROLL
    for (int k = 0; k < Kind::kWidth; ++k)
      sources.lane[k] = pixel_number(args.order, args.nside, places[k]);
  }
  reinterpret_cast<Sources*>(args.sources)[entry] = sources;
  static_cast<Weights*>(args.weights)[entry] = weights;
}

}  // namespace

template <>
void run<Backend::cuda>(const PointTapsArgs& args, const Context& context) {
  visit_point_taps(args, [&](auto kind) {
    launch(point_taps_kernel<decltype(kind)>, dim3(ceil_div(args.tables * args.points, kThreads)),
           dim3(kThreads), 0, context, args);
  });
}

}  // namespace oslo

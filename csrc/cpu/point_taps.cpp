// Tables for points on the CPU: threads share runs of points, and take a vector of them at a time.
#include "common/point_taps.h"

#include "cpu/threads.h"

namespace oslo {
namespace {

template <class T>
struct VectorMaths {
  using Scalar = T;
  using Real = Vector<T>;
  using Int = typename VectorOf<int32_t, kLanes<T>>::Type;

  OSLO_INLINE static Int truncated(Real value) { return __builtin_convertvector(value, Int); }
  OSLO_INLINE static Real real(Int value) { return __builtin_convertvector(value, Real); }

  template <class Function>
  OSLO_INLINE static Real each_lane(Function function) {
    T lanes[kLanes<T>];
#pragma omp simd
    for (int i = 0; i < kLanes<T>; ++i) lanes[i] = function(i);
    return load(lanes);
  }
  OSLO_INLINE static Real floor(Real value) {
    return each_lane([&](int i) { return std::floor(value[i]); });
  }
  OSLO_INLINE static Real sqrt(Real value) {
    return each_lane([&](int i) { return std::sqrt(value[i]); });
  }

  template <int... kLane>
  OSLO_INLINE static Real look_up(const T* table, Int index, std::integer_sequence<int, kLane...>) {
    return Real{table[index[kLane]]...};
  }
  OSLO_INLINE static Real look_up(const T* table, Int index) {
    return look_up(table, index, std::make_integer_sequence<int, kLanes<T>>{});
  }
};

}  // namespace

template <>
struct Maths<Vector<float>> : VectorMaths<float> {};
template <>
struct Maths<Vector<double>> : VectorMaths<double> {};

namespace {

constexpr int kRun = 256;

// Stores the taps of at most `points` points, from a vector for each tap.
template <class T, class V, int kWidth>
OSLO_INLINE void store_by_point(T* to, V (&taps)[kWidth], int points) {
  interleave(taps);
  if (points * sizeof(T) >= sizeof(V)) return void(memcpy(to, taps, sizeof(taps)));
  memcpy(to, taps, points * kWidth * sizeof(T));
}

template <class Kind>
__attribute__((noinline, flatten)) void find_run(const PointTapsArgs args, int table, int first) {
  using Scalar = typename Kind::Scalar;
  using Wide = typename Kind::Wide;
  constexpr int kWidth = Kind::kWidth, kStep = kLanes<Scalar>;
  const int count = std::min(kRun, args.points - first);
  // A point is a long chain of dependent steps. In short loops, more of them overlap.
  Point<Vector<Scalar>> points[kRun / kStep];
  for (int i = 0; i < count; i += kStep) {
    points[i / kStep] = Kind::point(args, table, first + i, [&](const Scalar* at) {
      return load(at, std::min(kStep, count - i));
    });
  }
  const int64_t start = (int64_t{table} * args.points + first) * kWidth;
  int32_t* const sources = args.sources + start;
  Wide* const weights = static_cast<Wide*>(args.weights) + start;
  if constexpr (Kind::kIsLanczos) {
    for (int i = 0; i < count; ++i) {
      const auto& [colatitudes, quadrants, presences] = points[i / kStep];
      const Point<Scalar> point{colatitudes[i % kStep], quadrants[i % kStep], presences[i % kStep]};
      lanczos_taps(args, point, sources + i * kWidth, weights + i * kWidth);
    }
  } else {
    Vector<Scalar> exact_rings[kRun / kStep];
    for (int i = 0; i * kStep < count; ++i) exact_rings[i] = points[i].ring(args.nside);
    int32_t rings[kWidth][kRun] = {}, phases[kWidth][kRun] = {};
    for (int i = 0; i < count; i += kStep) {
      RingPlace<typename VectorMaths<Scalar>::Int> places[kWidth];
      Vector<Scalar> exact[kWidth];
      typename VectorOf<Wide, kStep>::Type shares[kWidth];
      Kind::find(args, points[i / kStep], exact_rings[i / kStep], places, exact);
      for (int k = 0; k < kWidth; ++k) {
        memcpy(&rings[k][i], &places[k].ring, sizeof(places[k].ring));
        memcpy(&phases[k][i], &places[k].phase, sizeof(places[k].phase));
        shares[k] = __builtin_convertvector(exact[k], std::decay_t<decltype(*shares)>);
      }
      store_by_point(weights + i * kWidth, shares, count - i);
    }
    for (int i = 0; i < count; i += kLanes<float>) {
      Ints numbers[kWidth];
      OSLO_UNROLLED
      for (int k = 0; k < kWidth; ++k) {
        RingPlace<Ints> place;
        memcpy(&place.ring, &rings[k][i], sizeof(Ints));
        memcpy(&place.phase, &phases[k][i], sizeof(Ints));
        numbers[k] = pixel_number(args.order, args.nside, place);
      }
      store_by_point(sources + i * kWidth, numbers, count - i);
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const PointTapsArgs& args, const Context& context) {
  const int runs = ceil_div(args.points, kRun), all_runs = runs * args.tables;
  visit_point_taps(args, [&](auto kind) {
#pragma omp parallel for schedule(static, 4) \
    num_threads(std::min(context.threads, ceil_div(all_runs, 4)))
    for (int run = 0; run < all_runs; ++run) {
      find_run<decltype(kind)>(args, run / runs, run % runs * kRun);
    }
  });
}

}  // namespace oslo

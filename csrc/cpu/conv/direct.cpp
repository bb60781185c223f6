// The direct convolution, for every stencil and dtype. A register tile is kTileRows pixels by one
// slab of output channels, and reads its inputs in place. A term that none of its pixels has is
// skipped. 16-bit rows are multiplied in pairs, or first widened into a buffer.
#include "cpu/conv/pixels.h"
#include "cpu/conv/prefetch.h"
#include "cpu/conv/weights.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kGroupSquares = 8;

template <class T>
void widen_sources(PixelList& pixels, int reads, int ins, float* wide) {
  for (int read = 0; read < reads; ++read) {
    const void** const rows = pixels.sources(read);
    for (int n = 0; n < pixels.size(); ++n) {
      if (rows[n] == pixels.zeros()) continue;
      convert(wide, static_cast<const T*>(rows[n]), ins);
      rows[n] = wide;
      wide += ins;
    }
  }
}

// A function of its own, or GCC runs out of registers in the inner loop.
template <class T, bool kPaired, int kVectors>
__attribute__((noinline)) void convolve_tile(const std::vector<Stencil::Term>& terms,
                                             PixelList& pixels, int first, int64_t target,
                                             const Accumulator<T>* weights, int64_t depth,
                                             const Epilogue<T, kVectors, kPaired>& epilogue,
                                             Lines lines) {
  using A = Accumulator<T>;
  RegisterTile<A, kVectors> tile;
  tile.clear();
  for (const Stencil::Term& term : terms) {
    const void* const* const rows = pixels.sources(term.read) + first;
    int absent = 0;
    while (absent < kTileRows && rows[absent] == pixels.zeros()) ++absent;
    if (absent == kTileRows) continue;
    tile.template multiply<kPaired>(
        [&](int r, int64_t k) {
          return kPaired ? pair_at(rows[r], k) : static_cast<const A*>(rows[r])[k];
        },
        weights + term.tap * depth * kSlab<A>, depth, lines);
  }
  const Epilogue<T, kVectors, kPaired> finish = epilogue;  // a copy, which the stores cannot change
  OSLO_UNROLLED
  for (int r = 0; r < kTileRows; ++r) finish(target + r, tile.sums[r]);
  lines.fetch_all();
}

template <class T, bool kPaired>
void convolve_slab(const ConvStep& step, const Stencil& stencil, PixelList& pixels, int slab,
                   const Accumulator<T>* weights, Prefetcher& prefetcher) {
  visit_width<T>(step.out.channels - slab * kSlab<T>, [&](auto vectors) {
    const Epilogue<T, vectors, kPaired> epilogue(step, pixels.targets(), slab * kSlab<T>);
    for (int first = 0; first < pixels.size(); first += kTileRows) {
      for (int q = 0; q < step.pass.target_planes; ++q) {
        convolve_tile<T, kPaired>(stencil.terms[q], pixels, first, q * pixels.capacity() + first,
                                  weights, step.weight.in_channels >> kPaired, epilogue,
                                  prefetcher.take());
      }
    }
  });
}

template <class T, bool kPaired>
void convolve(const ConvStep& step, Dtype dtype, const Squares& squares, const Context& context) {
  using A = Accumulator<T>;
  const Weight& w = step.weight;
  const Stencil stencil(step.pass);
  const int ins = w.in_channels, reads = stencil.reads.size();
  const int slabs = ceil_div(w.out_channels, kSlab<A>);
  const int64_t slab_size = int64_t{w.taps} * ins * kSlab<A>;

  // With few pixels, each slab is packed where it is used, and never leaves the cache.
  const bool few = squares.size() <= 4 * kGroupSquares && slabs >= context.threads;
  const Schedule schedule(squares.size(), few ? squares.size() : kGroupSquares, 1, slabs,
                          context.threads);
  const int most = schedule.largest_group();
  const Buffers<A> weights(context, few ? schedule.threads : slabs, slab_size);
  constexpr bool kWidened = sizeof(T) == 2 && !kPaired;
  const auto pack = [&](int slab, A* packed) {
    pack_weights(w, slab, {0, ins}, packed);
    if constexpr (kPaired) pair_rows(packed, int64_t{w.taps} * ins, kSlab<A>, kSlab<A>);
  };
  const Buffers<float> wide(context, kWidened ? schedule.threads : 0,
                            int64_t{reads} * most * kSquarePixels * ins);
#pragma omp parallel num_threads(schedule.threads)
  {
    const int thread = omp_get_thread_num();
    if (!few) {
#pragma omp for
      for (int slab = 0; slab < slabs; ++slab) pack(slab, weights[slab]);
    }
    PixelList pixels(step.pass, stencil, dtype, most, Sources::of(step), step.out, step.residual);
    Prefetcher prefetcher(step.pass, dtype, step.x, step.out, step.residual);
    schedule.share_out([&](int64_t group, Range share) {
      pixels.fill(squares, schedule.group(group));
      prefetcher.start(squares, schedule.group(group + 1),
                       share.size() * step.pass.target_planes * ceil_div(pixels.size(), kTileRows));
      if constexpr (kWidened) widen_sources<T>(pixels, reads, ins, wide[thread]);
      for (int slab = share.begin; slab < share.end; ++slab) {
        if (few) pack(slab, weights[thread]);
        convolve_slab<T, kPaired>(step, stencil, pixels, slab, weights[few ? thread : slab],
                                  prefetcher);
      }
    });
  }
}

}  // namespace

void direct_conv(const ConvStep& step, Dtype dtype, const Squares& squares,
                 const Context& context) {
  if (squares.empty()) return;
  visit_floating(dtype, [&](auto element) {
    using T = decltype(element);
    const bool paired = multiplies_pairs(dtype, step.weight, false);
    (paired ? convolve<T, kCanPair<T>> : convolve<T, false>)(step, dtype, squares, context);
  });
}

}  // namespace OSLO_ISA
}  // namespace oslo

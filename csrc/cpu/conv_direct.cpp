// The direct convolution, for every stencil and dtype. A register tile is kTileRows pixels by one
// slab of output channels, and reads its inputs in place. A term that none of its pixels has is
// skipped. 16-bit rows are first widened into a buffer.
#include "cpu/conv_epilogue.h"
#include "cpu/conv_pixels.h"
#include "cpu/conv_prefetch.h"
#include "cpu/conv_weights.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kGroupPatches = 8;

template <class A>
__attribute__((noinline)) void sum_terms(const std::vector<Stencil::Term>& terms, PixelList& pixels,
                                         int first, const A* weights, int ins, int columns, A* sums,
                                         Lines lines) {
  visit_width<A>(columns, [&](auto vectors) OSLO_INLINE_LAMBDA {
    RegisterTile<A, vectors> tile;
    tile.clear();
    for (const Stencil::Term& term : terms) {
      const void* const* const rows = pixels.sources(term.read) + first;
      int absent = 0;
      while (absent < kTileRows && rows[absent] == pixels.zeros()) ++absent;
      if (absent == kTileRows) continue;
      tile.multiply([&](int r, int64_t k) { return static_cast<const A*>(rows[r])[k]; },
                    weights + int64_t{term.tap} * ins * kSlab<A>, ins, lines);
    }
    tile.write(sums);
    lines.fetch_all();
  });
}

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

template <class T>
void convolve_slab(const ConvStep& step, const Stencil& stencil, PixelList& pixels, int slab,
                   const Accumulator<T>* weights, Prefetcher& prefetcher) {
  const int channel = slab * kSlab<T>, columns = std::min(kSlab<T>, step.out.channels - channel);
  for (int q = 0; q < step.pass.target_planes; ++q) {
    for (int first = 0; first < pixels.size(); first += kTileRows) {
      alignas(kCacheLine) Accumulator<T> sums[kTileRows * kSlab<T>];
      sum_terms(stencil.terms[q], pixels, first, weights, step.weight.in_channels, columns, sums,
                prefetcher.take());
      const int rows = std::min(kTileRows, pixels.size() - first);
      for (int column = 0; column < columns; column += kLanes<T>) {
        const Epilogue<T> finish(step, channel + column);
        for (int r = 0; r < rows; ++r) {
          finish(pixels.sample(first + r), pixels.targets(q)[first + r],
                 load(sums + r * kSlab<T> + column));
        }
      }
    }
  }
}

template <class T>
void convolve(const ConvStep& step, Dtype dtype, const Patches& patches, const Context& context) {
  using A = Accumulator<T>;
  const Weight& w = step.weight;
  const Stencil stencil(step.pass);
  const int ins = w.in_channels, reads = stencil.reads.size();
  const int slabs = ceil_div(w.out_channels, kSlab<A>);
  const int64_t slab_size = int64_t{w.taps} * ins * kSlab<A>;

  // With few pixels, each slab is packed where it is used, and never leaves the cache.
  const bool few = patches.size() <= 4 * kGroupPatches && slabs >= context.threads;
  const Schedule schedule(patches.size(), few ? patches.size() : kGroupPatches, 1, slabs,
                          context.threads);
  const int most = schedule.largest_group();
  const Buffers<A> weights(context, few ? schedule.threads : slabs, slab_size);
  const Buffers<float> wide(context, sizeof(T) == 2 ? schedule.threads : 0,
                            int64_t{reads} * most * kPatchPixels * ins);
#pragma omp parallel num_threads(schedule.threads)
  {
    const int thread = omp_get_thread_num();
    if (!few) {
#pragma omp for
      for (int slab = 0; slab < slabs; ++slab) pack_weights(w, slab, {0, ins}, weights[slab]);
    }
    PixelList pixels(step.pass, stencil, step.x, dtype, most);
    Prefetcher prefetcher(step.pass, dtype, step.x, step.out, step.residual);
    schedule.share_out([&](int64_t group, Range share) {
      pixels.fill(patches, schedule.group(group));
      prefetcher.start(patches, schedule.group(group + 1),
                       share.size() * step.pass.target_planes * ceil_div(pixels.size(), kTileRows));
      if constexpr (sizeof(T) == 2) widen_sources<T>(pixels, reads, ins, wide[thread]);
      for (int slab = share.begin; slab < share.end; ++slab) {
        if (few) pack_weights(w, slab, {0, ins}, weights[thread]);
        convolve_slab<T>(step, stencil, pixels, slab, weights[few ? thread : slab], prefetcher);
      }
    });
  }
}

}  // namespace

void direct_conv(const ConvStep& step, Dtype dtype, const Patches& patches,
                 const Context& context) {
  if (patches.empty()) return;
  visit_floating(dtype,
                 [&](auto element) { convolve<decltype(element)>(step, dtype, patches, context); });
}

}  // namespace OSLO_ISA
}  // namespace oslo

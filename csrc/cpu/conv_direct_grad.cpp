// The direct weight gradient, for every stencil and dtype. The rows that a group of pixels reads
// are copied side by side. A register tile is kTileRows of those inputs by one slab of output
// channels, summed over the group's pixels.
#include "cpu/conv_partial_sums.h"
#include "cpu/conv_pixels.h"
#include "cpu/conv_prefetch.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kGroupPatches = 8, kGroupPixels = kGroupPatches * kPatchPixels;

// Adds inputs^T grads to `sums`, whose row for (term, input channel) is (tap, input channel).
template <class A>
__attribute__((noinline)) void add_products(const std::vector<Stencil::Term>& terms, int ins,
                                            const A* inputs, int64_t stride, const A* grads,
                                            int pixels, int columns, A* sums,
                                            Prefetcher& prefetcher) {
  const int total = terms.size() * ins;
  for (int first = 0, term = 0, in = 0; first < total; first += kTileRows) {
    Lines lines = prefetcher.take();
    visit_width<A>(columns, [&](auto vectors) OSLO_INLINE_LAMBDA {
      RegisterTile<A, vectors> tile;
      tile.clear();
      tile.multiply([&](int r, int64_t k) { return inputs[k * stride + first + r]; }, grads, pixels,
                    lines);
      lines.fetch_all();
      OSLO_UNROLLED
      for (int r = 0; r < kTileRows; ++r) {
        if (first + r >= total) break;
        A* const row = sums + (int64_t{terms[term].tap} * ins + in) * kSlab<A>;
        for (int v = 0; v < vectors; ++v) {
          store(row + v * kLanes<A>, load(row + v * kLanes<A>) + tile.sums[r][v]);
        }
        if (++in == ins) in = 0, ++term;
      }
    });
  }
}

template <class T>
void copy_inputs(const std::vector<Stencil::Term>& terms, PixelList& pixels, const int32_t* targets,
                 int ins, Accumulator<T>* inputs, int64_t stride) {
  for (int n = 0; n < pixels.size(); ++n) {
    Accumulator<T>* to = inputs + n * stride;
    for (const Stencil::Term& term : terms) {
      const void* const row = targets[n] < 0 ? pixels.zeros() : pixels.sources(term.read)[n];
      convert(to, static_cast<const T*>(row), ins);
      to += ins;
    }
    for (int i = 0; i < kTileRows; i += kLanes<T>) store(to + i, Vector<T>{});
  }
}

template <class T>
void copy_grads(const Rows& grad, const PixelList& pixels, const int32_t* targets, int channel,
                int columns, Accumulator<T>* grads) {
  for (int column = 0; column < columns; column += kLanes<T>) {
    const int count = std::min(kLanes<T>, columns - column);
    for (int n = 0; n < pixels.size(); ++n) {
      const T* const row = grad.row<T>(pixels.sample(n), std::max(targets[n], 0));
      store(grads + n * kSlab<T> + column,
            targets[n] < 0 ? Vector<T>{} : load(row + channel + column, count));
    }
  }
}

template <class T>
void weight_grad(const WeightGradStep& step, Dtype dtype, const Patches& patches,
                 const Context& context) {
  using A = Accumulator<T>;
  const Weight& w = step.grad_weight;
  const Stencil stencil(step.pass);
  const int ins = w.in_channels;
  const PartialSums<A> sums(w, patches.size(), context);
  size_t most_terms = 0;
  for (const auto& terms : stencil.terms) most_terms = std::max(most_terms, terms.size());
  const int64_t stride = odd_lines<A>(most_terms * ins + 2 * kTileRows);
  const Buffers<A> buffers(context, context.threads, kGroupPixels * (kSlab<A> + stride));
  sums.compute([&](int part, Range range, Range share) {
    A* const grads = buffers[omp_get_thread_num()];
    A* const inputs = grads + kGroupPixels * kSlab<A>;
    PixelList pixels(step.pass, stencil, step.x, dtype, kGroupPatches);
    Prefetcher prefetcher(step.pass, dtype, step.x, step.grad_out);
    for (int64_t first = range.begin; first < range.end; first += kGroupPatches) {
      const int64_t end = std::min(first + kGroupPatches, range.end);
      pixels.fill(patches, {first, end});
      prefetcher.start(patches, {end, std::min(end + kGroupPatches, range.end)},
                       share.size() * ceil_div(w.taps * ins, kTileRows));
      for (int q = 0; q < step.pass.target_planes; ++q) {
        copy_inputs<T>(stencil.terms[q], pixels, pixels.targets(q), ins, inputs, stride);
        for (int slab = share.begin; slab < share.end; ++slab) {
          const int channel = slab * kSlab<A>;
          const int columns = std::min(kSlab<A>, w.out_channels - channel);
          copy_grads<T>(step.grad_out, pixels, pixels.targets(q), channel, columns, grads);
          add_products(stencil.terms[q], ins, inputs, stride, grads, pixels.size(), columns,
                       sums.slab(part, slab), prefetcher);
        }
      }
    }
  });
}

}  // namespace

void direct_weight_grad(const WeightGradStep& step, Dtype dtype, const Patches& patches,
                        const Context& context) {
  visit_floating(
      dtype, [&](auto element) { weight_grad<decltype(element)>(step, dtype, patches, context); });
}

}  // namespace OSLO_ISA
}  // namespace oslo

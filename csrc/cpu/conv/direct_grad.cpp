// The direct weight gradient, for every stencil and dtype. The rows that a group of pixels reads
// are copied side by side. A register tile is kTileRows of those inputs by one slab of output
// channels, summed over the group's pixels.
#include "cpu/conv/partial_sums.h"
#include "cpu/conv/pixels.h"
#include "cpu/conv/prefetch.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kGroupSquares = 8, kGroupPixels = kGroupSquares * kSquarePixels;

// Adds inputs^T grads to `sums`, whose row for (term, input channel) is (tap, input channel).
template <bool kPaired, class A>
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
      tile.template multiply<kPaired>(
          [&](int r, int64_t k) { return inputs[k * stride + first + r]; }, grads, pixels, lines);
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

// Writes whole vectors, with zeros beyond `count`.
template <class T>
OSLO_INLINE void copy_rows(const void* const* rows, int size, int first, int count,
                           Accumulator<T>* to, int64_t stride) {
  for (int done = 0; done < count; done += kLanes<T>) {
    const int lanes = std::min(kLanes<T>, count - done);
    for (int64_t n = 0; n < size; ++n) {
      store(to + n * stride + done, load(static_cast<const T*>(rows[n]) + first + done, lanes));
    }
  }
}

template <class T>
__attribute__((noinline)) void copy_inputs(const std::vector<Stencil::Term>& terms,
                                           PixelList& pixels, const void* const* targets, int ins,
                                           Accumulator<T>* inputs, int64_t stride) {
  for (size_t n = 0; n < terms.size(); ++n) {
    copy_rows<T>(pixels.sources(terms[n].read), pixels.size(), 0, ins, inputs + n * ins, stride);
  }
  // Without a target the gradient is zero, but a NaN among the inputs would still count.
  for (int n = 0; n < pixels.size(); ++n) {
    if (targets[n] == pixels.targets().spare()) std::fill_n(inputs + n * stride, stride, 0);
  }
}

template <class T, bool kPaired>
void weight_grad(const WeightGradStep& step, Dtype dtype, const Squares& squares,
                 const Context& context) {
  using A = Accumulator<T>;
  const Weight& w = step.grad_weight;
  const Stencil stencil(step.pass);
  const int ins = w.in_channels;
  const PartialSums<A> sums(w, squares.size(), context);
  size_t most_terms = 0;
  for (const auto& terms : stencil.terms) most_terms = std::max(most_terms, terms.size());
  const int64_t stride = odd_lines<A>(most_terms * ins + 2 * kTileRows);
  const Buffers<A> buffers(context, context.threads, kGroupPixels * (kSlab<A> + stride));
  sums.compute([&](int part, Range range, Range share) {
    A* const grads = buffers[omp_get_thread_num()];
    A* const inputs = grads + kGroupPixels * kSlab<A>;
    PixelList pixels(step.pass, stencil, dtype, kGroupSquares, Sources::of(step), step.grad_out);
    Prefetcher prefetcher(step.pass, dtype, step.x, step.grad_out);
    for (int64_t first = range.begin; first < range.end; first += kGroupSquares) {
      const int64_t end = std::min(first + kGroupSquares, range.end);
      pixels.fill(squares, {first, end});
      prefetcher.start(squares, {end, std::min(end + kGroupSquares, range.end)},
                       share.size() * ceil_div(w.taps * ins, kTileRows));
      for (int q = 0; q < step.pass.target_planes; ++q) {
        const void* const* const targets = pixels.targets().rows() + q * pixels.capacity();
        copy_inputs<T>(stencil.terms[q], pixels, targets, ins, inputs, stride);
        if constexpr (kPaired)
          pair_rows(inputs, pixels.size(), stencil.terms[q].size() * ins, stride);
        for (int slab = share.begin; slab < share.end; ++slab) {
          const int channel = slab * kSlab<A>;
          const int columns = std::min(kSlab<A>, w.out_channels - channel);
          copy_rows<T>(targets, pixels.size(), channel, columns, grads, kSlab<A>);
          if constexpr (kPaired) pair_rows(grads, pixels.size(), columns, kSlab<A>);
          add_products<kPaired>(stencil.terms[q], ins, inputs, stride, grads,
                                ceil_div(pixels.size(), 1 + kPaired), columns,
                                sums.slab(part, slab), prefetcher);
        }
      }
    }
  });
}

}  // namespace

void direct_weight_grad(const WeightGradStep& step, Dtype dtype, const Squares& squares,
                        const Context& context) {
  visit_floating(dtype, [&](auto element) {
    using T = decltype(element);
    const bool paired = multiplies_pairs(dtype, step.grad_weight, true);
    (paired ? weight_grad<T, kCanPair<T>> : weight_grad<T, false>)(step, dtype, squares, context);
  });
}

}  // namespace OSLO_ISA
}  // namespace oslo

// Weights move through square blocks, transposed in registers: kLanes outputs by kLanes elements
// that are adjacent in torch's layout. A weight with other strides gets blocks of one element.
#include "cpu/conv/weights.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

// From an element to one that is moved a few blocks later.
inline int64_t ahead(const Weight& w) { return w.out_stride < w.in_stride ? 4 * w.in_stride : 64; }

// Calls move(first element, outputs, elements, the offset of each element's vector in the slab).
template <class T, class Move>
void for_each_block(const Weight& w, int slab, Range ins, Move&& move) {
  constexpr int kSide = kLanes<T>;
  const int total = ins.size() * w.taps;
  const bool by_input = w.in_stride == 1;  // channels-last, or a single tap
  const int run = by_input                ? ins.size()
                  : w.tap_stride != 1     ? 1
                  : w.in_stride == w.taps ? total
                                          : w.taps;
  for (int column = 0; column < kSlab<T>; column += kSide) {
    const int out = slab * kSlab<T> + column, outs = std::clamp(w.out_channels - out, 0, kSide);
    for (int done = 0, in = 0, tap = 0; done < total;) {
      T* const first = static_cast<T*>(w.data) + (outs ? w.offset(out, ins.begin + in, tap) : 0);
      const int count = std::min(kSide, run - done % run);
      int64_t offsets[kSide];
      for (int i = 0; i < count; ++i) {
        offsets[i] = (int64_t{tap} * ins.size() + in) * kSlab<T> + column;
        if (by_input && ++in == ins.size()) in = 0, ++tap;
        if (!by_input && ++tap == w.taps) tap = 0, ++in;
      }
      move(first, outs, count, offsets);
      done += count;
    }
  }
}

// For a transposed 1 x 1 or 2 x 2 weight, whose runs would be too short for blocks.
template <int kTaps, class T>
void pack_adjacent_outputs(const Weight& w, int slab, Range ins, Accumulator<T>* packed) {
  for (int64_t in = 0; in < ins.size(); ++in) {
    for (int column = 0; column < kSlab<T>; column += kLanes<T>) {
      const int out = slab * kSlab<T> + column;
      const T* const from = static_cast<const T*>(w.data) + w.offset(out, ins.begin + in, 0);
      Vector<T> taps[kTaps];
      for (int j = 0; j < kTaps; ++j) {
        const int count = std::min((w.out_channels - out) * kTaps - j * kLanes<T>, kLanes<T>);
        taps[j] = count > 0 ? load(from + j * kLanes<T>, count) : Vector<T>{};
      }
      deinterleave(taps);
      for (int j = 0; j < kTaps; ++j)
        store(packed + (j * ins.size() + in) * kSlab<T> + column, taps[j]);
    }
  }
}

template <class A, class Function>
void visit_stored_type(Dtype dtype, Function&& function) {
  visit_floating(dtype, [&](auto element) {
    if constexpr (std::is_same_v<Accumulator<decltype(element)>, A>) function(element);
  });
}

}  // namespace

template <class A>
void pack_weights(const Weight& weight, int slab, Range ins, A* packed) {
  visit_stored_type<A>(weight.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t stride = weight.out_stride;
    if (stride == 1 && weight.taps == 1)
      return pack_adjacent_outputs<1, T>(weight, slab, ins, packed);
    if (stride == 4 && weight.taps == 4 && weight.tap_stride == 1) {
      return pack_adjacent_outputs<4, T>(weight, slab, ins, packed);
    }
    for_each_block<T>(weight, slab, ins, [&](const T* first, int outs, int count, int64_t* at) {
      Vector<A> block[kLanes<A>];
      OSLO_UNROLLED
      for (int o = 0; o < kLanes<A>; ++o) {
        __builtin_prefetch(first + o * stride + ahead(weight));
        block[o] = o < outs ? load(first + o * stride, count) : Vector<A>{};
      }
      interleave(block);
      OSLO_UNROLLED
      for (int i = 0; i < kLanes<A>; ++i) {
        if (i < count) store(packed + at[i], block[i]);
      }
    });
  });
}

template <class A>
void unpack_weights(const Weight& weight, int slab, Range ins, const A* packed) {
  visit_stored_type<A>(weight.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t stride = weight.out_stride;
    for_each_block<T>(weight, slab, ins, [&](T* first, int outs, int count, int64_t* at) {
      Vector<A> block[kLanes<A>];
      OSLO_UNROLLED
      for (int i = 0; i < kLanes<A>; ++i) block[i] = i < count ? load(packed + at[i]) : Vector<A>{};
      interleave(block);
      for (int o = 0; o < outs; ++o) {
        __builtin_prefetch(first + o * stride + ahead(weight));
        store(first + o * stride, block[o], count);
      }
    });
  });
}

template void pack_weights(const Weight&, int, Range, float*);
template void pack_weights(const Weight&, int, Range, double*);
template void unpack_weights(const Weight&, int, Range, const float*);
template void unpack_weights(const Weight&, int, Range, const double*);

}  // namespace OSLO_ISA
}  // namespace oslo

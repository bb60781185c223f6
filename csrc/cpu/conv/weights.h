// Moves weights between torch's layout and slabs, in which output channels are adjacent.
#pragma once

#include "common/conv.h"
#include "cpu/conv/gemm.h"
#include "cpu/conv/schedule.h"

namespace oslo {
inline namespace OSLO_ISA {

// A weight's part for the inputs `ins` and the outputs of one slab, as (taps, ins, kSlab<A>).
// Outputs that the weight lacks are zero. A is float, or double for a float64 weight.
template <class A>
void pack_weights(const Weight& weight, int slab, Range ins, A* packed);

inline Weight some_taps(Weight weight, Range taps) {
  weight.data = static_cast<char*>(weight.data) +
                weight.offset(0, 0, taps.begin) * element_bytes(weight.dtype);
  weight.taps = taps.size();
  return weight;
}

// The reverse of `pack_weights`.
template <class A>
void unpack_weights(const Weight& weight, int slab, Range ins, const A* packed);

}  // namespace OSLO_ISA
}  // namespace oslo

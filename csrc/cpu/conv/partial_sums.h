// The weight gradient's sums. Each part of the items has its own, and parts are added in order,
// so the result depends on the number of threads but never on their timing.
#pragma once

#include "cpu/conv/weights.h"

namespace oslo {
inline namespace OSLO_ISA {

template <class A>
class PartialSums {
 public:
  // An item is a square or a tile.
  PartialSums(const Weight& weight, int64_t items, const Context& context)
      : weight_(weight),
        items_(items),
        threads_(context.threads),
        slabs_(ceil_div(weight.out_channels, kSlab<A>)),
        shares_(share_count(weight, items, threads_, slabs_)),
        parts_(int(std::min<int64_t>(threads_ / shares_, items))),
        size_(int64_t{weight.taps} * weight.in_channels * kSlab<A>),
        sums_(context, parts_ * slabs_, size_) {}

  int64_t largest_part() const { return ceil_div(items_, parts_); }

  // (taps, in_channels, kSlab<A>), as `unpack_weights` takes it.
  A* slab(int part, int index) const { return sums_[part * slabs_ + index]; }

  // Runs add(part, its items, slabs), which adds to zeroed sums, and stores the gradient.
  template <class Add>
  void compute(Add&& add) const {
#pragma omp parallel num_threads(threads_)
    {
#pragma omp for schedule(static, 1)
      for (int task = 0; task < parts_ * shares_; ++task) {
        const int part = task / shares_;
        const Range share = part_of(slabs_, task % shares_, shares_);
        for (int s = share.begin; s < share.end; ++s) std::fill_n(slab(part, s), size_, A{0});
        add(part, part_of(items_, part, parts_), share);
      }
#pragma omp for nowait
      for (int s = 0; s < slabs_; ++s) {
        A* const total = slab(0, s);
        for (int part = 1; part < parts_; ++part) {
          const A* const more = slab(part, s);
          for (int64_t i = 0; i < size_; i += kLanes<A>) {
            store(total + i, load(total + i) + load(more + i));
          }
        }
        unpack_weights(weight_, s, {0, weight_.in_channels}, total);
      }
    }
  }

 private:
  // Threads that share slabs each gather the same inputs. That is worth it while the threads that
  // share items would each have too few to pay for a copy of the sums.
  static int share_count(const Weight& weight, int64_t items, int threads, int slabs) {
    int shares = 1;
    for (int more = 2; more <= std::min(threads, slabs); ++more) {
      const bool too_few = items * shares / threads < 2 * weight.out_channels / shares;
      if (too_few && threads % more == 0) shares = more;
    }
    return shares;
  }

  const Weight& weight_;
  const int64_t items_;
  const int threads_, slabs_, shares_, parts_;
  const int64_t size_;
  const Buffers<A> sums_;
};

}  // namespace OSLO_ISA
}  // namespace oslo

// How threads share a layer: its squares are cut into groups, and its output channels into slabs.
#pragma once

#include "cpu/threads.h"

namespace oslo {
inline namespace OSLO_ISA {

// A task is one group of squares and one share of the slabs. Slabs are only shared out where there
// are fewer groups than threads.
struct Schedule {
  int64_t squares, groups;
  int slabs, shares, threads, step;

  // Groups hold a multiple of `step` squares, up to `most` rounded up to one.
  Schedule(int64_t squares, int most, int step, int slabs, int threads)
      : squares(squares),
        groups(ceil_div(squares, round_up(most, step))),
        slabs(slabs),
        shares(int(std::clamp<int64_t>(threads / groups, 1, slabs))),
        threads(threads),
        step(step) {
    groups = std::min(round_up(groups, threads / shares), ceil_div(squares, step));
  }

  int largest_group() const { return int(ceil_div(ceil_div(squares, step), groups)) * step; }
  Range group(int64_t index) const {
    return index < groups ? part_of(squares, index, groups, step) : Range{squares, squares};
  }

  // Calls task(group index, slabs) for each task. All threads of a parallel region call this.
  template <class Task>
  void share_out(Task&& task) const {
    // Long runs keep threads on different pages; several runs each even out a slow thread.
    const int64_t tasks = groups * shares, run = ceil_div(tasks, 32 * threads);
#pragma omp for schedule(dynamic, run) nowait
    for (int64_t n = 0; n < tasks; ++n) task(n % groups, part_of(slabs, n / groups, shares));
  }
};

}  // namespace OSLO_ISA
}  // namespace oslo

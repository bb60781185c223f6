// Cuts work into parts for OpenMP's threads, which are torch's.
#pragma once

#include <omp.h>

#include "cpu/memory.h"

namespace oslo {
inline namespace OSLO_ISA {

struct Range {
  int64_t begin, end;

  int size() const { return int(end - begin); }
};

// One of `parts` nearly equal parts of [0, total). All but the last end on a multiple of `step`.
inline Range part_of(int64_t total, int64_t part, int64_t parts, int step = 1) {
  const int64_t steps = ceil_div(total, step);
  return {steps * part / parts * step, std::min(steps * (part + 1) / parts * step, total)};
}

// As many threads as a pass over this signal is worth.
inline int copying_threads(const Rows& signal, const Context& context) {
  const int64_t elements = int64_t{signal.batch} * signal.rows * std::max(signal.channels, 4);
  return int(std::clamp<int64_t>(elements >> 15, 1, context.threads));
}

// Calls visit(sample, first row, end row) for this thread's part of a signal.
template <class Visit>
OSLO_INLINE void for_each_run(const Rows& signal, Visit&& visit) {
  const int64_t rows = signal.rows;
  const Range part = part_of(signal.batch * rows, omp_get_thread_num(), omp_get_num_threads(), 16);
  for (int64_t sample = part.begin / rows; sample * rows < part.end; ++sample) {
    visit(int(sample), int(std::max<int64_t>(part.begin - sample * rows, 0)),
          int(std::min(part.end - sample * rows, rows)));
  }
}

}  // namespace OSLO_ISA
}  // namespace oslo

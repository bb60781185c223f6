// Lists the cache lines that a thread will need next. Register tiles fetch them into L2, so that
// memory works while the multipliers do. Rows follow a table, which hardware cannot foresee.
#pragma once

#include "cpu/conv/gemm.h"
#include "cpu/conv/kernels.h"
#include "cpu/conv/schedule.h"

namespace oslo {
inline namespace OSLO_ISA {

class Prefetcher {
 public:
  // `read` is indexed by the pass's sources, the others by its targets.
  Prefetcher(const Pass& pass, Dtype dtype, const Rows& read, const Rows& written,
             const Rows& residual = {})
      : pass_(pass), dtype_(dtype), read_(read), written_(written), residual_(residual) {}

  // Spreads the rows of these squares over the next `steps` calls of `take`.
  void start(const Squares& squares, Range range, int64_t steps);

  // Likewise one whole tile, counted through all samples.
  void start_tile(int64_t index, int64_t steps);

  // Likewise what `pack_weights` will read, in either of torch's layouts.
  void start(const Weight& weight, int slab, Range ins, int64_t steps);

  OSLO_INLINE Lines take() {
    const Lines lines{lines_.data() + taken_, std::min(each_, size_ - taken_)};
    taken_ += lines.count;
    return lines;
  }

 private:
  const char** append(int64_t count);
  void add_strip(const Square& first, int height);
  void add(const Rows& signal, int sample, const int32_t* rows, int count);

  const Pass& pass_;
  const Dtype dtype_;
  const Rows read_, written_, residual_;
  std::vector<const char*> lines_;
  int64_t size_ = 0, taken_ = 0, each_ = 0;
};

}  // namespace OSLO_ISA
}  // namespace oslo

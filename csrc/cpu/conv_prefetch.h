// Fetches the rows of the next group of patches into L2, a few between register tiles, so that
// memory works while the multipliers do. Rows follow a table, which hardware cannot foresee.
#pragma once

#include "cpu/conv_kernels.h"
#include "cpu/conv_schedule.h"

namespace oslo {
inline namespace OSLO_ISA {

class Prefetcher {
 public:
  // `read` is indexed by the pass's sources, the others by its targets.
  Prefetcher(const Pass& pass, Dtype dtype, const Rows& read, const Rows& written,
             const Rows& residual = {})
      : pass_(pass),
        element_bytes_(element_bytes(dtype)),
        read_(read),
        written_(written),
        residual_(residual) {}

  // Spreads the rows of these patches over the next `steps` calls of `step`.
  void start(const Patches& patches, Range range, int64_t steps) {
    spans_.clear();
    next_ = rows_ = 0;
    for (int64_t n = range.begin; n < range.end;) {
      const Patch& first = patches[n];
      while (n < range.end && patches[n].tile == first.tile && patches[n].sample == first.sample) {
        ++n;
      }
      const int height = patches[n - 1].y + kPatch - first.y;
      for (int p = 0; p < pass_.source_planes; ++p) {
        add(read_, first.sample, pass_.halo(first.tile, p) + first.y * kHaloWidth,
            (height + 2) * kHaloWidth);
      }
      for (int q = 0; q < pass_.target_planes; ++q) {
        const int32_t* const targets = pass_.outputs(first.tile, q) + first.y * kTileWidth;
        add(written_, first.sample, targets, height * kTileWidth);
        if (residual_.data) add(residual_, first.sample, targets, height * kTileWidth);
      }
    }
    rows_ = ceil_div(rows_, steps);
  }

  OSLO_INLINE void step() {
    for (int left = rows_; left > 0 && next_ < spans_.size();) {
      Span& span = spans_[next_];
      const int count = std::min(left, span.count);
      for (int n = 0; n < count; ++n) {
        const char* const row = span.base + std::max(span.rows[n], 0) * span.stride;
        for (int at = 0; at < span.bytes; at += kCacheLine) __builtin_prefetch(row + at, 0, 2);
      }
      left -= count;
      span.rows += count;
      span.count -= count;
      next_ += span.count == 0;
    }
  }

 private:
  struct Span {
    const char* base;
    int64_t stride;
    const int32_t* rows;
    int count, bytes;
  };

  void add(const Rows& signal, int sample, const int32_t* rows, int count) {
    const int bytes = signal.channels * element_bytes_;
    if (bytes < kCacheLine / 2) return;
    const char* const data = static_cast<const char*>(signal.data);
    spans_.push_back({data + sample * signal.batch_stride * element_bytes_,
                      signal.row_stride * element_bytes_, rows, count, bytes});
    rows_ += count;
  }

  const Pass& pass_;
  const int element_bytes_;
  const Rows read_, written_, residual_;
  std::vector<Span> spans_;
  size_t next_ = 0;
  int rows_ = 0;
};

}  // namespace OSLO_ISA
}  // namespace oslo

// A signal small enough to be in L2 already is not listed.
#include "cpu/conv/prefetch.h"

namespace oslo {
inline namespace OSLO_ISA {

const char** Prefetcher::append(int64_t count) {
  size_ += count;
  if (size_ > int64_t(lines_.size())) lines_.resize(2 * size_);
  return lines_.data() + size_ - count;
}

// `count` is a multiple of kRun.
void Prefetcher::add(const Rows& signal, int sample, const int32_t* rows, int count) {
  constexpr int kRun = 4;
  const int bytes = signal.channels * element_bytes(dtype_), lines = ceil_div(bytes, kCacheLine);
  if (int64_t{signal.batch} * signal.rows * bytes < Caches::get().second / 2) return;
  const RowAddresses addresses(signal, dtype_, sample, signal.data);
  if (bytes * kRun <= kCacheLine) {  // neighbours are likely to share a line
    const char** const to = append(count / kRun);
    for (int n = 0; n < count / kRun; ++n) addresses.write<1>(rows + n * kRun + 1, to + n);
    return;
  }
  using Run = VectorOf<intptr_t, kRun>::Type;
  const char** to = append(int64_t{count} * lines);
  for (int n = 0; n < count; n += kRun) {
    const char* starts[kRun];
    addresses.write<kRun>(rows + n, starts);
    Run run;
    memcpy(&run, starts, sizeof(run));
    for (int line = 0; line < lines; ++line, to += kRun, run += kCacheLine) {
      memcpy(to, &run, sizeof(run));
    }
  }
}

void Prefetcher::add_strip(const Square& first, int height) {
  for (int p = 0; p < pass_.source_planes; ++p) {
    add(read_, first.sample, pass_.halo(first.tile, p) + first.y * kHaloWidth,
        (height + 2) * kHaloWidth);
  }
  for (int q = 0; q < pass_.target_planes; ++q) {
    const int32_t* const targets = pass_.outputs(first.tile, q) + first.y * kTileWidth;
    if (residual_.data) add(residual_, first.sample, targets, height * kTileWidth);
    add(written_, first.sample, targets, height * kTileWidth);
  }
}

void Prefetcher::start(const Squares& squares, Range range, int64_t steps) {
  size_ = taken_ = 0;
  for (int64_t n = range.begin; n < range.end;) {
    const Square& first = squares[n];
    while (n < range.end && squares[n].tile == first.tile && squares[n].sample == first.sample) ++n;
    add_strip(first, squares[n - 1].y + kSquare - first.y);
  }
  each_ = ceil_div(size_, steps);
}

void Prefetcher::start_tile(int64_t index, int64_t steps) {
  size_ = taken_ = 0;
  add_strip({int(index / pass_.tiles), int(index % pass_.tiles), 0, 0}, kTileHeight);
  each_ = ceil_div(size_, steps);
}

void Prefetcher::start(const Weight& w, int slab, Range ins, int64_t steps) {
  size_ = taken_ = 0;
  const int bytes = element_bytes(w.dtype), out = slab * kSlab<float>;
  const int outs = std::min(kSlab<float>, w.out_channels - out);
  const bool by_output = w.out_stride > w.in_stride;
  const int lines = ceil_div((by_output ? ins.size() : outs) * w.taps * bytes, kCacheLine);
  const char* row = static_cast<const char*>(w.data) + w.offset(out, ins.begin, 0) * bytes;
  for (int n = 0; n < (by_output ? outs : ins.size()); ++n) {
    const char** const to = append(lines);
    for (int line = 0; line < lines; ++line) to[line] = row + line * kCacheLine;
    row += std::max(w.out_stride, w.in_stride) * bytes;
  }
  each_ = ceil_div(size_, steps);
}

}  // namespace OSLO_ISA
}  // namespace oslo

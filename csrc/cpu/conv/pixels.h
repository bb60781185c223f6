// What the direct kernels work on: the pixels of a few squares that write something, listed without
// gaps, with the address of every row that they read.
#pragma once

#include "cpu/conv/epilogue.h"
#include "cpu/conv/gemm.h"
#include "cpu/conv/schedule.h"

namespace oslo {
inline namespace OSLO_ISA {

// A pass as lists. A read is a window spot of a source plane; a term takes one through a tap.
struct Stencil {
  struct Read {
    int plane, cell;
  };
  struct Term {
    int read, tap;
  };

  std::vector<Read> reads;
  std::vector<std::vector<Term>> terms;  // for each target plane
  int term_count = 0;

  explicit Stencil(const Pass& pass) : terms(pass.target_planes) {
    for (int p = 0; p < pass.source_planes; ++p) {
      for (int spot = 0; spot < kWindow; ++spot) {
        const int before = term_count;
        for (int q = 0; q < pass.target_planes; ++q) {
          if (pass.tap(q, p, spot) < 0) continue;
          terms[q].push_back({int(reads.size()), pass.tap(q, p, spot)});
          ++term_count;
        }
        if (term_count > before) reads.push_back({p, spot / 3 * kHaloWidth + spot % 3});
      }
    }
  }
};

class PixelList {
 public:
  // `written` and `residual` are indexed by the pass's targets.
  PixelList(const Pass& pass, const Stencil& stencil, Dtype dtype, int most_squares,
            const Sources& read, const Rows& written, const Rows& residual = {})
      : pass_(pass),
        stencil_(stencil),
        read_(read),
        dtype_(dtype),
        capacity_(most_squares * kSquarePixels + kTileRows),
        zeros_(read.x.channels),
        sources_(stencil.reads.size() * capacity_),
        targets_(written, residual, dtype, pass.target_planes * capacity_) {}

  int size() const { return size_; }
  // Each read and each target plane has a list this long, padded to whole register tiles.
  int capacity() const { return capacity_; }
  const Targets& targets() const { return targets_; }
  // An absent row is `zeros()`.
  const void** sources(int read) { return &sources_[read * capacity_]; }
  const void* zeros() const { return zeros_.data(); }

  void fill(const Squares& squares, Range range) {
    size_ = 0;
    for (int64_t n = range.begin; n < range.end; ++n) {
      const Square& square = squares[n];
      if (n + 1 < range.end && squares[n + 1].is_beside(square) && is_full<kTileWidth>(square)) {
        append<kSquare, kTileWidth>(square, 0, 0);
        ++n;
      } else if (is_full<kSquare>(square)) {
        append<kSquare, kSquare>(square, 0, 0);
      } else {
        append_some(square);
      }
    }
    for (size_t read = 0; read < stencil_.reads.size(); ++read) {
      std::fill_n(sources(read) + size_, kTileRows, zeros());
    }
    for (int q = 0; q < pass_.target_planes; ++q) targets_.clear(q * capacity_ + size_, kTileRows);
  }

 private:
  template <int kWidth>
  bool is_full(const Square& square) const {
    int32_t signs = 0;
    for (int y = 0; y < kSquare; ++y) {
      for (int x = 0; x < kWidth; ++x) signs |= square.targets(pass_, 0)[y * kTileWidth + x];
    }
    return signs >= 0;
  }

  void append_some(const Square& square) {
    for (int y = 0; y < kSquare; ++y) {
      for (int x = 0; x < kSquare; ++x) {
        bool writes = false;
        for (int q = 0; q < pass_.target_planes; ++q) {
          writes |= square.targets(pass_, q)[y * kTileWidth + x] >= 0;
        }
        if (writes) append<1, 1>(square, y, x);
      }
    }
  }

  template <int kHeight, int kWidth>
  void append(const Square& square, int top, int left) {
    const RowAddresses addresses(read_, dtype_, square.sample, zeros());
    const void** to = sources(0) + size_;
    for (const auto [plane, cell] : stencil_.reads) {
      const int32_t* const cells = square.sources(pass_, plane) + top * kHaloWidth + left + cell;
      addresses.write<kHeight, kWidth>(cells, kHaloWidth, to);
      to += capacity_;
    }
    for (int q = 0; q < pass_.target_planes; ++q) {
      const int32_t* const rows = square.targets(pass_, q) + top * kTileWidth + left;
      targets_.write<kHeight, kWidth>(square.sample, rows, q * capacity_ + size_);
    }
    size_ += kHeight * kWidth;
  }

  const Pass& pass_;
  const Stencil& stencil_;
  const Sources read_;
  const Dtype dtype_;
  const int capacity_;
  int size_ = 0;
  const std::vector<double> zeros_;
  std::vector<const void*> sources_;
  Targets targets_;
};

}  // namespace OSLO_ISA
}  // namespace oslo

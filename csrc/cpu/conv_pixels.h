// What the direct kernels work on: the pixels of a few patches that write something, listed without
// gaps, with the address of every row that they read.
#pragma once

#include "cpu/conv_gemm.h"
#include "cpu/conv_kernels.h"
#include "cpu/conv_schedule.h"

namespace oslo {
inline namespace OSLO_ISA {

// A pass as lists. A read is a window place of a source plane; a term takes one through a tap.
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
      for (int place = 0; place < kWindow; ++place) {
        const int before = term_count;
        for (int q = 0; q < pass.target_planes; ++q) {
          if (pass.tap(q, p, place) < 0) continue;
          terms[q].push_back({int(reads.size()), pass.tap(q, p, place)});
          ++term_count;
        }
        if (term_count > before) reads.push_back({p, place / 3 * kHaloWidth + place % 3});
      }
    }
  }
};

class PixelList {
 public:
  PixelList(const Pass& pass, const Stencil& stencil, const Rows& x, Dtype dtype, int most_patches)
      : pass_(pass),
        stencil_(stencil),
        x_(x),
        dtype_(dtype),
        capacity_(most_patches * kPatchPixels + kTileRows),
        zeros_(x.channels),
        sources_(stencil.reads.size() * capacity_),
        targets_(pass.target_planes * capacity_),
        samples_(capacity_) {}

  int size() const { return size_; }
  int sample(int pixel) const { return samples_[pixel]; }
  const int32_t* targets(int plane) const { return &targets_[plane * capacity_]; }
  // Padded to whole register tiles. An absent row is `zeros()`.
  const void** sources(int read) { return &sources_[read * capacity_]; }
  const void* zeros() const { return zeros_.data(); }

  void fill(const Patches& patches, Range range) {
    size_ = 0;
    for (int64_t n = range.begin; n < range.end; ++n) {
      const Patch& patch = patches[n];
      if (is_full(patch)) {
        append<kPatch>(patch, 0, 0);
        continue;
      }
      for (int y = 0; y < kPatch; ++y) {
        for (int x = 0; x < kPatch; ++x) {
          bool writes = false;
          for (int q = 0; q < pass_.target_planes; ++q) {
            writes |= patch.targets(pass_, q)[y * kTileWidth + x] >= 0;
          }
          if (writes) append<1>(patch, y, x);
        }
      }
    }
    for (size_t read = 0; read < stencil_.reads.size(); ++read) {
      std::fill_n(sources(read) + size_, kTileRows, zeros());
    }
  }

 private:
  bool is_full(const Patch& patch) const {
    int32_t signs = 0;
    for (int y = 0; y < kPatch; ++y) {
      for (int x = 0; x < kPatch; ++x) signs |= patch.targets(pass_, 0)[y * kTileWidth + x];
    }
    return signs >= 0;
  }

  // Adds a square of places.
  template <int kSide>
  void append(const Patch& patch, int top, int left) {
    const int at = size_;
    const RowAddresses addresses(x_, dtype_, patch.sample, zeros());
    for (size_t read = 0; read < stencil_.reads.size(); ++read) {
      const auto [plane, cell] = stencil_.reads[read];
      const int32_t* const cells = patch.sources(pass_, plane) + top * kHaloWidth + left + cell;
      const void** const to = sources(read) + at;
      for (int y = 0; y < kSide; ++y)
        addresses.write<kSide>(cells + y * kHaloWidth, to + y * kSide);
    }
    for (int q = 0; q < pass_.target_planes; ++q) {
      const int32_t* const rows = patch.targets(pass_, q) + top * kTileWidth + left;
      int32_t* const to = &targets_[q * capacity_ + at];
      for (int y = 0; y < kSide; ++y) memcpy(to + y * kSide, rows + y * kTileWidth, 4 * kSide);
    }
    std::fill_n(&samples_[at], kSide * kSide, patch.sample);
    size_ += kSide * kSide;
  }

  const Pass& pass_;
  const Stencil& stencil_;
  const Rows x_;
  const Dtype dtype_;
  const int capacity_;
  int size_ = 0;
  const std::vector<double> zeros_;
  std::vector<const void*> sources_;
  std::vector<int32_t> targets_, samples_;
};

}  // namespace OSLO_ISA
}  // namespace oslo

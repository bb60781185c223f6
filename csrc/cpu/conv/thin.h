// What the kernels for thin layers share. With few channels on one side, vectors of channels would
// be mostly empty, so these kernels transpose a tile and run their vectors down its columns.
#pragma once

#include <array>

#include "cpu/conv/kernels.h"
#include "cpu/conv/prefetch.h"

namespace oslo {
inline namespace OSLO_ISA {

// Channels are transposed in chunks of this many, and a vector holds this many pixels.
constexpr int kChunk = kLanes<float>;

// One channel of a tile with `kMargin` cells around it, column by column.
template <int kMargin>
struct Image {
  static constexpr int kWidth = kTileWidth + 2 * kMargin, kHeight = kTileHeight + 2 * kMargin;
  static constexpr int kCells = kWidth * kHeight;
  static constexpr int kStride = odd_lines<float>(kCells);

  // Where each cell stands in the plan's table, which goes row by row.
  static constexpr auto kTableIndex = [] {
    std::array<int16_t, round_up(kCells, kChunk)> index{};
    for (int n = 0; n < kCells; ++n) index[n] = n % kHeight * kWidth + n / kHeight;
    return index;
  }();

  // The first cell of each vector, from the top of the tile down. A face's lines often lie a power
  // of two apart, and a whole column of them would not stay in one set of the cache.
  static constexpr auto kDownwards = [] {
    std::array<int16_t, ceil_div(kCells, kChunk)> cells{};
    for (int y = 0, n = 0; y < kHeight; ++y) {
      for (int cell = y; cell < kCells; cell += kHeight) {
        if (cell % kChunk == 0) cells[n++] = cell;
      }
    }
    return cells;
  }();

  // The cell at which the tile's nth vector of pixels starts, for the first spot of the window.
  static constexpr int vector_start(int n) {
    return n * kChunk / kTileHeight * kHeight + n * kChunk % kTileHeight;
  }
};

using Halo = Image<1>;
using Core = Image<0>;

// Writes the images of a chunk of channels.
void gather_images(const Sources& read, Dtype dtype, int sample, const int32_t* table, bool halo,
                   Range channels, float* images);

// One input channel through one tap.
struct Product {
  int offset;  // into (source planes, kChunk) images
  int in, tap;
};

// The products of one target plane, chunk after chunk.
class Products {
 public:
  Products(const Pass& pass, int target_plane, int ins) {
    for (int in = 0; in < ins; ++in) {
      for (int n = 0; n < pass.source_planes * kWindow; ++n) {
        const int p = n / kWindow, spot = n % kWindow, tap = pass.tap(target_plane, p, spot);
        const int image = p * kChunk + in % kChunk, cell = spot % 3 * Halo::kHeight + spot / 3;
        if (tap >= 0) list_.push_back({image * Halo::kStride + cell, in, tap});
      }
    }
    terms_ = list_.size() / ins;
  }

  const Product* data() const { return list_.data(); }
  const Product& operator[](int64_t index) const { return list_[index]; }
  int size() const { return list_.size(); }
  Range of(Range ins) const { return {ins.begin * terms_, ins.end * terms_}; }

 private:
  std::vector<Product> list_;
  int terms_;
};

inline Range chunk_from(int first, int channels) {
  return {first, std::min(first + kChunk, channels)};
}

// A thread's images of the inputs. They are gathered again only when another chunk is asked for.
class InputImages {
 public:
  InputImages(const Pass& pass, const Sources& read, Dtype dtype, float* buffer)
      : pass_(pass), read_(read), dtype_(dtype), images_(buffer) {}

  static int size(const Pass& pass) { return pass.source_planes * kChunk * Halo::kStride; }

  const float* get(int sample, int tile, Range ins) {
    const std::array<int, 3> wanted{sample, tile, int(ins.begin)};
    for (int p = 0; p < pass_.source_planes && wanted != held_; ++p) {
      gather_images(read_, dtype_, sample, pass_.halo(tile, p), true, ins,
                    images_ + p * kChunk * Halo::kStride);
    }
    held_ = wanted;
    return images_;
  }

 private:
  const Pass& pass_;
  const Sources read_;
  const Dtype dtype_;
  float* const images_;
  std::array<int, 3> held_{-1};
};

}  // namespace OSLO_ISA
}  // namespace oslo

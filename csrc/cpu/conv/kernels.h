// The CPU convolution kernels, and the unit of work that most of them share: a square of 4 x 4
// spots.
#pragma once

#include <vector>

#include "common/conv.h"
#include "cpu/memory.h"

namespace oslo {
inline namespace OSLO_ISA {

constexpr int kSquare = 4, kSquarePixels = kSquare * kSquare;

struct Square {
  int sample, tile;
  int16_t y, x;  // of its first spot in the tile

  // Rows of these are kHaloWidth and kTileWidth apart.
  const int32_t* sources(const Pass& pass, int plane) const {
    return pass.halo(tile, plane) + y * kHaloWidth + x;
  }
  const int32_t* targets(const Pass& pass, int plane) const {
    return pass.outputs(tile, plane) + y * kTileWidth + x;
  }
  bool is_beside(const Square& left) const {
    return sample == left.sample && tile == left.tile && y == left.y && x == left.x + kSquare;
  }
};

using Squares = std::vector<Square>;

// What a pass reads: a signal, and the means that are numbered after its rows.
struct Sources {
  Rows x, mean_rows;

  template <class Step>
  static Sources of(const Step& step) {
    return {step.x, step.mean_rows};
  }
};

// Turns row numbers into addresses, a few at a time.
class RowAddresses {
 public:
  RowAddresses(const Rows& signal, Dtype dtype, int sample, const void* absent)
      : base_(intptr_t(signal.data) + sample * signal.batch_stride * element_bytes(dtype)),
        stride_(signal.row_stride * element_bytes(dtype)),
        absent_(intptr_t(absent)) {}

  RowAddresses(const Sources& sources, Dtype dtype, int sample, const void* absent)
      : RowAddresses(sources.x, dtype, sample, absent) {
    if (!sources.mean_rows.data) return;
    const RowAddresses means(sources.mean_rows, dtype, sample, absent);
    first_mean_ = sources.x.rows;
    means_base_ = means.base_;
    means_stride_ = means.stride_;
  }

  template <int kCount, class T>
  OSLO_INLINE void write(const int32_t* rows, const T** to) const {
    if constexpr (kIsa == Backend::avx512) {  // which alone multiplies 64-bit lanes
      using Addresses = typename VectorOf<intptr_t, kCount>::Type;
      typename VectorOf<int32_t, kCount>::Type narrow;
      memcpy(&narrow, rows, sizeof(narrow));
      const Addresses wide = __builtin_convertvector(narrow, Addresses);
      const Addresses addresses = wide < 0 ? absent_ : base_ + wide * stride_;
      memcpy(to, &addresses, sizeof(addresses));
#if defined(__AVX2__) && !defined(__AVX512F__)
    } else if (kCount % 4 == 0 && stride_ == int32_t(stride_)) {
      using Addresses = VectorOf<intptr_t, 4>::Type;
      for (int i = 0; i + 4 <= kCount; i += 4) {
        const __m256i wide =
            _mm256_cvtepi32_epi64(_mm_loadu_si128(reinterpret_cast<const __m128i*>(rows + i)));
        const auto offsets = Addresses(_mm256_mul_epi32(wide, _mm256_set1_epi64x(stride_)));
        const Addresses addresses = Addresses(wide) < 0 ? absent_ : base_ + offsets;
        memcpy(to + i, &addresses, sizeof(addresses));
      }
#endif
    } else {
      for (int i = 0; i < kCount; ++i) {
        to[i] = reinterpret_cast<const T*>(rows[i] < 0 ? absent_ : base_ + rows[i] * stride_);
      }
    }
    for (int i = 0; means_base_ && i < kCount; ++i) {
      if (rows[i] < first_mean_) continue;
      to[i] = reinterpret_cast<const T*>(means_base_ + (rows[i] - first_mean_) * means_stride_);
    }
  }

  // A rectangle of a table whose lines are `pitch` apart.
  template <int kHeight, int kWidth, class T>
  OSLO_INLINE void write(const int32_t* rows, int pitch, const T** to) const {
    for (int y = 0; y < kHeight; ++y) write<kWidth>(rows + y * pitch, to + y * kWidth);
  }

 private:
  intptr_t base_, stride_, absent_;
  intptr_t first_mean_ = 0, means_base_ = 0, means_stride_ = 0;
};

// As `visit_floating`, for the types that are computed in float.
template <class Function>
OSLO_INLINE void visit_narrow(Dtype dtype, Function&& function) {
  if (dtype == Dtype::bfloat16) return function(BFloat16{});
  if (dtype == Dtype::float16) return function(Half{});
  function(float{});
}

void direct_conv(const ConvStep& step, Dtype dtype, const Squares& squares, const Context& context);

void direct_weight_grad(const WeightGradStep& step, Dtype dtype, const Squares& squares,
                        const Context& context);

// Returns the squares that read a value too large for it, or far larger than others near it.
// Their outputs are left wrong.
Squares winograd_conv(const ConvStep& step, Dtype dtype, const Squares& squares,
                      const Context& context);

// Returns false, and leaves the gradient wrong, if it met a value too large for it.
bool winograd_weight_grad(const WeightGradStep& step, Dtype dtype, const Squares& squares,
                          const Context& context);

void thin_conv(const ConvStep& step, Dtype dtype, const Context& context);

// Returns false, and leaves the gradient wrong, if it met a value that is not finite.
bool thin_weight_grad(const WeightGradStep& step, Dtype dtype, const Context& context);

}  // namespace OSLO_ISA
}  // namespace oslo

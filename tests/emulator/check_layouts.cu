// Compares layouts.h with CuTe's traits, on the host. Prints each disagreement and their count.
#include <cstdio>
#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/copy_traits_sm90.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "layouts.h"

using namespace cute;
using emulator::Place;

int compared = 0, wrong = 0;

void compare(const char* what, int theirs, int ours) {
  ++compared;
  if (theirs != ours && ++wrong < 20) printf("%s: CuTe has %d, we have %d\n", what, theirs, ours);
}

// CuTe maps (thread, element) to a column-major index.
template <class Layout, class Ours>
void compare_fragment(const char* what, int rows, Ours ours) {
  for (int thread = 0; thread < size<0>(Layout{}); ++thread) {
    for (int element = 0; element < size<1>(Layout{}); ++element) {
      const Place place = ours(thread, element);
      compare(what, Layout{}(thread, element), place.row + rows * place.column);
    }
  }
}

template <class Operation>
void compare_mma(int packed) {
  using Traits = MMA_Traits<Operation>;
  compare_fragment<typename Traits::ALayout>(
      "A", 16, [=](int t, int e) { return emulator::a_place(t, e, packed); });
  compare_fragment<typename Traits::BLayout>(
      "B", 8, [=](int t, int e) { return emulator::b_place(t, e, packed); });
  compare_fragment<typename Traits::CLayout>("C", 16, emulator::sum_place);
}

// Both layouts map (lane, bit) to a bit of the four matrices.
template <class Memory, class Registers>
void compare_matrices(bool transposed) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 8; ++element) {
      const Place place = emulator::matrix_place(lane, element % 2, transposed);
      compare("8x8 matrices", Registers{}(lane, 16 * element),
              Memory{}(element / 2 * 8 + place.row, 16 * place.column));
    }
  }
}

// The canonical layouts that CuTe documents at make_gmma_desc, in bytes.
template <class Layout>
void compare_operand(Layout layout, int start, int leading, int stride, int bytes,
                     bool transposed) {
  GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = start >> 4;
  descriptor.bitfield.leading_byte_offset_ = leading >> 4;
  descriptor.bitfield.stride_byte_offset_ = stride >> 4;
  descriptor.bitfield.layout_type_ = uint8_t(GMMA::LayoutType::B128);
  compare("swizzle mode", int(descriptor.desc_ >> 62), 1);
  for (int mn = 0; mn < size<0>(layout); ++mn) {
    for (int k = 0; k < size<1>(layout); ++k) {
      compare("operand", Swizzle<3, 4, 3>{}(start + bytes * int(layout(mn, k))),
              emulator::operand_address(descriptor, mn, k, bytes, transposed));
    }
  }
}

template <class T>
void compare_operands(int start, int leading, int stride) {
  constexpr int kBytes = sizeof(T), kRow = 128 / kBytes;
  compare_operand(make_layout(make_shape(make_shape(8, 32), 32 / kBytes),
                              make_stride(make_stride(kRow, stride / kBytes), 1)),
                  start, leading, stride, kBytes, false);
  compare_operand(make_layout(make_shape(make_shape(kRow, 3), make_shape(8, 2)),
                              make_stride(make_stride(1, leading / kBytes),
                                          make_stride(kRow, stride / kBytes))),
                  start, leading, stride, kBytes, true);
}

int main() {
  compare_mma<SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_mma<SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_fragment<GMMA::CLayout_64x128>("wgmma", 64, emulator::sum_place);
  compare_fragment<GMMA::CLayout_64x192>("wgmma", 64, emulator::sum_place);
  compare_fragment<GMMA::CLayout_64x256>("wgmma", 64, emulator::sum_place);
  using Load = Copy_Traits<SM75_U32x4_LDSM_N>;
  using LoadTransposed = Copy_Traits<SM75_U16x8_LDSM_T>;
  using StoreTransposed = Copy_Traits<SM90_U16x8_STSM_T>;
  compare_matrices<Load::SrcLayout, Load::DstLayout>(false);
  compare_matrices<LoadTransposed::SrcLayout, LoadTransposed::DstLayout>(true);
  compare_matrices<StoreTransposed::DstLayout, StoreTransposed::SrcLayout>(true);
  compare_operands<half_t>(1024, 2048, 1024);
  compare_operands<half_t>(1024 + 11 * 128, 128, 1280);  // a tap's view of a halo tile
  compare_operands<float>(1024 + 32, 128, 1280);
  printf("%d compared, %d wrong\n", compared, wrong);
  return wrong != 0;
}

// Which element of a matrix each register holds, and where wgmma finds its operands.
// check_layouts.cu compares all of these with CuTe's.
#pragma once

#include <cstdint>

namespace emulator {

struct Place {
  int row, column;
};

// For mma.sync m16n8, 32 bytes deep. A lane's elements are counted through its registers, each of
// which holds `packed`: 2 of a 16-bit type, or 1 of TF32.
[[gnu::always_inline]] inline Place a_place(int lane, int element, int packed) {
  const int reg = element / packed;
  return {lane / 4 + reg % 2 * 8, (reg / 2 * 4 + lane % 4) * packed + element % packed};
}

// B as (n, k).
[[gnu::always_inline]] inline Place b_place(int lane, int element, int packed) {
  return {lane / 4, (element / packed * 4 + lane % 4) * packed + element % packed};
}

// Also wgmma's accumulator, with `thread` counted through the warpgroup.
[[gnu::always_inline]] inline Place sum_place(int thread, int element) {
  return {thread / 32 * 16 + thread % 32 / 4 + element / 2 % 2 * 8,
          element / 4 * 8 + thread % 4 * 2 + element % 2};
}

// One half of a lane's register in an 8x8 matrix of ldmatrix or stmatrix.
[[gnu::always_inline]] inline Place matrix_place(int lane, int half, bool transposed) {
  const Place place{lane / 4, lane % 4 * 2 + half};
  return transposed ? Place{place.column, place.row} : place;
}

// The address of element (mn, k) of a wgmma operand with the 128-byte swizzle.
[[gnu::always_inline]] inline uint32_t operand_address(uint64_t descriptor, int mn, int k,
                                                       int bytes, bool transposed) {
  const uint32_t start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const uint32_t stride = (descriptor >> 32 & 0x3fff) << 4;
  const int row = transposed ? k : mn, along = (transposed ? mn : k) * bytes;
  const uint32_t plain =
      start + row / 8 * stride + row % 8 * 128 + along / 128 * leading + along % 128;
  return plain ^ (plain >> 7 & 7) << 4;
}

}  // namespace emulator

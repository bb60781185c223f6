// The host twin of csrc/cuda/ptx.cuh.
#pragma once

#include "common/scalar.h"
#include "cuda/runtime.cuh"
#include "layouts.h"

#define OSLO_HAS_MMA 1

namespace emulator {

// An element as tensor cores read it: they ignore a float's last 13 bits.
template <class T>
OSLO_HD float operand_value(const void* elements, int index) {
  T element;
  memcpy(&element, static_cast<const T*>(elements) + index, sizeof(T));
  if constexpr (sizeof(T) == 4)
    element = oslo::bit_cast<float>(oslo::bit_cast<uint32_t>(element) & ~0x1fffu);
  return oslo::widen(element);
}

template <bool kTransposed, bool kStore>
void move_matrices(void* registers, uint32_t row_address) {
  struct Lane {
    char *registers, *row;
  } own{static_cast<char*>(registers), shared(row_address, 16)};
  gather_warp(&own, [](void* const* lanes) {
    for (int n = 0; n < 32 * 8; ++n) {
      const int lane = n / 8, element = n % 8;
      const Place place = matrix_place(lane, element % 2, kTransposed);
      char* held = static_cast<Lane*>(lanes[lane])->registers + 2 * element;
      char* stored = static_cast<Lane*>(lanes[element / 2 * 8 + place.row])->row + 2 * place.column;
      memcpy(kStore ? stored : held, kStore ? held : stored, 2);
    }
  });
}

template <class Item, class Finish>
void finish_oldest_groups(std::vector<std::vector<Item>>& groups, size_t kept, Finish&& finish) {
  for (; groups.size() > kept; groups.erase(groups.begin())) finish(groups.front());
}

}  // namespace emulator

namespace oslo::ptx {

using emulator::shared_address;

inline uint4 load_shared(uint32_t address) {
  uint4 value;
  memcpy(&value, emulator::shared(address, 16), 16);
  return value;
}

inline uint2 load_shared_pair(uint32_t address) {
  return *reinterpret_cast<uint2*>(emulator::shared(address, 8));
}

inline uint32_t load_shared_word(uint32_t address) {
  return *reinterpret_cast<uint32_t*>(emulator::shared(address, 4));
}

inline const char* row_address(const char* first, int row, int row_bytes) {
  return first + int64_t{row} * row_bytes;
}

inline void copy_async(uint32_t address, const void* source, bool present = true,
                       bool wanted = true) {
  if (!wanted) return;
  emulator::this_thread().copies.push_back(
      emulator::start_copy(address, present ? source : nullptr, 16));
}

inline void commit_copies() {
  emulator::Thread& thread = emulator::this_thread();
  thread.copy_groups.emplace_back().swap(thread.copies);
}

template <int kStillPending>
void wait_for_copies() {
  emulator::finish_oldest_groups(emulator::this_thread().copy_groups, kStillPending,
                                 emulator::land);
}

inline void load_matrices_transposed(uint32_t (&m)[4], uint32_t row_address) {
  emulator::move_matrices<true, false>(m, row_address);
}

inline float exp2_flushed(float x) { return x < -126 ? 0 : exp2f(x); }

inline uint32_t fresh_thread_index() { return threadIdx.x; }

inline float max_or_nan(float a, float b) { return isnan(b) ? b : std::max(a, b); }

inline uint32_t round_to_tf32(uint32_t bits) {
  return isfinite(bit_cast<float>(bits)) ? (bits + 0x1000) & ~0x1fffu : bits;
}

template <class T>
uint32_t narrow_pair(float low, float high) {
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
}

template <class T>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  constexpr int kPacked = 4 / sizeof(T), kDepth = 8 * kPacked;
  struct Lane {
    float* d;
    const uint32_t* a;
    uint32_t b[2];
  } own{d, a, {b0, b1}};
  emulator::gather_warp(
      &own, [](void* const* lanes) __attribute__((no_sanitize("address", "alignment"))) {
        float left[16][kDepth], right[8][kDepth];
        for (int lane = 0; lane < 32; ++lane) {
          const Lane& from = *static_cast<Lane*>(lanes[lane]);
          for (int element = 0; element < 4 * kPacked; ++element) {
            const auto [m, k] = emulator::a_place(lane, element, kPacked);
            left[m][k] = emulator::operand_value<T>(from.a, element);
          }
          for (int element = 0; element < 2 * kPacked; ++element) {
            const auto [n, k] = emulator::b_place(lane, element, kPacked);
            right[n][k] = emulator::operand_value<T>(from.b, element);
          }
        }
        for (int index = 0; index < 32 * 4; ++index) {
          const auto [m, n] = emulator::sum_place(index / 4, index % 4);
          float sum = 0;
          for (int k = 0; k < kDepth; ++k) sum += left[m][k] * right[n][k];
          static_cast<Lane*>(lanes[index / 4])->d[index % 4] += sum;
        }
      });
}

}  // namespace oslo::ptx

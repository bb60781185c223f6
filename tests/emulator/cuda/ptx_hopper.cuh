// The host twin of csrc/cuda/ptx_hopper.cuh.
#pragma once

#include <utility>

#include "cuda/ptx.cuh"

namespace emulator {

struct Product {
  float* sums;
  uint64_t a, b;
  bool add;
};

// One warp's 16 rows of a wgmma.
template <class T, bool kTransposed, int kCount>
__attribute__((no_sanitize("address", "alignment"))) void multiply_rows(void* const* lanes) {
  constexpr int kDepth = 32 / sizeof(T), kColumns = 2 * kCount;
  const Product& first = *static_cast<Product*>(lanes[0]);
  const int warp = this_thread().index / 32 % 4;
  float left[16][kDepth], right[kColumns][kDepth];
  for (int n = 0; n < (16 + kColumns) * kDepth; ++n) {
    const int line = n / kDepth, k = n % kDepth;
    const uint32_t address =
        line < 16 ? operand_address(first.a, 16 * warp + line, k, sizeof(T), kTransposed)
                  : operand_address(first.b, line - 16, k, sizeof(T), kTransposed);
    (line < 16 ? left[line] : right[line - 16])[k] =
        operand_value<T>(shared(address, sizeof(T)), 0);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    expect(own.a == first.a && own.b == first.b, "lanes disagree on a descriptor");
    for (int element = 0; element < kCount; ++element) {
      const auto [m, n] = sum_place(lane, element);
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += left[m][k] * right[n][k];
      own.sums[element] = own.add ? own.sums[element] + sum : sum;
    }
  }
}

}  // namespace emulator

namespace oslo::ptx {

inline void init_barrier(uint32_t barrier, int arrivals) {
  emulator::init_mbarrier(barrier, arrivals);
}
inline void arrive(uint32_t barrier) { emulator::arrive_at_mbarrier(barrier, {}, false); }

inline void arrive_after_copies(uint32_t barrier) {
  emulator::arrive_at_mbarrier(barrier, std::exchange(emulator::this_thread().copies, {}), true);
}

inline void copy_bulk(uint32_t address, const void* source, int bytes, uint32_t barrier) {
  emulator::arrive_at_mbarrier(barrier, {emulator::start_copy(address, source, bytes)}, false);
}

inline void wait_for_phase(uint32_t barrier, int parity) {
  emulator::wait_at_mbarrier(barrier, parity);
}
inline void fence_async_proxy() { emulator::this_thread().needs_proxy_fence = false; }
inline void sync_named(int name, int threads) { emulator::named_barrier(name, threads, true); }
inline void arrive_named(int name, int threads) { emulator::named_barrier(name, threads, false); }

template <int kRegisters>
void give_up_registers() {}
template <int kRegisters>
void take_registers() {}
template <int kCount>
void pin(float (&)[kCount]) {}

inline void store_matrices_transposed(uint32_t row_address, const uint32_t (&m)[4]) {
  emulator::move_matrices<true, true>(const_cast<uint32_t*>(m), row_address);
}

inline uint16_t load_shared_half(uint32_t address) {
  return *reinterpret_cast<uint16_t*>(emulator::shared(address, 2));
}

template <class Value>
void store_if(bool wanted, Value* at, Value value) {
  if (wanted) *at = value;
}

template <class T, class Combine>
uint32_t combine_pairs(uint32_t a, uint32_t b, Combine combine) {
  const auto half = [&](int index) {
    return combine(emulator::operand_value<T>(&a, index), emulator::operand_value<T>(&b, index));
  };
  return narrow_pair<T>(half(0), half(1));
}

template <class T>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  return combine_pairs<T>(a, b, std::plus<float>());
}

template <class T>
uint32_t max_pairs(uint32_t a, uint32_t b) {
  return combine_pairs<T>(a, b, max_or_nan);
}

inline void begin_products() { __syncwarp(); }

inline void commit_products() {
  emulator::Thread& thread = emulator::this_thread();
  thread.product_groups.emplace_back().swap(thread.products);
}

template <int kStillPending>
void wait_for_products() {
  emulator::finish_oldest_groups(emulator::this_thread().product_groups, kStillPending,
                                 [](auto& group) {
                                   for (const auto& product : group) product();
                                 });
}

template <class T, bool kTransposed, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool add = true) {
  emulator::Thread& thread = emulator::this_thread();
  emulator::expect(a >> 46 == 1 << 16 && b >> 46 == 1 << 16,
                   "only the plain 128-byte swizzle is modelled");
  emulator::expect(!thread.needs_proxy_fence,
                   "wgmma reads what cp.async wrote, with no proxy fence");
  thread.products.push_back([product = emulator::Product{d, a, b, add}]() mutable {
    emulator::gather_warp(&product, emulator::multiply_rows<T, kTransposed, kCount>);
  });
}

}  // namespace oslo::ptx

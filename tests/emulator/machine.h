// Runs a CUDA kernel's source on the host, one block at a time, with a fiber for each thread.
//
// The schedule is hostile on purpose. A warp runs until it must wait, warps take turns in both
// directions, and shared memory starts as NaN. An asynchronous copy spoils its target when it
// starts and lands only when it is waited for; wgmma reads its operands only when it is waited for.
// That proves indexing and synchronisation, but neither memory ordering nor speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr uint32_t kSharedStart = 1024;  // the driver keeps the first kilobyte

struct Copy {
  uint32_t address;
  const void* source;  // null writes zeros
  int bytes;
};

struct Thread {
  int index = 0;
  std::vector<Copy> copies;
  std::vector<std::vector<Copy>> copy_groups;
  std::vector<std::function<void()>> products;
  std::vector<std::vector<std::function<void()>>> product_groups;
  bool needs_proxy_fence = false;
};

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& kernel);

// Aborts the process, since no exception can leave a fiber.
void expect(bool condition, const char* message);

Thread& this_thread();
char* shared(uint32_t address, int bytes);
uint32_t shared_address(const void* pointer);
Copy start_copy(uint32_t address, const void* source, int bytes);
void land(std::vector<Copy>& copies);

// Calls `work` once for the warp, when all its live lanes have come, with each one's `own`.
void gather_warp(void* own, void (*work)(void* const* lanes));

// `threads` of 0 is all that have not left the kernel.
void named_barrier(int name, int threads, bool wait);

void init_mbarrier(uint32_t address, int arrivals);
void arrive_at_mbarrier(uint32_t address, std::vector<Copy> copies, bool by_generic_proxy);
void wait_at_mbarrier(uint32_t address, int parity);

}  // namespace emulator

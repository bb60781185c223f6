#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>

#include "common/backend.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 128 << 10;

struct Fiber {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  dim3 place;
  bool done;
  Thread thread;
};

struct Rendezvous {
  int arrived = 0, generation = 0;
};

struct Warp : Rendezvous {
  void* lanes[32] = {};
  int live = 0;
};

struct Mbarrier {
  int arrivals = 0, missing = 0, phase = 0;
  bool by_generic_proxy = false;
  std::vector<Copy> in_flight, complete;
};

struct Block {
  std::vector<Warp> warps;
  Rendezvous named[16];
  std::map<uint32_t, Mbarrier> mbarriers;
  int live = 0;
};

Fiber fibers[kMaxThreads];
Fiber* current;
void* scheduler[5];
Block block;
char* memory;
size_t memory_bytes;
const std::function<void()>* body;
bool progressed;

// swapcontext would make a system call at every switch.
[[gnu::noipa, noreturn, gnu::no_sanitize_address]] void jump(void** to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noipa, gnu::no_sanitize_address]] void switch_to(void** to, void** from) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

template <class Condition>
void wait_until(Condition&& condition) {
  while (!condition()) switch_to(scheduler, current->resume);
  progressed = true;
}

void fiber_main() {
  for (;;) {
    (*body)();
    const Thread& thread = current->thread;
    expect(thread.products.empty() && thread.product_groups.empty(),
           "a wgmma was never waited for");
    current->done = progressed = true;
    --block.live;
    --block.warps[thread.index / 32].live;
    switch_to(scheduler, current->resume);
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

// Returns whether the warp got any further.
bool run_warp(int warp, int threads) {
  for (bool ever = false;; ever = true) {
    progressed = false;
    for (int index = 32 * warp; index < std::min(32 * warp + 32, threads); ++index) {
      current = &fibers[index];
      if (current->done) continue;
      threadIdx = current->place;
      if (current->stack) {
        switch_to(current->resume, scheduler);
      } else {
        start(*current);
      }
    }
    if (!progressed) return ever;
  }
}

void run_block(int threads) {
  static bool backwards;
  backwards = !backwards;
  const int warps = (threads + 31) / 32;
  block = Block{std::vector<Warp>(warps), {}, {}, threads};
  memset(memory, 0xff, memory_bytes);
  for (int index = 0; index < threads; ++index) {
    Fiber& fiber = fibers[index];
    fiber.place = {index % blockDim.x, index / blockDim.x % blockDim.y,
                   index / blockDim.x / blockDim.y};
    fiber.done = false;
    fiber.thread = {};
    fiber.thread.index = index;
    ++block.warps[index / 32].live;
  }
  while (block.live > 0) {
    bool any = false;
    for (int turn = 0; turn < warps; ++turn)
      any |= run_warp(backwards ? warps - 1 - turn : turn, threads);
    expect(any, "deadlock");
  }
  for (const auto& [address, barrier] : block.mbarriers) {
    expect(barrier.in_flight.empty() && barrier.complete.empty(), "a copy outlives its block");
  }
}

Mbarrier& mbarrier(uint32_t address) {
  const auto found = block.mbarriers.find(address);
  expect(found != block.mbarriers.end(), "an mbarrier is used before it is initialised");
  return found->second;
}

}  // namespace

void expect(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "emulator: %s (block %u, thread %u)\n", message, blockIdx.x, threadIdx.x);
  abort();
}

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& kernel) {
  const int count = threads.x * threads.y * threads.z;
  expect(count > 0 && count <= kMaxThreads && blocks.y < 65536 && blocks.z < 65536 &&
             shared_bytes <= 227 << 10,
         "no GPU would accept this launch");
  expect(posix_memalign(reinterpret_cast<void**>(&memory), 1024, shared_bytes) == 0,
         "out of memory");
  memory_bytes = shared_bytes;
  body = &kernel;
  gridDim = blocks;
  blockDim = threads;
  for (size_t n = 0; n < size_t{blocks.x} * blocks.y * blocks.z; ++n) {
    blockIdx = dim3(n % blocks.x, n / blocks.x % blocks.y, n / blocks.x / blocks.y);
    run_block(count);
  }
  free(memory);
}

Thread& this_thread() { return current->thread; }

char* shared(uint32_t address, int bytes) {
  expect(address >= kSharedStart && address - kSharedStart + bytes <= memory_bytes,
         "an access lies outside shared memory");
  expect(bytes == 0 || address % std::min(bytes, 16) == 0,
         "an access to shared memory is misaligned");
  return memory + (address - kSharedStart);
}

uint32_t shared_address(const void* pointer) {
  return kSharedStart + (static_cast<const char*>(pointer) - memory);
}

Copy start_copy(uint32_t address, const void* source, int bytes) {
  expect(reinterpret_cast<uintptr_t>(source) % 16 == 0, "a copy's source is misaligned");
  memset(shared(address, bytes), 0xff, bytes);
  return {address, source, bytes};
}

void land(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    char* target = shared(copy.address, copy.bytes);
    copy.source ? memcpy(target, copy.source, copy.bytes) : memset(target, 0, copy.bytes);
  }
  copies.clear();
}

void gather_warp(void* own, void (*work)(void* const*)) {
  Warp& warp = block.warps[current->thread.index / 32];
  const int generation = warp.generation;
  warp.lanes[current->thread.index % 32] = own;
  ++warp.arrived;
  progressed = true;
  wait_until([&] { return warp.generation != generation || warp.arrived == warp.live; });
  if (warp.generation != generation) return;
  work(warp.lanes);
  std::fill_n(warp.lanes, 32, nullptr);
  warp.arrived = 0;
  ++warp.generation;
}

void named_barrier(int name, int threads, bool wait) {
  gather_warp(nullptr, [](void* const*) {});  // the hardware counts whole warps
  Rendezvous& barrier = block.named[name];
  const int generation = barrier.generation;
  const auto is_over = [&] {
    if (barrier.generation == generation && barrier.arrived == (threads ? threads : block.live)) {
      barrier = {0, generation + 1};
    }
    return barrier.generation != generation;
  };
  ++barrier.arrived;
  if (!is_over() && wait) wait_until(is_over);
}

void init_mbarrier(uint32_t address, int arrivals) {
  shared(address, 8);
  block.mbarriers[address] = {arrivals, arrivals, 0, false, {}, {}};
}

void arrive_at_mbarrier(uint32_t address, std::vector<Copy> copies, bool by_generic_proxy) {
  Mbarrier& barrier = mbarrier(address);
  barrier.in_flight.insert(barrier.in_flight.end(), copies.begin(), copies.end());
  barrier.by_generic_proxy |= by_generic_proxy;
  progressed = true;
  if (--barrier.missing > 0) return;
  expect(barrier.complete.empty(), "a stage is filled again before it was waited for");
  barrier.complete.swap(barrier.in_flight);
  barrier.missing = barrier.arrivals;
  ++barrier.phase;
}

void wait_at_mbarrier(uint32_t address, int parity) {
  Mbarrier& barrier = mbarrier(address);
  wait_until([&] { return barrier.phase % 2 != parity; });
  land(barrier.complete);
  current->thread.needs_proxy_fence |= barrier.by_generic_proxy;
}

}  // namespace emulator

// In place of csrc/cuda/device.cu.
const oslo::BuildFacts oslo::kBuild{"", "host", ""};
oslo::CudaVersions oslo::cuda_versions() { return {}; }
void oslo::on_cuda_device(int, const std::function<void()>& work) { work(); }
std::vector<std::string> oslo::cuda_conv_kernels(int) { return {"general", "mma", "hopper"}; }

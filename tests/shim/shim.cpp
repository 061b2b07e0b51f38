// Runs CUDA kernels on the host: one fiber per thread, one block at a time.
//
// A fiber runs until it waits, and a warp runs as far ahead of the others as its barriers let it,
// so a missing barrier reads stale data in one of the two orders. Shared memory starts as NaN. A
// launch fails on a deadlock, on a limit that a device would enforce, and on a write past its
// shared memory.
//
// The environment describes the device, and ctrlfast keeps what it learns until `shim_reset`:
//   CTRLFAST_SHIM_ORDER         "reverse" runs blocks, warps and lanes backwards; "none" only
//                               records launches
//   CTRLFAST_SHIM_SHARED_BYTES  per block; the default is an H100's
//   CTRLFAST_SHIM_PROCESSORS    the default is an H100's
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "cuda/device.cuh"
#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr int kMostSharedBytes = 232448, kGuardBytes = 4096;
}

namespace ctrlfast::cuda {
alignas(16) unsigned char shared_bytes[kMostSharedBytes + kGuardBytes];
}

namespace shim {
namespace {

using ctrlfast::cuda::shared_bytes;

constexpr unsigned kWarp = 32, kMostThreads = 1024, kNamedBarriers = 16;
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr unsigned char kPoison = 0xff;  // NaN as a float or a double, −1 as an integer
constexpr std::size_t kStackBytes =
    (64 << 10) + 320;  // not a power of two, to spread over cache sets

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes, group;
};

struct Fiber {
  Context context;
  const Barrier* awaited;
  unsigned generation;
  bool done;
  std::vector<Copy> copies;
  std::size_t committed;

  bool ready() const { return !done && (!awaited || awaited->generation != generation); }
};

struct Warp {
  Barrier barrier;
  std::uint64_t offers[2][kWarp];
};

std::mutex device_mutex;
struct Launched {
  std::uint64_t kernel, blocks, threads, shared_bytes;
};
constexpr int kRecordedLaunches = 4096;
Launched recent[kRecordedLaunches];
int launches = 0;
void* last_stream = nullptr;
std::atomic<int> queries = 0;  // calls of the runtime that are not launches
std::map<Kernel, int> allowed_shared_bytes;
thread_local const char* last_failure = "";

// The running block.
const std::function<void()>* thread_body;
const char* failure;
std::size_t block_shared_bytes;
Context scheduler;
Fiber fibers[kMostThreads];
Warp warps[kMostThreads / kWarp];
Barrier barriers[kNamedBarriers];
alignas(16) char stacks[kMostThreads][kStackBytes];

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

int shared_limit() {
  return std::min(setting("CTRLFAST_SHIM_SHARED_BYTES", kMostSharedBytes), kMostSharedBytes);
}

// That of the devices which have this much shared memory, as 10 × major + minor.
int capability() {
  const int kibibytes = shared_limit() >> 10;
  return kibibytes <= 64 ? 75 : kibibytes <= 99 ? 86 : kibibytes <= 163 ? 80 : 90;
}

cudaError_t refuse(const char* reason) {
  last_failure = reason;
  return cudaErrorLaunchFailure;
}

void wait(Barrier& barrier, unsigned threads) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.awaited = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
  // The last to arrive yields too, or it would always run first.
  switch_context(fiber.context, scheduler);
}

void fiber_main() {
  (*thread_body)();
  Fiber& fiber = fibers[threadIdx.x];
  if (!fiber.copies.empty()) failure = "a thread ended with an asynchronous copy in flight";
  fiber.done = true;
  switch_context(fiber.context, scheduler);
}

// Runs a warp until none of its lanes can go on, and returns whether any could.
bool run_warp(unsigned warp, bool reverse) {
  bool any = false;
  for (bool progress = true; progress; any |= progress) {
    progress = false;
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + (reverse ? kWarp - 1 - i : i);
      if (!fibers[threadIdx.x].ready()) continue;
      switch_context(scheduler, fibers[threadIdx.x].context);
      progress = true;
    }
  }
  return any;
}

void run_block(bool reverse) {
  const unsigned threads = blockDim.x, warp_count = threads / kWarp;
  std::memset(shared_bytes, kPoison, block_shared_bytes);
  std::fill(std::begin(barriers), std::end(barriers), Barrier{});
  for (unsigned t = 0; t < threads; ++t) {
    Fiber& fiber = fibers[t];
    fiber.awaited = nullptr;
    fiber.done = false;
    fiber.copies.clear();
    prepare_context(fiber.context, stacks[t], kStackBytes, fiber_main);
    warps[t / kWarp].barrier = {};
  }
  for (bool progress = true; progress;) {
    progress = false;
    for (unsigned i = 0; i < warp_count && !progress; ++i) {
      progress = run_warp(reverse ? warp_count - 1 - i : i, reverse);
    }
  }
  if (!std::all_of(fibers, fibers + threads, [](const Fiber& fiber) { return fiber.done; })) {
    failure = "deadlock: some threads wait at a barrier that the others never reach";
  }
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel,
                   const std::function<void()>& thread) {
  const std::lock_guard lock(device_mutex);
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  const std::size_t allowed =
      std::min(shared_limit(), std::max(kDefaultSharedBytes, allowed_shared_bytes[kernel]));
  if (config.dynamicSmemBytes > allowed) return refuse("too much shared memory");
  if (blocks == 0 || blocks >> 31) return refuse("invalid number of blocks");
  if (threads == 0 || threads > kMostThreads || threads % kWarp)
    return refuse("invalid number of threads");

  const char* order = std::getenv("CTRLFAST_SHIM_ORDER");
  const bool reverse = order && std::string_view(order) == "reverse";
  recent[launches++ % kRecordedLaunches] = {reinterpret_cast<std::uintptr_t>(kernel), blocks,
                                            threads, config.dynamicSmemBytes};
  last_stream = config.stream;
  if (order && std::string_view(order) == "none") return cudaSuccess;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  thread_body = &thread;
  failure = nullptr;
  block_shared_bytes = config.dynamicSmemBytes;
  unsigned char* guard = shared_bytes + block_shared_bytes;
  std::memset(guard, kPoison, kGuardBytes);
  ASAN_POISON_MEMORY_REGION(guard, sizeof shared_bytes - block_shared_bytes);
  for (unsigned i = 0; i < blocks && !failure; ++i) {
    blockIdx.x = reverse ? blocks - 1 - i : i;
    run_block(reverse);
  }
  ASAN_UNPOISON_MEMORY_REGION(guard, sizeof shared_bytes - block_shared_bytes);
  if (std::count(guard, guard + kGuardBytes, kPoison) != kGuardBytes)
    failure = "write past shared memory";
  return failure ? refuse(failure) : cudaSuccess;
}

const std::uint64_t* exchange(unsigned mask, std::uint64_t offer) {
  if (mask != ~0u) failure = "the shim handles whole warps only";
  Warp& warp = warps[threadIdx.x / kWarp];
  std::uint64_t* offers = warp.offers[warp.barrier.generation % 2];
  offers[lane()] = offer;
  wait(warp.barrier, kWarp);
  return offers;
}

}  // namespace shim

using namespace shim;

// For tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" int shim_launches() { return launches; }
extern "C" void shim_launched(int number, Launched* to) {
  *to = recent[number % kRecordedLaunches];
}
extern "C" void* shim_last_stream() { return last_stream; }
extern "C" int shim_queries() { return queries; }

// As if the process had just started: ctrlfast knows no device, and no setting has been changed.
extern "C" void shim_reset() {
  ctrlfast::cuda::forget_devices();
  const std::lock_guard lock(device_mutex);
  allowed_shared_bytes.clear();
}
#pragma GCC visibility pop

void __barrier_sync_count(unsigned barrier, unsigned threads) {
  if (barrier >= kNamedBarriers || threads % kWarp) failure = "invalid barrier";
  wait(barriers[barrier % kNamedBarriers], threads);
}

void __nanosleep(unsigned) {
  static const Barrier never;
  fibers[threadIdx.x].awaited = &never;
  fibers[threadIdx.x].generation = never.generation;
  switch_context(fibers[threadIdx.x].context, scheduler);
}

void __pipeline_memcpy_async(void* to, const void* from, std::size_t bytes) {
  const auto address = [](const void* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
  };
  const std::uintptr_t offset = address(to) - address(shared_bytes);
  if ((bytes != 4 && bytes != 8 && bytes != 16) || (address(to) | address(from)) % bytes ||
      offset >= block_shared_bytes || offset + bytes > block_shared_bytes) {
    failure = "an asynchronous copy is misaligned, or outside shared memory";
    return;
  }
  std::memset(to, kPoison, bytes);
  Fiber& fiber = fibers[threadIdx.x];
  fiber.copies.push_back({to, from, bytes, fiber.committed});
}

void __pipeline_commit() { ++fibers[threadIdx.x].committed; }

void __pipeline_wait_prior(std::size_t groups) {
  Fiber& fiber = fibers[threadIdx.x];
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group + groups < fiber.committed; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

cudaError_t cudaGetDeviceCount(int* count) {
  ++queries;
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  ++queries;
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ++queries;
  return device == 0 ? cudaSuccess : refuse("invalid device");
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? setting("CTRLFAST_SHIM_PROCESSORS", 132)
           : attribute == cudaDevAttrComputeCapabilityMajor ? capability() / 10
                                                            : shared_limit();
  return cudaSetDevice(device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  std::snprintf(properties->name, sizeof properties->name, "Host shim");
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  return cudaSetDevice(device);
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  ++queries;
  if (bytes > shared_limit()) return refuse("the device has less shared memory than that");
  const std::lock_guard lock(device_mutex);
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return last_failure; }

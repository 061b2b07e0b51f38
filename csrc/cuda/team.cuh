// Threads that work together: their layout, their shared memory, and their sums.
//
// A team is Height × Width threads. Thread (y, x) owns elements (y + Height·i, x + Width·j) of a
// matrix, so every thread stays busy whatever the order. Sums run in a fixed order, so results
// repeat bit for bit.
#pragma once

#include <cmath>

#include "cuda/queue.cuh"

namespace ctrlfast::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kWarps = kBlock / kWarp;

extern __shared__ __align__(16) unsigned char shared_bytes[];

template <class T>
__device__ __forceinline__ T* shared_memory(std::size_t offset = 0) {
  return reinterpret_cast<T*>(shared_bytes + offset);
}

template <class S>
struct Team {
  int thread, y, x;

  // Lane bit 0 goes to x and bit 1 to y. A 16-byte shared load takes half the passes when each
  // group of four lanes asks for only two addresses, and this holds for rows and columns alike.
  __device__ Team()
      : thread(threadIdx.x % S::kThreads),
        y((thread >> 1 & 1) | thread / (2 * S::kWidth) << 1),
        x((thread & 1) | (thread >> 2) % (S::kWidth / 2) << 1) {
    // Tensor cores need each warp to be 4 × 8 threads: see tensor_cores.cuh.
    if constexpr (S::kTensorCores) {
      constexpr int kAcross = S::kWidth / 8;
      y = thread % 4 + thread / kWarp / kAcross * 4;
      x = thread % kWarp / 4 + thread / kWarp % kAcross * 8;
    }
  }

  __device__ int row(int i) const { return y + S::kHeight * i; }
  __device__ int col(int j) const { return x + S::kWidth * j; }

  __device__ void sync() const {
    if constexpr (S::kThreads == kWarp) {
      __syncwarp();
    } else if constexpr (S::kThreads == kBlock) {
      __syncthreads();
    } else {
      __barrier_sync_count(1 + threadIdx.x / S::kThreads, S::kThreads);
    }
  }

  // The sum over the threads that share a y. They lie in one warp.
  template <class T>
  __device__ T row_sum(T value) const {
    static_assert(!S::kTensorCores);
    value += __shfl_xor_sync(kAllLanes, value, 1);
#pragma unroll
    for (int bit = 4; bit < 2 * S::kWidth; bit *= 2) {
      value += __shfl_xor_sync(kAllLanes, value, bit);
    }
    return value;
  }
};

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

template <class T, class Combine = Add>
__device__ T warp_reduce(T value, Combine combine = {}) {
#pragma unroll
  for (int bit = kWarp / 2; bit > 0; bit /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

constexpr std::size_t kBlockSumBytes = kWarps * sizeof(double);

// Every thread of the block gets the sum. By default, the block has kBlock threads, and the warps'
// sums pass through the first kBlockSumBytes of shared memory.
__device__ inline double block_sum(double value, double* partial = shared_memory<double>(),
                                   int warps = kWarps) {
  value = warp_reduce(value);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  double sum = 0;
#pragma unroll
  for (int warp = 0; warp < warps; ++warp) sum += partial[warp];
  return sum;
}

// Returns `total` plus the values of the lanes below, then adds all of the warp's to `total`.
__device__ inline Index warp_scan(Index value, Index& total) {
  Index sum = value;
#pragma unroll
  for (unsigned step = 1; step < kWarp; step *= 2) {
    const Index below = __shfl_up_sync(kAllLanes, sum, step);
    if (threadIdx.x % kWarp >= step) sum += below;
  }
  const Index before = total + sum - value;
  total += __shfl_sync(kAllLanes, sum, kWarp - 1);
  return before;
}

__device__ inline Index grid_thread() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline Index grid_threads() { return Index{gridDim.x} * blockDim.x; }

}  // namespace ctrlfast::cuda

// The part of CUDA that ctrlfast uses, for a host compiler. For tests only: see shim.cpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#define CTRLFAST_CUDA_BUILD "shim"

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x, y = 1, z = 1;
  dim3(unsigned count = 1) : x(count) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int bytes);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);

namespace shim {

using Kernel = const void*;

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel,
                   const std::function<void()>& thread);

// Waits for the whole warp, and returns what each of its lanes offered.
const std::uint64_t* exchange(unsigned mask, std::uint64_t offer);

template <class T>
T shuffle(unsigned mask, T value, unsigned lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, exchange(mask, bits) + lane, sizeof value);
  return value;
}

inline unsigned lane() { return threadIdx.x % 32; }

}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const std::tuple<Parameters...> parameters(arguments...);
  static_assert(sizeof parameters <= 4096, "a kernel's parameters are limited to 4 KB");
  return shim::launch(*config, reinterpret_cast<shim::Kernel>(kernel),
                      [&] { std::apply(kernel, parameters); });
}

void __barrier_sync_count(unsigned barrier, unsigned threads);
inline void __syncthreads() { __barrier_sync_count(0, blockDim.x); }
inline void __syncwarp() { shim::exchange(~0u, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return shim::shuffle(mask, value, lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return shim::shuffle(mask, value, shim::lane() ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  return shim::shuffle(mask, value, shim::lane() >= step ? shim::lane() - step : shim::lane());
}

inline unsigned __match_any_sync(unsigned mask, long long value) {
  const std::uint64_t* offers = shim::exchange(mask, value);
  unsigned peers = 0;
  for (int lane = 0; lane < 32; ++lane)
    peers |= unsigned{offers[lane] == offers[shim::lane()]} << lane;
  return peers;
}

inline unsigned __ballot_sync(unsigned mask, bool value) {
  const std::uint64_t* offers = shim::exchange(mask, value);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= static_cast<unsigned>(offers[lane]) << lane;
  return votes;
}

inline bool __any_sync(unsigned mask, bool value) { return __ballot_sync(mask, value) != 0; }

// Blocks run one after another, so nothing needs ordering, and no wait for another block can end.
inline void __threadfence() {}
inline unsigned atomicAdd(unsigned* counter, unsigned value) {
  return std::exchange(*counter, *counter + value);
}
void __nanosleep(unsigned);

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fdividef(float a, float b) { return a / b; }

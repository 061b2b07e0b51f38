// The one place that launches kernels.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/device.cuh"

namespace ctrlfast::cuda {

template <class T>
CF_SHARED constexpr T ceil_div(T value, std::common_type_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
CF_SHARED constexpr T round_up(T value, std::common_type_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
CF_SHARED constexpr T smaller(T a, std::common_type_t<T> b) {
  return b < a ? b : a;
}

constexpr Index kMostBlocks = 1 << 20;

// The caller's stream. Its device is current while the queue lives.
class Queue {
 public:
  explicit Queue(const Launch& launch)
      : device_(device_numbered(launch.device)),
        stream_(static_cast<cudaStream_t>(launch.stream)),
        number_(launch.device) {
    // A lone device is always current.
    if (device_count() > 1) check(cudaGetDevice(&previous_));
    if (number_ != previous_) check(cudaSetDevice(number_));
  }

  ~Queue() {
    if (number_ != previous_) cudaSetDevice(previous_);
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  Index processors() const { return device_.processors; }
  std::size_t shared_limit() const { return device_.shared_limit; }
  const Settings& settings() const { return device_.settings; }

  // Every kernel strides over its work, so any number of blocks gives the same result.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Index blocks, int threads, std::size_t shared_bytes,
              const Arguments&... arguments) const {
    constexpr std::size_t kDefaultSharedLimit = 48 << 10;
    if (blocks <= 0) return;
    if (shared_bytes > kDefaultSharedLimit)
      allow_all_shared_memory(number_, reinterpret_cast<const void*>(kernel));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(smaller(blocks, kMostBlocks)));
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  Device device_;
  cudaStream_t stream_;
  int number_, previous_ = 0;
};

}  // namespace ctrlfast::cuda

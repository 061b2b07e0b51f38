// The one place that launches kernels.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tuning.h"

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

// The caller's stream. Its device is current while the queue lives.
class Queue {
 public:
  explicit Queue(const Launch& launch);
  // A device that is only imagined, to size a workspace for it.
  Queue(int processors, int shared_limit) : processors_(processors), shared_limit_(shared_limit) {}
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  Index processors() const { return processors_; }
  std::size_t shared_limit() const { return shared_limit_; }

  // Every kernel strides over its work, so any number of blocks gives the same result.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Index blocks, int threads, std::size_t shared_bytes,
              const Arguments&... arguments) const {
    constexpr std::size_t kDefaultSharedLimit = 48 << 10;
    constexpr Index kMostBlocks = 1 << 20;
    if (blocks <= 0) return;
    if (shared_bytes > kDefaultSharedLimit) {
      // Always the device's limit: another thread may be launching the same kernel with more.
      check(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit_));
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(smaller(blocks, kMostBlocks)));
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  static void check(cudaError_t status);

  cudaStream_t stream_ = nullptr;
  int device_ = 0, previous_device_ = 0, processors_ = 0, shared_limit_ = 0;
};

}  // namespace ctrlfast::cuda

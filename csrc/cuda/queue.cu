#include <stdexcept>
#include <string>

#include "cuda/queue.cuh"

namespace ctrlfast::cuda {

bool built() { return true; }

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

Queue::Queue(const Launch& launch)
    : stream_(static_cast<cudaStream_t>(launch.stream)), device_(launch.device) {
  check(cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, device_));
  check(cudaDeviceGetAttribute(&shared_limit_, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_));
  check(cudaGetDevice(&previous_device_));
  if (device_ != previous_device_) check(cudaSetDevice(device_));
}

Queue::~Queue() {
  if (device_ != previous_device_) cudaSetDevice(previous_device_);
}

void Queue::check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in ctrlfast: ") + cudaGetErrorString(status));
}

}  // namespace ctrlfast::cuda

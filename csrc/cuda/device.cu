#include "cuda/device.cuh"

#include <cstdlib>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string_view>

namespace ctrlfast::cuda {
namespace {

struct Record {
  Device device;
  bool has_tensor_cores = false;
  std::set<const void*> kernels_with_all_shared_memory;

  Index most(const SettingRange& range) const {
    return range.needs_tensor_cores && !has_tensor_cores ? 0 : range.most;
  }
};

std::mutex records_mutex;
std::map<int, Record> records;

int attribute(cudaDeviceAttr which, int number) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, number));
  return value;
}

// The caller holds the mutex.
Record& record_of(int number) {
  const auto found = records.find(number);
  if (found != records.end()) return found->second;
  Record record;
  record.device.processors = attribute(cudaDevAttrMultiProcessorCount, number);
  record.device.shared_limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, number);
  record.has_tensor_cores = attribute(cudaDevAttrComputeCapabilityMajor, number) >= 8;
  const char* asked = std::getenv("CTRLFAST_TENSOR_CORES");
  if (record.has_tensor_cores && asked && std::string_view(asked) == "1") {
    record.device.settings.tensor_cores_float32 = record.device.settings.tensor_cores_float64 = 1;
  }
  return records[number] = record;
}

}  // namespace

bool built() { return true; }

std::string build_id() { return CTRLFAST_CUDA_BUILD; }

int device_count() {
  static const int count = [] {
    int found = 0;
    if (cudaGetDeviceCount(&found) == cudaSuccess) return found;
    cudaGetLastError();
    return 0;
  }();
  return count;
}

DeviceFacts device_facts(int number) {
  cudaDeviceProp properties = {};
  check(cudaGetDeviceProperties(&properties, number));
  const Device device = device_numbered(number);
  return {properties.name, properties.major, properties.minor, device.processors,
          device.shared_limit};
}

std::map<std::string, SettingFacts> settings(int number) {
  const std::lock_guard lock(records_mutex);
  const Record& record = record_of(number);
  const Settings defaults = {};
  std::map<std::string, SettingFacts> found;
  for (const SettingRange& range : kSettingRanges) {
    found[range.name] = {record.device.settings.*range.field, defaults.*range.field, range.least,
                         record.most(range)};
  }
  return found;
}

void set_setting(int number, const std::string& name, Index value) {
  const std::lock_guard lock(records_mutex);
  Record& record = record_of(number);
  for (const SettingRange& range : kSettingRanges) {
    if (name != range.name) continue;
    if (value < range.least || value > record.most(range)) {
      throw std::invalid_argument(name + " must be from " + std::to_string(range.least) + " to " +
                                  std::to_string(record.most(range)) + " on this device, not " +
                                  std::to_string(value));
    }
    record.device.settings.*range.field = value;
    return;
  }
  throw std::invalid_argument("there is no CUDA setting named " + name);
}

Device device_numbered(int number) {
  const std::lock_guard lock(records_mutex);
  return record_of(number).device;
}

void allow_all_shared_memory(int number, const void* kernel) {
  const std::lock_guard lock(records_mutex);
  Record& record = record_of(number);
  if (record.kernels_with_all_shared_memory.count(kernel)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             record.device.shared_limit));
  record.kernels_with_all_shared_memory.insert(kernel);
}

void forget_devices() {
  const std::lock_guard lock(records_mutex);
  records.clear();
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in ctrlfast: ") + cudaGetErrorString(status));
}

}  // namespace ctrlfast::cuda

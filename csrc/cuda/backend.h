// The CUDA backend, as the bindings see it. This header needs no CUDA toolkit.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "common/problem.h"

namespace ctrlfast::cuda {

struct Launch {
  int device = 0;
  void* stream = nullptr;
  void* workspace = nullptr;  // from the caller's allocator, uninitialised, 256-byte aligned
  std::size_t workspace_bytes = 0;
};

bool built();

// A digest of the kernels' sources, compiler and architectures. Empty if they are not built.
std::string build_id();

// 0 where there is no driver.
int device_count();

// Name, major and minor compute capability, multiprocessors, and bytes of shared memory per block.
using DeviceFacts = std::tuple<std::string, int, int, int, int>;
DeviceFacts device_facts(int device);

// The settings of tuning.h, by name: value, default, least and most. They hold for one device, in
// every thread. An unknown name or a value out of range throws std::invalid_argument.
using SettingFacts = std::tuple<Index, Index, Index, Index>;
std::map<std::string, SettingFacts> settings(int device);
void set_setting(int device, const std::string& name, Index value);

// Each returns the bytes of workspace that the job needs, which depend on its shapes, on which
// outputs it wants and on the settings. If `launch` offers that many, the job is also enqueued on
// its stream, with no wait and no allocation. Errors of the CUDA runtime are thrown as
// std::runtime_error.
std::size_t run(const Rates& job, const Launch& launch);
std::size_t run(const HessianProducts& job, const Launch& launch);
std::size_t run(const Grams& job, const Launch& launch);
std::size_t run(const Factors& job, const Launch& launch);
std::size_t run(const Products& job, const Launch& launch);
std::size_t run(const DecoderPhase& job, const Launch& launch);

}  // namespace ctrlfast::cuda

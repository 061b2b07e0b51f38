// What is kept about each device, so that only the first call has to ask.
#pragma once

#include "cuda/backend.h"
#include "cuda/tuning.h"

namespace ctrlfast::cuda {

// All that the choice of a route may depend on, besides the job's shapes.
struct Device {
  int processors = 0, shared_limit = 0;
  Settings settings;
};

// Returns a copy, so that a job is planned and launched under one set of settings.
Device device_numbered(int number);

// Lets a kernel use all of the current device's shared memory. It never asks for less, since
// another thread may be launching the same kernel with more.
void allow_all_shared_memory(int number, const void* kernel);

// For the shim, whose one device poses as several.
void forget_devices();

// Throws std::runtime_error unless all went well.
void check(cudaError_t status);

}  // namespace ctrlfast::cuda

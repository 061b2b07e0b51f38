// The CUDA backend, as the bindings see it. This header needs no CUDA toolkit.
#pragma once

#include "common/problem.h"

namespace ctrlfast::cuda {

struct Launch {
  int device =
      0;  // Negative asks only for a workspace size that serves every device. Not for DecoderPhase.
  void* stream = nullptr;
  void* workspace = nullptr;  // from the caller's allocator, uninitialised, 256-byte aligned
  std::size_t workspace_bytes = 0;
};

bool built();

// 0 where there is no driver.
int device_count();

// Each returns the bytes of workspace that the job needs, which depend on its shapes and on which
// outputs it wants. If `launch` offers that many, the job is also enqueued on its stream, with no
// wait and no allocation. Errors of the CUDA runtime are thrown as std::runtime_error.
std::size_t run(const Rates& job, const Launch& launch);
std::size_t run(const Grams& job, const Launch& launch);
std::size_t run(const Factors& job, const Launch& launch);
std::size_t run(const Products& job, const Launch& launch);
std::size_t run(const DecoderPhase& job, const Launch& launch);

}  // namespace ctrlfast::cuda

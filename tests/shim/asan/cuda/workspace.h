// Replaces csrc/cuda/workspace.h under AddressSanitizer. Every array is an allocation of its own,
// so that an overrun cannot land in its neighbour, and it starts as NaN.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/backend.h"

namespace ctrlfast::cuda {

class Workspace {
 public:
  explicit Workspace(const Launch& launch) : offered_(launch.workspace_bytes > 0) {}

  template <class T>
  T* take(Index count) {
    return reinterpret_cast<T*>(
        arrays_.emplace_back(std::max<std::size_t>(count * sizeof(T), 1), 0xff).data());
  }

  std::size_t needed() const { return 1; }
  bool fits() const { return offered_; }

 private:
  bool offered_;
  std::vector<std::vector<unsigned char>> arrays_;
};

}  // namespace ctrlfast::cuda

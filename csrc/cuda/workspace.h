// Carves arrays out of the caller's workspace.
#pragma once

#include "cuda/backend.h"

namespace ctrlfast::cuda {

// A job takes all of its arrays first, and uses them only if they turn out to fit.
class Workspace {
 public:
  explicit Workspace(const Launch& launch) : launch_(launch) {}

  template <class T>
  T* take(Index count) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(launch_.workspace) + used_;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return reinterpret_cast<T*>(address);
  }

  std::size_t needed() const { return used_; }
  bool fits() const { return used_ <= launch_.workspace_bytes; }

 private:
  static constexpr std::size_t kAlignment = 256;
  Launch launch_;
  std::size_t used_ = 0;
};

}  // namespace ctrlfast::cuda

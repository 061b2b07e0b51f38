// The last launch of a job: totals, sums of partial gradients, and NaN for entries that failed.
#pragma once

#include "cuda/terms.cuh"

namespace ctrlfast::cuda {

// An output of batch × count elements. It becomes the sum of itself, if `written`, and its parts.
struct Output {
  void* data = nullptr;
  Index count = 0;
  bool wide = false;
  bool written = true;
  Index parts = 0;
  void* part_data = nullptr;  // parts × batch × count
};

struct Outputs {
  static constexpr int kCount = 3;
  Output array[kCount];
};

void launch_finish(const Problem& problem, const Outputs& outputs, const Queue& queue);

}  // namespace ctrlfast::cuda

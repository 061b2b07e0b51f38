// The last launch of a job: totals, sums of partial gradients, NaN for entries that failed, and
// what masks and normalising do to each row of a gradient.
#pragma once

#include "cuda/terms.cuh"
#include "cuda/workspace.h"

namespace ctrlfast::cuda {

// An output of batch × count elements. It becomes the sum of itself, if `written`, and its parts.
struct Output {
  void* data = nullptr;
  Index count = 0;
  bool float64 = false;
  bool written = true;
  Index parts = 0;
  void* part_data = nullptr;  // parts × batch × count
  int source = -1;            // the source whose rows it has, and whose mask applies to it, if any
  const double* scales = nullptr;  // for a gradient that is yet to be projected: see normalize.cuh
};

struct Outputs {
  static constexpr int kCount = 3;
  Output array[kCount];
};

// Where each kind of hard term writes its gradient of each source. Null where it has none.
struct Targets {
  void* gradient[kKinds][2] = {};

  CF_SHARED bool any(int kind) const { return gradient[kind][0] || gradient[kind][1]; }
};

// Fills in the first two outputs. If kinds run at once, each after the first gets a part to write.
Targets place_gradients(const Problem& problem, bool at_once, Outputs& outputs,
                        Workspace& workspace);

void launch_finish(const Problem& problem, const Outputs& outputs, const Queue& queue);

}  // namespace ctrlfast::cuda

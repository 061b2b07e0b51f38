// The route for small terms: Gram, factor and gradient in one kernel.
#pragma once

#include "cuda/finish.cuh"
#include "cuda/workspace.h"

namespace ctrlfast::cuda {

// Bounds on a job's terms that follow from its shapes.
struct Bounds {
  Index order = 0, length = 0;
};

// Terms of all kinds run at once, so each kind writes a source's gradient to an array of its own.
struct Targets {
  void* gradient[kKinds][2] = {};
  bool final = false;  // an entry is one term, which writes the total and the values itself
};

class FusedRoute {
 public:
  static bool suits(const Problem& problem, const Bounds& bounds, const Queue& queue);

  FusedRoute(const Problem& problem, const Bounds& bounds, Workspace& workspace);
  void enqueue(const Problem& problem, const Queue& queue) const;

 private:
  Bounds bounds_;
  Targets targets_;
  Outputs outputs_;
};

}  // namespace ctrlfast::cuda

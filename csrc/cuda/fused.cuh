// The route for small terms: Gram, factor and gradient in one kernel.
#pragma once

#include "cuda/finish.cuh"

namespace ctrlfast::cuda {

// Bounds on a job's terms that follow from its shapes.
struct Bounds {
  Index order = 0, length = 0;
};

// What the host can settle for a job whose entries are one pooled term each.
struct Shortcuts {
  bool final = false;      // the term writes the total and the values itself
  bool described = false;  // every term is `first`, but for where its rows lie
  Term first = {};
};

class FusedRoute {
 public:
  static bool suits(const Problem& problem, const Bounds& bounds, const Queue& queue);

  FusedRoute(const Problem& problem, const Bounds& bounds, Workspace& workspace);
  void enqueue(const Problem& problem, const Queue& queue) const;

 private:
  Bounds bounds_;
  Outputs outputs_;
  Targets targets_;
  Shortcuts shortcuts_;
};

}  // namespace ctrlfast::cuda

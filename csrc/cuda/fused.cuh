// The route for small terms: Gram, factor and gradient in one kernel.
#pragma once

#include "cuda/finish.cuh"

namespace ctrlfast::cuda {

// Bounds on a job's terms that follow from its shapes.
struct Bounds {
  Index order = 0, length = 0;
};

// Work that the fused kernel takes over from the launches before and after it. The flags are for
// jobs whose entries are one pooled term each.
struct Shortcuts {
  bool final = false;          // the term writes the total and the values itself
  bool finishes_rows = false;  // and masks or projects its gradient
  bool described = false;      // every term is `first`, but for where its rows lie
  Term first = {};
  Index* kept_rows = nullptr;  // tasks × (n₁ + n₂), if each term lists the rows that its masks keep
};

class FusedRoute {
 public:
  static bool suits(const Problem& problem, const Bounds& bounds, const Queue& queue);
  // Whether the kernel reads the masks itself. Where rows are sorted by label, the sort does that.
  static bool applies_masks(const Problem& problem);

  FusedRoute(const Problem& problem, const Bounds& bounds, Workspace& workspace);
  void enqueue(const Problem& problem, const Queue& queue) const;

 private:
  Bounds bounds_;
  Outputs outputs_;
  Targets targets_;
  Shortcuts shortcuts_;
};

}  // namespace ctrlfast::cuda

// The route for long or large terms: Gram, factor and gradient are each spread over the grid.
#pragma once

#include "cuda/buckets.cuh"
#include "cuda/finish.cuh"
#include "cuda/plan.cuh"

namespace ctrlfast::cuda {

// The gradient of hard terms: see gradient.cuh.
struct Rounds {
  Targets targets;
  bool float64, folds, runs[kKinds];
  unsigned written_before[kKinds];  // a bit for each source that an earlier round has reached
};

// The gradient of soft classes. Groups of classes work apart, and the last launch adds them up.
struct SoftGradient {
  Index groups = 0;
  void* parts = nullptr;    // groups × batch × n × d, result type
  double* forms = nullptr;  // batch × classes × n: zᵢMⱼzᵢᵀ
};

// The arrays of a job that `Rates` has no place for.
struct OtherArrays {
  double* matrices = nullptr;  // the result of Grams, or the operators of Products
  double* masses = nullptr;
  void* factor_gradient = nullptr;
};

class StagedRoute {
 public:
  StagedRoute(const Problem& problem, const OtherArrays& other, const Queue& queue,
              Workspace& workspace);
  // The planning kernel first sorts the first source, if `unsorted` has any segments.
  void enqueue(const Problem& problem, const Segments& unsorted, const Queue& queue) const;

  const Plan& plan() const { return plan_; }

 private:
  Plan plan_ = {};
  OtherArrays other_;
  Rounds rounds_ = {};
  SoftGradient soft_;
  Outputs outputs_;
};

// Fills in every size of the plan.
void measure(Plan& plan, const Problem& problem, bool any_float32, const Queue& queue);
void launch_plan(const Plan& plan, const Problem& problem, const Segments& unsorted, double* masses,
                 const Queue& queue);

// Each stage exists for float and double.
template <class T>
void launch_grams(const Plan& plan, const Queue& queue);
template <class T>
void launch_factors(const Plan& plan, const Queue& queue);
template <class T>
void launch_factor_gradients(const Plan& plan, const Problem& problem, void* gradient,
                             const Queue& queue);
template <class T>
void launch_gradients(const Plan& plan, const Rounds& rounds, const Queue& queue);
template <class T>
void launch_soft_gradients(const Plan& plan, const Problem& problem, const SoftGradient& soft,
                           const Queue& queue);

// In place of the Gram, factor and hard gradient stages.
void launch_redo(const Plan& plan, const Rounds& rounds, const Queue& queue);

void launch_membership_gradient(const Plan& plan, const Problem& problem, const SoftGradient& soft,
                                const Queue& queue);

// Calls f(S{}) with the tile that kernels of type T use. A small tile covers a large item in turns.
template <class T, class F>
void with_tile(const Plan& plan, const Queue& queue, F f) {
  const bool tensor_cores = sizeof(T) == 4 ? queue.settings().tensor_cores_float32
                                           : queue.settings().tensor_cores_float64;
  const auto use = [&](auto shape) {
    tensor_cores ? f(OnTensorCores<decltype(shape)>{}) : f(shape);
  };
  if constexpr (sizeof(T) == 4) {
    if (plan.tile == LargeTile::kOrder) return use(LargeTile{});
  }
  use(SmallTile{});
}

// Calls f(rows, cols) for the tiles of a kernel that make up an item of a rows × cols matrix.
template <class S, class F>
__device__ __forceinline__ void for_each_tile(const Plan& plan, Cell item, Index rows, Index cols,
                                              F f) {
  const Index row_end = smaller(rows, (item.row + 1) * plan.tile);
  const Index col_end = smaller(cols, (item.col + 1) * plan.tile);
  for (Index row = item.row * plan.tile; row < row_end; row += S::kOrder) {
    for (Index col = item.col * plan.tile; col < col_end; col += S::kOrder) {
      f(clip(row, rows, S::kOrder), clip(col, cols, S::kOrder));
      if constexpr (S::kOrder == LargeTile::kOrder) return;
    }
  }
}

}  // namespace ctrlfast::cuda

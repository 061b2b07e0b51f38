#include "cuda/gradient.cuh"

namespace ctrlfast::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock) fold_kernel(const __grid_constant__ Plan plan) {
  fold_operators<T>(plan, this_block());
}

template <class T, class S>
__global__ void __launch_bounds__(kBlock, Tile<T, S>::kResidentBlocks)
    gradient_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Rounds rounds,
                    int round) {
  multiply_gradient_tiles<T, S>(plan, rounds, round, this_block());
}

// For `Factors`, whose gradient is the operator itself.
template <class T>
__global__ void __launch_bounds__(kBlock)
    operator_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Problem problem,
                    void* gradient) {
  plan.for_each_item(kPatches, this_block(), [&](Index task, Index item) {
    if (!plan.contributes(task)) return;
    const Planned& term = plan.planned[task];
    const Dense<T> matrix = plan.storage<T>(term).matrix;
    for_each_in_patch_pair(item, term.order, [&](Index row, Index col) {
      problem.store_result(gradient, (task * plan.cols + row) * plan.cols + col,
                           plan.scale(term) * matrix(row, col));
    });
  });
}

}  // namespace

template <class T>
void launch_gradients(const Plan& plan, const Rounds& rounds, const Queue& queue) {
  if (rounds.folds) queue.launch(fold_kernel<T>, plan.blocks_for(kPatches, queue), kBlock, 0, plan);
  for (int round = 0; round < kKinds; ++round) {
    if (!rounds.runs[round]) continue;
    with_tile<T>(plan, queue, [&](auto shape) {
      using S = decltype(shape);
      queue.launch(gradient_kernel<T, S>, plan.blocks_for(kRounds + round, queue), kBlock,
                   Tile<T, S>::kSharedBytes, plan, rounds, round);
    });
  }
}

template <class T>
void launch_factor_gradients(const Plan& plan, const Problem& problem, void* gradient,
                             const Queue& queue) {
  queue.launch(operator_kernel<T>, plan.blocks_for(kPatches, queue), kBlock, 0, plan, problem,
               gradient);
}

template void launch_gradients<float>(const Plan&, const Rounds&, const Queue&);
template void launch_gradients<double>(const Plan&, const Rounds&, const Queue&);
template void launch_factor_gradients<float>(const Plan&, const Problem&, void*, const Queue&);
template void launch_factor_gradients<double>(const Plan&, const Problem&, void*, const Queue&);

}  // namespace ctrlfast::cuda

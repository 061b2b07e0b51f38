#include "cuda/factor.cuh"

namespace ctrlfast::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock)
    panel_kernel(const __grid_constant__ Plan plan, int first) {
  solve_panel<T>(plan, first, this_block());
}

template <class T>
__global__ void __launch_bounds__(kBlock, Tile<T, SmallTile>::kResidentBlocks)
    update_kernel(const __grid_constant__ Plan plan, int first) {
  update_by_panel<T>(plan, first, this_block());
}

template <class T, class S>
constexpr int kResidentTeams = S::kOrder * sizeof(T) <= 512 ? 2 : 1;

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, kResidentTeams<T, S>)
    factor_kernel(const __grid_constant__ Plan plan) {
  factor_terms<T, S>(plan, this_block());
}

}  // namespace

template <class T>
void launch_factors(const Plan& plan, const Queue& queue) {
  const Index order = plan.largest_order;
  for (int first = 0; order > kRegisterOrder && first < order; first += kPanel) {
    queue.launch(panel_kernel<T>, plan.blocks_for(kBands, queue), kBlock, sizeof(PanelScratch<T>),
                 plan, first);
    queue.launch(update_kernel<T>, plan.blocks_for(kUpdateTiles, queue), kBlock,
                 Tile<T, SmallTile>::kSharedBytes, plan, first);
  }
  FactorTiers::pick(order, [&](auto shape) {
    using S = decltype(shape);
    queue.launch(factor_kernel<T, S>, plan.blocks(plan.batch * plan.terms, queue), S::kThreads,
                 sizeof(FactorScratch<T, S>), plan);
  });
}

template void launch_factors<float>(const Plan&, const Queue&);
template void launch_factors<double>(const Plan&, const Queue&);

}  // namespace ctrlfast::cuda

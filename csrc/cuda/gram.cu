#include "cuda/gram.cuh"

namespace ctrlfast::cuda {
namespace {

template <class T, class S>
__global__ void __launch_bounds__(kBlock, Tile<T, S>::kResidentBlocks)
    gram_kernel(const __grid_constant__ Plan plan) {
  sum_gram_tiles<T, S>(plan, this_block());
}

template <class T>
__global__ void __launch_bounds__(kBlock) assemble_kernel(const __grid_constant__ Plan plan) {
  assemble<T>(plan, this_block());
}

}  // namespace

template <class T>
void launch_grams(const Plan& plan, const Queue& queue) {
  with_tile<T>(plan, queue, [&](auto shape) {
    using S = decltype(shape);
    queue.launch(gram_kernel<T, S>, plan.blocks_for(kGramTiles, queue), kBlock,
                 Tile<T, S>::kSharedBytes, plan);
  });
  queue.launch(assemble_kernel<T>, plan.blocks_for(kAssembly, queue), kBlock, kAssemblyBytes, plan);
}

template void launch_grams<float>(const Plan&, const Queue&);
template void launch_grams<double>(const Plan&, const Queue&);

}  // namespace ctrlfast::cuda

// The staged route's float64 redo, as one launch: it is usually idle, and then costs one load.
//
// It runs the stages of an ordinary pass in the same storage, by relay (relay.cuh), for the terms
// that failed their test.
#include "cuda/factor.cuh"
#include "cuda/gradient.cuh"
#include "cuda/gram.cuh"

namespace ctrlfast::cuda {
namespace {

constexpr std::size_t kStageBytes =
    std::max({Tile<double, SmallTile>::kSharedBytes, kAssemblyBytes, sizeof(PanelScratch<double>),
              sizeof(FactorScratch<double, Block<kRegisterOrder>>)});

__global__ void __launch_bounds__(kBlock, 1)
    redo_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Rounds rounds) {
  if (!plan.redo->wanted) return;
  Relay relay(plan.redo->turns, *shared_memory<unsigned>(kStageBytes));
  const auto turns = [&](Index per_entry) {
    return smaller(plan.batch * per_entry, Index{kRedoTurns} * gridDim.x);
  };

  relay.stage(turns(plan.width[kGramTiles]),
              [&](Worker worker) { sum_gram_tiles<double, SmallTile>(plan, worker); });
  relay.stage(turns(plan.width[kAssembly]), [&](Worker worker) { assemble<double>(plan, worker); });
#pragma unroll 1
  for (int first = 0; first < plan.largest_order; first += kPanel) {
    relay.stage(turns(plan.width[kBands]),
                [&](Worker worker) { solve_panel<double>(plan, first, worker); });
    relay.stage(turns(plan.width[kUpdateTiles]),
                [&](Worker worker) { update_by_panel<double>(plan, first, worker); });
  }
  relay.stage(turns(plan.terms), [&](Worker worker) {
    RedoTiers::pick(plan.largest_order,
                    [&](auto shape) { factor_terms<double, decltype(shape)>(plan, worker); });
  });
  relay.stage(turns(rounds.folds ? plan.width[kPatches] : 0),
              [&](Worker worker) { fold_operators<double>(plan, worker); });
#pragma unroll 1
  for (int round = 0; round < kKinds; ++round) {
    relay.stage(turns(rounds.runs[round] ? plan.width[kRounds + round] : 0), [&](Worker worker) {
      multiply_gradient_tiles<double, SmallTile>(plan, rounds, round, worker);
    });
  }
}

}  // namespace

void launch_redo(const Plan& plan, const Rounds& rounds, const Queue& queue) {
  static_assert(RedoTiers::kLargestOrder == kRegisterOrder);
  queue.launch(redo_kernel, queue.processors(), kBlock, kStageBytes + sizeof(unsigned), plan,
               rounds);
}

}  // namespace ctrlfast::cuda

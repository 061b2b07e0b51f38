// The gradient stage for hard classes: Z·M on the d side and M·Z on the row side, with M =
// weight·αA⁻¹.
//
// A block takes a tile of a term's rows × d. Terms that share rows are in different rounds, which
// run in turn: the first to reach a row writes it, and later ones add to it. A long class joins the
// pooled round with the pooled operator folded into its own, so that its rows need one product.
// Small input has one round instead, in which each kind of term writes to an array of its own.
#pragma once

#include "cuda/normalize.cuh"
#include "cuda/staged.cuh"

namespace ctrlfast::cuda {

// Calls f(row, col) over a patch of the lower triangle, and over its mirror image.
template <class F>
__device__ __forceinline__ void for_each_in_patch_pair(Index item, int order, F f) {
  const Cell patch = triangle_cell(item);
  for_each_in_patch(patch, order, f);
  if (patch.row != patch.col) for_each_in_patch({patch.col, patch.row}, order, f);
}

template <class T>
__device__ __forceinline__ void fold_operators(const Plan& plan, Worker worker) {
  plan.for_each_item(kPatches, worker, [&](Index task, Index item) {
    if (!plan.folded(task)) return;
    const Planned &term = plan.planned[task], &pooled = plan.planned[term.pooled];
    const Dense<T> own = plan.storage<T>(term).matrix, other = plan.storage<T>(pooled).matrix;
    const T own_scale = static_cast<T>(plan.scale(term)),
            other_scale = static_cast<T>(plan.scale(pooled));
    for_each_in_patch_pair(item, term.order, [&](Index row, Index col) {
      own(row, col) = own_scale * own(row, col) + other_scale * other(row, col);
    });
  });
}

// Where a term's gradient goes, by source.
struct Destination {
  void* const* gradient;
  unsigned adds;  // a bit per source
};

__device__ __forceinline__ bool any_wanted(void* const* gradient, const Rows& from, Range rows) {
  return gradient[from.source(rows.first)] || gradient[from.source(rows.first + rows.count - 1)];
}

template <class Result, class T, class S>
__device__ __forceinline__ void store(const Team<S>& team, const Tile<T, S>& tile, T scale,
                                      const Rows& from, Destination destination, Index d,
                                      Range rows, Range cols) {
  // Every row's number is fetched before the first store, which might alias it.
  Result* to[S::kRows];
  bool add[S::kRows];
#pragma unroll
  for (int i = 0; i < S::kRows; ++i) {
    const Index row = rows.first + smaller(team.row(i), rows.count - 1);
    Result* gradient = static_cast<Result*>(destination.gradient[from.source(row)]);
    const Index offset = from.output_row(row) * d + cols.first + team.x;
    to[i] = gradient && team.row(i) < rows.count ? gradient + offset : nullptr;
    add[i] = destination.adds >> from.source(row) & 1;
  }
  const int width = cols.count - team.x;
#pragma unroll
  for (int i = 0; i < S::kRows; ++i) {
    if (!to[i]) continue;
    Result old[S::kCols] = {};
    if (add[i]) {
#pragma unroll
      for (int j = 0; j < S::kCols; ++j) {
        if (S::kWidth * j < width) old[j] = to[i][S::kWidth * j];
      }
    }
#pragma unroll
    for (int j = 0; j < S::kCols; ++j) {
      if (S::kWidth * j < width)
        to[i][S::kWidth * j] = static_cast<Result>(old[j] + scale * tile.at[i][j]);
    }
  }
}

// Adds a tile of Z·Mᵀ on the d side, or of M·Z on the row side, over the first `order` columns of
// M.
template <class T, class S>
__device__ __forceinline__ void add_applied(const Team<S>& team, Tile<T, S>& tile,
                                            const Dense<T>& matrix, const Rows& z, bool normalized,
                                            bool row_side, int order, Range rows, Range cols) {
  constexpr int kDepth = Tile<T, S>::kDepth;
  const auto stage_chunk = [&](T* a, T* b, Range depth) {
    stage<kDepth>(team, row_side ? b : a, z, row_side ? cols : rows, depth, row_side);
    stage<kDepth>(team, row_side ? a : b, matrix, row_side ? rows : cols, depth, false);
  };
  const auto scale_chunk = [&](T* a, T* b, Range depth) {
    if (!normalized) return;
    scale_staged<kDepth>(row_side ? b : a, z, row_side ? cols : rows, depth, row_side);
    team.sync();
  };
  tile.multiply(team, 0, order, rows.count, Tile<T, S>::kGeneral, stage_chunk, scale_chunk);
}

template <class T, class S>
__device__ __forceinline__ void multiply_gradient_tiles(const Plan& plan, const Rounds& rounds,
                                                        int round, Worker worker) {
  using Product = Tile<T, S>;
  const Team<S> team;
  plan.for_each_item(kRounds + round, worker, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    // The rows of a class that awaits its redo still get the pooled operator, or else zeros.
    const Index owner = plan.contributes(task) || term.pooled < 0 ? task : term.pooled;
    const bool live = plan.contributes(owner);
    const T scale = static_cast<T>(!live               ? 0
                                   : plan.folded(task) ? 1
                                                       : plan.scale(plan.planned[owner]));
    const Dense<T> matrix = plan.storage<T>(plan.planned[owner]).matrix;
    const Index across = ceil_div(plan.cols, plan.tile);
    for_each_tile<S>(plan, {item / across, item % across}, term.rows.count, plan.cols,
                     [&](Range rows, Range cols) {
                       if (!any_wanted(rounds.targets.gradient[term.kind], term.rows, rows)) return;
                       Product tile;
                       add_applied(team, tile, matrix, term.rows, plan.normalized, term.row_side,
                                   live ? term.order : 0, rows, cols);
                       const Destination to{
                           rounds.targets.gradient[term.kind],
                           plan.pass == Pass::redo ? ~0u : rounds.written_before[round]};
                       if (rounds.float64) {
                         store<double>(team, tile, scale, term.rows, to, plan.cols, rows, cols);
                       } else {
                         store<float>(team, tile, scale, term.rows, to, plan.cols, rows, cols);
                       }
                     });
  });
}

}  // namespace ctrlfast::cuda

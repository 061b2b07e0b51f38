// The factor stage: replaces the lower triangle of A − shift·I by all of −A⁻¹, and judges the
// result.
//
// Up to kRegisterOrder, one team sweeps a matrix in registers (sweep.cuh). A larger one is swept
// kPanel pivots at a time, in two steps per panel:
//
//   panel:   W = V·L⁻ᵀ, where LLᵀ is the panel's diagonal block, and V is the panel's columns with
//            that block replaced by −I. A block takes a band of V, and factors the diagonal block
//            for itself while it eliminates the band. That is a true triangular solve: multiplying
//            by an inverse of L would lose accuracy on ill-conditioned terms.
//   update:  zero the panel's rows and columns, and subtract W·Wᵀ. A block takes a tile.
#pragma once

#include "cuda/staged.cuh"
#include "cuda/verdict.cuh"

namespace ctrlfast::cuda {

// An element of a matrix of which only the lower triangle is up to date. Zero past the order.
template <class T>
__device__ __forceinline__ T symmetric(const Dense<T>& matrix, int order, int row, int col) {
  if (row >= order || col >= order) return 0;
  return row >= col ? matrix(row, col) : matrix(col, row);
}

template <class T>
struct PanelScratch {
  using S = SmallTile;
  // The pivot's column in the diagonal block and in the band, by thread, alternating between
  // pivots.
  Packet<T, S::kRows> diagonal[2][S::kHeight], band[2][S::kHeight];
  T excess[kPanel];
};

template <class T>
__device__ __forceinline__ void solve_panel(const Plan& plan, int first, Worker worker) {
  using S = SmallTile;
  const Team<S> team;
  auto& scratch = *shared_memory<PanelScratch<T>>();
  const T shift = shift_of(plan.matrix);
  plan.for_each_item(kBands, worker, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const int order = term.order, top = static_cast<int>(item) * kPanel;
    if (first >= order) return;
    const int pivots = smaller(order - first, kPanel);
    const Storage<T> storage = plan.storage<T>(term);
    Fragment<T, S> diagonal, band;
    diagonal.template for_each<true>([&](T& value, int i, int j) {
      value = symmetric(storage.matrix, order, first + team.row(i), first + team.col(j));
    });
    band.template for_each<false>([&](T& value, int i, int j) {
      value = top == first
                  ? -T(team.row(i) == team.col(j))
                  : symmetric(storage.matrix, order, top + team.row(i), first + team.col(j));
    });
    team.sync();

#pragma unroll
    for (int block = 0; block < S::kCols; ++block) {
#pragma unroll 1
      for (int p = S::kWidth * block; p < smaller(pivots, S::kWidth * (block + 1)); ++p) {
        if (team.col(block) == p) {
          Packet<T, S::kRows> in_diagonal, in_band;
#pragma unroll
          for (int i = 0; i < S::kRows; ++i) {
            in_diagonal.lane[i] = team.row(i) > p ? diagonal.at[i][block] : 0;
            in_band.lane[i] = band.at[i][block];
          }
          scratch.diagonal[p & 1][team.y] = in_diagonal;
          scratch.band[p & 1][team.y] = in_band;
          if (team.row(block) == p) scratch.excess[p] = diagonal.at[block][block];
        }
        team.sync();
        const T inverse_pivot = reciprocal(shift + scratch.excess[p]);
        const auto across = scratch.diagonal[p & 1][team.x], down = scratch.diagonal[p & 1][team.y];
        const auto in_band = scratch.band[p & 1][team.y];
#pragma unroll
        for (int j = block; j < S::kCols; ++j) {
          const T factor = across.lane[j] * inverse_pivot;
#pragma unroll
          for (int i = 0; i < S::kRows; ++i) {
            if (i >= j) diagonal.at[i][j] -= down.lane[i] * factor;
            band.at[i][j] -= in_band.lane[i] * factor;
          }
        }
      }
    }

#pragma unroll
    for (int j = 0; j < S::kCols; ++j) {
      if (team.col(j) >= pivots) break;
      const T scale = 1 / std::sqrt(shift + scratch.excess[team.col(j)]);
#pragma unroll
      for (int i = 0; i < S::kRows; ++i) {
        if (top + team.row(i) < order)
          storage.panel(top + team.row(i), team.col(j)) = scale * band.at[i][j];
      }
    }
    if (top == first && team.thread < pivots)
      storage.excess[first + team.thread] = scratch.excess[team.thread];
  });
}

template <class T>
__device__ __forceinline__ void update_by_panel(const Plan& plan, int first, Worker worker) {
  using Product = Tile<T, SmallTile>;
  const Team<SmallTile> team;
  plan.for_each_item(kUpdateTiles, worker, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const int order = term.order;
    if (first >= order) return;
    const Storage<T> storage = plan.storage<T>(term);
    const Cell cell = triangle_cell(item);
    const Range rows = clip(cell.row * kPanel, order, kPanel),
                cols = clip(cell.col * kPanel, order, kPanel);
    const bool on_diagonal = cell.row == cell.col, last = first + kPanel >= order;
    const Dense<T> corner{&storage.matrix(rows.first, cols.first), term.pitch};
    const auto owned = [&](int i, int j) {
      return team.row(i) < rows.count &&
             (on_diagonal ? team.col(j) <= team.row(i) : team.col(j) < cols.count);
    };

    Product tile;
    if (rows.first != first && cols.first != first) {
      tile.template for_each<false>([&](T& value, int i, int j) {
        if (owned(i, j)) value = -corner(team.row(i), team.col(j));
      });
    }
    tile.multiply(team, 0, smaller(order - first, kPanel), rows.count,
                  on_diagonal ? Product::kLowerHalfOfSquare : Product::kGeneral,
                  [&](T* a, T* b, Range depth) {
                    stage<Product::kDepth>(team, a, storage.panel, rows, depth, false);
                    if (!on_diagonal)
                      stage<Product::kDepth>(team, b, storage.panel, cols, depth, false);
                  });
    T squares = 0;
    tile.template for_each<false>([&](T value, int i, int j) {
      if (!owned(i, j)) return;
      corner(team.row(i), team.col(j)) = -value;
      if (!last || !plan.gradient) return;
      storage.matrix(cols.first + team.col(j), rows.first + team.row(i)) = -value;
      squares += (on_diagonal && team.row(i) == team.col(j) ? value : 2 * value) * value;
    });
    if (sizeof(T) == 8 || !last || !plan.gradient) return;
    squares = static_cast<T>(block_sum(squares));
    if (team.thread == 0) storage.squares[triangle(ceil_div(order, kPatch)) + item] = squares;
  });
}

template <class T, class S>
struct FactorScratch {
  SweepScratch<T, S> sweep;
  ProbeScratch<S> probes;
};

// A pooled term's rows include those of the classes that share with it.
__device__ inline Rows all_rows(const Planned& term) {
  Rows rows = term.rows;
  if (term.shared_rows == 0) return rows;
  if (term.rows.part[term.source].order) {
    rows.part[0].order = rows.part[1].order = term.rows.part[term.source].order - term.shared_rows;
  }
  rows.count += term.shared_rows;
  rows.split = term.source == 0 ? rows.count : 0;
  return rows;
}

// sum_inverse() gathers the elements of A⁻¹. store_inverse() leaves −A⁻¹ in the term's storage.
template <class T, class S, class SumInverse, class StoreInverse>
__device__ __forceinline__ Outcome judge_planned(const Plan& plan, const Planned& term,
                                                 const Evidence<T>& evidence,
                                                 ProbeScratch<S>& scratch, SumInverse sum_inverse,
                                                 StoreInverse store_inverse) {
  const Index length = term.length + term.shared_rows;
  const bool is_moment = plan.goal == Goal::factors;
  const int sums = static_cast<int>(ceil_div(smaller(length, plan.split), kSumBlock) +
                                    (term.assembly == Assembly::in_factor ? term.splits - 1 : 0));
  const auto probe = [&](const auto& found) {
    if (length > plan.probed_length) return false;
    store_inverse();
    // The sweep is done with the panel, which a large order needs for its vectors.
    const Storage<float> storage = plan.storage<float>(term);
    ProbePacket* vectors = term.order > S::kOrder
                               ? reinterpret_cast<ProbePacket*>(storage.panel.data)
                               : scratch.vectors;
    return probes_vouch(found, {all_rows(term), length, term.order, term.row_side, is_moment,
                                static_cast<float>(term.alpha), storage.matrix, vectors,
                                scratch.along, scratch.by_warp});
  };
  return judge(evidence, term, {plan.matrix, plan.pass, plan.value, plan.gradient},
               is_moment ? 0 : gram_additions(length, sums), sum_inverse, probe);
}

template <class T, class S>
__device__ __forceinline__ Outcome judge_panels(const Team<S>& team, const Plan& plan,
                                                const Planned& term, FactorScratch<T, S>& scratch) {
  const Storage<T> storage = plan.storage<T>(term);
  const auto add_squares = [&](Evidence<T>& to, Index first, Index count) {
    double sum = 0;
    for (Index i = team.thread; i < count; i += S::kThreads) sum += storage.squares[first + i];
    to.squares = static_cast<T>(sum);
  };
  const Index patches = triangle(ceil_div(term.order, kPatch));
  Evidence<T> evidence, inverse;
  add_squares(evidence, 0, patches);
  for (int p = team.thread; p < term.order; p += S::kThreads) {
    evidence.trace += storage.diagonal[p];
    evidence.add_pivot(storage.excess[p], plan.matrix);
    evidence.add_inverse(-storage.matrix(p, p));
    inverse.trace -= storage.matrix(p, p);
  }
  evidence.merge_team(team, scratch.sweep.evidence);
  const auto sum_inverse = [&] {
    if (plan.gradient) add_squares(inverse, patches, triangle(ceil_div(term.order, kPanel)));
    team.sync();
    inverse.merge_team(team, scratch.sweep.evidence);
    return inverse;
  };
  return judge_planned(plan, term, evidence, scratch.probes, sum_inverse, [] {});
}

template <class T, class S>
__device__ __forceinline__ Outcome sweep_in_registers(const Team<S>& team, const Plan& plan,
                                                      const Planned& term,
                                                      FactorScratch<T, S>& scratch) {
  T* data = plan.storage<T>(term).matrix.data;
  const int order = term.order, pitch = static_cast<int>(term.pitch);
  const bool raw = term.assembly == Assembly::in_factor;
  const T* part = raw ? static_cast<const T*>(plan.partials) + term.partials : data;
  Triangle<T, S> matrix;
#pragma unroll 1
  for (int left = raw ? static_cast<int>(term.splits) : 1; left > 0; --left) {
    // Only the lower triangle is up to date.
    matrix.template for_each<true>([&](T& value, int i, int j) {
      const int row = team.row(i), col = team.col(j);
      const bool below = j < S::kRatio * i || col <= row;
      if ((below ? row : col) < order) value += part[below ? row * pitch + col : col * pitch + row];
    });
    part += order * pitch;
  }
  const Evidence<T> evidence =
      matrix.invert(team, order, static_cast<T>(raw ? term.alpha : 1), plan.matrix, scratch.sweep);
  const auto store = [&] {
    matrix.for_each_mirrored(team, order,
                             [&](T value, int row, int col) { data[row * pitch + col] = value; });
  };
  if (plan.gradient) store();
  return judge_planned(
      plan, term, evidence, scratch.probes,
      [&] { return matrix.measure_inverse(team, order, scratch.sweep); },
      [&] {
        if (!plan.gradient) store();
      });
}

// Sweeps the terms that fit its registers, and judges those and the ones swept by panels.
template <class T, class S>
__device__ __forceinline__ void factor_terms(const Plan& plan, Worker worker) {
  const Team<S> team;
  auto& scratch = *shared_memory<FactorScratch<T, S>>();
  for (Index task = worker.number; task < plan.batch * plan.terms; task += worker.count) {
    if (plan.idle(task / plan.terms)) continue;
    const Planned& term = plan.planned[task];
    if (term.order == 0 || !plan.computed(task)) continue;
    team.sync();
    const Outcome outcome = S::kOrder == kRegisterOrder && term.order > kRegisterOrder
                                ? judge_panels(team, plan, term, scratch)
                                : sweep_in_registers(team, plan, term, scratch);
    if (team.thread != 0) continue;
    plan.outcomes[task].value = outcome.value;
    plan.outcomes[task].weight = outcome.weight;
    if (!outcome.redo) continue;
    plan.outcomes[task].redo = plan.any_redo[task / plan.terms] = plan.redo->wanted = true;
  }
}

}  // namespace ctrlfast::cuda

// The Gram stage: the lower triangle of αXXᵀ, for every term.
//
// A block sums one tile over one split of the term's length, and writes it as a partial Gram.
// Unless they are few enough for the factor stage, assembly then adds the partial Grams in double,
// and scales the sum. For `Factors`, it copies the caller's matrix instead.
#pragma once

#include "cuda/normalize.cuh"
#include "cuda/staged.cuh"

namespace ctrlfast::cuda {

// A tile of a Gram, summed over [first, end) of the term's length.
struct GramPart {
  Range rows, cols;
  Index first, end;

  __device__ bool on_diagonal() const { return rows.first == cols.first; }
};

// Adds a part of LRᵀ, where L and R are the matrices of `left` and `right` (terms.cuh). Membership
// weighs R alone. `square` says that the two are the same.
template <class T, class S>
__device__ __forceinline__ void add_gram_part(const Team<S>& team, Tile<T, S>& tile,
                                              const Rows& left, const Rows& right,
                                              const GramPart& part, bool normalized, bool row_side,
                                              bool square = false) {
  using Product = Tile<T, S>;
  const bool weighted = right.weights.present();
  const auto symmetry = !part.on_diagonal()   ? Product::kGeneral
                        : square && !weighted ? Product::kLowerHalfOfSquare
                                              : Product::kLowerHalf;
  const int operands = symmetry == Product::kLowerHalfOfSquare ? 1 : 2;
  const auto stage_chunk = [&](T* a, T* b, Range depth) {
#pragma unroll 1
    for (int second = 0; second < operands; ++second) {
      stage<Product::kDepth>(team, second ? b : a, second ? right : left,
                             second ? part.cols : part.rows, depth, !row_side);
    }
  };
  const auto scale_chunk = [&](T* a, T* b, Range depth) {
    if (!normalized && !weighted) return;
#pragma unroll 1
    for (int second = !normalized; second < operands; ++second) {
      scale_staged<Product::kDepth>(second ? b : a, second ? right : left,
                                    second ? part.cols : part.rows, depth, !row_side,
                                    weighted && second);
    }
    team.sync();
  };
  tile.multiply(team, part.first, part.end, part.rows.count, symmetry, stage_chunk, scale_chunk);
}

// Calls add(tile, task, part) for this worker's parts, and writes each tile to its partial Gram.
template <class T, class S, class Add>
__device__ __forceinline__ void for_each_gram_tile(const Team<S>& team, const Plan& plan,
                                                   Worker worker, Add add) {
  plan.for_each_item(kGramTiles, worker, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const Index tiles = triangle(ceil_div(term.order, plan.tile)), split = item / tiles;
    for_each_tile<S>(
        plan, triangle_cell(item % tiles), term.order, term.order, [&](Range rows, Range cols) {
          if (cols.first > rows.first) return;
          const Index first = split * plan.split;
          const GramPart part{rows, cols, first, smaller(first + plan.split, term.length)};
          Tile<T, S> tile;
          add(tile, task, part);
          const Dense<T> partial{
              static_cast<T*>(plan.partials) + term.partials + split * term.order * term.pitch,
              term.pitch};
          const Dense<T> corner{&partial(rows.first, cols.first), term.pitch};
          tile.template for_each<false>([&](T value, int i, int j) {
            const int row = team.row(i), col = team.col(j);
            if (row < rows.count && col < cols.count && (!part.on_diagonal() || j <= i))
              corner(row, col) = value;
          });
        });
  });
}

template <class T, class S>
__device__ __forceinline__ void sum_gram_tiles(const Plan& plan, Worker worker) {
  const Team<S> team;
  for_each_gram_tile<T>(
      team, plan, worker, [&](Tile<T, S>& tile, Index task, const GramPart& part) {
        const Planned& term = plan.planned[task];
        add_gram_part(team, tile, term.rows, term.rows, part, plan.normalized, term.row_side, true);
      });
}

// Adds every `step`th of a term's partial Grams, from the `first`, to the elements at `offsets`. A
// negative offset is skipped.
template <class T, int Count>
__device__ __forceinline__ void add_partials(double (&sums)[Count], const Index (&offsets)[Count],
                                             const Plan& plan, const Planned& term, int first,
                                             int step) {
  constexpr int kRound = Count > 1 ? 8 : 16;  // partial Grams in flight
  const Index cells = term.order * term.pitch;
#pragma unroll 1
  for (int shared = 0; shared < 2; ++shared) {
    const T* partials =
        static_cast<const T*>(plan.partials) + (shared ? term.shared_partials : term.partials);
    const Index parts = shared ? term.shared_splits : term.splits;
    for (Index part = first; part < parts; part += kRound * step) {
      T values[kRound][Count];
#pragma unroll
      for (int r = 0; r < kRound; ++r) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          const bool exists = part + r * step < parts && offsets[i] >= 0;
          values[r][i] = exists ? partials[(part + r * step) * cells + offsets[i]] : 0;
        }
      }
#pragma unroll
      for (int r = 0; r < kRound; ++r) {
        if (part + r * step >= parts) break;
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] += values[r][i];
      }
    }
  }
}

__device__ inline Index offset_if_lower(const Planned& term, Index row, Index col) {
  return col <= row && row < term.order ? row * term.pitch + col : -1;
}

template <class T>
__device__ __forceinline__ void store_assembled(const Plan& plan, const Dense<T>& matrix, Index row,
                                                Index col, double value) {
  matrix(row, col) = static_cast<T>(value);
  if (plan.goal == Goal::grams) matrix(col, row) = static_cast<T>(value);
}

template <class T>
__device__ __forceinline__ void assemble_patch(const Plan& plan, const Planned& term, Index item) {
  constexpr int kRows = kPatch * kPatch / kBlock;  // per thread
  const Cell patch = triangle_cell(item);
  const Index col = patch.col * kPatch + threadIdx.x % kPatch;
  const auto row = [&](int i) {
    return patch.row * kPatch + threadIdx.x / kPatch + i * (kBlock / kPatch);
  };
  Index offsets[kRows];
  double sums[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    offsets[i] = offset_if_lower(term, row(i), col);
    if (plan.goal == Goal::factors && offsets[i] >= 0) sums[i] = term.rows.line(row(i))[col];
  }
  if (plan.goal != Goal::factors) add_partials<T>(sums, offsets, plan, term, 0, 1);

  const Storage<T> storage = plan.storage<T>(term);
  const bool by_panels = plan.goal != Goal::grams && term.order > kRegisterOrder;
  double squares = 0;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (offsets[i] < 0) continue;
    const double value = term.alpha * sums[i];
    store_assembled(plan, storage.matrix, row(i), col, value);
    squares += (row(i) == col ? value : 2 * value) * value;
    if (by_panels && row(i) == col) storage.diagonal[col] = static_cast<T>(value);
  }
  if (!by_panels) return;
  squares = block_sum(squares);
  if (threadIdx.x == 0) storage.squares[item] = static_cast<T>(squares);
}

constexpr std::size_t kAssemblyBytes = kBlock * sizeof(double);

template <class T>
__device__ __forceinline__ void assemble_strip(const Plan& plan, const Planned& term, Index item) {
  static_assert(kPatch == kWarp);
  const Cell patch = triangle_cell(item / kPatch);
  const Index row = patch.row * kPatch + item % kPatch;
  const Index col = patch.col * kPatch + threadIdx.x % kWarp;
  if (row >= term.order) return;
  const Index offset[1] = {offset_if_lower(term, row, col)};
  double sum[1] = {};
  add_partials<T>(sum, offset, plan, term, threadIdx.x / kWarp, kWarps);

  double* by_warp = shared_memory<double>();
  __syncthreads();
  by_warp[threadIdx.x] = sum[0];
  __syncthreads();
  if (threadIdx.x >= kWarp || offset[0] < 0) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum[0] += by_warp[warp * kWarp + threadIdx.x];
  store_assembled(plan, plan.storage<T>(term).matrix, row, col, term.alpha * sum[0]);
}

template <class T>
__device__ __forceinline__ void assemble(const Plan& plan, Worker worker) {
  plan.for_each_item(kAssembly, worker, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    if (term.assembly == Assembly::by_strips) {
      assemble_strip<T>(plan, term, item);
    } else {
      assemble_patch<T>(plan, term, item);
    }
  });
}

}  // namespace ctrlfast::cuda

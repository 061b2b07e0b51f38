// The Gram stage: the lower triangle of αXXᵀ, for every term.
//
// A block sums one tile over one split of the term's length, and writes it as a partial Gram. A
// thread per element then adds the partial Grams in double, and scales the sum. For `Factors`, that
// second kernel copies the caller's matrix instead.
#include "cuda/staged.cuh"

namespace ctrlfast::cuda {
namespace {

template <class T, class S>
__global__ void __launch_bounds__(kBlock, Tile<T, S>::kResidentBlocks)
    gram_kernel(const __grid_constant__ Plan plan) {
  using Product = Tile<T, S>;
  const Team<S> team;
  plan.for_each_item(kGramTiles, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const Index tiles = triangle(ceil_div(term.order, plan.tile)), split = item / tiles;
    for_each_tile<S>(
        plan, triangle_cell(item % tiles), term.order, term.order, [&](Range rows, Range cols) {
          if (cols.first > rows.first) return;
          const bool weighted = term.rows.weights.present(), transposed = !term.row_side;
          const auto symmetry = cols.first < rows.first ? Product::kGeneral
                                : weighted              ? Product::kLowerHalf
                                                        : Product::kLowerHalfOfSquare;
          const Index first = split * plan.split, end = smaller(first + plan.split, term.length);
          Product tile;
          tile.multiply(team, first, end, rows.count, symmetry, [&](T* a, T* b, Range depth) {
#pragma unroll 1
            for (int right = 0; right < (symmetry == Product::kLowerHalfOfSquare ? 1 : 2);
                 ++right) {
              stage<Product::kDepth>(team, right ? b : a, term.rows, right ? cols : rows, depth,
                                     transposed, weighted && right ? &term.rows.weights : nullptr);
            }
          });
          const Dense<T> partial{
              static_cast<T*>(plan.partials) + term.partials + split * term.order * term.pitch,
              term.pitch};
          const Dense<T> corner{&partial(rows.first, cols.first), term.pitch};
          tile.template for_each<false>([&](T value, int i, int j) {
            const int row = team.row(i), col = team.col(j);
            if (row < rows.count && col < cols.count && (symmetry == Product::kGeneral || j <= i))
              corner(row, col) = value;
          });
        });
  });
}

constexpr int kPatchRows = kPatch * kPatch / kBlock;  // per thread

// Adds `count` partial Grams to the elements at `offsets`. A negative offset is skipped.
template <class T>
__device__ void add_partials(double (&sums)[kPatchRows], const Index (&offsets)[kPatchRows],
                             const T* partials, Index count, Index cells) {
  constexpr int kRound = 8;  // partial Grams in flight
  for (Index first = 0; first < count; first += kRound) {
    T values[kRound][kPatchRows];
#pragma unroll
    for (int r = 0; r < kRound; ++r) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        values[r][i] =
            first + r < count && offsets[i] >= 0 ? partials[(first + r) * cells + offsets[i]] : 0;
      }
    }
#pragma unroll
    for (int r = 0; r < kRound; ++r) {
      if (first + r >= count) break;
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) sums[i] += values[r][i];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kBlock) assemble_kernel(const __grid_constant__ Plan plan) {
  plan.for_each_item(kPatches, [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const Cell patch = triangle_cell(item);
    const Index col = patch.col * kPatch + threadIdx.x % kPatch;
    const auto row = [&](int i) {
      return patch.row * kPatch + threadIdx.x / kPatch + i * (kBlock / kPatch);
    };
    Index offsets[kPatchRows];
    double sums[kPatchRows] = {};
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      offsets[i] = col <= row(i) && row(i) < term.order ? row(i) * term.pitch + col : -1;
      if (plan.goal == Goal::factors && offsets[i] >= 0) sums[i] = term.rows.line(row(i))[col];
    }
    if (plan.goal != Goal::factors) {
      const T* partials = static_cast<const T*>(plan.partials);
      add_partials(sums, offsets, partials + term.partials, term.splits, term.order * term.pitch);
      add_partials(sums, offsets, partials + term.shared_partials, term.shared_splits,
                   term.order * term.pitch);
    }

    const Storage<T> storage = plan.storage<T>(term);
    Evidence<double> evidence;
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      if (offsets[i] < 0) continue;
      const double value = term.alpha * sums[i];
      storage.matrix(row(i), col) = static_cast<T>(value);
      if (plan.goal == Goal::grams) storage.matrix(col, row(i)) = static_cast<T>(value);
      evidence.add_element(value, row(i), col);
    }
    if (plan.goal == Goal::grams || term.order <= kRegisterOrder) return;
    const double trace = block_sum(evidence.trace), squares = block_sum(evidence.squares);
    if (threadIdx.x == 0) {
      storage.patch_sums[2 * item] = static_cast<T>(trace);
      storage.patch_sums[2 * item + 1] = static_cast<T>(squares);
    }
  });
}

}  // namespace

template <class T>
void launch_grams(const Plan& plan, const Queue& queue) {
  if (plan.goal != Goal::factors) {
    with_tile<T>(plan, queue, [&](auto shape) {
      using S = decltype(shape);
      queue.launch(gram_kernel<T, S>, plan.blocks_for(kGramTiles, queue), kBlock,
                   Tile<T, S>::kSharedBytes, plan);
    });
  }
  queue.launch(assemble_kernel<T>, plan.blocks_for(kPatches, queue), kBlock, kBlockSumBytes, plan);
}

template void launch_grams<float>(const Plan&, const Queue&);
template void launch_grams<double>(const Plan&, const Queue&);

}  // namespace ctrlfast::cuda

// The staged route's plan: where each term's matrices lie, and which block does what.
//
// Only the device knows the sizes of classes, so a planning kernel numbers each entry's items of
// work (tiles, patches, bands), and the other kernels stride over those lists. A list's `width`,
// the blocks that an entry gets, is a guess from the shapes: a wrong guess costs time, never
// correctness.
#pragma once

#include "cuda/relay.cuh"
#include "cuda/terms.cuh"

namespace ctrlfast::cuda {

enum List : int {
  kGramTiles,    // split × tile of the lower triangle
  kAssembly,     // patch of the lower triangle, or row of one: see `Assembly`
  kPatches,      // patch of the lower triangle
  kBands,        // kPanel columns of a large matrix
  kUpdateTiles,  // tile of its lower triangle
  kRounds,       // gradient tiles, a list per Kind. The tiles of one list never overlap.
  kWorkLists = kRounds + kKinds,
  kMatrixCells = kWorkLists,  // These three lists number elements of storage.
  kColumnSideCells,
  kRowSideCells,
  kLists,
};

CF_SHARED Index triangle(Index side) { return side * (side + 1) / 2; }

struct Cell {
  Index row, col;
};

// The inverse of triangle(row) + col.
__device__ inline Cell triangle_cell(Index position) {
  Index row = static_cast<Index>((std::sqrt(8.0f * position + 1) - 1) / 2);
  while (triangle(row) > position) --row;
  while (triangle(row + 1) <= position) ++row;
  return {row, position - triangle(row)};
}

// Elements per row of a large matrix, after the matrix itself: see `Storage`.
CF_SHARED Index panel_cells(Index order) {
  return order > kRegisterOrder ? kPanel + round_up(4 + order / 512, 4) : 0;
}

// Who adds up a term's partial Grams.
enum class Assembly : int {
  in_factor,   // the team that factors it, as it loads them
  by_patches,  // a block per patch, with a thread per element
  by_strips,   // a block per row of a patch, with each warp taking some of the parts
};

// A class of at least d rows shares work with its source's pooled term. Its partial Grams count
// towards both, and its operator absorbs the pooled one. The pooled term keeps the other rows.
struct Planned : Term {
  Index matrix, partials;  // offsets, in elements
  Index pitch, splits;
  Index pooled;                          // the term that this class shares with, or −1
  Index shared_partials, shared_splits;  // of the classes that share with this pooled term
  Index shared_rows;                     // of those classes
  Assembly assembly;
};

// The state of the float64 redo (redo.cu).
struct Redo {
  Turns turns;
  bool wanted;  // by any entry
};

template <class T>
struct Storage {
  Dense<T> matrix;  // αG, then −A⁻¹
  // For large orders only:
  Dense<T> panel;  // order × kPanel
  T* excess;       // of each pivot
  T* diagonal;     // of αG
  T* squares;      // of each patch of αG, and after those of each tile of A⁻¹
};

struct Plan {
  Goal goal;
  Matrix matrix;
  Pass pass;
  Index batch, terms, cols;
  Index largest_order;
  Index split;           // longest run of a Gram's sum in one block
  int tile;              // side of Gram and gradient items
  bool value, gradient;  // whether they are wanted
  bool normalized;
  Index probed_length;              // a longer term that does not hold in the worst case is redone
  bool shares[2];                   // whether a source's long classes share with its pooled term
  bool one_round;                   // every gradient tile is in the first round's list
  Index factor_parts, strip_parts;  // the most parts that the factor kernel, and a patch, take
  Index shared_parts[2];            // a bound for the pooled term of a source that shares
  bool in_place;  // no Gram has several parts, so each is written where its matrix goes
  Index matrix_cells, partial_cells;  // per entry
  Index width[kWorkLists];

  Planned* planned;  // batch × terms
  Outcome* outcomes;
  Index* starts;   // batch × kLists × (terms + 1): each term's first item
  bool* any_redo;  // batch
  Redo* redo;
  void* matrices;
  void* partials;

  // Grams and Products keep their matrices in the caller's array.
  CF_SHARED bool callers_matrices() const { return goal == Goal::grams || goal == Goal::products; }
  CF_SHARED Index pitch(Index order) const {
    return callers_matrices() ? order : round_up(order, 4);
  }

  CF_SHARED Assembly assembly(Kind kind, int source, Index order, Index length) const {
    if (goal == Goal::factors || order > kRegisterOrder) return Assembly::by_patches;
    const bool with_classes = kind == kPooled && shares[source];
    const Index parts = with_classes ? shared_parts[source] : ceil_div(length, split);
    if (goal == Goal::rates && !with_classes && parts <= factor_parts) return Assembly::in_factor;
    return parts > strip_parts ? Assembly::by_strips : Assembly::by_patches;
  }

  // How many items a term adds to a work list, if it belongs there.
  CF_SHARED Index items(int list, Index order, Index length, Index rows, Assembly how) const {
    const Index bands = order > kRegisterOrder ? ceil_div(order, kPanel) : 0;
    const Index patches = triangle(ceil_div(order, kPatch));
    if (list == kGramTiles) {
      return goal == Goal::factors ? 0 : ceil_div(length, split) * triangle(ceil_div(order, tile));
    }
    if (list == kAssembly) {
      return how == Assembly::in_factor ? 0 : patches * (how == Assembly::by_strips ? kPatch : 1);
    }
    if (list == kPatches) return patches;
    if (list == kBands) return bands;
    if (list == kUpdateTiles) return triangle(bands);
    return ceil_div(rows, tile) * ceil_div(cols, tile);
  }

  __device__ Index* starts_of(Index entry, int list) const {
    return starts + (entry * kLists + list) * (terms + 1);
  }

  template <class T>
  __device__ Storage<T> storage(const Planned& term) const {
    T* first = static_cast<T*>(matrices) + term.matrix;
    T* panel = first + term.order * term.pitch;
    T* excess = panel + Index{term.order} * kPanel;
    return {
        {first, term.pitch}, {panel, kPanel}, excess, excess + term.order, excess + 2 * term.order};
  }

  // What turns a term's matrix into the operator of its gradient.
  __device__ double scale(const Term& term) const {
    return goal == Goal::products ? 1 : -term.weight * term.alpha;
  }

  // A pooled term needs the Grams of the classes that share with it, so it takes them into its
  // redo.
  __device__ bool redone(Index task) const {
    const Index pooled = planned[task].pooled;
    return outcomes[task].redo || (pooled >= 0 && outcomes[pooled].redo);
  }

  __device__ bool computed(Index task) const { return pass != Pass::redo || redone(task); }

  // Whether this pass adds the term's gradient.
  __device__ bool contributes(Index task) const {
    return pass == Pass::only || redone(task) == (pass == Pass::redo);
  }

  // Whether this pass adds the pooled term's operator to that of this class.
  __device__ bool folded(Index task) const {
    const Index pooled = planned[task].pooled;
    return pooled >= 0 && contributes(task) && contributes(pooled);
  }

  __device__ bool idle(Index entry) const { return pass == Pass::redo && !any_redo[entry]; }

  // Calls f(task, item) for this worker's items. A task is entry × terms + term.
  template <class F>
  __device__ __forceinline__ void for_each_item(int list, Worker worker, F f) const {
    for (Index slot = worker.number; slot < batch * width[list]; slot += worker.count) {
      const Index entry = slot / width[list];
      if (idle(entry)) continue;
      const Index* first = starts_of(entry, list);
      for (Index item = slot % width[list]; item < first[terms]; item += width[list]) {
        Index low = 0;
        for (Index high = terms; high - low > 1;) {
          const Index middle = (low + high) / 2;
          (first[middle] <= item ? low : high) = middle;
        }
        if (computed(entry * terms + low)) f(entry * terms + low, item - first[low]);
      }
    }
  }

  // A redo usually has no work, and idle blocks still take time, so it gets one block for each
  // multiprocessor.
  Index blocks(Index wanted, const Queue& queue) const {
    return smaller(wanted, queue.processors() * (pass == Pass::redo ? 1 : kGridBlocks));
  }

  Index blocks_for(int list, const Queue& queue) const {
    return blocks(batch * width[list], queue);
  }
};

// Calls f(row, col) for the elements of a patch that this thread owns.
template <class F>
__device__ __forceinline__ void for_each_in_patch(Cell patch, int order, F f) {
  const Index col = patch.col * kPatch + threadIdx.x % kPatch;
#pragma unroll
  for (int i = 0; i < kPatch; i += kBlock / kPatch) {
    const Index row = patch.row * kPatch + threadIdx.x / kPatch + i;
    if (row < order && col < order) f(row, col);
  }
}

}  // namespace ctrlfast::cuda

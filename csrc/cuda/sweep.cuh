// Inverts a small positive definite matrix in registers, and judges the result.
//
// Sweeping pivot p of a symmetric A: take u = column p with u[p] = −1, zero row and column p, and
// subtract u·uᵀ/A[p][p]. After every pivot the matrix is −A⁻¹, and the pivots are Cholesky's. That
// is factorisation, triangular inverse and product in one pass.
//
// A step takes two pivots for one barrier. Their columns go through shared memory with the 2 × 2
// block replaced by −I, and each thread eliminates the first from what it needs of the second.
//
// The team holds the lower blocks of A − shift·I. With shift 1, a pivot's excess over 1 keeps its
// relative accuracy for log1p, however small the input.
#pragma once

#include "common/precision.h"
#include "cuda/products.cuh"

namespace ctrlfast::cuda {

// What is being factored decides which pivots are an alarm.
enum class Matrix : int {
  gram,    // I + αG, with G positive semidefinite by construction
  moment,  // I + αS, with S from the caller
  plain,   // the caller's own matrix, with no shift
};

CF_SHARED int shift_of(Matrix matrix) { return matrix != Matrix::plain; }

// What a factorisation leaves for its verdict. Threads gather parts of it, which are then merged.
template <class T>
struct Evidence {
  T trace = 0, squares = 0, logdet = 0, smallest_excess = 0, inverse_diagonal = 0;

  __device__ void add_element(T value, Index row, Index col) {
    if (row == col) trace += value;
    if (row >= col) squares += (row == col ? value : 2 * value) * value;
  }

  __device__ void add_pivot(T excess, Matrix matrix) {
    logdet += matrix == Matrix::plain ? std::log(excess) : std::log1p(excess);
    if (matrix == Matrix::gram) smallest_excess = std::fmin(smallest_excess, excess);
  }

  __device__ void add_inverse(T diagonal) {
    inverse_diagonal = std::fmax(inverse_diagonal, diagonal);
  }

  __device__ void merge(const Evidence& other) {
    trace += other.trace;
    squares += other.squares;
    logdet += other.logdet;
    smallest_excess = std::fmin(smallest_excess, other.smallest_excess);
    add_inverse(other.inverse_diagonal);
  }

  // Afterwards every thread has the whole. `slots` has one entry per warp of the team.
  template <class S>
  __device__ void merge_team(const Team<S>& team, Evidence* slots) {
#pragma unroll
    for (int bit = kWarp / 2; bit > 0; bit /= 2) {
      const auto across = [bit](T value) { return __shfl_xor_sync(kAllLanes, value, bit); };
      merge({across(trace), across(squares), across(logdet), across(smallest_excess),
             across(inverse_diagonal)});
    }
    if constexpr (S::kThreads > kWarp) {
      if (team.thread % kWarp == 0) slots[team.thread / kWarp] = *this;
      team.sync();
      *this = slots[0];
#pragma unroll
      for (int warp = 1; warp < S::kThreads / kWarp; ++warp) merge(slots[warp]);
    }
  }

  __device__ Conditioning conditioning() const {
    return {trace, squares, smallest_excess, inverse_diagonal};
  }

  // Whether the sweep went through. A float result may still be too inaccurate: see verdict.cuh.
  __device__ bool is_sound(Matrix matrix) const {
    // A pivot that is NaN or not positive shows in the sum of logarithms.
    if (!std::isfinite(logdet)) return false;
    if (sizeof(T) == 8) return matrix != Matrix::gram || float64_holds(conditioning());
    return smallest_excess >= kPivotAlarm;
  }
};

// Pivots of a float sweep that holds lie far inside the range where the fast division is good to
// two units in the last place.
__device__ __forceinline__ float reciprocal(float value) { return __fdividef(1, value); }
__device__ __forceinline__ double reciprocal(double value) { return 1 / value; }

template <class T, class S>
struct SweepScratch {
  // A warp writes to both columns at once. An odd multiple of 64 bytes puts them in different
  // banks.
  static constexpr int kColumnBytes = (ceil_div(S::kCols, kLanes<T>) * 16 * S::kWidth) | 64;

  struct Step {
    alignas(16) T column[2][kColumnBytes / sizeof(T)];
    Packet<T, 4> pivots;  // the 2 × 2 block on the diagonal
  };
  Step step[2];  // alternating, so that one barrier per step is enough
  Evidence<T> evidence[S::kThreads / kWarp];
};

template <class T, class S>
struct Triangle : Fragment<T, S> {
  using Fragment<T, S>::at;
  using Scratch = SweepScratch<T, S>;

  // Calls f(value, row, col) for both triangles, so that they agree to the bit.
  template <class F>
  __device__ __forceinline__ void for_each_mirrored(const Team<S>& team, int order, F f) {
    this->template for_each<true>([&](T value, int i, int j) {
      const int row = team.row(i), col = team.col(j);
      if (row >= order || (j >= S::kRatio * i && col > row)) return;
      f(value, row, col);
      f(value, col, row);
    });
  }

  // Replaces G by −(shift·I + scale·G)⁻¹. Elements past `order` are ignored. The team must meet a
  // barrier before it uses `scratch` again.
  __device__ __forceinline__ Evidence<T> invert(const Team<S>& team, int order, T scale,
                                                Matrix matrix, Scratch& scratch) {
    const T shift = shift_of(matrix);
    Evidence<T> evidence;
    this->template for_each<true>([&](T& value, int i, int j) {
      const int row = team.row(i), col = team.col(j);
      const bool below = j < S::kRatio * i;  // known at compile time, unlike row > col
      value = row < order && (below || col < order) ? scale * value : 0;
      evidence.add_element(value, below ? 1 : row, below ? 0 : col);
      // An odd order sweeps one pivot of padding.
      if (!below && row == order && col == order) value = 1 - shift;
    });

    T own_excess = 0;  // of the pivot with this thread's number
#pragma unroll
    for (int block = 0; block < S::kCols; ++block) {
      const int end = smaller(order, S::kWidth * (block + 1));
#pragma unroll 1
      for (int p = S::kWidth * block; p < end; p += 2) {
        Step& step = scratch.step[p / 2 & 1];
        extract(team, block, p, step);
        team.sync();
        const Packet<T, 4> pivots = step.pivots;
        const T first = reciprocal(shift + pivots.lane[0]), multiplier = pivots.lane[2] * first;
        const T second_excess = pivots.lane[3] - multiplier * pivots.lane[2];
        subtract(team, step, first, multiplier, reciprocal(shift + second_excess));
        if (team.thread == p) own_excess = pivots.lane[0];
        if (team.thread == p + 1) own_excess = second_excess;
      }
    }

    this->template for_each<true>([&](T value, int i, int j) {
      if (j >= S::kRatio * i && team.row(i) == team.col(j) && team.row(i) < order)
        evidence.add_inverse(-value);
    });
    if (team.thread < order) evidence.add_pivot(own_excess, matrix);
    evidence.merge_team(team, scratch.evidence);
    return evidence;
  }

  // The trace and squares of A⁻¹, after `invert`.
  __device__ __forceinline__ Evidence<T> measure_inverse(const Team<S>& team, int order,
                                                         Scratch& scratch) {
    Evidence<T> inverse;
    this->template for_each<true>([&](T value, int i, int j) {
      const bool below = j < S::kRatio * i;
      if (team.row(i) < order)
        inverse.add_element(-value, below ? 1 : team.row(i), below ? 0 : team.col(j));
    });
    team.sync();
    inverse.merge_team(team, scratch.evidence);
    return inverse;
  }

 private:
  using Step = typename Scratch::Step;

  // Where element offset + Width·block of a column is kept: what a thread reads makes up whole
  // packets, and those of neighbouring threads are neighbours.
  static __device__ __forceinline__ int slot(unsigned offset, int block) {
    return (block / kLanes<T> * S::kWidth + offset % S::kWidth) * kLanes<T> + block % kLanes<T> +
           offset / S::kWidth;
  }

  // Moves rows and columns p and p + 1, in column block `block`, out of the registers.
  __device__ __forceinline__ void extract(const Team<S>& team, int block, int p, Step& step) {
    const int pivot_row = block / S::kRatio;
    const bool in_rows = (team.row(pivot_row) & ~1) == p;
    if ((team.col(block) & ~1) == p) {
      if (in_rows) {
        step.pivots.lane[2 * (team.y & 1) + (team.x & 1)] = at[pivot_row][block];
        at[pivot_row][block] = (team.y ^ team.x) & 1 ? 0 : -1;
      }
#pragma unroll
      for (int i = pivot_row; i < S::kRows; ++i) {
        step.column[team.x & 1][slot(team.y, S::kRatio * i)] = at[i][block];
        at[i][block] = 0;
      }
    }
    if (in_rows) {
#pragma unroll
      for (int j = 0; j < S::kRatio * (pivot_row + 1); ++j) {
        if (j < S::kRatio * pivot_row) step.column[team.y & 1][slot(team.x, j)] = at[pivot_row][j];
        at[pivot_row][j] = 0;
      }
    }
  }

  // Element j of a thread's part of a column, by way of its whole packet.
  static __device__ __forceinline__ T element(const T* column, int offset, int j) {
    return load_packet<T>(column + slot(offset, j - j % kLanes<T>)).lane[j % kLanes<T>];
  }

  __device__ __forceinline__ void subtract(const Team<S>& team, const Step& step, T first,
                                           T multiplier, T second) {
    T u[S::kCols], v[S::kCols];
#pragma unroll
    for (int j = 0; j < S::kCols; ++j) {
      u[j] = element(step.column[0], team.x, j);
      v[j] = element(step.column[1], team.x, j) - multiplier * u[j];
    }
    const auto down = [&](int which, int i) {
      return S::kRatio == 1 ? element(step.column[which], team.y, i)
                            : step.column[which][slot(team.y, S::kRatio * i)];
    };
#pragma unroll
    for (int i = 0; i < S::kRows; ++i) {
      const T ui = down(0, i), vi = down(1, i) - multiplier * ui;
#pragma unroll
      for (int j = 0; j < S::kRatio * (i + 1); ++j) {
        at[i][j] -= first * ui * u[j];
        at[i][j] -= second * vi * v[j];
      }
    }
  }
};

}  // namespace ctrlfast::cuda

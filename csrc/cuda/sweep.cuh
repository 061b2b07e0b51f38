// Inverts a small positive definite matrix in registers, and judges the result.
//
// Sweeping pivot p of a symmetric A: take v = column p with v[p] = −1, zero row and column p, and
// subtract v·vᵀ/A[p][p]. After every pivot the matrix is −A⁻¹, and the pivots are Cholesky's. That
// is factorisation, triangular inverse and product in one pass, with one barrier per pivot.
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

  // Whether a result of type T stands. `strict` asks a float result to hold the contract.
  __device__ bool holds(Matrix matrix, double alpha, bool strict) const {
    // A pivot that is NaN or not positive shows in the sum of logarithms.
    if (!std::isfinite(logdet)) return false;
    const Conditioning conditioning{trace, squares, smallest_excess, inverse_diagonal};
    if (sizeof(T) == 8) return matrix != Matrix::gram || wide_holds(conditioning);
    if (!strict) return smallest_excess >= kPivotAlarm;
    constexpr double kLargestAlpha = 1e30;  // float kernels scale by α in float
    return alpha < kLargestAlpha && alpha * kLargestAlpha > 1 && narrow_holds(conditioning, alpha);
  }
};

// Pivots of a float sweep that holds lie far inside the range where the fast division is good to
// two units in the last place.
__device__ __forceinline__ float reciprocal(float value) { return __fdividef(1, value); }
__device__ __forceinline__ double reciprocal(double value) { return 1 / value; }

template <class T, class S>
struct alignas(16) SweepScratch {
  T vector[2][S::kOrder];  // v, alternating, so that one barrier per pivot is enough
  T excess[S::kOrder];
  Evidence<T> evidence[S::kThreads / kWarp];
};

template <class T, class S>
struct Triangle : Fragment<T, S> {
  using Fragment<T, S>::at;

  // Calls f(value, row, col) for the elements held, including those past the order.
  template <class F>
  __device__ __forceinline__ void for_each_held(const Team<S>& team, F f) {
    this->template for_each<true>(
        [&](T& value, int i, int j) { f(value, team.row(i), team.col(j)); });
  }

  // Calls f(value, row, col) for both triangles, so that they agree to the bit.
  template <class F>
  __device__ __forceinline__ void for_each_mirrored(const Team<S>& team, int order, F f) {
    for_each_held(team, [&](T value, int row, int col) {
      if (row >= order || col > row) return;
      f(value, row, col);
      if (col < row) f(value, col, row);
    });
  }

  // Replaces A − shift·I by −A⁻¹. Elements past `order` must be zero. The team must meet a barrier
  // before it uses `scratch` again.
  __device__ __forceinline__ Evidence<T> invert(const Team<S>& team, int order, Matrix matrix,
                                                SweepScratch<T, S>& scratch) {
    Evidence<T> evidence;
    for_each_held(team, [&](T value, int row, int col) { evidence.add_element(value, row, col); });
    const T shift = shift_of(matrix);
#pragma unroll
    for (int block = 0; block < S::kCols; ++block) {
      const int end = smaller(order, S::kWidth * (block + 1));
#pragma unroll 1
      for (int p = S::kWidth * block; p < end; ++p) {
        T* v = scratch.vector[p & 1];
        extract(team, block, p, v, scratch.excess[p]);
        team.sync();
        subtract(team, v, reciprocal(shift + scratch.excess[p]));
      }
    }
    for_each_held(team, [&](T value, int row, int col) {
      if (row == col) evidence.add_inverse(-value);
    });
    if (team.thread < order) evidence.add_pivot(scratch.excess[team.thread], matrix);
    evidence.merge_team(team, scratch.evidence);
    return evidence;
  }

 private:
  // Where v[offset + Width·block] is kept: a thread's columns make up whole packets, and those of
  // neighbouring threads are neighbours.
  static __device__ __forceinline__ int slot(unsigned offset, int block) {
    return (block / kLanes<T> * S::kWidth + offset % S::kWidth) * kLanes<T> + block % kLanes<T> +
           offset / S::kWidth;
  }

  // Moves row and column p, which lies in column block `block`, from the registers to v.
  __device__ __forceinline__ void extract(const Team<S>& team, int block, int p, T* v, T& excess) {
    const int pivot_row = block / S::kRatio;
    const bool in_row = team.row(pivot_row) == p;
    if (team.col(block) == p) {
      if (in_row) {
        excess = at[pivot_row][block];
        at[pivot_row][block] = -1;
      }
#pragma unroll
      for (int i = pivot_row; i < S::kRows; ++i) {
        v[slot(team.y, S::kRatio * i)] = at[i][block];
        at[i][block] = 0;
      }
    }
    if (in_row) {
#pragma unroll
      for (int j = 0; j < S::kRatio * (pivot_row + 1); ++j) {
        if (j < S::kRatio * pivot_row) v[slot(team.x, j)] = at[pivot_row][j];
        at[pivot_row][j] = 0;
      }
    }
  }

  __device__ __forceinline__ void subtract(const Team<S>& team, const T* v, T inverse_pivot) {
    constexpr int kPackets = S::kCols / kLanes<T>;
    Packet<T> cols[kPackets], rows[kPackets];
#pragma unroll
    for (int q = 0; q < kPackets; ++q) {
      cols[q] = load_packet<T>(v + slot(team.x, q * kLanes<T>));
      if constexpr (S::kRatio == 1) rows[q] = load_packet<T>(v + slot(team.y, q * kLanes<T>));
    }
#pragma unroll
    for (int i = 0; i < S::kRows; ++i) {
      const T factor = inverse_pivot * (S::kRatio == 1 ? rows[i / kLanes<T>].lane[i % kLanes<T>]
                                                       : v[slot(team.y, S::kRatio * i)]);
#pragma unroll
      for (int j = 0; j < S::kRatio * (i + 1); ++j) {
        at[i][j] -= factor * cols[j / kLanes<T>].lane[j % kLanes<T>];
      }
    }
  }
};

}  // namespace ctrlfast::cuda

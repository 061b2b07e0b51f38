// Many tiny terms at once. Every number of the scalar algorithm becomes a vector whose lane t
// belongs to term t, so no lane idles on a short row and the pivots' latency is shared.
//
// With X the term's m × l side: M = αXXᵀ, the sweep of sweep.h one pivot at a time, then (I +
// M)⁻¹X.
#pragma once

#include "common/precision.h"
#include "cpu/simd/vector.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

// A matrix of vectors.
template <class T>
struct LaneMatrix {
  Vector<T>* data;
  Index rows, cols, row_stride, col_stride;

  Vector<T>& operator()(Index i, Index j) const { return data[i * row_stride + j * col_stride]; }
  LaneMatrix transposed() const { return {data, cols, rows, col_stride, row_stride}; }
};

// C ← scale·AB, on or below the diagonal if `lower`. A tile at an edge repeats the last row or
// column.
template <class T>
CF_OUTLINE void lane_product(const LaneMatrix<T> a, const LaneMatrix<T> b, const LaneMatrix<T> c,
                             Vector<T> scale, bool lower) {
  for (Index j = 0; j < c.cols; j += kDotCols) {
    for (Index i = lower ? j : 0; i < c.rows; i += kDotRows) {
      const Vector<T>*left[kDotRows], *right[kDotCols];
      CF_UNROLL
      for (int r = 0; r < kDotRows; ++r) left[r] = &a(least(i + r, c.rows - 1), 0);
      CF_UNROLL
      for (int s = 0; s < kDotCols; ++s) right[s] = &b(0, least(j + s, c.cols - 1));
      for (Index from = 0; from < a.cols; from += kSumBlock) {
        Vector<T> sums[kDotRows][kDotCols] = {};
        const Index to = least(a.cols, from + kSumBlock);
        Index k = from;
        do {
          CF_UNROLL
          for (int r = 0; r < kDotRows; ++r) {
            CF_UNROLL
            for (int s = 0; s < kDotCols; ++s) {
              sums[r][s] += left[r][k * a.col_stride] * right[s][k * b.row_stride];
            }
          }
        } while (++k < to);
        Vector<T>* row = &c(i, j);
        CF_UNROLL
        for (int r = 0; r < kDotRows; ++r) {
          if (i + r >= c.rows) break;
          Vector<T>* at = next_row(row, c.row_stride);
          CF_UNROLL
          for (int s = 0; s < kDotCols; ++s) {
            if (j + s >= c.cols) break;
            Vector<T>& out = *next_row(at, c.col_stride);
            out = from > 0 ? out + sums[r][s] * scale : sums[r][s] * scale;
          }
        }
      }
    }
  }
}

// Turns the lower triangle of M into that of −(I + M)⁻¹.
template <class T>
CF_INLINE void lane_sweep(Vector<T>* a, Index m, T* excess) {
  for (Index k = 0; k < m; ++k) {
    Vector<T> column[kLaneOrder];
    for (Index i = 0; i < m; ++i) {
      Vector<T>& entry = i < k ? a[k * m + i] : a[i * m + k];
      column[i] = entry;
      entry = Vector<T>{};
    }
    write(excess + k * kLanes<T>, column[k]);
    const Vector<T> inverse = 1 / (1 + column[k]);
    column[k] = Vector<T>{} - 1;
    for (Index i = 0; i < m; ++i) {
      const Vector<T> scaled = column[i] * inverse;
      for (Index j = 0; j <= i; ++j) a[i * m + j] -= scaled * column[j];
    }
  }
}

template <class T>
void lane_terms(const LaneTerms<T>& job) {
  constexpr int W = kLanes<T>;
  const Index n = job.n, d = job.d, m = least(n, d), ld = job.ld;
  Vector<T>* const work = reinterpret_cast<Vector<T>*>(job.work);
  for (Index i = 0; i < n * d; i += W) copy_transposed(job.entries + i, ld, job.work + i * W, W);
  const LaneMatrix<T> z{work, n, d, d, 1}, a{work + 2 * ld, m, m, m, 1};
  const LaneMatrix<T> x = n < d ? z : z.transposed();
  lane_product(x, x.transposed(), a, Vector<T>{} + job.alpha, true);

  Vector<T> trace{}, squares{}, largest{};
  for (Index i = 0; i < m; ++i) {
    Vector<T> below{};
    for (Index j = 0; j < i; ++j) below += a(i, j) * a(i, j);
    trace += a(i, i);
    squares += below + below + a(i, i) * a(i, i);
  }
  lane_sweep(a.data, m, job.excess);
  for (Index i = 0; i < m; ++i) {
    for (Index j = 0; j < i; ++j) a(j, i) = a(i, j);
    largest = largest > -a(i, i) ? largest : -a(i, i);
  }
  write(job.trace, trace);
  write(job.squares, squares);
  write(job.inverse_diagonal, largest);
  if (!job.scale) return;

  LaneMatrix<T> gradient = x;
  gradient.data = work + ld;
  lane_product(a, x, gradient, -read(job.scale), false);
  for (Index i = 0; i < n * d; i += W)
    copy_transposed(job.work + (ld + i) * W, W, job.entries + i, ld);
}

}  // namespace
}  // namespace ctrlfast::cpu

// Many tiny terms at once. Every number of the scalar algorithm becomes a vector whose lane t
// belongs to term t, so no lane idles on a short row and the pivots' latency is shared.
//
// With X the term's m × l side: M = αXXᵀ, the sweep of sweep.h one pivot at a time, then (I +
// M)⁻¹X.
#pragma once

#include "common/precision.h"
#include "cpu/simd/normalize.h"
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
          Vector<T> factors[kDotCols];
          CF_UNROLL
          for (int s = 0; s < kDotCols; ++s) factors[s] = in_register(right[s][k * b.row_stride]);
          CF_UNROLL
          for (int r = 0; r < kDotRows; ++r) {
            const Vector<T> entry = in_register(left[r][k * a.col_stride]);
            CF_UNROLL
            for (int s = 0; s < kDotCols; ++s) sums[r][s] += entry * factors[s];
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

// Moves row and column k of a lower triangle into `line`, and leaves zeros.
template <class V>
CF_INLINE void take_line(V* a, Index m, Index k, V* line) {
  for (Index i = 0; i < m; ++i) {
    V& entry = i < k ? a[k * m + i] : a[i * m + k];
    line[i] = entry;
    entry = V{};
  }
}

// Turns the lower triangle of M into that of −(I + M)⁻¹. Stores limit it, so a pass takes two
// pivots.
template <class V>
CF_INLINE void lane_sweep(V* a, Index m, V* excess) {
  static_assert(kLaneOrder <= kSmallClassRows);
  V p[kSmallClassRows], q[kSmallClassRows];
  for (Index k = 0; k < m; k += 2) {
    take_line(a, m, k, p);
    excess[k] = p[k];
    const V p_inverse = 1 / (1 + p[k]);
    p[k] = V{} - 1;
    if (k + 1 == m) {
      for (Index i = 0; i < m; ++i) {
        const V scaled = p[i] * p_inverse;
        for (Index j = 0; j <= i; ++j) a[i * m + j] -= scaled * p[j];
      }
      return;
    }
    // The second line takes the first pivot's update here, and so must not take it below.
    take_line(a, m, k + 1, q);
    const V coupling = p[k + 1] * p_inverse;
    for (Index i = 0; i < m; ++i) q[i] -= coupling * p[i];
    p[k + 1] = V{};
    excess[k + 1] = q[k + 1];
    const V q_inverse = 1 / (1 + q[k + 1]);
    q[k + 1] = V{} - 1;
    for (Index i = 0; i < m; ++i) {
      const V p_scaled = p[i] * p_inverse, q_scaled = q[i] * q_inverse;
      V* row = a + i * m;
      for (Index j = 0; j <= i; ++j) row[j] = row[j] - p_scaled * p[j] - q_scaled * q[j];
    }
  }
}

// Turns the lower triangle of M into all of −(I + M)⁻¹.
template <class V, class T>
CF_INLINE void lane_invert(V* a, Index m, V* excess, LaneSums<T>& sums) {
  const auto keep = [](T* to, V v) { __builtin_memcpy(to, &v, sizeof v); };
  V trace{}, squares{};
  for (Index i = 0; i < m; ++i) {
    const V* row = a + i * m;
    V below{};
    for (Index j = 0; j < i; ++j) below += row[j] * row[j];
    trace += row[i];
    squares += below + below + row[i] * row[i];
  }
  keep(sums.trace, trace), keep(sums.squares, squares);

  lane_sweep(a, m, excess);
  V smallest{}, largest{};
  trace = squares = V{};
  for (Index i = 0; i < m; ++i) {
    const V* row = a + i * m;
    V below{};
    for (Index j = 0; j < i; ++j) below += row[j] * row[j], a[j * m + i] = row[j];
    trace -= row[i];
    squares += below + below + row[i] * row[i];
    largest = largest > -row[i] ? largest : -row[i];
    // A NaN spreads to every later pivot, and the last one has the last word.
    smallest = smallest < excess[i] ? smallest : excess[i];
  }
  keep(sums.inverse_trace, trace), keep(sums.inverse_squares, squares);
  keep(sums.inverse_diagonal, largest), keep(sums.smallest_excess, smallest);
}

// Few classes would leave most of a 64-byte vector idle, and half of one stores twice as fast.
template <class T>
constexpr int kInverseLanes = least(kLanes<T>, 8);

template <class T>
void lane_inverses(const LaneInverses<T>& job) {
  using V = typename VectorOf<T, kInverseLanes<T>>::type;
  V excess[kSmallClassRows];
  lane_invert(reinterpret_cast<V*>(job.matrices), job.order, excess, *job.sums);
}

// Normalises n packed rows, and keeps their inverse norms. A row whose squares may have overflowed
// becomes NaN, so that its term is done again by other means.
template <class T>
CF_OUTLINE void lane_normalize(Vector<T>* row, Index n, Index d, Vector<T>* inverses) {
  using V = Vector<T>;
  for (Index i = 0; i < n; ++i, row += d) {
    V even{}, odd = d % 2 ? row[d - 1] * row[d - 1] : V{};
    for (Index j = 0; j + 1 < d; j += 2) even += row[j] * row[j], odd += row[j + 1] * row[j + 1];
    const V squares = even + odd;
    V inverse =
        squares < T(kLargestSquares) ? 1 / square_root<T>(squares) : V{} + T(__builtin_nan(""));
    inverse = squares < T(kLeastNorm * kLeastNorm) ? V{} + T(kLargestInverseNorm) : inverse;
    for (Index j = 0; j < d; ++j) row[j] *= inverse;
    inverses[i] = inverse;
  }
}

// Takes the gradient `g` at the unit rows `u` to the raw rows.
template <class T>
CF_OUTLINE void lane_project(const Vector<T>* u, Vector<T>* g, Index n, Index d,
                             const Vector<T>* inverses) {
  using V = Vector<T>;
  for (Index i = 0; i < n; ++i, u += d, g += d) {
    V even{}, odd = d % 2 ? u[d - 1] * g[d - 1] : V{};
    for (Index j = 0; j + 1 < d; j += 2) even += u[j] * g[j], odd += u[j + 1] * g[j + 1];
    const V inverse = inverses[i], along = inverse == T(kLargestInverseNorm) ? V{} : even + odd;
    for (Index j = 0; j < d; ++j) g[j] = (g[j] - along * u[j]) * inverse;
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
  Vector<T>* const inverse_norms = a.data + m * m;
  if (job.normalize) lane_normalize<T>(work, n, d, inverse_norms);
  lane_product(x, x.transposed(), a, read(job.alpha), true);

  lane_invert(a.data, m, reinterpret_cast<Vector<T>*>(job.excess), *job.sums);
  if (!job.scale) return;

  LaneMatrix<T> gradient = x;
  gradient.data = work + ld;
  lane_product(a, x, gradient, -read(job.scale), false);
  if (job.normalize) lane_project<T>(work, gradient.data, n, d, inverse_norms);
  for (Index i = 0; i < n * d; i += W)
    copy_transposed(job.work + (ld + i) * W, W, job.entries + i, ld);
}

}  // namespace
}  // namespace ctrlfast::cpu

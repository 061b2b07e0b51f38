// Row norms, and the chain rule through uᵢ = zᵢ/rᵢ with rᵢ = max(‖zᵢ‖, kLeastNorm).
//
// Both kernels take a batch of rows through one step at a time: the rows' addresses, their dot
// products, and then the roots or the updates. No step then waits for a long chain of latencies.
#pragma once

#include "common/precision.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"

namespace ctrlfast::cpu {
namespace {

// Below this, a sum of squares has not overflowed in float, and its inverse root is far from zero.
constexpr double kLargestSquares = 1e36;

constexpr Index kRowBatch = 64;

// The addresses of `count` ≤ kRowBatch rows. The last is repeated, up to a vector's worth.
template <class T>
CF_INLINE void locate(const Rows& rows, Index first, Index count, T** at) {
  T* const data = static_cast<T*>(const_cast<void*>(rows.data));
  for (Index i = 0; i < count; ++i) at[i] = data + row_offset(rows, first + i);
  for (Index i = count; i % kLanes<T>; ++i) at[i] = at[count - 1];
}

// dots[i] ← x[i]·y[i], for rows as `locate` gives them. No memory past `cols` is touched.
template <class T>
CF_INLINE void batch_dots(T* const* x, T* const* y, Index count, Index cols, T* dots) {
  // Several rows share a loop over the columns, which on short rows costs as much as its
  // arithmetic.
  constexpr int W = kLanes<T>, R = least(W, 4);
  const Index whole_cols = cols / W * W, left = cols - whole_cols;
  for (Index first = 0; first < count; first += W) {
    Vector<T> totals[W];
    CF_UNROLL
    for (int top = 0; top < W; top += R) {
      T *const *a = x + first + top, *const *b = y + first + top;
      Vector<T>* const total = totals + top;
      CF_UNROLL
      for (int r = 0; r < R; ++r) {
        total[r] = left ? read_first(a[r] + whole_cols, left) * read_first(b[r] + whole_cols, left)
                        : Vector<T>{};
      }
      // Long rows are summed in blocks, so that the error does not grow with their length.
      Index j = 0;
      for (; __builtin_expect(whole_cols - j > kSumBlock * W, 0);) {
        Vector<T> parts[R] = {};
        for (const Index end = j + kSumBlock * W; j < end; j += W) {
          CF_UNROLL
          for (int r = 0; r < R; ++r) parts[r] += read(a[r] + j) * read(b[r] + j);
        }
        CF_UNROLL
        for (int r = 0; r < R; ++r) total[r] += parts[r];
      }
      for (; j < whole_cols; j += W) {
        CF_UNROLL
        for (int r = 0; r < R; ++r) total[r] += read(a[r] + j) * read(b[r] + j);
      }
    }
    write(dots + first, sums<T>(totals));
  }
}

// 1/‖x‖ for a row whose squares may overflow. It is NaN unless the row is finite.
template <class T>
CF_OUTLINE double inverse_of_large_norm(const T* x, Index cols) {
  double largest = 0, squares = 0;
  for (Index j = 0; j < cols; ++j) largest = __builtin_fmax(largest, __builtin_fabs(x[j]));
  for (Index j = 0; j < cols; ++j) squares += (x[j] / largest) * (x[j] / largest);
  return 1 / __builtin_sqrt(squares) / largest;
}

template <class T>
void inverse_norms(const Rows& given, Index cols, double* inverses) {
  constexpr int W = kLanes<T>;
  constexpr T kLeastSquares = kLeastNorm * kLeastNorm, kMostSquares = kLargestSquares;
  const Rows rows = given;
  for (Index first = 0; first < rows.count; first += kRowBatch, inverses += kRowBatch) {
    const Index count = least(kRowBatch, rows.count - first);
    T *z[kRowBatch], squares[kRowBatch], found[kRowBatch];
    locate(rows, first, count, z);
    batch_dots(z, z, count, cols, squares);
    Mask<T> usual = lanes_below<T>(W);
    for (Index i = 0; i < count; i += W) {
      const Vector<T> v = read(squares + i);
      usual &= v >= kLeastSquares && v < kMostSquares;
      write(found + i, 1 / square_root<T>(v));
    }
    for (Index i = 0; i < count; ++i) inverses[i] = found[i];
    if (all<T>(usual)) continue;
    for (Index i = 0; i < count; ++i) {
      if (squares[i] < kLeastSquares) inverses[i] = kLargestInverseNorm;
      if (!(squares[i] < kMostSquares)) inverses[i] = inverse_of_large_norm(z[i], cols);
    }
  }
}

template <class T>
void project(const T* units, Index ld, Index cols, const double* inverse_norms, const Rows& given) {
  constexpr int W = kLanes<T>;
  const Rows out = given, unit_rows{units, given.dtype, ld};
  for (Index first = 0; first < out.count; first += kRowBatch) {
    note_row(first, cols);
    const Index count = least(kRowBatch, out.count - first);
    T *g[kRowBatch], *u[kRowBatch], along[kRowBatch], scales[kRowBatch];
    locate(out, first, count, g);
    locate(unit_rows, first, count, u);
    batch_dots(g, u, count, cols, along);
    for (Index i = 0; i < count; ++i) {
      scales[i] = static_cast<T>(inverse_norms[row_number(out, first + i)]);
      along[i] = scales[i] == T(kLargestInverseNorm) ? 0 : along[i];
    }
    for (Index i = 0; i < count; ++i) {
      T* const to = g[i];
      const T *const from = u[i], a = along[i], scale = scales[i];
      if (cols < W) {
        for (Index j = 0; j < cols; ++j) to[j] = (to[j] - from[j] * a) * scale;
        continue;
      }
      // The last vector may overlap the one before it, so it is computed before any is written.
      const auto updated = [&](Index j) { return (read(to + j) - read(from + j) * a) * scale; };
      const Vector<T> last = updated(cols - W);
      for (Index j = 0; j < cols - W; j += W) write(to + j, updated(j));
      write(to + cols - W, last);
    }
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

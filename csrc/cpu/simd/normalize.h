// Row norms, and the chain rule through uᵢ = zᵢ/rᵢ with rᵢ = max(‖zᵢ‖, kLeastNorm).
//
// Both kernels need a dot product for each row. They take as many rows at once as a vector has
// lanes, so that the sums across lanes, the roots and the divisions are shared. A group that is
// short of rows repeats its last one.
#pragma once

#include "common/precision.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"

namespace ctrlfast::cpu {
namespace {

// Below this, a sum of squares has not overflowed in float, and its inverse root is far from zero.
constexpr double kLargestSquares = 1e36;

// Rows that share one loop over the columns. On short rows a loop costs as much as its arithmetic.
template <class T>
constexpr int kRowsPerLoop = least(kLanes<T>, 4);

// The lanes of dots[r] add up to x[r]·y[r]. No memory past `cols` is touched.
template <class T, int R>
CF_INLINE void dot_lanes(const T* const (&x)[R], const T* const (&y)[R], Index cols,
                         Vector<T>* dots) {
  constexpr int W = kLanes<T>;
  const Index whole_cols = cols / W * W;
  Vector<T> totals[R] = {};
  for (Index j = 0; j < whole_cols;) {
    Vector<T> parts[R] = {};
    const Index end = least(whole_cols, j + kSumBlock * W);
    do {
      CF_UNROLL
      for (int r = 0; r < R; ++r) parts[r] += read(x[r] + j) * read(y[r] + j);
    } while ((j += W) < end);
    CF_UNROLL
    for (int r = 0; r < R; ++r) totals[r] += parts[r];
  }
  if (const Index left = cols - whole_cols) {
    CF_UNROLL
    for (int r = 0; r < R; ++r) {
      totals[r] += read_first(x[r] + whole_cols, left) * read_first(y[r] + whole_cols, left);
    }
  }
  CF_UNROLL
  for (int r = 0; r < R; ++r) dots[r] = totals[r];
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
  constexpr int W = kLanes<T>, R = kRowsPerLoop<T>;
  constexpr T kLeastSquares = kLeastNorm * kLeastNorm, kMostSquares = kLargestSquares;
  const Rows rows = given;
  const auto row = [&](Index i) {
    return static_cast<const T*>(rows.data) + row_offset(rows, least(i, rows.count - 1));
  };
  for (Index first = 0; first < rows.count; first += W) {
    Vector<T> dots[W];
    CF_UNROLL
    for (int top = 0; top < W; top += R) {
      const T* x[R];
      CF_UNROLL
      for (int r = 0; r < R; ++r) x[r] = row(first + top + r);
      dot_lanes(x, x, cols, dots + top);
    }
    const Vector<T> squares = sums<T>(dots), inverse = 1 / square_root<T>(squares);
    if (first + W <= rows.count && all<T>(squares >= kLeastSquares && squares < kMostSquares)) {
      const auto doubles = __builtin_convertvector(inverse, typename VectorOf<double, W>::type);
      __builtin_memcpy(inverses + first, &doubles, sizeof doubles);
      continue;
    }
    for (Index i = first; i < least(first + W, rows.count); ++i) {
      inverses[i] = squares[i - first] < kLeastSquares  ? kLargestInverseNorm
                    : squares[i - first] < kMostSquares ? inverse[i - first]
                                                        : inverse_of_large_norm(row(i), cols);
    }
  }
}

template <class T>
void project(const T* units, Index ld, Index cols, const double* inverse_norms, const Rows& given) {
  constexpr int R = kRowsPerLoop<T>, W = kLanes<T>;
  const Rows out = given;
  const Index whole_cols = cols / W * W, left = cols - whole_cols;
  for (Index first = 0; first < out.count; first += W) {
    note_row(first, cols);
    const T* u[W / R][R];
    T* g[W / R][R];
    T scales[W], along[W];
    Vector<T> dots[W];
    CF_UNROLL
    for (int part = 0; part < W / R; ++part) {
      CF_UNROLL
      for (int r = 0; r < R; ++r) {
        const Index i = least(first + part * R + r, out.count - 1), number = row_number(out, i);
        u[part][r] = units + i * ld;
        g[part][r] = static_cast<T*>(const_cast<void*>(out.data)) + number * out.row_stride;
        scales[part * R + r] = static_cast<T>(inverse_norms[number]);
      }
      dot_lanes<T, R>(g[part], u[part], cols, dots + part * R);
    }
    write(along, read(scales) == T(kLargestInverseNorm) ? Vector<T>{} : sums<T>(dots));
    for (int part = 0; part < W / R && first + part * R < out.count; ++part) {
      Vector<T> a[R], s[R];
      const T* from[R];
      T* to[R];
      CF_UNROLL
      for (int r = 0; r < R; ++r) {
        a[r] = along[part * R + r] - Vector<T>{}, s[r] = scales[part * R + r] - Vector<T>{};
        from[r] = u[part][r], to[r] = g[part][r];
      }
      // All the rows are read before any is written, since the last may be there twice.
      const auto update = [&](Index j, auto get, auto put) __attribute__((always_inline)) {
        Vector<T> result[R];
        CF_UNROLL
        for (int r = 0; r < R; ++r) result[r] = (get(to[r] + j) - read(from[r] + j) * a[r]) * s[r];
        CF_UNROLL
        for (int r = 0; r < R; ++r) put(to[r] + j, result[r]);
      };
      for (Index j = 0; j < whole_cols; j += W) {
        update(j, [](const T* at) { return read(at); }, [](T* at, Vector<T> v) { write(at, v); });
      }
      if (left == 0) continue;
      update(
          whole_cols, [&](const T* at) { return read_first(at, left); },
          [&](T* at, Vector<T> v) { write_first(at, v, left); });
    }
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

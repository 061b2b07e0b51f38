// Row norms, and the chain rule through uᵢ = zᵢ/rᵢ with rᵢ = max(‖zᵢ‖, kLeastNorm).
//
// Both kernels need a dot product for each row. They take as many rows at once as a vector has
// lanes, so that the sums across lanes, the roots and the divisions are shared.
#pragma once

#include "common/precision.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"

namespace ctrlfast::cpu {
namespace {

// Below this, a sum of squares has not overflowed in float, and its inverse root is far from zero.
constexpr double kLargestSquares = 1e36;

// A vector whose lanes add up to x·y. No memory past `cols` is touched.
template <class T>
CF_INLINE Vector<T> dot_lanes(const T* x, const T* y, Index cols) {
  constexpr int W = kLanes<T>;
  Vector<T> total{};
  Index j = 0;
  while (j + 4 * W <= cols) {
    Vector<T> parts[4] = {};
    for (const Index end = least(cols, j + kSumBlock * 4 * W); j + 4 * W <= end; j += 4 * W) {
      CF_UNROLL
      for (int p = 0; p < 4; ++p) parts[p] += read(x + j + p * W) * read(y + j + p * W);
    }
    total += (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
  for (; j + W <= cols; j += W) total += read(x + j) * read(y + j);
  if (j < cols) total += read_first(x + j, cols - j) * read_first(y + j, cols - j);
  return total;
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
  const Rows rows = given;
  const T* const data = static_cast<const T*>(rows.data);
  for (Index first = 0; first < rows.count; first += W) {
    note_row(first, cols);
    const Index count = least(W, rows.count - first);
    Vector<T> dots[W];
    for (Index r = 0; r < count; ++r) {
      const T* row = data + row_offset(rows, first + r);
      dots[r] = dot_lanes(row, row, cols);
    }
    for (Index r = count; r < W; ++r) dots[r] = dots[0];
    const Vector<T> squares = sums<T>(dots), inverse = 1 / square_root<T>(squares);
    for (Index r = 0; r < count; ++r) {
      inverses[first + r] = inverse[r];
      if (squares[r] < static_cast<T>(kLeastNorm * kLeastNorm)) {
        inverses[first + r] = kLargestInverseNorm;
      } else if (!(squares[r] < static_cast<T>(kLargestSquares))) {
        inverses[first + r] = inverse_of_large_norm(data + row_offset(rows, first + r), cols);
      }
    }
  }
}

template <class T>
void project(const T* units, Index ld, Index cols, const double* inverse_norms, const Rows& given) {
  constexpr int W = kLanes<T>;
  const Rows out = given;
  for (Index first = 0; first < out.count; first += W, units += W * ld) {
    note_row(first, cols);
    const Index count = least(W, out.count - first);
    Vector<T> dots[W];
    T* gradients[W];
    for (Index r = 0; r < count; ++r) {
      gradients[r] = static_cast<T*>(const_cast<void*>(out.data)) + row_offset(out, first + r);
      dots[r] = dot_lanes(gradients[r], units + r * ld, cols);
    }
    for (Index r = count; r < W; ++r) dots[r] = dots[0];
    T radial[W];
    write(radial, sums<T>(dots));
    for (Index r = 0; r < count; ++r) {
      const double inverse = inverse_norms[row_number(out, first + r)];
      const T scale = static_cast<T>(inverse);
      const T along = inverse == kLargestInverseNorm ? 0 : radial[r];
      const T* u = units + r * ld;
      T* g = gradients[r];
      Index j = 0;
      for (; j + W <= cols; j += W) write(g + j, (read(g + j) - read(u + j) * along) * scale);
      if (j == cols) continue;
      write_first(g + j, (read_first(g + j, cols - j) - read(u + j) * along) * scale, cols - j);
    }
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

// The arithmetic of the CPU backend, as a table of functions. simd/ is compiled once per
// instruction set to fill it, and the rest of cpu/ is compiled once and decides what to call.
//
// A "panel" is a row-major scratch matrix whose rows are zero-padded to whole vectors. Kernels
// read, and ignore, up to three rows past a panel's last.
#pragma once

#include "common/problem.h"

namespace ctrlfast::cpu {

// Some rows of one matrix: index[first + i], or first + i where there is no index.
struct Rows {
  const void* data = nullptr;
  Dtype dtype = Dtype::f32;
  Index row_stride = 0, col_stride = 1;
  const std::int32_t* index = nullptr;
  Index first = 0, count = 0;
  // In an array too large for the cache: the end of the rows, or of the index, that will be read
  // next. Else 0.
  Index cold_end = 0;
  // If the rows are normalised: what `load` multiplies each row of the whole matrix by.
  const double* inverse_norms = nullptr;
};

// Which row of the matrix is the i-th of `rows`. It is static so that no copy built for one
// instruction set serves another.
static inline Index row_number(const Rows& rows, Index i) {
  return rows.index ? rows.index[rows.first + i] : rows.first + i;
}

// The inverse norm of a row that is shorter than kLeastNorm. Its gradient is not projected.
constexpr double kLargestInverseNorm = 1 / kLeastNorm;

// Rows to bring into the cache, a little at a time, while a product is made.
struct Upcoming {
  Rows rows;
  Index element_bytes, cols;
};

// C ← scale·AB, or C += scale·AB. Row i of C is at c + (c_index ? c_index[i] : i)·ldc.
template <class T>
struct Product {
  Index rows, cols, depth;
  const T* a;
  Index lda;
  const T* b;  // a panel
  Index ldb;
  T* c;
  Index ldc;
  bool accumulate = false;
  T scale = 1;
  bool a_transposed = false;
  // If not negative: C starts at this row of a symmetric matrix, and vectors that lie wholly above
  // the diagonal are skipped.
  Index lower_from = -1;
  const std::int32_t* c_index = nullptr;
  bool cold_c = false;  // C is not in the cache
  const Upcoming* upcoming = nullptr;
  // Stands for `c` where T is double and C is float. The depth is then at most kProductDepth, so
  // that no partial sum is rounded.
  float* float_c = nullptr;
};

struct Norms {
  double trace, squares;
};

// What precision.h asks about a matrix, for each lane.
template <class T>
struct alignas(64) LaneSums {
  using Numbers = T[64 / sizeof(T)];
  Numbers trace, squares, smallest_excess, inverse_diagonal, inverse_trace, inverse_squares;
};

// `lanes` terms of one shape.
template <class T>
struct LaneTerms {
  Index n, d;
  T* entries;  // a row per term: its n·d numbers, and afterwards those of scale·(its gradient)/α
  Index ld;
  T* work;  // 2·ld + min(n, d)² + n vectors
  bool normalize;
  const T* alpha;
  const T* scale;  // null if no gradient is wanted
  T* excess;       // a vector per pivot
  LaneSums<T>* sums;
};

// `inverse_lanes` symmetric matrices M, interleaved.
template <class T>
struct LaneInverses {
  Index order;  // at most kSmallClassRows
  T* matrices;  // order² vectors: the lower triangle of M, and afterwards all of −(I + M)⁻¹
  LaneSums<T>* sums;
};

struct AdamStep {
  double rate;               // over 1 − β₁ᵗ
  double second_correction;  // 1/√(1 − β₂ᵗ)
};

template <class T>
struct Kernels {
  Index lanes, inverse_lanes;

  // panel ← columns [col, col + cols) of `rows`, row i times scales[i] if there are scales.
  void (*load)(const Rows& rows, Index col, Index cols, const double* scales, T* panel, Index ld);
  // Rows of `out`, float or double ← (or +=) scale·panel.
  void (*store)(const T* panel, Index ld, Index cols, T scale, bool accumulate, const Rows& out);
  // y ← keep·y + scale·x over whole vectors. With keep = 0, y is not read.
  void (*combine)(Index size, T keep, T* y, T scale, const T* x);
  // dots[i] ← xᵢ·yᵢ for the rows of two panels.
  void (*row_dots)(const T* x, const T* y, Index rows, Index cols, Index ld, double* dots);
  // The sum of a panel's squares, made in double.
  double (*squares)(const T* x, Index rows, Index cols, Index ld);

  // inverses[i] ← 1/max(‖row i‖, kLeastNorm), for rows of type T with adjacent columns.
  void (*inverse_norms)(const Rows& rows, Index cols, double* inverses);
  // Each row g of `out`, of type T ← (g − (u·g)u)/r, with u from the panel `units`. `inverse_norms`
  // is indexed like the matrix of `out`.
  void (*project)(const T* units, Index ld, Index cols, const double* inverse_norms,
                  const Rows& out);

  void (*product)(const Product<T>& job);
  // The lower triangle of G ← (or +=) XYᵀ, for panels of at most lanes·kSumBlock columns.
  void (*row_gram)(const T* x, const T* y, Index rows, Index cols, Index ld, T* g, Index ldg,
                   bool accumulate);
  // dots ← XYᵀ, packed, where Y has kProbes rows.
  void (*probe_dots)(const T* x, Index rows, Index cols, Index ld, const T* y, Index ldy, T* dots);

  // The steps of factor.cpp, on a symmetric matrix stored as lanes × lanes blocks on and below the
  // diagonal. simd/sweep.h describes them.
  Norms (*prepare)(T* a, Index order, Index ld, T alpha);
  void (*eliminate)(T* a, Index order, Index ld, Index first, Index count, T shift, bool invert,
                    T* panel, Index ldp, T* excess);
  void (*update)(T* a, Index order, Index ld, Index from, const T* panel, Index ldp, Index count);
  void (*mirror)(T* a, Index order, Index ld);

  // One small term in each lane: simd/lanes.h.
  void (*lane_terms)(const LaneTerms<T>& job);
  void (*lane_inverses)(const LaneInverses<T>& job);

  void (*adam)(Index size, const T* gradient, T* first, T* second, T* parameter, AdamStep step);
};

struct InstructionSet {
  const char* name;
  Kernels<float> float32;
  Kernels<double> float64;
};

}  // namespace ctrlfast::cpu

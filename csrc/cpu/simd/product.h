// Matrix products with their sums held in registers.
//
// `product`: a tile of C is kTileRows rows by up to kTileVectors vectors. Each step of the sum
// loads a row of B and broadcasts a column of A. A strip of B stays in L1 while the tiles below it
// pass. `row_gram`: a tile is kDotRows × kDotCols dot products along the rows, reduced together at
// the end, so ZZᵀ needs no transposed copy.
#pragma once

#include "common/precision.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

// With Half, only the first half of the last vector is computed. Some processors take a 64-byte
// vector as two halves, and so save a step.
template <class T, bool Transposed, int R, int V, bool Half = false>
CF_OUTLINE void tile(const Product<T>& p, Index row, Index col, Index from, Index to) {
  constexpr int W = kLanes<T>;
  const Index lda = p.lda, ldb = p.ldb;
  const T* a = p.a + (Transposed ? from * lda + row : row * lda + from);
  const T* b = p.b + from * ldb + col;
  Vector<T> sums[R][V] = {};
  HalfVector<T> halves[R] = {}, half;
  Index steps = to - from;
  do {
    Vector<T> right[V];
    CF_UNROLL
    for (int v = 0; v < V - Half; ++v) right[v] = read(b + v * W);
    if constexpr (Half) __builtin_memcpy(&half, b + (V - 1) * W, sizeof half);
    CF_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vector<T> left = a[Transposed ? r : r * lda] - Vector<T>{};
      CF_UNROLL
      for (int v = 0; v < V - Half; ++v) sums[r][v] += right[v] * left;
      if constexpr (Half) halves[r] += half * first_half(left);
    }
    a += Transposed ? lda : 1;
    b += ldb;
  } while (--steps);

  const bool accumulate = p.accumulate || from > 0;
  const Index rows = p.rows - row, last = p.cols - col - (V - 1) * W, ldc = p.ldc;
  const std::int32_t* const index = p.c_index;
  T* const base = p.c;
  [[maybe_unused]] float* const narrow_c = p.narrow_c;
  const T scale = p.scale;
  CF_UNROLL
  for (int r = 0; r < R; ++r) {
    if (r >= rows) break;
    const Index at = (index ? index[row + r] : row + r) * ldc + col;
    if constexpr (Half) sums[r][V - 1] = widen(halves[r]);
    if constexpr (sizeof(T) == 8) {
      if (narrow_c) {
        CF_UNROLL
        for (int v = 0; v < V; ++v) {
          write_narrow(narrow_c + at + v * W, sums[r][v] * scale, v < V - 1 ? W : last, accumulate);
        }
        continue;
      }
    }
    T* c = base + at;
    CF_UNROLL
    for (int v = 0; v < V; ++v, c += W) {
      const Vector<T> part = sums[r][v] * scale;
      if (v < V - 1 || last >= W) {
        write(c, accumulate ? read(c) + part : part);
      } else {
        write_first(c, accumulate ? read_first(c, last) + part : part, last);
      }
    }
  }
}

template <class T, bool Transposed, int R>
CF_INLINE void tile_of(Index vectors, const Product<T>& p, Index row, Index col, Index from,
                       Index to) {
  if constexpr (kVectorBytes == 64) {
    if (vectors > 1 && p.cols - col <= vectors * kLanes<T> - kLanes<T> / 2) {
      if (vectors == 3) tile<T, Transposed, R, 3, true>(p, row, col, from, to);
      if (vectors == 2) tile<T, Transposed, R, 2, true>(p, row, col, from, to);
      return;
    }
  }
  if (vectors == 3) tile<T, Transposed, R, 3>(p, row, col, from, to);
  if (vectors == 2) tile<T, Transposed, R, 2>(p, row, col, from, to);
  if (vectors == 1) tile<T, Transposed, R, 1>(p, row, col, from, to);
}

// Asks for a tile of C, which then arrives while its sums are made.
template <class T>
CF_INLINE void prefetch(const Product<T>& p, Index row, Index bottom, Index col, Index vectors) {
  for (Index r = row; r < least(bottom, row + kTileRows); ++r) {
    const Index at = (p.c_index ? p.c_index[r] : r) * p.ldc + col;
    const char* c =
        p.narrow_c ? reinterpret_cast<char*>(p.narrow_c + at) : reinterpret_cast<char*>(p.c + at);
    const Index bytes = vectors * kVectorBytes / (p.narrow_c ? 2 : 1);
    for (Index i = 0; i <= bytes; i += kLine) __builtin_prefetch(c + i, 1, kIntoL2);
  }
}

// Rows [top, bottom) of one strip of columns, over part of the sum.
template <class T, bool Transposed>
CF_INLINE void strip(const Product<T>& p, Index top, Index bottom, Index col, Index vectors,
                     Index from, Index to, Fetcher& fetcher) {
  constexpr int W = kLanes<T>;
  // Grams are the products with A transposed, and their sums are the ones that must stay short.
  constexpr Index kRun = Transposed && sizeof(T) == 4 ? kSumBlock : kProductDepth;
  for (Index row = top; row < bottom; row += kTileRows) {
    Index used = vectors;
    if (p.lower_from >= 0) {
      const Index reach = p.lower_from + row + kTileRows - col;
      if (reach <= 0) continue;
      used = least(used, (reach + W - 1) / W);
    }
    if (p.cold_c || p.rows * p.cols >= kPrefetchElements) prefetch(p, row, bottom, col, used);
    for (Index k = from; k < to; k += kRun) {
      fetcher.advance(used * least(to - k, kRun));
      if (bottom - row > 4) {
        tile_of<T, Transposed, kTileRows>(used, p, row, col, k, least(to, k + kRun));
      } else if (bottom - row > 2) {
        tile_of<T, Transposed, 4>(used, p, row, col, k, least(to, k + kRun));
      } else {
        tile_of<T, Transposed, 2>(used, p, row, col, k, least(to, k + kRun));
      }
    }
  }
}

template <class T, bool Transposed>
CF_OUTLINE void blocked_product(const Product<T>& p) {
  constexpr int W = kLanes<T>;
  Fetcher fetcher(p);
  for (Index top = 0; top < p.rows; top += kProductRows) {
    const Index bottom = least(p.rows, top + kProductRows);
    const Index cols = p.lower_from < 0 ? p.cols : least(p.cols, p.lower_from + bottom);
    for (Index from = 0; from < p.depth; from += kProductDepth) {
      note_work(2.0 * (bottom - top) * cols * least(p.depth, kProductDepth));
      for (Index col = 0; col < cols;) {
        // Four vectors go as two and two: a lone one cannot hide the latency of its sums.
        const Index left = (cols - col + W - 1) / W;
        const Index vectors = left == 4 ? 2 : least(left, kTileVectors);
        strip<T, Transposed>(p, top, bottom, col, vectors, from,
                             least(p.depth, from + kProductDepth), fetcher);
        col += vectors * W;
      }
    }
  }
}

template <class T>
void product(const Product<T>& job) {
  job.a_transposed ? blocked_product<T, true>(job) : blocked_product<T, false>(job);
}

template <class T>
CF_INLINE void dot_tile(const T* x, const T* y, Index cols, Index ld, T* g, Index ldg, Index rows,
                        bool accumulate) {
  constexpr int W = kLanes<T>;
  Vector<T> dots[kDotRows * kDotCols] = {};
  Index k = 0;
  do {
    Vector<T> right[kDotCols];
    CF_UNROLL
    for (int c = 0; c < kDotCols; ++c) right[c] = read(y + c * ld + k);
    CF_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      const Vector<T> left = read(x + r * ld + k);
      CF_UNROLL
      for (int c = 0; c < kDotCols; ++c) dots[r * kDotCols + c] += left * right[c];
    }
  } while ((k += W) < cols);

  T totals[kDotRows * kDotCols];
  CF_UNROLL
  for (int i = 0; i < kDotRows * kDotCols; i += W) write(totals + i, sums<T>(dots + i));
  CF_UNROLL
  for (int r = 0; r < kDotRows; ++r) {
    if (r >= rows) break;
    typename VectorOf<T, kDotCols>::type row, old = {};
    __builtin_memcpy(&row, totals + r * kDotCols, sizeof row);
    if (accumulate) __builtin_memcpy(&old, g + r * ldg, sizeof row);
    row += old;
    __builtin_memcpy(g + r * ldg, &row, sizeof row);
  }
}

template <class T>
void row_gram(const T* x, const T* y, Index rows, Index cols, Index ld, T* g, Index ldg,
              bool accumulate) {
  const Index group = whole(kPanelBytes / 2 / (ld * sizeof(T)) + 1, kDotCols);
  for (Index first = 0; first < rows; first += group) {
    note_work(2.0 * (rows - first) * least(group, rows) * cols);
    for (Index i = first; i < rows; i += kDotRows) {
      const Index end = least(least(first + group, i + kDotRows), rows);
      for (Index j = first; j < end; j += kDotCols) {
        dot_tile(x + i * ld, y + j * ld, cols, ld, g + i * ldg + j, ldg, rows - i, accumulate);
      }
    }
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

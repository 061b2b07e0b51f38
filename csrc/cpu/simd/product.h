// Matrix products with their sums held in registers.
//
// `product`: a tile of C is one to four vectors wide, and as tall as the registers then allow. Each
// step of the sum loads a row of B and broadcasts a column of A. A strip of B stays in L1 while the
// tiles below it pass.
// `row_gram`: a tile is kDotRows × kDotCols dot products along the rows, reduced together at the
// end, so ZZᵀ needs no transposed copy.
#pragma once

#include "common/precision.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

// The part of a product that one tile makes: C from (row, col) on and above `bottom`, over steps
// [from, to) of the sum.
struct Place {
  Index row, bottom, col, from, to;
  Pieces pieces;
};

// Writes sums that lie wholly inside a plain C.
template <bool Accumulate, class T, int R, int V>
CF_INLINE void write_whole(const Vector<T> (&sums)[R][V], T scale, T* at, Index ldc) {
  CF_UNROLL
  for (int r = 0; r < R; ++r) {
    T* c = next_row(at, ldc);
    CF_UNROLL
    for (int v = 0; v < V; ++v, c += kLanes<T>) {
      write(c, Accumulate ? read(c) + sums[r][v] * scale : sums[r][v] * scale);
    }
  }
}

template <class T, int R, int V>
CF_INLINE void write_sums(const Vector<T> (&sums)[R][V], const Product<T>& p, const Place& place) {
  constexpr int W = kLanes<T>;
  const bool accumulate = p.accumulate || place.from > 0;
  const Index row = place.row, col = place.col, rows = place.bottom - row;
  const Index last = p.cols - col - (V - 1) * W, ldc = p.ldc;
  const std::int32_t* const index = p.c_index;
  T* const base = p.c;
  float* const narrow_c = p.narrow_c;
  const T scale = p.scale;
  if (rows >= R && last >= W && !index && !narrow_c) {
    T* const c = base + row * ldc + col;
    return accumulate ? write_whole<true>(sums, scale, c, ldc)
                      : write_whole<false>(sums, scale, c, ldc);
  }
  CF_UNROLL
  for (int r = 0; r < R; ++r) {
    if (r == R - 1 && r == rows) break;
    const Index at = (index ? index[row + r] : row + r) * ldc + col;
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

// With Half, only the first half of the last vector is computed. Some processors take a 64-byte
// vector as two halves, and so save a step.
template <class T, bool Transposed, int R, int V, bool Half>
CF_OUTLINE void tile(const Product<T>& p, const Place& place) {
  constexpr int W = kLanes<T>;
  const Index lda = p.lda, ldb = p.ldb;
  const T* a = p.a + (Transposed ? place.from * lda + place.row : place.row * lda + place.from);
  const T* b = p.b + place.from * ldb + place.col;
  // The two halves of the rows share their offsets, which would not all fit in registers.
  constexpr int kUpper = Transposed || R < 8 ? R : R / 2;
  const T* below = a + kUpper * lda;
  Vector<T> sums[R][V] = {};
  HalfVector<T> halves[R] = {};
  run_fetching(place.pieces, place.to - place.from, [&]() __attribute__((always_inline)) {
    Vector<T> right[V];
    HalfVector<T> half;
    CF_UNROLL
    for (int v = 0; v < V - Half; ++v) right[v] = read(b + v * W);
    if constexpr (Half) __builtin_memcpy(&half, b + (V - 1) * W, sizeof half);
    CF_UNROLL
    for (int r = 0; r < R; ++r) {
      const T entry = Transposed ? a[r] : r < kUpper ? a[r * lda] : below[(r - kUpper) * lda];
      const Vector<T> left = entry - Vector<T>{};
      CF_UNROLL
      for (int v = 0; v < V - Half; ++v) sums[r][v] += right[v] * left;
      if constexpr (Half) halves[r] += half * first_half(left);
    }
    next_row(a, Transposed ? lda : 1);
    next_row(b, ldb);
    if constexpr (kUpper < R) next_row(below, 1);
  });
  if constexpr (Half) {
    CF_UNROLL
    for (int r = 0; r < R; ++r) sums[r][V - 1] = widen(halves[r]);
  }
  write_sums(sums, p, place);
}

template <class T>
using Tile = void (*)(const Product<T>&, const Place&);

// Tiles have an even height, and leave a quarter of the registers to their operands. Each row of
// an A that is not transposed also takes an address register.
constexpr int tallest(int vectors, bool transposed) {
  return least(kRegisters * 3 / 4 / vectors, transposed ? kRegisters / 2 : kRegisters * 3 / 8) / 2 *
         2;
}

// The height of the next tile, with `left` rows to go. The last two share them evenly, since a
// short tile cannot hide the latency of its sums.
constexpr Index height_for(Index left, Index most) {
  const Index height = whole(left > 2 * most - 2 ? most : left > most ? (left + 1) / 2 : left, 2);
  return height > 8 && height < most ? 8 : height;
}

template <class T, bool Transposed, int V, bool Half>
CF_INLINE Tile<T> tile_of(Index height) {
  constexpr int kMost = tallest(V, Transposed);
  if (height == 2) return tile<T, Transposed, 2, V, Half>;
  if (height == 4) return tile<T, Transposed, 4, V, Half>;
  if (height == 6) return tile<T, Transposed, least(6, kMost), V, Half>;
  if (height == 8) return tile<T, Transposed, least(8, kMost), V, Half>;
  return tile<T, Transposed, kMost, V, Half>;
}

// A tile's own rows of C, which then arrive while its sums are made.
template <class T>
CF_INLINE void add_rows_of_c(const Product<T>& p, Index height, Index cols, Place& place) {
  for (Index r = place.row; r < least(place.bottom, place.row + height); ++r) {
    const Index at = (p.c_index ? p.c_index[r] : r) * p.ldc + place.col;
    if (p.narrow_c) {
      place.pieces.add(p.narrow_c + at, cols * sizeof(float));
    } else {
      place.pieces.add(p.c + at, cols * sizeof(T));
    }
  }
}

// Rows [top, bottom) of V vectors of columns, over steps [from, to) of the sum.
template <class T, bool Transposed, int V>
CF_INLINE void band(const Product<T>& p, Index top, Index bottom, Index col, Index from, Index to,
                    Fetcher& fetcher) {
  // Grams are the products with A transposed, and their sums are the ones that must stay short.
  constexpr Index kRun = Transposed && sizeof(T) == 4 ? kSumBlock : kProductDepth;
  constexpr bool kHasHalves = kVectorBytes == 64 && V > 1;
  const bool half = kHasHalves && p.cols - col <= V * kLanes<T> - kLanes<T> / 2;
  const bool cold = p.cold_c || p.rows * p.cols >= kPrefetchElements;
  Place place;
  place.bottom = bottom, place.col = col;
  for (place.row = top; place.row < bottom;) {
    const Index height = height_for(bottom - place.row, tallest(V, Transposed));
    const Tile<T> make = half ? tile_of<T, Transposed, V, kHasHalves>(height)
                              : tile_of<T, Transposed, V, false>(height);
    for (place.from = from; place.from < to; place.from = place.to) {
      place.to = least(to, place.from + kRun);
      place.pieces.count = 0;
      if (cold && place.from == from) add_rows_of_c(p, height, V * kLanes<T>, place);
      fetcher.deal(height * V * (place.to - place.from), place.pieces);
      make(p, place);
    }
    place.row += height;
  }
}

// The same for a strip of any width. In a triangle it starts narrow, at the diagonal.
template <class T, bool Transposed>
CF_INLINE void strip(const Product<T>& p, Index top, Index bottom, Index col, Index vectors,
                     Index from, Index to, Fetcher& fetcher) {
  constexpr Index W = kLanes<T>, kStair = W < kRegisters / 4 ? kRegisters / 4 : W;
  if (p.lower_from >= 0 && top < col - p.lower_from) top = col - p.lower_from;
  for (Index end; top < bottom; top = end) {
    const Index reach = p.lower_from < 0 ? vectors : (p.lower_from + top + kStair - col) / W;
    const Index used = least(vectors, reach);
    end = used == vectors ? bottom : least(bottom, top + kStair);
    if (used == 1) band<T, Transposed, 1>(p, top, end, col, from, to, fetcher);
    if (used == 2) band<T, Transposed, 2>(p, top, end, col, from, to, fetcher);
    if (used == 3) band<T, Transposed, 3>(p, top, end, col, from, to, fetcher);
    if constexpr (kRegisters == 32) {
      if (used == 4) band<T, Transposed, 4>(p, top, end, col, from, to, fetcher);
    }
  }
}

template <class T, bool Transposed>
CF_OUTLINE void blocked_product(const Product<T>& p) {
  constexpr int W = kLanes<T>;
  Fetcher fetcher(p.upcoming, (p.lower_from < 0 ? 1 : 0.5) * p.rows * p.cols / W * p.depth);
  // A Gram of one strip reads all of B for every tile, so less of it is kept in L1.
  const Index depth = Transposed && p.cols <= 4 * W && sizeof(T) == 4 ? kSumBlock : kProductDepth;
  for (Index top = 0; top < p.rows; top += kProductRows) {
    const Index bottom = least(p.rows, top + kProductRows);
    const Index cols = p.lower_from < 0 ? p.cols : least(p.cols, p.lower_from + bottom);
    for (Index from = 0; from < p.depth; from += depth) {
      note_work(2.0 * (bottom - top) * cols * least(p.depth, depth));
      for (Index col = 0; col < cols;) {
        // The last four vectors go together, or as two and two: a lone one is slow.
        const Index left = (cols - col + W - 1) / W;
        const Index vectors = left == 4 ? kRegisters / 8 : least(left, 3);
        strip<T, Transposed>(p, top, bottom, col, vectors, from, least(p.depth, from + depth),
                             fetcher);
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

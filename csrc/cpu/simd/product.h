// Matrix products with their sums held in registers.
//
// `product`: covers C with the tiles of tile.h. A strip of B stays in L1 while the tiles below it
// pass.
// `row_gram`: a tile is kDotRows × kDotCols dot products along the rows, reduced together at the
// end, so ZZᵀ needs no transposed copy.
#pragma once

#include "common/precision.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/vector.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

// The most steps that a tile sums at once. Grams are the products with A transposed, and their sums
// are the ones that must stay short.
template <class T, bool Transposed>
constexpr Index kRun = Transposed && sizeof(T) == 4 ? kSumBlock : kProductDepth;

// A tile's own rows of C, which then arrive while its sums are made.
template <class T>
CF_INLINE void add_rows_of_c(const Product<T>& p, Index height, Index cols, Place& place) {
  for (Index r = place.row; r < least(place.bottom, place.row + height); ++r) {
    const Index at = (p.c_index ? p.c_index[r] : r) * p.ldc + place.col;
    if (p.float_c) {
      place.pieces.add(p.float_c + at, cols * sizeof(float));
    } else {
      place.pieces.add(p.c + at, cols * sizeof(T));
    }
  }
}

// Rows [top, bottom) of V vectors of columns, over steps [from, to) of the sum.
template <class T, bool Transposed, int V>
CF_INLINE void band(const Product<T>& p, Index top, Index bottom, Index col, Index from, Index to,
                    Fetcher& fetcher) {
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
      place.to = least(to, place.from + kRun<T, Transposed>);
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
  const Index depth = p.cols <= 4 * W ? kRun<T, Transposed> : kProductDepth;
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
CF_INLINE void dot_tile(const T* x, const T* y, Index cols, Index ld, Index ldy, T* g, Index ldg,
                        Index rows, bool accumulate) {
  constexpr int W = kLanes<T>;
  Vector<T> dots[kDotRows * kDotCols] = {};
  Index k = 0;
  do {
    Vector<T> right[kDotCols];
    CF_UNROLL
    for (int c = 0; c < kDotCols; ++c) right[c] = in_register(read(y + c * ldy + k));
    CF_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      const Vector<T> left = in_register(read(x + r * ld + k));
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
  // A block of X's rows stays in L2, and a group of Y's in L1 while that block passes.
  const auto rows_in = [&](Index bytes) { return whole(bytes / (ld * sizeof(T)) + 1, kDotCols); };
  const Index block = rows_in(kPanelBytes / 2), group = rows_in(kRowGramBytes);
  for (Index top = 0; top < rows; top += block) {
    const Index bottom = least(rows, top + block);
    note_work(2.0 * (bottom - top) * bottom * cols);
    for (Index first = 0; first < bottom; first += group) {
      for (Index i = first < top ? top : first; i < bottom; i += kDotRows) {
        const Index end = least(least(first + group, i + kDotRows), rows);
        for (Index j = first; j < end; j += kDotCols) {
          dot_tile(x + i * ld, y + j * ld, cols, ld, ld, g + i * ldg + j, ldg, rows - i,
                   accumulate);
        }
      }
    }
  }
}

template <class T>
void probe_dots(const T* x, Index rows, Index cols, Index ld, const T* y, Index ldy, T* dots) {
  static_assert(kProbes == kDotCols);
  for (Index i = 0; i < rows; i += kDotRows) {
    dot_tile(x + i * ld, y, cols, ld, ldy, dots + i * kProbes, kProbes, rows - i, false);
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

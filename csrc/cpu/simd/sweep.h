// The steps of the symmetric sweep, which turns A = shift·I + M into −A⁻¹ in one pass. It is the
// Cholesky factorisation, the triangular inverse and their product, fused.
//
// For a run K of pivots, with LLᵀ = A[K, K]:
//   P = L⁻¹ · (rows K of A, with −I in place of A[K, K]);  rows and columns K ← 0;  A ← A − PᵀP.
// `eliminate` makes P and clears A; the caller subtracts PᵀP, where nearly all the time goes.
//
// Only M is stored, so a pivot's excess over `shift` keeps its relative accuracy. The matrix is
// held as lanes × lanes blocks: those below the diagonal, and those on it in full.
#pragma once

#include "cpu/simd/product.h"

namespace ctrlfast::cpu {
namespace {

// Scales a lower triangle by α, completes its diagonal blocks, and zeroes its padding.
template <class T>
Norms prepare(T* a, Index order, Index ld, T alpha) {
  constexpr int W = kLanes<T>;
  Vector<T> below{}, within{}, diagonal{};
  for (Index first = 0; first < order; first += W) {
    const Index count = least(W, order - first);
    T* rows = a + first * ld;
    note_row(first, order);
    for (Index r = 0; r < W && first > 0; ++r) {
      Vector<T> squares{};
      for (T *at = rows + r * ld, *end = at + first; at < end; at += W) {
        const Vector<T> v = r < count ? read(at) * alpha : Vector<T>{};
        write(at, v);
        squares += v * v;
      }
      below += squares;
    }
    Vector<T> lower[W], upper[W];
    T* at = rows + first;
    CF_UNROLL
    for (int r = 0; r < W; ++r) {
      const Vector<T> v = read(next_row(at, ld)) * alpha;
      upper[r] = lower[r] = r < count ? v : Vector<T>{};
    }
    transpose<T>(upper);
    at = rows + first;
    CF_UNROLL
    for (int r = 0; r < W; ++r) {
      const Vector<T> v = r >= count ? Vector<T>{} : lanes_below<T>(r) ? lower[r] : upper[r];
      write(next_row(at, ld), v);
      within += v * v;
      diagonal = lane_numbers<T>(Lanes<T>{}) == r ? diagonal + v : diagonal;
    }
  }
  return {sum<T>(diagonal), sum<T>(below + below + within)};
}

// Factors a diagonal block as UᵀDU. Row r of `unit` is row r of U, and `roots` is D^(-1/2). The
// chain from one pivot to the next holds a division and no square root.
template <class T>
CF_OUTLINE void factor_block(const T* block, Index ld, Index count, T shift, T* unit, T* roots,
                             T* excess) {
  constexpr int W = kLanes<T>;
  Vector<T> rows[W], inverses{};
  CF_UNROLL
  for (int r = 0; r < W; ++r) rows[r] = read(next_row(block, ld));
  CF_UNROLL
  for (int r = 0; r < W; ++r) {
    if (r >= count) break;
    T row[W];
    write(row, rows[r]);
    // Keeps the row in memory, from where a broadcast costs no shuffle.
    asm("" : "+m"(row));
    excess[r] = rows[r][r];
    const T inverse = 1 / (shift + rows[r][r]);
    const Vector<T> scaled = rows[r] * inverse;
    write(unit + r * W, scaled);
    inverses = lane_numbers<T>(Lanes<T>{}) == r ? inverse + Vector<T>{} : inverses;
    CF_UNROLL
    for (int s = r + 1; s < W; ++s) rows[s] -= scaled * row[s];
  }
  write(roots, square_root<T>(inverses));
}

// x ← D^(-1/2) U⁻ᵀ x for one vector of columns.
template <class T>
CF_OUTLINE void substitute(T* x, Index ld, Index count, const T* unit, const T* roots) {
  constexpr int W = kLanes<T>;
  Vector<T> rows[W];
  CF_UNROLL
  for (int s = 0; s < W; ++s) {
    if (s >= count) break;
    T* row = next_row(x, ld);
    rows[s] = read(row);
    CF_UNROLL
    for (int r = 0; r < s; ++r) rows[s] -= rows[r] * unit[r * W + s];
    write(row, rows[s] * roots[s]);
  }
}

template <class T>
CF_INLINE void clear_block(T* at, Index ld) {
  CF_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) write(next_row(at, ld), Vector<T>{});
}

template <class T>
CF_INLINE void move_block(T* from, Index from_ld, T* to, Index to_ld) {
  CF_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) {
    T* row = next_row(from, from_ld);
    write(next_row(to, to_ld), read(row));
    write(row, Vector<T>{});
  }
}

// Moves the block rows [first, end) of A into the panel, and leaves zeros. Their diagonal part goes
// to the panel's columns from `width` on, and −I takes its place.
template <class T>
CF_INLINE void gather(T* a, Index width, Index ld, Index first, Index end, bool invert, T* panel,
                      Index ldp) {
  constexpr int W = kLanes<T>;
  for (Index row = first; row < end; row += W) {
    T *from = a + row * ld, *to = panel + (row - first) * ldp;
    move_block(from + row, ld, to + width + row - first, ldp);
    for (Index col = row + W; col < width; col += W) {
      copy_transposed(a + col * ld + row, ld, to + (col < end ? width + col - first : col), ldp);
      clear_block(a + col * ld + row, ld);
    }
    if (!invert) continue;
    for (Index col = 0; col < first; col += W) move_block(from + col, ld, to + col, ldp);
    for (Index col = first; col < end; col += W) {
      T* at = to + col;
      const Vector<T> one = Vector<T>{} - (col == row ? T(1) : T(0));
      CF_UNROLL
      for (int r = 0; r < W; ++r) {
        write(next_row(at, ldp), lane_numbers<T>(Lanes<T>{}) == r ? one : Vector<T>{});
      }
    }
  }
}

// Makes P for the pivots [first, first + count). Without `invert`, only its columns past them.
template <class T>
void eliminate(T* a, Index order, Index ld, Index first, Index count, T shift, bool invert,
               T* panel, Index ldp, T* excess) {
  constexpr int W = kLanes<T>;
  const Index width = whole(order, W), span = whole(count, W), start = invert ? 0 : first + span;
  gather(a, width, ld, first, first + span, invert, panel, ldp);
  for (Index done = 0; done < count; done += W) {
    T* rows = panel + done * ldp;
    const Index size = least(W, count - done);
    const Index ranges[2][2] = {{start, width}, {width + done, width + span}};
    for (int i = 0; done > 0 && i < 2; ++i) {
      const Index col = ranges[i][0];
      blocked_product<T, true>({size, ranges[i][1] - col, done, panel + width + done, ldp,
                                panel + col, ldp, rows + col, ldp, true, -1});
    }
    T unit[W * W], roots[W];
    factor_block(rows + width + done, ldp, size, shift, unit, roots, excess + first + done);
    for (Index col = start; col < width + span; col += W) {
      if (col < width || col > width + done) substitute(rows + col, ldp, size, unit, roots);
    }
  }
}

// R rows by V vectors of A ← A − PᵀP, from (row, col) on.
template <class T, int R, int V>
CF_INLINE void update_tile(T* a, Index ld, Index row, Index col, const T* p, Index ldp,
                           Index count) {
  constexpr int W = kLanes<T>;
  Vector<T> sums[R][V] = {};
  do {
    Vector<T> right[V];
    CF_UNROLL
    for (int v = 0; v < V; ++v) right[v] = in_register(read(p + col + v * W));
    CF_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vector<T> left = p[row + r] - Vector<T>{};
      CF_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] += right[v] * left;
    }
    p += ldp;
  } while (--count);
  write_whole<true>(sums, T(-1), a + row * ld + col, ld);
}

// A ← A − PᵀP on the blocks from row and column `from` on, for a few pivots. The sums are so short
// that the planning of a general product would cost as much as they do.
template <class T>
void update(T* a, Index order, Index ld, Index from, const T* p, Index ldp, Index count) {
  constexpr int W = kLanes<T>, R = least(W, kRegisters / 4);
  for (Index row = from; row < order; row += R) {
    const Index end = (row / W + 1) * W;
    Index col = from;
    for (; end - col >= 3 * W && end - col != 4 * W; col += 3 * W) {
      update_tile<T, R, 3>(a, ld, row, col, p, ldp, count);
    }
    for (; end - col >= 2 * W; col += 2 * W) update_tile<T, R, 2>(a, ld, row, col, p, ldp, count);
    if (col < end) update_tile<T, R, 1>(a, ld, row, col, p, ldp, count);
  }
}

// Fills the blocks above the diagonal from those below it.
template <class T>
void mirror(T* a, Index order, Index ld) {
  for (Index row = kLanes<T>; row < order; row += kLanes<T>) {
    note_row(row, order);
    for (Index col = 0; col < row; col += kLanes<T>) {
      copy_transposed(a + row * ld + col, ld, a + col * ld + row, ld);
    }
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

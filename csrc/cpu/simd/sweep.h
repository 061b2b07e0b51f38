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

template <class T>
CF_INLINE void copy_transposed(const T* from, Index from_ld, T* to, Index to_ld) {
  Vector<T> block[kLanes<T>];
  CF_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) block[r] = read(from + r * from_ld);
  transpose<T>(block);
  CF_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) write(to + r * to_ld, block[r]);
}

// Scales a lower triangle by α, completes its diagonal blocks, and zeroes its padding.
template <class T>
Norms prepare(T* a, Index order, Index ld, T alpha) {
  constexpr int W = kLanes<T>;
  Vector<T> below{}, within{}, diagonal{};
  for (Index first = 0; first < order; first += W) {
    const Index count = least(W, order - first);
    T* rows = a + first * ld;
    for (Index r = 0; r < W && first > 0; ++r) {
      Vector<T> squares{};
      for (T *at = rows + r * ld, *end = at + first; at < end; at += W) {
        const Vector<T> v = r < count ? read(at) * alpha : Vector<T>{};
        write(at, v);
        squares += v * v;
      }
      below += squares;
    }
    Vector<T> block[W];
    CF_UNROLL
    for (int r = 0; r < W; ++r) {
      block[r] = r < count ? read(rows + r * ld + first) * alpha : Vector<T>{};
      write(rows + r * ld + first, block[r]);
    }
    transpose<T>(block);
    CF_UNROLL
    for (int r = 0; r < W; ++r) {
      if (r >= count) break;
      const Vector<T> v = lanes_below<T>(r) ? read(rows + r * ld + first) : block[r];
      write(rows + r * ld + first, v);
      within += v * v;
      diagonal = lane_numbers<T>(Lanes<T>{}) == r ? diagonal + v : diagonal;
    }
  }
  return {sum<T>(diagonal), sum<T>(below + below + within)};
}

// Factors a diagonal block as UᵀDU. Row r of `unit` is row r of U, and `roots` is D^(-1/2). The
// chain from one pivot to the next holds a division and no square root.
template <class T>
CF_INLINE void factor_block(const T* block, Index ld, Index count, T shift, T* unit, T* roots,
                            T* excess) {
  constexpr int W = kLanes<T>;
  Vector<T> rows[W], inverses{};
  CF_UNROLL
  for (int r = 0; r < W; ++r) rows[r] = read(block + r * ld);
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
CF_INLINE void substitute(T* x, Index ld, Index count, const T* unit, const T* roots) {
  constexpr int W = kLanes<T>;
  Vector<T> rows[W];
  CF_UNROLL
  for (int s = 0; s < W; ++s) {
    if (s >= count) break;
    rows[s] = read(x + s * ld);
    CF_UNROLL
    for (int r = 0; r < s; ++r) rows[s] -= rows[r] * unit[r * W + s];
    write(x + s * ld, rows[s] * roots[s]);
  }
}

// Moves the block rows [first, end) of A into the panel, and leaves zeros. Their diagonal part goes
// to the panel's columns from `width` on, and −I takes its place.
template <class T>
CF_INLINE void gather(T* a, Index width, Index ld, Index first, Index end, bool invert, T* panel,
                      Index ldp) {
  constexpr int W = kLanes<T>;
  for (Index row = first; row < end; row += W) {
    T* to = panel + (row - first) * ldp;
    for (Index col = row + W; col < width; col += W) {
      T* from = a + col * ld + row;
      copy_transposed(from, ld, to + (col < end ? width + col - first : col), ldp);
      CF_UNROLL
      for (int r = 0; r < W; ++r) write(from + r * ld, Vector<T>{});
    }
    for (Index r = 0; r < W; ++r, to += ldp) {
      T* from = a + (row + r) * ld;
      write(to + width + row - first, read(from + row));
      if (!invert) continue;
      write(from + row, Vector<T>{});
      for (Index col = 0; col < first; col += W) {
        write(to + col, read(from + col));
        write(from + col, Vector<T>{});
      }
      for (Index col = first; col < end; col += W) {
        const auto lane = static_cast<Integer<T>>(row + r - col);
        write(to + col, lane_numbers<T>(Lanes<T>{}) == lane ? Vector<T>{} - 1 : Vector<T>{});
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

// Fills the blocks above the diagonal from those below it.
template <class T>
void mirror(T* a, Index order, Index ld) {
  for (Index row = kLanes<T>; row < order; row += kLanes<T>) {
    for (Index col = 0; col < row; col += kLanes<T>) {
      copy_transposed(a + row * ld + col, ld, a + col * ld + row, ld);
    }
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

// One tile of C = scale·AB, with its sums held in registers.
//
// A tile is R rows by V vectors: one to four wide, and as tall as the registers then allow. Each
// step of the sum loads a row of B and broadcasts a column of A.
#pragma once

#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"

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
  float* const float_c = p.float_c;
  const T scale = p.scale;
  if (rows >= R && last >= W && !index && !float_c) {
    T* const c = base + row * ldc + col;
    return accumulate ? write_whole<true>(sums, scale, c, ldc)
                      : write_whole<false>(sums, scale, c, ldc);
  }
  CF_UNROLL
  for (int r = 0; r < R; ++r) {
    if (r == R - 1 && r == rows) break;
    const Index at = (index ? index[row + r] : row + r) * ldc + col;
    if constexpr (sizeof(T) == 8) {
      if (float_c) {
        CF_UNROLL
        for (int v = 0; v < V; ++v) {
          write_as_float(float_c + at + v * W, sums[r][v] * scale, v < V - 1 ? W : last,
                         accumulate);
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

}  // namespace
}  // namespace ctrlfast::cpu

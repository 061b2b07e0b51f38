// A team's product a·bᵀ on tensor cores, into the registers that the plain product uses.
//
// An instruction does not care which lines of the operands it is given. Its A takes two of each
// thread's columns and its B two of each thread's rows, so that its C is 2 × 2 of each thread's own
// elements, transposed. That needs lane 4g + t at x = g and y = t in its warp's 4 × 8 threads.
//
// A float is split into two TF32 numbers, high + low, and three of the four products are added. The
// fourth is below 2⁻²² of the whole. Doubles are multiplied as they are.
#pragma once

#include "cuda/mma.cuh"
#include "cuda/team.cuh"

namespace ctrlfast::cuda {

template <class T, int Count>
struct MmaOperand {
  T high[Count], low[Count];

  __device__ __forceinline__ void set(int e, T value) {
    if constexpr (sizeof(T) == 8) {
      high[e] = value;
    } else {
      // By hand, because `cvt.rna.tf32` compiles to twice the instructions. Adding half a unit
      // turns some NaNs into zero, so `low` is cut instead, and carries them. It has 12 bits at
      // most, so that loses no more than rounding would.
      constexpr unsigned kKept = ~0x1fffu, kHalfUnit = 0x1000;
      high[e] = __uint_as_float((__float_as_uint(value) + kHalfUnit) & kKept);
      low[e] = __uint_as_float(__float_as_uint(value - high[e]) & kKept);
    }
  }
};

// The arguments are those of Fragment::add_product. Every lane of a warp must call it.
template <bool Lower, bool Partial, class T, class S, class Operand>
__device__ __forceinline__ void add_mma_product(T (&at)[S::kRows][S::kCols], const Team<S>& team,
                                                const Operand& a, const Operand& b, int depth,
                                                int wanted) {
  static_assert(S::kRatio == 1 && S::kRows % 2 == 0);
  const int g = team.thread % kWarp / 4, t = team.thread % 4;
  // Column g of B is the even or the odd row of the threads whose t is g / 2.
  const int supplied_row = team.y - t + g / 2 + S::kHeight * (g % 2);
#pragma unroll 1
  for (int first = 0; first < depth; first += 8) {
    const auto read = [&](const T* line, int half) {
      const int k = first + t + 4 * half;
      return k < depth ? line[k] : 0;
    };
    MmaOperand<T, 2> rows[S::kRows / 2];
#pragma unroll
    for (int i = 0; i < S::kRows; i += 2) {
#pragma unroll
      for (int e = 0; e < 2; ++e) rows[i / 2].set(e, read(a(supplied_row + S::kHeight * i), e));
    }
#pragma unroll
    for (int j = 0; j < S::kCols; j += 2) {
      MmaOperand<T, 4> cols;
#pragma unroll
      for (int e = 0; e < 4; ++e) cols.set(e, read(b(team.col(j + e % 2)), e / 2));
#pragma unroll
      for (int i = Lower ? j : 0; i < S::kRows; i += 2) {
        if (Partial && S::kHeight * i >= wanted) break;
        T c[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) c[e] = at[i + e % 2][j + e / 2];
        if constexpr (sizeof(T) == 4) {
          mma(c, cols.low, rows[i / 2].high);
          mma(c, cols.high, rows[i / 2].low);
        }
        mma(c, cols.high, rows[i / 2].high);
#pragma unroll
        for (int e = 0; e < 4; ++e) at[i + e % 2][j + e / 2] = c[e];
      }
    }
  }
}

}  // namespace ctrlfast::cuda

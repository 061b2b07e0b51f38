// Matrix products of operands in shared memory, into registers.
//
// An operand is a callable that gives the address of a row. Rows are read in 16-byte packets.
#pragma once

#include "cuda/staging.cuh"
#include "cuda/tensor_cores.cuh"

namespace ctrlfast::cuda {

template <class T>
struct Pitched {
  T* data;
  int pitch;

  __device__ T* operator()(int row) const { return data + row * pitch; }
};

// A team's matrix. With Lower, only the blocks on and below the diagonal are used, and the others
// take no registers. Blocks on the diagonal hold both of their triangles.
template <class T, class S>
struct Fragment {
  T at[S::kRows][S::kCols] = {};

  template <bool Lower>
  static __device__ constexpr int cols(int i) {
    return Lower ? S::kRatio * (i + 1) : S::kCols;
  }

  template <bool Lower, class F>
  __device__ __forceinline__ void for_each(F f) {
#pragma unroll
    for (int i = 0; i < S::kRows; ++i) {
#pragma unroll
      for (int j = 0; j < cols<Lower>(i); ++j) f(at[i][j], i, j);
    }
  }

  // Adds a·bᵀ over `depth` columns. All Order rows of both must be readable. With Partial, blocks
  // that start at or past row `wanted` are left alone, at the price of branches.
  template <bool Lower, bool Partial = false, class Operand>
  __device__ __forceinline__ void add_product(const Team<S>& team, const Operand& a,
                                              const Operand& b, int depth, int wanted = 0) {
    if constexpr (S::kTensorCores && kHasMma) {
      add_mma_product<Lower, Partial>(at, team, a, b, depth, wanted);
    } else {
      add_plain_product<Lower, Partial>(team, a, b, depth, wanted);
    }
  }

 private:
  template <bool Lower, bool Partial, class Operand>
  __device__ __forceinline__ void add_plain_product(const Team<S>& team, const Operand& a,
                                                    const Operand& b, int depth, int wanted) {
#pragma unroll(Partial || S::kRows * S::kCols * sizeof(T) > 144 ? 1 : 2)
    for (int k = 0; k < depth; k += kLanes<T>) {
      Packet<T> right[S::kCols];
#pragma unroll
      for (int j = 0; j < S::kCols; ++j) right[j] = load_packet<T>(b(team.col(j)) + k);
#pragma unroll
      for (int i = 0; i < S::kRows; ++i) {
        if (Partial && S::kHeight * i >= wanted) break;
        const Packet<T> left = load_packet<T>(a(team.row(i)) + k);
#pragma unroll
        for (int l = 0; l < kLanes<T>; ++l) {
#pragma unroll
          for (int j = 0; j < cols<Lower>(i); ++j) at[i][j] += left.lane[l] * right[j].lane[l];
        }
      }
    }
  }
};

// One thread's share of a·b: one packet of columns, in rows first, first + step, … All of those
// rows of `a` must be readable.
template <class T, int Rows>
struct Strip {
  int first, step, col;
  Packet<T> at[Rows] = {};

  __device__ int row(int i) const { return first + step * i; }

  // With Partial, `a` is square, and most of the rows past its `depth` are left alone.
  template <bool Partial = false, class Left, class Right>
  __device__ __forceinline__ void add_product(const Left& a, const Right& b, int depth) {
    const int whole = depth / kLanes<T> * kLanes<T>;
#pragma unroll(Partial || Rows > 4 ? 1 : 2)
    for (int k = 0; k < whole; k += kLanes<T>) {
      Packet<T> right[kLanes<T>];
#pragma unroll
      for (int l = 0; l < kLanes<T>; ++l) right[l] = load_packet<T>(b(k + l) + col);
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        if (Partial && step * i >= depth) break;
        const Packet<T> left = load_packet<T>(a(row(i)) + k);
#pragma unroll
        for (int l = 0; l < kLanes<T>; ++l) add(i, left.lane[l], right[l]);
      }
    }
#pragma unroll 1
    for (int k = whole; k < depth; ++k) {
      const Packet<T> right = load_packet<T>(b(k) + col);
#pragma unroll
      for (int i = 0; i < Rows; ++i) add(i, a(row(i))[k], right);
    }
  }

  // Calls f(row, packet) for the rows below `rows`.
  template <class F>
  __device__ __forceinline__ void for_each(int rows, F f) const {
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      if (row(i) < rows) f(row(i), at[i]);
    }
  }

 private:
  __device__ __forceinline__ void add(int i, T factor, const Packet<T>& packet) {
#pragma unroll
    for (int l = 0; l < kLanes<T>; ++l) at[i].lane[l] += factor * packet.lane[l];
  }
};

// One tile of a product whose operands stream from device memory through two pairs of buffers.
template <class T, class S>
struct Tile : Fragment<T, S> {
  static constexpr int kSize = S::kOrder;
  static constexpr int kDepth =
      (kSize == SmallTile::kOrder ? kSmallTileBytes : kLargeTileBytes) / sizeof(T);
  static constexpr int kPitch = shared_pitch<T>(kDepth);
  static constexpr std::size_t kSharedBytes = 4 * kSize * kPitch * sizeof(T);

  static constexpr int kResidentBlocks = kSize == LargeTile::kOrder ? 1 : 2;

  enum Symmetry { kGeneral, kLowerHalf, kLowerHalfOfSquare };  // the last stages `a` only

  struct AsStaged {
    __device__ void operator()(T*, T*, Range) const {}
  };

  // Adds the sum over k in [first, end). stage_chunk(a, b, depth) stages both operands for a range
  // of k. Once they have arrived, adjust_chunk(a, b, depth) may change them, and must then meet a
  // barrier. What lies past the `rows` of a, or past the rows of b, comes out as garbage.
  template <class StageChunk, class AdjustChunk = AsStaged>
  __device__ __forceinline__ void multiply(const Team<S>& team, Index first, Index end, int rows,
                                           Symmetry symmetry, StageChunk stage_chunk,
                                           AdjustChunk adjust_chunk = {}) {
    const auto buffer = [](int chunk, int operand) {
      return shared_memory<T>() + ((chunk & 1) * 2 + operand) * kSize * kPitch;
    };
    const int chunks = static_cast<int>(ceil_div(end - first, kDepth));
    Fragment<T, S> block;
#pragma unroll 1
    for (int chunk = -1; chunk < chunks; ++chunk) {
      __pipeline_wait_prior(0);
      team.sync();
      const Index next = first + Index{chunk + 1} * kDepth;
      if (next < end)
        stage_chunk(buffer(chunk + 1, 0), buffer(chunk + 1, 1), clip(next, end, kDepth));
      __pipeline_commit();
      if (chunk < 0) continue;

      const Pitched<T> a{buffer(chunk, 0), kPitch};
      const Pitched<T> b{buffer(chunk, symmetry != kLowerHalfOfSquare), kPitch};
      const int depth = clip(next - kDepth, end, kDepth).count;
      adjust_chunk(a.data, b.data, Range{next - kDepth, depth});
      if (rows <= kSize - S::kHeight) {
        if (symmetry == kGeneral) block.template add_product<false, true>(team, a, b, depth, rows);
        if (symmetry != kGeneral) block.template add_product<true, true>(team, a, b, depth, rows);
      } else {
        if (symmetry == kGeneral) block.template add_product<false>(team, a, b, depth);
        if (symmetry != kGeneral) block.template add_product<true>(team, a, b, depth);
      }
      if ((chunk + 1) * kDepth % kSumBlock == 0 || next >= end) {
        block.template for_each<false>([&](T& value, int i, int j) {
          this->at[i][j] += value;
          value = 0;
        });
      }
    }
  }
};

}  // namespace ctrlfast::cuda

// Whether a term's result stands, by the tests of common/precision.h.
//
// Most float terms pass the first test, which costs a few instructions. Trained features take a
// second look, and at a small ε² that reads their rows again, to see how the Gram was rounded. Only
// what fails this too is redone in double.
#pragma once

#include "cuda/terms.cuh"

namespace ctrlfast::cuda {

// In shared memory.
template <class S>
struct VerdictScratch {
  double sums[kWarps];
  float diagonal[S::kOrder];  // of the Gram
};

// The most that a float Gram can be off, relatively, if one accumulator adds this many sums of
// kSumBlock products. Each addition can lose a unit, as when a loud row swallows the rest.
__device__ inline float worst_rounding(int sums) {
  return static_cast<float>(kWorstRounding) + (sums - 1) * static_cast<float>(kRoundoff);
}

// Where the rounding of a Gram can be measured: its diagonal should add up to `scale` times the
// squares of the rows.
struct Witness {
  Rows rows;
  Index cols;
  const float* diagonal;  // null if the rows are too many for one block to read
  int order;
  double scale;
};

// This thread's share of the weighted squares of a term's rows from source s. A float adds no more
// than four. They are scaled afterwards, so a raw row whose squares overflow has its term redone.
template <class Load>
__device__ __forceinline__ double squares_of(const Rows& rows, int s, Index count, Index cols,
                                             Load load) {
  constexpr int kAcross = 8, kRows = 4, kRun = 4;
  const int down = blockDim.x / kAcross;
  double sum = 0;
#pragma unroll 1
  for (Index r = threadIdx.x / kAcross; r < count; r += kRows * down) {
    Line line[kRows];
    double of_row[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) line[i] = rows.part[s][smaller(r + i * down, count - 1)];
#pragma unroll 1
    for (Index first = threadIdx.x % kAcross; first < cols; first += kRun * kAcross) {
      float run[kRows] = {};
#pragma unroll
      for (int l = 0; l < kRun; ++l) {
        const Index c = first + l * kAcross;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const float value = load(line[i], smaller(c, cols - 1));
          run[i] += c < cols ? value * value : 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) of_row[i] += run[i];
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (r + i * down >= count) break;
      const Index row = s * rows.split + r + i * down;
      const double scale = rows.scale(row);
      sum += of_row[i] * scale * scale * (rows.weights.present() ? rows.weights[row] : 1);
    }
  }
  return sum;
}

__device__ inline double measure_rounding(const Witness& witness, double* sums) {
  const Rows& rows = witness.rows;
  double squares = 0, trace = 0;
#pragma unroll 1
  for (int s = 0; s < 2; ++s) {
    const Index count = s == 0 ? rows.split : rows.count - rows.split;
    const auto add = [&](auto load) { squares += squares_of(rows, s, count, witness.cols, load); };
    if (count == 0) continue;
    if (rows.part[s].dtype == Dtype::f32) {
      add([](const Line& line, Index c) { return line.raw<float>(c); });
    } else {
      add([](const Line& line, Index c) { return line.half(c); });
    }
  }
  for (int i = threadIdx.x; i < witness.order; i += blockDim.x) trace += witness.diagonal[i];
  const int warps = blockDim.x / kWarp;
  squares = block_sum(squares, sums, warps);
  return std::fabs(witness.scale * squares / block_sum(trace, sums, warps) - 1);
}

// For the whole block. One warp does the arithmetic, because most devices are slow in double.
__device__ __noinline__ inline bool closer_test(Conditioning conditioning, Details details,
                                                double alpha, Use use, bool value_wanted,
                                                double* verdict) {
  __syncthreads();
  if (threadIdx.x == 0) {
    *verdict = value_wanted ? float32_holds_closely(conditioning, alpha, details, use)
                            : float32_gradient_holds(conditioning, alpha, details, use);
  }
  __syncthreads();
  return *verdict != 0;
}

// `details` comes with the worst rounding. Out of line, to keep it from the usual path's registers.
__device__ __noinline__ inline bool holds_closely(Conditioning conditioning, Details details,
                                                  double alpha, Use use, bool value_wanted,
                                                  const Witness& witness, double* sums) {
  const double worst = details.rounding;
  const auto holds_with = [&](double rounding) {
    details.rounding = rounding;
    return closer_test(conditioning, details, alpha, use, value_wanted, sums);
  };
  // A moment comes from the caller, so no sum has rounded it.
  if (use != Use::inverse && holds_with(worst)) return true;
  if (!holds_with(0)) return false;
  return use == Use::inverse || (witness.diagonal && holds_with(measure_rounding(witness, sums)));
}

__device__ inline Use use_of(const Term& term, Matrix matrix, bool gradient) {
  if (matrix != Matrix::gram) return Use::inverse;
  if (!gradient) return Use::nothing;
  return term.rows.weights.present() ? Use::weighted_rows : Use::rows;
}

// Every thread of the block must call this, with the same evidence. `sums` is for `worst_rounding`.
template <class T, class SecondLook>
__device__ __forceinline__ Outcome judge(const Evidence<T>& evidence, const Term& term,
                                         Matrix matrix, Pass pass, int sums,
                                         SecondLook second_look) {
  bool holds = evidence.holds(matrix, term.alpha, pass == Pass::first);
  if constexpr (sizeof(T) == 4) {
    if (pass == Pass::first) {
      // The first test allows for one sum. With more, a value of nearly rank one can be too far
      // off.
      constexpr float kValueTolerance = 1e-4f;
      const float worst = worst_rounding(sums);
      const float error = worst * evidence.trace * evidence.inverse_diagonal;
      if (sums > 1 && error > kValueTolerance * evidence.logdet) holds = false;
      if (!holds && evidence.may_hold(matrix, term.alpha)) holds = second_look(evidence, worst);
    }
  }
  const double value = matrix == Matrix::plain ? evidence.logdet : 0.5 * evidence.logdet;
  return {holds ? value : NAN, term.weight, !holds && pass == Pass::first};
}

}  // namespace ctrlfast::cuda

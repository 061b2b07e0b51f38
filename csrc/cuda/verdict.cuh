// Whether a term's result stands, by the tests of common/precision.h.
//
// Most float terms hold in the worst case, which takes a few instructions to see. At a small ε²,
// trained features are measured with probes, which reads their rows again. Only what fails that too
// is redone in double.
#pragma once

#include "cuda/probes.cuh"

namespace ctrlfast::cuda {

// The most roundings that an entry of M goes through in the Gram, if one accumulator adds up `sums`
// sums of at most kSumBlock products.
__device__ inline int gram_additions(Index length, int sums) {
  return static_cast<int>(smaller(length, kSumBlock)) + sums - 1;
}

// The same in the sweep, which in registers subtracts one pivot's update at a time.
__device__ inline int sweep_additions(int order) {
  return order <= kRegisterOrder ? order : kPanel + order / kPanel;
}

__device__ inline Use use_of(const Term& term, Matrix matrix, bool gradient) {
  if (!gradient) return Use::nothing;
  if (matrix != Matrix::gram) return Use::inverse;
  return term.rows.weights.present() ? Use::weighted_rows : Use::rows;
}

// sum_inverse() gathers the elements of A⁻¹, or returns no sums. probe(found) runs the probes.
template <class SumInverse, class Probe>
__device__ __forceinline__ bool float32_stands(Float32Term found, SumInverse sum_inverse,
                                               Probe probe) {
  if (float32_holds(found)) return true;
  const Evidence<float> inverse = sum_inverse();
  if (inverse.squares > 0) found.set_inverse_sums(inverse.trace, inverse.squares);
  return float32_holds(found) || (float32_may_hold(found) && probe(found));
}

// What a job asks of a term.
struct Demands {
  Matrix matrix;
  Pass pass;
  bool value, gradient;
};

// Every thread of the block must call this, with the same evidence. `additions` are the Gram's.
template <class T, class SumInverse, class Probe>
__device__ __forceinline__ Outcome judge(const Evidence<T>& evidence, const Term& term,
                                         Demands demands, int additions, SumInverse sum_inverse,
                                         Probe probe) {
  const Matrix matrix = demands.matrix;
  bool holds = evidence.is_sound(matrix);
  if constexpr (sizeof(T) == 4) {
    if (holds && demands.pass == Pass::first) {
      const Float32Term found(evidence.conditioning(), term.alpha,
                              demands.value ? evidence.logdet : INFINITY, term.order,
                              static_cast<float>(additions + sweep_additions(term.order)),
                              use_of(term, matrix, demands.gradient));
      holds = matrix == Matrix::plain ? float32_logdet_holds(evidence.conditioning())
                                      : float32_stands(found, sum_inverse, probe);
    }
  }
  const double value = matrix == Matrix::plain ? evidence.logdet : 0.5 * evidence.logdet;
  return {holds ? value : NAN, term.weight, !holds && demands.pass == Pass::first};
}

}  // namespace ctrlfast::cuda

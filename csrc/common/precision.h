// When a factorisation of A = I + αG can be trusted. Every backend applies these rules.
//
// Rounding G costs a relative error near u·t in the gradient, with t = (1 + ‖αG‖_F)·b. Here b, the
// largest diagonal entry of A⁻¹, stands for ‖A⁻¹‖. It is at least 1/(smallest pivot), and unlike
// the pivots it also exposes triangular Z whose pivots are all alike while its smallest singular
// value is tiny.
//
// A float term stands if it passes `float32_holds`, which assumes the worst of every rounding, or
// else `float32_holds_closely`, which needs more sums. Trained features take the second way.
// bench/precision.py tries both on hard terms.
#pragma once

#include <cmath>

#include "common/problem.h"

namespace ctrlfast {

// Products that one float accumulator may sum before it is added to the next level.
constexpr int kSumBlock = 64;

constexpr double kRoundoff = 0x1p-24;  // u

// The relative error to expect of a float Gram that has not been measured. Products that differ
// leave about u. Roundings add up where the products are all alike, as in sign matrices, and most
// where one loud row swallows a block of quiet ones.
constexpr double kWorstRounding = kSumBlock * kRoundoff;

struct Conditioning {
  double trace;             // of αG
  double squares;           // ‖αG‖²_F
  double smallest_excess;   // smallest pivot − 1, NaN if any pivot is
  double inverse_diagonal;  // b. Its bound, 1, may stand in.
};

// What is made of A⁻¹, beside the value.
enum class Use : int {
  nothing,
  inverse,        // it is the gradient, of a moment
  rows,           // it multiplies the rows of G
  weighted_rows,  // it multiplies them under other weights than G has, in a soft class
};

struct Details {
  double logdet;           // of A, which is twice the value
  double inverse_trace;    // tr A⁻¹. Only `Use::rows` reads it.
  double inverse_squares;  // ‖A⁻¹‖²_F. Only `Use::rows` and `Use::weighted_rows` read it.
  // |tr G − the rows' squares| / tr G, with both sums in double. That costs a pass over the rows,
  // so try the default first. For a matrix that the caller gave, it is 0.
  double rounding = kWorstRounding;
};

// Exact pivots are at least 1, so one clearly below that is an alarm.
constexpr double kPivotAlarm = -0.01;

// No float term stands whose t is above this.
constexpr double kLargestCondition = 8000;

CF_SHARED double condition(const Conditioning& c) {
  return (1 + sqrt(c.squares)) * c.inverse_diagonal;
}

// Whether either test can pass. A tiny Gram, or a tiny α, is lost to underflow.
CF_SHARED bool float32_may_hold(const Conditioning& c, double alpha) {
  constexpr double kTinyTrace = 1e-24;
  return c.smallest_excess >= kPivotAlarm && c.trace >= kTinyTrace && alpha >= kTinyTrace &&
         c.trace >= kTinyTrace * alpha && condition(c) <= kLargestCondition;
}

// At rank one, the worst rounding costs the value kWorstRounding·t/log t, which is 1e-4 here.
CF_SHARED bool float32_holds(const Conditioning& c, double alpha) {
  return float32_may_hold(c, alpha) && condition(c) <= 120;
}

// A lower bound by Jensen's inequality, tight where the eigenvalues that are not zero are alike.
CF_SHARED double least_logdet(const Conditioning& c) {
  const double typical = c.squares / c.trace;
  return c.trace * log1p(typical) / typical;
}

// An error E in A moves logdet by tr(A⁻¹E).
CF_SHARED double logdet_error(const Conditioning& c, const Details& d) {
  // The trace vouches for the rest of G only where many directions carry the value.
  const double unseen = (3 + 220 / (4 + fmax(d.logdet, 0.0))) * kRoundoff;
  const double scaling_and_sweep = 2 * kRoundoff;
  const double rounding = fmax(d.rounding, fmin(kWorstRounding, d.rounding + unseen));
  return (rounding + scaling_and_sweep) * c.trace * c.inverse_diagonal;
}

// The product ZA⁻¹ cancels by g = ‖Z‖_F·‖A⁻¹‖_F/‖ZA⁻¹‖_F, which adds up to u·g to the gradient's
// error. This is that part, over u.
CF_SHARED double cancellation(const Conditioning& c, const Details& d, Use use) {
  if (use == Use::weighted_rows) return (1 + sqrt(c.squares)) * sqrt(d.inverse_squares);
  if (use != Use::rows) return 0;
  // α‖ZA⁻¹‖²_F is Σ λ/(1 + λ)² over the eigenvalues of αG, or tr A⁻¹ − ‖A⁻¹‖²_F. That difference
  // cancels just where Jensen's bound on the sum is tight.
  const double typical = 1 + c.squares / c.trace;
  const double kept = fmax(c.trace / (typical * typical),
                           (1 - 1e-5) * d.inverse_trace - d.inverse_squares - logdet_error(c, d));
  // Roundings add up along a run of equal products, and a higher rank leaves shorter runs.
  const double rank = c.trace * c.trace / c.squares;
  return (0.35 + 0.65 / rank) * sqrt(c.trace * d.inverse_squares / kept);
}

CF_SHARED bool float32_gradient_holds(const Conditioning& c, double alpha, const Details& d,
                                      Use use) {
  // tr A⁻¹ counts the directions that the error falls in. Over few of them, it does not average
  // out.
  const double luck = use == Use::rows ? 1 + 2 / (2 + fmax(d.inverse_trace, 0.0)) : 1;
  return float32_may_hold(c, alpha) &&
         luck * condition(c) + cancellation(c, d, use) <= kLargestCondition;
}

// Estimates the errors of the value and the gradient, and holds them against the contract.
CF_SHARED bool float32_holds_closely(const Conditioning& c, double alpha, const Details& d,
                                     Use use) {
  return float32_gradient_holds(c, alpha, d, use) && logdet_error(c, d) <= 1e-4 * d.logdet;
}

// Whether a double result holds the contract. If not, the term is NaN. squares/trace is at most
// λmax, so this never refuses a term with λmax ≤ 1e11.
CF_SHARED bool float64_holds(const Conditioning& c) {
  return c.smallest_excess >= kPivotAlarm && c.squares * c.inverse_diagonal <= 2e11 * c.trace &&
         c.trace < 1e300;
}

}  // namespace ctrlfast

// When a factorisation of A = I + αG can be trusted. Every backend applies these rules.
//
// Rounding G costs a relative error near u·‖A‖·‖A⁻¹‖ in the gradient. The largest diagonal entry of
// A⁻¹ stands for ‖A⁻¹‖. It is at least 1/(smallest pivot), and unlike the pivots it also exposes
// triangular Z whose pivots are all alike while its smallest singular value is tiny.
#pragma once

#include <cmath>

#include "common/problem.h"

namespace ctrlfast {

// Products that one float accumulator may sum before it is added to the next level.
constexpr int kSumBlock = 64;

struct Conditioning {
  double trace;             // of αG
  double squares;           // ‖αG‖²_F
  double smallest_excess;   // smallest pivot − 1, NaN if any pivot is
  double inverse_diagonal;  // largest diagonal entry of A⁻¹. Its bound, 1, may stand in.
};

// Exact pivots are at least 1, so one clearly below that is an alarm.
constexpr double kPivotAlarm = -0.01;

// Whether a float result holds the contract. A tiny Gram, or a tiny α, is lost to underflow.
CF_SHARED bool narrow_holds(const Conditioning& c, double alpha) {
  constexpr double kTinyTrace = 1e-24;
  return c.smallest_excess >= kPivotAlarm && c.trace >= kTinyTrace && alpha >= kTinyTrace &&
         c.trace >= kTinyTrace * alpha && (1 + sqrt(c.squares)) * c.inverse_diagonal <= 200;
}

// Whether a double result does. If not, the term is NaN. squares/trace is at most λmax, so this
// never refuses a term with λmax ≤ 1e11.
CF_SHARED bool wide_holds(const Conditioning& c) {
  return c.smallest_excess >= kPivotAlarm && c.squares * c.inverse_diagonal <= 2e11 * c.trace &&
         c.trace < 1e300;
}

}  // namespace ctrlfast

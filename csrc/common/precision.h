// When a factorisation of A = I + M can be trusted. Every backend applies these rules.
//
// A term is a matrix X of order × length, M is αXXᵀ, and its gradient is αA⁻¹X. In float it has two
// errors, with u the unit roundoff:
//
// - The Gram and the sweep factor A + E instead of A. A sum with k roundings can be off by ku, and
//   is when its products are equal, or when a large one absorbs the small ones after it. So E is
//   as large as q = ku·tr M, and may lie along any direction. It moves logdet A by tr(A⁻¹E), and
//   the gradient by αA⁻¹EA⁻¹X.
// - The product A⁻¹X cancels, so its own roundings count for more than its size suggests.
//
// `float32_holds` assumes the worst of both, and costs next to nothing. Most terms pass it. For the
// others, `Probes` measures what E really did. A term that fails that too is redone in double. No
// constant here is fitted to data. bench/precision.py searches for terms that break the contract.
#pragma once

#include <cmath>
#include <cstring>

#include "common/problem.h"

namespace ctrlfast {

// The contract for float results, as relative errors.
constexpr float kValueTolerance = 1e-4f, kGradientTolerance = 1e-3f;

// Products that one float accumulator may sum before it is added to the next level.
constexpr int kSumBlock = 64;

constexpr float kRoundoff = 0x1p-24f;  // u

// The most that a sum of one block can be off, relatively.
constexpr double kWorstRounding = kSumBlock * kRoundoff;

// Roundings outside the long sums: of a row's scale, of α, and of products with them.
constexpr float kScalings = 4;

// Exact pivots are at least 1, so one clearly below that is an alarm.
constexpr double kPivotAlarm = -0.01;

// What a sweep learns about its matrix.
struct Conditioning {
  double trace;             // of M
  double squares;           // ‖M‖²_F
  double smallest_excess;   // smallest pivot − 1, NaN if any pivot is
  double inverse_diagonal;  // the largest diagonal entry of A⁻¹. Its bound, 1, may stand in.
};

// An estimate of the condition number of A.
CF_SHARED double condition(const Conditioning& c) {
  return (1 + sqrt(c.squares)) * c.inverse_diagonal;
}

// Whether a double result holds the contract. If not, the term is NaN. squares/trace is at most
// λmax, so this never refuses a term with λmax ≤ 1e11.
CF_SHARED bool float64_holds(const Conditioning& c) {
  return c.smallest_excess >= kPivotAlarm && c.squares * c.inverse_diagonal <= 2e11 * c.trace &&
         c.trace < 1e300;
}

// For `logdet`, whose matrix has no identity added: whether its condition number is small.
CF_SHARED bool float32_logdet_holds(const Conditioning& c) {
  return c.squares > 1e-24 && sqrt(c.squares) * c.inverse_diagonal <= 120;
}

// What is made of A⁻¹, beside the value.
enum class Use : int {
  nothing,
  inverse,        // it is the gradient, of a moment
  rows,           // it multiplies X
  weighted_rows,  // it multiplies the rows under other weights than M has, in a soft class
};

// What is known of a term that was factored in float.
struct Float32Term {
  Use use;
  float order;
  float trace, squares;  // of M. The trace is NaN if float cannot be trusted at all.
  float logdet;          // of A. It is infinite if nobody wants the value.
  float inverse_norm;    // at least ‖A⁻¹‖₂
  float rounding = 0;    // ku
  float inverse_trace = 0, inverse_squares = 0;  // tr A⁻¹ and ‖A⁻¹‖²_F, once they are known
  // For `Use::weighted_rows`, a lower bound on Σᵢ (pᵢ/max p)·α‖A⁻¹xᵢ‖², over the columns xᵢ of X
  // and their weights pᵢ. That is the size of the gradient, in the units of
  // `least_gradient_squares`.
  float weighted_squares = 0;
  bool product_in_double = false;  // A⁻¹X is, although A⁻¹ is a float result

  // An entry of M goes through at most `additions` roundings, in the Gram and the sweep together.
  CF_SHARED Float32Term(const Conditioning& c, double alpha, double log_determinant, Index size,
                        float additions, Use purpose)
      : use(purpose),
        order(static_cast<float>(size)),
        trace(static_cast<float>(c.trace)),
        squares(static_cast<float>(c.squares)),
        logdet(static_cast<float>(log_determinant)) {
    const float diagonal = static_cast<float>(c.inverse_diagonal);
    inverse_norm = fminf(fmaxf(1, diagonal), order * diagonal);
    set_additions(additions);
    // Past these limits, the Gram, α or A⁻¹ overflows or vanishes.
    constexpr double kTiny = 1e-24;
    const bool in_range = c.trace >= kTiny && c.trace >= kTiny * alpha && alpha >= kTiny &&
                          alpha < 1e30 && squares < 1e38f;
    if (!(in_range && c.smallest_excess >= kPivotAlarm)) trace = NAN;
  }

  CF_SHARED void set_additions(float additions) { rounding = (additions + kScalings) * kRoundoff; }

  // No eigenvalue is further from their mean than the root of all their squared deviations.
  CF_SHARED void set_inverse_sums(float its_trace, float its_squares) {
    inverse_trace = its_trace, inverse_squares = its_squares;
    const float mean = its_trace / order;
    inverse_norm = fminf(inverse_norm, mean + sqrtf(fabsf(its_squares - mean * its_trace)));
  }
};

// The share of its worst rounding that a sum over rows can reach. The worst needs a partial sum
// that is large from its first row on. Over equal rows it grows evenly, and the half-units of its
// last place add up to a third of that. Rows of equal norm that take turns among `rank` directions
// reach 1/2 − 1/(6·rank). Rows of large norm that come first add at most a third of `variation`,
// which is the standard deviation of the rows' squared norms over their mean.
CF_SHARED float share_of_worst_rounding(const Float32Term& t, float variation) {
  const float rank = t.trace / t.squares * t.trace;
  return fminf(1, 0.5f - 1 / (6 * fmaxf(rank, 1)) + variation / 3);
}

// A lower bound on logdet A, by Jensen's inequality.
CF_SHARED double least_logdet(const Conditioning& c) {
  const double typical = fmax(c.squares / c.trace, 1e-30);
  return c.trace * log1p(typical) / typical;
}

// A lower bound on the gradient's size α‖A⁻¹X‖²_F, which is Σ λ/(1 + λ)² over the eigenvalues of M.
// That is also tr A⁻¹ − ‖A⁻¹‖²_F, a difference that cancels just where Jensen's bound is tight.
// Other weights may pick any few rows, so for them neither bound holds.
CF_SHARED float least_gradient_squares(const Float32Term& t) {
  if (t.use == Use::weighted_rows) return t.weighted_squares;
  const float typical = 1 + t.squares / t.trace;
  const float doubt = t.rounding * (t.trace * t.inverse_norm + 2 * t.inverse_trace);
  return fmaxf(t.trace / typical / typical, t.inverse_trace - t.inverse_squares - doubt);
}

// The most that the product A⁻¹X can be off, relative to ‖A⁻¹‖₂·‖X‖_F. Its partial sums rise and
// fall back, and each is below that size. No backend sums more than 2·kSumBlock products in a run.
CF_SHARED float product_rounding(const Float32Term& t) {
  const float additions = t.product_in_double ? 0 : fminf(t.order / 3, 2 * kSumBlock);
  return (additions + kScalings) * kRoundoff;
}

// The same relative to the gradient, whose size is `gradient_squares`.
CF_SHARED float product_error(const Float32Term& t, float gradient_squares) {
  if (t.use == Use::nothing || t.use == Use::inverse) return 0;
  const float cancellation = fminf(1 + sqrtf(t.squares), sqrtf(t.trace / gradient_squares));
  return product_rounding(t) * t.inverse_norm * cancellation;
}

// q‖A⁻¹‖₂ bounds the error that E makes in logdet A, and the relative one in any product with A⁻¹.
CF_SHARED float worst_logdet_error(const Float32Term& t) {
  return t.rounding * t.trace * t.inverse_norm;
}

// E is at its worst when it is qnnᵀ for one direction n. If A⁻¹ has the eigenvalue β there, the
// gradient moves by qβ·√(β(1 − β)), which peaks at β = 3/4, and A⁻¹ itself by qβ². That is little
// where many directions carry the gradient.
CF_SHARED float worst_gradient_error(const Float32Term& t) {
  if (t.use == Use::nothing) return 0;
  const float any = worst_logdet_error(t);
  if (t.use == Use::inverse) {
    const float least_norm = sqrtf(t.order) / (1 + t.trace / t.order);
    return any * fminf(1, t.inverse_norm / fmaxf(least_norm, sqrtf(t.inverse_squares)));
  }
  const float beta = fminf(t.inverse_norm, 0.75f);
  const float share = sqrtf(beta * (1 - beta) / least_gradient_squares(t));
  return fminf(any, t.rounding * t.trace * beta * share);
}

// The gradient's two errors come from different sums, and so add in squares.
CF_SHARED bool within_contract(const Float32Term& t, float logdet_error, float gradient_error,
                               float error_of_product) {
  return logdet_error <= kValueTolerance * t.logdet &&
         gradient_error * gradient_error + error_of_product * error_of_product <=
             kGradientTolerance * kGradientTolerance;
}

// Whether a term holds the contract however its sums were rounded.
CF_SHARED bool float32_holds(const Float32Term& t) {
  const float error = worst_logdet_error(t);
  // The first bounds are cruder, and spare small terms the roots and divisions.
  return within_contract(t, error, error, product_rounding(t) * t.inverse_norm * (1 + t.trace)) ||
         within_contract(t, error, worst_gradient_error(t),
                         product_error(t, least_gradient_squares(t)));
}

// Whether a term could hold if its Gram had been rounded only once. If not, probes are wasted.
CF_SHARED bool float32_may_hold(Float32Term t) {
  t.rounding = kRoundoff;
  if (t.use == Use::weighted_rows) t.use = Use::rows;
  return float32_holds(t);
}

// Measures the effect of E with random vectors v, kProbes at a time. With B the computed inverse:
//
//   w = Bv,   r = w + αX(Xᵀw) − v,   e = Br.
//
// So r = Rv for the residual R = AB − I, and e is the error of w. The rows are used rather than
// their Gram, and Xᵀw is small, so float is enough for r. On average, v·r is tr R, which is the
// error of logdet A; r·r is ‖R‖²_F; and e·(r − e) = α‖Xᵀe‖² is the square of the gradient's error.
constexpr int kProbes = 4, kProbeRounds = 8;

// Entry `number` of a term's probes, counted through all rounds: uniform, with variance 1. They are
// drawn from the term's own bits, so results repeat, and yet no direction is always missed.
CF_SHARED float probe_entry(const Float32Term& t, std::uint32_t number) {
  std::uint32_t bits;
  memcpy(&bits, &t.squares, sizeof bits);
  bits = bits * 0x9e3779b9u + number;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return static_cast<float>(static_cast<std::int32_t>(bits ^ bits >> 16)) * (1.7320508f * 0x1p-31f);
}

enum class Verdict : int { stands, redo, undecided };

// Sums over all the probes so far.
struct Probes {
  float v_r = 0, r_r = 0, e_e = 0, e_r_less_e = 0;
  // For `Use::weighted_rows`: Σᵢ pᵢ·α(xᵢ·w)², and the largest pᵢ.
  float weighted_squares = 0, largest_weight = 0;

  CF_SHARED void add(float v, float r, float e) {
    v_r += v * r, r_r += r * r, e_e += e * e, e_r_less_e += e * (r - e);
  }

  CF_SHARED void merge(const Probes& other) {
    v_r += other.v_r, r_r += other.r_r, e_e += other.e_e, e_r_less_e += other.e_r_less_e;
    weighted_squares += other.weighted_squares;
    largest_weight = fmaxf(largest_weight, other.largest_weight);
  }

  // k probes see least of an error that lies along one direction: χ²ₖ/k of its square. Once in
  // 100,000 times that is below 1/margin², and an error of the tolerance's size would pass.
  CF_SHARED Verdict verdict(const Float32Term& t, int rounds,
                            int most_rounds = kProbeRounds) const {
    constexpr float kMargins[kProbeRounds] = {21.2f, 5.6f, 3.6f, 2.9f, 2.5f, 2.25f, 2.1f, 1.95f};
    const float count = static_cast<float>(rounds * kProbes);
    if (vouch(t, count, kMargins[rounds - 1])) return Verdict::stands;
    return rounds < most_rounds && vouch(t, count, kMargins[most_rounds - 1]) ? Verdict::undecided
                                                                              : Verdict::redo;
  }

 private:
  CF_SHARED bool vouch(const Float32Term& t, float count, float margin) const {
    const float residual = sqrtf(r_r / count);
    if (!(residual < 1)) return false;
    // An error that is spread over many directions shows in the mean of v·r, which is near normal.
    constexpr float kDeviations = 4.3f;
    const float spread = fabsf(v_r / count) + kDeviations * residual * sqrtf(2 / count);
    const float logdet_error = fminf(worst_logdet_error(t), fmaxf(margin * residual, spread));

    // Under other weights the gradient's size is measured too, and halved, as it can come out high.
    float size = least_gradient_squares(t);
    if (t.use == Use::weighted_rows)
      size = fmaxf(size, weighted_squares / largest_weight / count / 2);
    // e is itself off by the residual.
    const float squares = t.use == Use::inverse ? e_e / t.inverse_squares
                                                : (fabsf(e_r_less_e) + residual * e_e) / size;
    const float measured = margin * fminf(residual, sqrtf(squares / count));
    return within_contract(t, logdet_error, fminf(worst_gradient_error(t), measured),
                           product_error(t, size));
  }
};

}  // namespace ctrlfast

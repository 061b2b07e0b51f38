// The factor stage: the sweep of simd/sweep.h, a panel of pivots at a time, and the choice between
// float and double. One thread makes each panel; all share the update.
#include <cmath>

#include "cpu/verdict.h"

namespace ctrlfast::cpu {
namespace {

// Out of line, or GCC keeps the running minimum in memory.
template <class T>
__attribute__((noinline)) T least_of(const T* x, Index count, Index stride) {
  T least = *x;
  for (Index i = 1; i < count; ++i) least = std::min(least, x[i * stride]);
  return least;
}

// The Gram and factor stages in T. The value is NaN if they cannot be trusted.
template <class T>
Solved attempt(const Term& term, const KnownGrams* known, double alpha, bool checked, Use use,
               int threads, Scratch& scratch) {
  const Index order = term.order();
  const Panel<T> matrix = scratch.panel<T>(order, order);
  Panel<T> rows = term.panel<T>(scratch);
  gram(term, known, matrix, rows, threads);
  bool loaded = !known && term.length() <= term.stretch<T>() && !term.lies_as_panel<T>();

  // A value needs the inverse only where the bound ‖A⁻¹‖ ≤ 1 is too weak to vouch for it.
  Swept swept;
  if constexpr (sizeof(T) == 8) {
    const Norms norms = prepare(matrix, alpha);
    const bool invert = use != Use::nothing || !float64_holds({norms.trace, norms.squares, 0, 1});
    swept = sweep(matrix, norms, true, invert, threads);
    if (!std::isfinite(swept.logdet) || !float64_holds(swept.conditioning)) return {NAN, {}};
  } else {
    const Additions additions(term, matrix, (known ? known->count : 0) + threads - 1);
    const Norms norms = prepare(matrix, alpha);
    const bool invert =
        use != Use::nothing || (checked && float32_needs_inverse(term, additions, norms, alpha));
    swept = sweep(matrix, norms, true, invert, threads);
    if (!std::isfinite(swept.logdet)) return {NAN, {}};
    const Trusted trusted = !checked
                                ? Trusted::all
                                : judge_float32(term, additions, swept, alpha, use,
                                                invert ? &matrix : nullptr, rows, loaded, threads);
    if (trusted == Trusted::nothing) return {NAN, {}};
    if (trusted == Trusted::inverse) {
      const Panel<double> widened = scratch.panel<double>(order, order);
      kernels<double>().load(matrix.as_rows(), 0, order, nullptr, widened.data, widened.ld);
      return {swept.logdet / 2, {widened.data, widened.ld, true, -alpha}};
    }
  }
  return {swept.logdet / 2,
          {matrix.data, matrix.ld, sizeof(T) == 8, -alpha,
           loaded && !term.scales ? rows.data : nullptr}};
}

}  // namespace

template <class T>
Swept sweep(const Panel<T>& a, const Norms& norms, bool shifted, bool invert, int threads) {
  const Kernels<T>& k = kernels<T>();
  const Index order = a.rows, width = a.padded_cols();
  const Index step = sweep_step<T>(order);
  Scratch scratch;
  T* excess = scratch.take<T>(order);
  const Panel<T> p = scratch.panel<T>(step, width + step);
  for (Index first = 0; first < order; first += step) {
    const Index count = std::min(step, order - first), from = invert ? 0 : first + count;
    k.eliminate(a.data, order, a.ld, first, count, shifted, invert, p.data, p.ld, excess);
    if (order < kWidePanelOrder) {
      k.update(a.data, order, a.ld, from, p.data, p.ld, count);
      continue;
    }
    multiply<T>({order - from, width - from, count, p.data + from, p.ld, p.data + from, p.ld,
                 a.row(from) + from, a.ld, true, -1, true, 0},
                threads);
  }

  const double smallest = least_of(excess, order, 1);
  const double largest = invert ? -least_of(a.data, order, a.ld + 1) : 1;
  if (invert) k.mirror(a.data, order, a.ld);
  double logdet = shifted ? sum_log1p(excess, order) : 0;
  for (Index i = 0; !shifted && i < order; ++i) logdet += std::log(double{excess[i]});
  return {logdet, {norms.trace, norms.squares, std::isnan(logdet) ? NAN : smallest, largest}};
}

template Swept sweep(const Panel<float>&, const Norms&, bool, bool, int);
template Swept sweep(const Panel<double>&, const Norms&, bool, bool, int);

Solved solve(const Term& term, const KnownGrams* known, double alpha, Precision precision, Use use,
             int threads, Scratch& scratch) {
  if (precision == Precision::float32) {
    return attempt<float>(term, known, alpha, false, use, threads, scratch);
  }
  if (precision == Precision::automatic) {
    if (known || !needs_double(term, alpha, use, term.work())) {
      const Solved narrow = attempt<float>(term, known, alpha, true, use, threads, scratch);
      if (!std::isnan(narrow.value)) return narrow;
    }
    known = nullptr;
  }
  return attempt<double>(term, known, alpha, true, use, threads, scratch);
}

}  // namespace ctrlfast::cpu

// The factor stage: the sweep of simd/sweep.h, a panel of pivots at a time, and the choice between
// float and double. One thread makes each panel; all share the update.
#include <cmath>

#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

template <class T>
Solved attempt(const Term& term, const KnownGrams* known, double alpha, bool checked, bool invert,
               int threads, Scratch& scratch) {
  const Panel<T> matrix = scratch.panel<T>(term.order(), term.order());
  Panel<T> rows = term.panel<T>(scratch);
  gram(term, known, matrix, rows, threads);
  const Norms norms = prepare(matrix, alpha);
  // A value needs the inverse only where the bound ‖A⁻¹‖ ≤ 1 is too weak to vouch for it.
  invert = invert || (checked && !holds<T>({norms.trace, norms.squares, 0, 1}, alpha));
  const Swept swept = sweep(matrix, norms, true, invert, threads);
  if (!std::isfinite(swept.logdet) || (checked && !holds<T>(swept.conditioning, alpha))) {
    return {NAN, {}};
  }
  const bool at_hand = !known && !term.scales && term.length() <= term.stretch<T>();
  return {swept.logdet / 2,
          {matrix.data, matrix.ld, sizeof(T) == 8, -alpha, at_hand ? rows.data : nullptr}};
}

}  // namespace

template <class T>
Swept sweep(const Panel<T>& a, const Norms& norms, bool shifted, bool invert, int threads) {
  const Kernels<T>& k = kernels<T>();
  const Index order = a.rows, width = a.padded_cols();
  const Index step = order >= kWidePanelOrder ? kWidePanel : std::max<Index>(k.lanes, 8);
  Scratch scratch;
  T* excess = scratch.take<T>(order);
  const Panel<T> p = scratch.panel<T>(step, width + step);
  for (Index first = 0; first < order; first += step) {
    const Index count = std::min(step, order - first), from = invert ? 0 : first + count;
    k.eliminate(a.data, order, a.ld, first, count, shifted, invert, p.data, p.ld, excess);
    multiply<T>({order - from, width - from, count, p.data + from, p.ld, p.data + from, p.ld,
                 a.row(from) + from, a.ld, true, -1, true, 0},
                threads);
  }

  T smallest = excess[0], largest = invert ? 0 : 1;
  for (Index i = 0; i < order; ++i) smallest = std::min(smallest, excess[i]);
  for (Index i = 0; invert && i < order; ++i) largest = std::max(largest, -a.row(i)[i]);
  if (invert) k.mirror(a.data, order, a.ld);
  double logdet = shifted ? sum_log1p(excess, order) : 0;
  for (Index i = 0; !shifted && i < order; ++i) logdet += std::log(double{excess[i]});
  return {logdet, {norms.trace, norms.squares, std::isnan(logdet) ? NAN : smallest, largest}};
}

template Swept sweep(const Panel<float>&, const Norms&, bool, bool, int);
template Swept sweep(const Panel<double>&, const Norms&, bool, bool, int);

Solved solve(const Term& term, const KnownGrams* known, double alpha, Precision precision,
             bool invert, int threads, Scratch& scratch) {
  if (precision != Precision::wide) {
    const bool checked = precision == Precision::automatic;
    const Solved narrow = attempt<float>(term, known, alpha, checked, invert, threads, scratch);
    if (!checked || !std::isnan(narrow.value)) return narrow;
    known = nullptr;
  }
  return attempt<double>(term, known, alpha, true, invert, threads, scratch);
}

}  // namespace ctrlfast::cpu

// The factor stage: the sweep of simd/sweep.h, a panel of pivots at a time, and the choice between
// float and double. One thread makes each panel; all share the update.
#include <cmath>

#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

// Out of line, or GCC keeps the running minimum in memory.
template <class T>
__attribute__((noinline)) T least_of(const T* x, Index count, Index stride) {
  T least = *x;
  for (Index i = 1; i < count; ++i) least = std::min(least, x[i * stride]);
  return least;
}

double trace_of(const Panel<float>& matrix) {
  double trace = 0;
  for (Index i = 0; i < matrix.rows; ++i) trace += matrix.row(i)[i];
  return trace;
}

// The exact trace of a term's Gram. `rows` is loaded unless it holds the whole term already.
double squares_of(const Term& term, Panel<float>& rows, bool loaded) {
  double total = 0;
  for (Index first = 0, step = term.stretch<float>(); first < term.length(); first += step) {
    if (!loaded) term.load(first, std::min(step, term.length() - first), rows);
    note_work(20.0 * rows.rows * rows.cols);
    total += kernels<float>().squares(rows.data, rows.rows, rows.cols, rows.ld);
  }
  return total;
}

// A value needs the inverse only where the bound ‖A⁻¹‖ ≤ 1 is too weak to vouch for it.
template <class T>
bool value_needs_inverse(const Norms& norms, double alpha) {
  const Conditioning c{norms.trace, norms.squares, 0, 1};
  if (holds<T>(c, alpha)) return false;
  return sizeof(T) == 8 ||
         !float32_holds_closely(c, alpha, {least_logdet(c), 0, 0, kRoundoff}, Use::nothing);
}

template <class T>
Solved attempt(const Term& term, const KnownGrams* known, double alpha, bool checked, Use use,
               int threads, Scratch& scratch) {
  const Panel<T> matrix = scratch.panel<T>(term.order(), term.order());
  Panel<T> rows = term.panel<T>(scratch);
  gram(term, known, matrix, rows, threads);
  const bool loaded = !known && term.length() <= term.stretch<T>() && !term.lies_as_panel<T>();
  [[maybe_unused]] double trace = 0;
  if constexpr (sizeof(T) == 4) trace = trace_of(matrix);
  const Norms norms = prepare(matrix, alpha);
  const bool invert = use != Use::nothing || (checked && value_needs_inverse<T>(norms, alpha));
  const Swept swept = sweep(matrix, norms, true, invert, threads);
  if (!std::isfinite(swept.logdet)) return {NAN, {}};

  bool stands = !checked || holds<T>(swept.conditioning, alpha, swept.logdet, term.length());
  if constexpr (sizeof(T) == 4) {
    if (!stands) {
      Details details = details_of(matrix, swept, use);
      const auto holds_with = [&](double rounding) {
        details.rounding = rounding;
        return float32_holds_closely(swept.conditioning, alpha, details, use);
      };
      // The rows are read again only if that can change the verdict.
      stands = holds_with(worst_rounding(term.length())) ||
               (holds_with(0) && holds_with(std::abs(squares_of(term, rows, loaded) / trace - 1)));
    }
  }
  if (!stands) return {NAN, {}};
  return {swept.logdet / 2,
          {matrix.data, matrix.ld, sizeof(T) == 8, -alpha,
           loaded && !term.scales ? rows.data : nullptr}};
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

Details details_of(const Panel<float>& matrix, const Swept& swept, Use use) {
  if (use == Use::nothing || use == Use::inverse) return {swept.logdet, 0, 0};
  return {swept.logdet, -trace_of(matrix),
          kernels<float>().squares(matrix.data, matrix.rows, matrix.cols, matrix.ld)};
}

// Rows of low rank have the large eigenvalues of any sample of them, once α makes up for its size.
bool needs_double(const Term& term, double alpha, Use use, double stake) {
  if (stake < kSampledWork || term.scales || term.parts[1].count > 0) return false;
  const Rows& rows = term.parts[0];
  const double d = term.d, budget = kSampleShare * stake;
  // A sample that is nearly square would be ill-conditioned whatever the term is.
  const Index size =
      3 * d * d * d <= budget && 2 * d <= rows.count
          ? 2 * term.d
          : std::min(term.order() / 2, static_cast<Index>(std::sqrt(budget / (2 * d))));
  if (size < kShortestSample) return false;
  Scratch scratch;
  std::int32_t* index = scratch.take<std::int32_t>(size);
  const auto sample_of = [&](Index count) {
    for (Index i = 0; i < count; ++i) {
      const Index at = rows.first + i * rows.count / count;
      index[i] = rows.index ? rows.index[at] : static_cast<std::int32_t>(at);
    }
    return Term({rows.data, rows.dtype, rows.row_stride, rows.col_stride, index, 0, count, 0,
                 rows.inverse_norms},
                {}, term.d);
  };
  alpha *= rows.count;

  // Most terms are too small to fail whatever their rank, and a few rows show that.
  const Term few = sample_of(kShortestSample);
  Panel<float> panel = few.panel<float>(scratch);
  const double trace = alpha / few.size() * squares_of(few, panel, false);
  if (trace * (2 + std::sqrt(term.order())) <= kLargestCondition) return false;

  const Term sample = sample_of(size);
  const Panel<float> matrix = scratch.panel<float>(sample.order(), sample.order());
  panel = sample.panel<float>(scratch);
  gram(sample, nullptr, matrix, panel, 1);
  const Swept swept = sweep(matrix, prepare(matrix, alpha / size), true, true, 1);
  Details details = details_of(matrix, swept, use);
  details.rounding = 0;
  return !float32_gradient_holds(swept.conditioning, alpha / size, details, use);
}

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

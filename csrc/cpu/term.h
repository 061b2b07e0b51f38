// One term ½ logdet(I + αZᵀZ), and its three stages: Gram, factor, gradient.
#pragma once

#include <cmath>
#include <utility>

#include "common/precision.h"
#include "cpu/plan.h"
#include "cpu/pool.h"

namespace ctrlfast::cpu {

// The rows of a term, in one or two parts. Stages copy them into panels, a stretch of the term's
// longer side at a time, so that strides, labels and dtypes end there.
struct Term {
  Rows parts[2];
  Index d = 0;
  const double* scales = nullptr;  // multiply the rows of parts[0], in the Gram stage alone
  bool by_rows = false;            // factor the n × n side, ZZᵀ

  Term(const Rows& first, const Rows& second, Index width)
      : parts{first, second}, d(width), by_rows(size() < width) {}

  Index size() const { return parts[0].count + parts[1].count; }
  Index order() const { return by_rows ? size() : d; }
  Index length() const { return by_rows ? d : size(); }
  double work() const { return kWorkPerTerm + (3.0 * length() + order()) * order() * order(); }

  // The same rows, on the d × d side whatever their number.
  static Term by_columns(const Rows& rows, Index width, const double* scales = nullptr) {
    Term term(rows, {}, width);
    term.by_rows = false;
    term.scales = scales;
    return term;
  }

  // How much of the longer side a panel can hold.
  template <class T>
  Index room() const {
    if (by_rows) return kernels<T>().lanes * kSumBlock;
    const Index fitting = kPanelBytes / (Panel<T>::stride(d) * sizeof(T)) / kSumBlock * kSumBlock;
    return std::clamp(fitting, kShortestPanel, kSumBlock * kBlocksPerFlush);
  }

  // How much it is given. A term that one panel holds is copied only once. Any other comes in short
  // stretches, which leave room in the cache for the caller's rows, and so do scattered rows from
  // memory.
  template <class T>
  Index stretch() const {
    const bool is_scattered = parts[0].index && parts[0].cold_end > 0;
    return !by_rows && (is_scattered || size() > room<T>()) ? kShortestPanel : room<T>();
  }

  template <class T>
  Panel<T> panel(Scratch& scratch) const {
    const Index count = std::min(length(), room<T>());
    return by_rows ? scratch.panel<T>(size(), count) : scratch.panel<T>(count, d);
  }

  // The rows to fetch while [first, first + count) of a term by columns is worked on.
  template <class T>
  Upcoming after(Index first, Index count) const {
    if (parts[0].cold_end == 0 || parts[1].count > 0) return {};
    Rows next = slice(parts[0], first + std::min(size(), stretch<T>()), count);
    next.count = std::clamp<Index>(next.cold_end - next.first, 0, count);
    return {next, bytes_of(next.dtype), d};
  }

  // Copies [first, first + count) of the longer side.
  template <class T>
  void load(Index first, Index count, Panel<T>& panel) const;

  // Whether the caller's rows are a panel as they lie. Wider ones need a panel's padding.
  template <class T>
  bool lies_as_panel() const {
    const Rows& rows = parts[0];
    return d * sizeof(T) <= kWidestInPlaceBytes && !by_rows && !scales && parts[1].count == 0 &&
           !rows.index && !rows.inverse_norms && rows.dtype == kDtypeOf<T> &&
           rows.col_stride == 1 && rows.row_stride == d && (d & (kernels<T>().lanes - 1)) == 0;
  }

  // That stretch, only to be read: where it lies, or loaded into `panel`. A product reads a row
  // past an odd count.
  template <class T>
  Panel<T> view(Index first, Index count, Panel<T>& panel) const {
    if (count % 2 == 0 && lies_as_panel<T>()) {
      const T* rows = static_cast<const T*>(parts[0].data) + (parts[0].first + first) * d;
      return {const_cast<T*>(rows), count, d, d};
    }
    load(first, count, panel);
    return panel;
  }
};

// Grams that are already known, in the type of the first attempt. They stand for a term's rows,
// except for those of `rest`.
struct KnownGrams {
  const void* const* grams = nullptr;  // each d rows of Panel<T>::stride(d); null ones are skipped
  Index count = 0;
  Term rest{{}, {}, 0};
};

// The lower triangle of the term's Gram. If the term fits one panel and does not lie as one, `rows`
// is left holding it.
template <class T>
void gram(const Term& term, const KnownGrams* known, const Panel<T>& out, Panel<T>& rows,
          int threads);

// The lower triangle of the Gram's derivative along `direction`, a term of the same shape and side.
template <class T>
void gram_derivative(const Term& term, const Term& direction, const Panel<T>& out, int threads);

// Scales the lower triangle of M by α. It must come before `sweep`.
template <class T>
Norms prepare(const Panel<T>& matrix, double alpha) {
  return kernels<T>().prepare(matrix.data, matrix.rows, matrix.ld, static_cast<T>(alpha));
}

// Σ log(1 + xᵢ) with few logarithms: (1 + q)(1 + x) = 1 + (q(1 + x) + x) keeps small sums accurate.
template <class T>
double sum_log1p(const T* x, Index count, Index stride = 1) {
  double total = 0, q = 0;
  for (Index i = 0; i < count; ++i, x += stride) {
    q = q * (1.0 + *x) + *x;
    if (!(q > -0.5 && q < 1e100)) total += std::log1p(std::exchange(q, 0));
  }
  return total + std::log1p(q);
}

struct Swept {
  double logdet;  // not finite unless the matrix is positive definite
  Conditioning conditioning;
};

// The pivots that `sweep` gathers for one update.
template <class T>
Index sweep_step(Index order) {
  return order >= kWidePanelOrder ? kWidePanel : std::max<Index>(kernels<T>().lanes, 8);
}

// logdet(A) for A = I + M if `shifted`, else A = M. With `invert`, the matrix becomes −A⁻¹ in full.
template <class T>
Swept sweep(const Panel<T>& matrix, const Norms& norms, bool shifted, bool invert, int threads);

// scale·matrix: what a term's rows are multiplied by to give a gradient.
struct Operator {
  const void* matrix = nullptr;
  Index ld = 0;
  bool is_double = false;
  double scale = 1;
  const void* rows = nullptr;  // the term's rows as one panel of the same type, if they are at hand
};

// Leaves `automatic` only where the first attempt is in float.
inline Precision resolve(Precision precision, Dtype input) {
  return precision == Precision::automatic && input == Dtype::f64 ? Precision::float64 : precision;
}

struct Solved {
  double value = 0;   // NaN if it cannot be trusted
  Operator gradient;  // α(I + αG)⁻¹, if it has a use and the value is a number
};

// The Gram and factor stages, in float and then in double if need be. `precision` is resolved.
// The result lives in `scratch`.
Solved solve(const Term& term, const KnownGrams* known, double alpha, Precision precision, Use use,
             int threads, Scratch& scratch);

// The sum of operators on the d side, in double if any of them is.
Operator fold(const Operator* operators, int count, Index d, Scratch& scratch);

// The gradient stage for one part of a term: its rows of ZM on the d side, or of MZ on the n side.
// If nothing else will be added to these rows, `is_last` also projects normalised ones.
void apply(const Term& term, int part, const Operator& op, const Output& out, bool accumulate,
           bool is_last, int threads);

// Folds the projection of normalised rows into the operator of a term by rows, which spares a pass
// over its gradient. It overwrites the matrix. If α is too small for this to be accurate, it
// changes nothing and returns false.
bool fold_projection(const Rows& rows, double alpha, Operator& op);

// For each of the rows, out += weights[i]·zᵢM, and forms[i] ← zᵢMzᵢᵀ. `out` may be absent.
void apply_weighted(const Rows& rows, Index d, const Operator& op, const double* weights,
                    const Output& out, double* forms);

// A product, split by rows of C over the threads that it is worth.
template <class T>
void multiply(const Product<T>& job, int threads) {
  const double work = (job.lower_from < 0 ? 2.0 : 1.0) * job.rows * job.cols * job.depth;
  threads = useful_threads(threads, work);
  if (threads == 1) return kernels<T>().product(job);
  // A triangle goes in more and thinner stripes, longest first.
  const Index wanted = job.lower_from < 0 ? threads : 4 * threads;
  const Index height = round_up((job.rows + wanted - 1) / wanted, 16);
  const Index stripes = (job.rows + height - 1) / height;
  parallel_for(stripes, threads, [&](Index i) {
    const Index top = (stripes - 1 - i) * height;
    Product<T> stripe = job;
    stripe.rows = std::min(height, job.rows - top);
    stripe.a += job.a_transposed ? top : top * job.lda;
    stripe.c += top * job.ldc;
    if (job.lower_from >= 0) stripe.lower_from += top;
    kernels<T>().product(stripe);
  });
}

template <class T>
void Term::load(Index first, Index count, Panel<T>& panel) const {
  const auto copy = kernels<T>().load;
  const Index split = parts[0].count;
  const Index begin = by_rows ? 0 : first, end = by_rows ? size() : first + count;
  const Index col = by_rows ? first : 0, middle = std::clamp(split, begin, end);
  panel.rows = end - begin;
  panel.cols = by_rows ? count : d;
  if (middle > begin) {
    copy(slice(parts[0], begin, middle - begin), col, panel.cols, scales ? scales + begin : nullptr,
         panel.data, panel.ld);
  }
  if (end > middle) {
    copy(slice(parts[1], middle - split, end - middle), col, panel.cols, nullptr,
         panel.row(middle - begin), panel.ld);
  }
}

}  // namespace ctrlfast::cpu

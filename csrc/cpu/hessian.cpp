// Hessian-vector products. For one term, let X be the inverse of I + αG on its smaller side, and S
// the derivative of the Gram G along the direction V. The gradient is αX applied to Z, so its
// derivative is αX applied to V, less α²XSX applied to Z. Those are the Gram, factor and gradient
// stages again.
//
// With normalised rows the terms see the unit rows U and their direction U′, which is kept in
// scratch, and the gradient at U is summed beside its derivative. `to_raw_rows` then applies the
// chain rule.
//
// An entry is tried in float, and done again in double unless an estimate of its worst error is
// small beside the product that came out.
#include <atomic>
#include <cmath>

#include "cpu/normalize.h"
#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

// Sizes between this and its inverse can be multiplied in float without underflow or overflow.
constexpr double kLeastSize = 1e-18;

bool is_moderate(double size) { return size >= kLeastSize && size <= 1 / kLeastSize; }

template <class T>
double dot(const T* x, const T* y, Index cols) {
  double result;
  kernels<T>().row_dots(x, y, 1, cols, 0, &result);
  return result;
}

template <class T>
class Entry {
 public:
  Entry(const HessianProducts& job, Index entry, int threads)
      : job_(job.rates),
        entry_(entry),
        threads_(threads),
        d_(job_.source[0].rows.cols),
        terms_(job_.terms()),
        dtype_(job_.source[0].rows.dtype),
        errors_(scratch_.zeros<double>(terms_)) {
    for (int s = 0; s < 2 && job_.source[s].rows.data; ++s) {
      Side& side = sources_[s];
      const Index n = job_.source[s].rows.rows;
      side.buckets = Buckets(job_.batch, job_.source[s], entry, job_.classes, 0, threads, scratch_);
      side.product = Output(job.product[s], dtype_, entry * n * d_);
      if (side.product.data) {
        const bool in_place = side.product.is_double || sizeof(T) == 4;
        side.sum = in_place ? side.product : scratch_matrix(n);
        if (job_.source[s].normalize) side.gradient = scratch_matrix(n);
      }
      side.has_direction = job.direction[s].data;
      side.direction = side.has_direction ? entry_rows(job_.batch, job.direction[s], entry)
                                          : Rows{scratch_.zeros<T>(d_), kDtypeOf<T>, 0, 1};
      read_direction(side, n);
    }
  }

  // Writes the outputs, and says whether they can be trusted. If not, they may be unfinished.
  bool run() {
    failed_ = !(eps_sq_ > 0 && std::isfinite(eps_sq_));
    for (int s = 0; s < 2; ++s) add_pooled(s);
    share_out(
        job_.classes, threads_,
        [&](Index j) {
          return Term(sources_[0].buckets.of(j), sources_[1].buckets.of(j), d_).work();
        },
        [&](Index j, int threads) { add_class(j, threads); });
    if (failed_) return false;
    double size = 0, error = 0;
    for (Side& side : sources_) size += finish(side);
    for (Index t = 0; t < terms_; ++t) error += errors_[t];
    return !checks_error_ ||
           (error <= kGradientTolerance * kGradientTolerance * size && std::isfinite(size));
  }

  void make_nan() const {
    for (const Side& side : sources_) {
      side.product.fill_rows(side.buckets.all(), d_, NAN);
      side.product.fill_rows(side.buckets.dropped(), d_, 0);
    }
  }

 private:
  struct Side {
    Buckets buckets;
    Rows direction;  // the whole matrix V, or U′
    Output product;
    Output sum;  // of the terms, which may nearly cancel: `product` itself, unless that would round
    Output gradient;            // at the unit rows, if they are normalised
    double* squares = nullptr;  // of each row of V, over rᵢ² if the rows are normalised
    double* growth = nullptr;   // rᵢ′/rᵢ = uᵢ·vᵢ/rᵢ, or 0 for a row shorter than kLeastNorm
    bool has_direction = false, written = false;
  };

  // Measures V, and with normalised rows replaces it by uᵢ′ = vᵢ/rᵢ − (rᵢ′/rᵢ)uᵢ.
  void read_direction(Side& side, Index n) {
    const Kernels<T>& k = kernels<T>();
    const double* inverse_norms = side.buckets.all().inverse_norms;
    if (!inverse_norms && !checks_error_) return;
    side.squares = scratch_.take<double>(n);
    Panel<T> moved;
    if (inverse_norms) {
      moved = scratch_.panel<T>(n, d_);
      side.growth = scratch_.take<double>(n);
      side.direction.inverse_norms = inverse_norms;
    }
    for_each_block(side.buckets.all(), d_, threads_, [&](const Rows& rows) {
      Scratch scratch;
      const Panel<T> v = loaded(same_rows(side.direction, rows), scratch);
      const Panel<T> u = inverse_norms ? loaded(rows, scratch) : Panel<T>{};
      for (Index i = 0; i < rows.count; ++i) {
        const Index row = row_number(rows, i);
        side.squares[row] = dot(v.row(i), v.row(i), d_);
        if (!inverse_norms) continue;
        const bool is_short = inverse_norms[row] == kLargestInverseNorm;
        side.growth[row] = is_short ? 0 : dot(u.row(i), v.row(i), d_);
        k.combine(d_, 0, moved.row(row), 1, v.row(i));
        k.combine(d_, 1, moved.row(row), static_cast<T>(-side.growth[row]), u.row(i));
      }
    });
    if (inverse_norms) side.direction = moved.as_rows();
  }

  void add_pooled(int s) {
    const Family& family = job_.pooled[s];
    if (!family.present()) return;
    Rows parts[2];
    parts[s] = sources_[s].buckets.all();
    add_term(job_.pooled_term(s), parts, family, family.constant, threads_);
    sources_[s].written = true;
  }

  void add_class(Index j, int threads) {
    const Rows both[2] = {sources_[0].buckets.of(j), sources_[1].buckets.of(j)};
    if (job_.joint.present()) {
      add_term(job_.joint_term(j), both, job_.joint, job_.joint.constant, threads);
    }
    for (int s = 0; s < 2; ++s) {
      const Family& family = job_.within[s];
      if (!family.present()) continue;
      Rows parts[2];
      parts[s] = both[s];
      const double weight = family.weight(both[s].count, sources_[s].buckets.all().count,
                                          both[0].count + both[1].count);
      add_term(job_.within_term(s, j), parts, family, weight, threads);
    }
  }

  // Adds term t, which has `parts[s]` of source s, to the outputs.
  void add_term(Index t, const Rows (&parts)[2], const Family& family, double weight, int threads) {
    const Term term(parts[0], parts[1], d_);
    const Term direction(same_rows(sources_[0].direction, parts[0]),
                         same_rows(sources_[1].direction, parts[1]), d_);
    if (term.size() == 0 || failed_) return;
    const Index m = term.order();
    const double alpha = family.alpha_scale * d_ / (term.size() * eps_sq_);
    if (job_.term_weights) weight *= job_.term_weights[entry_ * terms_ + t];

    Scratch scratch;
    const Panel<T> inverse = scratch.panel<T>(m, m), moved = scratch.panel<T>(m, m);
    Panel<T> rows = term.panel<T>(scratch);
    gram(term, nullptr, inverse, rows, threads);
    const Swept swept = sweep(inverse, prepare(inverse, alpha), true, true, threads);
    if (!stands(t, term, swept, alpha, weight)) return failed_.store(true);

    // `inverse` holds −X, and `moved` first αS, then αXSX.
    gram_derivative(term, direction, moved, threads);
    prepare(moved, alpha);
    kernels<T>().mirror(moved.data, m, moved.ld);
    const Panel<T> half = scratch.panel<T>(m, m);
    // The rounding errors of the first product are harmless only while X stands between them and
    // the rows. So the order depends on the side, and the result is not made symmetric.
    const auto times_inverse = [&](const Panel<T>& x, bool from_left, const Panel<T>& out) {
      const Panel<T>&a = from_left ? inverse : x, &b = from_left ? x : inverse;
      multiply<T>({m, out.padded_cols(), m, a.data, a.ld, b.data, b.ld, out.data, out.ld}, threads);
    };
    times_inverse(moved, term.by_rows, half);
    times_inverse(half, !term.by_rows, moved);

    const Operator first{inverse.data, inverse.ld, sizeof(T) == 8, -alpha * weight};
    const Operator second{moved.data, moved.ld, sizeof(T) == 8, -alpha * weight};
    for (int s = 0; s < 2; ++s) {
      const Side& side = sources_[s];
      if (!side.product.data) continue;
      const bool adds = side.written || (&family == &job_.within[s] && job_.joint.present());
      apply(direction, s, first, side.sum, adds, false, threads);
      apply(term, s, second, side.sum, true, false, threads);
      if (side.gradient.data) apply(term, s, first, side.gradient, adds, false, threads);
    }
  }

  // Whether to go on with a term. In float this also records the square of its estimated error: the
  // relative error of X, times the most that the term can add to the product, which is α‖X‖‖V‖.
  bool stands(Index t, const Term& term, const Swept& swept, double alpha, double weight) {
    const Conditioning& c = swept.conditioning;
    if (!std::isfinite(swept.logdet)) return false;
    if (sizeof(T) == 8) return float64_holds(c);
    if (!checks_error_) return true;
    double squares = 0;
    bool has_direction = false;
    for (int s = 0; s < 2; ++s) {
      const Rows& rows = term.parts[s];
      has_direction |= rows.count > 0 && sources_[s].has_direction;
      for (Index i = 0; i < rows.count; ++i) squares += sources_[s].squares[row_number(rows, i)];
    }
    const double relative = kWorstRounding * condition(c);
    errors_[t] = std::pow(relative * weight * alpha * c.inverse_diagonal, 2) * squares;
    // The diagonal of X can hide one direction in which X is large, and `inverse_norm` cannot.
    const Float32Term found(c, alpha, swept.logdet, term.order(), kSumBlock, Use::rows);
    return relative / c.inverse_diagonal * found.inverse_norm <= kGradientTolerance &&
           is_moderate(alpha) && is_moderate(c.trace) && (is_moderate(squares) || !has_direction);
  }

  // Completes a source's product, and returns its sum of squares at the scale of the terms' rows.
  double finish(const Side& side) {
    if (!side.product.data) return 0;
    const Rows& all = side.buckets.all();
    side.product.fill_rows(side.buckets.dropped(), d_, 0);
    const int s = static_cast<int>(&side - sources_);
    if (!side.written && !job_.within[s].present() && !job_.joint.present()) {
      side.product.fill_rows(all, d_, 0);
      return 0;
    }
    if (!side.squares && side.sum.data == side.product.data) return 0;
    for_each_block(all, d_, threads_, [&](const Rows& rows) {
      Scratch scratch;
      const Panel<T> product = loaded(side.sum.rows(rows, d_), scratch);
      if (rows.inverse_norms) {
        to_raw_rows(side, rows, product, scratch);
      } else if (side.sum.data != side.product.data) {
        kernels<T>().store(product.data, product.ld, d_, 1, false, side.product.rows(rows, d_));
      }
      for (Index i = 0; checks_error_ && i < rows.count; ++i) {
        side.squares[row_number(rows, i)] = dot(product.row(i), product.row(i), d_);
      }
    });
    double total = 0;
    for (Index i = 0; checks_error_ && i < all.count; ++i)
      total += side.squares[row_number(all, i)];
    return total;
  }

  // The gradient of a raw row is (g − (u·g)u)/r. With c = r′/r, its derivative is
  //   (g′ − cg − (u·g)u′ − (u·g′ + u′·g − c·u·g)u)/r.
  // `product` holds g′, and is left with the bracket. The output gets the whole.
  void to_raw_rows(const Side& side, const Rows& rows, const Panel<T>& product, Scratch& scratch) {
    const Kernels<T>& k = kernels<T>();
    const Panel<T> units = loaded(rows, scratch);
    const Panel<T> gradient = loaded(side.gradient.rows(rows, d_), scratch);
    for (Index i = 0; i < rows.count; ++i) {
      const Index row = row_number(rows, i);
      const double inverse = rows.inverse_norms[row], c = side.growth[row];
      const T *u = units.row(i), *g = gradient.row(i);
      const T* moved = static_cast<const T*>(side.direction.data) + row * side.direction.row_stride;
      T* const result = product.row(i);
      if (inverse != kLargestInverseNorm) {
        const double radial = dot(u, g, d_);
        const double along = dot(u, result, d_) + dot(moved, g, d_) - c * radial;
        k.combine(d_, 1, result, static_cast<T>(-c), g);
        k.combine(d_, 1, result, static_cast<T>(-radial), moved);
        k.combine(d_, 1, result, static_cast<T>(-along), u);
      }
      k.store(result, 0, d_, static_cast<T>(inverse), false,
              side.product.rows(slice(rows, i, 1), d_));
    }
  }

  Output scratch_matrix(Index n) { return {scratch_.take<T>(n * d_), kDtypeOf<T>, 0}; }

  Panel<T> loaded(const Rows& rows, Scratch& scratch) const {
    const Panel<T> panel = scratch.panel<T>(rows.count, d_);
    kernels<T>().load(rows, 0, d_, nullptr, panel.data, panel.ld);
    return panel;
  }

  Scratch scratch_;
  const Rates& job_;
  const Index entry_;
  const int threads_;
  const Index d_, terms_;
  const Dtype dtype_;
  const double eps_sq_ = job_.eps_sq.get();
  const bool checks_error_ = sizeof(T) == 4 && job_.precision == Precision::automatic;
  double* const errors_;  // by term
  Side sources_[2];
  std::atomic<bool> failed_{false};
};

void run_entry(const HessianProducts& job, Index entry, int threads) {
  const Precision precision = resolve(job.rates.precision, job.rates.source[0].rows.dtype);
  if (precision != Precision::float64 && Entry<float>(job, entry, threads).run()) return;
  Entry<double> in_double(job, entry, threads);
  if (!in_double.run()) in_double.make_nan();
}

}  // namespace

void run(const HessianProducts& job, const Poll& poll) {
  const Rates& rates = job.rates;
  const Strided& first = rates.source[0].rows;
  for (int s = 0; s < 2; ++s) {
    Output(job.product[s], first.dtype, 0)
        .expect(rates.batch.size * rates.source[s].rows.rows * first.cols);
  }
  const Rows rows = slice({}, 0, first.rows + rates.source[1].rows.rows);
  const double work = 3 * Term(rows, {}, first.cols).work() + rates.terms() * kWorkPerTerm;
  run_job(poll, [&](int threads) {
    const Scratch keeps_blocks_between_entries;
    share_out(
        rates.batch.size, threads, [&](Index) { return work; },
        [&](Index entry, int threads) { run_entry(job, entry, threads); });
  });
}

}  // namespace ctrlfast::cpu

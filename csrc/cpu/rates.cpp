// The primitive: which terms of a batch entry are solved when, and how their gradients meet.
//
// A class is "long" if it has at least d rows. Its Gram is made once, and summed into the pooled
// and joint Grams; and every d-side operator that its rows take part in is folded into one product.
// Threads share out entries, or classes, or the stages of one large term.
#include "cpu/rates.h"

#include <cmath>

#include "cpu/lanes.h"
#include "cpu/normalize.h"
#include "cpu/span.h"
#include "cpu/verdict.h"

namespace ctrlfast::cpu {
namespace {

class Entry {
 public:
  Entry(const Rates& job, Index entry, int threads)
      : job_(job),
        entry_(entry),
        threads_(threads),
        d_(job.source[0].rows.cols),
        terms_(job.terms()),
        dtype_(job.source[0].rows.dtype),
        precision_(resolve(job.precision, dtype_)),
        soft_(job.source[0].membership.data),
        has_classes_(job.within[0].present() || job.within[1].present() || job.joint.present()),
        values_(job.values, dtype_, entry * terms_),
        weighted_(scratch_.zeros<double>(terms_)) {
    for (int s = 0; s < 2 && job.source[s].rows.data; ++s) {
      const Index n = job.source[s].rows.rows;
      const Index long_from = has_classes_ && !soft_ ? std::max(d_, kShortestLongClass) : n + 1;
      sources_[s].buckets =
          Buckets(job.batch, job.source[s], entry, job.classes, long_from, threads, scratch_);
      sources_[s].gradient = Output(job.gradient[s], dtype_, entry * n * d_);
    }
  }

  void run() {
    const Index n = job_.source[0].rows.rows;
    const Output by_weight(job_.gradient_membership, dtype_, entry_ * n * job_.classes);
    double total = NAN;
    if (eps_sq_ > 0 && std::isfinite(eps_sq_)) {
      if (precision_ == Precision::automatic && long_classes_need_double()) {
        precision_ = Precision::float64;
      }
      for (int s = 0; s < 2; ++s) {
        if (has_classes_ && !soft_) find_long_grams(s);
        solve_pooled(s);
      }
      if (soft_) {
        solve_soft_classes(by_weight);
      } else if (has_classes_) {
        share_out(
            job_.classes, threads_, [&](Index j) { return joint_term(j).work(); },
            [&](Index j, int threads) { solve_class(j, threads); });
      }
      total = 0;
      for (Index t = 0; t < terms_; ++t) total += weighted_[t];
    }
    Output(job_.total, dtype_, entry_).set(0, total);
    by_weight.fill_rows(sources_[0].buckets.dropped(), job_.classes, 0);
    for (const Side& side : sources_) side.gradient.fill_rows(side.buckets.dropped(), d_, 0);
    if (!std::isnan(total)) return;
    values_.fill(0, terms_, NAN);
    by_weight.fill_rows(sources_[0].buckets.all(), job_.classes, NAN);
    for (const Side& side : sources_) side.gradient.fill_rows(side.buckets.all(), d_, NAN);
  }

 private:
  struct Side {
    Buckets buckets;
    Output gradient;
    const void** grams = nullptr;  // by class, and null for a short one
    Operator pooled;               // still to be applied to the long classes
    bool short_written = false, long_written = false;
  };

  Term joint_term(Index j) const {
    return {sources_[0].buckets.of(j), sources_[1].buckets.of(j), d_};
  }

  double outer_weight(Index t) const {
    return job_.term_weights ? job_.term_weights[entry_ * terms_ + t] : 1;
  }

  // Solves and records term t. The operator that comes back includes the term's weight.
  Solved record(Index t, const Term& term, const KnownGrams* known, double alpha, double weight,
                bool invert, int threads, Scratch& scratch) {
    Solved solved;
    if (term.size() > 0) {
      const Use use = !invert ? Use::nothing : term.scales ? Use::weighted_rows : Use::rows;
      solved = solve(term, known, alpha, precision_, use, threads, scratch);
      weighted_[t] = weight * outer_weight(t) * solved.value;
      solved.gradient.scale *= weight * outer_weight(t);
    }
    values_.set(t, solved.value);
    return solved;
  }

  double alpha(const Family& family, Index rows) const {
    return family.alpha_scale * d_ / (rows * eps_sq_);
  }

  // Grams that terms share must have one type. It is double if a few classes, spread over all,
  // agree that it must be.
  bool long_classes_need_double() const {
    if (soft_ || !job_.within[0].present()) return false;
    const Buckets& buckets = sources_[0].buckets;
    const Use use = sources_[0].gradient.data ? Use::rows : Use::nothing;
    const Index asked = std::min(job_.classes, kSampledClasses);
    const double stake = Term(buckets.all(), {}, d_).work();
    Index rows = 0;
    for (Index i = 0; i < asked; ++i) {
      const Index j = i * job_.classes / asked, size = buckets.size(j);
      if (!buckets.is_long(j)) continue;
      if (!needs_double({buckets.of(j), {}, d_}, alpha(job_.within[0], size), use, stake))
        return false;
      rows += size;
    }
    return 2 * rows * job_.classes >= asked * buckets.all().count;
  }

  void find_long_grams(int s) {
    Side& side = sources_[s];
    const Buckets& buckets = side.buckets;
    const int users = job_.pooled[s].present() + job_.within[s].present() + job_.joint.present();
    if (users < 2 || buckets.short_rows().count == buckets.all().count) return;
    side.grams = scratch_.zeros<const void*>(job_.classes);
    with_type(precision_ == Precision::float64, [&](auto tag) {
      using T = decltype(tag);
      const Index ld = Panel<T>::stride(d_);
      Index count = 0;
      for (Index j = 0; j < job_.classes; ++j) count += buckets.is_long(j);
      T* const grams = scratch_.take<T>(count * d_ * ld);
      for (Index j = 0, i = 0; j < job_.classes; ++j) {
        if (buckets.is_long(j)) side.grams[j] = grams + i++ * d_ * ld;
      }
      share_out(
          job_.classes, threads_,
          [&](Index j) { return side.grams[j] ? 1.0 * buckets.size(j) * d_ * d_ : 0; },
          [&](Index j, int threads) {
            if (!side.grams[j]) return;
            const Term term = Term::by_columns(buckets.of(j), d_);
            Scratch scratch;
            Panel<T> rows = term.panel<T>(scratch);
            T* out = static_cast<T*>(const_cast<void*>(side.grams[j]));
            gram<T>(term, nullptr, {out, d_, d_, ld}, rows, threads);
          });
    });
  }

  void solve_pooled(int s) {
    Side& side = sources_[s];
    const Family& family = job_.pooled[s];
    const Term term(side.buckets.all(), {}, d_);
    const bool in_classes = job_.within[s].present() || job_.joint.present();
    if (!family.present()) {
      // Hard classes write every row. Soft ones only add, and a source with no terms has no writer.
      if (soft_ || !in_classes) side.gradient.fill_rows(side.buckets.all(), d_, 0);
      return;
    }
    const Term rest = Term::by_columns(side.buckets.short_rows(), d_);
    const KnownGrams known{side.grams, job_.classes, rest};
    Operator op =
        record(job_.pooled_term(s), term, side.grams ? &known : nullptr, alpha(family, term.size()),
               family.constant, side.gradient.data, threads_, scratch_)
            .gradient;
    if (!side.gradient.data || !op.matrix) return;
    side.short_written = true;
    side.long_written = !side.grams;
    if (side.grams) {
      op.rows = nullptr;
      side.pooled = op;
    }
    const bool folded = !in_classes && term.by_rows && term.parts[0].inverse_norms &&
                        fold_projection(term.parts[0], alpha(family, term.size()), op);
    apply(side.grams ? rest : term, 0, op, side.gradient, false, !in_classes && !folded, threads_);
  }

  void solve_class(Index j, int threads) {
    Scratch scratch;
    const Term joint = joint_term(j);
    const void* grams[2];
    Operator waiting[2][3];
    int count[2] = {};
    bool written[2];
    for (int s = 0; s < 2; ++s) {
      const Side& side = sources_[s];
      const bool is_long = side.buckets.is_long(j);
      grams[s] = side.grams ? side.grams[j] : nullptr;
      written[s] = is_long ? side.long_written : side.short_written;
      if (is_long && side.pooled.matrix) waiting[s][count[s]++] = side.pooled;
    }
    // An n-side operator is applied at once; a d-side one waits for the others.
    const auto use = [&](int s, const Term& term, int part, const Operator& op, bool is_last) {
      if (!sources_[s].gradient.data || !op.matrix) return;
      if (term.by_rows) {
        apply(term, part, op, sources_[s].gradient, written[s], is_last && count[s] == 0, threads);
        written[s] = true;
      } else {
        waiting[s][count[s]++] = op;
      }
    };

    if (job_.joint.present()) {
      KnownGrams known{
          grams, 2, {grams[0] ? Rows{} : joint.parts[0], grams[1] ? Rows{} : joint.parts[1], d_}};
      known.rest.by_rows = false;
      Operator op = record(job_.joint_term(j), joint, grams[0] || grams[1] ? &known : nullptr,
                           alpha(job_.joint, joint.size()), job_.joint.constant,
                           sources_[0].gradient.data || sources_[1].gradient.data, threads, scratch)
                        .gradient;
      if (!joint.by_rows) op.rows = nullptr;
      for (int s = 0; s < 2; ++s) use(s, joint, s, op, !job_.within[s].present());
    }
    for (int s = 0; s < 2; ++s) {
      const Family& family = job_.within[s];
      const Side& side = sources_[s];
      const Term term(joint.parts[s], {}, d_);
      if (family.present()) {
        const KnownGrams known{&grams[s], 1, Term::by_columns({}, d_)};
        const double weight = family.weight(term.size(), side.buckets.all().count, joint.size());
        use(s, term, 0,
            record(job_.within_term(s, j), term, grams[s] ? &known : nullptr,
                   alpha(family, term.size()), weight, side.gradient.data, threads, scratch)
                .gradient,
            true);
      }
      if (count[s] == 0) continue;
      apply(Term::by_columns(joint.parts[s], d_), 0, fold(waiting[s], count[s], d_, scratch),
            side.gradient, written[s], true, threads);
    }
  }

  // With shares pᵢ = mᵢⱼ/nⱼ and M = (d/ε²)A⁻¹: ∂Rⱼ/∂zᵢ = pᵢzᵢM, and
  // ∂Rⱼ/∂mᵢⱼ = (qᵢ − Σₗ pₗqₗ)/(2nⱼ) with qᵢ = zᵢMzᵢᵀ. That sum is d − tr A⁻¹ without its
  // cancellation.
  void solve_soft_class(Index j, const Output& gradient, const Output& by_weight, int threads) {
    const Family& family = job_.within[0];
    const Rows& rows = sources_[0].buckets.all();
    const Index n = rows.count, t = job_.within_term(0, j);
    Scratch scratch;
    double *shares = scratch.take<double>(n), *roots = scratch.take<double>(n);
    double* forms = scratch.take<double>(n);
    const Rows membership = entry_rows(job_.batch, job_.source[0].membership, entry_);
    const double mass = read_weights(same_rows(membership, rows), j, shares);
    for (Index i = 0; i < n; ++i) roots[i] = std::sqrt(shares[i] = mass > 0 ? shares[i] / mass : 0);
    const bool invert = gradient.data || by_weight.data;
    // A class of no mass is still summed, so that a NaN among the rows shows.
    const Solved solved =
        record(t, Term::by_columns(rows, d_, roots), nullptr, alpha(family, 1),
               mass > 0 ? family.weight(mass, n, mass) : 0, invert, threads, scratch);
    if (!invert || !solved.gradient.matrix) return;
    apply_weighted(rows, d_, solved.gradient, shares, gradient, forms);
    double mean = 0;
    for (Index i = 0; i < n; ++i) mean += shares[i] * forms[i];
    const double through_weight = outer_weight(t) * family.per_source / n * solved.value;
    for (Index i = 0; i < n; ++i) {
      by_weight.set(row_number(rows, i) * job_.classes + j,
                    mass > 0 ? (forms[i] - mean) / (2 * mass) + through_weight : 0);
    }
  }

  // Every class adds to every row, so each range of classes but the first has a gradient of its
  // own.
  void solve_soft_classes(const Output& by_weight) {
    const Side& side = sources_[0];
    const Index k = job_.classes, size = job_.source[0].rows.rows * d_;
    const double work = k * Term::by_columns(side.buckets.all(), d_).work();
    const Index ranges = std::min<Index>(k, useful_threads(threads_, work));
    with_type(dtype_ == Dtype::f64, [&](auto tag) {
      using T = decltype(tag);
      T* total = static_cast<T*>(side.gradient.data);
      T* extra = total ? scratch_.zeros<T>((ranges - 1) * size) : nullptr;
      parallel_for(ranges, threads_, [&](Index r) {
        const Output gradient = r == 0 ? side.gradient : Output(extra, dtype_, (r - 1) * size);
        for (Index j = k * r / ranges; j < k * (r + 1) / ranges; ++j) {
          solve_soft_class(j, gradient, by_weight, ranges == 1 ? threads_ : 1);
        }
      });
      for (Index r = 1; total && r < ranges; ++r) {
        for (Index i = 0; i < size; ++i) total[i] += extra[(r - 1) * size + i];
      }
    });
    project(side.buckets.all(), d_, side.gradient, threads_);
  }

  Scratch scratch_;
  const Rates& job_;
  const Index entry_;
  const int threads_;
  const Index d_, terms_;
  const Dtype dtype_;
  Precision precision_;
  const bool soft_, has_classes_;
  const double eps_sq_ = job_.eps_sq.get();
  const Output values_;
  double* const weighted_;
  Side sources_[2];
};

}  // namespace

void run_rates(const Rates& job, int threads) {
  if (suits_lanes(job)) {
    return run_in_lanes(job, threads, [&](Index entry) { Entry(job, entry, 1).run(); });
  }
  const Source& source = job.source[0];
  const Rows rows = slice({}, 0, source.rows.rows + job.source[1].rows.rows);
  const double work =
      Term(rows, {}, source.rows.cols).work() * (source.membership.data ? job.classes : 1) +
      job.terms() * kWorkPerTerm;
  const Scratch keeps_blocks_between_entries;
  share_out(
      job.batch.size, threads, [&](Index) { return work; },
      [&](Index entry, int threads) {
        const auto solve = [&](const Rates& small) { Entry(small, 0, threads).run(); };
        if (source.membership.data && run_in_span(job, entry, solve)) return;
        Entry(job, entry, threads).run();
      });
}

void run(const Rates& job, const Poll& poll) {
  const Strided& first = job.source[0].rows;
  for (int s = 0; s < 2; ++s) {
    Output(job.gradient[s], first.dtype, 0)
        .expect(job.batch.size * job.source[s].rows.rows * first.cols);
  }
  Output(job.gradient_membership, first.dtype, 0).expect(job.batch.size * first.rows * job.classes);
  run_job(poll, [&](int threads) { run_rates(job, threads); });
}

}  // namespace ctrlfast::cpu

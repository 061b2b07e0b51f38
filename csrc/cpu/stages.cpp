// The Gram, factor and gradient stages as jobs of their own.
#include <cmath>

#include "cpu/normalize.h"
#include "cpu/verdict.h"

namespace ctrlfast::cpu {
namespace {

// Runs body(entry, buckets, threads for it) for each entry of a source.
template <class Body>
void for_each_entry(const Batch& batch, const Source& source, Index classes, int threads,
                    const Body& body) {
  const Index d = source.rows.cols;
  const double work = Term::by_columns(slice({}, 0, source.rows.rows), d).work() *
                      (source.membership.data ? classes : 1);
  share_out(
      batch.size, threads, [&](Index) { return work; },
      [&](Index entry, int threads) {
        Scratch scratch;
        body(entry, Buckets(batch, source, entry, classes, 0, threads, scratch), threads);
      });
}

// Writes one entry's outputs, unless it is `checked` and float cannot be trusted with it.
template <class T>
bool factor_entry(const Factors& job, Index entry, bool checked, int threads) {
  const Index m = job.matrices.rows;
  const double eps_sq = job.eps_sq.get();
  const double alpha = !job.moment ? 1 : eps_sq > 0 && std::isfinite(eps_sq) ? m / eps_sq : NAN;
  const Output gradient(job.gradient, job.matrices.dtype, entry * m * m);
  Scratch scratch;
  const Panel<T> a = scratch.panel<T>(m, m);
  const Rows given = entry_rows(job.batch, job.matrices, entry);
  kernels<T>().load(given, 0, m, nullptr, a.data, a.ld);
  const Norms norms = prepare(a, alpha);
  const Swept swept = sweep(a, norms, job.moment, checked || gradient.data, threads);
  const bool finite = std::isfinite(swept.logdet);
  if constexpr (sizeof(T) == 4) {
    const Use use = gradient.data ? Use::inverse : Use::nothing;
    if (checked && !(finite && (job.moment ? float32_moment_stands(given, swept, alpha, use, a)
                                           : float32_logdet_holds(swept.conditioning)))) {
      return false;
    }
  }
  const double half = job.moment ? 0.5 : 1;
  Output(job.values, job.matrices.dtype, entry).set(0, finite ? half * swept.logdet : NAN);
  if (!finite) {
    gradient.fill(0, m * m, NAN);
  } else if (gradient.data) {
    kernels<T>().store(a.data, a.ld, m, static_cast<T>(-half * alpha), false,
                       gradient.rows(slice({}, 0, m), m));
  }
  return true;
}

void run_stage(const Grams& job, int threads) {
  const Source& source = job.source;
  const Index d = source.rows.cols, k = job.classes;
  const bool soft = source.membership.data;
  for_each_entry(
      job.batch, source, k, threads, [&](Index entry, const Buckets& buckets, int threads) {
        const auto rows_of = [&](Index j) { return soft ? buckets.all() : buckets.of(j); };
        const auto work = [&](Index j) { return (rows_of(j).count + 1.0) * d * d; };
        share_out(k, threads, work, [&](Index j, int threads) {
          const Rows rows = rows_of(j);
          double* out = job.grams + (entry * k + j) * d * d;
          Scratch scratch;
          double mass = rows.count, *roots = soft ? scratch.take<double>(rows.count) : nullptr;
          if (soft) {
            mass = read_weights(same_rows(entry_rows(job.batch, source.membership, entry), rows), j,
                                roots);
          }
          for (Index i = 0; soft && i < rows.count; ++i) roots[i] = std::sqrt(roots[i]);
          job.masses[entry * k + j] = mass;
          if (rows.count == 0) return Output(out, Dtype::f64, 0).fill(0, d * d, 0);

          const Term term = Term::by_columns(rows, d, roots);
          const Panel<double> sum = scratch.panel<double>(d, d);
          Panel<double> panel = term.panel<double>(scratch);
          gram(term, nullptr, sum, panel, threads);
          prepare(sum, 1);
          kernels<double>().mirror(sum.data, d, sum.ld);
          for (Index i = 0; i < d; ++i) note_row(i, d), std::copy_n(sum.row(i), d, out + i * d);
        });
      });
}

void run_stage(const Factors& job, int threads) {
  const Index m = job.matrices.rows;
  const bool is_double = resolve(job.precision, job.matrices.dtype) == Precision::float64;
  share_out(
      job.batch.size, threads, [&](Index) { return kWorkPerTerm + 1.0 * m * m * m; },
      [&](Index entry, int threads) {
        const bool checked = job.precision == Precision::automatic;
        if (is_double || !factor_entry<float>(job, entry, checked, threads)) {
          factor_entry<double>(job, entry, false, threads);
        }
      });
}

void run_stage(const Products& job, int threads) {
  const Source& source = job.source;
  const Index n = source.rows.rows, d = source.rows.cols, k = job.classes;
  if (n == 0) return;
  for_each_entry(
      job.batch, source, k, threads, [&](Index entry, const Buckets& buckets, int threads) {
        const Output gradient(job.gradient, source.rows.dtype, entry * n * d);
        const auto operator_of = [&](Index j, Scratch& scratch) -> Operator {
          const Panel<double> m = scratch.panel<double>(d, d);
          const double* given = job.operators + (entry * k + j) * d * d;
          kernels<double>().load({given, Dtype::f64, d, 1, nullptr, 0, d}, 0, d, nullptr, m.data,
                                 m.ld);
          return {m.data, m.ld, true};
        };
        gradient.fill_rows(buckets.dropped(), d, 0);
        if (!source.membership.data) {
          if (!gradient.data) return;
          const auto work = [&](Index j) { return 2.0 * buckets.size(j) * d * d; };
          return share_out(k, threads, work, [&](Index j, int threads) {
            Scratch scratch;
            apply(Term::by_columns(buckets.of(j), d), 0, operator_of(j, scratch), gradient, false,
                  true, threads);
          });
        }
        const Output by_weight(job.gradient_membership, source.rows.dtype, entry * n * k);
        const Rows membership = entry_rows(job.batch, source.membership, entry);
        const Index kept = buckets.all().count;
        by_weight.fill_rows(buckets.dropped(), k, 0);
        gradient.fill_rows(buckets.all(), d, 0);
        const Index ranges = std::min<Index>(kept, useful_threads(threads, 2.0 * kept * k * d * d));
        parallel_for(ranges, threads, [&](Index r) {
          const Index first = kept * r / ranges, count = kept * (r + 1) / ranges - first;
          const Rows rows = slice(buckets.all(), first, count);
          for (Index j = 0; j < k; ++j) {
            Scratch scratch;
            double *weights = scratch.take<double>(count), *forms = scratch.take<double>(count);
            read_weights(same_rows(membership, rows), j, weights);
            apply_weighted(rows, d, operator_of(j, scratch), weights, gradient, forms);
            for (Index i = 0; i < count; ++i)
              by_weight.set(row_number(rows, i) * k + j, forms[i] / 2);
          }
          project(rows, d, gradient, 1);
        });
      });
}

}  // namespace

void run(const Grams& job, const Poll& poll) {
  const Index d = job.source.rows.cols;
  Output(job.grams, Dtype::f64, 0).expect(job.batch.size * job.classes * d * d);
  run_job(poll, [&](int threads) { run_stage(job, threads); });
}

void run(const Factors& job, const Poll& poll) {
  const Strided& a = job.matrices;
  Output(job.gradient, a.dtype, 0).expect(job.batch.size * a.rows * a.rows);
  run_job(poll, [&](int threads) { run_stage(job, threads); });
}

void run(const Products& job, const Poll& poll) {
  const Strided& z = job.source.rows;
  Output(job.gradient, z.dtype, 0).expect(job.batch.size * z.rows * z.cols);
  Output(job.gradient_membership, z.dtype, 0).expect(job.batch.size * z.rows * job.classes);
  run_job(poll, [&](int threads) { run_stage(job, threads); });
}

}  // namespace ctrlfast::cpu

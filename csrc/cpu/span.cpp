// With Z = YQ for orthonormal rows Q, every term of Z is that of the n × n matrix Y at the same α,
// and its gradient is Y's times Q. Factoring ZZᵀ instead would lose the gradient of a weight that
// is zero.
#include "cpu/span.h"

#include "cpu/normalize.h"
#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

// Turns the rows of `q` into Q by Gram-Schmidt, twice over, and fills the zeroed Y.
void orthonormalise(const Panel<double>& q, const Panel<double>& y) {
  const Kernels<double>& k = kernels<double>();
  for (Index i = 0; i < q.rows; ++i) {
    note_work(8.0 * i * q.cols);
    double* row = q.row(i);
    double squares[2];
    for (double& left : squares) {
      for (Index j = 0; j < i; ++j) {
        double along;
        k.row_dots(row, q.row(j), 1, q.cols, 0, &along);
        k.combine(q.cols, 1, row, -along, q.row(j));
        y.row(i)[j] += along;
      }
      k.row_dots(row, row, 1, q.cols, 0, &left);
    }
    // If the second pass still takes half away, what is left is rounding and not a direction.
    const bool dependent = squares[1] <= squares[0] / 4 && std::isfinite(squares[0]);
    y.row(i)[i] = dependent ? 0 : std::sqrt(squares[1]);
    k.combine(q.cols, 0, row, dependent ? 0 : 1 / y.row(i)[i], row);
  }
}

}  // namespace

bool run_in_span(const Rates& job, Index entry, const std::function<void(const Rates&)>& solve) {
  const Source& source = job.source[0];
  const Index d = source.rows.cols, k = job.classes, terms = job.terms();
  if (!source.mask.data && kSpanAspect * source.rows.rows > d) return false;
  Scratch scratch;
  const Buckets buckets(job.batch, source, entry, k, 0, 1, scratch);
  const Rows& rows = buckets.all();
  const Index n = rows.count;
  if (n == 0 || kSpanAspect * n > d) return false;
  const Panel<double> q = scratch.panel<double>(n, d), y{scratch.zeros<double>(n * n), n, n, n};
  kernels<double>().load(rows, 0, d, nullptr, q.data, q.ld);
  orthonormalise(q, y);

  Rates small = job;
  small.batch = {};
  const Rows membership = same_rows(entry_rows(job.batch, source.membership, entry), rows);
  double* const weights = scratch.take<double>(k * n);
  for (Index j = 0; j < k; ++j) read_weights(membership, j, weights + j * n);
  small.source[0] = {{y.data, Dtype::f64, n, n, n, 1}, {}, {weights, Dtype::f64, n, k, 1, n}};
  small.pooled[0].alpha_scale *= 1.0 * d / n;
  small.within[0].alpha_scale *= 1.0 * d / n;
  if (job.term_weights) small.term_weights += entry * terms;
  small.total = scratch.take<double>(1);
  small.values = scratch.take<double>(terms);
  if (job.gradient_membership) small.gradient_membership = scratch.take<double>(n * k);
  const Panel<double> by_y{scratch.zeros<double>((n + 3) * n), n, n, n};
  small.gradient[0] = job.gradient[0] ? by_y.data : nullptr;
  solve(small);

  const auto write_entry = [&](void* to, const void* from, Index count) {
    const Output out(to, source.rows.dtype, entry * count);
    for (Index i = 0; i < count; ++i) out.set(i, static_cast<const double*>(from)[i]);
  };
  const auto write_rows = [&](void* to, const double* from, Index ld, Index cols) {
    const Output out(to, source.rows.dtype, entry * source.rows.rows * cols);
    kernels<double>().store(from, ld, cols, 1, false, out.rows(rows, cols));
    out.fill_rows(buckets.dropped(), cols, 0);
    return out;
  };
  write_entry(job.total, small.total, 1);
  write_entry(job.values, small.values, terms);
  if (job.gradient_membership) {
    write_rows(job.gradient_membership, static_cast<double*>(small.gradient_membership), k, k);
  }
  if (!job.gradient[0]) return true;
  const Panel<double> by_z = scratch.panel<double>(n, d);
  kernels<double>().product({n, d, n, by_y.data, by_y.ld, q.data, q.ld, by_z.data, by_z.ld});
  project(rows, d, write_rows(job.gradient[0], by_z.data, by_z.ld, d), 1);
  return true;
}

}  // namespace ctrlfast::cpu

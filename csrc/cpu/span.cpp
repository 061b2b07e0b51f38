// With Z = YQ for orthonormal rows Q, every term of Z is that of the n × n matrix Y at the same α,
// and its gradient is Y's times Q. Factoring ZZᵀ instead would lose the gradient of a weight that
// is zero.
#include "cpu/span.h"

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

bool suits_span(const Rates& job) {
  const Source& source = job.source[0];
  return source.membership.data && kSpanAspect * source.rows.rows <= source.rows.cols;
}

void run_in_span(const Rates& job, Index entry, const std::function<void(const Rates&)>& solve) {
  const Source& source = job.source[0];
  const Index n = source.rows.rows, d = source.rows.cols, terms = job.terms();
  Scratch scratch;
  const Panel<double> q = scratch.panel<double>(n, d), y{scratch.zeros<double>(n * n), n, n, n};
  kernels<double>().load(entry_rows(job.batch, source.rows, entry), 0, d, nullptr, q.data, q.ld);
  orthonormalise(q, y);

  Rates small = job;
  small.batch = {};
  small.source[0].rows = {y.data, Dtype::f64, n, n, n, 1};
  small.source[0].membership.data = entry_rows(job.batch, source.membership, entry).data;
  small.pooled[0].alpha_scale *= 1.0 * d / n;
  small.within[0].alpha_scale *= 1.0 * d / n;
  if (job.term_weights) small.term_weights += entry * terms;
  small.total = scratch.take<double>(1);
  small.values = scratch.take<double>(terms);
  if (job.gradient_membership) small.gradient_membership = scratch.take<double>(n * job.classes);
  const Panel<double> by_y{scratch.zeros<double>((n + 3) * n), n, n, n};
  small.gradient[0] = job.gradient[0] ? by_y.data : nullptr;
  solve(small);

  const auto write = [&](void* to, const double* from, Index ld, Index rows, Index cols) {
    if (!to) return;
    const Output out(to, source.rows.dtype, entry * rows * cols);
    kernels<double>().store(from, ld, cols, 1, false, out.rows(slice({}, 0, rows), cols));
  };
  write(job.total, static_cast<double*>(small.total), 0, 1, 1);
  write(job.values, static_cast<double*>(small.values), 0, 1, terms);
  write(job.gradient_membership, static_cast<double*>(small.gradient_membership), 0, 1,
        n * job.classes);
  if (!job.gradient[0]) return;
  const Panel<double> by_z = scratch.panel<double>(n, d);
  kernels<double>().product({n, d, n, by_y.data, by_y.ld, q.data, q.ld, by_z.data, by_z.ld});
  write(job.gradient[0], by_z.data, by_z.ld, n, d);
}

}  // namespace ctrlfast::cpu

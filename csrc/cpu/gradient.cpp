// The gradient stage: αZ(I + αZᵀZ)⁻¹, or α(I + αZZᵀ)⁻¹Z, a panel of Z at a time.
//
// Products go straight to the caller's rows. Where the operator's type is not the output's, long
// ones go through a panel first, since partial sums can be λmax times the result and must not be
// rounded. Threads take whole panels.
#include <utility>

#include "cpu/normalize.h"
#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

template <class T>
void multiply_into(Product<T> job, const Rows& out, Scratch& scratch) {
  const bool rounds_to_float =
      out.dtype == Dtype::f32 && sizeof(T) == 8 && job.depth <= kProductDepth;
  if (out.dtype == kDtypeOf<T> || rounds_to_float) {
    void* const data = const_cast<void*>(out.data);
    const Index offset = out.index ? 0 : out.first * out.row_stride;
    if (rounds_to_float) {
      job.float_c = static_cast<float*>(data) + offset;
    } else {
      job.c = static_cast<T*>(data) + offset;
    }
    job.ldc = out.row_stride;
    job.c_index = out.index ? out.index + out.first : nullptr;
    job.cold_c = out.index && out.cold_end > 0;
    return kernels<T>().product(job);
  }
  const Panel<T> result = scratch.panel<T>(job.rows, job.cols);
  const bool accumulate = std::exchange(job.accumulate, false);
  job.c = result.data;
  job.ldc = result.ld;
  kernels<T>().product(job);
  kernels<T>().store(result.data, result.ld, job.cols, 1, accumulate, out);
}

template <class T>
void apply_in(const Term& term, int part, const Operator& op, const Output& out, bool accumulate,
              bool is_last, int threads) {
  const Rows& rows = term.parts[part];
  const Index d = term.d, above = part == 0 ? 0 : term.parts[0].count;
  const Term own = term.by_rows ? term : Term::by_columns(rows, d);
  const Index length = own.length();
  Index step = own.stretch<T>();
  // The Gram stage of a short term in a batch has just read it, and fetched the next.
  const bool is_cached = !rows.index && length <= step;
  if ((threads = useful_threads(threads, own.work())) > 1) {
    const Index panels = ((length + step - 1) / step + threads - 1) / threads * threads;
    step = round_up((length + panels - 1) / panels, 16);
  }
  const T* matrix = static_cast<const T*>(op.matrix);
  const T scale = static_cast<T>(op.scale);
  // Whole rows are projected from their panel, while they are in the cache.
  const bool projects = is_last && rows.inverse_norms;
  const bool in_panels =
      projects && out.is_double == (sizeof(T) == 8) && (!term.by_rows || step >= length);
  parallel_for((length + step - 1) / step, threads, [&](Index i) {
    const Index first = i * step, count = std::min(step, length - first);
    Scratch scratch;
    const T* z = static_cast<const T*>(op.rows);
    Index ld = Panel<T>::stride(d);
    if (z) {
      z += term.by_rows ? first : (above + first) * ld;
    } else {
      Panel<T> panel = own.panel<T>(scratch);
      panel = own.view(first, count, panel);
      z = panel.data;
      ld = panel.ld;
    }
    if (term.by_rows) {
      multiply_into<T>({rows.count, count, term.size(), matrix + above * op.ld, op.ld, z, ld,
                        nullptr, 0, accumulate, scale},
                       out.rows(rows, d, first), scratch);
    } else {
      Product<T> job{count, d, d, z, ld, matrix, op.ld, nullptr, 0, accumulate, scale};
      const Upcoming next = op.rows || is_cached ? Upcoming{} : own.after<T>(first, count);
      job.upcoming = &next;
      multiply_into(job, out.rows(slice(rows, first, count), d), scratch);
    }
    if (!in_panels) return;
    kernels<T>().project(term.by_rows ? z + above * ld : z, ld, d, rows.inverse_norms,
                         out.rows(term.by_rows ? rows : slice(rows, first, count), d));
  });
  if (projects && !in_panels) project(rows, d, out, threads);
}

template <class T>
void apply_weighted_in(const Rows& rows, Index d, const Operator& op, const double* weights,
                       const Output& out, double* forms) {
  const Kernels<T>& k = kernels<T>();
  const Term term = Term::by_columns(rows, d);
  Scratch scratch;
  const Index step = std::min(kShortestPanel, rows.count);
  Panel<T> z = scratch.panel<T>(step, d);
  const Panel<T> solved = scratch.panel<T>(step, d);
  for (Index first = 0; first < rows.count; first += step) {
    term.load(first, std::min(step, rows.count - first), z);
    k.product({z.rows, z.padded_cols(), d, z.data, z.ld, static_cast<const T*>(op.matrix), op.ld,
               solved.data, solved.ld, false, static_cast<T>(op.scale)});
    k.row_dots(z.data, solved.data, z.rows, d, z.ld, forms + first);
    for (Index i = 0; out.data && i < z.rows; ++i) {
      k.store(solved.row(i), solved.ld, d, static_cast<T>(weights[first + i]), true,
              out.rows(slice(rows, first + i, 1), d));
    }
  }
}

}  // namespace

Operator fold(const Operator* operators, int count, Index d, Scratch& scratch) {
  if (count == 1) return operators[0];
  const bool is_double =
      std::any_of(operators, operators + count, [](auto& op) { return op.is_double; });
  return with_type(is_double, [&](auto tag) -> Operator {
    using T = decltype(tag);
    const Panel<T> total = scratch.panel<T>(d, d);
    const void* rows = nullptr;
    for (int i = 0; i < count; ++i) {
      const Operator& op = operators[i];
      const T* matrix = static_cast<const T*>(op.matrix);
      if (op.is_double == is_double) {
        rows = op.rows;
      } else {
        const Panel<T> in_double = scratch.panel<T>(d, d);
        kernels<T>().load({op.matrix, Dtype::f32, op.ld, 1, nullptr, 0, d}, 0, d, nullptr,
                          in_double.data, in_double.ld);
        matrix = in_double.data;
      }
      kernels<T>().combine(d * total.ld, i > 0, total.data, static_cast<T>(op.scale), matrix);
    }
    return {total.data, total.ld, is_double, 1, rows};
  });
}

// With F = (I + αUUᵀ)⁻¹, the gradient is αFU and uᵢ·gᵢ is 1 − Fᵢᵢ. So the projected gradient is
// diag(1/r)·(αF − diag(1 − Fᵢᵢ))·U. The matrix holds −F.
bool fold_projection(const Rows& rows, double alpha, Operator& op) {
  if (alpha < kLeastFoldedAlpha) return false;
  with_type(op.is_double, [&](auto tag) {
    using T = decltype(tag);
    for (Index i = 0; i < rows.count; ++i) {
      T* row = static_cast<T*>(const_cast<void*>(op.matrix)) + i * op.ld;
      const double inverse = rows.inverse_norms[row_number(rows, i)];
      if (inverse != kLargestInverseNorm) row[i] += static_cast<T>((1.0 + row[i]) / alpha);
      kernels<T>().combine(rows.count, 0, row, static_cast<T>(op.scale * inverse), row);
    }
  });
  op.scale = 1;
  return true;
}

void apply(const Term& term, int part, const Operator& op, const Output& out, bool accumulate,
           bool is_last, int threads) {
  if (term.parts[part].count == 0) return;
  (op.is_double ? apply_in<double> : apply_in<float>)(term, part, op, out, accumulate, is_last,
                                                      threads);
}

void apply_weighted(const Rows& rows, Index d, const Operator& op, const double* weights,
                    const Output& out, double* forms) {
  (op.is_double ? apply_weighted_in<double> : apply_weighted_in<float>)(rows, d, op, weights, out,
                                                                        forms);
}

}  // namespace ctrlfast::cpu

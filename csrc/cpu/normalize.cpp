#include "cpu/normalize.h"

namespace ctrlfast::cpu {

void find_inverse_norms(const Rows& all, Index d, double* inverses, int threads) {
  with_type(all.dtype == Dtype::f64 || d > kLongestFloatNorm, [&](auto tag) {
    using T = decltype(tag);
    for_each_block(all, d, threads, [&](const Rows& rows) {
      double found[kShortestPanel];
      double* const to = rows.index ? found : inverses + rows.first;
      if (rows.dtype == kDtypeOf<T> && rows.col_stride == 1) {
        kernels<T>().inverse_norms(rows, d, to);
      } else {
        Scratch scratch;
        const Panel<T> panel = scratch.panel<T>(rows.count, d);
        kernels<T>().load(rows, 0, d, nullptr, panel.data, panel.ld);
        kernels<T>().inverse_norms(panel.as_rows(), d, to);
      }
      for (Index i = 0; rows.index && i < rows.count; ++i) inverses[row_number(rows, i)] = found[i];
    });
  });
}

void project(const Rows& all, Index d, const Output& gradient, int threads) {
  if (!all.inverse_norms || !gradient.data) return;
  with_type(gradient.is_double, [&](auto tag) {
    using T = decltype(tag);
    for_each_block(all, d, threads, [&](const Rows& rows) {
      Scratch scratch;
      const Panel<T> units = scratch.panel<T>(rows.count, d);
      kernels<T>().load(rows, 0, d, nullptr, units.data, units.ld);
      kernels<T>().project(units.data, units.ld, d, rows.inverse_norms, gradient.rows(rows, d));
    });
  });
}

}  // namespace ctrlfast::cpu

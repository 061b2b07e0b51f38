#include "cpu/lanes.h"

#include "cpu/backend.h"
#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

template <class T>
void run_group(const Rates& job, Index first, const std::function<void(Index)>& redo) {
  const Kernels<T>& k = kernels<T>();
  const Strided& input = job.source[0].rows;
  const Index n = input.rows, d = input.cols, m = std::min(n, d), lanes = k.lanes;
  const Index count = std::min(lanes, job.batch.size - first);
  const double alpha = job.pooled[0].alpha_scale * d / (n * job.eps_sq.get());
  const bool contiguous = input.col_stride == 1 && input.row_stride == d;

  Scratch scratch;
  // Rows are packed, so the padding that one is loaded with runs past it.
  const Panel<T> entries = scratch.panel<T>(lanes, n * d + lanes);
  T* const numbers = scratch.take<T>((4 + m) * lanes);
  T *scale = numbers, *trace = scale + lanes, *squares = trace + lanes, *largest = squares + lanes;
  T* excess = largest + lanes;
  const auto weight = [&](Index entry) {
    return job.pooled[0].constant * (job.term_weights ? job.term_weights[entry] : 1);
  };
  for (Index lane = 0; lane < lanes; ++lane) {
    const Index entry = first + std::min(lane, count - 1);
    const Rows rows = entry_rows(job.batch, input, entry);
    if (contiguous) {
      k.load(slice(rows, 0, 1), 0, n * d, nullptr, entries.row(lane), 0);
    } else {
      for (Index i = 0; i < n; ++i)
        k.load(slice(rows, i, 1), 0, d, nullptr, entries.row(lane) + i * d, 0);
    }
    scale[lane] = static_cast<T>(alpha * weight(entry));
  }
  k.lane_terms({n, d, entries.data, entries.ld, scratch.take<T>((2 * entries.ld + m * m) * lanes),
                static_cast<T>(alpha), job.gradient[0] ? scale : nullptr, excess, trace, squares,
                largest});

  for (Index lane = 0; lane < count; ++lane) {
    const Index entry = first + lane;
    const double value = sum_log1p(excess + lane, m, lanes) / 2;
    Conditioning conditioning{trace[lane], squares[lane], 0, largest[lane]};
    for (Index i = 0; i < m; ++i) {
      conditioning.smallest_excess =
          std::min<double>(conditioning.smallest_excess, excess[i * lanes + lane]);
    }
    if (!(alpha > 0 && std::isfinite(value) && holds<T>(conditioning, alpha))) {
      redo(entry);
      continue;
    }
    Output(job.values, input.dtype, entry).set(0, value);
    Output(job.total, input.dtype, entry).set(0, weight(entry) * value);
    const Output gradient(job.gradient[0], input.dtype, entry * n * d);
    if (gradient.data)
      k.store(entries.row(lane), 0, n * d, 1, false, gradient.rows(slice({}, 0, 1), n * d));
  }
}

}  // namespace

bool suits_lanes(const Rates& job) {
  const Strided& rows = job.source[0].rows;
  return job.batch.size >= kLaneBatch && job.pooled[0].present() && job.terms() == 1 &&
         !job.source[1].rows.data && !job.source[0].labels.data && !job.source[0].membership.data &&
         std::min(rows.rows, rows.cols) <= kLaneOrder && rows.rows * rows.cols <= kLaneElements;
}

void run_in_lanes(const Rates& job, const std::function<void(Index)>& redo) {
  const Strided& rows = job.source[0].rows;
  with_type(resolve(job.precision, rows.dtype) == Precision::wide, [&](auto tag) {
    using T = decltype(tag);
    const Index lanes = kernels<T>().lanes;
    const double work = lanes * Term(slice({}, 0, rows.rows), {}, rows.cols).work();
    share_out((job.batch.size + lanes - 1) / lanes, threads(), [&](Index) { return work; },
              [&](Index group, int) { run_group<T>(job, group * lanes, redo); });
  });
}

}  // namespace ctrlfast::cpu

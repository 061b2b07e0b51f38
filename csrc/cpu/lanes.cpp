#include "cpu/lanes.h"

#include <numeric>

#include "cpu/verdict.h"

namespace ctrlfast::cpu {
namespace {

constexpr Index kMostLanes = 16;

// The entries that share a vector.
struct Group {
  Index entries[kMostLanes], count = 0;
};

// Writes the outputs of the entries that can be trusted in T, and returns the others.
template <class T>
Group run_group(const Rates& job, const Index* group, Index count) {
  const Kernels<T>& k = kernels<T>();
  const Strided& input = job.source[0].rows;
  const Index n = input.rows, d = input.cols, m = std::min(n, d), lanes = k.lanes;
  const Source& source = job.source[0];
  const bool contiguous = input.col_stride == 1 && input.row_stride == d;

  Scratch scratch;
  // Rows are packed, so the padding that one is loaded with runs past it.
  const Panel<T> entries = scratch.panel<T>(lanes, n * d + lanes);
  T *const scale = scratch.take<T>((2 + m) * lanes), *const lane_alphas = scale + lanes;
  T* const excess = lane_alphas + lanes;
  const double unmasked_alpha = job.pooled[0].alpha_scale * d / (n * job.eps_sq.get());
  double alphas[kMostLanes];
  const auto weight = [&](Index entry) {
    return job.pooled[0].constant * (job.term_weights ? job.term_weights[entry] : 1);
  };
  for (Index lane = 0; lane < lanes; ++lane) {
    const Index entry = group[std::min(lane, count - 1)];
    const Rows rows = entry_rows(job.batch, input, entry);
    if (contiguous) {
      k.load(slice(rows, 0, 1), 0, n * d, nullptr, entries.row(lane), 0);
    } else {
      for (Index i = 0; i < n; ++i)
        k.load(slice(rows, i, 1), 0, d, nullptr, entries.row(lane) + i * d, 0);
    }
    // A masked row becomes a row of zeros, which adds nothing and has no gradient.
    Index kept = n;
    if (source.mask.data) {
      const Rows mask = entry_rows(job.batch, source.mask, entry);
      for (Index i = 0; i < n; ++i) {
        if (!is_kept(mask, i)) --kept, std::fill_n(entries.row(lane) + i * d, d, T{});
      }
    }
    alphas[lane] = kept == n ? unmasked_alpha : unmasked_alpha * n / kept;
    lane_alphas[lane] = static_cast<T>(alphas[lane]);
    scale[lane] = static_cast<T>(alphas[lane] * weight(entry));
  }
  LaneSums<T> sums;
  k.lane_terms({n, d, entries.data, entries.ld,
                scratch.take<T>((2 * entries.ld + m * m + n) * lanes), source.normalize,
                lane_alphas, job.gradient[0] ? scale : nullptr, excess, &sums});

  const float additions = additions_along(std::max(n, d)) + m;  // in the Gram, and in the sweep
  const Use use = job.gradient[0] ? Use::rows : Use::nothing;
  Group left;
  for (Index lane = 0; lane < count; ++lane) {
    const Index entry = group[lane];
    const double alpha = alphas[lane];
    const double logdet = sum_log1p(excess + lane, m, lanes), value = logdet / 2;
    const Conditioning c{sums.trace[lane], sums.squares[lane], sums.smallest_excess[lane],
                         sums.inverse_diagonal[lane]};
    const auto holds = [&] {
      if (sizeof(T) == 8) return float64_holds(c);
      // Terms this small cost less to redo than to probe.
      Float32Term found(c, alpha, logdet, m, additions, use);
      if (job.precision == Precision::float32 || float32_holds(found)) return true;
      found.set_inverse_sums(sums.inverse_trace[lane], sums.inverse_squares[lane]);
      return float32_holds(found);
    };
    if (!(alpha > 0 && std::isfinite(value) && holds())) {
      left.entries[left.count++] = entry;
      continue;
    }
    Output(job.values, input.dtype, entry).set(0, value);
    Output(job.total, input.dtype, entry).set(0, weight(entry) * value);
  }
  // Neighbouring entries are stored together. One that was not trusted is written again later.
  const Index run = group[count - 1] - group[0] == count - 1 ? count : 1;
  for (Index lane = 0; job.gradient[0] && lane < count; lane += run) {
    const Output gradient(job.gradient[0], input.dtype, group[lane] * n * d);
    k.store(entries.row(lane), entries.ld, n * d, 1, false,
            gradient.rows(slice({}, 0, run), n * d));
  }
  return left;
}

}  // namespace

bool suits_lanes(const Rates& job) {
  const Strided& rows = job.source[0].rows;
  return job.batch.size >= kLaneBatch && job.pooled[0].present() && job.terms() == 1 &&
         !job.source[1].rows.data && !job.source[0].labels.data && !job.source[0].membership.data &&
         std::min(rows.rows, rows.cols) <= kLaneOrder && rows.rows * rows.cols <= kLaneElements;
}

void run_in_lanes(const Rates& job, int threads, const std::function<void(Index)>& redo) {
  const Strided& rows = job.source[0].rows;
  const Precision precision = resolve(job.precision, rows.dtype);
  const Index size = kernels<float>().lanes, half = kernels<double>().lanes;
  const double work = size * Term(slice({}, 0, rows.rows), {}, rows.cols).work();
  const auto give_up = [&](const Group& group) {
    std::for_each_n(group.entries, group.count, redo);
  };
  share_out((job.batch.size + size - 1) / size, threads, [&](Index) { return work; },
            [&](Index i, int) {
              Group group;
              group.count = std::min(size, job.batch.size - i * size);
              std::iota(group.entries, group.entries + group.count, i * size);
              if (precision != Precision::float64)
                group = run_group<float>(job, group.entries, group.count);
              if (precision == Precision::float32) return give_up(group);
              for (Index first = 0; first < group.count; first += half) {
                give_up(run_group<double>(job, group.entries + first,
                                          std::min(half, group.count - first)));
              }
            });
}

}  // namespace ctrlfast::cpu

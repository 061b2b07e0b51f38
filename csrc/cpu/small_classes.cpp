#include "cpu/small_classes.h"

#include "cpu/verdict.h"

namespace ctrlfast::cpu {

template <class T>
bool SmallClasses<T>::suits(const DecoderPhase& job) {
  // A lone class leaves most lanes idle.
  const Index most_rows = job.classes == 1 ? kSmallClassRows / 2 : kSmallClassRows;
  return job.components <= kSmallClassWidth &&
         job.largest_class <= std::min(most_rows, job.components - 1);
}

template <class T>
SmallClasses<T>::SmallClasses(const DecoderPhase& job, const Panel<T>& codes, Scratch& scratch) {
  const Index n = job.rows, d = job.components, lanes = kernels<T>().inverse_lanes;
  rows_ = {scratch.zeros<T>((2 * n + 3) * codes.ld), 2 * n, d, codes.ld};
  const Index ld = Panel<T>::stride(2 * kSmallClassRows);
  square_ = {scratch.zeros<T>((kSmallClassRows + 3) * ld), kSmallClassRows, 2 * kSmallClassRows,
             ld};
  index_ = scratch.take<std::int32_t>(n);
  lanes_ = {0, scratch.take<T>(kSmallClassRows * kSmallClassRows * lanes),
            scratch.take<LaneSums<T>>(1)};

  for (Index first = 0, size; first < n; first += size) {
    for (size = 1; first + size < n && job.labels[first + size] == job.labels[first];) ++size;
    for (Index i = first; i < first + size; ++i) index_[i] = std::int32_t(first + size + i);
    const double alpha = d / (2 * size * job.eps_sq);
    classes_.push_back({first, size, static_cast<T>(alpha), scratch.panel<T>(d, d)});

    Scratch own;
    const Term term = Term::by_columns(slice(codes.as_rows(), first, size), d);
    const Operator op = solve(term, nullptr, alpha, Precision::float64, Use::rows, 1, own).gradient;
    trusted_ = trusted_ && op.matrix && size <= kSmallClassRows;
    if (!trusted_) continue;
    const Panel<T>& inverse = classes_.back().inverse;
    kernels<T>().load({op.matrix, Dtype::f64, op.ld, 1, nullptr, 0, d}, 0, d, nullptr, inverse.data,
                      inverse.ld);
  }
}

template <class T>
bool SmallClasses<T>::differentiate(const Panel<T>& out) const {
  const Index count = classes_.size(), step = kernels<T>().inverse_lanes / 2;
  bool trusted = trusted_;
  for (Index j = 0; trusted && j < count; j += step) {
    trusted = differentiate(&classes_[j], std::min(step, count - j), out);
  }
  return trusted;
}

// Lanes 2j and 2j + 1 hold class j's joint and own terms, padded with zeros to one order.
template <class T>
bool SmallClasses<T>::differentiate(const Class* group, Index count, const Panel<T>& out) const {
  const Kernels<T>& k = kernels<T>();
  const Index d = rows_.cols, ld = rows_.ld, lanes = k.inverse_lanes;
  LaneInverses<T> job = lanes_;
  for (Index j = 0; j < count; ++j) job.order = std::max(job.order, group[j].size);
  const auto line = [&](Index lane, Index row) {
    return job.matrices + row * job.order * lanes + lane;
  };
  std::fill_n(job.matrices, job.order * job.order * lanes, T{});

  for (Index j = 0; j < count; ++j) {
    const auto& [first, m, alpha, inverse] = group[j];
    T *y = rows_.row(2 * first), *z = y + m * ld;
    k.product({m, d, d, z, ld, inverse.data, inverse.ld, y, ld});
    for (int own = 0; own < 2; ++own) {
      k.row_gram(own ? z : y, z, m, d, ld, square_.data, square_.ld, false);
      const T scale = own ? 2 * alpha : -alpha;
      for (Index r = 0; r < m; ++r) {
        const T* from = square_.row(r);
        T* to = line(2 * j + own, r);
#pragma GCC unroll 4
        for (Index c = 0; c <= r; ++c) to[c * lanes] = scale * from[c];
      }
    }
  }
  k.lane_inverses(job);

  for (Index j = 0; j < count; ++j) {
    const Index m = group[j].size, joint = 2 * j, own = joint + 1;
    // Rounding in P is relative to ẐẐᵀ, however much of that cancels in YẐᵀ. So both terms answer
    // to the larger norms, and to the longer of the sums in the sweep and in ẐP.
    const float additions = additions_in_lanes(d) + std::max(job.order, d / 3);
    const LaneSums<T>& s = *job.sums;
    for (const Index lane : {joint, own}) {
      const Conditioning c{s.trace[own], s.squares[own], s.smallest_excess[lane],
                           s.inverse_diagonal[lane]};
      const Float32Term found(c, group[j].alpha, INFINITY, job.order, additions, Use::rows);
      if (!(sizeof(T) == 4 ? float32_holds(found) : float64_holds(c))) return false;
    }
    for (Index r = 0; r < m; ++r) {
      const T* from = line(joint, r);
      T* to = square_.row(r);
#pragma GCC unroll 4
      for (Index c = 0; c < m; ++c, from += lanes) to[c] = from[0], to[m + c] = from[1];
    }
    k.product({m, d, 2 * m, square_.data, square_.ld, rows_.row(2 * group[j].first), ld,
               out.row(group[j].first), out.ld, false, group[j].alpha});
  }
  return true;
}

template class SmallClasses<float>;
template class SmallClasses<double>;

}  // namespace ctrlfast::cpu

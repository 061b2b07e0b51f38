#include "cpu/plan.h"

#include <cmath>
#include <stdexcept>
#include <string>

#include "common/half.h"
#include "cpu/normalize.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

Index label_at(const Rows& labels, Index i) {
  const Index at = i * labels.row_stride;
  return labels.dtype == Dtype::i32 ? static_cast<const std::int32_t*>(labels.data)[at]
                                    : static_cast<const std::int64_t*>(labels.data)[at];
}

double weight_at(const Rows& membership, Index i, Index j) {
  const Index at = i * membership.row_stride + j * membership.col_stride;
  if (membership.dtype == Dtype::f32) return static_cast<const float*>(membership.data)[at];
  if (membership.dtype == Dtype::f64) return static_cast<const double*>(membership.data)[at];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(membership.data)[at];
  return membership.dtype == Dtype::f16 ? f16_to_float(bits) : bf16_to_float(bits);
}

}  // namespace

bool is_kept(const Rows& mask, Index i) {
  if (mask.dtype == Dtype::boolean) return static_cast<const char*>(mask.data)[i * mask.row_stride];
  const Index flag = label_at(mask, i);
  if (flag == 0 || flag == 1) return flag;
  throw std::invalid_argument("mask holds " + std::to_string(flag) + " at row " +
                              std::to_string(i) + "; it must be 1 for a row that counts, else 0");
}

Buckets::Buckets(const Batch& batch, const Source& source, Index entry, Index classes,
                 Index long_from, int threads, Scratch& scratch)
    : all_(entry_rows(batch, source.rows, entry)), long_from_(long_from) {
  const Index n = all_.count, d = source.rows.cols;
  if (source.mask.data) drop_masked(entry_rows(batch, source.mask, entry), scratch);
  if (source.normalize) {
    double* inverses = scratch.take<double>(n);
    find_inverse_norms(all_, d, inverses, threads);
    all_.inverse_norms = inverses;
  }
  const double bytes = 1.0 * n * d * bytes_of(all_.dtype);
  if (source.labels.data) {
    cold_ = bytes >= kColdBytes && all_.col_stride == 1;
    sort_by_class(entry_rows(batch, source.labels, entry), classes, scratch);
    return;
  }
  short_count_ = all_.count < long_from ? all_.count : 0;
  if (batch.size * bytes < kColdBytes || all_.col_stride != 1) return;
  const Index to_next = batch.offset(source.rows, entry + 1) - batch.offset(source.rows, entry);
  const bool next_follows = entry + 1 < batch.size && to_next == n * all_.row_stride;
  all_.cold_end = next_follows && all_.count == n ? 2 * n : all_.first + all_.count;
}

void Buckets::drop_masked(const Rows& mask, Scratch& scratch) {
  const Index n = all_.count;
  // Kept rows fill the index from its start, and dropped ones from its end.
  std::int32_t* index = scratch.take<std::int32_t>(n);
  Index kept = 0, end = n;
  for (std::int32_t i = 0; i < n; ++i) note_row(i, 1), index[is_kept(mask, i) ? kept++ : --end] = i;
  all_.count = kept;
  dropped_.count = n - kept;
  // Padding at the end, which is the usual case, needs no index.
  if (kept == 0 || index[kept - 1] == kept - 1) {
    dropped_.first = kept;
    return;
  }
  std::reverse(index + kept, index + n);
  all_.index = index;
  dropped_.index = index + kept;
}

void Buckets::sort_by_class(const Rows& labels, Index classes, Scratch& scratch) {
  const Index n = all_.count;
  sizes_ = scratch.zeros<std::int32_t>(classes);
  ends_ = scratch.take<std::int32_t>(classes);
  order_ = scratch.take<std::int32_t>(n);
  // Labels are read once: the caller's other threads may be running.
  std::int32_t* checked = scratch.take<std::int32_t>(n);
  for (Index i = 0; i < n; ++i) {
    note_row(i, 1);
    const Index row = row_number(all_, i), label = label_at(labels, row);
    if (label < 0 || label >= classes) {
      throw std::invalid_argument("y holds the label " + std::to_string(label) + " at row " +
                                  std::to_string(row) + ", outside 0…" +
                                  std::to_string(classes - 1) + "; check the labels and n_classes");
    }
    ++sizes_[checked[i] = static_cast<std::int32_t>(label)];
  }
  std::int32_t start = 0;
  for (const bool long_classes : {false, true}) {
    short_count_ = start;
    for (Index j = 0; j < classes; ++j) {
      if (is_long(j) != long_classes) continue;
      ends_[j] = start;
      start += sizes_[j];
    }
  }
  for (Index i = 0; i < n; ++i) {
    note_row(i, 1);
    order_[ends_[checked[i]]++] = static_cast<std::int32_t>(row_number(all_, i));
  }
}

Rows Buckets::of(Index j) const {
  Rows rows = slice(all_, order_ ? ends_[j] - sizes_[j] : 0, size(j));
  if (order_) rows.index = order_;
  rows.cold_end = cold_ ? all_.count : 0;
  return rows;
}

Rows Buckets::short_rows() const {
  Rows rows = slice(all_, 0, short_count_);
  if (order_ && short_count_ < all_.count) rows.index = order_;
  return rows;
}

double read_weights(const Rows& membership, Index j, double* weights) {
  double mass = 0;
  for (Index i = 0; i < membership.count; ++i) {
    note_row(i, 1);
    const Index row = row_number(membership, i);
    weights[i] = weight_at(membership, row, j);
    if (!(weights[i] >= 0 && std::isfinite(weights[i]))) {
      throw std::invalid_argument("membership holds the weight " + std::to_string(weights[i]) +
                                  " at row " + std::to_string(row) + ", class " +
                                  std::to_string(j) + "; weights must be finite and not negative");
    }
    mass += weights[i];
  }
  return mass;
}

}  // namespace ctrlfast::cpu

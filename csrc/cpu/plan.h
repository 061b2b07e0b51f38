// One batch entry's inputs and outputs, and which rows belong to which class.
#pragma once

#include "cpu/progress.h"
#include "cpu/scratch.h"

namespace ctrlfast::cpu {

inline Index bytes_of(Dtype dtype) {
  if (dtype == Dtype::boolean) return 1;
  return dtype <= Dtype::bf16 ? 2 : dtype == Dtype::f32 || dtype == Dtype::i32 ? 4 : 8;
}

inline Rows entry_rows(const Batch& batch, const Strided& array, Index entry) {
  const char* data = static_cast<const char*>(array.data);
  return {data + batch.offset(array, entry) * bytes_of(array.dtype),
          array.dtype,
          array.row_stride,
          array.col_stride,
          nullptr,
          0,
          array.rows};
}

inline Rows slice(Rows rows, Index first, Index count) {
  rows.first += first;
  rows.count = count;
  return rows;
}

// The rows of another matrix that `like` picks.
inline Rows same_rows(Rows matrix, const Rows& like) {
  matrix.index = like.index;
  matrix.first = like.first;
  matrix.count = like.count;
  return matrix;
}

// Whether a mask keeps row i. Throws std::invalid_argument unless it holds 0 or 1 there.
bool is_kept(const Rows& mask, Index i);

// An output array in the result type. It may be absent, and then takes no writes.
struct Output {
  void* data = nullptr;
  bool is_double = false;

  Output() = default;
  Output(void* array, Dtype input, Index offset) : data(array), is_double(input == Dtype::f64) {
    if (data) data = static_cast<char*>(data) + offset * (is_double ? 8 : 4);
  }

  void fill(Index first, Index count, double value) const {
    if (!data) return;
    with_type(is_double, [&](auto tag) {
      using T = decltype(tag);
      constexpr Index kRun = 1 << 14;
      for (Index i = 0; i < count; i += kRun) {
        note_row(i / kRun, kRun);
        std::fill_n(static_cast<T*>(data) + first + i, std::min(kRun, count - i),
                    static_cast<T>(value));
      }
    });
  }
  void set(Index i, double value) const {
    if (!data) return;
    if (is_double) {
      static_cast<double*>(data)[i] = value;
    } else {
      static_cast<float*>(data)[i] = static_cast<float>(value);
    }
  }

  // Fills the rows that `like` picks, of this array taken as d wide.
  void fill_rows(const Rows& like, Index d, double value) const {
    if (!like.index) return fill(like.first * d, like.count * d, value);
    for (Index i = 0; i < like.count; ++i) note_row(i, d), fill(row_number(like, i) * d, d, value);
  }

  // Announces that `count` numbers are about to be written.
  void expect(Index count) const { ask_for_huge_pages(data, count * (is_double ? 8 : 4)); }

  // The rows that `like` picks, of this array taken as d wide, from column `col` on.
  Rows rows(const Rows& like, Index d, Index col = 0) const {
    const Dtype dtype = is_double ? Dtype::f64 : Dtype::f32;
    return {Output(data, dtype, col).data,
            dtype,
            d,
            1,
            like.index,
            like.first,
            like.count,
            like.cold_end};
  }
};

// The rows of a source that its mask keeps, in a stable order by class. Classes of under
// `long_from` rows come first. If the source is normalised, so are all the rows that this gives.
class Buckets {
 public:
  Buckets() = default;
  // Throws std::invalid_argument for a bad mask, or for a kept label outside [0, classes).
  Buckets(const Batch& batch, const Source& source, Index entry, Index classes, Index long_from,
          int threads, Scratch& scratch);

  const Rows& all() const { return all_; }
  Rows of(Index j) const;
  Index size(Index j) const { return sizes_ ? sizes_[j] : j == 0 ? all_.count : 0; }
  bool is_long(Index j) const { return size(j) >= long_from_; }
  // The rows of all the short classes.
  Rows short_rows() const;
  // The rows that the mask leaves out.
  const Rows& dropped() const { return dropped_; }

 private:
  void drop_masked(const Rows& mask, Scratch& scratch);
  void sort_by_class(const Rows& labels, Index classes, Scratch& scratch);

  Rows all_, dropped_;
  bool cold_ = false;
  Index long_from_ = 1, short_count_ = 0;
  std::int32_t *order_ = nullptr, *ends_ = nullptr, *sizes_ = nullptr;
};

// Copies class j's weights in the rows that `membership` picks, and returns their sum. Throws
// std::invalid_argument for a bad one.
double read_weights(const Rows& membership, Index j, double* weights);

}  // namespace ctrlfast::cpu

// One batch entry's inputs and outputs, and which rows belong to which class.
#pragma once

#include "cpu/progress.h"
#include "cpu/scratch.h"

namespace ctrlfast::cpu {

inline Index bytes_of(Dtype dtype) {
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

// An output array in the result type. It may be absent, and then takes no writes.
struct Output {
  void* data = nullptr;
  bool wide = false;

  Output() = default;
  Output(void* array, Dtype input, Index offset) : data(array), wide(input == Dtype::f64) {
    if (data) data = static_cast<char*>(data) + offset * (wide ? 8 : 4);
  }

  void fill(Index first, Index count, double value) const {
    if (!data) return;
    with_type(wide, [&](auto tag) {
      using T = decltype(tag);
      constexpr Index kRun = 1 << 14;
      for (Index i = 0; i < count; i += kRun) {
        note_row(i / kRun, kRun);
        std::fill_n(static_cast<T*>(data) + first + i, std::min(kRun, count - i),
                    static_cast<T>(value));
      }
    });
  }
  void set(Index i, double value) const { fill(i, 1, value); }

  // Announces that `count` numbers are about to be written.
  void expect(Index count) const { ask_for_huge_pages(data, count * (wide ? 8 : 4)); }

  // The rows that `like` picks, of this array taken as d wide, from column `col` on.
  Rows rows(const Rows& like, Index d, Index col = 0) const {
    const Dtype dtype = wide ? Dtype::f64 : Dtype::f32;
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

// A source's rows in a stable order by class. Classes of under `long_from` rows come first.
class Buckets {
 public:
  Buckets() = default;
  // Throws std::invalid_argument for a label outside [0, classes).
  Buckets(const Batch& batch, const Source& source, Index entry, Index classes, Index long_from,
          Scratch& scratch);

  const Rows& all() const { return all_; }
  Rows of(Index j) const;
  Index size(Index j) const { return sizes_ ? sizes_[j] : j == 0 ? all_.count : 0; }
  bool is_long(Index j) const { return size(j) >= long_from_; }
  // The rows of all the short classes.
  Rows short_rows() const;

 private:
  Rows all_;
  bool cold_ = false;
  Index long_from_ = 1, short_count_ = 0;
  std::int32_t *order_ = nullptr, *ends_ = nullptr, *sizes_ = nullptr;
};

// Copies class j's weights, and returns their sum. Throws std::invalid_argument for a bad one.
double read_weights(const Rows& membership, Index j, double* weights);

}  // namespace ctrlfast::cpu

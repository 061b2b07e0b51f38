// Hides memory behind arithmetic: before each tile, a product asks for a few of the rows that its
// caller will copy next. Asked for all at once, they would fill the processor's queue and stall it.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

constexpr Index kLine = 64;
constexpr int kIntoL2 = 2;

CF_INLINE Index row_offset(const Rows& rows, Index i) {
  return (rows.index ? rows.index[rows.first + i] : rows.first + i) * rows.row_stride;
}

class Fetcher {
 public:
  template <class T>
  explicit Fetcher(const Product<T>& p) : next_(p.upcoming) {
    if (!next_ || next_->rows.count == 0) return;
    const double share = p.lower_from < 0 ? 1 : 0.5;
    const double work = share * p.rows / kTileRows * p.cols / kLanes<T> * p.depth;
    row_lines_ = next_->cols * next_->element_bytes / kLine + 1;
    pace_ = static_cast<Index>(kWhole / work * next_->rows.count * row_lines_);
  }

  // Keeps pace with a tile of `work` vectors times steps.
  CF_INLINE void advance(Index work) {
    if (pace_ == 0) return;
    for (due_ += pace_ * work; due_ > 0 && row_ < next_->rows.count;) {
      const char* row = static_cast<const char*>(next_->rows.data) +
                        row_offset(next_->rows, row_) * next_->element_bytes;
      const Index end = least(row_lines_, line_ + due_ / kWhole + 4);
      due_ -= (end - line_) * kWhole;
      for (; line_ < end; ++line_) __builtin_prefetch(row + line_ * kLine, 0, kIntoL2);
      if (line_ == row_lines_) ++row_, line_ = 0;
    }
  }

 private:
  static constexpr Index kWhole = 1 << 16;

  const Upcoming* const next_;
  Index pace_ = 0, due_ = 0;  // lines for a unit of work, and those earned, in parts of kWhole
  Index row_lines_ = 0, row_ = 0, line_ = 0;
};

}  // namespace
}  // namespace ctrlfast::cpu

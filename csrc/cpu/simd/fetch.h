// Hides memory behind arithmetic. Every few steps of its sums, a tile asks for a piece of the rows
// that are needed next. Asked for all at once, they would fill the processor's queue and stall it.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

constexpr Index kLine = 64, kPieceBytes = 4 * kLine;

CF_INLINE Index row_offset(const Rows& rows, Index i) {
  return row_number(rows, i) * rows.row_stride;
}

// What one tile asks for.
struct Pieces {
  static constexpr int kMost = 48;
  struct Piece {
    const char *first, *last;  // the start of its first line, and its last byte
  } all[kMost];
  int count = 0;

  CF_INLINE void add(const void* start, Index bytes) {
    const char* at = static_cast<const char*>(start);
    all[count++] = {at - reinterpret_cast<std::uintptr_t>(at) % kLine, at + bytes - 1};
  }
};

// Runs step() `steps` > 0 times, and spreads the pieces over them.
template <class Step>
CF_INLINE void run_fetching(const Pieces& pieces, Index steps, const Step& step) {
  constexpr int kIntoL2 = 2;
  if (pieces.count > 0) {
    const Pieces::Piece *next = pieces.all, *const end = next + pieces.count;
    const unsigned gap = static_cast<unsigned>(steps - 1) / pieces.count;
    steps -= gap * pieces.count;
    do {
      const char* at = next->first;
      do __builtin_prefetch(at, 0, kIntoL2);
      while ((at += kLine) <= next->last);
      for (unsigned i = gap; i > 0; --i) step();
    } while (++next != end);
  }
  do step();
  while (--steps);
}

// Deals the upcoming rows out to tiles, in proportion to their work.
class Fetcher {
 public:
  Fetcher(const Upcoming* next, double work) {
    if (!next || next->rows.count == 0) return;
    rows_ = next->rows;
    element_bytes_ = next->element_bytes;
    row_bytes_ = next->cols * element_bytes_;
    if (!rows_.index && rows_.row_stride == next->cols) {
      row_bytes_ *= rows_.count;
      rows_.count = 1;
    }
    pace_ = static_cast<Index>(kWhole / work * rows_.count * whole(row_bytes_, kPieceBytes) /
                               kPieceBytes);
  }

  CF_INLINE void deal(Index work, Pieces& pieces) {
    if (pace_ == 0) return;
    for (due_ += pace_ * work; due_ > 0 && row_ < rows_.count; ++row_, done_ = 0) {
      const char* row =
          static_cast<const char*>(rows_.data) + row_offset(rows_, row_) * element_bytes_;
      for (; done_ < row_bytes_; done_ += kPieceBytes, due_ -= kWhole) {
        if (due_ <= 0 || pieces.count == Pieces::kMost) return;
        pieces.add(row + done_, least(kPieceBytes, row_bytes_ - done_));
      }
    }
  }

 private:
  static constexpr Index kWhole = 1 << 24;

  Rows rows_;
  Index element_bytes_ = 0, row_bytes_ = 0;
  Index pace_ = 0, due_ = 0;  // pieces for a unit of work, and those earned, in parts of kWhole
  Index row_ = 0, done_ = 0;  // the next piece is `done_` bytes into this row
};

}  // namespace
}  // namespace ctrlfast::cpu

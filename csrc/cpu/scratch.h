// Scratch memory: a stack per thread that keeps its blocks, so a loop allocates only in its first
// turn.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "cpu/dispatch.h"

namespace ctrlfast::cpu {

// For a `step` that is a power of two.
inline Index round_up(Index size, Index step) { return (size + step - 1) & -step; }

template <class T>
struct Panel {
  T* data = nullptr;
  Index rows = 0, cols = 0, ld = 0;

  T* row(Index i) const { return data + i * ld; }
  Index padded_cols() const { return round_up(cols, kernels<T>().lanes); }
  Rows as_rows() const { return {data, kDtypeOf<T>, ld, 1, nullptr, 0, rows}; }

  // An odd number of cache lines between long rows spreads a column over all of L1's sets.
  static Index stride(Index cols) {
    constexpr Index kLine = 64 / sizeof(T);
    const Index ld = round_up(cols, kLine);
    return ld % (4 * kLine) == 0 ? ld + kLine : ld;
  }
};

// Writing a large new array costs a page fault every 4 KB, unless its allocator asked for huge
// pages. NumPy's does; PyTorch's, XLA's and malloc do not.
void ask_for_huge_pages(void* data, std::size_t bytes);

// What is taken through a Scratch is given back when it ends. Only the innermost one may take.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(round_up(count * sizeof(T), 64)));
  }

  template <class T>
  T* zeros(Index count) {
    T* data = take<T>(count);
    std::fill_n(data, count, T{});
    return data;
  }

  // Uninitialised, with room for whole blocks of rows and for what kernels read past the end.
  template <class T>
  Panel<T> panel(Index rows, Index cols) {
    const Index ld = Panel<T>::stride(cols);
    return {take<T>(std::max(round_up(rows, kernels<T>().lanes), rows + 3) * ld), rows, cols, ld};
  }

 private:
  struct Stack;
  void* take_bytes(std::size_t bytes);

  Stack& stack_;
  std::size_t block_, used_;
};

}  // namespace ctrlfast::cpu

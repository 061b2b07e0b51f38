// The Gram stage: ZᵀZ or ZZᵀ, summed panel by panel along the term's longer side.
//
// In float the sum has three levels, so that its error does not grow with the term: kSumBlock
// products in a register, kBlocksPerFlush of those in the matrix, and the rest in double.
// Threads take a range of the longer side each, and their sums are added in order.
#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

template <class T>
class GramSum {
 public:
  GramSum(const Panel<T>& out, Scratch& scratch) : out_(out), scratch_(scratch) {}

  // Adds [begin, end) of the term's Gram, or of its derivative if there is a direction.
  void add_stretches(const Term& term, const Term* direction, Index begin, Index end,
                     Panel<T>& panel) {
    Panel<T> other = direction ? direction->panel<T>(scratch_) : Panel<T>{};
    for (Index first = begin, step = term.stretch<T>(); first < end; first += step) {
      const Index count = std::min(step, end - first);
      const Panel<T> z = term.view(first, count, panel);
      const Upcoming next = term.by_rows ? Upcoming{} : term.after<T>(first, count);
      if (direction) {
        direction->load(first, count, other);
        add_product(term.by_rows, other, z, next);
        add_product(term.by_rows, z, other, {});
      } else {
        add_product(term.by_rows, z, z, next);
      }
    }
  }

  void add_gram(const T* gram) {
    note_work(20.0 * out_.rows * out_.ld);
    kernels<T>().combine(out_.rows * out_.ld, make_room(1), out_.data, 1, gram);
  }

  void finish() {
    if (!flushed_.data) return;
    flush();
    kernels<double>().store(flushed_.data, flushed_.ld, out_.cols, 1, false, out_.as_rows());
  }

 private:
  // Adds the lower triangle of XYᵀ, for panels of one stride, or of XᵀY.
  void add_product(bool by_rows, const Panel<T>& x, const Panel<T>& y, const Upcoming& next) {
    const bool accumulate = make_room(by_rows ? 1 : (x.rows + kSumBlock - 1) / kSumBlock);
    if (by_rows) {
      kernels<T>().row_gram(x.data, y.data, x.rows, x.cols, x.ld, out_.data, out_.ld, accumulate);
    } else {
      kernels<T>().product({x.cols, x.padded_cols(), x.rows, x.data, x.ld, y.data, y.ld, out_.data,
                            out_.ld, accumulate, 1, true, 0, nullptr, false, &next});
    }
  }

  // Counts more blocks in, and says whether the matrix holds any that they must be added to.
  bool make_room(Index blocks) {
    if (sizeof(T) == 4 && blocks_ + blocks > kBlocksPerFlush) flush();
    blocks_ += blocks;
    return blocks_ > blocks;
  }

  void flush() {
    const bool first = !flushed_.data;
    if (first) flushed_ = scratch_.panel<double>(out_.rows, out_.cols);
    kernels<T>().store(out_.data, out_.ld, out_.cols, 1, !first, flushed_.as_rows());
    blocks_ = 0;
  }

  Panel<T> out_;
  Panel<double> flushed_;
  Scratch& scratch_;
  Index blocks_ = 0;
};

template <class T>
void sum_gram(const Term& whole, const KnownGrams* known, const Term* direction,
              const Panel<T>& out, Panel<T>& rows, int threads) {
  const Term& term = known ? known->rest : whole;
  const Index length = term.length();
  Scratch scratch;
  GramSum<T> sum(out, scratch);
  for (Index i = 0; known && i < known->count; ++i) {
    if (known->grams[i]) sum.add_gram(static_cast<const T*>(known->grams[i]));
  }
  // Every range has a Gram of its own, which must not outgrow its rows by much.
  Index ranges = 1;
  if (threads > 1 && length > term.stretch<T>()) {
    ranges = std::min<Index>(useful_threads(threads, term.work() / 3), 4 * length / out.rows);
  }
  if (ranges <= 1) {
    sum.add_stretches(term, direction, 0, length, rows);
  } else {
    T* partial = scratch.take<T>(ranges * out.rows * out.ld);
    parallel_for(ranges, threads, [&](Index r) {
      Scratch own;
      Panel<T> panel = term.panel<T>(own);
      GramSum<T> part({partial + r * out.rows * out.ld, out.rows, out.cols, out.ld}, own);
      part.add_stretches(term, direction, length * r / ranges, length * (r + 1) / ranges, panel);
      part.finish();
    });
    for (Index r = 0; r < ranges; ++r) sum.add_gram(partial + r * out.rows * out.ld);
  }
  sum.finish();
}

}  // namespace

template <class T>
void gram(const Term& term, const KnownGrams* known, const Panel<T>& out, Panel<T>& rows,
          int threads) {
  sum_gram(term, known, nullptr, out, rows, threads);
}

template <class T>
void gram_derivative(const Term& term, const Term& direction, const Panel<T>& out, int threads) {
  Scratch scratch;
  Panel<T> rows = term.panel<T>(scratch);
  sum_gram(term, nullptr, &direction, out, rows, threads);
}

template void gram_derivative(const Term&, const Term&, const Panel<float>&, int);
template void gram_derivative(const Term&, const Term&, const Panel<double>&, int);
template void gram(const Term&, const KnownGrams*, const Panel<float>&, Panel<float>&, int);
template void gram(const Term&, const KnownGrams*, const Panel<double>&, Panel<double>&, int);

}  // namespace ctrlfast::cpu

// Whether a float result stands, by the rules of common/precision.h.
#pragma once

#include "cpu/term.h"

namespace ctrlfast::cpu {

// The most roundings that an entry of a Gram goes through, if one accumulator sums along `length`.
inline float additions_along(Index length) {
  return std::min<Index>(length, kSumBlock) + std::min((length - 1) / kSumBlock, kBlocksPerFlush);
}

// The same for `row_gram`, in which each lane has an accumulator.
inline float additions_in_lanes(Index length) {
  const Index lanes = kernels<float>().lanes;
  return additions_along((length + lanes - 1) / lanes) + __builtin_ctzll(lanes);
}

// The most roundings that an entry of a term's M goes through. One of the two sums is the Gram's,
// and the other the sweep's.
struct Additions {
  float over_rows, over_columns;
  // The standard deviation of the rows' squared norms, over their mean. A term by columns has to
  // read its rows again for that, and until then this is 0.
  float variation = 0;

  // Before `gram` is scaled. `parts` other Grams were added to it, from classes or from threads.
  Additions(const Term& term, const Panel<float>& gram, Index parts);
  float total() const { return over_rows + over_columns; }
};

// Whether a value will need the inverse of its matrix to be judged.
bool float32_needs_inverse(const Term& term, const Additions& additions, const Norms& norms,
                           double alpha);

// What can be kept of a float attempt.
enum class Trusted {
  nothing,
  inverse,  // and the value, but its product with the rows would cancel too much in float
  all,
};

// `inverse` is −A⁻¹, or null. `rows` is the term's panel, and `loaded` says whether it holds the
// whole term. If the term is read again and fits, it is left there for the gradient.
Trusted judge_float32(const Term& term, const Additions& additions, const Swept& swept,
                      double alpha, Use use, const Panel<float>* inverse, Panel<float>& rows,
                      bool& loaded, int threads);

// For a moment, of which the lower triangle is read. `inverse` is −A⁻¹.
bool float32_moment_stands(const Rows& moment, const Swept& swept, double alpha, Use use,
                           const Panel<float>& inverse);

// Whether a sample of a term's rows shows that float is bound to fail. It may miss. `stake` is the
// work that depends on the answer, and sets the sample's size.
bool needs_double(const Term& term, double alpha, Use use, double stake);

}  // namespace ctrlfast::cpu

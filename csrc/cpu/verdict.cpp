// The tests of common/precision.h, cheapest first: the worst case, the same with the sums of A⁻¹,
// the same with the rows' norms, and then probes. Only the last two may read the rows again.
//
// Probes are the rows of a kProbes × order panel. Threads take a range of a term's longer side
// each, and their sums are added in order.
#include "cpu/verdict.h"

#include <numeric>

namespace ctrlfast::cpu {
namespace {

float sweep_additions(Index order) {
  const Index step = sweep_step<float>(order);
  return std::min(order, step) + (order - 1) / step;
}

// `inverse` is −A⁻¹.
void sum_inverse(Float32Term& found, const Panel<float>& inverse) {
  double trace = 0;
  for (Index i = 0; i < inverse.rows; ++i) trace -= inverse.row(i)[i];
  found.set_inverse_sums(
      trace, kernels<float>().squares(inverse.data, inverse.rows, inverse.cols, inverse.ld));
}

// Reads a term's rows again, a stretch at a time.
class Reader {
 public:
  Reader(const Term& term, Panel<float>& rows, bool& loaded, int threads)
      : term_(term),
        rows_(rows),
        loaded_(loaded),
        fits_(term.length() <= term.room<float>() && !term.lies_as_panel<float>()),
        ranges_(fits_ ? 1 : useful_threads(threads, 4.0 * kProbes * term.size() * term.d)) {}

  Index ranges() const { return ranges_; }

  // Calls f(range, first, panel) for each stretch. The panel may be read three rows past its end.
  template <class F>
  void for_each(const F& f) const {
    if (fits_) {
      if (!std::exchange(loaded_, true)) term_.load(0, term_.length(), rows_);
      return f(0, 0, rows_);
    }
    parallel_for(ranges_, ranges_, [&](Index range) {
      Scratch scratch;
      Panel<float> panel = term_.panel<float>(scratch);
      const Index end = term_.length() * (range + 1) / ranges_;
      const Index step = std::min(term_.stretch<float>(), kShortestPanel);
      for (Index first = term_.length() * range / ranges_; first < end; first += step) {
        const Index count = std::min(step, end - first);
        if (count % 4 != 0) term_.load(first, count, panel);
        const Panel<float> z = count % 4 != 0 ? panel : term_.view(first, count, panel);
        note_work(20.0 * z.rows * z.cols);
        f(range, first, z);
      }
    });
  }

 private:
  const Term& term_;
  Panel<float>& rows_;
  bool& loaded_;
  const bool fits_;
  const int ranges_;
};

// The standard deviation of `count` numbers over their mean, from their sum and sum of squares.
float variation_of(Index count, double sum, double squares) {
  return std::sqrt(std::abs(count * squares / (sum * sum) - 1));
}

float variation_of_norms(const Term& term, const Reader& reader) {
  Scratch scratch;
  double* sums = scratch.zeros<double>(2 * reader.ranges());
  reader.for_each([&](Index range, Index, const Panel<float>& z) {
    Scratch own;
    double *squares = own.take<double>(z.rows), first = 0, second = 0;
    kernels<float>().row_dots(z.data, z.data, z.rows, z.cols, z.ld, squares);
    for (Index i = 0; i < z.rows; ++i) first += squares[i], second += squares[i] * squares[i];
    sums[2 * range] += first, sums[2 * range + 1] += second;
  });
  for (Index i = 2; i < 2 * reader.ranges(); ++i) sums[i % 2] += sums[i];
  return variation_of(term.size(), sums[0], sums[1]);
}

Panel<float> zero_probes(Index cols, Scratch& scratch) {
  const Index ld = Panel<float>::stride(cols);
  return {scratch.zeros<float>(kProbes * ld), kProbes, cols, ld};
}

// out ← scale·(probes × right)
void multiply_probes(const Panel<float>& probes, const Panel<float>& right, float scale,
                     const Panel<float>& out) {
  kernels<float>().product({kProbes, right.cols, right.rows, probes.data, probes.ld, right.data,
                            right.ld, out.data, out.ld, false, scale});
}

// The part of a soft class's gradient that a few of its heaviest rows carry, as `weighted_squares`.
float squares_of_heavy_rows(const Term& term, float alpha, const Panel<float>& inverse) {
  Scratch scratch;
  const Panel<float> heavy = zero_probes(term.d, scratch), solved = zero_probes(term.d, scratch);
  double weights[kProbes] = {}, squares[kProbes];
  for (Index j = 0; j < kProbes; ++j) {
    const double *first = term.scales + term.size() * j / kProbes,
                 *end = term.scales + term.size() * (j + 1) / kProbes;
    if (first == end) continue;
    const double* largest = std::max_element(first, end);
    Panel<float> row{heavy.row(j), 1, term.d, heavy.ld};
    term.load(largest - term.scales, 1, row);
    weights[j] = *largest * *largest;
  }
  multiply_probes(heavy, inverse, std::sqrt(alpha), solved);
  kernels<float>().row_dots(solved.data, solved.data, kProbes, term.d, solved.ld, squares);
  return std::inner_product(weights, weights + kProbes, squares, 0.0) /
         *std::max_element(weights, weights + kProbes);
}

// out += αX(Xᵀw) for the stretch z, which starts at `first`.
void add_through_rows(const Term& term, Index first, const Panel<float>& z, float alpha,
                      const Panel<float>& w, const Panel<float>& out, Probes& probes) {
  const Kernels<float>& k = kernels<float>();
  Scratch scratch;
  float* dots = scratch.take<float>(z.rows * kProbes);
  if (term.by_rows) {
    const Panel<float> along = zero_probes(z.cols, scratch);
    multiply_probes(w, z, alpha, along);
    k.probe_dots(z.data, z.rows, z.cols, z.ld, along.data, along.ld, dots);
    for (Index j = 0; j < kProbes; ++j) {
      for (Index i = 0; i < z.rows; ++i) out.row(j)[i] += dots[i * kProbes + j];
    }
    return;
  }
  k.probe_dots(z.data, z.rows, z.cols, z.ld, w.data, w.ld, dots);
  k.product({kProbes, z.padded_cols(), z.rows, dots, kProbes, z.data, z.ld, out.data, out.ld, true,
             alpha, true});
  if (!term.scales) return;
  Probes own;
  for (Index i = 0; i < z.rows; ++i, dots += kProbes) {
    const float weight = term.scales[first + i] * term.scales[first + i];
    float squares = 0;
    for (Index j = 0; j < kProbes; ++j) squares += alpha * dots[j] * dots[j];
    own.weighted_squares += weight * squares;
    own.largest_weight = std::max(own.largest_weight, weight);
  }
  probes.merge(own);
}

// times_matrix(w, r, probes) must add Mw to r, which arrives as zeros.
template <class TimesMatrix>
Trusted probe(const Float32Term& found, const Panel<float>& inverse,
              const TimesMatrix& times_matrix) {
  Float32Term inverse_alone = found;
  inverse_alone.product_in_double = true;
  if (!float32_may_hold(inverse_alone)) return Trusted::nothing;
  const Kernels<float>& k = kernels<float>();
  const Index order = inverse.rows;
  Probes probes;
  for (int round = 0;; ++round) {
    Scratch scratch;
    const Panel<float> v = zero_probes(order, scratch), w = zero_probes(order, scratch);
    const Panel<float> r = zero_probes(order, scratch), e = zero_probes(order, scratch);
    for (Index j = 0; j < kProbes; ++j) {
      const auto first = static_cast<std::uint32_t>((round * kProbes + j) * order);
      for (Index i = 0; i < order; ++i) v.row(j)[i] = probe_entry(found, first + i);
    }
    multiply_probes(v, inverse, -1, w);
    times_matrix(w, r, probes);
    const Index size = kProbes * v.ld;
    k.combine(size, 1, r.data, -1, v.data);
    k.combine(size, 1, r.data, 1, w.data);
    multiply_probes(r, inverse, -1, e);
    const auto dot = [&](const Panel<float>& x, const Panel<float>& y) {
      double sum;
      k.row_dots(x.data, y.data, 1, size, 0, &sum);
      return static_cast<float>(sum);
    };
    probes.v_r += dot(v, r), probes.r_r += dot(r, r), probes.e_e += dot(e, e);
    k.combine(size, 1, r.data, -1, e.data);
    probes.e_r_less_e += dot(e, r);
    const Verdict verdict = probes.verdict(found, round + 1);
    if (verdict == Verdict::stands) return Trusted::all;
    if (verdict == Verdict::undecided) continue;
    const Verdict of_inverse = probes.verdict(inverse_alone, round + 1);
    if (of_inverse == Verdict::stands) return Trusted::inverse;
    if (of_inverse == Verdict::redo) return Trusted::nothing;
  }
}

// Whether the worst case holds, given how much the norms of the rows vary. Rows of equal norm
// absorb no direction that the sum over columns could add to, so only the larger rounding counts.
bool holds_with_variation(Float32Term found, const Additions& additions, float variation) {
  const float share = share_of_worst_rounding(found, variation);
  const auto [smaller, larger] = std::minmax({share * additions.over_rows, additions.over_columns});
  found.set_additions(larger + std::min(variation, 1.0f) * smaller);
  return float32_holds(found);
}

}  // namespace

Additions::Additions(const Term& term, const Panel<float>& gram, Index parts) {
  const Index length = term.length();
  over_rows = (term.by_rows ? additions_in_lanes(length) : additions_along(length)) +
              std::min(parts, kBlocksPerFlush);
  over_columns = sweep_additions(term.order());
  if (!term.by_rows) return;
  std::swap(over_rows, over_columns);
  double sum = 0, squares = 0;
  for (Index i = 0; i < gram.rows; ++i) {
    const double diagonal = gram.row(i)[i];
    sum += diagonal, squares += diagonal * diagonal;
  }
  variation = variation_of(gram.rows, sum, squares);
}

bool float32_needs_inverse(const Term& term, const Additions& additions, const Norms& norms,
                           double alpha) {
  const Conditioning c{norms.trace, norms.squares, 0, 1};
  const Float32Term found(c, alpha, least_logdet(c), term.order(), additions.total(), Use::nothing);
  return !(term.scales ? float32_holds(found)
                       : holds_with_variation(found, additions, additions.variation));
}

Trusted judge_float32(const Term& term, const Additions& additions, const Swept& swept,
                      double alpha, Use use, const Panel<float>* inverse, Panel<float>& rows,
                      bool& loaded, int threads) {
  Float32Term found(swept.conditioning, alpha, swept.logdet, term.order(), additions.total(), use);
  if (float32_holds(found)) return Trusted::all;
  if (inverse) sum_inverse(found, *inverse);
  if (use == Use::weighted_rows)
    found.weighted_squares = squares_of_heavy_rows(term, alpha, *inverse);
  if (float32_holds(found)) return Trusted::all;

  // Norms are read only if they can change the verdict. Weights make them vary too much for that.
  const Reader reader(term, rows, loaded, threads);
  if (!term.scales && holds_with_variation(found, additions, additions.variation) &&
      (term.by_rows || holds_with_variation(found, additions, variation_of_norms(term, reader)))) {
    return Trusted::all;
  }
  if (!inverse) return Trusted::nothing;
  return probe(found, *inverse, [&](const auto& w, const auto& r, Probes& probes) {
    Scratch scratch;
    const Index size = kProbes * r.ld;
    float* parts = scratch.zeros<float>(reader.ranges() * size);
    Probes* sums = scratch.zeros<Probes>(reader.ranges());
    reader.for_each([&](Index range, Index first, const Panel<float>& z) {
      add_through_rows(term, first, z, alpha, w, {parts + range * size, r.rows, r.cols, r.ld},
                       sums[range]);
    });
    for (Index range = 0; range < reader.ranges(); ++range) {
      kernels<float>().combine(size, 1, r.data, 1, parts + range * size);
      probes.merge(sums[range]);
    }
  });
}

bool float32_moment_stands(const Rows& moment, const Swept& swept, double alpha, Use use,
                           const Panel<float>& inverse) {
  const Index order = inverse.rows;
  Float32Term found(swept.conditioning, alpha, swept.logdet, order, sweep_additions(order), use);
  if (float32_holds(found)) return true;
  sum_inverse(found, inverse);
  if (float32_holds(found)) return true;

  Scratch scratch;
  const Panel<float> matrix = scratch.panel<float>(order, order);
  kernels<float>().load(moment, 0, order, nullptr, matrix.data, matrix.ld);
  prepare(matrix, 1);
  kernels<float>().mirror(matrix.data, order, matrix.ld);
  const auto times_matrix = [&](const auto& w, const auto& r, Probes&) {
    multiply_probes(w, matrix, alpha, r);
  };
  return probe(found, inverse, times_matrix) == Trusted::all;
}

// Rows of low rank have the large eigenvalues of any sample of them, once α makes up for its size.
bool needs_double(const Term& term, double alpha, Use use, double stake) {
  if (stake < kSampledWork || term.scales || term.parts[1].count > 0) return false;
  const Rows& rows = term.parts[0];
  const double d = term.d, budget = kSampleShare * stake;
  // A sample that is nearly square would be ill-conditioned whatever the term is.
  const Index size =
      3 * d * d * d <= budget && 2 * d <= rows.count
          ? 2 * term.d
          : std::min(term.order() / 2, static_cast<Index>(std::sqrt(budget / (2 * d))));
  if (size < kShortestSample) return false;
  // A sample's value is too small to judge by, so a value alone answers for a gradient.
  if (use == Use::nothing) use = Use::rows;
  Scratch scratch;
  std::int32_t* index = scratch.take<std::int32_t>(size);
  const auto sample_of = [&](Index count) {
    for (Index i = 0; i < count; ++i) {
      index[i] = static_cast<std::int32_t>(row_number(rows, i * rows.count / count));
    }
    Rows sample = rows;
    sample.index = index, sample.first = sample.cold_end = 0, sample.count = count;
    return Term(sample, {}, term.d);
  };
  const auto factor = [&](const Term& sample) {
    const double scaled = alpha * rows.count / sample.size();
    const Panel<float> matrix = scratch.panel<float>(sample.order(), sample.order());
    Panel<float> panel = sample.panel<float>(scratch);
    gram(sample, nullptr, matrix, panel, 1);
    const Swept swept = sweep(matrix, prepare(matrix, scaled), true, true, 1);
    Float32Term found(swept.conditioning, scaled, INFINITY, sample.order(), 0, use);
    sum_inverse(found, matrix);
    return found;
  };

  // Most terms are too small to fail whatever their rank, and a few rows show that.
  const double trace = factor(sample_of(kShortestSample)).trace;
  const Conditioning rank_one{trace, trace * trace, 0, 1};
  if (float32_may_hold({rank_one, 1, INFINITY, term.order(), 0, use})) return false;
  return !float32_may_hold(factor(sample_of(size)));
}

}  // namespace ctrlfast::cpu

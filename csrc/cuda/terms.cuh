// Turns a term's number into its rows, its α and its weight.
//
// A term is a matrix X of order × length: its rows if they are fewer than d (the row side), else
// their transpose (the d side). Either way A = I + αXXᵀ, and the gradient with respect to X is
// αA⁻¹X.
#pragma once

#include "cuda/sweep.cuh"

namespace ctrlfast::cuda {

// Four jobs of problem.h share their kernels. Each is posed as a `Rates`, and runs only the stages
// that it needs.
enum class Goal : int { rates, grams, factors, products };

enum class Pass : int {
  only,   // every term, in float32 or in float64
  first,  // every term in float32. Those that fail the precision test add no gradient.
  redo,   // the terms that failed, in float64
};

// The kinds of term, in the order in which they add to a row's gradient.
enum Kind : int { kPooled, kWithin, kJoint, kKinds };

// A source's rows, sorted by class. Long classes, those of at least d rows, come first, and masked
// rows come last.
struct Buckets {
  struct Summary {
    Index long_rows, kept_rows;
    bool bad_input;  // a label or an element of the mask is out of range
  };
  Index classes = 0;
  Index* order = nullptr;      // batch × n
  Index* first = nullptr;      // batch × classes: position in `order`
  Index* size = nullptr;       // batch × classes
  Summary* summary = nullptr;  // batch
};

// The rows of one source of one entry that its mask keeps.
struct KeptRows {
  const Index* order;  // null if there is no mask
  Index count;
  bool bad_input;
};

// What the factor stage found for a term.
struct Outcome {
  double value, weight;
  bool redo;
};

// A job, and the arrays in its workspace that every route uses.
struct Problem {
  Rates job;
  Goal goal = Goal::rates;
  Matrix matrix = Matrix::gram;
  bool stops_at_inverses = false;  // which stay in the plan's storage, for hessian.cu
  Index terms = 0;
  Buckets buckets[2];
  double* masses = nullptr;     // batch × classes, with membership. NaN for a bad weight.
  Outcome* outcomes = nullptr;  // batch × terms
  // With `normalize`, batch × n scales (normalize.cuh) for each kind of term and each source.
  double* scales[kKinds][2] = {};

  CF_SHARED Index cols() const { return job.source[0].rows.cols; }
  CF_SHARED Index rows(int s) const { return job.source[s].rows.rows; }
  CF_SHARED bool soft() const { return job.source[0].membership.data != nullptr; }
  CF_SHARED bool normalized() const { return job.source[0].normalize; }
  CF_SHARED bool masked(int s) const { return job.source[s].mask.data != nullptr; }
  CF_SHARED bool masks_or_normalizes() const { return normalized() || masked(0) || masked(1); }
  CF_SHARED bool float64_results() const { return job.source[0].rows.dtype == Dtype::f64; }
  CF_SHARED bool value_wanted() const { return job.total || job.values; }
  CF_SHARED bool factored() const { return goal == Goal::rates || goal == Goal::factors; }
  CF_SHARED const Family& family(int kind, int s) const {
    return kind == kPooled ? job.pooled[s] : kind == kWithin ? job.within[s] : job.joint;
  }

  CF_SHARED bool has_terms(int kind, int s) const {
    return family(kind, s).present() && (kind == kPooled || job.classes > 0);
  }

  // The scales of every kept row of a source, once its terms have run. Null if there are none.
  CF_SHARED double* source_scales(int s) const {
    return scales[kPooled][s]   ? scales[kPooled][s]
           : scales[kWithin][s] ? scales[kWithin][s]
                                : scales[kJoint][s];
  }

  __device__ Lines lines(Index entry, int s) const {
    return lines_of(job.source[s].rows, job.batch, entry);
  }

  __device__ Mask mask(Index entry, int s) const {
    return masked(s) ? Mask{column_of(job.source[s].mask, job.batch, entry, 0)} : Mask{};
  }

  // Valid once the sort has run.
  CF_SHARED KeptRows kept_rows(Index entry, int s) const {
    if (!buckets[s].summary) return {nullptr, rows(s), false};
    const Buckets::Summary& summary = buckets[s].summary[entry];
    return {masked(s) ? buckets[s].order + entry * rows(s) : nullptr, summary.kept_rows,
            summary.bad_input};
  }

  // The rows of hard class j, in a source whose mask keeps `kept` rows.
  CF_SHARED Index class_size(Index entry, int s, Index j, Index kept) const {
    if (buckets[s].size) return buckets[s].size[entry * job.classes + j];
    return j == 0 ? kept : 0;
  }

  __device__ void store_result(void* array, Index i, double value) const {
    if (float64_results()) {
      static_cast<double*>(array)[i] = value;
    } else {
      static_cast<float*>(array)[i] = static_cast<float>(value);
    }
  }
};

// A term's rows: `split` of them from the first source, then the rest from the second.
struct Rows {
  Lines part[2];
  Index first_output[2];  // the entry's first row in each source's gradient
  Index split, count;
  Weights weights;
  const double* scales[2];  // indexed like the rows of each source's gradient, or null

  __device__ int source(Index r) const { return r >= split; }
  __device__ Index position(Index r) const { return r < split ? r : r - split; }
  __device__ Line line(Index r) const { return part[source(r)][position(r)]; }

  __device__ Index output_row(Index r) const {
    return first_output[source(r)] + part[source(r)].index(position(r));
  }

  // A row of the term is line(r) times this.
  __device__ double scale(Index r) const {
    return scales[source(r)] ? scales[source(r)][output_row(r)] : 1;
  }

  // Calls f(lines, range within them, rows done so far) for each source that `rows` draws on.
  template <class F>
  __device__ __forceinline__ void for_each_run(Range rows, F f) const {
#pragma unroll 1
    for (int done = 0; done < rows.count;) {
      const Index r = rows.first + done;
      const int run = clip(r, r < split ? split : count, rows.count - done).count;
      f(part[source(r)], Range{position(r), run}, done);
      done += run;
    }
  }
};

struct Term {
  Rows rows;
  Index length;
  int order;  // 0 for a term with nothing to compute
  bool row_side;
  Kind kind;
  int source;
  double alpha;  // with membership, for weights that sum to 1. NaN for bad input.
  double weight;
  double slope;  // the derivative of the weight with respect to a soft class's mass

  // The value of a term that is not factored.
  __device__ double idle_value() const { return 0 * alpha; }
};

// kept_rows(s) gives the `KeptRows` of the entry's source s.
#pragma nv_exec_check_disable
template <class FindKeptRows>
CF_SHARED void describe(const Problem& problem, Index entry, Index t, Term& term,
                        FindKeptRows kept_rows) {
  const Rates& job = problem.job;
  const Kind kind = t < job.within_term(0, 0) ? kPooled : t < job.joint_term(0) ? kWithin : kJoint;
  const int source =
      kind == kPooled ? t >= job.pooled_term(1) : kind == kWithin && t >= job.within_term(1, 0);
  const Index j =
      kind == kPooled ? 0 : t - (kind == kWithin ? job.within_term(source, 0) : job.joint_term(0));

  const double eps_sq = job.eps_sq.get();
  bool valid = eps_sq > 0 && std::isfinite(eps_sq);
  const bool whole_source = kind == kPooled || problem.soft();
  Index count = 0, pair = 0, in_source = 0;
  for (int s = 0; s < 2; ++s) {
    const Buckets& buckets = problem.buckets[s];
    const KeptRows kept = kept_rows(s);
    if (kept.bad_input) valid = false;
    const Index n = problem.rows(s);
    const Index size = whole_source ? kept.count : problem.class_size(entry, s, j, kept.count);
    pair += size;
    term.rows.scales[s] = problem.scales[kind][s];
    if (kind == kJoint || s == source) {
      const Index* order = !whole_source && buckets.order
                               ? buckets.order + entry * n + buckets.first[entry * job.classes + j]
                               : kept.order;
      term.rows.part[s] = lines_of(job.source[s].rows, job.batch, entry, order);
      term.rows.first_output[s] = entry * n;
      count += size;
      in_source = kept.count;
    }
    if (s == 0) term.rows.split = count;
  }
  term.rows.count = count;
  term.rows.weights = {{}, nullptr, 1};

  const Index d = problem.cols();
  const bool soft = problem.soft() && kind != kPooled;
  double size = static_cast<double>(count);
  if (soft) {
    size = problem.masses[entry * job.classes + j];
    if (std::isnan(size)) valid = false;
    term.rows.weights.column = column_of(job.source[0].membership, job.batch, entry, j);
    term.rows.weights.order = term.rows.part[0].order;
    if (problem.factored()) term.rows.weights.mass = size;
  }

  term.kind = kind;
  term.source = source;
  term.row_side = problem.goal == Goal::rates && !soft && count < d;
  term.length = term.row_side ? d : count;
  term.order = size == 0 && problem.factored() ? 0 : static_cast<int>(term.row_side ? count : d);
  term.alpha = valid ? 1 : NAN;
  term.weight = term.slope = 0;
  if (!problem.factored() || size == 0) return;

  const Family& family = problem.family(kind, source);
  const double n = static_cast<double>(in_source);
  const double factor = job.term_weights ? job.term_weights[entry * problem.terms + t] : 1;
  term.alpha *= family.alpha_scale * d / ((soft ? 1 : size) * eps_sq);
  term.weight =
      factor * (kind == kWithin ? family.weight(size, n, soft ? size : pair) : family.constant);
  if (soft) term.slope = factor * family.per_source / n;
}

CF_SHARED void describe(const Problem& problem, Index entry, Index t, Term& term) {
  describe(problem, entry, t, term, [&](int s) { return problem.kept_rows(entry, s); });
}

// Calls f(T{}, pass) for each pass that a job needs.
template <class F>
void for_each_pass(const Problem& problem, F f) {
  const Precision precision = problem.job.precision;
  // Rows are scaled after they are rounded to T, and a raw double row may not fit a float.
  if (precision == Precision::float32 && !(problem.normalized() && problem.float64_results())) {
    f(float{}, Pass::only);
  } else if (precision == Precision::float64 || problem.float64_results()) {
    f(double{}, Pass::only);
  } else {
    f(float{}, Pass::first);
    f(double{}, Pass::redo);
  }
}

}  // namespace ctrlfast::cuda

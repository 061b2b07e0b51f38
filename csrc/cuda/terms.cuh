// Turns a term's number into its rows, its α and its weight.
//
// A term is a matrix X of order × length: its rows if they are fewer than d (the row side), else
// their transpose. Either way A = I + αXXᵀ, and the gradient with respect to X is αA⁻¹X.
#pragma once

#include "cuda/sweep.cuh"

namespace ctrlfast::cuda {

// The four jobs share their kernels. Each is posed as a `Rates`, and runs the stages it needs.
enum class Goal : int { rates, grams, factors, products };

enum class Pass : int {
  only,   // in float or in double
  first,  // in float, leaving out the terms that fail the test
  redo,   // those terms, in double
};

// In the order in which families add to a row's gradient.
enum Kind : int { kPooled, kWithin, kJoint, kKinds };

// A source's rows, sorted by class. Long classes, those of at least d rows, come first.
struct Buckets {
  struct Summary {
    Index long_rows;
    bool bad_label;
  };
  Index* order = nullptr;      // batch × n
  Index* first = nullptr;      // batch × classes: position in `order`
  Index* size = nullptr;       // batch × classes
  Summary* summary = nullptr;  // batch
};

struct Outcome {
  double value, weight;
  bool redo;
};

struct Problem {
  Rates job;
  Goal goal = Goal::rates;
  Matrix matrix = Matrix::gram;
  Index terms = 0;
  Buckets buckets[2];
  double* masses = nullptr;     // batch × classes, with membership. NaN for a bad weight.
  Outcome* outcomes = nullptr;  // batch × terms

  CF_SHARED Index cols() const { return job.source[0].rows.cols; }
  CF_SHARED Index rows(int s) const { return job.source[s].rows.rows; }
  CF_SHARED bool soft() const { return job.source[0].membership.data != nullptr; }
  CF_SHARED bool float64_results() const { return job.source[0].rows.dtype == Dtype::f64; }
  CF_SHARED bool value_wanted() const { return job.total || job.values; }
  CF_SHARED bool factored() const { return goal == Goal::rates || goal == Goal::factors; }
  CF_SHARED const Family& family(int kind, int s) const {
    return kind == kPooled ? job.pooled[s] : kind == kWithin ? job.within[s] : job.joint;
  }

  CF_SHARED Index class_size(Index entry, int s, Index j) const {
    if (buckets[s].size) return buckets[s].size[entry * job.classes + j];
    return j == 0 ? rows(s) : 0;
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

  __device__ int source(Index r) const { return r >= split; }
  __device__ Index position(Index r) const { return r < split ? r : r - split; }
  __device__ Line line(Index r) const { return part[source(r)][position(r)]; }

  __device__ Index output_row(Index r) const {
    return first_output[source(r)] + part[source(r)].index(position(r));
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
  double slope;  // of the weight in the mass

  // The value of a term that is not factored.
  __device__ double idle_value() const { return 0 * alpha; }
};

CF_SHARED void describe(const Problem& problem, Index entry, Index t, Term& term) {
  const Rates& job = problem.job;
  const Kind kind = t < job.within_term(0, 0) ? kPooled : t < job.joint_term(0) ? kWithin : kJoint;
  const int source =
      kind == kPooled ? t >= job.pooled_term(1) : kind == kWithin && t >= job.within_term(1, 0);
  const Index j =
      kind == kPooled ? 0 : t - (kind == kWithin ? job.within_term(source, 0) : job.joint_term(0));

  const double eps_sq = job.eps_sq.get();
  bool valid = eps_sq > 0 && std::isfinite(eps_sq);
  Index count = 0, pair = 0;
  for (int s = 0; s < 2; ++s) {
    const Buckets& buckets = problem.buckets[s];
    if (buckets.summary && buckets.summary[entry].bad_label) valid = false;
    const Index n = problem.rows(s);
    const Index size = kind == kPooled || problem.soft() ? n : problem.class_size(entry, s, j);
    pair += size;
    if (kind == kJoint || s == source) {
      const Strided& rows = job.source[s].rows;
      const Index* order = kind != kPooled && buckets.order
                               ? buckets.order + entry * n + buckets.first[entry * job.classes + j]
                               : nullptr;
      const Line first = column_of(rows, job.batch, entry, 0);
      term.rows.part[s] = {first.data, first.step, rows.col_stride * size_of(rows.dtype), order,
                           rows.dtype};
      term.rows.first_output[s] = entry * n;
      count += size;
    }
    if (s == 0) term.rows.split = count;
  }
  term.rows.count = count;
  term.rows.weights = {{}, 1};

  const Index d = problem.cols();
  const bool soft = problem.soft() && kind != kPooled;
  double size = static_cast<double>(count);
  if (soft) {
    size = problem.masses[entry * job.classes + j];
    if (std::isnan(size)) valid = false;
    term.rows.weights.column = column_of(job.source[0].membership, job.batch, entry, j);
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
  const double n = static_cast<double>(kind == kJoint ? count : problem.rows(source));
  const double factor = job.term_weights ? job.term_weights[entry * problem.terms + t] : 1;
  term.alpha *= family.alpha_scale * d / ((soft ? 1 : size) * eps_sq);
  term.weight =
      factor * (kind == kWithin ? family.weight(size, n, soft ? size : pair) : family.constant);
  if (soft) term.slope = factor * family.per_source / n;
}

// Calls f(T{}, pass) for each pass that a job needs.
template <class F>
void for_each_pass(const Problem& problem, F f) {
  const Precision precision = problem.job.precision;
  if (precision == Precision::float32) {
    f(float{}, Pass::only);
  } else if (precision == Precision::float64 || problem.float64_results()) {
    f(double{}, Pass::only);
  } else {
    f(float{}, Pass::first);
    f(double{}, Pass::redo);
  }
}

}  // namespace ctrlfast::cuda

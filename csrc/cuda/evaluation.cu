// Poses each of the four rate jobs as a `Problem`, and picks its route.
#include "cuda/evaluation.cuh"

#include <stdexcept>

namespace ctrlfast::cuda {
namespace {

Bounds bounds_of(const Problem& problem, std::optional<Index> largest_class) {
  const auto in_class = [&](int s) {
    return smaller(problem.rows(s), largest_class.value_or(problem.rows(s)));
  };
  Index rows = problem.job.joint.present() ? in_class(0) + in_class(1) : 0;
  for (int s = 0; s < 2; ++s) {
    if (problem.job.within[s].present()) rows = std::max(rows, in_class(s));
    if (problem.job.pooled[s].present()) rows = std::max(rows, problem.rows(s));
  }
  return {smaller(rows, problem.cols()), std::max(rows, problem.cols())};
}

// Fused terms measure their own rows, all at once, so each kind of term needs an array of its own.
void take_scales(Problem& problem, bool fused, Workspace& workspace) {
  for (int s = 0; s < 2; ++s) {
    double* scales = nullptr;
    for (int kind = 0; kind < kKinds; ++kind) {
      if (!problem.has_terms(kind, s)) continue;
      if (fused || !scales)
        scales = workspace.take<double>(problem.job.batch.size * problem.rows(s));
      problem.scales[kind][s] = scales;
    }
  }
}

std::size_t run(const Problem& problem, const OtherArrays& other, const Launch& launch) {
  if (problem.job.batch.size == 0) return 0;
  const Queue queue(launch);
  Workspace workspace(launch);
  const Evaluation evaluation(problem, other, queue, workspace);
  if (workspace.fits()) evaluation.sort_and_evaluate(queue);
  return workspace.needed();
}

// One term per class, in double, with no factor stage.
Problem by_class(Goal goal, const Batch& batch, const Source& source, Index classes) {
  Problem problem;
  problem.goal = goal;
  problem.job.batch = batch;
  problem.job.source[0] = source;
  problem.job.classes = classes;
  problem.job.within[0].alpha_scale = 1;
  problem.job.precision = Precision::float64;
  return problem;
}

}  // namespace

Evaluation::Evaluation(const Problem& problem, const OtherArrays& other, const Queue& queue,
                       Workspace& workspace, std::optional<Index> largest_class)
    : problem_(problem) {
  if (problem_.soft() && problem.job.joint.present()) {
    throw std::invalid_argument("membership cannot be combined with joint terms");
  }
  problem_.terms = problem.job.terms();
  problem_.outcomes = workspace.take<Outcome>(problem.job.batch.size * problem_.terms);
  const Bounds bounds = bounds_of(problem_, largest_class);
  const bool fused = problem.goal == Goal::rates && !problem.stops_at_inverses &&
                     FusedRoute::suits(problem_, bounds, queue);
  if (!fused || !FusedRoute::applies_masks(problem_))
    bucketing_ = Bucketing(problem_, queue, workspace);
  if (problem_.normalized()) take_scales(problem_, fused, workspace);
  if (fused) {
    fused_.emplace(problem_, bounds, workspace);
  } else {
    staged_.emplace(problem_, other, queue, workspace);
  }
}

void Evaluation::evaluate(const Queue& queue) const {
  if (fused_) fused_->enqueue(problem_, queue);
  if (staged_) staged_->enqueue(problem_, {}, queue);
}

void Evaluation::sort_and_evaluate(const Queue& queue) const {
  const Segments* unsorted = bucketing_.lone_block_sort(problem_);
  if (staged_ && unsorted) return staged_->enqueue(problem_, *unsorted, queue);
  sort(queue);
  evaluate(queue);
}

std::size_t run(const Rates& job, const Launch& launch) {
  Problem problem;
  problem.job = job;
  return run(problem, {}, launch);
}

std::size_t run(const Grams& job, const Launch& launch) {
  return run(by_class(Goal::grams, job.batch, job.source, job.classes), {job.grams, job.masses},
             launch);
}

std::size_t run(const Products& job, const Launch& launch) {
  Problem problem = by_class(Goal::products, job.batch, job.source, job.classes);
  problem.job.gradient[0] = job.gradient;
  problem.job.gradient_membership = job.gradient_membership;
  // The gradient stage writes to an operator only to fold in a pooled term, and there is none.
  return run(problem, {const_cast<double*>(job.operators)}, launch);
}

// One pooled term, whose m rows are the matrix itself, and whose α is m/ε² or 1.
std::size_t run(const Factors& job, const Launch& launch) {
  Problem problem;
  problem.goal = Goal::factors;
  problem.matrix = job.moment ? Matrix::moment : Matrix::plain;
  problem.job.batch = job.batch;
  problem.job.source[0].rows = job.matrices;
  problem.job.pooled[0].alpha_scale = job.moment ? std::max<Index>(job.matrices.rows, 1) : 1;
  problem.job.pooled[0].constant = job.moment ? 0.5 : 1;
  if (job.moment) problem.job.eps_sq = job.eps_sq;
  problem.job.precision = job.precision;
  problem.job.values = job.values;
  return run(problem, {nullptr, nullptr, job.gradient}, launch);
}

}  // namespace ctrlfast::cuda

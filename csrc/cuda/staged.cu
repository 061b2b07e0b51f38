// The staged route's workspace, and the order of its launches.
//
// The redo runs the same stages in double, in the same storage, once the float pass has added its
// gradients.
#include "cuda/staged.cuh"

namespace ctrlfast::cuda {
namespace {

Rounds rounds_of(const Plan& plan, const Targets& targets, bool float64) {
  Rounds rounds = {targets, float64, plan.gradient && (plan.shares[0] || plan.shares[1]), {}, {}};
  unsigned written = 0;
  for (int kind = 0; kind < kKinds; ++kind) {
    if (targets.any(kind)) rounds.runs[plan.one_round ? kPooled : kind] = true;
    rounds.written_before[kind] = written;
    for (int s = 0; s < 2; ++s) written |= (targets.gradient[kind][s] != nullptr) << s;
  }
  return rounds;
}

}  // namespace

StagedRoute::StagedRoute(const Problem& problem, const OtherArrays& other, const Queue& queue,
                         Workspace& workspace)
    : other_(other) {
  const Rates& job = problem.job;
  const Index batch = job.batch.size, n = problem.rows(0), d = problem.cols();
  const bool float64 = problem.float64_results();
  plan_.goal = problem.goal;
  plan_.matrix = problem.matrix;
  plan_.batch = batch;
  plan_.terms = problem.terms;
  plan_.cols = d;
  plan_.normalized = problem.normalized();
  plan_.gradient = job.gradient[0] || job.gradient[1] || job.gradient_membership ||
                   other.factor_gradient || problem.stops_at_inverses;
  plan_.value = problem.value_wanted();
  plan_.probed_length =
      std::max(kProbedLength, kProbedShares * batch * (n + problem.rows(1)) / queue.processors());
  // Probes do not see how the gradient's product is rounded, which tensor cores do not specify.
  if (problem.goal != Goal::factors && queue.settings().tensor_cores_float32)
    plan_.probed_length = 0;
  bool any_float32 = false, any_float64 = false;
  for_each_pass(problem,
                [&](auto real, Pass) { (sizeof real == 4 ? any_float32 : any_float64) = true; });
  measure(plan_, problem, any_float32, queue);

  const Index real_bytes = any_float64 ? 8 : 4;
  plan_.planned = workspace.take<Planned>(batch * problem.terms);
  plan_.outcomes = problem.outcomes;
  plan_.starts = workspace.take<Index>(batch * kLists * (problem.terms + 1));
  plan_.any_redo = workspace.take<bool>(batch);
  plan_.redo = workspace.take<Redo>(1);
  plan_.matrices = plan_.callers_matrices()
                       ? static_cast<void*>(other.matrices)
                       : workspace.take<char>(batch * plan_.matrix_cells * real_bytes);
  plan_.partials = plan_.in_place || problem.goal == Goal::products
                       ? plan_.matrices
                       : workspace.take<char>(batch * plan_.partial_cells * real_bytes);

  if (problem.goal == Goal::grams) {
    outputs_ = {{{other.matrices, job.classes * d * d, true}, {other.masses, job.classes, true}}};
    return;
  }
  if (problem.goal == Goal::factors) {
    outputs_ = {{{other.factor_gradient, d * d, float64}}};
    return;
  }
  rounds_ =
      rounds_of(plan_, place_gradients(problem, plan_.one_round, outputs_, workspace), float64);
  const bool soft = problem.soft() && job.within[0].present() && job.classes > 0;
  outputs_.array[2] = {job.gradient_membership, n * job.classes, float64, soft};
  outputs_.array[2].source = 0;
  if (!soft || !plan_.gradient) return;

  const Index bands = std::max<Index>(1, batch * ceil_div(n, SmallTile::kOrder));
  soft_.groups =
      smaller(ceil_div(queue.settings().split_items * queue.processors(), bands), job.classes);
  if (job.gradient[0]) {
    soft_.parts = workspace.take<char>(soft_.groups * batch * n * d * (float64 ? 8 : 4));
    outputs_.array[0].parts = soft_.groups;
    outputs_.array[0].part_data = soft_.parts;
  }
  if (job.gradient_membership) soft_.forms = workspace.take<double>(batch * job.classes * n);
}

void StagedRoute::enqueue(const Problem& problem, const Segments& unsorted,
                          const Queue& queue) const {
  Plan plan = plan_;
  launch_plan(plan, problem, unsorted, other_.masses, queue);
  for_each_pass(problem, [&](auto real, Pass pass) {
    using T = decltype(real);
    plan.pass = pass;
    if (pass == Pass::redo) {
      launch_redo(plan, rounds_, queue);
    } else {
      if (plan.goal != Goal::products) launch_grams<T>(plan, queue);
      if (problem.factored()) launch_factors<T>(plan, queue);
      launch_gradients<T>(plan, rounds_, queue);
    }
    if (other_.factor_gradient)
      launch_factor_gradients<T>(plan, problem, other_.factor_gradient, queue);
    if (soft_.groups > 0) launch_soft_gradients<T>(plan, problem, soft_, queue);
  });
  if (soft_.groups > 0 && problem.job.gradient_membership) {
    launch_membership_gradient(plan, problem, soft_, queue);
  }
  if (!problem.stops_at_inverses) launch_finish(problem, outputs_, queue);
}

}  // namespace ctrlfast::cuda

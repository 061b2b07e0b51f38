// The gradient stage for soft classes. With weights m̃ᵢⱼ = mᵢⱼ/nⱼ and qᵢⱼ = zᵢMⱼzᵢᵀ:
//
//   ∂/∂zᵢ = Σⱼ m̃ᵢⱼ zᵢMⱼ        ∂/∂mᵢⱼ = (∂weight/∂nⱼ)·Rⱼ + (qᵢⱼ − Σᵢ m̃ᵢⱼqᵢⱼ)/(2nⱼ)
//
// The mean of q equals weight·(d − tr A⁻¹), but that difference would lose digits. For `Products`,
// weights are not divided by their mass, and the second gradient is qᵢⱼ/2.
//
// A block takes a band of rows and a group of classes. No product Z·Mⱼ leaves the registers.
#include "cuda/gradient.cuh"

namespace ctrlfast::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    soft_gradient_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Problem problem,
                         SoftGradient soft) {
  using S = SmallTile;
  using Product = Tile<T, S>;
  const Team<S> team;
  const Index n = problem.rows(0), d = plan.cols, k = problem.job.classes,
              bands = ceil_div(n, S::kOrder);
  for (Index slot = blockIdx.x; slot < plan.batch * bands * soft.groups; slot += gridDim.x) {
    const Index entry = slot / soft.groups / bands, group = slot % soft.groups;
    if (plan.idle(entry)) continue;
    const Index first_task = entry * plan.terms + problem.job.within_term(0, 0);
    const Rows& kept = plan.planned[first_task].rows;
    const Range rows = clip(slot / soft.groups % bands * S::kOrder, kept.count, S::kOrder);
    if (rows.count <= 0) continue;
    for (Index first_col = 0; first_col < d; first_col += S::kOrder) {
      const Range cols = clip(first_col, d, S::kOrder);
      const auto inside = [&](int i, int j) {
        return team.row(i) < rows.count && team.col(j) < cols.count;
      };
      Fragment<T, S> z, gradient;
      z.template for_each<false>([&](T& value, int i, int j) {
        const Index row = rows.first + team.row(i);
        if (inside(i, j))
          value = static_cast<T>(kept.line(row)[first_col + team.col(j)] * kept.scale(row));
      });

      for (Index label = group; label < k; label += soft.groups) {
        const Planned& term = plan.planned[first_task + label];
        if (term.order == 0 || !plan.contributes(first_task + label)) continue;
        const Dense<T> matrix = plan.storage<T>(term).matrix;
        Product tile;
        add_applied(team, tile, matrix, term.rows, plan.normalized, false, term.order, rows, cols);
#pragma unroll
        for (int i = 0; i < S::kRows; ++i) {
          const Index row = rows.first + team.row(i);
          const bool exists = team.row(i) < rows.count;
          const T factor = static_cast<T>(exists ? plan.scale(term) * term.rows.weights[row] : 0);
          double form = 0;
#pragma unroll
          for (int j = 0; j < S::kCols; ++j) {
            if (!inside(i, j)) continue;
            gradient.at[i][j] += factor * tile.at[i][j];
            form += static_cast<double>(z.at[i][j]) * tile.at[i][j];
          }
          if (!soft.forms) continue;
          form = team.row_sum(form);
          if (team.x != 0 || !exists) continue;
          double& sum = soft.forms[(entry * k + label) * n + row];
          sum = first_col == 0 ? form : sum + form;
        }
      }

      if (!soft.parts) continue;
      gradient.template for_each<false>([&](T value, int i, int j) {
        if (!inside(i, j)) return;
        const Index at = (group * plan.batch * n + kept.output_row(rows.first + team.row(i))) * d +
                         first_col + team.col(j);
        // Only float results have a redo.
        problem.store_result(
            soft.parts, at,
            plan.pass == Pass::redo ? static_cast<float*>(soft.parts)[at] + value : value);
      });
    }
  }
}

__global__ void __launch_bounds__(kBlock)
    membership_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Problem problem,
                      SoftGradient soft) {
  const Index n = problem.rows(0), k = problem.job.classes;
  for (Index slot = blockIdx.x; slot < plan.batch * k; slot += gridDim.x) {
    const Index entry = slot / k, label = slot % k;
    const Index task = entry * plan.terms + problem.job.within_term(0, label);
    const Planned& term = plan.planned[task];
    const double* forms = soft.forms + slot * n;
    double mean = 0;
    if (problem.factored() && term.order > 0) {
      for (Index row = threadIdx.x; row < term.rows.count; row += kBlock)
        mean += term.rows.weights[row] * forms[row];
      mean = block_sum(mean);
    }
    const double offset = term.slope * plan.outcomes[task].value, scale = plan.scale(term) / 2;
    for (Index row = threadIdx.x; row < term.rows.count; row += kBlock) {
      problem.store_result(
          problem.job.gradient_membership, (entry * n + term.rows.part[0].index(row)) * k + label,
          term.order > 0 ? offset + scale * (forms[row] - mean) / term.rows.weights.mass : 0);
    }
  }
}

}  // namespace

template <class T>
void launch_soft_gradients(const Plan& plan, const Problem& problem, const SoftGradient& soft,
                           const Queue& queue) {
  const Index slots = plan.batch * ceil_div(problem.rows(0), SmallTile::kOrder) * soft.groups;
  queue.launch(soft_gradient_kernel<T>, plan.blocks(slots, queue), kBlock,
               Tile<T, SmallTile>::kSharedBytes, plan, problem, soft);
}

template void launch_soft_gradients<float>(const Plan&, const Problem&, const SoftGradient&,
                                           const Queue&);
template void launch_soft_gradients<double>(const Plan&, const Problem&, const SoftGradient&,
                                            const Queue&);

void launch_membership_gradient(const Plan& plan, const Problem& problem, const SoftGradient& soft,
                                const Queue& queue) {
  queue.launch(membership_kernel, plan.batch * problem.job.classes, kBlock, kBlockSumBytes, plan,
               problem, soft);
}

}  // namespace ctrlfast::cuda

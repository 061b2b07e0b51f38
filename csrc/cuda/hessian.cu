// Hessian-vector products, on the staged route and in double.
//
// Let X be a term's matrix (terms.cuh), W the direction's rows arranged in the same way, and
// B = (I + αXXᵀ)⁻¹. The gradient's derivative is
//
//   weight · α(BW − BSB·X),   with S = α(WXᵀ + XWᵀ).
//
// The Gram and factor stages leave −B. Then S is tiled and split like a Gram, two launches form −BS
// and BSB, and the last products are tiled like a gradient, with one launch per kind of term. S and
// −BS lie in two more arrays that are laid out like the inverses, and BSB replaces S.
//
// With normalised rows u = s·z, let P = I − uuᵀ. A direction v at z is w = sPv at u. If g is the
// gradient at u and h is its derivative along w, the product is
//
//   s(Ph − (w·g)u − (u·g)w − s(u·v)Pg).
//
// Those parts can nearly cancel, so w, g and h are kept in double. A row shorter than kLeastNorm
// has a constant s, so that w = sv and its product is sh.
#include "cuda/evaluation.cuh"
#include "cuda/gradient.cuh"
#include "cuda/gram.cuh"

namespace ctrlfast::cuda {
namespace {

struct Arrays {
  Strided given[2];      // v
  Strided direction[2];  // w, which is v unless rows are normalised
  Rows* rows;            // batch × terms: each term's rows of w
  double* crosses;       // S, and then BSB
  double* halves;        // −BS

  // batch × n × d, only with normalised rows:
  double *w[2], *g[2], *h[2];
};

// Every element of a direction that was left out.
__device__ double zero_element = 0;

__device__ Lines direction_lines(const Strided& array, const Batch& batch, Index entry,
                                 const Index* order = nullptr) {
  if (array.data) return lines_of(array, batch, entry, order);
  return {reinterpret_cast<const char*>(&zero_element), 0, 0, nullptr, Dtype::f64};
}

__device__ Dense<double> matrix_in(double* array, const Planned& term) {
  return {array + term.matrix, term.pitch};
}

// A raw row and its direction, for the group of lanes that owns them.
struct MovingRow {
  const RowGroups& groups;
  Line z, v;
  Index cols;    // 0 for a row that is to be left alone
  Index offset;  // of the row in an array of batch × n × d
  double scale;
  double along = 0;  // u·v

  // u as the projection sees it: zero for a row whose scale is constant.
  __device__ double u(Index c) const { return scale == kLargestScale ? 0 : scale * z[c]; }
  __device__ double w(Index c) const { return scale * (v[c] - along * u(c)); }

  template <class F>
  __device__ void for_each_col(F f) const {
    for (Index c = groups.lane(); c < cols; c += groups.lanes) f(c);
  }
};

// Calls f(row) for the kept rows of a source, over the whole grid. `f` may use the groups' `sum`.
template <class F>
__device__ __forceinline__ void for_each_moving_row(const Problem& problem, const Arrays& arrays,
                                                    int s, F f) {
  const Index n = problem.rows(s), d = problem.cols();
  const RowGroups groups(threadIdx.x, kBlock, d);
  const Index all = problem.job.batch.size * n, band = groups.rows_at_once();
  for (Index first = blockIdx.x * band; first < all; first += gridDim.x * band) {
    groups.for_each_row(first, smaller(first + band, all), [&](Index number, bool exists) {
      const Index entry = number / n, r = number % n;
      const bool kept = exists && problem.mask(entry, s).keeps(r);
      MovingRow row{groups,
                    problem.lines(entry, s)[r],
                    direction_lines(arrays.given[s], problem.job.batch, entry)[r],
                    kept ? d : 0,
                    number * d,
                    kept ? problem.source_scales(s)[number] : 0};
      row.for_each_col([&](Index c) { row.along += row.u(c) * row.v[c]; });
      row.along = groups.sum(row.along);
      f(row);
    });
  }
}

// Finds each term's rows of w, and writes w if it is not v.
__global__ void __launch_bounds__(kBlock)
    direction_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Problem problem,
                     const __grid_constant__ Arrays arrays) {
  for (Index task = grid_thread(); task < plan.batch * plan.terms; task += grid_threads()) {
    const Planned& term = plan.planned[task];
    Rows& rows = arrays.rows[task] = term.rows;
    for (int s = 0; s < 2; ++s) {
      rows.scales[s] = nullptr;
      if (term.kind != kJoint && term.source != s) continue;
      rows.part[s] = direction_lines(arrays.direction[s], problem.job.batch, task / plan.terms,
                                     term.rows.part[s].order);
    }
  }
#pragma unroll 1
  for (int s = 0; s < 2; ++s) {
    if (!arrays.w[s]) continue;
    for_each_moving_row(problem, arrays, s, [&](const MovingRow& row) {
      row.for_each_col([&](Index c) { arrays.w[s][row.offset + c] = row.w(c); });
    });
  }
}

// The parts of WXᵀ + XWᵀ, in the place of the partial Grams.
template <class S>
__global__ void __launch_bounds__(kBlock, 1)
    cross_kernel(const __grid_constant__ Plan plan, const Rows* directions) {
  const Team<S> team;
  for_each_gram_tile<double>(team, plan, this_block(),
                             [&](Tile<double, S>& tile, Index task, const GramPart& part) {
                               const Planned& term = plan.planned[task];
#pragma unroll 1
                               for (int swapped = 0; swapped < 2; ++swapped) {
                                 add_gram_part(team, tile, swapped ? term.rows : directions[task],
                                               swapped ? directions[task] : term.rows, part,
                                               plan.normalized, term.row_side);
                               }
                             });
}

// Adds up those parts, into both triangles of S.
__global__ void __launch_bounds__(kBlock)
    assemble_crosses_kernel(const __grid_constant__ Plan plan, double* crosses) {
  plan.for_each_item(kPatches, this_block(), [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const Dense<double> cross = matrix_in(crosses, term);
    for_each_in_patch(triangle_cell(item), term.order, [&](Index row, Index col) {
      if (col > row) return;
      const Index offset[1] = {row * term.pitch + col};
      double sum[1] = {};
      add_partials<double>(sum, offset, plan, term, 0, 1);
      cross(row, col) = cross(col, row) = term.alpha * sum[0];
    });
  });
}

// result = left·rightᵀ, for every term. The items of a Gram's first split cover a lower triangle,
// so each also stands for the tile across the diagonal. That tile is computed even for BSB, which
// is symmetric. On collapsed features, the rounding errors of −BS are harmless only as long as B
// stands between them and X, and copying a tile to its mirror image would put them next to X.
template <class S>
__global__ void __launch_bounds__(kBlock, 1)
    square_kernel(const __grid_constant__ Plan plan, double* result, double* left, double* right) {
  using Product = Tile<double, S>;
  const Team<S> team;
  plan.for_each_item(kGramTiles, this_block(), [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    if (item >= triangle(ceil_div(term.order, S::kOrder))) return;
    const Cell cell = triangle_cell(item);
    const Dense<double> to = matrix_in(result, term);
#pragma unroll 1
    for (int mirror = 0; mirror < (cell.row != cell.col ? 2 : 1); ++mirror) {
      const Range rows = clip((mirror ? cell.col : cell.row) * S::kOrder, term.order, S::kOrder);
      const Range cols = clip((mirror ? cell.row : cell.col) * S::kOrder, term.order, S::kOrder);
      Product tile;
      tile.multiply(team, 0, term.order, rows.count, Product::kGeneral,
                    [&](double* a, double* b, Range depth) {
                      stage<Product::kDepth>(team, a, matrix_in(left, term), rows, depth, false);
                      stage<Product::kDepth>(team, b, matrix_in(right, term), cols, depth, false);
                    });
      tile.template for_each<false>([&](double value, int i, int j) {
        if (team.row(i) >= rows.count || team.col(j) >= cols.count) return;
        const Index row = rows.first + team.row(i), col = cols.first + team.col(j);
        to(row, col) = value;
      });
    }
  });
}

// Where one kind of term adds its part of the product, or of h and g.
struct Sums {
  void* product[2];
  void* gradient[2];
  bool float64;
  unsigned adds;  // a bit for each source that an earlier kind has written
};

template <class S>
__global__ void __launch_bounds__(kBlock, 1)
    product_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Arrays arrays,
                   const __grid_constant__ Sums sums, int kind) {
  const Team<S> team;
  plan.for_each_item(kRounds + kind, this_block(), [&](Index task, Index item) {
    const Planned& term = plan.planned[task];
    const Index across = ceil_div(plan.cols, S::kOrder);
    const Range rows = clip(item / across * S::kOrder, term.rows.count, S::kOrder);
    const Range cols = clip(item % across * S::kOrder, plan.cols, S::kOrder);
    if (!any_wanted(sums.product, term.rows, rows)) return;
    // Three products: −BW and BSB·X, which make up the first sum, and −BX for the gradient.
    Tile<double, S> tile;
#pragma unroll 1
    for (int step = 0; step < (plan.normalized ? 3 : 2); ++step) {
      const Dense<double> matrix =
          matrix_in(step == 1 ? arrays.crosses : static_cast<double*>(plan.matrices), term);
      add_applied(team, tile, matrix, step == 0 ? arrays.rows[task] : term.rows,
                  step > 0 && plan.normalized, term.row_side, term.order, rows, cols);
      if (step == 0) continue;
      const Destination to{step == 1 ? sums.product : sums.gradient, sums.adds};
      if (sums.float64) {
        store<double>(team, tile, plan.scale(term), term.rows, to, plan.cols, rows, cols);
      } else {
        store<float>(team, tile, plan.scale(term), term.rows, to, plan.cols, rows, cols);
      }
      tile = {};
    }
  });
}

// From h and g to the product at the raw rows.
__global__ void __launch_bounds__(kBlock)
    chain_rule_kernel(const __grid_constant__ Problem problem,
                      const __grid_constant__ Arrays arrays,
                      const __grid_constant__ Outputs outputs) {
#pragma unroll 1
  for (int s = 0; s < 2; ++s) {
    if (!arrays.h[s]) continue;
    for_each_moving_row(problem, arrays, s, [&](const MovingRow& row) {
      const double *g = arrays.g[s] + row.offset, *h = arrays.h[s] + row.offset;
      double ug = 0, uh = 0, wg = 0;
      row.for_each_col([&](Index c) {
        ug += row.u(c) * g[c];
        uh += row.u(c) * h[c];
        wg += row.w(c) * g[c];
      });
      ug = row.groups.sum(ug);
      const double along_u = row.groups.sum(uh + wg), growth = row.scale * row.along;
      row.for_each_col([&](Index c) {
        const double u = row.u(c),
                     product = h[c] - along_u * u - ug * row.w(c) - growth * (g[c] - ug * u);
        problem.store_result(outputs.array[s].data, row.offset + c, row.scale * product);
      });
    });
  }
}

// An array of batch × n × d doubles in C order, as an input.
Strided as_input(const double* data, const Batch& batch, Index n, Index d) {
  Strided array{data, Dtype::f64, n, d, d, 1};
  Index stride = n * d;
  for (int axis = batch.rank - 1; axis >= 0; --axis) {
    array.batch_strides[axis] = stride;
    stride *= batch.shape[axis];
  }
  return array;
}

class Hessian {
 public:
  Hessian(const HessianProducts& job, const Queue& queue, Workspace& workspace)
      : queue_(queue),
        inverses_(inverses_of(job.rates), {}, queue, workspace),
        problem_(inverses_.problem()),
        plan_(inverses_.plan()) {
    const Index d = plan_.cols;
    arrays_.rows = workspace.take<Rows>(plan_.batch * plan_.terms);
    arrays_.crosses = workspace.take<double>(plan_.batch * plan_.matrix_cells);
    arrays_.halves = workspace.take<double>(plan_.batch * plan_.matrix_cells);
    for (int s = 0; s < 2; ++s) {
      const Index n = problem_.rows(s);
      const bool in_terms = problem_.has_terms(kPooled, s) || problem_.has_terms(kWithin, s) ||
                            problem_.has_terms(kJoint, s);
      outputs_.array[s] = {job.product[s], n * d, problem_.float64_results(), in_terms};
      outputs_.array[s].source = s;
      arrays_.given[s] = arrays_.direction[s] = job.direction[s];
      if (!plan_.normalized || !in_terms) continue;
      if (job.direction[s].data) {
        arrays_.w[s] = workspace.take<double>(plan_.batch * n * d);
        arrays_.direction[s] = as_input(arrays_.w[s], job.rates.batch, n, d);
      }
      if (job.product[s]) {
        arrays_.g[s] = workspace.take<double>(plan_.batch * n * d);
        arrays_.h[s] = workspace.take<double>(plan_.batch * n * d);
      }
    }
  }

  void enqueue() const {
    inverses_.sort_and_evaluate(queue_);
    const Index term_blocks = ceil_div(plan_.batch * plan_.terms, kBlock);
    queue_.launch(direction_kernel, plan_.blocks(std::max(term_blocks, row_blocks()), queue_),
                  kBlock, 0, plan_, problem_, arrays_);
    with_tile<double>(plan_, queue_, [&](auto shape) { multiply<decltype(shape)>(); });
    if (arrays_.h[0] || arrays_.h[1]) {
      queue_.launch(chain_rule_kernel, plan_.blocks(row_blocks(), queue_), kBlock, 0, problem_,
                    arrays_, outputs_);
    }
    launch_finish(problem_, outputs_, queue_);
  }

 private:
  static Problem inverses_of(const Rates& rates) {
    Problem problem;
    Rates& job = problem.job = rates;
    job.total = job.values = job.gradient[0] = job.gradient[1] = job.gradient_membership = nullptr;
    job.precision = Precision::float64;
    problem.stops_at_inverses = true;
    return problem;
  }

  Index row_blocks() const {
    if (!plan_.normalized) return 0;
    return ceil_div(plan_.batch * std::max(problem_.rows(0), problem_.rows(1)),
                    RowGroups(0, kBlock, plan_.cols).rows_at_once());
  }

  template <class S>
  void multiply() const {
    const auto launch = [&](auto kernel, int list, const auto&... arguments) {
      queue_.launch(kernel, plan_.blocks_for(list, queue_), kBlock, Tile<double, S>::kSharedBytes,
                    arguments...);
    };
    // A Gram of one part is written where its matrix goes, and S must not overwrite the inverse.
    Plan of_crosses = plan_;
    if (plan_.in_place) of_crosses.partials = arrays_.crosses;
    launch(cross_kernel<S>, kGramTiles, of_crosses, arrays_.rows);
    queue_.launch(assemble_crosses_kernel, plan_.blocks_for(kPatches, queue_), kBlock, 0,
                  of_crosses, arrays_.crosses);
    double* inverses = static_cast<double*>(plan_.matrices);
    launch(square_kernel<S>, kGramTiles, plan_, arrays_.halves, inverses, arrays_.crosses);
    if (!outputs_.array[0].data && !outputs_.array[1].data) return;
    launch(square_kernel<S>, kGramTiles, plan_, arrays_.crosses, arrays_.halves, inverses);

    unsigned written = 0;
    for (int kind = 0; kind < kKinds; ++kind) {
      Sums sums = {{}, {}, plan_.normalized || problem_.float64_results(), written};
      for (int s = 0; s < 2; ++s) {
        if (!problem_.has_terms(kind, s) || !outputs_.array[s].data) continue;
        sums.product[s] = plan_.normalized ? arrays_.h[s] : outputs_.array[s].data;
        sums.gradient[s] = arrays_.g[s];
        written |= 1 << s;
      }
      if (sums.product[0] || sums.product[1])
        launch(product_kernel<S>, kRounds + kind, plan_, arrays_, sums, kind);
    }
  }

  const Queue& queue_;
  Evaluation inverses_;
  const Problem& problem_;
  const Plan& plan_;
  Arrays arrays_ = {};
  Outputs outputs_;
};

}  // namespace

std::size_t run(const HessianProducts& job, const Launch& launch) {
  if (job.rates.batch.size == 0) return 0;
  const Queue queue(launch);
  Workspace workspace(launch);
  const Hessian hessian(job, queue, workspace);
  if (workspace.fits()) hessian.enqueue();
  return workspace.needed();
}

}  // namespace ctrlfast::cuda

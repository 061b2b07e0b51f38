// Sizes the staged route on the host, from shapes alone, and plans it on the device.
//
// A block plans an entry, after sorting its rows if they are few. A thread per term describes it
// and counts its items, a warp per list turns the counts into starts, and a thread per term reads
// its offsets from those. Meanwhile, further blocks measure the rows that are to be normalised.
#include <vector>

#include "cuda/normalize.cuh"
#include "cuda/sort.cuh"
#include "cuda/staged.cuh"

namespace ctrlfast::cuda {
namespace {

// A pooled term that shares work with the long classes keeps only the rows of the short ones, which
// the sort puts after them.
__device__ void drop_shared_rows(const Problem& problem, Index entry, Planned& term) {
  const Buckets& buckets = problem.buckets[term.source];
  const Index n = problem.rows(term.source), kept = term.rows.count;
  const Index shared = buckets.summary ? buckets.summary[entry].long_rows : kept;
  if (buckets.order) term.rows.part[term.source].order = buckets.order + entry * n + shared;
  term.shared_rows = shared;
  term.length = term.rows.count = kept - shared;
  term.rows.split = term.source == 0 ? kept - shared : 0;
}

__device__ void count_items(const Plan& plan, const Problem& problem, Index entry, Index t) {
  const Index task = entry * plan.terms + t;
  Planned& term = plan.planned[task];
  describe(problem, entry, t, term);
  plan.outcomes[task] = {term.idle_value(), 0, false};

  const bool shares = plan.shares[term.source] && term.kind != kJoint && !term.row_side;
  term.shared_rows = 0;
  if (shares && term.kind == kPooled) drop_shared_rows(problem, entry, term);
  const bool long_class = shares && term.kind == kWithin;
  term.pooled = long_class ? entry * plan.terms + problem.job.pooled_term(term.source) : -1;
  const Index order = term.order, length = term.length, rows = order ? term.rows.count : 0;
  term.pitch = plan.pitch(order);
  term.splits = ceil_div(length, plan.split);
  const Assembly assembly = term.assembly = plan.assembly(term.kind, term.source, order, length);

  const int round = kRounds + (long_class || plan.one_round ? kPooled : term.kind);
  const Index cells = order * term.pitch;
#pragma unroll
  for (int list = 0; list < kWorkLists; ++list) {
    plan.starts_of(entry, list)[t] =
        list < kRounds || list == round ? plan.items(list, order, length, rows, assembly) : 0;
  }
  plan.starts_of(entry, kMatrixCells)[t] =
      cells + (plan.callers_matrices() ? 0 : order * panel_cells(order));
  plan.starts_of(entry, kColumnSideCells)[t] = term.row_side ? 0 : term.splits * cells;
  plan.starts_of(entry, kRowSideCells)[t] = term.row_side ? term.splits * cells : 0;
}

// Partial Grams on the d side come first, so that those of a source's long classes are adjacent.
__device__ void place(const Plan& plan, const Rates& job, Index entry, Index t) {
  Planned& term = plan.planned[entry * plan.terms + t];
  const Index* column_side = plan.starts_of(entry, kColumnSideCells);
  const Index base = entry * plan.partial_cells;
  term.matrix = entry * plan.matrix_cells + plan.starts_of(entry, kMatrixCells)[t];
  term.partials = plan.in_place ? term.matrix
                  : term.row_side
                      ? base + column_side[plan.terms] + plan.starts_of(entry, kRowSideCells)[t]
                      : base + column_side[t];
  term.shared_partials = term.shared_splits = 0;
  if (term.shared_rows > 0) {
    const Index* classes = column_side + job.within_term(term.source, 0);
    term.shared_partials = base + classes[0];
    term.shared_splits = (classes[job.classes] - classes[0]) / (term.order * term.pitch);
  }
}

// A block measures a band of this many rows.
CF_SHARED Index band_rows(const Problem& problem) {
  return RowGroups(0, kBlock, problem.cols()).rows_at_once();
}

CF_SHARED Index bands(const Problem& problem, int s) {
  return problem.source_scales(s) ? ceil_div(problem.rows(s), band_rows(problem)) : 0;
}

// The blocks after the first `planners` stride over the bands of both sources.
template <class T>
__device__ void measure_bands(const Problem& problem, Index planners) {
  const Index split = bands(problem, 0), both = split + bands(problem, 1);
  for (Index task = blockIdx.x - planners; task < problem.job.batch.size * both;
       task += gridDim.x - planners) {
    const Index entry = task / both, band = task % both;
    const int s = band >= split;
    const Index n = problem.rows(s), first = (band - s * split) * band_rows(problem);
    measure_rows<T>(problem.lines(entry, s), problem.mask(entry, s), first,
                    smaller(first + band_rows(problem), n), problem.cols(),
                    problem.source_scales(s) + entry * n);
  }
}

// Rows are measured in T, or not at all if that is void.
template <class T>
__global__ void __launch_bounds__(kBlock)
    plan_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Problem problem,
                const __grid_constant__ Segments unsorted, double* masses, unsigned planners) {
  if constexpr (!std::is_void_v<T>) {
    if (blockIdx.x >= planners) return measure_bands<T>(problem, planners);
  }
  if (grid_thread() == 0) *plan.redo = {};
  for (Index entry = blockIdx.x; entry < plan.batch; entry += planners) {
    if (unsorted.count > 0) sort_in_block(problem, 0, unsorted, entry);
    if (threadIdx.x == 0) plan.any_redo[entry] = false;
    for (Index t = threadIdx.x; t < plan.terms; t += kBlock) {
      count_items(plan, problem, entry, t);
      const Index task = entry * plan.terms + t;
      if (masses)
        masses[task] = problem.soft() ? problem.masses[task] : plan.planned[task].rows.count;
    }
    __syncthreads();
    const int lane = threadIdx.x % kWarp;
    for (int list = threadIdx.x / kWarp; list < kLists; list += kWarps) {
      Index* starts = plan.starts_of(entry, list);
      Index total = 0;
      for (Index first = 0; first <= plan.terms; first += kWarp) {
        const Index t = first + lane, start = warp_scan(t < plan.terms ? starts[t] : 0, total);
        if (t <= plan.terms) starts[t] = start;
      }
    }
    __syncthreads();
    for (Index t = threadIdx.x; t < plan.terms; t += kBlock) place(plan, problem.job, entry, t);
  }
}

// What the host knows of a family: `terms` terms that divide `rows` rows among them, or that each
// have them all.
struct Extent {
  Kind kind;
  int source;
  Index terms, rows;
  bool divided, column_side;

  Index order(Index size, Index d) const { return column_side ? d : smaller(size, d); }
  Index length(Index size, Index d) const { return column_side ? size : std::max(size, d); }
};

std::vector<Extent> extents(const Problem& problem) {
  std::vector<Extent> found;
  for (const Kind kind : {kPooled, kWithin, kJoint}) {
    for (int s = 0; s < (kind == kJoint ? 1 : 2); ++s) {
      if (!problem.family(kind, s).present() || (kind != kPooled && problem.job.classes == 0))
        continue;
      const bool soft = kind != kPooled && problem.soft();
      found.push_back({kind, s, kind == kPooled ? 1 : problem.job.classes,
                       kind == kJoint ? problem.rows(0) + problem.rows(1) : problem.rows(s), !soft,
                       soft || problem.goal != Goal::rates});
    }
  }
  return found;
}

void choose_tile_and_split(Plan& plan, const std::vector<Extent>& families, bool any_float32,
                           const Queue& queue) {
  const Index d = plan.cols;
  constexpr int kLarge = LargeTile::kOrder;
  Index large_tiles = 0;
  for (const Extent& family : families) {
    const Index rows = family.rows * (family.divided ? 1 : family.terms);
    large_tiles = std::max(large_tiles, plan.batch * ceil_div(rows, kLarge) * ceil_div(d, kLarge));
  }
  const Index order = plan.largest_order;
  const Settings& settings = queue.settings();
  const bool large = any_float32 &&
                     100 * round_up(order, kLarge) <
                         settings.large_tile_padding_percent * round_up(order, SmallTile::kOrder) &&
                     100 * large_tiles >= settings.large_tile_percent * queue.processors() &&
                     Tile<float, LargeTile>::kSharedBytes <= queue.shared_limit();
  plan.tile = large ? kLarge : SmallTile::kOrder;

  // Past kLongestSplit, a longer split keeps the partial Grams smaller than the input.
  plan.split = kLongestSplit * std::max<Index>(1, ceil_div(plan.largest_order, kLongestSplit));
  Index wanted = kShortestSplit;
  for (const Extent& family : families) {
    const Index tiles = plan.batch * (family.divided ? 1 : family.terms) *
                        triangle(ceil_div(family.order(family.rows, d), plan.tile));
    const Index splits =
        std::max<Index>(1, settings.split_items * queue.processors() / std::max<Index>(tiles, 1));
    wanted = std::max(wanted, round_up(ceil_div(family.length(family.rows, d), splits), kSumBlock));
  }
  plan.split = smaller(plan.split, wanted);
}

void choose_sharing_and_merging(Plan& plan, const Problem& problem, const Queue& queue) {
  const Rates& job = problem.job;
  const Settings& settings = queue.settings();
  const Index d = plan.cols;
  const auto per_processor = [&](Index rows) {
    return 1.0 * plan.batch * rows * d / queue.processors();
  };
  for (int s = 0; s < 2 && !problem.stops_at_inverses; ++s) {
    const Index n = problem.rows(s);
    plan.shares[s] = job.pooled[s].present() && job.within[s].present() && !problem.soft() &&
                     job.classes > 0 && n >= d && per_processor(n) * d >= settings.sharing_work;
    if (plan.shares[s]) plan.shared_parts[s] = n / plan.split + smaller(job.classes, n / d) + 1;
  }
  plan.one_round = !plan.shares[0] && !plan.shares[1] && !problem.soft() &&
                   !problem.stops_at_inverses &&
                   per_processor(problem.rows(0) + problem.rows(1)) <= settings.one_round_elements;
  plan.factor_parts = settings.factor_parts;
  const Index patches = plan.batch * triangle(ceil_div(plan.largest_order, kPatch));
  plan.strip_parts = patches < queue.processors() ? kStripParts : kNever;
}

// The blocks that a family needs in a list: enough for classes of equal size, and also for one
// class that has every row.
Index width_of(const Plan& plan, const Extent& family, int list) {
  const auto items = [&](Index size) {
    const Index order = family.order(size, plan.cols), length = family.length(size, plan.cols);
    return plan.items(list, order, length, size,
                      plan.assembly(family.kind, family.source, order, length));
  };
  const Index equal = family.divided ? ceil_div(family.rows, family.terms) : family.rows;
  return std::max(family.terms * items(equal), items(family.rows));
}

}  // namespace

void measure(Plan& plan, const Problem& problem, bool any_float32, const Queue& queue) {
  const std::vector<Extent> families = extents(problem);
  const Index d = plan.cols;
  for (const Extent& family : families) {
    plan.largest_order = std::max(plan.largest_order, family.order(family.rows, d));
  }
  choose_tile_and_split(plan, families, any_float32, queue);
  choose_sharing_and_merging(plan, problem, queue);

  plan.in_place = !plan.shares[0] && !plan.shares[1];
  Index long_class_tiles = 0;
  for (const Extent& family : families) {
    const Index order = family.order(family.rows, d), length = family.length(family.rows, d);
    const Index pitch = plan.pitch(order);
    const Index orders =
        family.column_side ? family.terms * d : smaller(family.terms * order, family.rows);
    plan.matrix_cells += orders * (pitch + (plan.callers_matrices() ? 0 : panel_cells(order)));
    // A term's Gram has at most 1 + length/split parts, and order × length is its rows × d.
    const Index elements = family.rows * d * (family.divided ? 1 : family.terms);
    plan.partial_cells += (orders + elements / plan.split + 1) * pitch;
    if (length > plan.split && plan.goal != Goal::factors) plan.in_place = false;

    for (int list = 0; list < kRounds; ++list) plan.width[list] += width_of(plan, family, list);
    Index tiles = width_of(plan, family, kRounds);
    if (family.kind == kWithin && plan.shares[family.source]) {
      long_class_tiles += tiles;
      // Where the mean class is long, this round is likely to be empty.
      if (family.rows >= family.terms * d)
        tiles = smaller(tiles, ceil_div(queue.processors(), plan.batch));
    }
    plan.width[kRounds + (plan.one_round ? kPooled : family.kind)] += tiles;
  }
  plan.width[kRounds + kPooled] = std::max(plan.width[kRounds + kPooled], long_class_tiles);
}

void launch_plan(const Plan& plan, const Problem& problem, const Segments& unsorted, double* masses,
                 const Queue& queue) {
  bool float32 = false;
  for_each_pass(problem, [&](auto real, Pass) { float32 |= sizeof real == 4; });
  const auto kernel = !problem.normalized() ? plan_kernel<void>
                      : float32             ? plan_kernel<float>
                                            : plan_kernel<double>;
  const Index planners = smaller(plan.batch, kMostBlocks / 2);
  const Index measurers = smaller(plan.batch * (bands(problem, 0) + bands(problem, 1)),
                                  queue.processors() * kGridBlocks);
  queue.launch(kernel, planners + measurers, kBlock,
               unsorted.count > 0 ? sort_shared_bytes(problem.job.classes) : 0, plan, problem,
               unsorted, masses, static_cast<unsigned>(planners));
}

}  // namespace ctrlfast::cuda

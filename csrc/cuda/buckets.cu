// Launches the sort of each source's rows, and sums the masses of soft classes.
//
// One block runs all four phases of sort.cuh on a short source. A long one gets a launch for each.
#include "cuda/buckets.cuh"

#include "cuda/sort.cuh"

namespace ctrlfast::cuda {
namespace {

__global__ void __launch_bounds__(kBlock)
    sort_kernel(const __grid_constant__ Problem problem,
                const __grid_constant__ BothSegments segments) {
  for (Index task = blockIdx.x; task < 2 * problem.job.batch.size; task += gridDim.x) {
    const int s = task % 2;
    if (problem.buckets[s].summary) sort_in_block(problem, s, segments.of[s], task / 2);
  }
}

enum class Phase : int { rank, tally, arrange, scatter };

// `threads` is how many threads the phase needs for one entry.
__global__ void __launch_bounds__(kBlock)
    sort_phase_kernel(const __grid_constant__ Problem problem, int s, Segments segments,
                      Phase phase, Index threads) {
  for (Index task = grid_thread(); task < problem.job.batch.size * threads;
       task += grid_threads()) {
    const Sort sort(problem, s, segments, task / threads);
    const Index thread = task % threads;
    if (phase == Phase::rank) sort.rank(thread / kWarp);
    if (phase == Phase::tally) sort.tally<kWarp, kMostSegments / kWarp>(thread / kWarp);
    if (phase == Phase::arrange) sort.arrange();
    if (phase == Phase::scatter) sort.scatter<1>(thread);
  }
}

__global__ void __launch_bounds__(kBlock) masses_kernel(const __grid_constant__ Problem problem) {
  const Rates& job = problem.job;
  for (Index task = blockIdx.x; task < job.batch.size * job.classes; task += gridDim.x) {
    const Line weights =
        column_of(job.source[0].membership, job.batch, task / job.classes, task % job.classes);
    const Mask mask = problem.mask(task / job.classes, 0);
    double mass = 0;
    for (Index row = threadIdx.x; row < problem.rows(0); row += kBlock) {
      const double weight = weights[row];
      if (mask.keeps(row)) mass += weight >= 0 ? weight : NAN;
    }
    mass = block_sum(mass);
    if (threadIdx.x == 0) problem.masses[task] = std::isfinite(mass) ? mass : NAN;
  }
}

}  // namespace

Bucketing::Bucketing(Problem& problem, const Queue& queue, Workspace& workspace) {
  const Rates& job = problem.job;
  const Index batch = job.batch.size, k = sorted_classes(problem), buckets = k + kOtherBuckets;
  one_block_ = std::max(problem.rows(0), problem.rows(1)) <= queue.settings().one_block_sort_rows ||
               batch >= queue.processors();
  if (problem.soft()) problem.masses = workspace.take<double>(batch * job.classes);
  for (int s = 0; s < 2; ++s) {
    if (!job.source[s].labels.data && !problem.masked(s)) continue;
    const Index n = problem.rows(s);
    const Index wanted = one_block_ ? kWarps : smaller(ceil_div(n, kSegmentRows), kMostSegments);
    // Counters must not outgrow the rows, or many classes would make them quadratic.
    const Index count = std::max<Index>(1, smaller(wanted, 4 * n / buckets));
    segments_.of[s] = {count, std::max<Index>(kWarp, round_up(ceil_div(n, count), kWarp)),
                       workspace.take<Index>(batch * count * buckets),
                       workspace.take<Rank>(batch * n)};
    problem.buckets[s] = {k, workspace.take<Index>(batch * n), workspace.take<Index>(batch * k),
                          workspace.take<Index>(batch * k),
                          workspace.take<Buckets::Summary>(batch)};
  }
}

void Bucketing::enqueue(const Problem& problem, const Queue& queue) const {
  const Index batch = problem.job.batch.size, k = sorted_classes(problem);
  if (problem.soft())
    queue.launch(masses_kernel, batch * problem.job.classes, kBlock, kBlockSumBytes, problem);
  if (segments_.of[0].count + segments_.of[1].count == 0) return;
  if (one_block_) {
    queue.launch(sort_kernel, 2 * batch, kBlock, sort_shared_bytes(k), problem, segments_);
    return;
  }
  for (int s = 0; s < 2; ++s) {
    if (segments_.of[s].count == 0) continue;
    const auto launch = [&](Phase phase, Index threads) {
      queue.launch(sort_phase_kernel, ceil_div(batch * threads, kBlock), kBlock, 0, problem, s,
                   segments_.of[s], phase, threads);
    };
    launch(Phase::rank, segments_.of[s].count * kWarp);
    launch(Phase::tally, (k + kOtherBuckets) * kWarp);
    launch(Phase::arrange, kWarp);
    launch(Phase::scatter, problem.rows(s));
  }
}

}  // namespace ctrlfast::cuda

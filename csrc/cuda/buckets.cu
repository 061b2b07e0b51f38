// A stable counting sort of each source's rows by label, and the masses of soft classes.
//
//   rank:     a warp per segment counts its classes, 32 rows at a time, and ranks each row
//   tally:    a thread per class turns the segments' counts into offsets within the class
//   arrange:  a warp places the classes, the long ones first
//   scatter:  a thread per row writes it to its position
//
// One block runs all four on a short source. A long one gets a launch for each. A label out of
// range is counted as class `classes`: its row is placed last, where no class reads it.
#include "cuda/buckets.cuh"

namespace ctrlfast::cuda {
namespace {

// The sort of one source of one entry.
struct Sort {
  Index n, classes, long_size;
  Line labels;
  Segments segments;
  Buckets buckets;

  __device__ Sort(const Problem& problem, int s, const Segments& all, Index entry)
      : n(problem.rows(s)),
        classes(problem.job.classes),
        long_size(problem.cols()),
        labels(column_of(problem.job.source[s].labels, problem.job.batch, entry, 0)),
        segments{all.count, all.rows, all.counters + entry * all.count * (classes + 1),
                 all.ranks + entry * n} {
    const Buckets& whole = problem.buckets[s];
    buckets = {whole.order + entry * n, whole.first + entry * classes, whole.size + entry * classes,
               whole.summary + entry};
  }

  __device__ Index label(Index row) const {
    const Index value = labels.dtype == Dtype::i64 ? labels.raw<Index>(row) : labels.raw<int>(row);
    return value >= 0 && value < classes ? value : classes;
  }

  __device__ Index& counter(Index segment, Index j) const {
    return segments.counters[segment * (classes + 1) + j];
  }

  __device__ void rank(Index segment) const {
    const unsigned lane = threadIdx.x % kWarp;
    const Index first = segment * segments.rows, end = smaller(first + segments.rows, n);
    Index next = first + lane < end ? label(first + lane) : -1;
    for (Index j = lane; j <= classes; j += kWarp) counter(segment, j) = 0;
    for (Index round = first; round < end; round += kWarp) {
      const Index row = round + lane, j = next;
      next = row + kWarp < end ? label(row + kWarp) : -1;
      const unsigned peers = __match_any_sync(kAllLanes, static_cast<long long>(j));
      const int below = __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      const Index earlier = j >= 0 ? counter(segment, j) : 0;
      __syncwarp();
      if (j < 0) continue;
      segments.ranks[row] = earlier + below;
      if (below == 0) counter(segment, j) = earlier + __popc(peers);
    }
  }

  __device__ void tally(Index j) const {
    constexpr int kRound = 8;  // loads in flight
    Index total = 0;
    for (Index first = 0; first < segments.count; first += kRound) {
      Index counts[kRound];
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        counts[i] = first + i < segments.count ? counter(first + i, j) : 0;
      }
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (first + i < segments.count) counter(first + i, j) = total;
        total += counts[i];
      }
    }
    if (j < classes) {
      buckets.size[j] = total;
    } else {
      buckets.summary->bad_label = total > 0;
    }
  }

  __device__ void arrange() const {
    const int lane = threadIdx.x % kWarp;
    Index placed = 0;
    for (int is_long = 1; is_long >= 0; --is_long) {
      for (Index first = 0; first < classes; first += kWarp) {
        const Index j = first + lane, size = j < classes ? buckets.size[j] : 0;
        const bool now = j < classes && (size >= long_size) == is_long;
        const Index position = warp_scan(now ? size : 0, placed);
        if (now) buckets.first[j] = position;
      }
      if (is_long && lane == 0) buckets.summary->long_rows = placed;
    }
  }

  __device__ void scatter(Index row) const {
    const Index j = label(row), place = counter(row / segments.rows, j) + segments.ranks[row];
    buckets.order[j < classes ? buckets.first[j] + place : n - 1 - place] = row;
  }
};

__global__ void __launch_bounds__(kBlock)
    sort_kernel(const __grid_constant__ Problem problem,
                const __grid_constant__ BothSegments segments) {
  for (Index task = blockIdx.x; task < 2 * problem.job.batch.size; task += gridDim.x) {
    const int s = task % 2;
    if (!problem.buckets[s].summary) continue;
    Sort sort(problem, s, segments.of[s], task / 2);
    if (sort.classes <= kOnChipSortClasses) sort.segments.counters = shared_memory<Index>();
    __syncthreads();
    if (threadIdx.x / kWarp < sort.segments.count) sort.rank(threadIdx.x / kWarp);
    __syncthreads();
    for (Index j = threadIdx.x; j <= sort.classes; j += kBlock) sort.tally(j);
    __syncthreads();
    if (threadIdx.x < kWarp) sort.arrange();
    __syncthreads();
    for (Index row = threadIdx.x; row < sort.n; row += kBlock) sort.scatter(row);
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
    if (phase == Phase::tally) sort.tally(thread);
    if (phase == Phase::arrange) sort.arrange();
    if (phase == Phase::scatter) sort.scatter(thread);
  }
}

__global__ void __launch_bounds__(kBlock) masses_kernel(const __grid_constant__ Problem problem) {
  const Rates& job = problem.job;
  for (Index task = blockIdx.x; task < job.batch.size * job.classes; task += gridDim.x) {
    const Line weights =
        column_of(job.source[0].membership, job.batch, task / job.classes, task % job.classes);
    double mass = 0;
    for (Index row = threadIdx.x; row < problem.rows(0); row += kBlock) {
      const double weight = weights[row];
      mass += weight >= 0 ? weight : NAN;
    }
    mass = block_sum(mass);
    if (threadIdx.x == 0) problem.masses[task] = std::isfinite(mass) ? mass : NAN;
  }
}

}  // namespace

Bucketing::Bucketing(Problem& problem, const Queue& queue, Workspace& workspace) {
  const Rates& job = problem.job;
  const Index batch = job.batch.size, k = job.classes;
  one_block_ = std::max(problem.rows(0), problem.rows(1)) <= queue.settings().one_block_sort_rows ||
               batch >= queue.processors();
  if (problem.soft()) problem.masses = workspace.take<double>(batch * k);
  for (int s = 0; s < 2; ++s) {
    if (!job.source[s].labels.data) continue;
    const Index n = problem.rows(s);
    const Index wanted = one_block_ ? kWarps : smaller(ceil_div(n, kSegmentRows), kMostSegments);
    // Counters must not outgrow the rows, or many classes would make them quadratic.
    const Index count = std::max<Index>(1, smaller(wanted, 4 * n / (k + 1)));
    segments_.of[s] = {count, std::max<Index>(kWarp, round_up(ceil_div(n, count), kWarp)),
                       workspace.take<Index>(batch * count * (k + 1)),
                       workspace.take<Index>(batch * n)};
    problem.buckets[s] = {workspace.take<Index>(batch * n), workspace.take<Index>(batch * k),
                          workspace.take<Index>(batch * k),
                          workspace.take<Buckets::Summary>(batch)};
  }
}

void Bucketing::enqueue(const Problem& problem, const Queue& queue) const {
  const Index batch = problem.job.batch.size, k = problem.job.classes;
  if (problem.soft()) queue.launch(masses_kernel, batch * k, kBlock, kBlockSumBytes, problem);
  if (segments_.of[0].count + segments_.of[1].count == 0) return;
  if (one_block_) {
    const std::size_t shared = k <= kOnChipSortClasses ? kWarps * (k + 1) * sizeof(Index) : 0;
    queue.launch(sort_kernel, 2 * batch, kBlock, shared, problem, segments_);
    return;
  }
  for (int s = 0; s < 2; ++s) {
    if (segments_.of[s].count == 0) continue;
    const auto launch = [&](Phase phase, Index threads) {
      queue.launch(sort_phase_kernel, ceil_div(batch * threads, kBlock), kBlock, 0, problem, s,
                   segments_.of[s], phase, threads);
    };
    launch(Phase::rank, segments_.of[s].count * kWarp);
    launch(Phase::tally, k + 1);
    launch(Phase::arrange, kWarp);
    launch(Phase::scatter, problem.rows(s));
  }
}

}  // namespace ctrlfast::cuda

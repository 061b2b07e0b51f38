// A stable counting sort of a source's rows by label.
//
//   rank:     a warp per segment counts its classes, 32 rows at a time, and ranks each row
//   tally:    a thread or a warp per class turns the segments' counts into offsets within the class
//   arrange:  a warp places the classes, the long ones first
//   scatter:  a thread per row writes it to its position
//
// Two more buckets follow the classes, and no class reads them: the rows whose label or mask is out
// of range, and then the masked rows. A source with a mask and no labels has every other row in
// class 0.
#pragma once

#include "cuda/buckets.cuh"

namespace ctrlfast::cuda {

// The rows whose loads a thread has in flight. A sort in one block spends its time waiting for
// them.
constexpr int kSortRound = 4;

// The sort of one source of one entry.
struct Sort {
  Index n, classes, long_size;
  Line labels;
  Mask mask;
  Segments segments;
  Buckets buckets;

  __device__ Sort(const Problem& problem, int s, const Segments& all, Index entry)
      : n(problem.rows(s)),
        classes(problem.buckets[s].classes),
        long_size(problem.cols()),
        labels(column_of(problem.job.source[s].labels, problem.job.batch, entry, 0)),
        mask(problem.mask(entry, s)),
        segments{all.count, all.rows, all.counters + entry * all.count * (classes + kOtherBuckets),
                 all.ranks + entry * n} {
    const Buckets& whole = problem.buckets[s];
    buckets = {classes, whole.order + entry * n, whole.first + entry * classes,
               whole.size + entry * classes, whole.summary + entry};
  }

  __device__ Index bad() const { return classes; }
  __device__ Index masked() const { return classes + 1; }

  __device__ Index bucket(Index kept, Index label) const {
    if (kept == 0) return masked();
    return kept == 1 && label >= 0 && label < classes ? label : bad();
  }

  __device__ Index& counter(Index segment, Index j) const {
    return segments.counters[segment * (classes + kOtherBuckets) + j];
  }

  __device__ void rank(Index segment) const {
    const unsigned lane = threadIdx.x % kWarp;
    const Index first = segment * segments.rows, end = smaller(first + segments.rows, n);
    for (Index j = lane; j <= masked(); j += kWarp) counter(segment, j) = 0;
#pragma unroll 1
    for (Index top = first; top < end; top += kSortRound * kWarp) {
      Index kept[kSortRound], label[kSortRound] = {};
      if (labels.data) labels.read_integers(label, top + lane, kWarp, end);
      if (mask.column.data) mask.column.read_integers(kept, top + lane, kWarp, end);
#pragma unroll
      for (int i = 0; i < kSortRound; ++i) {
        if (top + i * kWarp >= end) break;
        const Index row = top + i * kWarp + lane;
        const Index j = row < end ? bucket(mask.column.data ? kept[i] : 1, label[i]) : -1;
        const unsigned peers = __match_any_sync(kAllLanes, static_cast<long long>(j));
        const int below = __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        const Index earlier = j >= 0 ? counter(segment, j) : 0;
        __syncwarp();
        if (j < 0) continue;
        segments.ranks[row] = {j, earlier + below};
        if (below == 0) counter(segment, j) = earlier + __popc(peers);
      }
    }
  }

  // One thread or one warp, each thread with a run of segments whose loads are all in flight.
  template <int Threads, int Run>
  __device__ void tally(Index j) const {
    const Index first = threadIdx.x % Threads * Run;
    Index counts[Run], total = 0, offset = 0;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      counts[i] = first + i < segments.count ? counter(first + i, j) : 0;
      total += counts[i];
    }
    if constexpr (Threads == kWarp) {
      const Index own = total;
      total = 0;
      offset = warp_scan(own, total);
    }
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      if (first + i < segments.count) counter(first + i, j) = offset;
      offset += counts[i];
    }
    if (first > 0) return;
    if (j < classes) {
      buckets.size[j] = total;
    } else if (j == bad()) {
      buckets.summary->bad_input = total > 0;
    } else {
      buckets.summary->kept_rows = n - total;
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

  // Rows first, first + kBlock, and so on.
  template <int Count>
  __device__ void scatter(Index first) const {
    Rank ranks[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) ranks[i] = segments.ranks[smaller(first + i * kBlock, n - 1)];
    Index position[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Index row = smaller(first + i * kBlock, n - 1);
      const Index j = ranks[i].bucket, place = counter(row / segments.rows, j) + ranks[i].earlier;
      // The last two buckets are filled from their ends.
      const Index start = *(j < classes ? buckets.first + j : &buckets.summary->kept_rows);
      position[i] = j < classes ? start + place : (j == bad() ? start : n) - 1 - place;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (first + i * kBlock < n) buckets.order[position[i]] = first + i * kBlock;
    }
  }
};

CF_SHARED std::size_t sort_shared_bytes(Index classes) {
  return classes <= kOnChipSortClasses ? kWarps * (classes + kOtherBuckets) * sizeof(Index) : 0;
}

// All four phases, for at most kWarps segments. Ends with a barrier.
__device__ inline void sort_in_block(const Problem& problem, int s, const Segments& segments,
                                     Index entry) {
  Sort sort(problem, s, segments, entry);
  if (sort_shared_bytes(sort.classes)) sort.segments.counters = shared_memory<Index>();
  if (threadIdx.x / kWarp < sort.segments.count) sort.rank(threadIdx.x / kWarp);
  __syncthreads();
  for (Index j = threadIdx.x; j <= sort.masked(); j += kBlock) sort.tally<1, kWarps>(j);
  __syncthreads();
  if (threadIdx.x < kWarp) sort.arrange();
  __syncthreads();
  for (Index row = threadIdx.x; row < sort.n; row += kSortRound * kBlock)
    sort.scatter<kSortRound>(row);
  __syncthreads();
}

// Lists the rows that a mask keeps, in their order. One warp calls it.
__device__ inline KeptRows list_kept_rows(const Mask& mask, Index n, Index* order) {
  const unsigned lane = threadIdx.x % kWarp;
  Index count = 0;
  bool bad = false;
#pragma unroll 1
  for (Index first = 0; first < n; first += kSortRound * kWarp) {
    Index kept[kSortRound];
    mask.column.read_integers(kept, first + lane, kWarp, n);
#pragma unroll
    for (int i = 0; i < kSortRound; ++i) {
      const Index row = first + i * kWarp + lane;
      const bool listed = row < n && kept[i] != 0;
      const unsigned peers = __ballot_sync(kAllLanes, listed);
      if (listed) order[count + __popc(peers & ((1u << lane) - 1))] = row;
      bad |= listed && kept[i] != 1;
      count += __popc(peers);
    }
  }
  return {order, count, __any_sync(kAllLanes, bad) != 0};
}

}  // namespace ctrlfast::cuda

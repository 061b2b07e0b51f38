// Finds the rows and the size of every class.
#pragma once

#include "cuda/terms.cuh"
#include "cuda/workspace.h"

namespace ctrlfast::cuda {

constexpr Index kOtherBuckets = 2;  // after those of the classes: see sort.cuh

// A row's bucket, and how many rows of that bucket precede it in its segment.
struct alignas(16) Rank {
  Index bucket, earlier;
};

// Each warp of the sort counts the classes of one segment of the rows.
struct Segments {
  Index count = 0, rows = 0;
  Index* counters = nullptr;  // batch × count × (classes + kOtherBuckets)
  Rank* ranks = nullptr;      // batch × n
};

// The classes that a source is sorted into. Membership leaves the sort nothing but the mask.
inline Index sorted_classes(const Problem& problem) {
  return problem.soft() ? 1 : problem.job.classes;
}

struct BothSegments {
  Segments of[2];
};

class Bucketing {
 public:
  Bucketing() = default;  // has nothing to do
  // Fills in `problem.buckets` for each source with labels or a mask, and `problem.masses` if the
  // job has membership.
  Bucketing(Problem& problem, const Queue& queue, Workspace& workspace);
  void enqueue(const Problem& problem, const Queue& queue) const;

  // If all that `enqueue` would do is sort the first source in one block, the planning kernel can
  // do it instead. This then returns that source's segments, and otherwise null.
  const Segments* lone_block_sort(const Problem& problem) const {
    const bool lone = one_block_ && !problem.soft() && segments_.of[1].count == 0;
    return lone ? &segments_.of[0] : nullptr;
  }

 private:
  bool one_block_ = true;
  BothSegments segments_;
};

}  // namespace ctrlfast::cuda

// A job with its route chosen and its workspace taken, ready to be enqueued any number of times.
#pragma once

#include <optional>

#include "cuda/buckets.cuh"
#include "cuda/fused.cuh"
#include "cuda/staged.cuh"

namespace ctrlfast::cuda {

class Evaluation {
 public:
  // `largest_class`, if known, bounds the rows of a class in one source.
  Evaluation(const Problem& problem, const OtherArrays& other, const Queue& queue,
             Workspace& workspace, std::optional<Index> largest_class = {});

  // One sort serves for as long as the labels, the masks and the membership stay the same.
  void sort(const Queue& queue) const { bucketing_.enqueue(problem_, queue); }
  void evaluate(const Queue& queue) const;

  // Does both, in as few launches as possible.
  void sort_and_evaluate(const Queue& queue) const;

  const Problem& problem() const { return problem_; }
  const Plan& plan() const { return staged_->plan(); }  // of a job that took the staged route

 private:
  Problem problem_;
  Bucketing bucketing_;
  std::optional<FusedRoute> fused_;
  std::optional<StagedRoute> staged_;
};

}  // namespace ctrlfast::cuda

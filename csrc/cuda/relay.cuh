// Runs stages that depend on one another in a single launch, with a grid of any size.
//
// A stage is some number of turns, and the turns of all stages are numbered in order. A block takes
// the next number, waits until every earlier stage is finished, and does that turn. The lowest
// unfinished turn always belongs to a running block that waits for nothing, so there is no deadlock
// even if most blocks have yet to start. Which block does a turn has no effect on its result.
#pragma once

#include "cuda/team.cuh"

namespace ctrlfast::cuda {

// One of `count` blocks, or turns, that stride over the same work.
struct Worker {
  Index number, count;
};

__device__ inline Worker this_block() { return {blockIdx.x, gridDim.x}; }

// In device memory, and zero before the launch.
struct Turns {
  unsigned taken, finished;
};

class Relay {
 public:
  // `mailbox` is in shared memory that no stage uses.
  __device__ Relay(Turns& turns, unsigned& mailbox) : turns_(turns), mailbox_(mailbox) { take(); }

  // Calls f(worker) for this block's turns. Every thread of the grid must name the same stages.
  template <class F>
  __device__ __forceinline__ void stage(Index count, F f) {
    const unsigned first = end_;
    end_ += static_cast<unsigned>(count);
    while (turn_ < end_) {
      // A barrier and one thread's fence publish, and later fetch, the writes of a whole block.
      if (threadIdx.x == 0) {
        constexpr unsigned kPause = 100;  // nanoseconds
        while (*static_cast<volatile unsigned*>(&turns_.finished) < first) __nanosleep(kPause);
        __threadfence();
      }
      __syncthreads();
      f(Worker{turn_ - first, count});
      __syncthreads();
      if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(&turns_.finished, 1u);
      }
      take();
    }
  }

 private:
  __device__ __forceinline__ void take() {
    if (threadIdx.x == 0) mailbox_ = atomicAdd(&turns_.taken, 1u);
    __syncthreads();
    turn_ = mailbox_;
  }

  Turns& turns_;
  unsigned& mailbox_;
  unsigned turn_ = 0, end_ = 0;
};

}  // namespace ctrlfast::cuda

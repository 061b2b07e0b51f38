// Where a long job can be stopped.
#pragma once

#include "common/problem.h"

namespace ctrlfast::cpu {

// Counts floating-point operations that this thread is about to do. Now and then it runs the
// caller's poll, and it throws if that throws or another thread of the job has failed. Every loop
// that can run for long must come through here.
void note_work(double operations);

// The same for row i of a pass over memory, at no cost while the pass is short. It is static so
// that no copy built for one instruction set serves another.
static inline void note_row(Index i, Index cols) {
  constexpr Index kRows = 64, kShortPass = 1 << 20;
  constexpr double kWorkPerNumber = 100;
  if (i % kRows == 0 && i * cols > kShortPass) note_work(kWorkPerNumber * kRows * cols);
}

}  // namespace ctrlfast::cpu

// Where a long job can be stopped.
#pragma once

namespace ctrlfast::cpu {

// Counts floating-point operations that this thread is about to do. Now and then it runs the
// caller's poll, and it throws if that throws or another thread of the job has failed. Every loop
// that can run for long must come through here.
void note_work(double operations);

}  // namespace ctrlfast::cpu

// Threads. Work is split by the thread count alone, never by who is free, so bits repeat.
#pragma once

#include <algorithm>

#include "cpu/backend.h"
#include "cpu/progress.h"
#include "cpu/tuning.h"

namespace ctrlfast::cpu {

void run_job(const Poll& poll, void (*job)(const void*, int), const void* context);

// Runs a whole job, body(threads), under its caller's poll. Every thread needs scratch of its own,
// so a job that runs out of memory is tried again on one.
template <class Body>
void run_job(const Poll& poll, const Body& body) {
  run_job(
      poll, [](const void* context, int threads) { (*static_cast<const Body*>(context))(threads); },
      &body);
}

// Runs task(context, 0 … count − 1) on the pool and the caller, and rethrows the first exception.
void run_on_pool(Index count, void (*task)(const void*, Index), const void* context);

// How many of `threads` are worth using on this many floating-point operations.
inline int useful_threads(int threads, double work) {
  return threads == 1 ? 1 : static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
}

template <class Body>
void parallel_for(Index count, int threads, const Body& body) {
  if (threads == 1 || count == 1) {
    for (Index i = 0; i < count; ++i) body(i);
    return;
  }
  run_on_pool(
      count, [](const void* context, Index i) { (*static_cast<const Body*>(context))(i); }, &body);
}

// Runs body(i, threads for it) over independent items that cost work(i). An item too heavy to sit
// beside the others gets all the threads; the rest share them out.
template <class Work, class Body>
void share_out(Index count, int threads, const Work& work, const Body& body) {
  double total = 0;
  for (Index i = 0; threads > 1 && i < count; ++i) total += work(i);
  if (useful_threads(threads, total) == 1) {
    for (Index i = 0; i < count; ++i) note_work(0), body(i, 1);
    return;
  }
  const double heavy = std::min(0.7 * total, std::max(2 * total / threads, 25 * kWorkPerThread));
  for (Index i = 0; i < count; ++i) {
    if (work(i) >= heavy) body(i, threads);
  }
  // Long runs keep threads off each other's pages of the output; several even out their speeds.
  const Index runs = std::min<Index>(count, 8 * threads);
  parallel_for(runs, threads, [&](Index run) {
    for (Index i = count * run / runs; i < count * (run + 1) / runs; ++i) {
      if (work(i) < heavy) note_work(0), body(i, 1);
    }
  });
}

}  // namespace ctrlfast::cpu

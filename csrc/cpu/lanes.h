// Batches of tiny, unlabelled terms, which go one to a lane.
#pragma once

#include <functional>

#include "common/problem.h"

namespace ctrlfast::cpu {

bool suits_lanes(const Rates& job);

// `redo` gets each entry that no type in the lanes can be trusted with.
void run_in_lanes(const Rates& job, int threads, const std::function<void(Index)>& redo);

}  // namespace ctrlfast::cpu

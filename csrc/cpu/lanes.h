// Batches of tiny, unlabelled terms, which go one to a lane.
#pragma once

#include <functional>

#include "common/problem.h"

namespace ctrlfast::cpu {

bool suits_lanes(const Rates& job);

// `redo` gets each entry that the first type cannot be trusted with.
void run_in_lanes(const Rates& job, const std::function<void(Index)>& redo);

}  // namespace ctrlfast::cpu

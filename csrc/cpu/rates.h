// The primitive, for the jobs that run it as one of their steps.
#pragma once

#include "common/problem.h"

namespace ctrlfast::cpu {

void run_rates(const Rates& job, int threads);

}  // namespace ctrlfast::cpu

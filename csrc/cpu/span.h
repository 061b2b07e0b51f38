// Soft classes of far fewer rows than columns, which are solved in the span of their rows.
#pragma once

#include <functional>

#include "common/problem.h"

namespace ctrlfast::cpu {

bool suits_span(const Rates& job);

// `solve` gets the entry as a job of its own, with as many columns as rows.
void run_in_span(const Rates& job, Index entry, const std::function<void(const Rates&)>& solve);

}  // namespace ctrlfast::cpu

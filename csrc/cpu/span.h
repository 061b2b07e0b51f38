// Soft classes of far fewer rows than columns, which are solved in the span of their rows.
#pragma once

#include <functional>

#include "common/problem.h"

namespace ctrlfast::cpu {

// `solve` gets the entry as a job of its own, with as many columns as rows. If the entry has too
// many rows for that to pay, this writes nothing and returns false.
bool run_in_span(const Rates& job, Index entry, const std::function<void(const Rates&)>& solve);

}  // namespace ctrlfast::cpu

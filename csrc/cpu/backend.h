// The CPU backend, as the bindings see it. Jobs may run from several threads at once.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/problem.h"

namespace ctrlfast::cpu {

void run(const Rates& job);
void run(const Grams& job);
void run(const Factors& job);
void run(const Products& job);

// `poll` is called about 20 times a second. If it throws, the job's arrays are left as they were.
void run(const DecoderPhase& job, const std::function<void()>& poll);

// The instruction sets that this processor can run, best first. The best is in use at the start.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

int threads();
void set_threads(int count);

}  // namespace ctrlfast::cpu

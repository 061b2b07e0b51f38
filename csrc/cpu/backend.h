// The CPU backend, as the bindings see it. Jobs may run from several threads at once.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/problem.h"

namespace ctrlfast::cpu {

// Called on the caller's thread ten times a second, from 100 ms into a job on. If it throws, the
// job stops on every thread and the exception reaches the caller, with the outputs unfinished.
using Poll = std::function<void()>;

void run(const Rates& job, const Poll& poll = {});
void run(const HessianProducts& job, const Poll& poll = {});
void run(const Grams& job, const Poll& poll = {});
void run(const Factors& job, const Poll& poll = {});
void run(const Products& job, const Poll& poll = {});

// If `poll` throws, this job's arrays are left as they were.
void run(const DecoderPhase& job, const Poll& poll = {});

// The instruction sets that this processor can run, best first. The best is in use at the start.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

int threads();
void set_threads(int count);

}  // namespace ctrlfast::cpu

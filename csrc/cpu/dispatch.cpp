#include "cpu/dispatch.h"

#include <stdexcept>

#include "cpu/backend.h"

namespace ctrlfast::cpu {

extern const InstructionSet avx512, avx2, neon, baseline;

namespace {

std::vector<const InstructionSet*> usable_sets() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<const InstructionSet*> sets;
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      sets.push_back(&avx512);
    }
    sets.push_back(&avx2);
  }
  sets.push_back(&baseline);
  return sets;
#elif defined(__aarch64__)
  return {&neon};
#else
  return {&baseline};
#endif
}

}  // namespace

const InstructionSet* active_set = usable_sets().front();

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet* set : usable_sets()) names.emplace_back(set->name);
  return names;
}

std::string instruction_set() { return active_set->name; }

void use_instruction_set(const std::string& name) {
  for (const InstructionSet* set : usable_sets()) {
    if (name == set->name) {
      active_set = set;
      return;
    }
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

}  // namespace ctrlfast::cpu

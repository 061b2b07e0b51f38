// Compiled once per instruction set, with CF_ISA set to its name.
#include "cpu/simd/lanes.h"
#include "cpu/simd/normalize.h"
#include "cpu/simd/product.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/sweep.h"

#define CF_QUOTE(name) #name
#define CF_NAME(name) CF_QUOTE(name)

namespace ctrlfast::cpu {
namespace {

template <class T>
constexpr Kernels<T> table() {
  return {kLanes<T>,   kInverseLanes<T>, load<T>,          store<T>,     combine<T>,
          row_dots<T>, squares<T>,       inverse_norms<T>, project<T>,   product<T>,
          row_gram<T>, probe_dots<T>,    prepare<T>,       eliminate<T>, update<T>,
          mirror<T>,   lane_terms<T>,    lane_inverses<T>, adam<T>};
}

}  // namespace

extern const InstructionSet CF_ISA;
const InstructionSet CF_ISA = {CF_NAME(CF_ISA), table<float>(), table<double>()};

}  // namespace ctrlfast::cpu

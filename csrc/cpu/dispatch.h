// The kernels in use.
#pragma once

#include <type_traits>

#include "cpu/kernels.h"

namespace ctrlfast::cpu {

extern const InstructionSet* active_set;

template <class T>
const Kernels<T>& kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return active_set->float32;
  } else {
    return active_set->float64;
  }
}

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float> ? Dtype::f32 : Dtype::f64;

// Calls `body` with a float or with a double, as a tag for the type to compute in.
template <class Body>
auto with_type(bool is_double, const Body& body) {
  return is_double ? body(0.0) : body(0.0f);
}

}  // namespace ctrlfast::cpu

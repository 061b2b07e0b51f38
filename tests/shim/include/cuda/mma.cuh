// The host twin of csrc/cuda/mma.cuh, with the layout that is written there.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace ctrlfast::cuda {

constexpr bool kHasMma = true;

// A device ignores the last 13 bits of a float.
inline double operand(float value) { return __uint_as_float(__float_as_uint(value) & ~0x1fffu); }
inline double operand(double value) { return value; }

template <class T>
void mma(T (&c)[4], const T (&a)[4], const T (&b)[2]) {
  const struct Operands {
    const T *a, *b;
  } own{a, b};
  const std::uint64_t* offers = shim::exchange(~0u, reinterpret_cast<std::uintptr_t>(&own));
  const auto of = [&](unsigned lane) { return *reinterpret_cast<const Operands*>(offers[lane]); };
  const unsigned g = shim::lane() / 4, t = shim::lane() % 4;
  for (unsigned e = 0; e < 4; ++e) {
    double sum = c[e];
    for (unsigned k = 0; k < 8; ++k) {
      sum += operand(of(4 * g + k % 4).a[e / 2 + k / 4 * 2]) *
             operand(of(4 * (2 * t + e % 2) + k % 4).b[k / 4]);
    }
    c[e] = static_cast<T>(sum);
    // PTX leaves the rounding of a float sum open. Towards zero is the harder case: it is biased.
    if (std::abs(c[e]) > std::abs(sum) && std::isfinite(c[e])) c[e] = std::nextafter(c[e], T{0});
  }
  __syncwarp();  // other lanes read this one's operands until here
}

}  // namespace ctrlfast::cuda

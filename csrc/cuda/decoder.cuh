// What the two forms of the decoder loop share.
#pragma once

#include "cuda/team.cuh"

namespace ctrlfast::cuda {

// Adam's bias corrections at one step, as factors.
template <class T>
struct Adam {
  T rate, second_scale;

  static CF_SHARED Adam at_step(const DecoderPhase& job, Index step) {
    const double t = static_cast<double>(job.steps_taken + step + 1);
    return {static_cast<T>(job.rate / (1 - std::pow(DecoderPhase::kBeta1, t))),
            static_cast<T>(1 / (1 - std::pow(DecoderPhase::kBeta2, t)))};
  }

  static __device__ void average_first(T& first, T gradient) {
    first = T(DecoderPhase::kBeta1) * first + T(1 - DecoderPhase::kBeta1) * gradient;
  }

  static __device__ void average_second(T& second, T square) {
    second = T(DecoderPhase::kBeta2) * second + T(1 - DecoderPhase::kBeta2) * square;
  }

  // What the first moment is multiplied by to give the step.
  __device__ T step_factor(T second) const {
    return -rate / (std::sqrt(second * second_scale) + T(DecoderPhase::kEpsilon));
  }

  __device__ void update(T gradient, T& parameter, T& first, T& second) const {
    average_first(first, gradient);
    average_second(second, gradient * gradient);
    parameter += step_factor(second) * first;
  }
};

// The whole loop in one launch of one block, if its state fits in shared memory.
bool resident_decoder_suits(const DecoderPhase& job, const Queue& queue);
void launch_resident_decoder(const DecoderPhase& job, const Queue& queue);

}  // namespace ctrlfast::cuda

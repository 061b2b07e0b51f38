#include <stdexcept>

#include "cuda/backend.h"

namespace ctrlfast::cuda {

std::size_t run(const HessianProducts&, const Launch&) {
  throw std::runtime_error("the CUDA kernels have no Hessian-vector product");
}

}  // namespace ctrlfast::cuda

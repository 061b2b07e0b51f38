#include <stdexcept>

#include "cpu/backend.h"

namespace ctrlfast::cpu {

void run(const HessianProducts&, const Poll&) {
  throw std::runtime_error("the CPU kernels have no Hessian-vector product");
}

}  // namespace ctrlfast::cpu

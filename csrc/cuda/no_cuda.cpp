// Stands in for the whole CUDA backend in builds without nvcc.
#include <stdexcept>

#include "cuda/backend.h"

namespace ctrlfast::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "ctrlfast was built without CUDA; reinstall it with nvcc on the PATH and CTRLFAST_CUDA=ON");
}

}  // namespace

bool built() { return false; }
std::string build_id() { return ""; }
int device_count() { return 0; }

DeviceFacts device_facts(int) { refuse(); }
std::map<std::string, SettingFacts> settings(int) { refuse(); }
void set_setting(int, const std::string&, Index) { refuse(); }

std::size_t run(const Rates&, const Launch&) { refuse(); }
std::size_t run(const HessianProducts&, const Launch&) { refuse(); }
std::size_t run(const Grams&, const Launch&) { refuse(); }
std::size_t run(const Factors&, const Launch&) { refuse(); }
std::size_t run(const Products&, const Launch&) { refuse(); }
std::size_t run(const DecoderPhase&, const Launch&) { refuse(); }

}  // namespace ctrlfast::cuda

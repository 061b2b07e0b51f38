// The gradient of Σⱼ distance(Zⱼ, Ẑⱼ) for Ẑ, where the classes are small and Z stays fixed.
//
// With α for the joint term and P = (I + αZⱼᵀZⱼ)⁻¹, which is made once,
//   logdet(I + αZⱼᵀZⱼ + αẐⱼᵀẐⱼ) = constant + logdet(I + αYẐⱼᵀ),  Y = ẐⱼP.
// That halves the joint term's order, to that of Ẑⱼ's own term, and the gradient is
//   α(I + αYẐⱼᵀ)⁻¹Y − α(I + 2αẐⱼẐⱼᵀ)⁻¹Ẑⱼ.
// Each class keeps −Y above Ẑⱼ in one panel, so this is one product. Inverses go one to a lane.
#pragma once

#include <vector>

#include "cpu/term.h"

namespace ctrlfast::cpu {

template <class T>
class SmallClasses {
 public:
  static bool suits(const DecoderPhase& job);

  SmallClasses(const DecoderPhase& job, const Panel<T>& codes, Scratch& scratch);

  // Row i of Ẑ belongs in row index()[i] of rows().
  const Panel<T>& rows() const { return rows_; }
  const std::int32_t* index() const { return index_; }

  // Returns false, with `out` unfinished, if a result could not be trusted.
  bool differentiate(const Panel<T>& out) const;

 private:
  struct Class {
    Index first, size;
    T alpha;
    Panel<T> inverse;  // −P
  };

  bool differentiate(const Class* group, Index count, const Panel<T>& out) const;

  std::vector<Class> classes_;
  bool trusted_ = true;
  Panel<T> rows_, square_;
  std::int32_t* index_;
  LaneInverses<T> lanes_;
};

}  // namespace ctrlfast::cpu

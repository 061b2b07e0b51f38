// The jobs that every backend runs, as plain pointers and sizes.
//
// Rows are samples. A term is ½ logdet(I + α ZₜᵀZₜ) over a set of nₜ rows of width d, with
// α = alpha_scale · d / (nₜ ε²). Inputs have any strides; outputs are C-contiguous, arrive
// uninitialised, and are skipped when null. "Result type" is double where the first input is
// double, else float.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define CF_SHARED __host__ __device__ inline
#else
#define CF_SHARED inline
#endif

namespace ctrlfast {

using Index = std::int64_t;

constexpr int kMaxBatchRank = 8;

enum class Dtype : int { f16, bf16, f32, f64, i32, i64, boolean };

// `automatic` is float64 for double input. For other input it is float32, and a term that fails the
// test in precision.h is redone in float64, from its rows.
enum class Precision : int { automatic, float32, float64 };

// A row is normalised by dividing it by its norm or by this, whichever is larger.
constexpr double kLeastNorm = 1e-12;

// A batch of matrices. Strides count elements, and may be zero or negative. A vector has one
// column.
struct Strided {
  const void* data = nullptr;
  Dtype dtype = Dtype::f32;
  Index rows = 0, cols = 0;
  Index row_stride = 0, col_stride = 0;
  Index batch_strides[kMaxBatchRank] = {};
};

struct Batch {
  int rank = 0;
  Index shape[kMaxBatchRank] = {};
  Index size = 1;

  // Elements from `array.data` to the start of an entry. Entries count in C order.
  CF_SHARED Index offset(const Strided& array, Index entry) const {
    Index elements = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      elements += entry % shape[axis] * array.batch_strides[axis];
      entry /= shape[axis];
    }
    return elements + entry * array.batch_strides[0];
  }
};

// ε² by value, or behind a pointer to one float or double in the job's memory space. A value behind
// the pointer that is not positive and finite makes every output NaN.
struct EpsSq {
  double value = 1;
  const void* pointer = nullptr;
  Dtype dtype = Dtype::f32;

  CF_SHARED double get() const {
    if (!pointer) return value;
    return dtype == Dtype::f64 ? *static_cast<const double*>(pointer)
                               : *static_cast<const float*>(pointer);
  }
};

// Rows, and how they fall into classes. With neither labels nor membership, all are in class 0.
// A label outside [0, classes), a weight that is negative or not finite, or a mask that is not 0 or
// 1, throws std::invalid_argument on the CPU, and makes the entry NaN on a device.
//
// A row whose mask is 0 is dropped: it is not counted, and its numbers, label and weights may be
// anything. Every output for that row is exactly zero, even in an entry that is NaN.
//
// With `normalize`, a job works on the rows uᵢ = zᵢ/rᵢ, where rᵢ = max(‖zᵢ‖, kLeastNorm), and its
// derivatives are for the raw rows. A gradient gᵢ at uᵢ becomes (gᵢ − (uᵢ·gᵢ)uᵢ)/rᵢ, or gᵢ/rᵢ for a
// row shorter than kLeastNorm. No finite row is too long to be normalised.
struct Source {
  Strided rows;            // n × d: f16, bf16, f32 or f64
  Strided labels;          // n: i32 or i64
  Strided membership;      // n × classes, any float type: nⱼ = Σᵢ mᵢⱼ, Gram Zᵀ diag(mⱼ) Z
  Strided mask = {};       // n: boolean (one byte), i32 or i64
  bool normalize = false;  // the same for both sources of a job
};

// Terms of one kind. Weights depend on class sizes, which a device does not tell the host.
struct Family {
  double constant = 0, per_source = 0, per_pair = 0;
  double alpha_scale = 0;  // 0 leaves the family out

  CF_SHARED bool present() const { return alpha_scale != 0; }

  // For a term of `size` > 0 rows, from a source of `source` rows, in a class that has `pair` rows
  // in both sources together. Only `within` families have a `per_source` or `per_pair` part.
  CF_SHARED double weight(double size, double source, double pair) const {
    return constant + per_source * size / source + per_pair * size / pair;
  }
};

// The primitive: every term's value, their weighted sum, and that sum's gradients.
// A term with no rows or no mass is 0 and adds no gradient. If any term of an entry is NaN, so is
// every output of that entry. A source's rows are counted after its mask.
struct Rates {
  Batch batch;
  Source source[2];  // source[1].rows.data is null for one source. Membership needs one source.
  Index classes = 1;
  Family pooled[2];                      // one term: all rows of a source
  Family within[2];                      // a term per class: its rows in one source
  Family joint;                          // a term per class: its rows in both sources
  const double* term_weights = nullptr;  // batch × terms(): multiplies each term's weight
  EpsSq eps_sq;
  Precision precision = Precision::automatic;

  void* total = nullptr;                // batch, result type, summed in double
  void* values = nullptr;               // batch × terms(), result type, unweighted
  void* gradient[2] = {};               // batch × n × d, result type. Both sources share one dtype.
  void* gradient_membership = nullptr;  // batch × n × classes, result type

  // Terms are numbered in the order of the families above, leaving out those not present.
  CF_SHARED Index pooled_term(int s) const { return s == 1 && pooled[0].present(); }
  CF_SHARED Index within_term(int s, Index j) const {
    return pooled_term(1) + pooled[1].present() + (s == 1 && within[0].present()) * classes + j;
  }
  CF_SHARED Index joint_term(Index j) const {
    return within_term(1, j) + within[1].present() * classes;
  }
  CF_SHARED Index terms() const { return joint_term(0) + joint.present() * classes; }
};

// The derivative of the gradients of `rates` along a direction V, which is the Hessian times V. For
// one term, with E = (I + αZᵀZ)⁻¹ and F = (I + αZZᵀ)⁻¹, it is
//   αVE − α²ZE(VᵀZ + ZᵀV)E   if the term has at least d rows, and
//   αFV − α²F(VZᵀ + ZVᵀ)FZ   otherwise.
// A masked row of V is dropped too. An entry is NaN where `rates` would make it so.
struct HessianProducts {
  Rates rates;           // with no membership. Its outputs are not used.
  Strided direction[2];  // n × d, any float type. One that is left out is zero.

  void* product[2] = {};  // batch × n × d, result type
};

// The Gram stage alone, always in double.
struct Grams {
  Batch batch;
  Source source;  // may have no rows
  Index classes = 1;

  double* grams = nullptr;   // batch × classes × d × d, both triangles: ZⱼᵀZⱼ
  double* masses = nullptr;  // batch × classes: nⱼ
};

// The factor stage alone. It reads lower triangles. An entry that is not positive definite, or not
// finite, is NaN in both outputs.
struct Factors {
  Batch batch;
  Strided matrices;     // m × m, any float type
  bool moment = false;  // ½ logdet(I + (m/ε²) S) if set, else logdet(A)
  EpsSq eps_sq;
  Precision precision = Precision::automatic;

  void* values = nullptr;    // batch, result type
  void* gradient = nullptr;  // batch × m × m, result type, symmetric
};

// The gradient stage alone, always in double. With Mⱼ twice a symmetric cotangent of the Gram
// stage, it is that stage's adjoint.
struct Products {
  Batch batch;
  Source source;  // may have no rows
  Index classes = 1;
  const double* operators = nullptr;  // batch × classes × d × d, symmetric: Mⱼ

  void* gradient = nullptr;             // batch × n × d, result type: Σⱼ mᵢⱼ zᵢMⱼ
  void* gradient_membership = nullptr;  // batch × n × classes, result type: ½ zᵢMⱼzᵢᵀ
};

// `steps` Adam steps on the decoder G that lower Σⱼ distance(Zⱼ, Ẑⱼ), where Ẑ = Z(FG)ᵀ.
// Arrays are C-contiguous and of type `dtype`. With g the gradient and t the step's number from 1:
//   m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)g²,  ξ = −rate · (m/(1 − β₁ᵗ)) / (√(v/(1 − β₂ᵗ)) + ε).
// Unconstrained, G ← G + ξ. With `stiefel`, G has orthonormal columns (rows, if D < d), and:
// g is projected on the tangent space at G; v is one number, in second_moment[0], fed by ‖g‖²;
// ξ is shortened to a Frobenius norm of at most kLongestStiefelStep; G becomes the polar factor of
// G + ξ; and m is projected on the tangent space there.
struct DecoderPhase {
  static constexpr double kBeta1 = 0.9, kBeta2 = 0.999, kEpsilon = 1e-8;
  static constexpr double kLongestStiefelStep = 0.5;

  Dtype dtype = Dtype::f32;                      // f32 or f64; precision is `automatic`
  Index rows = 0, features = 0, components = 0;  // n, D, d
  Index classes = 1, largest_class = 0;
  const void* codes = nullptr;    // Z: n × d, sorted by class
  const Index* labels = nullptr;  // n, ascending, in [0, classes). A class may be absent.
  const void* encoder = nullptr;  // F: d × D
  double eps_sq = 1, rate = 0;
  bool stiefel = false;
  Index steps_taken = 0, steps = 0;

  void* decoder = nullptr;        // G: D × d, updated in place
  void* first_moment = nullptr;   // m: D × d, updated in place
  void* second_moment = nullptr;  // v: D × d, updated in place
};

}  // namespace ctrlfast

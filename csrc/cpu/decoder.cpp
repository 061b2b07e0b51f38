// The decoder phase of DecoderPhase: products, the primitive and Adam, on panels made once.
//
// With H the gradient for Ẑ, the two ways to bracket the products are
//   Ẑ = Z(GᵀFᵀ), ∇G = Fᵀ(HᵀZ)   and, cheaper for a batch of under about d/2 rows,
//   Ẑ = (GZᵀ)ᵀFᵀ, ∇G = (HF)ᵀZ.
#include <cmath>
#include <limits>
#include <optional>

#include "cpu/backend.h"
#include "cpu/rates.h"
#include "cpu/small_classes.h"
#include "cpu/term.h"

namespace ctrlfast::cpu {
namespace {

using Job = DecoderPhase;

// Panels whose padding is zero and stays so, which lets elementwise steps run straight through
// them.
template <class T>
class Algebra {
 public:
  Algebra(Scratch& scratch, int threads) : scratch_(scratch), threads_(threads) {}

  int threads() const { return threads_; }

  Panel<T> zeros(Index rows, Index cols) {
    const Index ld = Panel<T>::stride(cols);
    return {scratch_.zeros<T>((rows + 3) * ld), rows, cols, ld};
  }

  // A copy of a C-ordered array of rows × cols, or of its transpose.
  Panel<T> copy(const void* array, Index rows, Index cols, bool transposed = false) {
    const Panel<T> panel = transposed ? zeros(cols, rows) : zeros(rows, cols);
    assign(panel, array, cols, transposed);
    return panel;
  }

  static void assign(const Panel<T>& to, const void* from, Index ld, bool transposed) {
    const Rows rows{from, kDtypeOf<T>, transposed ? 1 : ld, transposed ? ld : 1, nullptr,
                    0,    to.rows};
    kernels<T>().load(rows, 0, to.cols, nullptr, to.data, to.ld);
  }

  static void write_back(const Panel<T>& from, void* array) {
    const Rows rows{array, kDtypeOf<T>, from.cols, 1, nullptr, 0, from.rows};
    kernels<T>().store(from.data, from.ld, from.cols, 1, false, rows);
  }

  // C ← AB or AᵀB, or C += scale·that.
  void times(const Panel<T>& a, bool transposed, const Panel<T>& b, const Panel<T>& c, T scale = 1,
             bool accumulate = false) const {
    multiply<T>({c.rows, c.cols, b.rows, a.data, a.ld, b.data, b.ld, c.data, c.ld, accumulate,
                 scale, transposed},
                threads_);
  }

  static void combine(double keep, const Panel<T>& y, double scale, const Panel<T>& x) {
    kernels<T>().combine(y.rows * y.ld, static_cast<T>(keep), y.data, static_cast<T>(scale),
                         x.data);
  }

  static double squares(const Panel<T>& x) {
    double total;
    kernels<T>().row_dots(x.data, x.data, 1, x.rows * x.ld, 0, &total);
    return total;
  }

 private:
  Scratch& scratch_;
  const int threads_;
};

// The gradient of Σⱼ distance(Zⱼ, Ẑⱼ) for G.
template <class T>
class LoopGradient {
 public:
  LoopGradient(const Job& job, Algebra<T>& algebra, Scratch& scratch) : algebra_(algebra) {
    const Index n = job.rows, D = job.features, d = job.components;
    rows_first_ = 2 * n * D < d * (D + n);
    z_ = algebra.copy(job.codes, n, d);
    f_transposed_ = algebra.copy(job.encoder, d, D, true);
    loop_ = algebra.zeros(n, d);
    pull_ = algebra.zeros(n, d);
    pull_.ld = d;  // The primitive writes C order.
    if (rows_first_) {
      z_transposed_ = algebra.copy(job.codes, n, d, true);
      f_ = algebra.copy(job.encoder, d, D);
    }
    forward_ = rows_first_ ? algebra.zeros(D, n) : algebra.zeros(d, d);
    backward_ = rows_first_ ? algebra.zeros(n, D) : forward_;

    for (int s = 0; s < 2; ++s) {
      rates_.source[s].rows = {(s == 0 ? z_ : loop_).data, kDtypeOf<T>, n, d, z_.ld, 1};
      rates_.source[s].labels = {job.labels, Dtype::i64, n, 1, 1, 1};
    }
    rates_.classes = job.classes;
    rates_.within[1].alpha_scale = rates_.joint.alpha_scale = 1;
    rates_.within[1].per_pair = -1;
    rates_.joint.constant = 1;
    rates_.eps_sq.value = job.eps_sq;
    rates_.gradient[1] = pull_.data;
    if (SmallClasses<T>::suits(job)) small_.emplace(job, z_, scratch);
  }

  void operator()(const Panel<T>& g, const Panel<T>& out) {
    if (rows_first_) {
      algebra_.times(g, false, z_transposed_, forward_);
      find_pull(forward_, true, f_transposed_);
      algebra_.times(pull_, false, f_, backward_);
      algebra_.times(backward_, true, z_, out);
    } else {
      algebra_.times(g, true, f_transposed_, forward_);
      find_pull(z_, false, forward_);
      algebra_.times(pull_, true, z_, backward_);
      algebra_.times(f_transposed_, false, backward_, out);
    }
  }

 private:
  // H, for Ẑ = AB or AᵀB.
  void find_pull(const Panel<T>& a, bool transposed, const Panel<T>& b) {
    if (small_) {
      const Panel<T>& c = small_->rows();
      kernels<T>().product({loop_.rows, c.cols, b.rows, a.data, a.ld, b.data, b.ld, c.data, c.ld,
                            false, 1, transposed, -1, small_->index()});
      if (small_->differentiate(pull_)) return;
    }
    algebra_.times(a, transposed, b, loop_);
    run_rates(rates_, algebra_.threads());
  }

  Algebra<T>& algebra_;
  std::optional<SmallClasses<T>> small_;
  bool rows_first_;
  Panel<T> z_, z_transposed_, f_, f_transposed_, loop_, pull_, forward_, backward_;
  Rates rates_;
};

// Riemannian Adam on a matrix with orthonormal columns.
template <class T>
class StiefelAdam {
 public:
  StiefelAdam(Index rows, Index cols, Algebra<T>& algebra)
      : algebra_(algebra), square_(algebra.zeros(cols, cols)), moved_(algebra.zeros(rows, cols)) {}

  void step(const Panel<T>& point, const Panel<T>& gradient, const Panel<T>& first, T& second,
            AdamStep step) {
    project(point, gradient);
    algebra_.combine(Job::kBeta1, first, 1 - Job::kBeta1, gradient);
    second = static_cast<T>(Job::kBeta2 * second + (1 - Job::kBeta2) * algebra_.squares(gradient));
    const double norm = std::sqrt(algebra_.squares(first));
    const double scale =
        std::min(step.rate / (std::sqrt(second) * step.second_correction + Job::kEpsilon),
                 Job::kLongestStiefelStep / norm);
    algebra_.combine(1, point, -scale, first);
    // Newton-Schulz reaches the polar factor: each round takes the error e of XᵀX to under e².
    for (double error = scale * norm * scale * norm;; error *= error) {
      algebra_.times(point, true, point, square_);
      for (Index i = 0; i < square_.rows; ++i) square_.row(i)[i] -= 1;
      algebra_.times(point, false, square_, moved_);
      algebra_.combine(1, point, -0.5, moved_);
      if (!(error * error > std::numeric_limits<T>::epsilon())) break;
    }
    project(point, first);
  }

 private:
  // v ← v − X sym(Xᵀv)
  void project(const Panel<T>& point, const Panel<T>& v) {
    algebra_.times(point, true, v, square_);
    for (Index i = 0; i < square_.rows; ++i) {
      for (Index j = 0; j < i; ++j) {
        square_.row(i)[j] = square_.row(j)[i] = (square_.row(i)[j] + square_.row(j)[i]) / 2;
      }
    }
    algebra_.times(point, false, square_, v, -1, true);
  }

  Algebra<T>& algebra_;
  Panel<T> square_, moved_;
};

// Calls step(its constants) for each step of the job.
template <class Step>
void take_steps(const Job& job, const Step& step) {
  for (Index t = job.steps_taken + 1; t <= job.steps_taken + job.steps; ++t) {
    step(AdamStep{job.rate / (1 - std::pow(Job::kBeta1, t)),
                  1 / std::sqrt(1 - std::pow(Job::kBeta2, t))});
  }
}

template <class T>
void run_in(const Job& job, int threads) {
  const Index D = job.features, d = job.components;
  Scratch scratch;
  Algebra<T> algebra(scratch, threads);
  LoopGradient<T> differentiate(job, algebra, scratch);
  const Panel<T> g = algebra.copy(job.decoder, D, d), gradient = algebra.zeros(D, d);
  const Panel<T> first = algebra.copy(job.first_moment, D, d);

  if (!job.stiefel) {
    const Panel<T> second = algebra.copy(job.second_moment, D, d);
    take_steps(job, [&](AdamStep step) {
      differentiate(g, gradient);
      kernels<T>().adam(D * g.ld, gradient.data, first.data, second.data, g.data, step);
    });
    algebra.write_back(second, job.second_moment);
  } else {
    // A wide G moves as its transpose.
    const bool wide = D < d;
    const Panel<T> point = wide ? algebra.copy(job.decoder, D, d, true) : g;
    const Panel<T> momentum = wide ? algebra.copy(job.first_moment, D, d, true) : first;
    const Panel<T> slope = wide ? algebra.zeros(d, D) : gradient;
    StiefelAdam<T> adam(point.rows, point.cols, algebra);
    T second = *static_cast<T*>(job.second_moment);
    take_steps(job, [&](AdamStep step) {
      differentiate(g, gradient);
      if (wide) algebra.assign(slope, gradient.data, gradient.ld, true);
      adam.step(point, slope, momentum, second, step);
      if (wide) algebra.assign(g, point.data, point.ld, true);
    });
    if (wide) algebra.assign(first, momentum.data, momentum.ld, true);
    *static_cast<T*>(job.second_moment) = second;
  }
  algebra.write_back(first, job.first_moment);
  algebra.write_back(g, job.decoder);
}

}  // namespace

void run(const DecoderPhase& job, const Poll& poll) {
  run_job(poll, [&](int threads) {
    job.dtype == Dtype::f64 ? run_in<double>(job, threads) : run_in<float>(job, threads);
  });
}

}  // namespace ctrlfast::cpu

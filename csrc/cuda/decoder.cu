// The decoder loop at any size, as launches that never wait for the host. Each step is
//
//   M = FG,  Ẑ = ZMᵀ,  ∂Ẑ from the rate kernels,  ∂M = ∂ẐᵀZ,  ∂G = Fᵀ∂M,  Adam.
//
// The rates of Z are constant, so they are left out, and the labels are sorted once.
#include "cuda/decoder.cuh"

#include "cuda/evaluation.cuh"

namespace ctrlfast::cuda {
namespace {

// result = scale · a·bᵀ + keep · old, over rows × cols. `old` may be `result`.
template <class T>
struct Multiplication {
  Dense<T> result, a, b;
  Index rows, cols, depth;
  T scale = 1, keep = 0;
  Dense<T> old = {};
};

// A block takes a tile. Tiles are small, so that even these small products spread over many
// multiprocessors.
template <class T>
__global__ void __launch_bounds__(kBlock)
    multiply_kernel(const __grid_constant__ Multiplication<T> job) {
  using S = DecoderTile;
  using Product = Tile<T, S>;
  const Team<S> team;
  const Index across = ceil_div(job.cols, S::kOrder);
  for (Index item = blockIdx.x; item < ceil_div(job.rows, S::kOrder) * across; item += gridDim.x) {
    const Range rows = clip(item / across * S::kOrder, job.rows, S::kOrder);
    const Range cols = clip(item % across * S::kOrder, job.cols, S::kOrder);
    Product tile;
    tile.multiply(team, 0, job.depth, rows.count, Product::kGeneral, [&](T* a, T* b, Range depth) {
#pragma unroll 1
      for (int right = 0; right < 2; ++right) {
        const Dense<T>& operand = right ? job.b : job.a;
        const bool by_columns = operand.col_stride != 1;
        stage<Product::kDepth>(team, right ? b : a, by_columns ? operand.transposed() : operand,
                               right ? cols : rows, depth, by_columns);
      }
    });
    tile.template for_each<false>([&](T value, int i, int j) {
      if (team.row(i) >= rows.count || team.col(j) >= cols.count) return;
      const Index row = rows.first + team.row(i), col = cols.first + team.col(j);
      job.result(row, col) = job.scale * value + (job.keep != 0 ? job.keep * job.old(row, col) : 0);
    });
  }
}

template <class T>
struct State {
  Index count;
  T *gradient, *decoder, *first, *second;
};

template <class T>
__global__ void __launch_bounds__(kBlock) adam_kernel(State<T> state, Adam<T> adam) {
  for (Index i = grid_thread(); i < state.count; i += grid_threads()) {
    adam.update(state.gradient[i], state.decoder[i], state.first[i], state.second[i]);
  }
}

// It runs in one block, because the step depends on two norms of the whole matrix.
template <class T>
__global__ void __launch_bounds__(kBlock) stiefel_adam_kernel(State<T> state, Adam<T> adam) {
  T second = state.second[0];
  double gradient_squares = 0, first_squares = 0;
  for (Index i = threadIdx.x; i < state.count; i += kBlock) {
    const T gradient = state.gradient[i];
    adam.average_first(state.first[i], gradient);
    gradient_squares += static_cast<double>(gradient) * gradient;
    first_squares += static_cast<double>(state.first[i]) * state.first[i];
  }
  adam.average_second(second, static_cast<T>(block_sum(gradient_squares)));
  if (threadIdx.x == 0) state.second[0] = second;
  double factor = adam.step_factor(second);
  const double length = std::fabs(factor) * std::sqrt(block_sum(first_squares));
  if (length > DecoderPhase::kLongestStiefelStep)
    factor *= DecoderPhase::kLongestStiefelStep / length;
  for (Index i = threadIdx.x; i < state.count; i += kBlock)
    state.decoder[i] += static_cast<T>(factor) * state.first[i];
}

template <class T>
class Loop {
 public:
  Loop(const DecoderPhase& job, const Queue& queue, Workspace& workspace)
      : job_(job),
        queue_(queue),
        n_(job.rows),
        d_(job.components),
        features_(job.features),
        decoded_{workspace.take<T>(n_ * d_), d_},
        decoded_gradient_{workspace.take<T>(n_ * d_), d_},
        square_{workspace.take<T>(d_ * d_), d_},
        state_{features_ * d_, workspace.take<T>(features_ * d_), static_cast<T*>(job.decoder),
               static_cast<T*>(job.first_moment), static_cast<T*>(job.second_moment)},
        distances_(distances(), {}, queue, workspace, job.largest_class) {}

  void enqueue() const {
    const Dense<T> codes = constant(job_.codes, d_), encoder = constant(job_.encoder, features_);
    const Dense<T> decoder{state_.decoder, d_}, gradient{state_.gradient, d_};
    distances_.sort(queue_);
    for (Index step = 0; step < job_.steps; ++step) {
      multiply({square_, encoder, decoder.transposed(), d_, d_, features_});
      multiply({decoded_, codes, square_, n_, d_, d_});
      distances_.evaluate(queue_);
      multiply({square_, decoded_gradient_.transposed(), codes.transposed(), d_, d_, n_});
      multiply({gradient, encoder.transposed(), square_.transposed(), features_, d_, d_});
      const auto adam = Adam<T>::at_step(job_, step);
      if (job_.stiefel) {
        project_on_tangent(state_.gradient);
        queue_.launch(stiefel_adam_kernel<T>, 1, kBlock, kBlockSumBytes, state_, adam);
        retract();
        project_on_tangent(state_.first);
      } else {
        queue_.launch(adam_kernel<T>, ceil_div(state_.count, kBlock), kBlock, 0, state_, adam);
      }
    }
  }

 private:
  static Dense<T> constant(const void* data, Index cols) {
    return {static_cast<T*>(const_cast<void*>(data)), cols};
  }

  // Σⱼ R([Zⱼ; Ẑⱼ]) − ½R(Ẑⱼ), and its gradient with respect to Ẑ.
  Problem distances() const {
    Problem problem;
    Rates& rates = problem.job;
    for (int s = 0; s < 2; ++s) {
      rates.source[s].rows = {s ? decoded_.data : job_.codes, job_.dtype, n_, d_, d_, 1};
      rates.source[s].labels = {job_.labels, Dtype::i64, n_, 1, 1, 0};
    }
    rates.classes = job_.classes;
    rates.within[1].alpha_scale = rates.joint.alpha_scale = 1;
    rates.within[1].constant = -0.5;
    rates.joint.constant = 1;
    rates.eps_sq.value = job_.eps_sq;
    rates.gradient[1] = decoded_gradient_.data;
    return problem;
  }

  void multiply(const Multiplication<T>& product) const {
    constexpr int kSize = DecoderTile::kOrder;
    queue_.launch(multiply_kernel<T>, ceil_div(product.rows, kSize) * ceil_div(product.cols, kSize),
                  kBlock, Tile<T, DecoderTile>::kSharedBytes, product);
  }

  // An array shaped like G, transposed if need be so that it is tall.
  Dense<T> tall(T* data) const {
    return features_ >= d_ ? Dense<T>{data, d_} : Dense<T>{data, 1, d_};
  }
  Index height() const { return std::max(features_, d_); }
  Index width() const { return std::min(features_, d_); }

  // X ← X − G(GᵀX + XᵀG)/2
  void project_on_tangent(T* data) const {
    const Dense<T> x = tall(data), g = tall(state_.decoder);
    multiply({square_, g.transposed(), x.transposed(), width(), width(), height()});
    multiply({x, g, square_, height(), width(), width(), -0.5, 1, x});
    multiply({x, g, square_.transposed(), height(), width(), width(), -0.5, 1, x});
  }

  // The polar factor, by Newton-Schulz: Y ← Y(3I − YᵀY)/2. A step of norm ½ at most leaves singular
  // values in [½, 3/2], and eight iterations take all of those to 1 within double rounding.
  void retract() const {
    constexpr int kIterations = 8;  // even, so that the result ends up in the decoder
    Dense<T> from = tall(state_.decoder), to = tall(state_.gradient);
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      multiply({square_, from.transposed(), from.transposed(), width(), width(), height()});
      multiply({to, from, square_, height(), width(), width(), -0.5, 1.5, from});
      std::swap(from, to);
    }
  }

  const DecoderPhase& job_;
  const Queue& queue_;
  Index n_, d_, features_;
  Dense<T> decoded_, decoded_gradient_, square_;
  State<T> state_;
  Evaluation distances_;
};

template <class T>
std::size_t run_loop(const DecoderPhase& job, const Queue& queue, const Launch& launch) {
  Workspace workspace(launch);
  const Loop<T> loop(job, queue, workspace);
  if (workspace.fits()) loop.enqueue();
  return workspace.needed();
}

}  // namespace

std::size_t run(const DecoderPhase& job, const Launch& launch) {
  if (job.steps <= 0 || job.features * job.components == 0) return 0;
  const Queue queue(launch);
  if (resident_decoder_suits(job, queue)) {
    launch_resident_decoder(job, queue);
    return 0;
  }
  return job.dtype == Dtype::f64 ? run_loop<double>(job, queue, launch)
                                 : run_loop<float>(job, queue, launch);
}

}  // namespace ctrlfast::cuda

// The whole decoder loop in one block, with every array in shared memory. Each step is
//
//   Mᵀ = GᵀFᵀ,  Ẑ = ZMᵀ                   the block: a thread per strip of the result
//   Jⱼ and Wⱼ, the operators of [Ẑⱼ; Zⱼ]   a team per term, always on the row side. A float term
//   and of Ẑⱼ                              that fails its test is redone in double on the spot.
//   ∂Ẑⱼ = Jⱼ[Ẑⱼ; Zⱼ] + WⱼẐⱼ                a team per class and run of columns
//   ∂Mᵀ = Zᵀ∂Ẑ,  ∂Gᵀ = ∂MᵀF, and Adam      the block
//
// G and its moments are held transposed, and Z and F both ways, so that every product reads rows.
#include "cuda/decoder.cuh"
#include "cuda/verdict.cuh"

namespace ctrlfast::cuda {
namespace {

using Largest = Pair<DecoderTiers::kLargestOrder>;
constexpr int kThreads = kDecoderTeams * Largest::kThreads;
constexpr int kScratchBytes = sizeof(SweepScratch<double, Largest>);

// A matrix in shared memory.
struct Region {
  int offset, pitch;  // bytes, elements

  template <class T>
  __device__ Pitched<T> as() const {
    return {shared_memory<T>(offset), pitch};
  }

  template <class T>
  __device__ Packet<T>& packet(int row, int col) const {
    return *reinterpret_cast<Packet<T>*>(as<T>()(row) + col);
  }
};

struct Layout {
  Region decoded, codes, codes_t, decoded_gradient, encoder, encoder_t, square, decoder_t, first_t,
      second_t;
  Region operators[2];  // J, then W: a row for each row of Ẑ, with room for doubles
  int starts, redone, scratch, adam;
  Index bytes = 0;

  template <class T>
  static Layout of(const DecoderPhase& job) {
    const Index n = job.rows, d = job.components, features = job.features;
    Layout layout = {};
    for (Region* region : {&layout.decoded, &layout.codes, &layout.decoded_gradient})
      *region = layout.matrix<T>(n, d);
    for (Region* region : {&layout.encoder, &layout.decoder_t, &layout.first_t, &layout.second_t}) {
      *region = layout.matrix<T>(d, features);
    }
    layout.codes_t = layout.matrix<T>(d, n);
    layout.encoder_t = layout.matrix<T>(features, d);
    layout.square = layout.matrix<T>(d, d);
    layout.operators[0] = layout.matrix<double>(n, 2 * job.largest_class);
    layout.operators[1] = layout.matrix<double>(n, job.largest_class);
    layout.starts = layout.take((job.classes + 1) * sizeof(int));
    layout.redone = layout.take(2 * job.classes * sizeof(bool));
    layout.scratch = layout.take(kDecoderTeams * kScratchBytes);
    layout.adam = layout.take(sizeof(Adam<T>));
    return layout;
  }

 private:
  int take(Index size) {
    const Index offset = bytes;
    bytes += round_up(size, 16);
    return static_cast<int>(offset);
  }

  template <class T>
  Region matrix(Index rows, Index cols) {
    const int pitch = shared_pitch<T>(static_cast<int>(cols));
    return {take(rows * pitch * sizeof(T)), pitch};
  }
};

// Products read more rows than a matrix has. This gives them the last row again.
template <class Operand>
__device__ auto clamped(const Operand& operand, int rows) {
  return [operand, rows](int row) { return operand(smaller(row, rows - 1)); };
}

// The rows [Ẑⱼ; Zⱼ] of a class, and its two operators.
template <class T>
struct Class {
  const Layout& layout;
  int first, size;

  __device__ Class(const Layout& layout, int j)
      : layout(layout),
        first(shared_memory<int>(layout.starts)[j]),
        size(shared_memory<int>(layout.starts)[j + 1] - first) {}

  __device__ const T* operator()(int r) const {
    const int offset = r < size ? layout.decoded.offset : layout.codes.offset;
    return shared_memory<T>(offset) + (first + (r < size ? r : r - size)) * layout.codes.pitch;
  }

  __device__ int order(int within) const { return within ? size : 2 * size; }

  template <class Real>
  __device__ Pitched<Real> operator_of(int within) const {
    const Region& region = layout.operators[within];
    return {reinterpret_cast<Real*>(region.as<double>()(first)),
            static_cast<int>(region.pitch * sizeof(double) / sizeof(Real))};
  }
};

// Writes the rows of a term's operator that belong to Ẑ, and returns whether it can be trusted.
template <class Real, class S, class T>
__device__ __forceinline__ bool factor(const DecoderPhase& job, const Class<T>& rows, int within) {
  const Team<S> team;
  const int order = rows.order(within), d = static_cast<int>(job.components);
  const double alpha = d / (order * job.eps_sq);
  Triangle<Real, S> matrix;
  matrix.template add_product<true>(team, clamped(rows, order), clamped(rows, order), d);
  team.sync();
  auto& scratch = *shared_memory<SweepScratch<Real, S>>(rows.layout.scratch +
                                                        threadIdx.x / S::kThreads * kScratchBytes);
  const Evidence<Real> evidence =
      matrix.invert(team, order, static_cast<Real>(alpha), Matrix::gram, scratch);
  bool holds = evidence.is_sound(Matrix::gram);
  if constexpr (sizeof(Real) == 4) {
    const auto additions = static_cast<float>(gram_additions(d, 1) + sweep_additions(order));
    // Terms this small cost less to redo than to probe.
    holds = holds && float32_stands(
                         {evidence.conditioning(), alpha, INFINITY, order, additions, Use::rows},
                         [&] { return matrix.measure_inverse(team, order, scratch); },
                         [](const Float32Term&) { return false; });
  }
  const Real scale = static_cast<Real>(!holds ? NAN : within ? alpha / 2 : -alpha);
  const Pitched<Real> to = rows.template operator_of<Real>(within);
  matrix.for_each_mirrored(team, order, [&](Real value, int row, int col) {
    if (row < rows.size) to(row)[col] = scale * value;
  });
  return holds;
}

// Writes, or for W adds, a term's part of ∂Ẑ in one packet of columns.
template <class Real, class T>
__device__ __forceinline__ void apply(const Team<Largest>& team, const Class<T>& rows, int within,
                                      int first_col) {
  const Pitched<T> gradient = rows.layout.decoded_gradient.template as<T>();
#pragma unroll 1
  for (int col = first_col; col < first_col + kLanes<T>; col += kLanes<Real>) {
    Strip<Real, Largest::kRows / 2> strip{team.y, Largest::kHeight, col};
    strip.add_product(clamped(rows.template operator_of<Real>(within), rows.size), rows,
                      rows.order(within));
    strip.for_each(rows.size, [&](int row, const Packet<Real>& packet) {
      T* to = gradient(rows.first + row) + col;
#pragma unroll
      for (int l = 0; l < kLanes<Real>; ++l)
        to[l] = static_cast<T>(packet.lane[l] + (within ? to[l] : 0));
    });
  }
}

// Calls use(row, col, packet) for each packet of a·b, then meets a barrier. Its padding is zero.
//
// Half a warp takes four neighbouring rows and four neighbouring packets, which lie in different
// banks. Its lanes are arranged like those of a `Team`, and for the same reason.
template <class T, class Use>
__device__ __forceinline__ void multiply(Region a, Region b, int rows, int cols, int depth,
                                         Use use) {
  constexpr int kSide = 4;
  const Team<Shape<kSide, kSide, kSide>> half;
  const int step = ceil_div(rows, kDecoderRowsPerThread), down = ceil_div(step, kSide);
  const int across = ceil_div(cols, kSide * kLanes<T>);
#pragma unroll 1
  for (int item = threadIdx.x / (kSide * kSide); item < down * across;
       item += kThreads / (kSide * kSide)) {
    const int first = half.row(item / across), col = half.col(item % across) * kLanes<T>;
    if (first >= step || col >= cols) continue;
    Strip<T, kDecoderRowsPerThread> strip{first, step, col};
    strip.add_product(clamped(a.as<T>(), rows), b.as<T>(), depth);
    strip.for_each(rows, [&](int row, const Packet<T>& packet) { use(row, col, packet); });
  }
  __syncthreads();
}

// Calls f(element's number, row, col) over a C-contiguous matrix.
template <class F>
__device__ void for_each_element(int rows, int cols, F f) {
  for (int i = threadIdx.x; i < rows * cols; i += kThreads) f(i, i / cols, i % cols);
}

// Returns whether the labels are as promised.
template <class T>
__device__ bool load(const DecoderPhase& job, const Layout& layout) {
  const int n = static_cast<int>(job.rows), d = static_cast<int>(job.components);
  const int features = static_cast<int>(job.features), k = static_cast<int>(job.classes);
  // Products read whole packets, so the padding of every row must be zero.
  for (int i = threadIdx.x; i < layout.bytes / 4; i += kThreads) shared_memory<int>()[i] = 0;
  __syncthreads();
  for_each_element(n, d, [&](int i, int row, int col) {
    layout.codes.as<T>()(row)[col] = layout.codes_t.as<T>()(col)[row] =
        static_cast<const T*>(job.codes)[i];
  });
  for_each_element(d, features, [&](int i, int row, int col) {
    layout.encoder.as<T>()(row)[col] = layout.encoder_t.as<T>()(col)[row] =
        static_cast<const T*>(job.encoder)[i];
  });
  for_each_element(features, d, [&](int i, int row, int col) {
    layout.decoder_t.as<T>()(col)[row] = static_cast<const T*>(job.decoder)[i];
    layout.first_t.as<T>()(col)[row] = static_cast<const T*>(job.first_moment)[i];
    layout.second_t.as<T>()(col)[row] = static_cast<const T*>(job.second_moment)[i];
  });

  int* starts = shared_memory<int>(layout.starts);
  for (int j = threadIdx.x; j <= k; j += kThreads) {
    int below = 0;
    for (int row = 0; row < n; ++row) below += job.labels[row] < j;
    starts[j] = below;
  }
  __syncthreads();
  bool valid = starts[0] == 0 && starts[k] == n;
  for (int j = 0; j < k; ++j) valid = valid && starts[j + 1] - starts[j] <= job.largest_class;
  return valid;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    resident_decoder_kernel(const __grid_constant__ DecoderPhase job,
                            const __grid_constant__ Layout layout) {
  const int n = static_cast<int>(job.rows), d = static_cast<int>(job.components);
  const int features = static_cast<int>(job.features), k = static_cast<int>(job.classes);
  const Team<Largest> team;
  const int team_number = threadIdx.x / Largest::kThreads;
  bool* redone = shared_memory<bool>(layout.redone);
  Adam<T>& adam = *shared_memory<Adam<T>>(layout.adam);
  const auto into = [](Region region) {
    return [region](int row, int col, const Packet<T>& packet) {
      region.packet<T>(row, col) = packet;
    };
  };
  const bool valid = load<T>(job, layout);

  for (Index step = 0; valid && step < job.steps; ++step) {
    if (threadIdx.x == kThreads - 1) adam = Adam<T>::at_step(job, step);
    multiply<T>(layout.decoder_t, layout.encoder_t, d, d, features, into(layout.square));
    multiply<T>(layout.codes, layout.square, n, d, d, into(layout.decoded));

    for (int term = team_number; term < 2 * k; term += kDecoderTeams) {
      const int within = term >= k;
      const Class<T> rows(layout, term - within * k);
      if (rows.size == 0) continue;
      bool holds = false;
      DecoderTiers::pick(rows.order(within), [&](auto shape) {
        holds = factor<T, decltype(shape)>(job, rows, within);
      });
      const bool redo = sizeof(T) == 4 && !holds;
      if (redo) factor<double, Largest>(job, rows, within);
      if (team.thread == 0) redone[term] = redo;
    }
    __syncthreads();

    const int runs = ceil_div(d, Largest::kWidth * kLanes<T>);
    for (int item = team_number; item < k * runs; item += kDecoderTeams) {
      const int j = item % k, col = (item / k * Largest::kWidth + team.x) * kLanes<T>;
      const Class<T> rows(layout, j);
#pragma unroll 1
      for (int within = 0; within < 2 && col < d && rows.size > 0; ++within) {
        if (sizeof(T) == 4 && redone[within * k + j]) {
          apply<double>(team, rows, within, col);
        } else {
          apply<T>(team, rows, within, col);
        }
      }
    }
    __syncthreads();

    multiply<T>(layout.codes_t, layout.decoded_gradient, d, d, n, into(layout.square));
    // The padding stays zero, since its gradient is.
    const auto update = [&](int row, int col, const Packet<T>& gradient) {
      Packet<T> decoder = layout.decoder_t.packet<T>(row, col),
                first = layout.first_t.packet<T>(row, col),
                second = layout.second_t.packet<T>(row, col);
#pragma unroll
      for (int l = 0; l < kLanes<T>; ++l)
        adam.update(gradient.lane[l], decoder.lane[l], first.lane[l], second.lane[l]);
      layout.decoder_t.packet<T>(row, col) = decoder;
      layout.first_t.packet<T>(row, col) = first;
      layout.second_t.packet<T>(row, col) = second;
    };
    multiply<T>(layout.square, layout.encoder, d, features, d, update);
  }

  for_each_element(features, d, [&](int i, int row, int col) {
    const T poison = valid ? 0 : NAN;
    static_cast<T*>(job.decoder)[i] = poison + layout.decoder_t.as<T>()(col)[row];
    static_cast<T*>(job.first_moment)[i] = poison + layout.first_t.as<T>()(col)[row];
    static_cast<T*>(job.second_moment)[i] = poison + layout.second_t.as<T>()(col)[row];
  });
}

Layout layout_of(const DecoderPhase& job) {
  return job.dtype == Dtype::f64 ? Layout::of<double>(job) : Layout::of<float>(job);
}

}  // namespace

bool resident_decoder_suits(const DecoderPhase& job, const Queue& queue) {
  const auto limit = static_cast<Index>(queue.shared_limit());
  return queue.settings().resident_decoder && !job.stiefel &&
         2 * job.largest_class <= Largest::kOrder && job.components <= kSumBlock &&
         job.rows + job.features <= limit && layout_of(job).bytes <= limit;
}

void launch_resident_decoder(const DecoderPhase& job, const Queue& queue) {
  const Layout layout = layout_of(job);
  queue.launch(
      job.dtype == Dtype::f64 ? resident_decoder_kernel<double> : resident_decoder_kernel<float>, 1,
      kThreads, layout.bytes, job, layout);
}

}  // namespace ctrlfast::cuda

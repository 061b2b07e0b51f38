// ½ logdet(I + αXXᵀ) and weight · α(I + αXXᵀ)⁻¹X, for one term per warp or per block.
//
// X passes through shared memory in chunks of columns. If all chunks fit they stay there, and
// device memory is read once. Otherwise they stream through two buffers, once for the Gram and once
// for the gradient. The Gram is summed and inverted in registers (sweep.cuh), and the scaled
// inverse goes to shared memory as the left operand of the gradient.
//
// Shared memory: the term, the sweep's scratch, the inverse, the chunks.
#include "cuda/fused.cuh"

namespace ctrlfast::cuda {
namespace {

// The terms that one launch takes, and the shared memory that it has for each.
struct Tier {
  int least_order, order;
  bool last;  // takes any larger term too, and fails it: the caller's bounds were wrong
  int length = 0, slots = 0;
};

template <class T, class S>
struct Layout {
  static constexpr int kChunk = kChunkBytes / sizeof(T), kPitch = shared_pitch<T>(kChunk);

  struct Header {
    Term term;
    SweepScratch<T, S> scratch;
  };

  static std::size_t bytes(int order, int slots) {
    return sizeof(Header) + sizeof(T) * order * (shared_pitch<T>(order) + slots * kPitch);
  }

  static int slots(int order, Index length, std::size_t limit) {
    const int chunks = static_cast<int>(ceil_div(length, kChunk));
    const std::size_t held =
        smaller(limit, sizeof(Header) + S::kThreads * kHeldBytesPerThread * sizeof(T) / 4);
    return chunks <= 2 || bytes(order, chunks) <= held ? chunks : 2;
  }
};

// Calls use(x, columns) on each chunk of the term. `held` says that they are in place already.
template <class T, class S, class Use>
__device__ __forceinline__ void for_each_chunk(const Team<S>& team, const Term& term, T* buffers,
                                               int slots, bool held, Use use) {
  constexpr int kChunk = Layout<T, S>::kChunk, kPitch = Layout<T, S>::kPitch;
  const int order = term.order, length = static_cast<int>(term.length);
  const int chunks = ceil_div(length, kChunk);
  const bool fits = chunks <= slots;
  const auto buffer = [&](int chunk) {
    return buffers + (fits ? chunk : chunk & 1) * order * kPitch;
  };
  int staged = held && fits ? chunks : 0;
#pragma unroll 1
  for (int chunk = -1; chunk < chunks; ++chunk) {
    if (!fits || chunk <= 0) {
      __pipeline_wait_prior(0);
      team.sync();
    }
#pragma unroll 1
    for (; staged < (fits ? chunks : smaller(chunks, chunk + 2)); ++staged) {
      stage(team, buffer(staged), kPitch, term.rows, {0, order},
            clip(staged * kChunk, length, kChunk), !term.row_side);
    }
    __pipeline_commit();
    if (chunk >= 0) use(Pitched<T>{buffer(chunk), kPitch}, clip(chunk * kChunk, length, kChunk));
  }
}

// Writes a strip of the gradient with respect to X, whose first column is `col` of `count`.
template <class Result, class T, int Height>
__device__ __forceinline__ void store(const Strip<T, Height>& strip, const Term& term, Index d,
                                      void* const (&targets)[2], Index col, int count) {
  const auto output = [&](Index r) -> Result* {
    Result* target = static_cast<Result*>(targets[term.rows.source(r)]);
    return target ? target + term.rows.output_row(r) * d : nullptr;
  };
  if (term.row_side) {
    strip.for_each([&](int row, const Packet<T>& packet) {
      Result* to = output(row);
      if (!to) return;
      if (sizeof(Result) == sizeof(T) && count >= kLanes<T> && packet_aligned(to + col)) {
        *reinterpret_cast<Packet<T>*>(to + col) = packet;
        return;
      }
#pragma unroll
      for (int l = 0; l < kLanes<T>; ++l) {
        if (l < count) to[col + l] = static_cast<Result>(packet.lane[l]);
      }
    });
    return;
  }
#pragma unroll
  for (int l = 0; l < kLanes<T>; ++l) {
    Result* to = l < count ? output(col + l) : nullptr;
    if (!to) continue;
    strip.for_each(
        [&](int row, const Packet<T>& packet) { to[row] = static_cast<Result>(packet.lane[l]); });
  }
}

template <class T, class S>
constexpr int kResidentBlocks = sizeof(T) == 8 || S::kOrder > 64 ? 1 : 512 / S::kThreads;

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, kResidentBlocks<T, S>)
    fused_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Targets targets,
                 Tier tier, Pass pass) {
  using Header = typename Layout<T, S>::Header;
  const Team<S> team;
  Header& header = *shared_memory<Header>();
  const Term& term = header.term;
  const Pitched<T> inverse{shared_memory<T>(sizeof(Header)), shared_pitch<T>(tier.order)};
  T* buffers = inverse(tier.order);

  for (Index task = blockIdx.x; task < problem.job.batch.size * problem.terms; task += gridDim.x) {
    if (pass == Pass::redo && !problem.outcomes[task].redo) continue;
    team.sync();
    if (team.thread == 0)
      describe(problem, task / problem.terms, task % problem.terms, header.term);
    team.sync();
    const int order = term.order;
    if (order < tier.least_order || (order > tier.order && !tier.last)) continue;
    if (order == 0 || order > tier.order || term.length > tier.length) {
      if (team.thread == 0) problem.outcomes[task] = {order ? NAN : term.idle_value(), 0, false};
      continue;
    }

    Triangle<T, S> matrix;
    for_each_chunk(team, term, buffers, tier.slots, false, [&](const Pitched<T>& x, Range cols) {
      Fragment<T, S> block;
      block.template add_product<true>(team, x, x, cols.count, order, order);
      block.template for_each<true>([&](T value, int i, int j) { matrix.at[i][j] += value; });
    });
    const T alpha = static_cast<T>(term.alpha);
    matrix.for_each_held(team, [&](T& value, int, int) { value *= alpha; });
    const Outcome outcome =
        judge(matrix.invert(team, order, Matrix::gram, header.scratch), term, Matrix::gram, pass);
    if (team.thread == 0) {
      problem.outcomes[task] = outcome;
      const Rates& job = problem.job;
      if (targets.final && job.total)
        problem.store_result(job.total, task, outcome.weight * outcome.value);
      if (targets.final && job.values) problem.store_result(job.values, task, outcome.value);
    }
    const auto& gradient = targets.gradient[term.kind];
    const bool wanted =
        term.kind == kJoint ? gradient[0] || gradient[1] : gradient[term.source] != nullptr;
    if (outcome.redo || !wanted) continue;

    const T scale = static_cast<T>(std::isnan(outcome.value) ? NAN : -term.weight * term.alpha);
    matrix.for_each_mirrored(team, order,
                             [&](T value, int row, int col) { inverse(row)[col] = scale * value; });
    // Neighbouring lanes must write neighbouring features, which are X's rows on the d side.
    const bool swap = S::kRatio == 1 && !term.row_side;
    const int first_row = swap ? team.x : team.y, first_col = (swap ? team.y : team.x) * kLanes<T>;
    for_each_chunk(team, term, buffers, tier.slots, true, [&](const Pitched<T>& x, Range cols) {
#pragma unroll 1
      for (int col = first_col; col < cols.count; col += S::kWidth * kLanes<T>) {
        Strip<T, S::kRows> strip{first_row, S::kHeight, order, col};
        strip.add_product(inverse, x, order);
        if (problem.wide_results()) {
          store<double>(strip, term, problem.cols(), gradient, cols.first + col, cols.count - col);
        } else {
          store<float>(strip, term, problem.cols(), gradient, cols.first + col, cols.count - col);
        }
      }
    });
  }
}

// Calls f(S{}, tier) for each launch, with the tier's length and slots left to fill in.
template <class F>
void for_each_tier(const Problem& problem, const Bounds& bounds, const Queue& queue, F f) {
  const Rates& job = problem.job;
  const int order = static_cast<int>(bounds.order);
  const bool crowded = job.batch.size * problem.terms >= kCrowdedTerms * queue.processors();
  int least = 0;
  if (crowded) {
    const Index typical = smaller(
        bounds.order, ceil_div(problem.rows(0) + problem.rows(1), std::max<Index>(job.classes, 1)));
    if (order <= Warp16::kOrder) return f(Warp16{}, Tier{0, order, true});
    if (order <= Warp32::kOrder) return f(Warp32{}, Tier{0, order, true});
    if (typical <= Warp32::kOrder) {
      f(Warp32{}, Tier{0, Warp32::kOrder, false});
      least = Warp32::kOrder + 1;
    }
  }
  if (order <= Block64::kOrder) return f(Block64{}, Tier{least, order, true});
  f(Block128{}, Tier{least, order, true});
}

// Calls f(kernel, threads, shared bytes, tier, pass) for each launch.
template <class F>
void for_each_launch(const Problem& problem, const Bounds& bounds, const Queue& queue, F f) {
  for_each_pass(problem, [&](auto real, Pass pass) {
    for_each_tier(problem, bounds, queue, [&](auto shape, Tier tier) {
      using T = decltype(real);
      using S = decltype(shape);
      tier.length = static_cast<int>(bounds.length);
      tier.slots = Layout<T, S>::slots(tier.order, tier.length, queue.shared_limit());
      f(fused_kernel<T, S>, S::kThreads, Layout<T, S>::bytes(tier.order, tier.slots), tier, pass);
    });
  });
}

}  // namespace

bool FusedRoute::suits(const Problem& problem, const Bounds& bounds, const Queue& queue) {
  if (problem.soft() || bounds.order > Block128::kOrder || bounds.length > kFusedLength)
    return false;
  const Index padded = std::max<Index>(bounds.order, Warp32::kOrder);
  bool suits = padded * padded * bounds.length <= kFusedWork ||
               2 * problem.job.batch.size >= queue.processors();
  for_each_launch(problem, bounds, queue, [&](auto, int, std::size_t shared, Tier, Pass) {
    suits = suits && shared <= queue.shared_limit();
  });
  return suits;
}

FusedRoute::FusedRoute(const Problem& problem, const Bounds& bounds, Workspace& workspace)
    : bounds_(bounds) {
  const Rates& job = problem.job;
  for (int s = 0; s < 2; ++s) {
    if (!job.gradient[s]) continue;
    int kinds = 0;
    for (int kind = 0; kind < kKinds; ++kind) kinds += problem.family(kind, s).present();
    Output& output = outputs_.array[s];
    output = {job.gradient[s], problem.rows(s) * problem.cols(), problem.wide_results(), kinds > 0,
              std::max(kinds - 1, 0)};
    const Index bytes = job.batch.size * output.count * (output.wide ? 8 : 4);
    char* parts = workspace.take<char>(output.parts * bytes);
    output.part_data = parts;
    for (int kind = 0, part = -1; kind < kKinds; ++kind) {
      if (!problem.family(kind, s).present()) continue;
      targets_.gradient[kind][s] = part < 0 ? output.data : parts + part * bytes;
      ++part;
    }
  }
  targets_.final =
      problem.terms == 1 && job.pooled[0].present() && !job.gradient[1] && bounds.order > 0;
}

void FusedRoute::enqueue(const Problem& problem, const Queue& queue) const {
  const Index tasks = problem.job.batch.size * problem.terms;
  for_each_launch(problem, bounds_, queue,
                  [&](auto kernel, int threads, std::size_t shared, Tier tier, Pass pass) {
                    const Index idle_blocks =
                        queue.processors() * kRedoGridBlocks * (threads == kWarp ? kWarps / 2 : 1);
                    queue.launch(kernel, pass == Pass::redo ? smaller(tasks, idle_blocks) : tasks,
                                 threads, shared, problem, targets_, tier, pass);
                  });
  if (!targets_.final) launch_finish(problem, outputs_, queue);
}

}  // namespace ctrlfast::cuda

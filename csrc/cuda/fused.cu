// ½ logdet(I + αXXᵀ) and weight · α(I + αXXᵀ)⁻¹X, for one term per warp or per block.
//
// X passes through shared memory in chunks of columns. If all chunks fit they stay there, and
// device memory is read once. Otherwise they stream through two buffers, once for the Gram and once
// for the gradient. The Gram is summed and inverted in registers (sweep.cuh), and the scaled
// inverse goes to shared memory as the left operand of the gradient.
//
// A team lists the rows that a mask keeps, unless they have been sorted by label, and measures the
// rows that it normalises. So neither takes a launch of its own. Both are compiled only into the
// kernels with `Options`, which keeps them from the registers of the others.
//
// Shared memory: the term, scratch that the inverse later replaces, the chunks.
#include "cuda/fused.cuh"

#include "cuda/normalize.cuh"
#include "cuda/sort.cuh"
#include "cuda/verdict.cuh"

namespace ctrlfast::cuda {
namespace {

// The terms that one launch takes, and the chunks that it has room for.
struct Tier {
  int least_order, order;
  bool last;  // takes any larger term too, and fails it: the caller's bounds were wrong
  int length, slots;
};

template <class T, class S>
struct Layout {
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  static constexpr int kChunkCells = S::kOrder * shared_pitch<T>(kChunk);

  Term term;
  union {
    SweepScratch<T, S> scratch;
    alignas(16) T inverse[S::kOrder * shared_pitch<T>(S::kOrder)];
  };

  static std::size_t bytes(int slots) { return sizeof(Layout) + sizeof(T) * slots * kChunkCells; }

  static int slots(int length, const Queue& queue) {
    const int chunks = ceil_div(length, kChunk);
    const std::size_t room =
        smaller(queue.shared_limit(), S::kThreads * queue.settings().held_cells * sizeof(T));
    return chunks <= 2 || bytes(chunks) <= room ? chunks : 2;
  }
};

// Calls use(x, columns) on each chunk of the term. `held` says that they are in place, if they fit.
template <class T, class S, class Use>
__device__ __forceinline__ void for_each_chunk(const Team<S>& team, const Term& term, int slots,
                                               bool normalized, bool held, Use use) {
  using L = Layout<T, S>;
  const int order = term.order, length = static_cast<int>(term.length);
  const int chunks = ceil_div(length, L::kChunk);
  const bool fits = chunks <= slots;
  const auto buffer = [&](int chunk) {
    return shared_memory<T>(sizeof(L)) + (fits ? chunk : chunk & 1) * L::kChunkCells;
  };
  const auto columns = [&](int chunk) { return clip(chunk * L::kChunk, length, L::kChunk); };
  int staged = held && fits ? chunks : 0;
#pragma unroll 1
  for (int chunk = -1; chunk < chunks; ++chunk) {
    if (!fits || chunk <= 0) {
      __pipeline_wait_prior(0);
      team.sync();
    }
#pragma unroll 1
    for (; staged < (fits ? chunks : smaller(chunks, chunk + 2)); ++staged) {
      stage<L::kChunk>(team, buffer(staged), term.rows, Range{0, order}, columns(staged),
                       !term.row_side);
    }
    __pipeline_commit();
    if (chunk < 0) continue;
    if (normalized && !(held && fits)) {
      scale_staged<L::kChunk>(buffer(chunk), term.rows, Range{0, order}, columns(chunk),
                              !term.row_side);
      team.sync();
    }
    use(Pitched<T>{buffer(chunk), shared_pitch<T>(L::kChunk)}, columns(chunk));
  }
}

// Writes a strip of the gradient with respect to X. It starts at column `col`, and `count` columns
// exist from there. output(r) is row r of the term's gradient, or null if that is not wanted.
template <class T, int Height, class Output>
__device__ __forceinline__ void store(const Strip<T, Height>& strip, int order, bool row_side,
                                      int col, int count, Output output) {
  using Result = std::remove_pointer_t<decltype(output(0))>;
  if (row_side) {
    strip.for_each(order, [&](int row, const Packet<T>& packet) {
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
    strip.for_each(order, [&](int row, const Packet<T>& packet) {
      to[row] = static_cast<Result>(packet.lane[l]);
    });
  }
}

// A mask may leave a term far below the order that its kernel was chosen for. Products that skip
// the missing rows pay for their branches once those fill a whole row of registers.
template <bool Options, class S>
__device__ bool partly_filled(int order) {
  return Options && order <= S::kOrder - S::kHeight;
}

template <bool Options, class T, class S>
__device__ __forceinline__ void write_gradient(const Team<S>& team, const Problem& problem,
                                               const Term& term, const Pitched<T>& inverse,
                                               void* const (&targets)[2], int slots, bool held) {
  const int order = term.order, d = static_cast<int>(problem.cols());
  const bool row_side = term.row_side;
  const auto output = [&](auto result, int r) {
    auto* target = static_cast<decltype(result)*>(targets[term.rows.source(r)]);
    return target ? target + term.rows.output_row(r) * d : nullptr;
  };
  // The usual term is a run of consecutive rows, whose addresses need no looking up.
  const bool consecutive = term.kind == kPooled && !(Options && problem.masked(term.source)) &&
                           problem.float64_results() == (sizeof(T) == 8);
  T* const first_output = consecutive ? output(T{}, 0) : nullptr;
  // Neighbouring lanes must write neighbouring features, which are X's rows on the d side.
  const bool swap = S::kRatio == 1 && !row_side;
  const int first_row = swap ? team.x : team.y, first_col = (swap ? team.y : team.x) * kLanes<T>;
  for_each_chunk<T>(
      team, term, slots, Options && problem.normalized(), held,
      [&](const Pitched<T>& x, Range cols) {
#pragma unroll 1
        for (int col = first_col; col < cols.count; col += S::kWidth * kLanes<T>) {
          Strip<T, S::kRows> strip{first_row, S::kHeight, col};
          if (partly_filled<Options, S>(order)) {
            strip.template add_product<true>(inverse, x, order);
          } else {
            strip.add_product(inverse, x, order);
          }
          const int at = static_cast<int>(cols.first) + col, count = cols.count - col;
          if (first_output) {
            store(strip, order, row_side, at, count, [&](int r) { return first_output + r * d; });
          } else if (sizeof(T) == 8 && problem.float64_results()) {
            store(strip, order, row_side, at, count, [&](int r) { return output(T{}, r); });
          } else {
            store(strip, order, row_side, at, count, [&](int r) { return output(float{}, r); });
          }
        }
      });
}

// Among this block's tasks. Each warp looks at 32 at a time.
__device__ inline bool any_to_redo(const Outcome* outcomes, Index tasks) {
  const Index blocks = gridDim.x;
  bool any = false;
  for (Index task = blockIdx.x + threadIdx.x % kWarp * blocks; task < tasks;
       task += kWarp * blocks) {
    any |= outcomes[task].redo;
  }
  return __any_sync(kAllLanes, any);
}

__device__ __forceinline__ void find_term(const Problem& problem, const Shortcuts& shortcuts,
                                          Index task, Term& term) {
  if (!shortcuts.described)
    return describe(problem, task / problem.terms, task % problem.terms, term);
  term = shortcuts.first;
  term.rows.part[0].data = column_of(problem.job.source[0].rows, problem.job.batch, task, 0).data;
  term.rows.first_output[0] = task * problem.rows(0);
}

// For the team's first warp.
__device__ __noinline__ void find_masked_term(const Problem& problem, Index* lists, Index task,
                                              Term& term) {
  const Index entry = task / problem.terms;
  const auto list = [&](int s) -> KeptRows {
    if (!problem.masked(s)) return {nullptr, problem.rows(s), false};
    Index* order = lists + task * (problem.rows(0) + problem.rows(1)) + s * problem.rows(0);
    return list_kept_rows(problem.mask(entry, s), problem.rows(s), order);
  };
  const KeptRows first = list(0), second = list(1);
  if (threadIdx.x == 0)
    describe(problem, entry, task % problem.terms, term, [&](int s) { return s ? second : first; });
}

template <class T>
__device__ __noinline__ void measure_term(const Problem& problem, const Term& term) {
  const Rows& rows = term.rows;
#pragma unroll 1
  for (int s = 0; s < 2; ++s) {
    const Index count = s == 0 ? rows.split : rows.count - rows.split;
    if (count > 0)
      measure_rows<T>(rows.part[s], {}, 0, count, problem.cols(),
                      problem.scales[term.kind][s] + rows.first_output[s]);
  }
}

// Does the work of the last launch (finish.cuh) on the gradient of an entry that is one term.
template <class T>
__device__ __forceinline__ void finish_gradient(const Problem& problem, Index entry) {
  const auto finish = [&](auto* gradient) {
    finish_rows(problem, 0, entry, 0, problem.rows(0), gradient, problem.cols(),
                problem.scales[kPooled][0]);
  };
  if (sizeof(T) == 8 && problem.float64_results())
    return finish(static_cast<T*>(problem.job.gradient[0]));
  finish(static_cast<float*>(problem.job.gradient[0]));
}

// Kernels of small orders are held to 128 registers, so that 16 warps fit a multiprocessor.
template <class T, class S>
constexpr int kResidentBlocks =
    S::kOrder <= (sizeof(T) == 4 ? 64 : 16) ? 16 * kWarp / S::kThreads : 1;

template <bool Options, class T, class S>
__global__ void __launch_bounds__(S::kThreads, kResidentBlocks<T, S>)
    fused_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Targets targets,
                 const __grid_constant__ Shortcuts shortcuts, Tier tier, Pass pass) {
  const Team<S> team;
  const Rates& job = problem.job;
  auto& shared = *shared_memory<Layout<T, S>>();
  const Term& term = shared.term;
  const Index tasks = job.batch.size * problem.terms;
  if (sizeof(T) == 8 && pass == Pass::redo && !any_to_redo(problem.outcomes, tasks)) return;

  for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
    if (pass == Pass::redo && !problem.outcomes[task].redo) continue;
    team.sync();
    if (!Options || !shortcuts.kept_rows) {
      if (team.thread == 0) find_term(problem, shortcuts, task, shared.term);
    } else if (team.thread < kWarp) {
      find_masked_term(problem, shortcuts.kept_rows, task, shared.term);
    }
    team.sync();
    const int order = term.order;
    if (order < tier.least_order || (order > tier.order && !tier.last)) continue;
    const auto record = [&](const Outcome& outcome) {
      if (team.thread != 0) return;
      problem.outcomes[task] = outcome;
      if (shortcuts.final && job.total)
        problem.store_result(job.total, task, outcome.weight * outcome.value);
      if (shortcuts.final && job.values) problem.store_result(job.values, task, outcome.value);
    };
    if (order == 0 || order > tier.order || term.length > tier.length) {
      record({order ? NAN : term.idle_value(), 0, false});
      if (Options && shortcuts.finishes_rows) finish_gradient<T>(problem, task);
      continue;
    }
    if (Options && problem.normalized()) measure_term<T>(problem, term);

    Triangle<T, S> matrix;
    for_each_chunk<T>(
        team, term, tier.slots, Options && problem.normalized(), false,
        [&](const Pitched<T>& x, Range cols) {
          Fragment<T, S> block;
          if (partly_filled<Options, S>(order)) {
            block.template add_product<true, true>(team, x, x, cols.count, order);
          } else {
            block.template add_product<true>(team, x, x, cols.count);
          }
          block.template for_each<true>([&](T value, int i, int j) { matrix.at[i][j] += value; });
        });
    const Evidence<T> evidence =
        matrix.invert(team, order, static_cast<T>(term.alpha), Matrix::gram, shared.scratch);
    const auto& gradient = targets.gradient[term.kind];
    const bool wanted =
        term.kind == kJoint ? targets.any(kJoint) : gradient[term.source] != nullptr;
    const Pitched<T> inverse{shared.inverse, shared_pitch<T>(S::kOrder)};
    const auto write_inverse = [&](T scale) {
      team.sync();  // the inverse overwrites the scratch
      matrix.for_each_mirrored(
          team, order, [&](T value, int row, int col) { inverse(row)[col] = scale * value; });
    };
    // Probes work in the first chunk's memory.
    bool held = true;
    const auto probe = [&](const auto& found) {
      static_assert(sizeof(ProbeScratch<S>) <= Layout<float, S>::kChunkCells * sizeof(float));
      held = false;
      write_inverse(1);
      auto& scratch = *shared_memory<ProbeScratch<S>>(sizeof shared);
      const Dense<float> lower{reinterpret_cast<float*>(shared.inverse),
                               shared_pitch<T>(S::kOrder)};
      return probes_vouch(found, {term.rows, term.length, order, term.row_side, false,
                                  static_cast<float>(term.alpha), lower, scratch.vectors,
                                  scratch.along, scratch.by_warp});
    };
    const Outcome outcome = judge(
        evidence, term, {Matrix::gram, pass, problem.value_wanted(), wanted},
        gram_additions(term.length, ceil_div(static_cast<int>(term.length), kSumBlock)),
        [&] { return matrix.measure_inverse(team, order, shared.scratch); }, probe);
    record(outcome);
    if (outcome.redo || !wanted) continue;

    write_inverse(static_cast<T>(std::isnan(outcome.value) ? NAN : -term.weight * term.alpha));
    write_gradient<Options>(team, problem, term, inverse, gradient, tier.slots, held);
    if (Options && shortcuts.finishes_rows) {
      team.sync();
      finish_gradient<T>(problem, task);
    }
  }
}

// Calls f(kernel, threads, shared bytes, tier, pass) for each launch. Many small terms get a warp
// each. If larger ones may be among them, a second launch takes those.
template <class F>
void for_each_launch(const Problem& problem, const Bounds& bounds, const Queue& queue, F f) {
  constexpr int kWarpOrder = WarpTiers::kLargestOrder;
  const Rates& job = problem.job;
  const int order = static_cast<int>(bounds.order), length = static_cast<int>(bounds.length);
  const Index typical_class = (problem.rows(0) + problem.rows(1)) / std::max<Index>(job.classes, 1);
  const bool warps =
      job.batch.size * problem.terms >= queue.settings().warp_terms * queue.processors() &&
      smaller(typical_class, order) <= kWarpOrder;
  for_each_pass(problem, [&](auto real, Pass pass) {
    const auto launch = [&](auto shape, int least_order) {
      using S = decltype(shape);
      using T = decltype(real);
      using L = Layout<T, S>;
      const int slots = L::slots(length, queue);
      const Tier tier{least_order, S::kOrder, order <= S::kOrder, length, slots};
      f(problem.masks_or_normalizes() ? fused_kernel<true, T, S> : fused_kernel<false, T, S>,
        S::kThreads, L::bytes(slots), tier, pass);
    };
    if (warps) WarpTiers::pick(order, [&](auto shape) { launch(shape, 0); });
    if (warps && order <= kWarpOrder) return;
    FusedTiers::pick(order, [&](auto shape) { launch(shape, warps ? kWarpOrder + 1 : 0); });
  });
}

}  // namespace

bool FusedRoute::suits(const Problem& problem, const Bounds& bounds, const Queue& queue) {
  if (problem.soft() || bounds.order > FusedTiers::kLargestOrder || bounds.length > kFusedLength)
    return false;
  // Rare enough that the float kernels need not know how to write doubles.
  if (problem.float64_results() && problem.job.precision == Precision::float32) return false;
  const Index padded = std::max<Index>(bounds.order, Warp32::kOrder);
  bool suits =
      padded * padded * bounds.length <= queue.settings().fused_work ||
      100 * problem.job.batch.size >= queue.settings().fused_batch_percent * queue.processors();
  for_each_launch(problem, bounds, queue, [&](auto, int, std::size_t shared, Tier, Pass) {
    suits = suits && shared <= queue.shared_limit();
  });
  return suits;
}

bool FusedRoute::applies_masks(const Problem& problem) {
  const Rates& job = problem.job;
  return (problem.masked(0) || problem.masked(1)) && !job.source[0].labels.data &&
         !job.source[1].labels.data && job.classes <= 1;
}

FusedRoute::FusedRoute(const Problem& problem, const Bounds& bounds, Workspace& workspace)
    : bounds_(bounds), targets_(place_gradients(problem, true, outputs_, workspace)) {
  const Rates& job = problem.job;
  shortcuts_.final =
      problem.terms == 1 && job.pooled[0].present() && !job.gradient[1] && bounds.order > 0;
  shortcuts_.finishes_rows =
      shortcuts_.final && job.gradient[0] && (problem.normalized() || problem.masked(0));
  if (applies_masks(problem)) {
    shortcuts_.kept_rows =
        workspace.take<Index>(job.batch.size * problem.terms * (problem.rows(0) + problem.rows(1)));
  }
  // With none of these, `describe` reads nothing from the device.
  shortcuts_.described = shortcuts_.final && !job.source[0].labels.data &&
                         !job.source[1].labels.data && !problem.masked(0) && !problem.masked(1) &&
                         !job.term_weights && !job.eps_sq.pointer;
  if (shortcuts_.described) describe(problem, 0, 0, shortcuts_.first);
}

void FusedRoute::enqueue(const Problem& problem, const Queue& queue) const {
  const Index tasks = problem.job.batch.size * problem.terms;
  for_each_launch(problem, bounds_, queue,
                  [&](auto kernel, int threads, std::size_t shared, Tier tier, Pass pass) {
                    // A redo is usually idle, so it gets one wave. Registers always suffice for
                    // kBlock threads.
                    const Index wave =
                        queue.processors() *
                        smaller<Index>(kBlock / threads, queue.shared_limit() / shared);
                    queue.launch(kernel, pass == Pass::redo ? smaller(tasks, wave) : tasks, threads,
                                 shared, problem, targets_, shortcuts_, tier, pass);
                  });
  if (!shortcuts_.final) launch_finish(problem, outputs_, queue);
}

}  // namespace ctrlfast::cuda

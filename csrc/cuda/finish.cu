// total = Σₜ weightₜ · valueₜ, in double, and output = output + Σ parts.
//
// Several blocks share an entry's elements. Each finds out for itself whether the entry failed, and
// the first also writes the total and the values. With a mask or normalised rows, a block takes
// whole rows, and finishes them as soon as it has added them up.
#include "cuda/finish.cuh"

#include "cuda/normalize.cuh"

namespace ctrlfast::cuda {
namespace {

template <class Result>
__device__ void complete(const Output& output, Index batch, Index entry, Index first, Index end,
                         Index step, bool failed) {
  Result* data = static_cast<Result*>(output.data) + entry * output.count;
  const Result* parts = static_cast<const Result*>(output.part_data);
  for (Index i = first; i < end; i += step) {
    double sum = failed ? NAN : output.written ? data[i] : 0;
    for (Index part = 0; part < output.parts && !failed; ++part) {
      sum += parts[(part * batch + entry) * output.count + i];
    }
    data[i] = static_cast<Result>(sum);
  }
}

template <bool ByRows, class Result>
__device__ __forceinline__ void finish_share(const Problem& problem, const Output& output,
                                             Index entry, Index share, Index shares, bool failed) {
  const Index batch = problem.job.batch.size;
  const bool incomplete = !output.written || output.parts > 0 || failed;
  if (!ByRows || output.source < 0) {
    if (incomplete)
      complete<Result>(output, batch, entry, share * kBlock + threadIdx.x, output.count,
                       shares * kBlock, failed);
    return;
  }
  const Index n = problem.rows(output.source), cols = output.count / n, band = ceil_div(n, shares);
  const Index first = smaller(share * band, n), end = smaller(first + band, n);
  if (incomplete)
    complete<Result>(output, batch, entry, first * cols + threadIdx.x, end * cols, kBlock, failed);
  __syncthreads();
  finish_rows(problem, output.source, entry, first, end, static_cast<Result*>(output.data), cols,
              failed ? nullptr : output.scales);
}

template <bool ByRows>
__global__ void __launch_bounds__(kBlock)
    finish_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Outputs outputs,
                  Index shares) {
  const Rates& job = problem.job;
  for (Index task = blockIdx.x; task < job.batch.size * shares; task += gridDim.x) {
    const Index entry = task / shares, share = task % shares;
    const Outcome* outcomes = problem.outcomes + entry * problem.terms;
    double total = 0;
    for (Index t = threadIdx.x; t < problem.terms; t += kBlock) {
      total += outcomes[t].weight * outcomes[t].value;
    }
    total = block_sum(total);
    const bool failed = std::isnan(total);

    if (share == 0) {
      if (job.total && threadIdx.x == 0) problem.store_result(job.total, entry, total);
      for (Index t = threadIdx.x; job.values && t < problem.terms; t += kBlock) {
        problem.store_result(job.values, entry * problem.terms + t,
                             failed ? NAN : outcomes[t].value);
      }
    }
    for (const Output& output : outputs.array) {
      if (!output.data || output.count == 0) continue;
      if (output.float64) {
        finish_share<ByRows, double>(problem, output, entry, share, shares, failed);
      } else {
        finish_share<ByRows, float>(problem, output, entry, share, shares, failed);
      }
    }
  }
}

}  // namespace

Targets place_gradients(const Problem& problem, bool at_once, Outputs& outputs,
                        Workspace& workspace) {
  const Rates& job = problem.job;
  const int kinds = problem.soft() || job.classes == 0 ? kPooled + 1 : kKinds;
  Targets targets;
  for (int s = 0; s < 2; ++s) {
    if (!job.gradient[s]) continue;
    int writers = 0;
    for (int kind = 0; kind < kinds; ++kind) writers += problem.family(kind, s).present();
    Output& output = outputs.array[s];
    output = {job.gradient[s], problem.rows(s) * problem.cols(), problem.float64_results(),
              writers > 0, at_once ? std::max(writers - 1, 0) : 0};
    const Index bytes = job.batch.size * output.count * (output.float64 ? 8 : 4);
    char* parts = workspace.take<char>(output.parts * bytes);
    output.part_data = parts;
    output.source = s;
    output.scales = problem.source_scales(s);
    for (int kind = 0, part = -1; kind < kinds; ++kind) {
      if (!problem.family(kind, s).present()) continue;
      targets.gradient[kind][s] = part < 0 ? output.data : parts + part * bytes;
      part += at_once;
    }
  }
  return targets;
}

void launch_finish(const Problem& problem, const Outputs& outputs, const Queue& queue) {
  const Index batch = problem.job.batch.size;
  const bool by_rows = problem.masks_or_normalizes();
  Index elements = 1, blocks = queue.processors();
  for (const Output& output : outputs.array) {
    if (!output.data) continue;
    elements = std::max(elements, output.count);
    if (output.parts > 0 || by_rows) blocks = queue.processors() * kWarps;
  }
  const Index shares = smaller(ceil_div(elements, kBlock), ceil_div(blocks, batch));
  queue.launch(by_rows ? finish_kernel<true> : finish_kernel<false>, batch * shares, kBlock,
               kBlockSumBytes, problem, outputs, shares);
}

}  // namespace ctrlfast::cuda

// Measures a float term's error with the probes of common/precision.h: w = Bv, r = w + αX(Xᵀw) − v
// and e = Br.
//
// A packet holds one entry of each of a round's probes. One block does a term, and a thread owns an
// entry of each product. Xᵀw is made a block's worth of entries at a time. Rows come straight from
// device memory, and their scales go into the vectors. If that overflows, the term is redone.
#pragma once

#include "cuda/terms.cuh"

namespace ctrlfast::cuda {

using ProbePacket = Packet<float, kProbes>;

// In shared memory.
template <class S>
struct ProbeScratch {
  ProbePacket vectors[2 * S::kOrder];
  ProbePacket along[S::kThreads];
  Probes by_warp[S::kThreads / kWarp];
};

// A term to be probed, and the memory to do it in.
struct ProbedTerm {
  Rows rows;
  Index length;
  int order;
  bool row_side;
  bool is_moment;  // the rows are those of a symmetric matrix, and M is α times that
  float alpha;
  Dense<float> inverse;  // the lower triangle of −A⁻¹
  ProbePacket* vectors;  // 2·order
  ProbePacket* along;    // one per thread
  Probes* by_warp;
};

// Σₖ element(k)·packets[k]
template <class Element>
__device__ __forceinline__ ProbePacket combine(int count, const ProbePacket* packets,
                                               Element element) {
  ProbePacket sum = {};
#pragma unroll 4
  for (int k = 0; k < count; ++k) {
    const float factor = element(k);
    const ProbePacket packet = packets[k];
#pragma unroll
    for (int j = 0; j < kProbes; ++j) sum.lane[j] += factor * packet.lane[j];
  }
  return sum;
}

__device__ inline float float_at(const Line& line, Index c) {
  return line.dtype == Dtype::f32 ? line.raw<float>(c) : line.half(c);
}

__device__ inline ProbePacket scaled(ProbePacket packet, double scale) {
  for (float& value : packet.lane) value = static_cast<float>(scale * value);
  return packet;
}

// r += αX(Xᵀw), where a thread owns the entries of r and w that it did before. It may overwrite w.
__device__ inline void add_through_rows(const ProbedTerm& term, ProbePacket* w, ProbePacket* r,
                                        Probes& probes) {
  const Rows& rows = term.rows;
  const int thread = threadIdx.x, threads = blockDim.x;
  const auto add = [&](int i, const ProbePacket& sum) {
    for (int j = 0; j < kProbes; ++j) r[i].lane[j] += term.alpha * sum.lane[j];
  };
  // A stretch of one row, and of one column.
  const auto along_row = [&](Index row, Index first, int count, const ProbePacket* packets) {
    const Line line = rows.line(row).from(first);
    return scaled(combine(count, packets, [&](int k) { return float_at(line, k); }),
                  rows.scale(row));
  };
  const auto along_column = [&](Index col, Index first, int count, const ProbePacket* packets) {
    return combine(count, packets, [&](int k) { return float_at(rows.line(first + k), col); });
  };

  for (int i = thread; term.row_side && i < term.order; i += threads)
    w[i] = scaled(w[i], rows.scale(i));
  __syncthreads();
  for (int i = thread; term.is_moment && i < term.order; i += threads) {
    add(i, combine(term.order, w, [&](int k) {
          return k <= i ? float_at(rows.line(i), k) : float_at(rows.line(k), i);
        }));
  }
#pragma unroll 1
  for (Index first = 0; !term.is_moment && first < term.length; first += threads) {
    const int count = clip(first, term.length, threads).count;
    const Index own = first + thread;
    if (thread < count && term.row_side) {
      term.along[thread] = along_column(own, 0, term.order, w);
    } else if (thread < count) {
      const ProbePacket dots = along_row(own, 0, term.order, w);
      const float weight = rows.weights.present() ? static_cast<float>(rows.weights[own]) : 1;
      for (const float dot : dots.lane)
        probes.weighted_squares += term.alpha * (weight * dot) * (weight * dot);
      probes.largest_weight = fmaxf(probes.largest_weight, weight);
      term.along[thread] = scaled(dots, weight * rows.scale(own));
    }
    __syncthreads();
    for (int i = thread; i < term.order; i += threads) {
      add(i, term.row_side ? along_row(i, first, count, term.along)
                           : along_column(i, first, count, term.along));
    }
    __syncthreads();
  }
  __syncthreads();
}

// Every thread gets the sums of the whole block.
__device__ inline Probes merge_block(Probes probes, Probes* by_warp) {
#pragma unroll
  for (int bit = kWarp / 2; bit > 0; bit /= 2) {
    const auto across = [bit](float value) { return __shfl_xor_sync(kAllLanes, value, bit); };
    probes.merge({across(probes.v_r), across(probes.r_r), across(probes.e_e),
                  across(probes.e_r_less_e), across(probes.weighted_squares),
                  across(probes.largest_weight)});
  }
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = probes;
  __syncthreads();
  Probes total;
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) total.merge(by_warp[warp]);
  return total;
}

// For the whole block. Out of line, to keep it from the usual path's registers.
__device__ __noinline__ inline bool probes_vouch(Float32Term found, const ProbedTerm& term) {
  const int order = term.order, thread = threadIdx.x, threads = blockDim.x;
  ProbePacket *const w = term.vectors, *const r = w + order;
  const auto times_inverse = [&](int i, const ProbePacket* packets) {
    return combine(order, packets,
                   [&](int k) { return -term.inverse(k > i ? k : i, k > i ? i : k); });
  };
  constexpr int kMostRounds = 4;  // One block probes, and the whole device redoes.
  Probes probes;
#pragma unroll 1
  for (int round = 0;; ++round) {
    const auto v = [&](int i, int j) {
      return probe_entry(found, (round * kProbes + j) * order + i);
    };
    __syncthreads();
    for (int i = thread; i < order; i += threads) {
      for (int j = 0; j < kProbes; ++j) r[i].lane[j] = v(i, j);
    }
    __syncthreads();
    for (int i = thread; i < order; i += threads) w[i] = times_inverse(i, r);
    __syncthreads();
    for (int i = thread; i < order; i += threads) {
      for (int j = 0; j < kProbes; ++j) r[i].lane[j] = w[i].lane[j] - r[i].lane[j];
    }
    add_through_rows(term, w, r, probes);
    for (int i = thread; i < order; i += threads) {
      const ProbePacket e = times_inverse(i, r);
      for (int j = 0; j < kProbes; ++j) probes.add(v(i, j), r[i].lane[j], e.lane[j]);
    }
    const Verdict verdict =
        merge_block(probes, term.by_warp).verdict(found, round + 1, kMostRounds);
    if (verdict != Verdict::undecided) return verdict == Verdict::stands;
  }
}

}  // namespace ctrlfast::cuda

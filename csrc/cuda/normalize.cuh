// Normalises rows without a copy of them. With sᵢ = 1/max(‖zᵢ‖, kLeastNorm) and uᵢ = sᵢzᵢ:
//
//   measure_rows:  writes each sᵢ, the row's scale, to the workspace
//   scale_staged:  turns raw rows into the uᵢ after they have been copied to shared memory
//   finish_rows:   turns the gradient gᵢ at uᵢ into sᵢ(gᵢ − (uᵢ·gᵢ)uᵢ), and zeroes masked rows
//
// For the first and the last, a group of neighbouring lanes owns a row. All three are out of line,
// so that a job which does not normalise pays only for a branch.
#pragma once

#include "cuda/terms.cuh"

namespace ctrlfast::cuda {

// The scale of a row that is shorter than kLeastNorm, and of no other row.
constexpr double kLargestScale = 1 / kLeastNorm;

// A factor as the product of two numbers of type T, because the scale of a very long row is below
// the normal range of a float.
template <class T>
struct RowFactor {
  T first, second;

  __device__ explicit RowFactor(double scale, double weight = 1) {
    const bool tiny = sizeof(T) == 4 && scale < 0x1p-100;
    first = static_cast<T>(tiny ? scale * 0x1p32 : scale);
    second = static_cast<T>(tiny ? weight * 0x1p-32 : weight);
  }

  __device__ T operator()(T value) const { return value * first * second; }
};

// Divides some whole warps into groups of lanes, each of which takes one row at a time.
struct RowGroups {
  static constexpr int kLoads = 4;  // that a lane has in flight

  int thread, threads, lanes = 2;

  CF_SHARED RowGroups(int thread, int threads, Index cols) : thread(thread), threads(threads) {
    while (lanes < kWarp && lanes * kLoads * kLanes<float> < cols) lanes *= 2;
  }

  CF_SHARED int rows_at_once() const { return threads / lanes; }
  __device__ int lane() const { return thread & (lanes - 1); }

  // Calls f(row, exists) for the rows in [first, end). The lanes of a warp all make the same number
  // of calls, so `f` may use `sum`. A row that does not exist has the number of the last one.
  template <class F>
  __device__ __forceinline__ void for_each_row(Index first, Index end, F f) const {
#pragma unroll 1
    for (Index top = first + thread / kWarp * kWarp / lanes; top < end; top += rows_at_once()) {
      const Index row = top + thread % kWarp / lanes;
      f(smaller(row, end - 1), row < end);
    }
  }

  // Calls use(load(col), col) for this lane's runs of `Run` columns, with several loads in flight.
  template <int Run, class Load, class Use>
  __device__ __forceinline__ void for_each_run(Index cols, Load load, Use use) const {
    const int step = lanes * Run;
#pragma unroll 1
    for (Index first = lane() * Run; first < cols; first += kLoads * step) {
      decltype(load(first)) loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) loaded[i] = load(smaller(first + i * step, cols - Run));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * step < cols) use(loaded[i], first + i * step);
      }
    }
  }

  template <class T>
  __device__ T sum(T value) const {
    for (int bit = 1; bit < lanes; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
    return value;
  }
};

// Whether a row can be read in packets of `Run` elements.
template <class Stored, int Run>
__device__ bool in_runs(const Line& line, Index cols) {
  return line.step == sizeof(Stored) && cols % Run == 0 &&
         reinterpret_cast<std::uintptr_t>(line.data) % (Run * sizeof(Stored)) == 0;
}

template <class T, class Stored>
__device__ __forceinline__ T decoded(Stored value, Dtype dtype) {
  if constexpr (sizeof(Stored) == 2) {
    return half_to_float(value, dtype);
  } else {
    return value;
  }
}

// This lane's share of the squares of `factor` times a row.
template <class Stored, int Run, class T>
__device__ __forceinline__ double sum_squares(const RowGroups& groups, const Line& line, Index cols,
                                              T factor) {
  double squares = 0;
  groups.for_each_run<Run>(
      cols, [&](Index col) { return line.raw<Packet<Stored, Run>>(col); },
      [&](const Packet<Stored, Run>& z, Index) {
        T sum = 0;
#pragma unroll
        for (int l = 0; l < Run; ++l) {
          const T value = factor * decoded<T>(z.lane[l], line.dtype);
          sum += value * value;
        }
        squares += sum;
      });
  return squares;
}

// The scale of a row, from squares in T. Every lane of the warp must call it. A row of no `cols` is
// not read.
template <class T, class Stored>
__device__ __forceinline__ double scale_of(const RowGroups& groups, const Line& line, Index cols) {
  // Squares that overflow are summed again from a shrunken row. Those that underflow do not matter,
  // because they are far below the square of kLeastNorm.
  constexpr double kShrink = sizeof(T) == 4 ? 0x1p-80 : 0x1p-600;
  T factor = 1;
  double squares = 0;
#pragma unroll 1
  for (int attempt = 0; attempt < 2; ++attempt) {
    squares = groups.sum(in_runs<Stored, kLanes<T>>(line, cols)
                             ? sum_squares<Stored, kLanes<T>>(groups, line, cols, factor)
                             : sum_squares<Stored, 1>(groups, line, cols, factor));
    if (attempt > 0 || !__any_sync(kAllLanes, std::isinf(squares))) break;
    if (std::isinf(squares)) factor = static_cast<T>(kShrink);
  }
  const double norm = std::sqrt(squares), scale = factor / norm;
  if (factor == 1 && norm < kLeastNorm) return kLargestScale;
  return scale >= kLargestScale ? kLargestScale * (1 - 0x1p-52) : scale;
}

// Writes scales[lines.index(r)] for the rows in [first, end) that `mask` keeps.
template <class T>
__device__ __noinline__ void measure_rows(const Lines& lines, Mask mask, Index first, Index end,
                                          Index cols, double* scales) {
  const RowGroups groups(threadIdx.x, blockDim.x, cols);
  const auto measure = [&](auto stored) {
    groups.for_each_row(first, end, [&](Index r, bool exists) {
      const bool kept = exists && mask.keeps(r);
      const double scale = scale_of<T, decltype(stored)>(groups, lines[r], kept ? cols : 0);
      if (kept && groups.lane() == 0) scales[lines.index(r)] = scale;
    });
  };
  if (lines.dtype == Dtype::f32) {
    measure(float{});
  } else if (lines.dtype != Dtype::f64) {
    measure(std::uint16_t{});
  } else if constexpr (sizeof(T) == 8) {
    measure(double{});
  }
}

// A thread takes one row, or a part of one, so it fetches one factor.
template <class T>
__device__ __noinline__ void scale_tile(T* tile, int pitch, const Rows& source, Range rows,
                                        int cols, bool transposed, bool weighted) {
  const int parts = ceil_div(static_cast<int>(blockDim.x), round_up(rows.count, 8));
#pragma unroll 1
  for (int slot = threadIdx.x; slot < parts * rows.count; slot += blockDim.x) {
    const int r = slot % rows.count, part = slot / rows.count;
    const RowFactor<T> factor(source.scale(rows.first + r),
                              weighted ? source.weights[rows.first + r] : 1);
    if (transposed) {
#pragma unroll 4
      for (int c = part; c < cols; c += parts) tile[c * pitch + r] = factor(tile[c * pitch + r]);
      continue;
    }
#pragma unroll 2
    for (int c = part * kLanes<T>; c < cols; c += parts * kLanes<T>) {
      Packet<T> packet = load_packet<T>(tile + r * pitch + c);
#pragma unroll
      for (int l = 0; l < kLanes<T>; ++l) packet.lane[l] = factor(packet.lane[l]);
      *reinterpret_cast<Packet<T>*>(tile + r * pitch + c) = packet;
    }
  }
}

// Multiplies each row that `stage` has brought to `tile` by its scale and, if `weighted`, by its
// membership. The whole block calls it, between two barriers.
template <int Depth, class T>
__device__ __forceinline__ void scale_staged(T* tile, const Rows& source, Range indices,
                                             Range depth, bool transposed, bool weighted = false) {
  scale_tile(tile, shared_pitch<T>(Depth), source, transposed ? depth : indices,
             transposed ? indices.count : depth.count, transposed, weighted);
}

// Calls f(u, g) for this lane's elements of a normalised row and of its gradient. With Store, `f`
// may change g.
template <class Stored, int Run, bool Store, class T, class F>
__device__ __forceinline__ void for_each_pair(const RowGroups& groups, const Line& line,
                                              const RowFactor<T>& scaled, T* gradient, Index cols,
                                              F f) {
  struct Loaded {
    Packet<Stored, Run> z;
    Packet<T, Run> g;
  };
  const auto run_at = [&](Index col) { return reinterpret_cast<Packet<T, Run>*>(gradient + col); };
  groups.for_each_run<Run>(
      cols, [&](Index col) { return Loaded{line.raw<Packet<Stored, Run>>(col), *run_at(col)}; },
      [&](Loaded run, Index col) {
#pragma unroll
        for (int l = 0; l < Run; ++l)
          f(scaled(decoded<T>(run.z.lane[l], line.dtype)), run.g.lane[l]);
        if (Store) *run_at(col) = run.g;
      });
}

// Every lane of the warp must call it. A row of no `cols` is left alone.
template <class Stored, int Run, class T>
__device__ __forceinline__ void project_row(const RowGroups& groups, const Line& line, double scale,
                                            T* gradient, Index cols) {
  const RowFactor<T> scaled(scale);
  T along = 0;
  for_each_pair<Stored, Run, false>(groups, line, scaled, gradient, cols,
                                    [&](T u, T g) { along += u * g; });
  along = groups.sum(along);
  if (scale == kLargestScale) along = 0;
  for_each_pair<Stored, Run, true>(groups, line, scaled, gradient, cols,
                                   [&](T u, T& g) { g = scaled(g - along * u); });
}

// Completes rows [first, end) of an entry's `output`, which has `cols` columns and a row for each
// row of source `s`. Masked rows become zero. If there are `scales`, the other rows are projected.
// The whole block calls it.
template <class Result>
__device__ __noinline__ void finish_rows(const Problem& problem, int s, Index entry, Index first,
                                         Index end, Result* output, Index cols,
                                         const double* scales) {
  const RowGroups groups(threadIdx.x, blockDim.x, cols);
  const Lines lines = problem.lines(entry, s);
  const Mask mask = problem.mask(entry, s);
  const Index before = entry * problem.rows(s);
  groups.for_each_row(first, end, [&](Index r, bool exists) {
    Result* row = output + (before + r) * cols;
    const bool kept = exists && mask.keeps(r);
    if (exists && !kept) {
      for (Index col = groups.lane(); col < cols; col += groups.lanes) row[col] = 0;
    }
    if (!scales) return;
    const double scale = kept ? scales[before + r] : 0;
    const auto project = [&](auto stored) {
      using Stored = decltype(stored);
      constexpr int kRun = kLanes<Result>;
      if (__any_sync(kAllLanes, !in_runs<Stored, kRun>(lines[r], cols) || !packet_aligned(row))) {
        project_row<Stored, 1>(groups, lines[r], scale, row, kept ? cols : 0);
      } else {
        project_row<Stored, kRun>(groups, lines[r], scale, row, kept ? cols : 0);
      }
    };
    if (sizeof(Result) == 8 || lines.dtype == Dtype::f32) {
      project(Result{});
    } else {
      project(std::uint16_t{});
    }
  });
}

}  // namespace ctrlfast::cuda

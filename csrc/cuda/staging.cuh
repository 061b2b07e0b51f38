// Copies from device memory into shared memory, whatever the input's type and strides.
//
// Every product reads operands staged as tile[index][k], with the summed index k contiguous and
// zero-padded to a 16-byte packet. Rows of the tile's own type are copied asynchronously: the
// caller commits, waits, and then meets a barrier.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/team.cuh"
#include "cuda/views.cuh"

namespace ctrlfast::cuda {

template <class T>
constexpr int kLanes = 16 / sizeof(T);

template <class T, int Lanes = kLanes<T>>
struct alignas(smaller(Lanes * sizeof(T), 16)) Packet {
  T lane[Lanes];
};

// One packet of T, from memory that may hold float where T is double.
template <class T, class Stored>
__device__ __forceinline__ Packet<T> load_packet(const Stored* from) {
  const auto stored = *reinterpret_cast<const Packet<Stored, kLanes<T>>*>(from);
  Packet<T> packet;
#pragma unroll
  for (int l = 0; l < kLanes<T>; ++l) packet.lane[l] = stored.lane[l];
  return packet;
}

// An odd number of packets per row puts eight consecutive rows in different banks.
template <class T>
CF_SHARED constexpr int shared_pitch(int cols) {
  return (ceil_div(cols, kLanes<T>) | 1) * kLanes<T>;
}

// One thread's part in copying rows × cols elements to shared memory. Eight threads share a row.
template <class T>
struct Copy {
  static constexpr int kAcross = 8;

  Lines from;
  T* to;
  int rows, cols, thread;

  __device__ bool contiguous() const {
    return from.dtype == kDtype<T> && from.col_step == sizeof(T);
  }

  __device__ bool in_packets() const {
    return contiguous() && cols % kLanes<T> == 0 && from.row_step % 16 == 0 &&
           packet_aligned(from.data);
  }

  // Contiguous rows, `Elements` at a time. Guarding each copy takes five times the instructions, so
  // rows that fill the tile have a loop of their own.
  template <int Threads, int Elements, int RowStride, int ColStride, int MostRows, int MostCols>
  __device__ __forceinline__ void unrolled() const {
    if (cols == MostCols) {
      in_rounds<Threads, Elements, RowStride, ColStride, MostRows, MostCols, true>();
    } else {
      in_rounds<Threads, Elements, RowStride, ColStride, MostRows, MostCols, false>();
    }
  }

  // The numbers of several rows are fetched before any is used.
  template <int Threads, int Elements, int RowStride, int ColStride, int MostRows, int MostCols,
            bool Full>
  __device__ __forceinline__ void in_rounds() const {
    static_assert(MostCols % (kAcross * Elements) == 0);
    constexpr int kDown = Threads / kAcross, kRound = smaller(ceil_div(MostRows, kDown), 4);
    const int first = thread % kAcross * Elements;
#pragma unroll 1
    for (int r = thread / kAcross; r < rows; r += kRound * kDown) {
      const T* source[kRound];
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        source[i] = reinterpret_cast<const T*>(from[smaller(r + i * kDown, rows - 1)].data) + first;
      }
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (Full && r + i * kDown >= rows) break;
        T* target = to + (r + i * kDown) * RowStride + first * ColStride;
        const int left = r + i * kDown < rows ? cols - first : 0;
#pragma unroll
        for (int c = 0; c < MostCols; c += kAcross * Elements) {
          if (Full || c < left)
            __pipeline_memcpy_async(target + c * ColStride, source[i] + c, Elements * sizeof(T));
        }
      }
    }
  }

  // One row, through registers, with several loads in flight.
  template <class Stored, class Decode>
  __device__ __forceinline__ void convert(const Line& line, T* target, int stride,
                                          Decode decode) const {
    constexpr int kRound = 8;
#pragma unroll 1
    for (int first = thread % kAcross; first < cols; first += kRound * kAcross) {
      Stored stored[kRound];
#pragma unroll
      for (int i = 0; i < kRound; ++i)
        stored[i] = line.raw<Stored>(smaller(first + i * kAcross, cols - 1));
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const int c = first + i * kAcross;
        if (c < cols) target[c * stride] = static_cast<T>(decode(stored[i]));
      }
    }
  }
};

// Any type and strides. Out of line: one copy of it serves every kernel.
template <class T>
__device__ __noinline__ void copy_any(Copy<T> copy, int threads, int row_stride, int col_stride) {
  constexpr int kAcross = Copy<T>::kAcross;
#pragma unroll 1
  for (int r = copy.thread / kAcross; r < copy.rows; r += threads / kAcross) {
    const Line line = copy.from[r];
    T* target = copy.to + r * row_stride;
    if (line.dtype == kDtype<T>) {
#pragma unroll 2
      for (int c = copy.thread % kAcross; c < copy.cols; c += kAcross) {
        __pipeline_memcpy_async(target + c * col_stride, line.from(c).data, sizeof(T));
      }
      continue;
    }
    const auto convert = [&](auto stored, auto decode) {
      copy.template convert<decltype(stored)>(line, target, col_stride, decode);
    };
    const auto same = [](auto value) { return value; };
    if (line.dtype == Dtype::f64) convert(double{}, same);
    if (line.dtype == Dtype::f32) convert(float{}, same);
    if (line.dtype == Dtype::f16)
      convert(std::uint16_t{}, [](auto bits) { return f16_to_float(bits); });
    if (line.dtype == Dtype::bf16)
      convert(std::uint16_t{}, [](auto bits) { return bf16_to_float(bits); });
  }
}

// tile[i][k] = source(indices.first + i, depth.first + k), or the same of its transpose, for up to
// Depth values of k.
template <int Depth, class S, class T, class Source>
__device__ __forceinline__ void stage(const Team<S>& team, T* tile, const Source& source,
                                      Range indices, Range depth, bool transposed) {
  constexpr int kPitch = shared_pitch<T>(Depth);
  const Range rows = transposed ? depth : indices, cols = transposed ? indices : depth;
  const int row_stride = transposed ? 1 : kPitch, col_stride = transposed ? kPitch : 1;
  source.for_each_run(rows, [&](const Lines& lines, Range run, int done) {
    const Copy<T> copy{lines.from(run.first, cols.first), tile + done * row_stride, run.count,
                       cols.count, team.thread};
    if (transposed && copy.contiguous()) {
      copy.template unrolled<S::kThreads, 1, 1, kPitch, Depth, S::kOrder>();
    } else if (!transposed && copy.in_packets()) {
      copy.template unrolled<S::kThreads, kLanes<T>, kPitch, 1, S::kOrder, Depth>();
    } else {
      copy_any(copy, S::kThreads, row_stride, col_stride);
    }
  });
  static_assert(S::kThreads >= S::kOrder);
#pragma unroll 1
  for (int k = depth.count; k % kLanes<T> != 0; ++k) {
    if (team.thread < indices.count) tile[team.thread * kPitch + k] = 0;
  }
}

}  // namespace ctrlfast::cuda

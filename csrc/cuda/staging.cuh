// Copies from device memory into shared memory, whatever the input's type and strides.
//
// Every product reads operands staged as tile[index][k], with the summed index k contiguous and
// zero-padded to a 16-byte packet. Eight threads share each row of the input. Rows of the tile's
// own type are copied asynchronously: the caller commits, waits, and then meets a barrier.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "common/half.h"
#include "cuda/team.cuh"

namespace ctrlfast::cuda {

template <class T>
constexpr Dtype kDtype = sizeof(T) == 8 ? Dtype::f64 : Dtype::f32;

template <class T>
constexpr int kLanes = 16 / sizeof(T);

template <class T, int Lanes = kLanes<T>>
struct alignas(Lanes * sizeof(T)) Packet {
  T lane[Lanes];
};

// One packet of T, from memory that may hold a narrower type.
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

CF_SHARED constexpr int size_of(Dtype dtype) {
  if (dtype == Dtype::f64 || dtype == Dtype::i64) return 8;
  return dtype == Dtype::f32 || dtype == Dtype::i32 ? 4 : 2;
}

__device__ inline bool packet_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

// One row or column of an input.
struct Line {
  const char* data;
  Index step;  // bytes
  Dtype dtype;

  __device__ Line from(Index i) const { return {data + i * step, step, dtype}; }

  template <class Stored>
  __device__ Stored raw(Index i) const {
    return *reinterpret_cast<const Stored*>(data + i * step);
  }

  __device__ double operator[](Index i) const {
    if (dtype == Dtype::f64) return raw<double>(i);
    if (dtype == Dtype::f32) return raw<float>(i);
    const auto bits = raw<std::uint16_t>(i);
    return dtype == Dtype::f16 ? f16_to_float(bits) : bf16_to_float(bits);
  }
};

__device__ inline Line column_of(const Strided& array, const Batch& batch, Index entry, Index col) {
  const int size = size_of(array.dtype);
  const Index first = batch.offset(array, entry) + col * array.col_stride;
  return {static_cast<const char*>(array.data) + first * size, array.row_stride * size,
          array.dtype};
}

// A matrix of the working type, as a source of lines.
template <class T>
struct Dense {
  T* data;
  Index row_stride, col_stride = 1;

  CF_SHARED T& operator()(Index r, Index c) const { return data[r * row_stride + c * col_stride]; }
  CF_SHARED Dense transposed() const { return {data, col_stride, row_stride}; }
  __device__ double row_weight(Index) const { return 1; }
  __device__ Line line(Index r) const {
    return {reinterpret_cast<const char*>(data + r * row_stride), col_stride * Index{sizeof(T)},
            kDtype<T>};
  }
};

struct Range {
  Index first;
  int count;
};

// The part of [0, end) that a tile of `size` covers from `first`.
__device__ inline Range clip(Index first, Index end, int size) {
  return {first, static_cast<int>(smaller(end - first, size))};
}

constexpr int kThreadsPerLine = 8;

// Copies elements first, first + 8, … below `count` of a line, `stride` apart. The loads of a round
// are all issued before the first is used.
template <class Stored, class T, class Widen>
__device__ __forceinline__ void convert_line(T* to, int stride, const Line& line, int first,
                                             int count, Widen widen) {
  constexpr int kRound = 4;
#pragma unroll 1
  for (; first < count; first += kRound * kThreadsPerLine) {
    Stored stored[kRound] = {};
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      const int c = first + i * kThreadsPerLine;
      if (c < count) stored[i] = line.raw<Stored>(c);
    }
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      const int c = first + i * kThreadsPerLine;
      if (c < count) to[c * stride] = static_cast<T>(widen(stored[i]));
    }
  }
}

template <class T>
__device__ __forceinline__ void copy_line(T* to, int stride, const Line& line, int first, int count,
                                          double weight) {
  if (weight != 1 || (line.dtype != kDtype<T> && line.dtype == Dtype::f64)) {
#pragma unroll 1
    for (int c = first; c < count; c += kThreadsPerLine) {
      to[c * stride] = static_cast<T>(weight * line[c]);
    }
  } else if (size_of(line.dtype) == 2) {
    convert_line<std::uint16_t>(to, stride, line, first, count, [&](std::uint16_t bits) {
      return line.dtype == Dtype::f16 ? f16_to_float(bits) : bf16_to_float(bits);
    });
  } else if (sizeof(T) == 8 && line.dtype == Dtype::f32) {
    convert_line<float>(to, stride, line, first, count, [](float value) { return value; });
  } else if (stride == 1 && line.step == sizeof(T) && count % kLanes<T> == 0 &&
             packet_aligned(line.data)) {
#pragma unroll 1
    for (int c = first * kLanes<T>; c < count; c += kThreadsPerLine * kLanes<T>) {
      __pipeline_memcpy_async(to + c, line.data + c * sizeof(T), 16);
    }
  } else {
    const char* from = line.from(first).data;
#pragma unroll 4
    for (int c = first; c < count; c += kThreadsPerLine, from += kThreadsPerLine * line.step) {
      __pipeline_memcpy_async(to + c * stride, from, sizeof(T));
    }
  }
}

// tile[i][k] = source(indices.first + i, depth.first + k), or of its transpose. A line of the
// source is multiplied by its weight if `weighted`.
template <class S, class T, class Source>
__device__ __forceinline__ void stage(const Team<S>& team, T* tile, int pitch, const Source& source,
                                      Range indices, Range depth, bool transposed,
                                      bool weighted = false) {
  const Range lines = transposed ? depth : indices, cols = transposed ? indices : depth;
#pragma unroll 1
  for (int r = team.thread / kThreadsPerLine; r < lines.count; r += S::kThreads / kThreadsPerLine) {
    copy_line(tile + r * (transposed ? 1 : pitch), transposed ? pitch : 1,
              source.line(lines.first + r).from(cols.first), team.thread % kThreadsPerLine,
              cols.count, weighted ? source.row_weight(lines.first + r) : 1.0);
  }
#pragma unroll 1
  for (int k = depth.count; k % kLanes<T> != 0; ++k) {
    if (team.thread < indices.count) tile[team.thread * pitch + k] = 0;
  }
  static_assert(S::kThreads >= S::kOrder);
}

}  // namespace ctrlfast::cuda

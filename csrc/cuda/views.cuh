// Arrays in device memory, of any type and strides. Every offset has 64 bits.
#pragma once

#include "common/half.h"
#include "cuda/queue.cuh"

namespace ctrlfast::cuda {

template <class T>
constexpr Dtype kDtype = sizeof(T) == 8 ? Dtype::f64 : Dtype::f32;

CF_SHARED constexpr int size_of(Dtype dtype) {
  if (dtype == Dtype::f64 || dtype == Dtype::i64) return 8;
  return dtype == Dtype::f32 || dtype == Dtype::i32 ? 4 : dtype == Dtype::boolean ? 1 : 2;
}

__device__ inline float half_to_float(std::uint16_t bits, Dtype dtype) {
  return dtype == Dtype::f16 ? f16_to_float(bits) : bf16_to_float(bits);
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

  // Reads float16 or bfloat16.
  __device__ float half(Index i) const { return half_to_float(raw<std::uint16_t>(i), dtype); }

  // Reads labels or a mask at first, first + stride, and so on, but never past element `end` − 1.
  // The type is looked at once, so that all of the loads are in flight together.
  template <int Count>
  __device__ __forceinline__ void read_integers(Index (&to)[Count], Index first, int stride,
                                                Index end) const {
    const auto read = [&](auto stored) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        to[i] = raw<decltype(stored)>(smaller(first + i * stride, end - 1));
    };
    if (dtype == Dtype::i64) return read(Index{});
    if (dtype == Dtype::i32) return read(int{});
    read(std::uint8_t{});
  }

  __device__ double operator[](Index i) const {
    if (dtype == Dtype::f64) return raw<double>(i);
    return dtype == Dtype::f32 ? raw<float>(i) : half(i);
  }
};

template <class T>
__device__ Line line_of(const T* row) {
  return {reinterpret_cast<const char*>(row), sizeof(T), kDtype<T>};
}

// Out of line, because its 64-bit divisions would be most of a small kernel's code.
__noinline__ CF_SHARED Index offset_in_many_axes(const Batch& batch, const Strided& array,
                                                 Index entry) {
  return batch.offset(array, entry);
}

CF_SHARED Line column_of(const Strided& array, const Batch& batch, Index entry, Index col) {
  const int size = size_of(array.dtype);
  const Index offset =
      batch.rank > 1 ? offset_in_many_axes(batch, array, entry) : entry * array.batch_strides[0];
  return {static_cast<const char*>(array.data) + (offset + col * array.col_stride) * size,
          array.row_stride * size, array.dtype};
}

// Which rows of an entry count. With no data, all of them do.
struct Mask {
  Line column = {};

  __device__ bool keeps(Index r) const {
    Index value[1] = {1};
    if (column.data) column.read_integers(value, r, 1, r + 1);
    return value[0] != 0;
  }
};

// A class's membership, divided by `mass`.
struct Weights {
  Line column;
  const Index* order;  // null where rows come as they are
  double mass;

  __device__ bool present() const { return column.data != nullptr; }
  __device__ double operator[](Index r) const { return column[order ? order[r] : r] / mass; }
};

// Rows of one array.
struct Lines {
  const char* data;
  Index row_step, col_step;  // bytes
  const Index* order;        // null where rows come as they are
  Dtype dtype;

  __device__ Index index(Index r) const { return order ? order[r] : r; }
  __device__ Line operator[](Index r) const {
    return {data + index(r) * row_step, col_step, dtype};
  }

  // The same rows, from row `r` and column `c` on.
  __device__ Lines from(Index r, Index c) const {
    return {data + (order ? 0 : r * row_step) + c * col_step, row_step, col_step,
            order ? order + r : nullptr, dtype};
  }
};

CF_SHARED Lines lines_of(const Strided& array, const Batch& batch, Index entry,
                         const Index* order = nullptr) {
  const Line first = column_of(array, batch, entry, 0);
  return {first.data, first.step, array.col_stride * size_of(array.dtype), order, array.dtype};
}

struct Range {
  Index first;
  int count;
};

// The part of [0, end) that a tile of `size` covers from `first`.
__device__ inline Range clip(Index first, Index end, int size) {
  return {first, static_cast<int>(smaller(end - first, size))};
}

// A matrix of the working type.
template <class T>
struct Dense {
  T* data;
  Index row_stride, col_stride = 1;

  CF_SHARED T& operator()(Index r, Index c) const { return data[r * row_stride + c * col_stride]; }
  CF_SHARED Dense transposed() const { return {data, col_stride, row_stride}; }

  // Lets `stage` (staging.cuh) copy from a matrix as it does from the `Rows` of a term.
  template <class F>
  __device__ __forceinline__ void for_each_run(Range rows, F f) const {
    constexpr Index kSize = sizeof(T);
    f(Lines{reinterpret_cast<const char*>(data), row_stride * kSize, col_stride * kSize, nullptr,
            kDtype<T>},
      rows, 0);
  }
};

}  // namespace ctrlfast::cuda

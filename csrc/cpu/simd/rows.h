// Passes over rows: copies between the caller's arrays and panels, and elementwise updates.
#pragma once

#include "common/half.h"
#include "cpu/progress.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/vector.h"

namespace ctrlfast::cpu {
namespace {

struct Half {
  std::uint16_t bits;
  operator float() const { return f16_to_float(bits); }
};

struct Brain {
  std::uint16_t bits;
  operator float() const { return bf16_to_float(bits); }
};

template <class T, class From>
CF_INLINE void load_contiguous_row(const From* __restrict from, Index cols, T* __restrict to) {
  constexpr int W = kLanes<T>;
  if constexpr (std::is_same_v<From, T>) {
    Index j = 0;
    for (; j + W <= cols; j += W) write(to + j, read(from + j));
    if (j < cols) write(to + j, read_first(from + j, cols - j));
  } else {
    write(to + (cols - 1) / W * W, Vector<T>{});
    Index j = 0;
    if constexpr (std::is_same_v<From, float>) {
      for (; j + W <= cols; j += W) write(to + j, read_as_double(from + j));
    }
#ifdef __F16C__
    if constexpr (std::is_same_v<From, Half>) {
      for (; j + 8 <= cols; j += 8) {
        const __m256 v =
            _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + j)));
        for (int i = 0; i < 8; ++i) to[j + i] = v[i];
      }
    }
#endif
    for (; j < cols; ++j) to[j] = static_cast<T>(from[j]);
  }
}

template <class T, class From>
void load_from(const Rows rows, Index col, Index cols, T* panel, Index ld) {
  constexpr int W = kLanes<T>;
  const From* data = static_cast<const From*>(rows.data) + col * rows.col_stride;
  if (rows.col_stride == 1) {
    for (Index i = 0; i < rows.count; ++i) {
      note_row(i, cols);
      load_contiguous_row(data + row_offset(rows, i), cols, panel + i * ld);
    }
    return;
  }
  // In column-major input, neighbouring rows share cache lines: take a group of them together.
  constexpr Index kGroup = 16;
  for (Index first = 0; first < rows.count; first += kGroup) {
    const Index count = least(kGroup, rows.count - first);
    note_row(first, cols);
    const From* from[kGroup];
    T* to = panel + first * ld;
    for (Index i = 0; i < count; ++i) {
      from[i] = data + row_offset(rows, first + i);
      write(to + i * ld + (cols - 1) / W * W, Vector<T>{});
    }
    for (Index j = 0; j < cols; ++j) {
      for (Index i = 0; i < count; ++i)
        to[i * ld + j] = static_cast<T>(from[i][j * rows.col_stride]);
    }
  }
}

// The same, with each row times its inverse norm and its entry of `scales`, where there are such.
template <class T, class From>
void load_scaled(const Rows rows, Index col, Index cols, const double* scales, T* panel, Index ld) {
  constexpr int W = kLanes<T>;
  const bool in_one_pass = std::is_same_v<From, T> && rows.col_stride == 1;
  if (!in_one_pass) load_from<T, From>(rows, col, cols, panel, ld);
  const From* data = static_cast<const From*>(rows.data) + col * rows.col_stride;
  const Index whole_cols = cols / W * W, left = cols - whole_cols;
  for (Index i = 0; i < rows.count; ++i, panel += ld) {
    note_row(i, cols);
    const Index number = row_number(rows, i);
    const double inverse = rows.inverse_norms ? rows.inverse_norms[number] : 1;
    const double exact = scales ? inverse * scales[i] : inverse;
    const T scale = static_cast<T>(exact);
    const From* raw = data + number * rows.row_stride;
    const T* from = in_one_pass ? reinterpret_cast<const T*>(raw) : panel;
    Index j = 0;
    for (; j + 4 * W <= whole_cols; j += 4 * W) {
      Vector<T> v[4];
      CF_UNROLL
      for (int p = 0; p < 4; ++p) v[p] = read(from + j + p * W) * scale;
      CF_UNROLL
      for (int p = 0; p < 4; ++p) write(panel + j + p * W, v[p]);
    }
    for (; j < whole_cols; j += W) write(panel + j, read(from + j) * scale);
    if (left) write(panel + j, read_first(from + j, left) * scale);
    // The scale of a huge row may be too small for a float.
    if (sizeof(T) == 4 && __builtin_expect(inverse < 1e-18, 0)) {
      for (j = 0; j < cols; ++j) panel[j] = static_cast<T>(raw[j * rows.col_stride] * exact);
    }
  }
}

template <class T>
void load(const Rows& rows, Index col, Index cols, const double* scales, T* panel, Index ld) {
  const auto copy = [&](auto tag) {
    using From = decltype(tag);
    if (!scales && !rows.inverse_norms) return load_from<T, From>(rows, col, cols, panel, ld);
    load_scaled<T, From>(rows, col, cols, scales, panel, ld);
  };
  if (rows.dtype == Dtype::f32) return copy(float{});
  if (rows.dtype == Dtype::f16) return copy(Half{});
  if (rows.dtype == Dtype::bf16) return copy(Brain{});
  copy(double{});
}

template <class T, class To>
void store_to(const T* panel, Index ld, Index cols, T scale, bool accumulate, const Rows out) {
  for (Index i = 0; i < out.count; ++i) {
    note_row(i, cols);
    const T* __restrict from = panel + i * ld;
    To* __restrict to = static_cast<To*>(const_cast<void*>(out.data)) + row_offset(out, i);
    if (accumulate) {
      for (Index j = 0; j < cols; ++j) to[j] += static_cast<To>(scale * from[j]);
    } else {
      for (Index j = 0; j < cols; ++j) to[j] = static_cast<To>(scale * from[j]);
    }
  }
}

template <class T>
void store(const T* panel, Index ld, Index cols, T scale, bool accumulate, const Rows& out) {
  (out.dtype == Dtype::f64 ? store_to<T, double> : store_to<T, float>)(panel, ld, cols, scale,
                                                                       accumulate, out);
}

template <class T>
void combine(Index size, T keep, T* y, T scale, const T* x) {
  if (keep == 0) {
    for (Index i = 0; i < size; i += kLanes<T>) write(y + i, read(x + i) * scale);
  } else {
    for (Index i = 0; i < size; i += kLanes<T>)
      write(y + i, read(y + i) * keep + read(x + i) * scale);
  }
}

template <class T>
void row_dots(const T* x, const T* y, Index rows, Index cols, Index ld, double* dots) {
  for (Index i = 0; i < rows; ++i, x += ld, y += ld) {
    Vector<T> total{};
    for (Index j = 0; j < cols; j += kLanes<T>) total += read(x + j) * read(y + j);
    dots[i] = sum<T>(total);
  }
}

template <class T>
double squares(const T* x, Index rows, Index cols, Index ld) {
  constexpr int W = kLanes<double>, kParts = kLanes<T> / W;
  Vector<double> total{};
  for (Index i = 0; i < rows; ++i, x += ld) {
    Vector<double> parts[kParts] = {};
    for (Index j = 0; j < cols; j += kLanes<T>) {
      CF_UNROLL
      for (int p = 0; p < kParts; ++p) {
        const Vector<double> v = read_as_double(x + j + p * W);
        parts[p] += v * v;
      }
    }
    for (const Vector<double>& part : parts) total += part;
  }
  return sum<double>(total);
}

// The unconstrained update of DecoderPhase.
template <class T>
void adam(Index size, const T* gradient, T* first, T* second, T* parameter, AdamStep step) {
  using P = DecoderPhase;
  const T rate = static_cast<T>(step.rate), correction = static_cast<T>(step.second_correction);
  for (Index i = 0; i < size; i += kLanes<T>) {
    const Vector<T> g = read(gradient + i);
    const Vector<T> m = read(first + i) * T(P::kBeta1) + g * T(1 - P::kBeta1);
    const Vector<T> v = read(second + i) * T(P::kBeta2) + g * g * T(1 - P::kBeta2);
    write(first + i, m);
    write(second + i, v);
    write(parameter + i,
          read(parameter + i) - m * rate / (square_root<T>(v) * correction + T(P::kEpsilon)));
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

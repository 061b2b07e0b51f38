// The vector type of the instruction set being compiled, on GCC's and Clang's vector extensions.
//
// All of simd/ is in an unnamed namespace and calls nothing inline from the standard library, so
// the linker cannot give AVX code to a processor without it.
#pragma once

#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/kernels.h"

#define CF_INLINE inline __attribute__((always_inline))
#define CF_OUTLINE __attribute__((noinline))
#define CF_UNROLL _Pragma("GCC unroll 16")

namespace ctrlfast::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

// A tile of dot products fills half of the registers.
constexpr int kDotRows = kRegisters / 8, kDotCols = 4;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T, kLanes<T>>::type;
template <class T>
using HalfVector = typename VectorOf<T, kLanes<T> / 2>::type;
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Mask = Vector<Integer<T>>;
template <class T>
using Lanes = std::make_integer_sequence<int, kLanes<T>>;

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index whole(Index size, Index step) { return (size + step - 1) / step * step; }

template <class T>
CF_INLINE Vector<T> read(const T* from) {
  Vector<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
CF_INLINE void write(T* to, Vector<T> v) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = v;
}

CF_INLINE Vector<double> read_as_double(const double* from) { return read(from); }

CF_INLINE Vector<double> read_as_double(const float* from) {
  HalfVector<float> v;
  __builtin_memcpy(&v, from, sizeof v);
  // GCC 12 splits the portable form into 16-byte pieces.
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, v);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(v);
#else
  return __builtin_convertvector(v, Vector<double>);
#endif
}

// Returns `at` and moves it on by a row. Left to itself, the compiler works out every row's address
// of an unrolled loop ahead of time and spills them, which costs small matrices a quarter of their
// time.
template <class T>
CF_INLINE T* next_row(T*& at, Index ld) {
  asm("" : "+r"(at));
  at += ld;
  return at - ld;
}

// Keeps a vector in a register. Otherwise GCC loads it again for each product that it is part of,
// and the loads outnumber what the processor can do.
template <class V>
CF_INLINE V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

template <class T, int... I>
CF_INLINE Mask<T> lane_numbers(std::integer_sequence<int, I...>) {
  return Mask<T>{I...};
}

template <class T>
CF_INLINE Mask<T> lanes_below(Index count) {
  return lane_numbers<T>(Lanes<T>{}) < static_cast<Integer<T>>(count);
}

template <class T>
CF_INLINE bool all(Mask<T> mask) {
  std::uint64_t words[kVectorBytes / 8], common = ~std::uint64_t{0};
  __builtin_memcpy(words, &mask, sizeof mask);
  for (const std::uint64_t word : words) common &= word;
  return common == ~std::uint64_t{0};
}

// The first `count` ≤ lanes elements, then zeros. No other memory is touched.
template <class T>
CF_INLINE Vector<T> read_first(const T* from, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else
    return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(from, (__m256i)lanes_below<T>(count));
  else
    return _mm256_maskload_pd(from, (__m256i)lanes_below<T>(count));
#else
  Vector<T> v{};
  for (Index i = 0; i < count; ++i) v[i] = from[i];
  return v;
#endif
}

template <class T>
CF_INLINE void write_first(T* to, Vector<T> v, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, v);
#else
  for (Index i = 0; i < count; ++i) to[i] = v[i];
#endif
}

// Rounds to float, and writes or adds the first `count` lanes, or all of them.
CF_INLINE void write_as_float(float* to, Vector<double> v, Index count, bool accumulate) {
  HalfVector<float> rounded = __builtin_convertvector(v, HalfVector<float>), old = {};
  if (count >= kLanes<double>) {
    if (accumulate) __builtin_memcpy(&old, to, sizeof old);
    rounded += old;
    __builtin_memcpy(to, &rounded, sizeof rounded);
  } else {
    for (Index i = 0; i < count; ++i) to[i] = accumulate ? to[i] + rounded[i] : rounded[i];
  }
}

#ifdef __AVX512F__
// The half that a register shares with its narrower name. The empty asm hides where the vector came
// from, or a broadcast would be made twice, and by shuffles.
template <class V>
CF_INLINE auto first_half(V v) {
  HalfVector<std::decay_t<decltype(v[0])>> half;
  asm("" : "+v"(v));
  __builtin_memcpy(&half, &v, sizeof half);
  return half;
}

// Half a vector, then lanes of no meaning.
CF_INLINE auto widen(HalfVector<float> half) { return _mm512_castps256_ps512(half); }
CF_INLINE auto widen(HalfVector<double> half) { return _mm512_castpd256_pd512(half); }
#endif

template <class T>
CF_INLINE T sum(Vector<T> v) {
  CF_UNROLL
  for (int half = kLanes<T> / 2; half > 0; half /= 2) {
    CF_UNROLL
    for (int i = 0; i < half; ++i) v[i] += v[i + half];
  }
  return v[0];
}

template <class T>
CF_INLINE Vector<T> square_root(Vector<T> v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_sqrt_ps(0xffff, v);
  else
    return _mm512_maskz_sqrt_pd(0xff, v);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_sqrt_ps(v);
  else
    return _mm256_sqrt_pd(v);
#else
  for (int i = 0; i < kLanes<T>; ++i) v[i] = __builtin_sqrt(v[i]);
  return v;
#endif
}

// Lane i of the result is lane Start + Step·(i / Period) + lanes·(i % Period) of a followed by b.
template <class T, int Start, int Step, int Period, int... I>
CF_INLINE Vector<T> shuffle(Vector<T> a, Vector<T> b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Start + Step * (I / Period) + kLanes<T> * (I % Period))...);
#else
  return __builtin_shuffle(a, b,
                           Mask<T>{(Start + Step * (I / Period) + kLanes<T> * (I % Period))...});
#endif
}

// Transposes a lanes × lanes block: interleaving its two halves log₂(lanes) times does that.
template <class T>
CF_INLINE void transpose(Vector<T> (&v)[kLanes<T>]) {
  constexpr int W = kLanes<T>;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 interleaves only within 16 bytes. So transpose each quarter, and swap two of them.
  constexpr int H = W / 2;
  CF_UNROLL
  for (int round = 0; round < __builtin_ctz(H); ++round) {
    Vector<T> next[W];
    CF_UNROLL
    for (int i = 0; i < H; ++i) {
      const int from = i / (H / 2) * H + i % (H / 2);
      if constexpr (sizeof(T) == 4) {
        next[2 * i] = _mm256_unpacklo_ps(v[from], v[from + H / 2]);
        next[2 * i + 1] = _mm256_unpackhi_ps(v[from], v[from + H / 2]);
      } else {
        next[2 * i] = _mm256_unpacklo_pd(v[from], v[from + H / 2]);
        next[2 * i + 1] = _mm256_unpackhi_pd(v[from], v[from + H / 2]);
      }
    }
    CF_UNROLL
    for (int i = 0; i < W; ++i) v[i] = next[i];
  }
  CF_UNROLL
  for (int i = 0; i < H; ++i) {
    const __m256 top = (__m256)v[i], bottom = (__m256)v[i + H];
    v[i] = (Vector<T>)_mm256_permute2f128_ps(top, bottom, 0x20);
    v[i + H] = (Vector<T>)_mm256_permute2f128_ps(top, bottom, 0x31);
  }
#else
  CF_UNROLL
  for (int round = 0; round < __builtin_ctz(W); ++round) {
    Vector<T> next[W];
    CF_UNROLL
    for (int i = 0; i < W / 2; ++i) {
      next[2 * i] = shuffle<T, 0, 1, 2>(v[i], v[i + W / 2], Lanes<T>{});
      next[2 * i + 1] = shuffle<T, W / 2, 1, 2>(v[i], v[i + W / 2], Lanes<T>{});
    }
    CF_UNROLL
    for (int i = 0; i < W; ++i) v[i] = next[i];
  }
#endif
}

template <class T>
CF_OUTLINE void copy_transposed(const T* from, Index from_ld, T* to, Index to_ld) {
  Vector<T> block[kLanes<T>];
  CF_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) block[r] = read(next_row(from, from_ld));
  transpose<T>(block);
  CF_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) write(next_row(to, to_ld), block[r]);
}

// Lane i of the result is the sum of the lanes of v[i].
template <class T, int Count = kLanes<T>>
CF_INLINE Vector<T> sums(const Vector<T>* v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2's cheap shuffles stay within 16 bytes. So each half is summed by itself, and they meet
  // last.
  if constexpr (sizeof(T) == 4 && Count == 8) {
    const auto pairs = [](__m256 a, __m256 b) {
      return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
    };
    const __m256 a = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
    const __m256 b = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
    return _mm256_blend_ps(a, b, 0xf0) + _mm256_permute2f128_ps(a, b, 0x21);
  }
#endif
  if constexpr (Count == 1) {
    return v[0];
  } else {
    const Vector<T> a = sums<T, Count / 2>(v), b = sums<T, Count / 2>(v + Count / 2);
    return shuffle<T, 0, 2, 1>(a, b, Lanes<T>{}) + shuffle<T, 1, 2, 1>(a, b, Lanes<T>{});
  }
}

}  // namespace
}  // namespace ctrlfast::cpu

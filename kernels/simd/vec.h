// SIMD vectors of the target ISA's width, built on the vector extensions of GCC and Clang. Arithmetic, comparisons,
// `mask ? a : b` and `v[lane]` are built in, and scalar operands are broadcast.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/simd/isa.h"

#define GMMHM_INLINE inline __attribute__((always_inline))
#define GMMHM_UNROLL _Pragma("GCC unroll 16")

namespace gmmhm {

constexpr Isa kIsa = Isa::GMMHM_ISA;

namespace GMMHM_ISA {

constexpr int kLaneCount = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisterCount = 32;
#else
constexpr int kRegisterCount = 16;
#endif

using FloatVector = float __attribute__((vector_size(4 * kLaneCount)));
using IntVector = int32_t __attribute__((vector_size(4 * kLaneCount)));  // also a comparison mask: 0 or -1
using UintVector = uint32_t __attribute__((vector_size(4 * kLaneCount)));

template <class To, class From>
GMMHM_INLINE To bit_cast(From source) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &source, sizeof result);
  return result;
}

GMMHM_INLINE FloatVector splat(float x) { return x - FloatVector{}; }

// Returns x from a register. GCC otherwise repeats a load in each instruction that uses it, and a matrix product is
// then bound by its loads.
GMMHM_INLINE FloatVector keep_in_register(FloatVector x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

GMMHM_INLINE IntVector make_lane_indices() {
  IntVector indices{};
  for (int lane = 0; lane < kLaneCount; ++lane) indices[lane] = lane;
  return indices;
}

GMMHM_INLINE FloatVector convert_to_float(IntVector x) { return __builtin_convertvector(x, FloatVector); }

// Unaligned load and store.
GMMHM_INLINE FloatVector load(const float* source_ptr) {
  FloatVector x;
  std::memcpy(&x, source_ptr, sizeof x);
  return x;
}

GMMHM_INLINE void store(float* destination_ptr, FloatVector x) { std::memcpy(destination_ptr, &x, sizeof x); }

// Masked load and store of the first `lane_count` lanes, in [0, kLaneCount]. No other memory is accessed, and the
// remaining lanes load as 0.
GMMHM_INLINE FloatVector load(const float* source_ptr, int lane_count) {
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps((1u << lane_count) - 1, source_ptr);
#else
  if (lane_count == kLaneCount) return load(source_ptr);
  FloatVector x{};
  for (int lane = 0; lane < lane_count; ++lane) x[lane] = source_ptr[lane];
  return x;
#endif
}

GMMHM_INLINE void store(float* destination_ptr, FloatVector x, int lane_count) {
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(destination_ptr, (1u << lane_count) - 1, x);
#else
  if (lane_count == kLaneCount) return store(destination_ptr, x);
  for (int lane = 0; lane < lane_count; ++lane) destination_ptr[lane] = x[lane];
#endif
}

// max and min return `b` in lanes where either operand is NaN.
GMMHM_INLINE FloatVector max(FloatVector a, FloatVector b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

GMMHM_INLINE FloatVector min(FloatVector a, FloatVector b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

GMMHM_INLINE FloatVector abs(FloatVector x) { return bit_cast<FloatVector>(bit_cast<UintVector>(x) & 0x7FFFFFFFu); }

GMMHM_INLINE FloatVector sqrt(FloatVector x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLaneCount; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

GMMHM_INLINE bool any_lane(IntVector mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Horizontal reductions, in a fixed order.
GMMHM_INLINE float reduce_add(FloatVector x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(x);
#else
#ifdef __AVX2__
  const __m128 y = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
#else
  const FloatVector y = x;
#endif
  return (y[0] + y[2]) + (y[1] + y[3]);
#endif
}

GMMHM_INLINE float reduce_max(FloatVector x) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(x);
#else
  float maximum = x[0];
  for (int lane = 1; lane < kLaneCount; ++lane) maximum = x[lane] > maximum ? x[lane] : maximum;
  return maximum;
#endif
}

}  // namespace GMMHM_ISA
}  // namespace gmmhm

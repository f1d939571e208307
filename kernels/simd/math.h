// Elementary functions on vectors. The polynomials are minimax fits; tests/cpu/test_vector_math.py checks the stated
// error bounds.
#pragma once

#include "kernels/simd/pack.h"

namespace gmmhm::GMMHM_ISA {

constexpr double kLn2 = 0.6931471805599453;
constexpr double kLog2E = 1.4426950408889634;

// c0 + c1·x + c2·x² + … by Horner's method, for a vector or a VectorPack.
template <class T, class... Coefficients>
GMMHM_INLINE T evaluate_polynomial(const T& x, float c0, float c1, Coefficients... coefficients) {
  if constexpr (sizeof...(coefficients) == 0) {
    return x * c1 + c0;
  } else {
    return evaluate_polynomial(x, c1, coefficients...) * x + c0;
  }
}

#ifdef __AVX512F__
// table_ptr[index mod 32], with the table held in two registers.
GMMHM_INLINE FloatVector lookup_table(const float* table_ptr, UintVector index) {
  return _mm512_permutex2var_ps(load(table_ptr), __m512i(index), load(table_ptr + 16));
}
#endif

// 2^x with relative error below 3e-7 for x in [-126, 127]. Underflows to 0, overflows to infinity and propagates NaN.
#ifdef __AVX512F__
GMMHM_INLINE FloatVector exp2(FloatVector x) {
  // x = n + j/32 + f. A table lookup of 2^(j/32) reduces the multiplications from five to three.
  alignas(64) static constexpr float kPowers[32] = {
      1.0f,        1.0218972f,  1.04427373f, 1.06714046f, 1.09050775f, 1.1143868f,  1.13878858f, 1.1637249f,
      1.18920708f, 1.21524739f, 1.24185777f, 1.26905096f, 1.29683959f, 1.32523668f, 1.35425556f, 1.38390994f,
      1.41421354f, 1.44518077f, 1.47682619f, 1.50916445f, 1.54221082f, 1.5759809f,  1.61049032f, 1.64575553f,
      1.68179286f, 1.71861935f, 1.75625217f, 1.79470909f, 1.8340081f,  1.87416768f, 1.91520655f, 1.95714414f};
  constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const FloatVector f = _mm512_reduce_ps(x, 5 << 4 | kRoundDown),
                    j = _mm512_add_round_ps(x, splat(0x1.8p18f), kRoundDown);
  const FloatVector power = lookup_table(kPowers, bit_cast_to_uint(j));
  return _mm512_scalef_ps(power * f * evaluate_polynomial(f, 0.693123758f, 0.242652699f) + power, x);
}

template <int N>
GMMHM_INLINE auto exp2(const VectorPack<FloatVector, N>& a) {
  return map_vectors([](FloatVector x) { return exp2(x); }, a);
}
#else
// Each step is applied to a whole VectorPack, since the steps of one vector have a latency of 34 cycles.
template <class T, class = std::enable_if_t<!std::is_arithmetic_v<T>>>
GMMHM_INLINE T exp2(const T& unclamped) {
  constexpr float kRoundingBias = 0x1.8p23f + 127;  // x + kRoundingBias has round(x) + 127 in its low bits
  const T x = map_vectors([](FloatVector value) { return min(splat(128), max(splat(-127), value)); }, unclamped);
  const T rounded = x + kRoundingBias;
  const T f = x - (rounded - kRoundingBias);
  const T power = bit_cast_to_float(map_vectors([](UintVector bits) { return bits << 23; }, bit_cast_to_uint(rounded)));
  return evaluate_polynomial(f, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f) *
         power;
}
#endif

// log₂ x with relative error below 4e-7, also near x = 1. x must be positive, finite and normal: NaN is not propagated.
template <class T, class = std::enable_if_t<!std::is_arithmetic_v<T>>>
GMMHM_INLINE T log2(const T& x) {
#ifdef __AVX512F__
  // x = m·2^exponent, where m is in one of 32 bins over [0.74, 1.48]. The centre of bin j has the bit pattern of 1.0f
  // plus (j - 16)·2¹⁸. The tables hold its rounded reciprocal and -log₂ of that rounded value.
  alignas(64) static constexpr float kReciprocals[32] = {
      1.3333334f, 1.3061224f, 1.28f,      1.254902f,   1.2307693f,  1.2075472f, 1.1851852f,  1.1636363f,
      1.1428572f, 1.122807f,  1.1034483f, 1.0847458f,  1.0666667f,  1.0491803f, 1.032258f,   1.0158731f,
      1.0f,       0.969697f,  0.9411765f, 0.9142857f,  0.8888889f,  0.8648649f, 0.84210527f, 0.82051283f,
      0.8f,       0.7804878f, 0.7619048f, 0.74418604f, 0.72727275f, 0.7111111f, 0.6956522f,  0.68085104f};
  alignas(64) static constexpr float kLogarithms[32] = {
      -0.41503754f, -0.38529012f, -0.35614377f, -0.3275747f,   -0.29956034f, -0.27207956f, -0.24511251f,  -0.21864024f,
      -0.19264515f, -0.16711f,    -0.142019f,   -0.117356956f, -0.09310948f, -0.06926258f, -0.045803647f, -0.02272016f,
      0.0f,         0.044394076f, 0.087462835f, 0.12928301f,   0.16992499f,  0.20945333f,  0.2479275f,    0.2854022f,
      0.32192808f,  0.35755205f,  0.39231738f,  0.42626476f,   0.4594316f,   0.49185306f,  0.52356195f,   0.5545889f};
  const auto offset = bit_cast_to_uint(x) - (0x3F800000u - (33u << 17)), exponent = offset & 0xFF800000u;
  const auto bin_indices = map_vectors([](UintVector bits) { return bits >> 18; }, offset);
  const auto gather = [&](const float* table_ptr) {
    return map_vectors([=](UintVector bin_index) { return lookup_table(table_ptr, bin_index); }, bin_indices);
  };
  // Explicit FMA: rounding the product would lose the low bits of f, and not every build contracts the expression.
  const auto multiply_minus_one = [](FloatVector m, FloatVector reciprocal) -> FloatVector {
    return _mm512_fmsub_ps(m, reciprocal, splat(1));
  };
  const T f = map_vectors(multiply_minus_one, bit_cast_to_float(bit_cast_to_uint(x) - exponent), gather(kReciprocals));
  const T scaled_exponent =
      map_vectors([](UintVector bits) { return convert_to_float(bit_cast<IntVector>(bits)); }, exponent);
  return f * evaluate_polynomial(f, 1.44269502f, -0.721413612f, 0.4809919f) +
         (scaled_exponent * 0x1p-23f + gather(kLogarithms));
#else
  constexpr uint32_t kSqrtHalf = 0x3F3504F3;
  const auto offset = bit_cast_to_uint(x) - kSqrtHalf;
  const T f = bit_cast_to_float((offset & 0x7FFFFFu) + kSqrtHalf) - 1.0f;  // x = (1 + f)·2^exponent
  const T exponent =
      map_vectors([](UintVector bits) { return convert_to_float(bit_cast<IntVector>(bits) >> 23); }, offset);
  return exponent + f * evaluate_polynomial(f, 1.4426949f, -0.721352816f, 0.480923235f, -0.360239625f, 0.287098706f,
                                            -0.248876885f, 0.234042302f, -0.145811513f);
#endif
}

// log₂(1 + x) with relative error below 2e-7 for x in [0, 1].
template <class T>
GMMHM_INLINE T compute_log2_one_plus(const T& x) {
  return x * evaluate_polynomial(x, 1.44269502f, -0.721340179f, 0.480692953f, -0.358408481f, 0.275641441f,
                                 -0.197119027f, 0.112856224f, -0.0425670668f, 0.00754918065f);
}

}  // namespace gmmhm::GMMHM_ISA

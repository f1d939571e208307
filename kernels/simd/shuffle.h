// Cross-lane and bit operations, each with an implementation per ISA.
#pragma once

#include <utility>

#include "kernels/simd/vec.h"

namespace gmmhm::GMMHM_ISA {

// Lane i of the result is lane Pattern::get_source_lane(i) of the concatenation of a and b.
template <class Pattern, class Vector, int... lanes>
GMMHM_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, lanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::get_source_lane(lanes)...);
#else
  return __builtin_shuffle(a, b, IntVector{Pattern::get_source_lane(lanes)...});
#endif
}

// Half of the lanes of a and half of those of b, in alternating groups of `stride`. `upper_half` selects the other
// halves.
template <int stride, bool upper_half>
struct InterleavePattern {
  static constexpr int get_source_lane(int lane) {
    const int operand_offset = lane & stride ? kLaneCount : 0;
    if (stride == 1) {
      return operand_offset + (lane & ~3) + 2 * upper_half + (lane >> 1 & 1);  // one instruction on every ISA
    }
    return operand_offset + (lane & ~stride) + stride * upper_half;
  }
};

template <int stride, bool upper_half, class Vector>
GMMHM_INLINE Vector interleave(Vector a, Vector b) {
  return shuffle<InterleavePattern<stride, upper_half>>(a, b, std::make_integer_sequence<int, kLaneCount>{});
}

// Lane i of the result is the horizontal sum of vectors_ptr[i]. Costs three operations per vector.
template <int count = kLaneCount>
GMMHM_INLINE FloatVector reduce_add_transposed(const FloatVector* vectors_ptr) {
  if constexpr (count == 1) {
    return *vectors_ptr;
  } else {
    constexpr int half = count / 2;
    const FloatVector a = reduce_add_transposed<half>(vectors_ptr), b = reduce_add_transposed<half>(vectors_ptr + half);
    return interleave<half, false>(a, b) + interleave<half, true>(a, b);
  }
}

GMMHM_INLINE UintVector xor3(UintVector a, UintVector b, UintVector c) {
#ifdef __AVX512F__
  return UintVector(
      _mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(c), 0x96));  // GCC's code for ^ adds moves
#else
  return a ^ (b ^ c);
#endif
}

// The high and low 32 bits of the 64-bit products x · factor.
GMMHM_INLINE void multiply_wide(UintVector x, uint32_t factor, UintVector& high, UintVector& low) {
#if defined(__AVX512F__)
  const __m512i factors = _mm512_set1_epi64(factor);
  const __m512i even_products = _mm512_mul_epu32(__m512i(x), factors);
  const __m512i odd_products = _mm512_mul_epu32(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_CDAB), factors);
  high = UintVector(_mm512_mask_shuffle_epi32(odd_products, 0x5555, even_products, _MM_PERM_CDAB));
  low = UintVector(_mm512_mask_shuffle_epi32(even_products, 0xAAAA, odd_products, _MM_PERM_CDAB));
#elif defined(__AVX2__)
  const __m256i factors = _mm256_set1_epi64x(factor);
  const __m256i even_products = _mm256_mul_epu32(__m256i(x), factors);
  const __m256i odd_products = _mm256_mul_epu32(_mm256_shuffle_epi32(__m256i(x), 0xB1), factors);
  high = UintVector(_mm256_blend_epi32(_mm256_shuffle_epi32(even_products, 0xB1), odd_products, 0xAA));
  low = x * factor;
#elif defined(__x86_64__)
  const __m128i factors = _mm_set1_epi64x(factor);
  const __m128 lower_products = __m128(_mm_mul_epu32(_mm_shuffle_epi32(__m128i(x), 0x50), factors));
  const __m128 upper_products = __m128(_mm_mul_epu32(_mm_shuffle_epi32(__m128i(x), 0xFA), factors));
  high = UintVector(_mm_shuffle_ps(lower_products, upper_products, 0xDD));
  low = UintVector(_mm_shuffle_ps(lower_products, upper_products, 0x88));
#elif defined(__aarch64__)
  const uint64x2_t lower_products = vmull_n_u32(vget_low_u32(x), factor), upper_products = vmull_high_n_u32(x, factor);
  high = vuzp2q_u32(vreinterpretq_u32_u64(lower_products), vreinterpretq_u32_u64(upper_products));
  low = x * factor;
#else
  for (int lane = 0; lane < kLaneCount; ++lane) high[lane] = uint64_t(x[lane]) * factor >> 32;
  low = x * factor;
#endif
}

// Reverses the 32 bits of each lane.
GMMHM_INLINE UintVector reverse_bits(UintVector x) {
#if defined(__AVX2__)
  const __m128i reversed_nibbles = _mm_setr_epi8(0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15);
  const __m128i reversed_byte_indices = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
#ifdef __AVX512F__
  const auto broadcast_table = [](__m128i table) { return UintVector(_mm512_broadcast_i32x4(table)); };
  const auto shuffle_bytes = [](UintVector table, UintVector indices) {
    return UintVector(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  };
#else
  const auto broadcast_table = [](__m128i table) { return UintVector(_mm256_broadcastsi128_si256(table)); };
  const auto shuffle_bytes = [](UintVector table, UintVector indices) {
    return UintVector(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  };
#endif
  x = shuffle_bytes(broadcast_table(reversed_nibbles) << 4, x & 0x0F0F0F0Fu) |
      shuffle_bytes(broadcast_table(reversed_nibbles), x >> 4 & 0x0F0F0F0Fu);
  return shuffle_bytes(x, broadcast_table(reversed_byte_indices));
#elif defined(__aarch64__)
  return vreinterpretq_u32_u8(vrev32q_u8(vrbitq_u8(vreinterpretq_u8_u32(x))));
#else
  x = (x & 0x55555555u) << 1 | (x >> 1 & 0x55555555u);
  x = (x & 0x33333333u) << 2 | (x >> 2 & 0x33333333u);
  x = (x & 0x0F0F0F0Fu) << 4 | (x >> 4 & 0x0F0F0F0Fu);
  x = (x & 0x00FF00FFu) << 8 | (x >> 8 & 0x00FF00FFu);
  return x << 16 | x >> 16;
#endif
}

}  // namespace gmmhm::GMMHM_ISA

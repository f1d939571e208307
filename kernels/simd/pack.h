// N vectors used as one value. Their instructions interleave, which hides instruction latency.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/simd/vec.h"

namespace gmmhm::GMMHM_ISA {

template <class Vector, int N>
struct VectorPack {
  Vector vectors[N];

  VectorPack() = default;
  template <class... Vectors, class = std::enable_if_t<sizeof...(Vectors) == N && (N > 1)>>
  GMMHM_INLINE VectorPack(const Vectors&... values) : vectors{values...} {}
  // A per-vector copy keeps the pack in registers. GCC would copy the whole struct through the stack.
  GMMHM_INLINE VectorPack(const VectorPack& other) { *this = other; }
  GMMHM_INLINE VectorPack& operator=(const VectorPack& other) {
    GMMHM_UNROLL
    for (int i = 0; i < N; ++i) vectors[i] = other.vectors[i];
    return *this;
  }

  GMMHM_INLINE Vector& operator[](int i) { return vectors[i]; }
  GMMHM_INLINE const Vector& operator[](int i) const { return vectors[i]; }
};

template <class T>
constexpr int kPackSize = 0;
template <class Vector, int N>
constexpr int kPackSize<VectorPack<Vector, N>> = N;

// x[i] if x is a VectorPack. Any other operand is broadcast.
template <class T>
GMMHM_INLINE auto get_vector(const T& x, [[maybe_unused]] int i) {
  if constexpr (kPackSize<T> > 0) {
    return x[i];
  } else {
    return x;
  }
}

// Applies `function` to corresponding vectors of `args`, or returns function(args…) if no argument is a VectorPack.
template <class Function, class... Args>
GMMHM_INLINE auto map_vectors(Function function, const Args&... args) {
  constexpr int pack_size = std::max({kPackSize<Args>...});
  if constexpr (pack_size == 0) {
    return function(args...);
  } else {
    VectorPack<decltype(function(get_vector(args, 0)...)), pack_size> result;
    GMMHM_UNROLL
    for (int i = 0; i < pack_size; ++i) result[i] = function(get_vector(args, i)...);
    return result;
  }
}

#define GMMHM_PACK_OPERATOR(op)                                                            \
  template <class A, class B, class = std::enable_if_t<(kPackSize<A> + kPackSize<B> > 0)>> \
  GMMHM_INLINE auto operator op(const A& a, const B& b) {                                  \
    return map_vectors([](auto x, auto y) { return x op y; }, a, b);                       \
  }
GMMHM_PACK_OPERATOR(+)
GMMHM_PACK_OPERATOR(-)
GMMHM_PACK_OPERATOR(*)
GMMHM_PACK_OPERATOR(/)
GMMHM_PACK_OPERATOR(&)
GMMHM_PACK_OPERATOR(|)
GMMHM_PACK_OPERATOR(^)
#undef GMMHM_PACK_OPERATOR

template <int N>
GMMHM_INLINE auto max(const VectorPack<FloatVector, N>& a, const VectorPack<FloatVector, N>& b) {
  return map_vectors([](FloatVector x, FloatVector y) { return max(x, y); }, a, b);
}

template <int N>
GMMHM_INLINE auto min(const VectorPack<FloatVector, N>& a, const VectorPack<FloatVector, N>& b) {
  return map_vectors([](FloatVector x, FloatVector y) { return min(x, y); }, a, b);
}

template <int N>
GMMHM_INLINE auto sqrt(const VectorPack<FloatVector, N>& a) {
  return map_vectors([](FloatVector x) { return sqrt(x); }, a);
}

// Bit casts between float32 and uint32 lanes, for a vector or a VectorPack.
template <class T>
GMMHM_INLINE auto bit_cast_to_uint(const T& a) {
  return map_vectors([](FloatVector x) { return bit_cast<UintVector>(x); }, a);
}

template <class T>
GMMHM_INLINE auto bit_cast_to_float(const T& a) {
  return map_vectors([](UintVector x) { return bit_cast<FloatVector>(x); }, a);
}

}  // namespace gmmhm::GMMHM_ISA

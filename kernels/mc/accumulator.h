// Per-row float64 accumulators over samples. Each scalar or array has its own scale factor 2^shift. A sample block has
// shift 0 unless its probabilities would underflow.
#pragma once

#include "kernels/mc/tile.h"

namespace gmmhm::GMMHM_ISA {

// 2^(a - b), and 1 for equal infinities.
inline double exp2_difference(double a, double b) { return a == b ? 1 : std::exp2(a - b); }

// Adds factor · x to kLaneCount doubles.
GMMHM_INLINE void add_widened(double* sums_ptr, double factor, FloatVector x) {
#ifdef __AVX512F__  // GCC spills the generic version to the stack
  _mm512_storeu_pd(sums_ptr, _mm512_cvtps_pd(_mm512_castps512_ps256(x)) * factor + _mm512_loadu_pd(sums_ptr));
  _mm512_storeu_pd(sums_ptr + 8,
                   _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)) * factor + _mm512_loadu_pd(sums_ptr + 8));
#else
  using DoubleVector = double __attribute__((vector_size(8 * kLaneCount), aligned(8), may_alias));
  *reinterpret_cast<DoubleVector*>(sums_ptr) += factor * __builtin_convertvector(x, DoubleVector);
#endif
}

// Represents values_ptr[i] · 2^shift for i in [0, size).
struct ScaledSums {
  double& shift;
  double* values_ptr;
  int64_t size;

  // Raises `shift` to `terms_shift` if that is larger, rescaling the sums. Returns the multiplier for the new terms.
  double rescale_for(double terms_shift) const {
    if (terms_shift <= shift) return exp2_difference(terms_shift, shift);
    if (shift != -kInfinity) {
      const double factor = std::exp2(shift - terms_shift);
      for (int64_t i = 0; i < size; ++i) values_ptr[i] *= factor;
    }
    shift = terms_shift;
    return 1;
  }

  template <class T>
  void add(double terms_shift, const T* terms_ptr, int stride = 1) const {
    const double factor = rescale_for(terms_shift);
    for (int64_t i = 0; i < size; ++i) values_ptr[i] += factor * terms_ptr[i * stride];
  }
};

// ln(a / b) and ln(1 + a / b) for ScaledSums of size 1.
inline double compute_log_ratio(const ScaledSums& a, const ScaledSums& b) {
  return (a.shift - b.shift) * kLn2 + std::log(*a.values_ptr / *b.values_ptr);
}

inline double compute_log1p_ratio(const ScaledSums& a, const ScaledSums& b) {
  if (a.shift - b.shift > 500) return compute_log_ratio(a, b);  // a / b may overflow, and the 1 is negligible
  return std::log1p(*a.values_ptr / *b.values_ptr * exp2_difference(a.shift, b.shift));
}

// An op's accumulator has `scalar_count` ScaledSums of size 1, then `array_count` of size `array_size`.
struct AccumulatorLayout {
  int64_t scalar_count, array_count, array_size;

  int64_t count_shifts() const { return scalar_count + array_count; }
  int64_t count_doubles() const { return count_shifts() + scalar_count + array_count * array_size; }
};

// A view of layout.count_doubles() doubles: the shifts, then the values.
class Accumulator {
 public:
  Accumulator(const AccumulatorLayout& layout, double* buffer_ptr)
      : layout_(layout), shifts_ptr_(buffer_ptr), values_ptr_(buffer_ptr + layout.count_shifts()) {}

  ScaledSums get_scalar(int64_t i) const { return {shifts_ptr_[i], values_ptr_ + i, 1}; }
  ScaledSums get_array(int64_t i) const {
    return {shifts_ptr_[layout_.scalar_count + i], values_ptr_ + layout_.scalar_count + i * layout_.array_size,
            layout_.array_size};
  }

  void clear() const {
    std::fill(shifts_ptr_, values_ptr_, -kInfinity);
    std::fill(values_ptr_, shifts_ptr_ + layout_.count_doubles(), 0.0);
  }

  // Not inlined, so rounding is identical at every call site.
  __attribute__((noinline)) void add(const Accumulator& other) const {
    for (int64_t i = 0; i < layout_.scalar_count; ++i) {
      get_scalar(i).add(other.get_scalar(i).shift, other.get_scalar(i).values_ptr);
    }
    for (int64_t i = 0; i < layout_.array_count; ++i) {
      get_array(i).add(other.get_array(i).shift, other.get_array(i).values_ptr);
    }
  }

 private:
  const AccumulatorLayout layout_;
  double *const shifts_ptr_, *const values_ptr_;
};

// Writes factor · moments_ptr[k · stride] as one entry's Jacobian, converting units: the logits were u / τ, and the
// noise was scaled by log₂e / τ.
inline void write_jacobian(const KernelArguments& args, const double* moments_ptr, int stride, double factor,
                           float* jacobian_ptr) {
  jacobian_ptr[0] = factor / args.temperature * moments_ptr[0];
  for (int64_t k = 1; k < 2 + args.rank; ++k) jacobian_ptr[k] = factor * kLn2 * moments_ptr[k * stride];
}

}  // namespace gmmhm::GMMHM_ISA

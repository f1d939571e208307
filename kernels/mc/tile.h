// The Monte Carlo kernels' unit of work: a tile of four vectors, with one sample per lane.
#pragma once

#include <limits>

#include "kernels/mc/monte_carlo.h"
#include "kernels/simd/math.h"
#include "kernels/simd/scratch_buffer.h"

namespace gmmhm::GMMHM_ISA {

using mc::KernelArguments;

// One Philox counter gives four samples, so lane l of vector j is sample 4·l + j of the tile.
using Tile = VectorPack<FloatVector, 4>;
constexpr int kSamplesPerTile = 4 * kLaneCount;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A sample block whose probabilities are all below kUnderflowThreshold is recomputed in log space. Above it, float32
// represents the logit to 2e-6, and terms that underflow are far below the sum's last bit.
constexpr float kUnderflowThresholdLog2 = -40;
constexpr float kUnderflowThreshold = 0x1p-40f;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The kernels use base-2 logits, u · log₂e / τ, so that 2^x is the only exponential.
inline double get_logit_scale(const KernelArguments& args) { return kLog2E / args.temperature; }

GMMHM_INLINE Tile splat_tile(float x) { return {splat(x), splat(x), splat(x), splat(x)}; }

GMMHM_INLINE FloatVector sum_tile(const Tile& x) { return (x[0] + x[1]) + (x[2] + x[3]); }

// initial + Σ_j a[j] · b[j], per lane.
GMMHM_INLINE FloatVector dot_tiles(const Tile& a, const Tile& b, FloatVector initial) {
  return a[3] * b[3] + (a[2] * b[2] + (a[1] * b[1] + (a[0] * b[0] + initial)));
}

// The tiles of one class block fill half of the registers. A class block loads the low-rank noise once.
constexpr int BLOCK_CLASSES = kRegisterCount / 8;

// The sample block of an op that holds one class block at a time. Every class reads the block's low-rank noise, so it
// must fit in the L1 cache.
inline int64_t choose_streaming_tiles_per_block(const KernelArguments& args) {
  return (32 << 10) / ((args.rank + 2 * BLOCK_CLASSES + 1) * sizeof(Tile));
}

// Calls body(n) with n, clamped to [kMin, kMax], as a compile-time constant.
template <int kMin, int kMax, class Body>
GMMHM_INLINE void dispatch_constant(int64_t n, Body body) {
  if constexpr (kMin < kMax) {
    if (n < kMax) return dispatch_constant<kMin, kMax - 1>(n, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// Calls body(n, first_class) for each class block of [0, class_count), with its size n as a compile-time constant.
template <class Body>
GMMHM_INLINE void for_each_class_block(int64_t class_count, Body body) {
  int64_t first_class = 0;
  for (; first_class + BLOCK_CLASSES <= class_count; first_class += BLOCK_CLASSES) {
    body(std::integral_constant<int, BLOCK_CLASSES>{}, first_class);
  }
  if (first_class < class_count) {
    dispatch_constant<1, BLOCK_CLASSES - 1>(class_count - first_class, [&](auto n) { body(n, first_class); });
  }
}

// A view of a sample block's noise, starting at some tile and class. The strides per tile are `rank` and
// `diag_noise_stride`.
struct NoiseView {
  const Tile *low_rank_ptr, *diag_noise_ptr;
  int64_t rank, diag_noise_stride;

  GMMHM_INLINE NoiseView slice_classes(int64_t c) const {
    return {low_rank_ptr, diag_noise_ptr + c, rank, diag_noise_stride};
  }
  GMMHM_INLINE NoiseView slice_tiles(int t) const {
    return {low_rank_ptr + t * rank, diag_noise_ptr + t * diag_noise_stride, rank, diag_noise_stride};
  }
};

// A view of a row's parameters, starting at some class. The bias is loc as a base-2 logit.
struct GaussianView {
  const float *bias_ptr, *diag_ptr, *factors_ptr;
  int64_t rank;

  // One class block from `entry` of [B, C], for the noise of its logits.
  static GMMHM_INLINE GaussianView create_without_bias(const KernelArguments& args, int64_t entry) {
    static constexpr float kZeroBias[BLOCK_CLASSES] = {};
    return {kZeroBias, args.diag_ptr + entry, args.factors_ptr + entry * args.rank, args.rank};
  }

  GMMHM_INLINE GaussianView slice_classes(int64_t c) const {
    return {bias_ptr + c, diag_ptr + c, factors_ptr + c * rank, rank};
  }
};

// bias + diag·ε_c + factors·ε_R, for N classes.
template <int N>
GMMHM_INLINE VectorPack<Tile, N> compute_logits(const GaussianView& gaussians, const NoiseView& noise_view) {
  VectorPack<Tile, N> u;
  GMMHM_UNROLL
  for (int i = 0; i < N; ++i) u[i] = noise_view.diag_noise_ptr[i] * gaussians.diag_ptr[i] + gaussians.bias_ptr[i];
  for (int64_t r = 0; r < noise_view.rank; ++r) {
    const Tile low_rank_noise =
        map_vectors([](FloatVector x) { return N > 1 ? keep_in_register(x) : x; }, noise_view.low_rank_ptr[r]);
    GMMHM_UNROLL
    for (int i = 0; i < N; ++i) u[i] = low_rank_noise * gaussians.factors_ptr[i * noise_view.rank + r] + u[i];
  }
  return u;
}

// One class's logit without its bias. In the far tail, adding the bias would round off the noise.
inline Tile compute_logit_without_bias(const GaussianView& gaussians, const NoiseView& noise_view) {
  const float zero = 0;
  return compute_logits<1>({&zero, gaussians.diag_ptr, gaussians.factors_ptr, gaussians.rank}, noise_view)[0];
}

// Sets the padding lanes to -inf, and returns the maximum.
inline float mask_and_find_max(Tile* exponents_ptr, const Tile* valid_mask_ptr, int tile_count) {
  Tile maxima = splat_tile(-kInfinity);
  for (int t = 0; t < tile_count; ++t) {
    exponents_ptr[t] =
        map_vectors([](FloatVector value, FloatVector is_valid) { return is_valid > 0 ? value : splat(-kInfinity); },
                    exponents_ptr[t], valid_mask_ptr[t]);
    maxima = max(maxima, exponents_ptr[t]);
  }
  return reduce_max(max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3])));
}

// Replaces each exponent x by 2^(x - max_exponent), or by 0 in padding lanes, and returns max_exponent.
inline float exponentiate_from_max(Tile* exponents_ptr, const Tile* valid_mask_ptr, int tile_count) {
  const float max_exponent = mask_and_find_max(exponents_ptr, valid_mask_ptr, tile_count);
  for (int t = 0; t < tile_count; ++t) exponents_ptr[t] = exp2(exponents_ptr[t] - max_exponent);
  return max_exponent;
}

}  // namespace gmmhm::GMMHM_ISA

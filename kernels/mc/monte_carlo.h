// Fused Monte Carlo ops over u = loc + diag ⊙ ε_C + factors @ ε_R. backends/interface.py specifies them.
//
// All arrays are contiguous. `jacobian_ptr` is [B, C, 2 + R], or null to skip computing the Jacobian.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"

namespace gmmhm::mc {

constexpr int kSobolBits = 30;
constexpr int64_t kMaxSamples = int64_t{1} << kSobolBits;

// The distribution of ε_C. With `none` it is 0 and is not drawn. ε_R is always normal.
enum class Distribution { normal, logistic, gumbel, none };

struct KernelArguments {
  int64_t batch_size, class_count, rank, sample_count;
  const float* loc_ptr;                 // [B, C]
  const float* diag_ptr;                // [B, C]
  const float* factors_ptr;             // [B, C, R]
  const int64_t* row_ids_ptr;           // [B]; null means 0..B-1
  const int32_t* sobol_directions_ptr;  // [at least count_channels(), kSobolBits]; null selects Philox sampling
  uint64_t seed;
  double temperature;
  bool shared_noise;
  Distribution distribution;
  int thread_count;

  bool has_diag_noise() const { return distribution != Distribution::none; }
  int64_t count_channels() const { return rank + (has_diag_noise() ? class_count : 0); }
};

enum class Reduction { none, sum, mean };

// `active_ptr` is [B] or null. The other arrays are [B, C].
template <Isa>
void log_softmax(const KernelArguments&, const bool* active_ptr, float* log_probs_ptr, float* residual_ptr);

template <Isa>
void log_softmax_backward(const KernelArguments&, const bool* active_ptr, const float* log_probs_ptr,
                          const float* residual_ptr, const float* upstream_ptr, float* jacobian_ptr);

// `target_ptr` is [B], and `weight_ptr` is [C] or null. Throws std::out_of_range for a target outside [0, C) other than
// ignore_index.
template <Isa>
void cross_entropy(const KernelArguments&, const int64_t* target_ptr, const float* weight_ptr, int64_t ignore_index,
                   Reduction, float* loss_ptr, float* jacobian_ptr);

template <Isa>
void sigmoid_logits(const KernelArguments&, float* logits_ptr, float* jacobian_ptr);

// `target_ptr` is [B, C], and `weight_ptr` is [B, C] or null.
template <Isa>
void binary_cross_entropy(const KernelArguments&, const float* target_ptr, const float* weight_ptr, Reduction,
                          float* loss_ptr, float* jacobian_ptr);

// `target_ptr` and `weight_ptr` are [B, C].
template <Isa>
void joint_binary_cross_entropy(const KernelArguments&, const float* target_ptr, const float* weight_ptr, Reduction,
                                float* loss_ptr, float* jacobian_ptr);

// A row is consecutive positions of `classes_per_position` classes, each with its own softmax. `masses_ptr` is [B, C].
template <Isa>
void joint_cross_entropy(const KernelArguments&, const float* masses_ptr, int64_t classes_per_position, Reduction,
                         float* loss_ptr, float* jacobian_ptr);

// `variance_ptr` is [B, C].
template <Isa>
void softmax_variance(const KernelArguments&, float* variance_ptr);

template <Isa>
void sigmoid_variance(const KernelArguments&, float* variance_ptr);

// Only generates the noise, which gives a lower bound on the ops' run time. Writes it to `noise_ptr` [B, R + C, S]
// unless that is null.
template <Isa>
void draw_noise(const KernelArguments&, float* noise_ptr);

// Vector-Jacobian product for a Jacobian of shape [entry_count, 2 + rank]. Each upstream gradient scales
// `entries_per_upstream` consecutive entries.
void apply_jacobian(const float* jacobian_ptr, const float* upstream_ptr, int64_t entry_count,
                    int64_t entries_per_upstream, int64_t rank, int thread_count, float* grad_loc_ptr,
                    float* grad_diag_ptr, float* grad_factors_ptr);

}  // namespace gmmhm::mc

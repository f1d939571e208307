// The link functions of joint_positions.cpp. A position is `class_count` consecutive entries of a row.
//
// A link has these methods:
//   double load_position(int64_t first_entry)
//     selects a position, and returns the part of its loss, in bits, that is the same for every sample
//   Tile evaluate<kGradient>(Tile* values_ptr, int64_t stride)
//     returns the base-2 log-likelihood without that part. values_ptr[c · stride] is the noise of class c's logit, and
//     with kGradient it is replaced by the derivative of the loss
#pragma once

#include "kernels/mc/joint.h"

namespace gmmhm::GMMHM_ISA {

// One binary label per position.
class SigmoidLink {
 public:
  static constexpr int64_t class_count = 1;

  SigmoidLink(const KernelArguments& args, const float* target_ptr, const float* weight_ptr)
      : loc_ptr_(args.loc_ptr), target_ptr_(target_ptr), weight_ptr_(weight_ptr), scale_(get_logit_scale(args)) {}

  GMMHM_INLINE double load_position(int64_t entry) {
    label_ = Label::create(loc_ptr_[entry], target_ptr_[entry], weight_ptr_[entry], scale_);
    return label_.compute_constant_loss();
  }

  template <bool kGradient>
  GMMHM_INLINE Tile evaluate(Tile* values_ptr, int64_t) const {
    Tile log_likelihood = splat_tile(0);
    const Tile derivative = label_.evaluate(*values_ptr, log_likelihood);
    if (kGradient) *values_ptr = derivative;
    return log_likelihood;
  }

 private:
  const float *const loc_ptr_, *const target_ptr_, *const weight_ptr_;
  const double scale_;
  Label label_{};
};

// A softmax per position. With masses m and M = Σ m, the loss is M · log Σ 2^u - Σ m · u, where u is the noise plus
// the bias, which is loc minus the position's maximum loc. A position whose masses are all 0 is not read.
class SoftmaxLink {
 public:
  const int64_t class_count;

  SoftmaxLink(const KernelArguments& args, const float* masses_ptr, int64_t class_count)
      : class_count(class_count),
        loc_ptr_(args.loc_ptr),
        masses_ptr_(masses_ptr),
        scale_(get_logit_scale(args)),
        biases_(class_count) {}

  GMMHM_INLINE double load_position(int64_t first_entry) {
    const float* loc_ptr = loc_ptr_ + first_entry;
    position_masses_ptr_ = masses_ptr_ + first_entry;
    float max_loc = loc_ptr[0], total_mass = 0, total_magnitude = 0;
    for (int64_t c = 0; c < class_count; ++c) {
      max_loc = std::max(max_loc, loc_ptr[c]);
      total_mass += position_masses_ptr_[c], total_magnitude += std::abs(position_masses_ptr_[c]);
    }
    total_mass_ = total_mass, is_ignored_ = total_magnitude == 0;
    if (is_ignored_) return 0;
    double constant_loss = 0;
    for (int64_t c = 0; c < class_count; ++c) {
      biases_[c] = std::max((loc_ptr[c] - max_loc) * scale_, -kMaxMargin);
      constant_loss -= double(position_masses_ptr_[c]) * biases_[c];
    }
    return constant_loss;
  }

  template <bool kGradient>
  GMMHM_INLINE Tile evaluate(Tile* values_ptr, int64_t stride) const {
    if (is_ignored_) {
      for (int64_t c = 0; kGradient && c < class_count; ++c) values_ptr[c * stride] = splat_tile(0);
      return splat_tile(0);
    }
    Tile maximum = splat_tile(-kInfinity), weighted_noise = splat_tile(0), total = splat_tile(0);
    for (int64_t c = 0; c < class_count; ++c) {
      const Tile noise = values_ptr[c * stride];
      weighted_noise = noise * position_masses_ptr_[c] + weighted_noise;
      maximum = max(maximum, values_ptr[c * stride] = noise + biases_[c]);
    }
    for (int64_t c = 0; c < class_count; ++c) {
      const Tile exponential = exp2(values_ptr[c * stride] - maximum);
      total = total + exponential;
      if (kGradient) values_ptr[c * stride] = exponential;
    }
    if (kGradient) {
      const Tile factor = total_mass_ / total;
      for (int64_t c = 0; c < class_count; ++c) {
        values_ptr[c * stride] = values_ptr[c * stride] * factor - position_masses_ptr_[c];
      }
    }
    return (weighted_noise - maximum * total_mass_) - log2(total) * total_mass_;
  }

 private:
  const float *const loc_ptr_, *const masses_ptr_, *position_masses_ptr_ = nullptr;
  const float scale_;
  ScratchBuffer<float> biases_;  // [class_count]
  float total_mass_ = 0;
  bool is_ignored_ = false;
};

}  // namespace gmmhm::GMMHM_ISA

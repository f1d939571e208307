// What the two implementations of the joint losses share: joint.cpp (one pass) and joint_positions.cpp (two passes).
#pragma once

#include "kernels/mc/tile.h"

namespace gmmhm::GMMHM_ISA {

constexpr float kMaxMargin = 1e30f;  // replaces an infinite difference of locs

// A binary label, mirrored so that its base-2 loc is not negative. For the mirrored noise v, its BCE in bits is
//   opposite_mass · margin + max(opposite_mass · v, (opposite_mass - 1) · v - margin) + log₂(1 + 2^-|margin + v|).
// The first term is the same for every sample. It is summed separately, so that a large loc does not round off v.
struct Label {
  float sign, margin;   // of loc
  float opposite_mass;  // the target's probability of the value that loc opposes
  float weight;

  // Branch-free, since the sign of loc is unpredictable. A NaN margin stays NaN.
  static GMMHM_INLINE Label create(float loc, float target, float weight, double logit_scale) {
    const float is_positive = loc > 0;
    return {2 * is_positive - 1, std::min(float(std::abs(loc) * logit_scale), kMaxMargin),
            is_positive + (1 - 2 * is_positive) * target, weight};
  }

  double compute_constant_loss() const { return weight == 0 ? 0 : double(weight) * opposite_mass * margin; }

  // Subtracts the weighted loss without its first term from `log_likelihood`, and returns its derivative.
  GMMHM_INLINE Tile evaluate(const Tile& logit_noise, Tile& log_likelihood) const {
    if (weight == 0) return splat_tile(0);
    const float mass = opposite_mass;
    const Tile v = logit_noise * sign, u = v + margin;
    const Tile odds = exp2(bit_cast_to_float(bit_cast_to_uint(u) | 0x80000000u));  // 2^-|u|
    const Tile bits = compute_log2_one_plus(odds) + max(v * mass, v * (mass - 1) - margin);
    log_likelihood = log_likelihood - bits * weight;
    const auto subtract_target = [=](FloatVector logit, FloatVector smaller_probability) {
      return logit < 0 ? smaller_probability + (mass - 1) : mass - smaller_probability;
    };
    return map_vectors(subtract_target, u, odds / (odds + 1.0f)) * (sign * weight);
  }
};

// Kahan's summation: the sum is total - compensation. float32 resolves a total of 1e5 to only 1e-2.
GMMHM_INLINE void add_compensated(Tile& total, Tile& compensation, const Tile& term) {
  const Tile previous = total, corrected = term - compensation;
  total = previous + corrected;
  compensation = (total - previous) - corrected;
}

// joint_binary_cross_entropy in two passes, which hold no value per label and sample.
void run_two_pass_binary_loss(const KernelArguments&, const float* target_ptr, const float* weight_ptr, mc::Reduction,
                              float* loss_ptr, float* jacobian_ptr);

}  // namespace gmmhm::GMMHM_ISA

#include "kernels/quadrature/quadrature.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/simd/math.h"
#include "kernels/simd/threads.h"

namespace gmmhm::GMMHM_ISA {
namespace {

// σ(x) ≈ Σ weight · Φ(x / scale): a least-squares fit to the reference's 20 nodes, within 5e-7 in value and
// derivatives.
constexpr int kNodeCount = 7;
constexpr double kScales[kNodeCount] = {0.78100774, 1.03589285, 1.36713165, 1.8155996,
                                        2.42169628, 3.22551138, 4.31639435};
constexpr float kWeights[kNodeCount] = {0.0088545f,  0.11034098f, 0.31364244f, 0.3535902f,
                                        0.17978623f, 0.03276526f, 0.00102039f};
constexpr double kMaxNodeVariance = kScales[kNodeCount - 1] * kScales[kNodeCount - 1];
constexpr float kInverseSqrt2Pi = 0.39894228f;  // 1 / √2π
constexpr int BLOCK_ENTRIES = 256;
constexpr int kMinBlocksPerThread = 2;

// Φ(−z) · exp(z² / 2) for z ≥ 0, a minimax fit within 4e-8 (relative).
GMMHM_INLINE FloatVector compute_scaled_normal_tail(FloatVector z) {
  const FloatVector t = 1.0f / (z + 4.0f);
  return t * evaluate_polynomial(1.0f - 8.0f * t, 0.755285119f, -0.607896381f, 0.387137907f, -0.186527296f,
                                 0.0603932242f, -0.00750917639f, -0.00347236743f, 0.00155857133f, 0.000127216657f,
                                 -0.000154550115f);
}

// p = min(E σ, 1 − E σ) and complement = 1 − p. The gradients are those of logit(E σ).
struct MeanSigmoid {
  FloatVector p, log_p, log_complement, grad_mean, grad_variance;
  FloatVector tail_sign;  // 1 where p = E σ, -1 where p = 1 − E σ, and 0 where mean = 0
};

// Follows the reference implementation. p is E σ at the mean −|m|. Under `tail_mask` it is a factor times P, where P is
// E σ at a shifted mean; elsewhere p = P.
GMMHM_INLINE MeanSigmoid compute_mean_sigmoid(FloatVector mean, FloatVector variance) {
  const FloatVector zero{}, one = splat(1), abs_mean = abs(mean);
  const IntVector tail_mask = abs_mean > 0.5f * variance, positive_mask = abs_mean > variance;  // P's mean is positive
  const FloatVector abs_shifted_mean = min(splat(1e18f), tail_mask ? abs(abs_mean - variance) : abs_mean);

  // Each node's exp(−z² / 2) is divided by that of the widest node, 2^exponent, so the sums cannot underflow.
  const FloatVector exponent_scale = float(-kLog2E / 2) / (variance + float(kMaxNodeVariance)),
                    exponent = abs_shifted_mean * exponent_scale * abs_shifted_mean;
  FloatVector tail_sum{}, density_sum{}, gradient_sum{};
#pragma GCC unroll 7
  for (int j = 0; j < kNodeCount; ++j) {
    const double node_variance = kScales[j] * kScales[j];
    const FloatVector inverse_std = 1.0f / sqrt(variance + float(node_variance)), z = abs_shifted_mean * inverse_std;
    const FloatVector node_weight =
        kWeights[j] * exp2(z * z * exponent_scale * float(kMaxNodeVariance - node_variance));
    tail_sum += node_weight * compute_scaled_normal_tail(z);
    density_sum += node_weight * inverse_std;
    gradient_sum += node_weight * inverse_std * inverse_std * z;
  }

  const FloatVector tail_scale = positive_mask ? exp2(exponent) : one;
  const FloatVector scaled_probability = positive_mask ? 1.0f - tail_scale * tail_sum : tail_sum,
                    normaliser = kInverseSqrt2Pi * tail_scale / scaled_probability;
  const FloatVector log2_p = log2(scaled_probability) + (positive_mask ? zero : exponent) +
                             (tail_mask ? (0.5f * variance - abs_mean) * float(kLog2E) : zero);
  const FloatVector grad_mean = density_sum * normaliser,
                    grad_variance = (positive_mask ? -gradient_sum : gradient_sum) *
                                    (0.5f * normaliser);  // both are gradients of log P

  const FloatVector p = exp2(log2_p), complement = 1.0f - p, inverse_complement = 1.0f / complement;
  const FloatVector tail_sign = mean > 0.0f ? -one : mean < 0.0f ? one : zero;
  return {p,
          log2_p * float(kLn2),
          log2(complement) * float(kLn2) +
              ((1.0f - complement) - p) * inverse_complement,  // corrects the rounding of 1 − p
          (tail_mask ? 1.0f - grad_mean : grad_mean) * inverse_complement,
          tail_sign * (grad_variance + (tail_mask ? 0.5f - grad_mean : zero)) * inverse_complement,
          tail_sign};
}

struct EntryOutput {
  FloatVector value, grad_logit;
};

GMMHM_INLINE EntryOutput compute_output(const quadrature::KernelArguments& args, const MeanSigmoid& mean_sigmoid,
                                        int64_t entry, int lane_count) {
  if (!args.target_ptr) return {mean_sigmoid.tail_sign * (mean_sigmoid.log_p - mean_sigmoid.log_complement), splat(1)};
  const FloatVector y = load(args.target_ptr + entry, lane_count);
  const FloatVector weight =
      args.reduction_scale * (args.weight_ptr ? load(args.weight_ptr + entry, lane_count) : splat(1));
  const IntVector complement_mask = mean_sigmoid.tail_sign < 0.0f;
  const FloatVector p_coefficient = complement_mask ? 1.0f - y : y,
                    complement_coefficient = complement_mask ? y : 1.0f - y;
  const FloatVector loss =
      -weight * (p_coefficient * mean_sigmoid.log_p + complement_coefficient * mean_sigmoid.log_complement);
  return {weight == 0.0f ? FloatVector{} : loss,
          weight * (complement_mask ? p_coefficient - mean_sigmoid.p : mean_sigmoid.p - p_coefficient)};
}

float process_block(const quadrature::KernelArguments& args, int64_t first_entry, int block_size) {
  const int64_t rank = args.rank;
  const float *diag_ptr = args.diag_ptr + first_entry, *factors_ptr = args.factors_ptr + first_entry * rank;
  const float inverse_temperature = 1 / args.temperature;
  float variance[BLOCK_ENTRIES], grad_loc[BLOCK_ENTRIES], grad_noise_scale[BLOCK_ENTRIES];
  for (int i = 0; i < block_size; ++i) {
    float sum = diag_ptr[i] * diag_ptr[i];
    for (int64_t r = 0; r < rank; ++r) sum += factors_ptr[i * rank + r] * factors_ptr[i * rank + r];
    variance[i] = sum * inverse_temperature * inverse_temperature;
  }

  FloatVector total{};
  for (int i = 0; i < block_size; i += kLaneCount) {
    const int lane_count = std::min(kLaneCount, block_size - i);
    const MeanSigmoid mean_sigmoid = compute_mean_sigmoid(
        load(args.loc_ptr + first_entry + i, lane_count) * inverse_temperature, load(variance + i, lane_count));
    const auto [value, grad_logit] = compute_output(args, mean_sigmoid, first_entry + i, lane_count);
    if (args.values_ptr) store(args.values_ptr + first_entry + i, value, lane_count);
    total += make_lane_indices() < lane_count ? value : FloatVector{};
    store(grad_loc + i, grad_logit * mean_sigmoid.grad_mean * inverse_temperature);
    store(grad_noise_scale + i,
          grad_logit * mean_sigmoid.grad_variance * (2 * inverse_temperature) * inverse_temperature);
  }

  for (int i = 0; args.jacobian_ptr && i < block_size; ++i) {
    float* jacobian_row_ptr = args.jacobian_ptr + (first_entry + i) * (2 + rank);
    if (args.weight_ptr && args.weight_ptr[first_entry + i] == 0) {
      std::fill_n(jacobian_row_ptr, 2 + rank, 0.0f);
      continue;
    }
    jacobian_row_ptr[0] = grad_loc[i];
    jacobian_row_ptr[1] = grad_noise_scale[i] * diag_ptr[i];
    for (int64_t r = 0; r < rank; r += kLaneCount) {
      const int lane_count = std::min<int64_t>(kLaneCount, rank - r);
      store(jacobian_row_ptr + 2 + r, grad_noise_scale[i] * load(factors_ptr + i * rank + r, lane_count), lane_count);
    }
  }
  return reduce_add(total);
}

}  // namespace
}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::quadrature {

template <Isa>
double run_quadrature(const KernelArguments& args, int thread_count) {
  using namespace GMMHM_ISA;
  const int64_t block_count = (args.entry_count + BLOCK_ENTRIES - 1) / BLOCK_ENTRIES;
  std::vector<float> block_sums(block_count);
  run_parallel(std::clamp<int64_t>(block_count / kMinBlocksPerThread, 1, thread_count),
               [&](int thread_index, int team_size) {
                 for (int64_t block_index = block_count * thread_index / team_size;
                      block_index < block_count * (thread_index + 1) / team_size; ++block_index) {
                   block_sums[block_index] =
                       process_block(args, block_index * BLOCK_ENTRIES,
                                     std::min<int64_t>(BLOCK_ENTRIES, args.entry_count - block_index * BLOCK_ENTRIES));
                 }
               });
  return std::accumulate(block_sums.begin(), block_sums.end(), 0.0);
}

template double run_quadrature<kIsa>(const KernelArguments&, int);

}  // namespace gmmhm::quadrature

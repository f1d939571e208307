// The EM loop and its arithmetic, shared by the CPU and CUDA kernels. gmmhm_fast/reference/gmm.py is the specification.
//
// A ThreadGroup is the set of threads that fit one group of losses, given by its members `losses_ptr` and `loss_count`.
// Each thread calls `fit_group`. They synchronise only in
//
//   SufficientStatistics<float> ThreadGroup::run_e_step(const ScoreModel&)
//
// which reduces `accumulate_statistics` over the losses and returns bit-identical sums to every thread, so control flow
// is uniform.
//
// All arithmetic is float32. Moments are centred on each component's mean, and a mean is stored as the sum of two
// floats, so a component at 1000 ± 0.001 is as accurate as one at 0 ± 1.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/em/fit_loss_gmm.h"

#ifdef __CUDACC__
#define GMMHM_EM_INLINE __device__ __forceinline__
#else
#define GMMHM_EM_INLINE inline __attribute__((always_inline))
#endif

namespace gmmhm::em {

enum FitStatus : int32_t { kConverged, kMaxIter, kTooFew, kConstant, kNotFinite };

constexpr int kMinLossCount = 4;
constexpr float kMaxMeanSquare = 1e24f;
constexpr float kMinVariance = 1e-30f;
constexpr float kMinMass = 10 * 0x1p-52f;
constexpr float kInitialMeanOffset = 0.9f;
constexpr float kLogLikelihoodResolution = 5e-7f;  // relative

struct Gaussian {
  float weight;
  float mean, mean_residual;  // the mean rounded to float32, and its rounding error
  float variance;
};

struct Mixture {
  Gaussian components[2];
};

// score = log₂(weight · density) = log_peak − (scale · (x − mean) + shift)², up to a constant.
struct alignas(16) ComponentScore {
  float mean, scale, shift, log_peak;
};

struct ScoreModel {
  ComponentScore components[2];
};

// Σr, Σr·d and Σr·d² of each component, for posteriors r and d = x − mean, then the log₂-likelihood.
enum TermIndex { kMass = 0, kFirstMoment = 2, kSecondMoment = 4, kLogLikelihood = 6, kTermCount };

template <class Value>
struct SufficientStatistics {
  Value terms[kTermCount];
};

template <class Value>
struct PosteriorPair {
  Value values[2];
};

// The E-step has three stages, on a float or a vector: `compare_scores`, the backend's odds_ratio = 2^−|log_odds|, and
// `accumulate_statistics`. The log₂-likelihood of x is max_score + log₂(1 + odds_ratio), which the backend adds to
// terms[kLogLikelihood].
template <class Value>
struct ScoreComparison {
  Value log_odds;  // score of component 0 minus score of component 1
  Value max_score;
};

template <class Value>
GMMHM_EM_INLINE ScoreComparison<Value> compare_scores(const ScoreModel& model, Value x) {
  Value score[2];
  for (int k = 0; k < 2; ++k) {
    const Value standardised = (x - model.components[k].mean) * model.components[k].scale + model.components[k].shift;
    score[k] = model.components[k].log_peak - standardised * standardised;
  }
  return {score[0] - score[1], score[0] > score[1] ? score[0] : score[1]};
}

// The smaller posterior is not computed as 1 − larger, because an outlier's d² would amplify that rounding error. The
// two sum to `total`, which is 0 in masked lanes.
template <class Value, class Total = float>
GMMHM_EM_INLINE PosteriorPair<Value> compute_posteriors(Value log_odds, Value odds_ratio, Total total = 1.0f) {
  const Value larger = total / (1.0f + odds_ratio), smaller = odds_ratio * larger;
  return {{log_odds > 0.0f ? larger : smaller, log_odds > 0.0f ? smaller : larger}};
}

template <class Value>
GMMHM_EM_INLINE void accumulate_statistics(SufficientStatistics<Value>& sums, const ScoreModel& model, Value x,
                                           PosteriorPair<Value> posterior) {
  for (int k = 0; k < 2; ++k) {
    const Value deviation = x - model.components[k].mean, moment = posterior.values[k] * deviation;
    sums.terms[kMass + k] += posterior.values[k];
    sums.terms[kFirstMoment + k] += moment;
    sums.terms[kSecondMoment + k] += moment * deviation;
  }
}

GMMHM_EM_INLINE float clamp_min(float x, float minimum) { return x < minimum ? minimum : x; }  // propagates NaN

GMMHM_EM_INLINE Gaussian make_gaussian(float weight, float mean, float mean_residual, float variance) {
  const float rounded_mean = mean + mean_residual;
  return {weight, rounded_mean, mean_residual - (rounded_mean - mean), clamp_min(variance, kMinVariance)};
}

GMMHM_EM_INLINE float subtract_means(const Gaussian& a, const Gaussian& b) {
  return (a.mean - b.mean) + (a.mean_residual - b.mean_residual);
}

GMMHM_EM_INLINE ScoreModel make_score_model(const Mixture& mixture) {
  ScoreModel model;
  for (int k = 0; k < 2; ++k) {
    const Gaussian& component = mixture.components[k];
    const float scale = sqrtf(0.72134752f / component.variance);  // log₂(e) / 2
    model.components[k] = {component.mean, scale, -component.mean_residual * scale, log2f(component.weight * scale)};
  }
  return model;
}

// Runs one E-step under `model` and one M-step into `updated`. Returns the mean log-likelihood of `model`, up to a
// constant.
//
// variance = Σr·d²/Σr − mean_update². An update of over 8 standard deviations would cancel 6 bits or more, so the same
// posteriors are then summed again about the new means. That is rare, and two retries suffice.
template <class ThreadGroup>
GMMHM_EM_INLINE float run_em_step(ThreadGroup& thread_group, ScoreModel model, float reg_covar, float min_mass,
                                  Mixture& updated) {
  for (int retry_count = 0;; ++retry_count) {
    const SufficientStatistics<float> sums = thread_group.run_e_step(model);
    const float total_mass = sums.terms[kMass] + sums.terms[kMass + 1] + 2 * min_mass;
    bool has_cancellation = false;
    for (int k = 0; k < 2; ++k) {
      ComponentScore& score = model.components[k];
      const float mass = sums.terms[kMass + k], first_moment = sums.terms[kFirstMoment + k],
                  inverse_mass = 1 / (mass + min_mass);
      const float mean_update = (first_moment - score.mean * min_mass) * inverse_mass;
      const float mean_square = sums.terms[kSecondMoment + k] * inverse_mass;
      const float variance =
          clamp_min(mean_square - mean_update * (2 * first_moment - mean_update * mass) * inverse_mass, 0) + reg_covar;
      updated.components[k] = make_gaussian((mass + min_mass) / total_mass, score.mean, mean_update, variance);
      has_cancellation |= mean_square > 64 * updated.components[k].variance;
      score.shift += score.scale * (updated.components[k].mean - score.mean);
      score.mean = updated.components[k].mean;
    }
    if (!has_cancellation || retry_count == 2) {
      return 0.69314718f * sums.terms[kLogLikelihood] / float(thread_group.loss_count);
    }
  }
}

// The group's mean and variance, from one EM step under a model whose posteriors are all ½.
template <class ThreadGroup>
GMMHM_EM_INLINE Gaussian compute_group_moments(ThreadGroup& thread_group) {
  if (thread_group.loss_count == 0) return {};
  const ComponentScore constant_score = {thread_group.losses_ptr[0], 0, 0, 0};
  Mixture equal_split;
  run_em_step(thread_group, {{constant_score, constant_score}}, 0, 0, equal_split);
  return equal_split.components[0];
}

GMMHM_EM_INLINE Mixture initialise_mixture(const KernelArguments& args, int64_t group_index,
                                           const Gaussian& group_moments) {
  const float mean_offset = kInitialMeanOffset * sqrtf(group_moments.variance);
  const float variance = (1 - kInitialMeanOffset * kInitialMeanOffset) * group_moments.variance + args.reg_covar;
  const int64_t field_stride = 2 * int64_t(args.n_groups);
  Mixture mixture;
  for (int k = 0; k < 2; ++k) {
    if (args.init_ptr) {
      const float* init_ptr = args.init_ptr + 2 * group_index + k;
      mixture.components[k] = {init_ptr[0], init_ptr[field_stride], 0, init_ptr[2 * field_stride]};
    } else {
      mixture.components[k] = make_gaussian(0.5f, group_moments.mean,
                                            group_moments.mean_residual + (k ? mean_offset : -mean_offset), variance);
    }
  }
  return mixture;
}

// Upper bound on a small step's gain in mean log-likelihood: twice the divergence between the two mixtures, to second
// order. The actual gain is at least half of the bound. It stays accurate where a difference of float32 log-likelihoods
// does not.
GMMHM_EM_INLINE float bound_likelihood_gain(const Mixture& before, const Mixture& after) {
  float gain = 0;
  for (int k = 0; k < 2; ++k) {
    const Gaussian &a = before.components[k], &b = after.components[k];
    const float weight_change = 1 - a.weight / b.weight, mean_change = subtract_means(a, b),
                variance_change = 1 - a.variance / b.variance;
    gain += b.weight * (weight_change * weight_change + mean_change * mean_change / b.variance +
                        variance_change * variance_change / 2);
  }
  return gain;
}

struct GroupFit {
  Mixture mixture;
  ScoreModel model;  // component 0's posterior is clean_prob, also for a group that was not fitted
  int32_t n_iter;
  FitStatus status;
};

GMMHM_EM_INLINE GroupFit make_non_finite_fit() {
  const Gaussian component = {NAN, NAN, NAN, NAN};
  const ComponentScore score = {NAN, NAN, NAN, NAN};
  return {{{component, component}}, {{score, score}}, 0, kNotFinite};
}

GMMHM_EM_INLINE GroupFit make_all_clean_fit(float mean, float reg_covar, FitStatus status) {
  return {{{make_gaussian(1, mean, 0, reg_covar), make_gaussian(0, mean, 0, reg_covar)}},
          {{{0, 0, 0, 0}, {0, 0, 0, -1000}}},
          0,
          status};
}

template <class ThreadGroup>
GMMHM_EM_INLINE GroupFit fit_group(ThreadGroup& thread_group, const KernelArguments& args, int64_t group_index) {
  const Gaussian group_moments = compute_group_moments(thread_group);
  if (!(group_moments.mean * group_moments.mean + group_moments.variance <= kMaxMeanSquare)) {
    return make_non_finite_fit();
  }
  if (thread_group.loss_count < kMinLossCount) return make_all_clean_fit(group_moments.mean, args.reg_covar, kTooFew);
  if (group_moments.variance <= kMinVariance) return make_all_clean_fit(group_moments.mean, args.reg_covar, kConstant);

  Mixture mixture = initialise_mixture(args, group_index, group_moments);
  FitStatus status = kMaxIter;
  int32_t n_iter = 0;
  for (float previous_log_likelihood = -INFINITY; n_iter < args.max_iter && status == kMaxIter; ++n_iter) {
    const Mixture before = mixture;
    const float log_likelihood = run_em_step(thread_group, make_score_model(before), args.reg_covar, kMinMass, mixture);
    const float change = fabsf(log_likelihood - previous_log_likelihood);
    if (change < args.tol) {
      const bool above_resolution = change > kLogLikelihoodResolution * (1 + fabsf(log_likelihood));
      if (above_resolution || bound_likelihood_gain(before, mixture) < args.tol) status = kConverged;
    }
    previous_log_likelihood = log_likelihood;
  }

  const Gaussian a = mixture.components[0], b = mixture.components[1];
  const float mean_difference = subtract_means(a, b);
  if (mean_difference > 0) mixture = {{b, a}};
  const ScoreModel model = make_score_model(mixture);
  const bool is_finite = fabsf(mean_difference) < INFINITY && model.components[0].log_peak < INFINITY &&
                         model.components[1].log_peak < INFINITY;
  return is_finite ? GroupFit{mixture, model, n_iter, status} : make_non_finite_fit();
}

// Call from one thread of the ThreadGroup.
GMMHM_EM_INLINE void store_fit(const KernelArguments& args, int64_t group_index, const GroupFit& fit) {
  for (int k = 0; k < 2; ++k) {
    args.weights_ptr[2 * group_index + k] = fit.mixture.components[k].weight;
    args.means_ptr[2 * group_index + k] = fit.mixture.components[k].mean;
    args.variances_ptr[2 * group_index + k] = fit.mixture.components[k].variance;
  }
  args.n_iter_ptr[group_index] = fit.n_iter;
  args.status_ptr[group_index] = fit.status;
}

}  // namespace gmmhm::em

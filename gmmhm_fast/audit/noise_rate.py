"""Error probabilities, noise rates with intervals, and the transition matrix: from a noise model and any verdicts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse, special

from gmmhm_fast.artifacts.noise_estimate import NoiseEstimate, RateEstimate, Transition
from gmmhm_fast.audit.noise_models.base import Z_95, NoiseFit, get_strata
from gmmhm_fast.audit.signals.base import AuditInputs, SampleVerdicts

# No model is exact, so the profile interval is widened by a fraction of the rate, a fraction of the predictions'
# impurity, where hard images and wrong labels are confounded, and the effect of a common error in all log-odds.
RATE_FRACTION, IMPURITY_FRACTION, LOG_ODDS_ERROR, GROUP_LOG_ODDS_ERROR = 0.06, 0.15, 0.7, 1.3
UPWARD_FACTOR = 2  # of the log-odds error: the wrong labels that the features predict are invisible
SHIFTS = np.linspace(-12, 12, 481)  # of all log-odds in a stratum
PRIOR_DEGREES_OF_FREEDOM = 3  # heavy tails, so that verdicts override a model that is far off
QUANTILE_COUNT = 2000
MIN_TRANSITION_PROBABILITY, MAX_TRANSITIONS_PER_ROW = 1e-3, 20
ADVICE = (
    "The labels are predicted too weakly to separate wrong ones from hard images. Review the random sample to "
    "measure the rate, or try a stronger backbone, a larger image size, or training the whole network."
)


class _Posterior(NamedTuple):
    """Per label: the probability that it is wrong, and its mean contributions to the two half-widths of an interval."""

    probability: np.ndarray
    below: np.ndarray  # of the profile interval
    above: np.ndarray
    impurity: np.ndarray

    def estimate_rates(self, groups: np.ndarray, group_count: int, log_odds_error: float) -> np.ndarray:
        """Return the value, the low and the high bound of each group, [G, 3]."""
        sizes = np.bincount(groups, minlength=group_count).clip(1)
        variances = self.probability * (1 - self.probability)
        rate, below, above, impurity, variance = (
            np.bincount(groups, values, group_count) / sizes for values in (*self, variances)
        )
        squares = (RATE_FRACTION * rate) ** 2 + (IMPURITY_FRACTION * impurity) ** 2 + Z_95**2 * variance / sizes
        low = rate - np.sqrt(squares + below.clip(0) ** 2 + (log_odds_error * variance) ** 2)
        high = rate + np.sqrt(squares + above.clip(0) ** 2 + (UPWARD_FACTOR * log_odds_error * variance) ** 2)
        # The rate is a count of labels, so less than one wrong label means none.
        return np.stack([rate, low * (low * sizes >= 1), high], axis=1).clip(0, 1)

    def select_labels(self, mask: np.ndarray) -> "_Posterior":
        return _Posterior(*(values[mask] for values in self))


def estimate_noise(inputs: AuditInputs, fit: NoiseFit) -> tuple[np.ndarray, NoiseEstimate]:
    """Return each label's error probability, which is NaN where `fit` cannot tell, and the estimate."""
    labels, probability = inputs.labels.numpy(), fit.log_odds.sigmoid().numpy()
    bounds = probability - fit.low_probability.numpy(), fit.high_probability.numpy() - probability
    posterior = _Posterior(probability, *bounds, fit.impurity.numpy())
    known_mask = fit.is_identified.numpy() & (labels >= 0)
    # A finding that cannot be told may have no noise, or twice the noise that the other findings suggest.
    posterior.below[~known_mask] = posterior.above[~known_mask] = probability[~known_mask]
    masks = [mask.numpy() for mask in get_strata(inputs.labels)]
    is_identified = fit.is_mostly_identified
    known_mask &= is_identified

    prior_rates = [
        RateEstimate(
            *posterior.select_labels(mask).estimate_rates(np.zeros(mask.sum(), int), 1, LOG_ODDS_ERROR)[0].tolist()
        )
        if is_identified and mask.any()
        else None
        for mask in masks
    ]
    log_odds = fit.log_odds.numpy()
    estimate = NoiseEstimate(None, [], [], "" if is_identified else ADVICE, 0, prior_rates, inputs.max_noise_rate)
    estimate, shifts = apply_samples(estimate, log_odds, masks, inputs.samples or [None] * len(masks))
    for mask, shift in zip(masks, shifts, strict=True):
        if shift:
            probability[mask] = special.expit(log_odds[mask] + shift)

    group_count = inputs.task.count_groups(inputs.class_count)
    groups = inputs.task.assign_groups(inputs.labels).numpy()[known_mask]
    values = posterior.select_labels(known_mask).estimate_rates(groups, group_count, GROUP_LOG_ODDS_ERROR).tolist()
    sizes = np.bincount(groups, minlength=group_count)
    estimate = estimate._replace(
        group_rates=[RateEstimate(*row) if size else None for row, size in zip(values, sizes, strict=True)],
        transitions=_estimate_transitions(fit, groups, probability, known_mask, group_count),
    )
    return np.where(known_mask, probability, np.nan), estimate


def apply_samples(
    estimate: NoiseEstimate, log_odds: np.ndarray, masks: Sequence[np.ndarray], samples: Sequence[SampleVerdicts | None]
) -> tuple[NoiseEstimate, list[float]]:
    """Set `estimate.rate` from its `prior_rates` and `samples`. Also return each stratum's shift of `log_odds`."""
    rates, shifts, sizes = [], [], [int(mask.sum()) for mask in masks]
    for prior, mask, sample in zip(estimate.prior_rates, masks, samples, strict=True):
        rate, shift = None if prior is None else np.array(prior), 0.0
        if rate is None:
            rate = sample and _estimate_from_sample(sample)
        elif mask.any() and (sample or rate[2] > estimate.max_rate):
            rate, shift = _update_rate(rate, log_odds, mask, sample, estimate.max_rate)
        rates.append(rate if mask.any() else np.zeros(3))
        shifts.append(shift)
    if any(rate is None for rate in rates) or not any(sizes):
        return estimate._replace(rate=None, sample_count=0), shifts
    sample_count = sum(int(np.isfinite(sample.errors).sum()) for sample in samples if sample)
    overall_rate = RateEstimate(*np.average(np.array(rates), 0, sizes).tolist())
    return estimate._replace(rate=overall_rate, sample_count=sample_count), shifts


def _estimate_from_sample(sample: SampleVerdicts) -> np.ndarray:
    """Return the value and the Clopper–Pearson bounds [3]. A label without a decision counts against each bound."""
    wrong_count, correct_count, size = (sample.errors == 1).sum(), (sample.errors == 0).sum(), len(sample.errors)
    low, correct_low = (
        special.betaincinv(count, size - count + 1, 0.025) if count else 0 for count in (wrong_count, correct_count)
    )
    return np.array([wrong_count / (wrong_count + correct_count), low, 1 - correct_low])


def _update_rate(
    rate: np.ndarray, log_odds: np.ndarray, mask: np.ndarray, sample: SampleVerdicts | None, max_rate: float
) -> tuple[np.ndarray, float]:
    """Return the posterior of `rate` [3], and the shift of the log-odds under `mask` that gives its value.

    The model's interval is the prior. The likelihood of the verdicts is conditional on their labels' log-odds, so that
    a sample with more suspect labels than usual does not raise the estimate.
    """
    quantiles = np.quantile(log_odds[mask], (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
    rates = special.expit(quantiles + SHIFTS[:, None]).mean(axis=1)
    value, low, high = rate
    widths = np.where(rates < value, value - low, high - value).clip(1e-4) / Z_95
    with np.errstate(divide="ignore"):
        log_prior = np.log(np.gradient(rates) / widths)
    log_prior -= (
        (PRIOR_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(((rates - value) / widths) ** 2 / PRIOR_DEGREES_OF_FREEDOM)
    )
    log_prior[rates > max(max_rate, rates[0])] = -np.inf
    sample = sample or SampleVerdicts(np.zeros(0, int), np.zeros(0))
    shifted = log_odds.ravel()[sample.indices].clip(-8, 8) + SHIFTS[:, None]

    def find_quantile(level: float, undecided: float) -> float:
        errors = np.nan_to_num(sample.errors, nan=undecided)
        log_likelihood = special.log_expit(shifted * (2 * errors - 1)) * (errors != 0.5)
        return float(np.interp(level, special.softmax(log_prior + log_likelihood.sum(axis=1)).cumsum(), SHIFTS))

    shifts = find_quantile(0.5, 0.5), find_quantile(0.025, 0), find_quantile(0.975, 1)
    result = np.interp(shifts, SHIFTS, rates)
    if low == 0 and not (sample.errors == 1).any():
        result[1] = 0
    return result, shifts[0]


def _estimate_transitions(
    fit: NoiseFit, groups: np.ndarray, probability: np.ndarray, mask: np.ndarray, group_count: int
) -> Sequence[Transition]:
    """Normalize the expected counts of (true, given) pairs. `groups` are those of the labels under `mask`."""
    alternatives, weights = (values[torch.from_numpy(mask)].numpy() for values in fit[-2:])
    if not weights.any():
        return []
    true_groups = np.column_stack([groups, alternatives if mask.ndim == 1 else groups ^ 1])
    counts = np.column_stack([1 - probability[mask], probability[mask][:, None] * weights])
    coordinates = true_groups.ravel(), groups.repeat(true_groups.shape[1])
    matrix = sparse.csr_array((counts.ravel().astype(float), coordinates), (group_count, group_count))
    transitions = []
    for group in np.unique(groups).tolist():
        row = slice(*matrix.indptr[group : group + 2])
        values, columns = matrix.data[row] / max(matrix.data[row].sum(), 1e-30), matrix.indices[row]
        largest = np.sort(np.argsort(-values)[:MAX_TRANSITIONS_PER_ROW])
        largest = largest[values[largest] >= MIN_TRANSITION_PROBABILITY]
        transitions += [Transition(group, int(columns[index]), float(values[index])) for index in largest]
    return transitions

"""Flags and the ranking, from error probabilities."""

import math

import numpy as np

# With few wrong labels, the expected F1 alone would flag on negligible evidence. These are two estimated noise
# rates, and the minimum error probabilities of a flag to interpolate.
MIN_ERROR_PROBABILITIES = (0.07, 0.14), (0.4, 0.2)
# If the interval of the noise rate includes 0, the suspect labels may all be those of hard images.
MAX_UNPROVEN_FRACTION = 0.025


def select_flags(probability: np.ndarray, strata: list[np.ndarray], is_noise_proven: bool) -> np.ndarray:
    """Flag each stratum's labels down to the probability that maximizes the expected F1. NaN is never flagged.

    Unless `is_noise_proven`, the flags of all strata are reduced in proportion, to MAX_UNPROVEN_FRACTION of the labels.
    """
    candidates = [_select_probabilities(probability[mask]) for mask in strata]
    max_count = (1 if is_noise_proven else MAX_UNPROVEN_FRACTION) * sum(int(mask.sum()) for mask in strata)
    fraction = min(1, max_count / max(1, sum(map(len, candidates))))
    flagged = np.zeros(probability.shape, bool)
    for mask, values in zip(strata, candidates, strict=True):
        if count := math.ceil(fraction * len(values)):
            flagged |= mask & (probability >= values[count - 1])
    return flagged


def _select_probabilities(probability: np.ndarray) -> np.ndarray:
    """Return the descending values of `probability` [N] that give the highest expected F1."""
    total = np.nansum(probability, dtype=float)
    minimum = np.interp(total / max(np.isfinite(probability).sum(), 1), *MIN_ERROR_PROBABILITIES)
    values = -np.sort(-probability[probability > minimum])
    half_f1 = values.cumsum(dtype=float) / (np.arange(1, len(values) + 1) + total)
    return values[: half_f1.argmax() + 1] if len(values) else values


def interleave_strata(
    log_odds: np.ndarray, flagged: np.ndarray, strata: list[np.ndarray], is_identified: bool
) -> np.ndarray:
    """Return scores that are positive for flagged labels only, and keep the order of `log_odds` within each stratum.

    A missed finding is one of many negatives, so its probability is lower than a false finding's for the same
    evidence. The strata therefore alternate, in proportion to their expected numbers of errors; or one to one unless
    `is_identified`, since those numbers are then arbitrary.
    """
    score = np.zeros(log_odds.shape, np.float32)
    for mask in strata:
        expected_count = np.exp(-np.logaddexp(0, -log_odds[mask])).sum(dtype=float) + 1e-3 if is_identified else 1
        for sign, part in ((1, mask & flagged), (-1, mask & ~flagged)):
            ranks = np.empty(part.sum())
            ranks[np.argsort(-log_odds[part], kind="stable")] = np.arange(len(ranks)) + 0.5
            score[part] = sign * np.log1p((expected_count / ranks) ** sign)
    return score

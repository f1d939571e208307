"""Calibration of a network's logits to the true labels, from validation labels that are noisy.

With p = link(scale · logits + bias), a given label is drawn from a mixture of three distributions:

    p             the label is the true one
    p ^ 0.3       normalized: a confusion among plausible labels, as people make
    p ^ 0         a random label

Temperature scaling is the first component alone. It calibrates to the given labels, so it is under-confident by about
the noise rate. The mixture's weights are identified by the labels that disagree with confident predictions.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts.model_file import Calibration
from gmmhm_fast.evaluation.metrics import compute_probabilities
from gmmhm_fast.labels.task import MULTI_CLASS, MULTI_LABEL, Task
from gmmhm_fast.utils.optimizers import minimize_objective

# The exponent and the next two priors were chosen on held-out training rows of CIFAR-10N and ChestX-ray2017.
EXPONENTS = (1, 0.3, 0)
TRUE_PSEUDO_COUNT = 0.5  # of the first component: weak logits are attributed to the network, not to the labels
SCALE_PRIOR_WIDTH, SCALE_PRIOR_POWER = 3, 3  # a Student-like prior, on the scale of logits that have unit variance
NEAR_CALIBRATED_DEVIATION = 0.1  # of the log scale; chosen on held-out training rows of the same datasets
FINDING_SCALE_DEVIATION = 0.5  # of a finding's log scale from the shared one
PREVALENCE_DEVIATION = 0.3  # of the log-odds of a finding's mean probability from those of its training prevalence
# Above this share of the labels that are not random, the second component could take the role of the first.
MAX_CONFUSION_FRACTION = 0.5
INITIAL_NOISE_LOG_ODDS = (-3.0, 0.0)  # the likelihood has a mode without noise, and one with it
MAX_FIT_ELEMENTS, MIN_FIT_ROWS = 2**20, 1000  # a larger validation split is subsampled
MAX_ITERATIONS = 40


class CalibrationFit(NamedTuple):
    calibration: Calibration  # without thresholds
    true_weight: float  # the mixture weight of the first component


def calibrate_logits(logits: Tensor, calibration: Calibration | None) -> Tensor:
    if calibration is None:
        return logits
    return logits * logits.new_tensor(calibration.scales) + logits.new_tensor(calibration.biases)


def compute_calibrated_probabilities(logits: Tensor, task: Task, calibration: Calibration | None) -> np.ndarray:
    """Return float64 [N, C] for a network's logits [N, C]."""
    probabilities, block_size = np.empty(tuple(logits.shape)), max(1, MAX_FIT_ELEMENTS // logits.shape[1])
    for start in range(0, len(logits), block_size):  # so that no temporary has the size of the result
        block = calibrate_logits(logits[start : start + block_size].double(), calibration)
        probabilities[start : start + block_size] = compute_probabilities(block, task)
    return probabilities


def fit_class_calibration(logits: Tensor, labels: Tensor, is_near_calibrated: bool = False) -> CalibrationFit:
    """Fit one scale to logits [N, C] and classes [N]. There is no bias, so no predicted class changes.

    With `is_near_calibrated`, the scale has a narrow prior at 1, which few noisy labels cannot outweigh.
    """
    logits, labels = _subsample_rows(logits, labels)
    logits = logits - logits.mean(dim=1, keepdim=True)
    deviation = logits.square().mean().sqrt().clamp_min(1e-12)

    def compute_loss(log_weights: Tensor, log_scale: Tensor) -> Tensor:
        components = _compute_component_log_probs(logits * (log_scale.exp() / deviation), labels, MULTI_CLASS, 0)
        loss = _compute_mixture_loss(components, log_weights)
        if is_near_calibrated:
            return loss + ((log_scale - deviation.log()) / NEAR_CALIBRATED_DEVIATION).square() / 2
        return loss + _compute_scale_penalty(log_scale)

    initial_value = deviation.log() if is_near_calibrated else torch.tensor(0.7)
    true_weight, (log_scale,) = _minimize(compute_loss, [initial_value], len(labels))
    return CalibrationFit(Calibration([(log_scale.exp() / deviation).item()], [0.0]), true_weight)


def fit_finding_calibration(logits: Tensor, labels: Tensor, prevalence: Tensor) -> CalibrationFit:
    """Fit a scale and a bias per finding to logits [N, C] and labels [N, C].

    A finding with few positives takes its scale from the others, and its bias from its training `prevalence` [C].
    """
    logits, labels = _subsample_rows(logits, labels)
    means, deviations = logits.mean(dim=0), logits.std(dim=0, correction=0)
    deviations = deviations.where(deviations > 1e-12, 1)
    standardized, prior_logits = (logits - means) / deviations, prevalence.logit()

    def compute_loss(log_weights: Tensor, log_scale: Tensor, scale_offsets: Tensor, biases: Tensor) -> Tensor:
        calibrated = standardized * (log_scale + scale_offsets).exp() + biases
        components = _compute_component_log_probs(calibrated, labels, MULTI_LABEL, prior_logits)
        prevalence_errors = calibrated.sigmoid().mean(dim=0).logit(1e-12) - prior_logits
        residuals = torch.cat([scale_offsets / FINDING_SCALE_DEVIATION, prevalence_errors / PREVALENCE_DEVIATION])
        penalty = _compute_scale_penalty(log_scale) + residuals.square().sum() / 2
        return _compute_mixture_loss(components[:, labels >= 0], log_weights) + penalty

    initial_values = [torch.tensor(0.0), torch.zeros_like(means), prior_logits]
    true_weight, (log_scale, scale_offsets, biases) = _minimize(compute_loss, initial_values, len(labels))
    scales = (log_scale + scale_offsets).exp() / deviations
    return CalibrationFit(Calibration(scales.tolist(), (biases - scales * means).tolist()), true_weight)


def _subsample_rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    row_count = max(MIN_FIT_ROWS, MAX_FIT_ELEMENTS // logits.shape[1])
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:row_count]
    return logits[rows].double(), labels[rows].long()


def _compute_component_log_probs(logits: Tensor, labels: Tensor, task: Task, prior_logits: Tensor | float) -> Tensor:
    """Return each label's log-probability under each component: [3, N] or [3, N, C]."""
    tempered = (prior_logits + exponent * (logits - prior_logits) for exponent in EXPONENTS)
    targets = task.encode_targets(labels)
    return -torch.stack([task.compute_losses(values, *targets) for values in tempered])


def _compute_log_weights(log_odds: Tensor) -> Tensor:
    """Map two unconstrained parameters to the logarithms of the mixture weights [3]."""
    confusion_fraction, random_fraction = log_odds.clamp(-30, 30).sigmoid()
    confusion_weight = MAX_CONFUSION_FRACTION * confusion_fraction * (1 - random_fraction)
    return torch.stack([1 - random_fraction - confusion_weight, confusion_weight, random_fraction]).log()


def _compute_mixture_loss(components: Tensor, log_weights: Tensor) -> Tensor:
    return -(components + log_weights[:, None]).logsumexp(dim=0).sum() - TRUE_PSEUDO_COUNT * log_weights[0]


def _compute_scale_penalty(log_scale: Tensor) -> Tensor:
    return SCALE_PRIOR_POWER * (log_scale.exp() / SCALE_PRIOR_WIDTH).square().log1p()


@torch.inference_mode(False)
def _minimize(
    compute_loss: Callable[..., Tensor], initial_values: Sequence[Tensor], row_count: int
) -> tuple[float, list[Tensor]]:
    """Minimize `compute_loss(log_weights, *values)`, and return the first mixture weight and the values."""

    def run_optimizer(noise_log_odds: float) -> tuple[float, float, list[Tensor]]:
        starts = torch.full((2,), noise_log_odds), *initial_values
        parameters = [value.double().clone().requires_grad_() for value in starts]

        def compute_objective() -> Tensor:
            return compute_loss(_compute_log_weights(parameters[0]), *parameters[1:]) / row_count

        minimize_objective(compute_objective, parameters, max_iter=MAX_ITERATIONS, tolerance_change=1e-3 / row_count)
        log_odds, *values = (parameter.detach() for parameter in parameters)
        log_weights = _compute_log_weights(log_odds)
        return compute_loss(log_weights, *values).item(), math.exp(log_weights[0]), values

    return min(map(run_optimizer, INITIAL_NOISE_LOG_ODDS), key=lambda result: result[0])[1:]

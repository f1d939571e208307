"""Predictions as evidence on labels: held-out ones for a noise model, and a trained network's for the ranking."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gmmhm_fast.audit.noise_models.base import NoiseFit, NoiseModel, fit_noise_model, get_strata
from gmmhm_fast.audit.noise_models.classes import DenseClassModel, SparseClassModel
from gmmhm_fast.audit.noise_models.findings import fit_finding_model
from gmmhm_fast.audit.noise_models.groups import GroupedClassModel, has_group_evidence
from gmmhm_fast.audit.signals.base import AuditInputs
from gmmhm_fast.labels.kernel_regression import MAX_CANDIDATES, Predictions

NETWORK_WEIGHT = 0.5
BLOCK_ROWS = 4096
# With many classes, a noise model can explain weak features as sharp predictions under heavy noise. An estimate above
# this rate therefore also needs predictions that form clusters. With fewer classes, two that overlap would hide them.
MAX_UNCLUSTERED_NOISE_RATE, MIN_CLUSTERING_RATIO, MIN_CLUSTERING_CLASSES = 0.1, 1.45, 4


class NetworkSummary(NamedTuple):
    """What a trained network predicts, per label."""

    log_odds: Tensor  # against the given value
    alternative: Tensor  # the most probable other value


def select_candidates(logit_blocks: Iterable[Tensor], labels: Tensor) -> Predictions:
    """Reduce logits [B, C], which are consecutive blocks of the rows of `labels`, to the layout of `Predictions`."""
    parts, start = [], 0
    for logits in logit_blocks:
        classes = torch.arange(logits.shape[1]).expand_as(logits)
        if labels.dim() == 1:
            logits, given = logits.log_softmax(dim=1), labels[start : (start := start + len(logits)), None].clamp_min(0)
            if logits.shape[1] > MAX_CANDIDATES:
                classes = logits.scatter(1, given, math.inf).topk(MAX_CANDIDATES).indices
                logits = logits.gather(1, classes)
        parts.append((classes, logits))
    return Predictions(*map(torch.cat, zip(*parts, strict=True)))


def summarize_network(inputs: AuditInputs) -> NetworkSummary | None:
    """Return None if `inputs` has no predictions of a trained network."""
    labels, candidates = inputs.labels, inputs.candidates
    if inputs.predictions is not None:
        candidates = select_candidates(inputs.predictions.split(BLOCK_ROWS), labels)
    if candidates is None:
        return None
    if inputs.task.multilabel:
        return NetworkSummary(candidates.logits * (1 - 2 * labels), 1 - labels)
    is_given = candidates.classes == labels.clamp_min(0)[:, None]
    others = candidates.logits.masked_fill(is_given, -1e4)
    alternative = candidates.classes.gather(1, others.argmax(dim=1, keepdim=True))[:, 0]
    return NetworkSummary(others.logsumexp(dim=1) - (candidates.logits * is_given).sum(dim=1), alternative)


def fit_predictions(inputs: AuditInputs, predictions: Predictions, is_informative: bool = True) -> NoiseFit:
    """Fit the task's noise model to held-out `predictions`.

    A trained network may have memorized the labels, so its predictions only reorder the fitted probabilities within
    each stratum, and leave the estimated rate unchanged.
    """
    labels = inputs.labels
    if inputs.task.multilabel:
        fit = fit_finding_model(predictions.logits, labels, is_informative)
    else:
        fit = fit_noise_model(_create_class_model(inputs, predictions), is_informative)
        is_heavy = fit.log_odds[labels >= 0].sigmoid().mean() > MAX_UNCLUSTERED_NOISE_RATE
        if is_heavy and inputs.class_count >= MIN_CLUSTERING_CLASSES:
            is_clustered = _compute_clustering_ratio(predictions, labels, inputs.class_count) >= MIN_CLUSTERING_RATIO
            fit = fit._replace(is_identified=fit.is_identified & is_clustered)
    if (network := summarize_network(inputs)) is not None:
        blended = fit.log_odds + NETWORK_WEIGHT * network.log_odds
        for mask in get_strata(labels):
            sources = fit.log_odds[mask].argsort(stable=True)[blended[mask].argsort(stable=True).argsort()]
            for values in (fit.log_odds, fit.low_probability, fit.high_probability):
                values[mask] = values[mask][sources]
    return fit


def _create_class_model(inputs: AuditInputs, predictions: Predictions) -> NoiseModel:
    labels, class_count, groups = inputs.labels, inputs.class_count, inputs.groups
    if predictions.logits.shape[1] < class_count:
        return SparseClassModel(predictions, labels, class_count)
    if groups is not None and has_group_evidence(labels, groups, class_count):
        return GroupedClassModel(predictions, labels, class_count, groups)
    return DenseClassModel(predictions, labels, class_count)


def _compute_clustering_ratio(predictions: Predictions, labels: Tensor, class_count: int) -> Tensor:
    """Return the mean gap between the two highest logits over the next gap, relative to that of Gaussian logits.

    It is about 1 if the classes overlap, and grows as one class stands out in each row, at any scale of the logits.
    """
    log_counts = (labels[labels >= 0].bincount(minlength=class_count) + 0.5).log()
    gaps = (predictions.logits - log_counts[predictions.classes]).topk(3).values.diff().mean(dim=0)
    # Blom's approximation of the expected order statistics.
    gaussian_gaps = torch.special.ndtri((class_count - torch.arange(3) - 0.375) / (class_count + 0.25)).diff()
    first, second = gaps / gaussian_gaps
    return first / second

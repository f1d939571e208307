"""The values of `NoiseTracker(rule=...)`: which loss statistic the mixtures are fitted to, and in which groups.

A rule's `threshold`, `warm_up` and `backend` are `NoiseTracker`'s arguments of the same names.
"""

import math

import torch
from torch import Tensor

from gmmhm_fast.labels.loss_history import LossHistory
from gmmhm_fast.labels.mixture import MixtureFit, fit_guarded_mixtures, fit_single_mixture
from gmmhm_fast.labels.task import infer_task

# The clean probabilities in the shape of the labels (1 during the warm-up), the mixtures, the values that they were
# fitted to (NaN during the warm-up), and the name of those values, which runs store.
type RuleResult = tuple[Tensor, MixtureFit, Tensor, str]


def apply_guarded_rule(
    history: LossHistory, labels: Tensor, threshold: float, warm_up: int, backend: str
) -> RuleResult:
    """Fit mixtures to `scores`, with a separate one for each rare class, or for each finding and given value."""
    task, mask = infer_task(labels), history.epochs_seen >= warm_up
    clean_prob, fit = fit_guarded_mixtures(history.scores, labels, mask, task.count_classes(labels), threshold, backend)
    name = "averaged loss" if task.multilabel else "averaged log-odds against the label"
    return clean_prob, fit, history.scores.masked_fill(~mask, math.nan), name


def apply_paper_rule(history: LossHistory, labels: Tensor, threshold: float, warm_up: int, backend: str) -> RuleResult:
    """Fit one mixture to each image's latest loss, summed over its findings, and use the unmodified posterior."""
    mask = history.epochs_seen >= warm_up
    if infer_task(labels).multilabel:
        losses, row_mask, name = history.losses.nansum(dim=1), mask.any(dim=1), "loss summed over the findings"
    else:
        losses, row_mask, name = history.losses, mask, "loss"
    posterior, fit = fit_single_mixture(losses[row_mask], backend)
    clean_prob = torch.ones_like(history.losses)
    clean_prob.view(-1, math.prod(labels.shape[1:]))[row_mask] = posterior[:, None]
    return clean_prob.masked_fill_(~mask, 1), fit, losses.masked_fill(~row_mask, math.nan), name


MIXTURE_RULES = {"guarded": apply_guarded_rule, "paper": apply_paper_rule}

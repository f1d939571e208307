"""The kernel probe: a classifier on frozen features whose penalty is selected by cross-validation on the given labels.

Time and memory are linear in the number of rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gmmhm_fast.labels.kernel_regression import MAX_CANDIDATES as MAX_CANDIDATES
from gmmhm_fast.labels.kernel_regression import KernelPredictor, KernelRegression, Targets
from gmmhm_fast.labels.kernel_regression import Predictions as Predictions
from gmmhm_fast.labels.kernel_ridge import KernelRidge
from gmmhm_fast.labels.mixture import compute_log_odds, fit_guarded_mixtures

MIN_Z_SCORE = 3
ROUND_COUNT, MIN_LABEL_WEIGHT, SHARPENING_EXPONENT = 2, 0.25, 3
REFIT_PENALTY_FACTOR = 1 / 3  # relabeled targets are less noisy than the labels on which the penalty was selected
SMALL_LANDMARK_COUNTS, ROWS_PER_SMALL_LANDMARK, MAX_SMALL_BASIS_GAIN = (512, 1024), 8, 0.1


class KernelProbe(NamedTuple):
    """The result of `fit_kernel_probe`. Its logits are calibrated to the given labels."""

    predictor: KernelPredictor  # for new rows; fitted to every labeled row
    predictions: Predictions  # after relabeling, if there was any
    initial_predictions: Predictions  # before it. After it, a label has a small effect on its own row's prediction
    z_scores: Tensor  # [C]: each class's correlation of the initial predictions with the labels, in standard errors
    is_informative: bool  # whether the initial predictions are better than chance
    penalty: float  # the median, if it differs between contrasts
    regression: KernelRegression  # fits other targets on the same rows


@torch.inference_mode(False)
def fit_kernel_probe(
    features: Tensor,
    labels: Tensor,
    class_count: int,
    groups: Tensor | None = None,
    *,
    multilabel: bool | None = None,
    relabel: bool = True,
    ridge: KernelRidge | None = None,
) -> KernelProbe:
    """Fit the probe on the CPU. The result is deterministic, and torch's random state is unchanged.

    Args:
        features: Finite float32 [N, F] on the CPU, from a network that was not trained on the labels.
        labels: Class indices [N]; findings [N, C] in [0, 1]; or with `multilabel=False`, class probabilities [N, C].
            A negative label is ignored, and its row still gets a prediction.
        class_count: C.
        groups: Integers [N], such as patients. No row is predicted from a label of its own group.
        multilabel: By default, whether `labels` has two dimensions.
        relabel: For class indices, refit to targets in which the probable errors are replaced by predictions.
        ridge: `KernelRidge(features, labeled_mask, groups)`, which takes most of the time, to reuse between calls.

    Example:
        >>> labels = torch.arange(200) % 2
        >>> features = torch.randn(200, 8) + 3 * labels[:, None]
        >>> probe = fit_kernel_probe(features, labels, 2)
        >>> probe.predictions.logits.shape, probe.predictor(features[:5]).shape
        (torch.Size([200, 2]), torch.Size([5, 2]))
    """
    given = Targets.from_labels(labels, class_count, labels.dim() == 2 if multilabel is None else multilabel)
    regression = KernelRegression(ridge, given) if ridge else _select_regression(features, given, groups)
    predictor, initial_predictions, z_scores = regression.fit_targets(given, 1, given)
    # Each pair of rows enters a z-score twice, so by chance it has a variance of up to 2.
    is_informative = bool(z_scores.sum() > MIN_Z_SCORE * math.sqrt(2 * int(given.means.count_nonzero())))
    predictions, penalty = initial_predictions, regression.penalties.median().item()
    for _ in range(ROUND_COUNT if relabel and is_informative and labels.dim() == 1 else 0):
        values = blend_targets(
            predictions, labels.long(), (predictions.classes == labels[:, None]).float(), class_count
        )
        targets = Targets.from_values(predictions.classes, values.masked_fill_(labels[:, None] < 0, -1), class_count)
        predictor, predictions, _ = regression.fit_targets(targets, REFIT_PENALTY_FACTOR, given)
    return KernelProbe(predictor, predictions, initial_predictions, z_scores, is_informative, penalty, regression)


def _select_regression(features: Tensor, given: Targets, groups: Tensor | None) -> KernelRegression:
    """Use a small basis if the labels do not depend on features of low variance: the time is cubic in its size."""
    row_count, (minimum, maximum) = int(given.labeled_mask.sum()), SMALL_LANDMARK_COUNTS
    landmark_count = max(minimum, row_count // ROWS_PER_SMALL_LANDMARK)
    if landmark_count <= min(maximum, row_count // 2) and len(given.means) <= MAX_CANDIDATES:
        regression = KernelRegression(KernelRidge(features, given.labeled_mask, groups, landmark_count), given)
        if regression.capacity_gain < MAX_SMALL_BASIS_GAIN:
            return regression
    return KernelRegression(KernelRidge(features, given.labeled_mask, groups), given)


def blend_targets(predictions: Predictions, labels: Tensor, values: Tensor, class_count: int) -> Tensor:
    """Move the targets `values` [N, K] toward the sharpened predictions, where the loss mixture flags `labels` [N]."""
    given_mask = predictions.classes == labels[:, None]
    scores = compute_log_odds(-(predictions.logits * given_mask).sum(dim=1))
    clean_prob, _ = fit_guarded_mixtures(scores, labels, labels >= 0, class_count, 0.5, "auto")
    is_predicted = given_mask.gather(1, predictions.logits.argmax(dim=1, keepdim=True))
    weights = clean_prob[:, None].clamp_min(MIN_LABEL_WEIGHT).masked_fill(is_predicted, 1)
    return (SHARPENING_EXPONENT * predictions.logits).softmax(dim=1).lerp(values, weights)

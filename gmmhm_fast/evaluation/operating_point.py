"""A run's `Calibration`: probabilities, thresholds, and notes on their limits. It never sees the test split."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts.model_file import Calibration
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.evaluation.calibration import (
    compute_calibrated_probabilities,
    fit_class_calibration,
    fit_finding_calibration,
)
from gmmhm_fast.evaluation.metrics import compute_metrics
from gmmhm_fast.evaluation.thresholds import MIN_VAL_COUNT, NEVER, find_positive_class, fit_threshold
from gmmhm_fast.labels.class_weights import compute_class_weights
from gmmhm_fast.labels.task import MULTI_CLASS, MULTI_LABEL, infer_task
from gmmhm_fast.utils.messages import format_list

MIN_AUC_Z_SCORE = 1.645  # a one-sided test at 5%
_IDENTITY = Calibration([1.0], [0.0])
_EMPTY_CELL_NOTE = "an empty `predicted` does not mean No Finding"


def create_interim_calibration(config: TrainConfig, train_labels: np.ndarray) -> Calibration | None:
    """Return the calibration of an unfinished run's model file.

    A finding's threshold is its prevalence, at which a calibrated model has the highest Youden's index.
    """
    if not config.calibrate:
        return None
    note = "Training did not finish, so probabilities are not calibrated and thresholds are not fitted: pass --resume"
    if not infer_task(train_labels).multilabel:
        return _IDENTITY._replace(notes=[note])
    thresholds = np.where((train_labels == 1).any(axis=0), _estimate_prevalence(train_labels), NEVER)
    return _IDENTITY._replace(thresholds=thresholds.tolist(), notes=[f"{note}. Until then, {_EMPTY_CELL_NOTE}"])


def fit_calibration(
    config: TrainConfig,
    classes: Sequence[str],
    train_labels: np.ndarray,
    logits: Tensor,
    val_labels: np.ndarray,
    is_near_calibrated: bool = False,
) -> Calibration:
    """Return the calibration of a trained network.

    Args:
        config: Has passed `check_threshold_settings`.
        classes: The C names.
        train_labels: Of the training split.
        logits: [N, C], of the validation split; or of training images if it has fewer than MIN_VAL_COUNT.
        val_labels: Of the validation split.
        is_near_calibrated: Whether the model was fitted to the posterior of the true classes. Findings ignore it.
    """
    task, labels = infer_task(train_labels), val_labels
    if len(val_labels) < MIN_VAL_COUNT:
        note = f"Probabilities are not calibrated, since the run had fewer than {MIN_VAL_COUNT} validation images"
        calibration, true_weight, labels = _IDENTITY._replace(notes=[note]), 1.0, np.full(tuple(logits.shape), -1)
    elif task.multilabel:
        prevalence = torch.from_numpy(_estimate_prevalence(train_labels))
        calibration, true_weight = fit_finding_calibration(logits, torch.from_numpy(labels), prevalence)
    else:
        calibration, true_weight = fit_class_calibration(logits, torch.from_numpy(labels), is_near_calibrated)

    target = config.target_sensitivity
    if task.multilabel:
        probabilities = compute_calibrated_probabilities(logits, MULTI_LABEL, calibration)
        columns = zip(probabilities.T, labels.T, (train_labels == 1).any(axis=0), strict=True)
        thresholds = [
            fit_threshold(values, given, true_weight, target) if is_seen else NEVER
            for values, given, is_seen in columns
        ]
        notes = _describe_unproven_findings(probabilities, labels, classes)
        return calibration._replace(thresholds=thresholds, notes=[*calibration.notes, *notes])
    if (weights := compute_class_weights(config.class_weights, classes, train_labels)) is not None:
        # The optimum of the weighted loss. Weighting the loss itself would amplify a rare class's wrong labels.
        return calibration._replace(biases=np.log(weights).tolist())
    if not target:
        return calibration
    positive = find_positive_class(config, classes)
    probabilities = compute_calibrated_probabilities(logits, MULTI_CLASS, calibration)[:, positive]
    threshold = fit_threshold(probabilities, (labels == positive).astype(int), true_weight, target)
    return calibration._replace(thresholds=[threshold if index == positive else 1 - threshold for index in (0, 1)])


def _estimate_prevalence(labels: np.ndarray) -> np.ndarray:
    return ((labels == 1).sum(axis=0) + 0.5) / ((labels >= 0).sum(axis=0) + 1)


def _describe_unproven_findings(probabilities: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Return a note on the findings whose validation AUC is not significantly above 0.5, by Mann and Whitney's test."""
    names = []
    per_class = compute_metrics(probabilities, labels, classes)["per_class"]
    for (name, metrics), negative_count in zip(per_class.items(), (labels == 0).sum(axis=0), strict=True):
        auc, positive_count = metrics["auc"], metrics["positives"]
        precision = 12 * positive_count * negative_count / (positive_count + negative_count + 1)
        if auc is None or (auc - 0.5) * precision**0.5 < MIN_AUC_Z_SCORE:
            names.append(name)
    note = f"Validation does not show that the model detects {format_list(names, 20)}, so {_EMPTY_CELL_NOTE}"
    return [note] if names else []

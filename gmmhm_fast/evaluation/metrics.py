"""Classification metrics and their bootstrap intervals.

Every metric is a function of weighted counts, computed for many weightings of the images at once. The point
estimate has unit weights and a bootstrap resample has integer weights, so both use the same code.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from gmmhm_fast.evaluation.predictions import predict_labels
from gmmhm_fast.labels.task import MULTI_CLASS, MULTI_LABEL, Task, infer_task

type Array = NDArray[Any]
type Metrics = dict[str, Array]

CALIBRATION_BINS = 15
PER_CLASS_METRICS = ("sensitivity", "specificity", "auc", "average_precision", "ppv", "npv")
MAX_WEIGHTS_PER_CHUNK = 2**23  # images × resamples in memory at once


def compute_probabilities(logits: Tensor, task: Task) -> Array:
    """Return probabilities [N, C] in float64, in which confident predictions do not round to one value and tie."""
    return task.compute_probabilities(logits.double()).numpy()


def format_thresholds(thresholds: Sequence[float] | Array | None, classes: Sequence[str]) -> dict[str, float] | None:
    """Return the `thresholds` entry of metrics.json."""
    return None if thresholds is None else dict(zip(classes, map(float, thresholds), strict=True))


def get_thresholds(metrics: Mapping[str, Any]) -> Array | None:
    """Return the thresholds [C] in the content of a metrics.json, or None if the run has none."""
    return np.array([*thresholds.values()]) if (thresholds := metrics.get("thresholds")) else None


def compute_metrics(
    probabilities: Array, labels: Array, classes: Sequence[str], thresholds: Array | None = None
) -> dict[str, Any]:
    """Score probabilities [N, C] against classes [N], or against findings [N, C] in which -1 is ignored.

    Classes are scored one-vs-rest. An undefined metric is None, and averages are over the classes for which it is
    defined: under `weighted` by their positive counts, and otherwise with equal weights. `thresholds` are those of
    `predict_labels`.

    Example:
        >>> compute_metrics(np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([0, 1]), ["a", "b"])["accuracy"]
        1.0
    """
    task = infer_task(labels)
    metrics = _compute_weighted_metrics(probabilities, labels, np.ones((len(labels), 1)), thresholds)
    result = _nest_metrics({name: values[..., 0] for name, values in metrics.items()}, classes)
    positive_counts = [int(np.count_nonzero(column == 1)) for column in _iterate_columns(labels, len(classes))]
    for name, count in zip(classes, positive_counts, strict=True):
        result["per_class"][name]["positives"] = count
    if task.multilabel:
        total = sum(positive_counts)
        result["prevalence_ratio"] = float(probabilities[labels >= 0].sum()) / total if total else None
    auc_class_count = np.isfinite(metrics["per_class.auc"]).sum()
    return {"images": len(labels), "auc_classes": f"{auc_class_count} of {len(classes)}", **result}


def compute_log_loss(probabilities: Array, labels: Array) -> float:
    """Return the mean over images of the cross-entropy (Eq. 8), or of its sum over the findings (Eq. 9)."""
    label_probabilities = infer_task(labels).select_label_probabilities(probabilities, labels)
    return float(-np.log(label_probabilities.clip(np.finfo(float).eps)).sum() / len(labels))


def compute_intervals(
    probabilities: Array,
    labels: Array,
    classes: Sequence[str],
    patients: Array,
    resamples: int,
    thresholds: Array | None = None,
) -> dict[str, Any]:
    """Return 95% bootstrap percentile intervals [low, high], in the layout of `compute_metrics`.

    The images of one of `patients` [N] are resampled together; an image whose patient is "" is its own cluster.
    """
    chunks = [
        _compute_weighted_metrics(probabilities, labels, weights, thresholds)
        for weights in _iterate_resample_weights(patients, resamples)
    ]
    bounds = {
        name: np.apply_along_axis(compute_bounds, -1, np.concatenate([chunk[name] for chunk in chunks], axis=-1))
        for name in chunks[0]
    }
    return {"resampled": get_resampling_unit(patients), "resamples": resamples, **_nest_metrics(bounds, classes)}


def resample_primary_metric(
    probabilities: Array, labels: Array, patients: Array, resamples: int, thresholds: Array | None = None
) -> Array:
    """Return the accuracy, or for findings the mean AUC, in each bootstrap resample: [resamples].

    The resamples depend only on `patients`, so the results of two models on the same images are paired.
    """
    task = infer_task(labels)
    predicted = predict_labels(probabilities, task.multilabel, thresholds)

    def compute_metric(weights: Array) -> Array:
        if task.multilabel:
            return _compute_weighted_metrics(probabilities, labels, weights)["auc"]
        return _compute_accuracy(predicted == labels, weights)

    return np.concatenate([*map(compute_metric, _iterate_resample_weights(patients, resamples))])


def get_resampling_unit(patients: Array) -> str:
    return "patients" if (patients != "").any() else "images"


def compute_bounds(values: Array) -> Array:
    """Return the central 95% interval [2] of the finite `values`, or NaN if there is none."""
    values = values[np.isfinite(values)]
    return np.percentile(values, [2.5, 97.5]) if len(values) else np.full(2, np.nan)


def _iterate_resample_weights(patients: Array, resamples: int) -> Iterator[Array]:
    """Yield the count of each image in each resample, as chunks [N, W]."""
    has_patient = patients != ""
    clusters = np.empty(len(patients), dtype=np.int64)
    patient_ids, clusters[has_patient] = np.unique(patients[has_patient].astype(str), return_inverse=True)
    cluster_count = len(patient_ids) + int((~has_patient).sum())
    clusters[~has_patient] = np.arange(len(patient_ids), cluster_count)

    rng, chunk_size = np.random.default_rng(0), max(1, MAX_WEIGHTS_PER_CHUNK // len(patients))
    for start in range(0, resamples, chunk_size):
        draws = [rng.integers(cluster_count, size=cluster_count) for _ in range(min(chunk_size, resamples - start))]
        yield np.stack([np.bincount(draw, minlength=cluster_count) for draw in draws], axis=1)[clusters].astype(float)


def _compute_accuracy(is_correct: Array, weights: Array) -> Array:
    return is_correct @ weights / weights.sum(axis=0)


def _compute_multiclass_metrics(probabilities: Array, labels: Array, predicted: Array, weights: Array) -> Metrics:
    is_top = MULTI_CLASS.predict_labels(probabilities) == labels
    error = _compute_calibration_error(probabilities.max(axis=1), is_top, np.ones_like(is_top), weights)
    return {"accuracy": _compute_accuracy(predicted == labels, weights), "calibration_error": error}


def _compute_multilabel_metrics(probabilities: Array, labels: Array, predicted: Array, weights: Array) -> Metrics:
    columns = zip(probabilities.T, labels.T, strict=True)
    errors = [_compute_calibration_error(scores, truth == 1, truth >= 0, weights) for scores, truth in columns]
    return {"calibration_error": _average_defined(np.stack(errors))}


_TASK_METRICS = {MULTI_CLASS: _compute_multiclass_metrics, MULTI_LABEL: _compute_multilabel_metrics}


def _compute_weighted_metrics(
    probabilities: Array, labels: Array, weights: Array, thresholds: Array | None = None
) -> Metrics:
    """Return each metric as [W], or per class as [C, W], for `weights` [N, W]. It is NaN where it is undefined."""
    task, class_count = infer_task(labels), probabilities.shape[1]
    predicted = predict_labels(probabilities, task.multilabel, thresholds)
    with np.errstate(invalid="ignore"):
        metrics = _TASK_METRICS[task](probabilities, labels, predicted, weights)
        columns = zip(
            probabilities.T, *(_iterate_columns(values, class_count) for values in (predicted, labels)), strict=True
        )
        positives, *per_class = np.stack(
            [_compute_binary_metrics(scores, outputs, truth, weights) for scores, outputs, truth in columns], axis=1
        )
        for name, values in zip(PER_CLASS_METRICS, per_class, strict=True):
            metrics |= {name: _average_defined(values), f"weighted.{name}": _average_defined(values, positives)}
            metrics[f"per_class.{name}"] = values
    metrics["calibration_error"] = metrics.pop("calibration_error")  # metrics.json lists it last
    return metrics


def _iterate_columns(labels: Array, class_count: int) -> Iterator[Array]:
    """Yield each class's indicators [N] for classes [N], or each column of findings [N, C]."""
    for index in range(class_count):
        yield labels[:, index] if labels.ndim == 2 else (labels == index).view(np.int8)


def _compute_binary_metrics(scores: Array, predicted: Array, truth: Array, weights: Array) -> Array:
    """Return [7, W]: the positives' weight, then PER_CLASS_METRICS. Only the positives' scores are thresholds."""
    scores, is_positive, is_negative = np.ascontiguousarray(scores), truth == 1, truth == 0
    thresholds = np.unique(scores[is_positive])
    bin_count = len(thresholds)
    right_bins, left_bins = thresholds.searchsorted(scores, "right"), thresholds.searchsorted(scores, "left")
    positives_at = _sum_by_bin(left_bins, bin_count, is_positive, weights)
    negatives_below = _sum_by_bin(right_bins, bin_count + 1, is_negative, weights).cumsum(axis=0)[:-1]
    negatives_up_to = _sum_by_bin(left_bins, bin_count + 1, is_negative, weights).cumsum(axis=0)[:-1]
    false_negatives, true_positives = _sum_by_bin(predicted, 2, is_positive, weights)
    true_negatives, false_positives = _sum_by_bin(predicted, 2, is_negative, weights)
    positives, negatives = false_negatives + true_positives, true_negatives + false_positives

    auc = (positives_at * (negatives_below + negatives_up_to)).sum(axis=0) / (2 * positives * negatives)
    positives_from = positives_at[::-1].cumsum(axis=0)[::-1]
    precision = positives_from / np.maximum(positives_from + negatives - negatives_below, 1)
    average_precision = (positives_at * precision).sum(axis=0) / positives
    sensitivity, specificity = true_positives / positives, true_negatives / negatives
    ppv, npv = true_positives / (true_positives + false_positives), true_negatives / (true_negatives + false_negatives)
    return np.stack([positives, sensitivity, specificity, auc, average_precision, ppv, npv])


def _compute_calibration_error(confidence: Array, outcomes: Array, valid_mask: Array, weights: Array) -> Array:
    """Return the expected calibration error [W], over bins of equal width."""
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    errors = _sum_by_bin(bins, CALIBRATION_BINS, (confidence.astype(float) - outcomes) * valid_mask, weights)
    return np.abs(errors).sum(axis=0) / (valid_mask @ weights)


def _sum_by_bin(bins: Array, bin_count: int, values: Array, weights: Array) -> Array:
    """Return Σ values · weights in each bin, [bin_count, W]."""
    rows = np.flatnonzero(values)
    if weights.shape[1] == 1:  # several times faster than building a sparse matrix
        return np.bincount(bins[rows], values[rows] * weights[rows, 0], bin_count).astype(float)[:, None]
    entries = values[rows].astype(float), (bins[rows].astype(np.int64), rows)
    return csr_array(entries, shape=(bin_count, len(bins))) @ weights


def _average_defined(values: Array, weights: Array | float = 1.0) -> Array:
    weights = np.isfinite(values) * weights
    return (np.nan_to_num(values) * weights).sum(axis=0) / weights.sum(axis=0)


def _nest_metrics(arrays: Metrics, classes: Sequence[str]) -> dict[str, Any]:
    """Convert arrays under dotted names to the nested layout of metrics.json, with None for NaN."""
    metrics = {name: np.where(np.isnan(array), np.array(None), array).tolist() for name, array in arrays.items()}
    result = {name: value for name, value in metrics.items() if "." not in name}
    result["weighted"] = {name: metrics[f"weighted.{name}"] for name in PER_CLASS_METRICS}
    result["per_class"] = {
        class_name: {name: metrics[f"per_class.{name}"][index] for name in PER_CLASS_METRICS}
        for index, class_name in enumerate(classes)
    }
    return result

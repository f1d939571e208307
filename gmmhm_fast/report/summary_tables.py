"""The tables of report.html: given against suggested labels, metrics and confusion matrices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gmmhm_fast.artifacts.evidence import Evidence
from gmmhm_fast.evaluation.predictions import predict_labels

MAX_MATRIX_CLASSES = 12
MAX_TABLE_ROWS = 100
SHADE_LEVELS = 4
_METRIC_COLUMNS = {  # the heading and the format, by key in metrics.json
    "positives": ("Cases", ","),
    "threshold": ("Threshold", ".3g"),
    "sensitivity": ("Sensitivity", ".1%"),
    "specificity": ("Specificity", ".1%"),
    "ppv": ("PPV", ".1%"),
    "npv": ("NPV", ".1%"),
    "auc": ("AUC", ".3f"),
}


class Matrix(NamedTuple):
    """Formatted cells [K, K] for pairs of classes, shaded by their value."""

    class_names: list[str]
    cells: list[list[str]]
    shades: list[list[int]]  # in [0, SHADE_LEVELS]; 0 for a value of zero
    is_pooled: bool  # the last row and column aggregate several classes


class Table(NamedTuple):
    """Formatted cells. The first cell of each row is its heading."""

    header: list[str]
    rows: list[list[str]]
    omitted_count: int = 0  # the rows beyond MAX_TABLE_ROWS


def build_suggestion_matrix(evidence: Evidence) -> Matrix:
    """Count the (given, suggested) pairs among the flagged labels of a single-label run."""
    given, suggested = evidence.given[evidence.flagged], evidence.suggested[evidence.flagged]
    return build_count_matrix(given, suggested, evidence.classes, normalize_rows=False)


def build_confusion_table(evidence: Evidence, thresholds: np.ndarray | None = None) -> Matrix | Table:
    """Return the confusion matrix or, if multi-label, one row of TP, FN, FP and TN per finding, at `thresholds`."""
    labels, predictions = evidence.labels, evidence.top_classes
    if predictions is None:
        predictions = predict_labels(evidence.probabilities, evidence.multilabel, thresholds)
    if not evidence.multilabel:
        return build_count_matrix(labels, predictions, evidence.classes)
    columns = [((labels == label) & (predictions == value)).sum(axis=0) for label in (1, 0) for value in (1, 0)]
    header = ["Finding", "Present, found", "Present, missed", "Absent, false alarm", "Absent, cleared"]
    indices = find_top_indices(columns[1] + columns[2], MAX_TABLE_ROWS)
    rows = [[evidence.classes[index], *(f"{column[index]:,}" for column in columns)] for index in indices]
    return Table(header, rows, len(evidence.classes) - len(rows))


def build_metrics_table(per_class: Mapping[str, Mapping[str, Any]], thresholds: np.ndarray | None) -> Table:
    """Format a split's `per_class` entry of metrics.json: up to MAX_TABLE_ROWS classes, those with the lowest AUC."""
    names, entries = list(per_class), list(per_class.values())
    if thresholds is not None:
        entries = [{**entry, "threshold": threshold} for entry, threshold in zip(entries, thresholds, strict=True)]
    keys = [key for key in _METRIC_COLUMNS if key in entries[0]]  # a stored run may lack some
    indices = find_top_indices(-np.array([entry["auc"] for entry in entries], float), MAX_TABLE_ROWS)
    rows = [[names[index], *(_format_metric(entries[index], key) for key in keys)] for index in indices]
    return Table(["Label", *(_METRIC_COLUMNS[key][0] for key in keys)], rows, len(names) - len(rows))


def _format_metric(entry: Mapping[str, Any], key: str) -> str:
    return "n/a" if entry[key] is None else format(entry[key], _METRIC_COLUMNS[key][1])


def find_top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest values, in ascending index order. NaN is the lowest."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def build_count_matrix(
    rows: np.ndarray, columns: np.ndarray, classes: Sequence[str], *, normalize_rows: bool = True
) -> Matrix:
    """Count pairs of classes. Above MAX_MATRIX_CLASSES, those with the fewest off-diagonal counts are pooled.

    Args:
        rows: Class index [N] of each pair's row.
        columns: Class index [N] of each pair's column.
        classes: Class names.
        normalize_rows: Shade each cell relative to its row's sum, instead of the largest count.
    """
    names, is_pooled = list(classes), len(classes) > MAX_MATRIX_CLASSES
    if is_pooled:
        off_diagonal = rows != columns
        error_counts = np.bincount(np.concatenate([rows[off_diagonal], columns[off_diagonal]]), minlength=len(names))
        retained = find_top_indices(error_counts, MAX_MATRIX_CLASSES - 1)
        pooled_index = np.full(len(names), len(retained))
        pooled_index[retained] = np.arange(len(retained))
        rows, columns = pooled_index[rows], pooled_index[columns]
        names = [*(names[index] for index in retained), f"{len(names) - len(retained):,} others"]
    counts = np.zeros((len(names), len(names)), dtype=np.int64)
    np.add.at(counts, (rows, columns), 1)
    denominator = counts.sum(axis=1, keepdims=True) if normalize_rows else counts.max(keepdims=True)
    shades = np.ceil(SHADE_LEVELS * counts / denominator.clip(1)).astype(int)
    return Matrix(names, [[f"{count:,}" for count in row] for row in counts.tolist()], shades.tolist(), is_pooled)

"""The charts of report.html. Each function returns the panels of one chart, which may be none."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch

from gmmhm_fast.artifacts.evidence import MAX_CURVES as MAX_CURVES
from gmmhm_fast.artifacts.evidence import Evidence, select_curve_classes
from gmmhm_fast.labels import MixtureFitStatus
from gmmhm_fast.report.label_groups import group_by_label
from gmmhm_fast.report.plot import COLORS, GRAY, Axis, Plot, Series
from gmmhm_fast.report.summary_tables import find_top_indices

MAX_HISTOGRAMS = 30
HISTOGRAM_BINS = 50
MAX_ROC_POINTS = 200
RELIABILITY_BINS = 10
MIN_RELIABILITY_COUNT = 10  # a frequency among fewer predictions is mostly noise
_DIAGONAL = Series("", GRAY, np.array([0.0, 1.0]), np.array([0.0, 1.0]), "dashed")
_EPOCH_AXIS = Axis("Epoch (pass over the images)", "integer")


def plot_learning_curves(curves: pd.DataFrame, selected_epoch: int) -> list[Plot]:
    """Plot loss, accuracy and AUC per epoch from curves.csv, skipping metrics without values."""
    panels = (
        (Axis("Loss", required_values=(0,)), {"loss": "Training images", "val_loss": "Held-out images"}),
        (Axis("Accuracy", "percent"), {"val_accuracy": "Held-out images"}),
        (Axis("AUC"), {"val_auc": "Held-out images"}),
    )
    plots = []
    for y_axis, legend_names in panels:
        values = curves[list(legend_names)].to_numpy()
        if np.isfinite(values).any():
            series_list = [
                Series(name, COLORS[column != "loss"], curves["epoch"].to_numpy(), curves[column].to_numpy())
                for column, name in legend_names.items()
            ]
            y_limits = np.array([min([np.nanmin(values), *y_axis.required_values]), np.nanmax(values)])
            epoch_marker = Series("Model kept", GRAY, np.full(2, selected_epoch), y_limits, "dashed")
            plots.append(Plot(y_axis.title, [*series_list, epoch_marker], _EPOCH_AXIS, y_axis))
    return plots


def plot_flagged_fractions(curves: pd.DataFrame, classes: Sequence[str]) -> list[Plot]:
    """Plot the fraction of labels that training treated as noisy per epoch, for the MAX_CURVES highest classes."""
    # Columns are matched to classes by position: a CSV heading may differ from the class name in whitespace.
    fractions = curves.loc[:, curves.columns.str.startswith("flagged/")].to_numpy().T
    epochs = curves["epoch"].to_numpy()
    lines = [(classes[index], epochs, fractions[index]) for index in find_top_indices(fractions[:, -1], MAX_CURVES)]
    y_axis = Axis("Labels treated as noisy", "percent", (0, max(fractions.max(), 0.05)))
    return [Plot("", panel, _EPOCH_AXIS, y_axis) for panel in _split_into_panels(lines)]


def plot_roc_curves(evidence: Evidence, aucs: Sequence[float | None]) -> list[Plot]:
    """Plot one-vs-rest ROC curves for the MAX_CURVES classes with the lowest `aucs`, skipping those with None."""
    lines = []
    for index in select_curve_classes(aucs):
        targets = evidence.labels[:, index] if evidence.multilabel else evidence.labels == index
        fpr, tpr = _compute_roc_curve(targets[targets >= 0], evidence.get_class_probabilities(index)[targets >= 0])
        # Subsample uniformly in L1 arc length, which preserves the shape of the steep initial segment.
        sampled = np.unique(np.searchsorted(fpr + tpr, np.linspace(0, 2, MAX_ROC_POINTS)))
        lines.append((f"{evidence.classes[index]} (AUC {aucs[index]:.3f})", fpr[sampled], tpr[sampled]))
    axes = Axis("False alarms (1 − specificity)", "percent"), Axis("Cases found (sensitivity)", "percent")
    return [Plot("", [_DIAGONAL, *panel], *axes) for panel in _split_into_panels(lines)]


def plot_reliability(evidence: Evidence) -> list[Plot]:
    """Plot how often a prediction is right against its probability: of the top class, or of every finding."""
    if evidence.multilabel:
        valid_mask = evidence.labels >= 0
        confidence, outcomes = evidence.probabilities[valid_mask], evidence.labels[valid_mask]
    else:
        confidence = evidence.probabilities.max(axis=1)
        outcomes = evidence.probabilities.argmax(axis=1) == evidence.get_label_columns()
    bins = np.minimum(confidence * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(np.uint8)
    counts, confidence_sums, outcome_sums = (np.bincount(bins, weights) for weights in (None, confidence, outcomes))
    if not (is_shown := counts >= MIN_RELIABILITY_COUNT).any():
        return []
    x, y = (sums[is_shown] / counts[is_shown] for sums in (confidence_sums, outcome_sums))
    series_list = [_DIAGONAL, Series("", COLORS[0], x, y), Series("", COLORS[0], x, y, "markers")]
    y_title = "Labelled present" if evidence.multilabel else "Agrees with the label"
    return [Plot("", series_list, Axis("Predicted probability", "percent"), Axis(y_title, "percent"))]


def plot_loss_histograms(evidence: Evidence) -> list[Plot]:
    """Plot one histogram per distinct mixture, up to MAX_HISTOGRAMS, those with two separated components first.

    A run has one mixture in total, one per class, or one per finding and given value.
    """
    classes, given, mixtures = evidence.classes, evidence.given, evidence.mixtures
    groups: list[list[int]]  # the indices of equal mixtures
    if evidence.multilabel and len(mixtures.verdicts) > 1:
        groups = [[2 * index + value] for value in (1, 0) for index in range(len(classes))]
    else:
        groups_by_parameters: dict[bytes, list[int]] = {}
        for index, parameters in enumerate(torch.cat(mixtures[:3], dim=1).numpy()):
            groups_by_parameters.setdefault(parameters.tobytes(), []).append(index)
        groups = sorted(groups_by_parameters.values(), key=len, reverse=True)
    groups.sort(key=lambda indices: mixtures.verdicts[indices[0]] != MixtureFitStatus.SPLIT)

    def plot_group(indices: list[int]) -> Plot | None:
        selection: Any
        if len(mixtures.verdicts) == 1:
            title, selection = "All labels", ...
        elif evidence.multilabel:
            column, value = divmod(indices[0], 2)
            title = f"{classes[column]} labelled {('absent', 'present')[value]}"
            selection = given[:, column] == value, column
        else:
            title, selection = _format_class_list(classes, indices), np.isin(given, indices)
        return _plot_histogram(evidence, title, indices[0], evidence.fitted[selection], evidence.flagged[selection])

    return list(islice(filter(None, map(plot_group, groups)), MAX_HISTOGRAMS))


def plot_tsne(evidence: Evidence, points: np.ndarray) -> list[Plot]:
    """Plot the t-SNE embedding `points` of the stored feature sample, colored by label."""
    series_list = [
        Series(group.name, group.color, points[group.mask, 0], points[group.mask, 1], "scatter")
        for group in group_by_label(evidence.component_labels, evidence.classes)
    ]
    return [Plot("", series_list, Axis(), Axis())] if series_list else []


def _compute_roc_curve(targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive rates from (0, 0) to (1, 1). scikit-learn takes a second to import."""
    ranks = np.unique(-scores, return_inverse=True)[1] + 1
    negatives, positives = (np.bincount(ranks, targets == value).cumsum() for value in (0, 1))
    return negatives / negatives[-1], positives / positives[-1]


def _plot_histogram(
    evidence: Evidence, title: str, mixture_index: int, losses: np.ndarray, flagged: np.ndarray
) -> Plot | None:
    """The audit's flags are the only classification that is drawn, so that the counts equal those of the tables."""
    is_finite = np.isfinite(losses.ravel())
    if not len(losses := losses.ravel()[is_finite].astype(float)):
        return None
    flag_counts = flagged.reshape(len(is_finite), -1).sum(axis=1)  # an image's loss may cover several findings
    counts, edges = np.histogram(losses, HISTOGRAM_BINS)
    flagged_counts = np.histogram(losses[flag_counts[is_finite] > 0], edges)[0]
    series_list = [
        Series("All", GRAY, edges, counts, "bars"),
        Series(f"Flagged ({flag_counts.sum():,})", COLORS[3], edges, flagged_counts, "bars"),
    ]
    status, notes = evidence.mixtures.verdicts[mixture_index], []
    if status == MixtureFitStatus.SPLIT:
        weights, means, variances = (tensor[mixture_index, :, None].double() for tensor in evidence.mixtures[:3])
        # Expected counts per bin, not densities: a narrow component's peak density would far exceed the bars.
        expected = len(losses) * weights * torch.special.ndtr((torch.tensor(edges) - means) / variances.sqrt()).diff()
        centers = (edges[1:] + edges[:-1]) / 2
        for name, values in zip(("Mixture components", ""), expected.clamp_min(0).numpy(), strict=True):
            series_list.append(Series(name, COLORS[0], centers, values, "dashed"))
    else:
        notes.append(f"No mixture: {status}.")
    if held_out_count := flag_counts[~is_finite].sum():
        notes.append(f"{held_out_count:,} of the flags are on held-out images, which are not drawn.")
    axes = Axis(f"Misfit ({evidence.fitted_name})"), Axis("Labels (square-root scale)", "sqrt", (0,))
    return Plot(title, series_list, *axes, " ".join(notes))


def _split_into_panels(lines: Sequence[tuple[str, np.ndarray, np.ndarray]]) -> list[list[Series]]:
    """Split (name, x, y) curves into panels, so that no color repeats within a panel."""
    return [
        [Series(name, color, x, y) for (name, x, y), color in zip(lines[start:], COLORS, strict=False)]
        for start in range(0, len(lines), len(COLORS))
    ]


def _format_class_list(classes: Sequence[str], indices: Sequence[int]) -> str:
    return ", ".join(classes[index] for index in indices) if len(indices) <= 4 else f"{len(indices):,} common classes"

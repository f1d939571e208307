"""data-issues.csv: blank images, outliers, near-duplicates and duplicates. No test label is read."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gmmhm_fast import __version__
from gmmhm_fast.artifacts.data_tables import DATA_ISSUE_COLUMNS, ISSUE_TYPES
from gmmhm_fast.artifacts.tensor_cache import get_cache_path, read_cached_tensors, write_cached_tensors
from gmmhm_fast.audit.near_duplicates import NearDuplicates, find_near_duplicates
from gmmhm_fast.audit.orientation import compute_orientation_scores
from gmmhm_fast.audit.outliers import THRESHOLD, fit_outlier_detector
from gmmhm_fast.data import UNCERTAIN, Dataset
from gmmhm_fast.utils.messages import format_count

_OUTLIER_FIT_ROWS = 50_000  # bounds the copy of the training features


def find_data_issues(dataset: Dataset, labels: np.ndarray, features: Tensor | None) -> pd.DataFrame:
    """Return the table of data-issues.csv, with a row per image or pair. Unusable images are left out.

    Args:
        dataset: N images.
        labels: Their classes [N] or findings [N, C].
        features: [N, F], from a network that was not trained on the images. Without them, only blank, inverted and
            rotated images and duplicates are listed.
    """
    manifest, flat_mask = dataset.manifest, dataset.cache.entries["is_flat"]
    labels = labels.copy()
    labels[manifest.splits == "test"] = UNCERTAIN
    records: list[tuple[str, int, float, int]] = []  # the issue, the row, the score, and the other row or -1
    records += [("blank", row, np.nan, -1) for row in np.flatnonzero(flat_mask & (manifest.splits != "")).tolist()]
    rows = np.flatnonzero(~flat_mask & (manifest.splits != ""))
    _, first_indices, copy_codes = np.unique(dataset.copy_ids[rows], return_index=True, return_inverse=True)
    train_rows = np.random.default_rng(0).permutation(rows[manifest.splits[rows] == "train"])[:_OUTLIER_FIT_ROWS]
    train_labels = torch.from_numpy(labels[train_rows])
    scores = compute_orientation_scores(dataset.cache.entries["thumbnail"]["luma"], train_rows, labels)
    if features is not None and (detector := fit_outlier_detector(features[train_rows], train_labels)):
        scores = np.maximum(scores, detector.compute_scores(features).numpy())
    outliers = sorted(rows[scores[rows] > THRESHOLD], key=lambda row: -scores[row])
    records += [("outlier", row, scores[row], -1) for row in outliers]
    if features is not None:
        pairs, correlations = _load_near_duplicates(dataset, features, np.sort(rows[first_indices]))
        near_duplicates = zip(pairs.tolist(), correlations, strict=True)
        records += [("near-duplicate", row, score, other) for (other, row), score in near_duplicates]
    originals = rows[first_indices][copy_codes]
    records += [("duplicate", int(row), 1, other) for row, other in zip(rows, originals, strict=True) if row != other]

    def describe_image(row: int) -> tuple[str, str, str]:
        if row < 0:
            return "", "", ""
        indices = np.flatnonzero(labels[row] == 1) if manifest.multilabel else [labels[row]]
        names = (manifest.classes[index] for index in indices if index >= 0)
        return manifest.images[row], str(manifest.splits[row]), "|".join(names)

    def describe_issue(issue: str, row: int, score: float, other: int) -> tuple[Any, ...]:
        crosses_splits = other >= 0 and manifest.splits[row] != manifest.splits[other]
        pair_labels = labels[[row, other]]
        labels_differ = other >= 0 and ((pair_labels[0] != pair_labels[1]) & (pair_labels >= 0).all(axis=0)).any()
        flags = int(crosses_splits), int(labels_differ)
        return issue, *describe_image(row), round(float(score), 3), *describe_image(other), *flags

    table = pd.DataFrame([describe_issue(*record) for record in records], None, list(DATA_ISSUE_COLUMNS), object)
    return table.astype({name: dtype for name, dtype in DATA_ISSUE_COLUMNS.items() if dtype is not str})


def _load_near_duplicates(dataset: Dataset, features: Tensor, rows: np.ndarray) -> NearDuplicates:
    """Return the result of `find_near_duplicates`, from the cache if an earlier run had the same inputs."""
    description = f"near-duplicates {__version__} {dataset.fingerprint['images']} {dataset.preprocessing}"
    path = get_cache_path(description, rows.tobytes(), features.contiguous().numpy().data)
    if (tensors := read_cached_tensors(path)) is None:
        arrays = find_near_duplicates(features, dataset.cache, rows)._asdict()
        write_cached_tensors(path, tensors := {name: torch.from_numpy(array) for name, array in arrays.items()})
    return NearDuplicates(**{name: tensor.numpy() for name, tensor in tensors.items()})


def summarize_data_issues(table: pd.DataFrame) -> str:
    """Return a phrase such as `3 outliers, 2 near-duplicates (pairs across splits: 1, with different labels: 0)`."""
    counts = {issue: int((table["issue"] == issue).sum()) for issue in ISSUE_TYPES}
    phrases = [format_count(count, issue + " image" * (issue == "blank")) for issue, count in counts.items() if count]
    summary = ", ".join(phrases) or "none found"
    crossing_count, conflict_count = table["crosses_splits"].sum(), table["labels_differ"].sum()
    if crossing_count or conflict_count:
        summary += f" (pairs across splits: {crossing_count:,}, with different labels: {conflict_count:,})"
    return summary

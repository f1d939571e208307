"""A stratified, grouped validation split, for datasets without a usable one."""

from dataclasses import replace

import numpy as np

from gmmhm_fast.data.grouping import compute_component_ids
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.utils.arrays import split_by_key
from gmmhm_fast.utils.messages import format_count

_SUFFICIENT_VAL_COUNT = 100  # a validation split of this size is always usable
_MIN_VAL_FRACTION = 0.05  # for a smaller one, relative to the training split


def ensure_validation_split(manifest: Manifest, copy_ids: np.ndarray, fraction: float, seed: int) -> Manifest:
    """Return `manifest` with a usable validation split: its own, or one drawn from its train and val rows.

    Args:
        manifest: The dataset, with N rows.
        copy_ids: [N], equal for copies of one image. They stay in one split, as do a patient's images.
        fraction: The approximate fraction of each class to hold out.
        seed: The seed of the random selection.
    """
    train_rows, val_rows = manifest.rows("train"), manifest.rows("val")
    if not len(train_rows):
        raise ValueError(f"{manifest.source} has no training images")
    if val_count := len(val_rows):
        missing_mask = (manifest.count_classes(val_rows) == 0) & (manifest.count_classes(train_rows) > 0)
        lacks_class = not manifest.multilabel and missing_mask.any()
        if val_count >= _SUFFICIENT_VAL_COUNT or (val_count >= _MIN_VAL_FRACTION * len(train_rows) and not lacks_class):
            return manifest
        reason = "lacks a class" if lacks_class else "is too small"
        manifest = manifest.with_notes(
            f"The validation split of {format_count(val_count, 'image')} {reason}, so it is merged into training"
        )
    rows = np.flatnonzero(manifest.splits != "test")
    group_ids = compute_group_ids(manifest.patients[rows], copy_ids[rows])
    strata = _compute_strata(manifest, rows, group_ids)
    val_mask = _sample_groups(np.bincount(group_ids), strata, fraction, seed)[group_ids]
    if not val_mask.any():
        raise ValueError(f"{manifest.source} has too few patients or distinct images to hold out a validation split")
    splits = manifest.splits.astype("U5")
    splits[rows] = np.where(val_mask, "val", "train")
    suffix = ", by patient" if manifest.patients[rows].any() else ""
    return replace(manifest, splits=splits).with_notes(
        f"Held out {val_mask.sum():,} of {len(rows):,} training images for validation{suffix}"
    )


def compute_group_ids(patients: np.ndarray, copy_ids: np.ndarray) -> np.ndarray:
    """Return int64 [N]: the connected components of the graph that links each image to its patient and its copies."""
    return compute_component_ids(len(patients), patients, copy_ids + 1)


def _compute_strata(manifest: Manifest, rows: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the frequency rank of each group's rarest class or finding, or C for a group with no finding."""
    frequency_ranks = np.argsort(np.argsort(manifest.count_classes(rows), kind="stable"))
    targets = manifest.targets[rows]
    strata = np.full(group_ids.max() + 1, len(frequency_ranks))
    images, classes = np.nonzero(targets == 1) if manifest.multilabel else (np.arange(len(rows)), targets)
    np.minimum.at(strata, group_ids[images], frequency_ranks[classes])
    return strata


def _sample_groups(group_sizes: np.ndarray, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of random groups that fill each stratum's quota: at least one group, but never all of them."""
    quotas = fraction * np.bincount(strata, group_sizes)
    oversize_keys = np.where(group_sizes > 2 * quotas[strata], group_sizes, 0)  # these sort last, by ascending size
    order = np.lexsort((np.random.default_rng(seed % 2**64).random(len(group_sizes)), oversize_keys, strata))
    selected_mask = np.zeros(len(group_sizes), bool)
    for members in split_by_key(order, strata):
        sizes = group_sizes[members]
        # Without these annotations, mypy spends 40 s on NumPy's overloads.
        midpoints: np.ndarray = sizes.cumsum() - sizes / 2
        stratum: int = strata[members[0]]
        group_count = np.count_nonzero(midpoints <= float(quotas[stratum]))
        selected_mask[members[: min(max(group_count, 1), len(members) - 1)]] = True
    return selected_mask

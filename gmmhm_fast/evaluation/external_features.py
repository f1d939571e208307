"""The inputs of a stored run that was trained on another program's features, and therefore has no backbone."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.fingerprint import FEATURES_KEY, Fingerprint, check_fingerprint
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Batch, Manifest
from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.models.feature_files import FeatureTable, read_feature_table

type FeatureFile = str | os.PathLike[str] | None


def read_run_features(
    run: Path, network: Classifier, features: FeatureFile, manifest: Manifest | None = None
) -> FeatureTable | None:
    """Read `features`, which a run needs if and only if it has no backbone. Return None if it has one."""
    if network.has_backbone:
        if features:
            raise ValueError(f"{run} computes features with its own backbone, so omit --features")
        return None
    if not features:
        raise ValueError(
            f"{run} was trained on another program's features and has no backbone: "
            "compute the same features for these images, and pass them with --features"
        )
    table, expected_count = read_feature_table(features, manifest), len(network.neck.get_buffer("mean"))
    if table.feature_count != expected_count:
        raise ValueError(f"{table.path} has {table.feature_count:,} features, and {run} takes {expected_count:,}")
    return table


def read_training_features(run: Path, manifest: Manifest | None, fingerprint: Fingerprint) -> FeatureTable:
    """Read the file that the run was trained on, unless it has changed. `manifest` is as in `read_feature_table`."""
    path = TrainConfig.from_yaml(run / files.CONFIG).features
    table = read_feature_table(path, manifest)
    prefix = f"{path} is not what {run} was trained on, so name a file with --features"
    check_fingerprint(fingerprint, {FEATURES_KEY: table.compute_digest()}, prefix)
    return table


def iterate_feature_batches(
    table: FeatureTable, names: Any, paths: Any, rows: np.ndarray, size: int, device: torch.device
) -> Iterator[Batch]:
    """Yield the features of the images `rows`, which index `names` and `paths`, in batches of `size`."""
    features = table.select_features([names[row] for row in rows], [paths[row] for row in rows])
    for values, indices in zip(features.split(size), torch.from_numpy(rows).split(size), strict=True):
        yield Batch(values.to(device), indices.to(device), len(values), len(values))

"""The training set of a run of format version 1, which stored its images' names and paths but not their content."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gmmhm_fast.artifacts.evidence import read_evidence
from gmmhm_fast.artifacts.fingerprint import Fingerprint, check_fingerprint
from gmmhm_fast.artifacts.training_set import create_records
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Manifest
from gmmhm_fast.data.cache import NO_PIXELS, ProgressCallback, open_cache
from gmmhm_fast.data.dataset import compute_fingerprint
from gmmhm_fast.data.grouping import compute_component_ids
from gmmhm_fast.data.holdout import ensure_validation_split
from gmmhm_fast.data.manifest import SPLIT_ALIASES
from gmmhm_fast.utils.arrays import to_string_array


def recover_from_evidence(
    directory: Path, manifests: Sequence[Manifest], progress: ProgressCallback
) -> tuple[np.ndarray, int]:
    """Return the records of the audited images that can still be read, and the number of those that cannot.

    An image is located by its stored path, or else by its name in one of `manifests` that has most of the stored
    names: the dataset after a move. Split directories in a name are ignored if the name itself is absent.
    """
    evidence = read_evidence(directory)
    locations = [(path, "") for path in evidence.paths]  # path and patient
    missing_rows = {row for row, path in enumerate(evidence.paths) if not os.path.isfile(path)}
    for manifest in manifests:
        values = list(zip(manifest.paths, manifest.patients, strict=True))
        by_name = dict(zip(manifest.images, values, strict=True))
        by_stripped_name = dict(zip(map(_strip_split_directories, manifest.images), values, strict=True))
        matches = [
            by_name.get(name) or by_stripped_name.get(_strip_split_directories(name)) for name in evidence.images
        ]
        if 2 * matches.count(None) < len(matches):
            locations = [
                (match if row in missing_rows else None) or locations[row] for row, match in enumerate(matches)
            ]
        patient_by_path = dict(values)
        locations = [(path, patient or patient_by_path.get(path, "")) for path, patient in locations]
        missing_rows = {row for row in missing_rows if locations[row][0] == evidence.paths[row]}
    paths, patients = zip(*locations, strict=True)
    entries = open_cache(str(manifests[0].source), paths, NO_PIXELS, progress=progress).entries
    records = create_records(entries, to_string_array(patients), np.array(evidence.splits))
    return records[records["digest"] != 0], int(np.count_nonzero(records["digest"] == 0))


def recover_from_fingerprint(
    fingerprint: Fingerprint, config: TrainConfig, manifest: Manifest, progress: ProgressCallback
) -> np.ndarray | None:
    """Return the records if `manifest` has exactly the run's images, and otherwise None.

    Raises:
        ValueError: It has those images in other splits, so the training images are among them but unknown.
    """
    entries = open_cache(str(manifest.source), list(manifest.paths), NO_PIXELS, progress=progress).entries
    digests = entries["digest"]
    if compute_fingerprint(manifest, digests)["images"] != fingerprint["images"]:
        return None
    if config.val_fraction:
        copy_ids = compute_component_ids(len(digests), digests)
        with suppress(ValueError):  # no training split: reported as a mismatch below
            manifest = ensure_validation_split(manifest, copy_ids, config.val_fraction, config.seed)
    current = {"splits": compute_fingerprint(manifest, digests)["splits"]}
    check_fingerprint(fingerprint, current, f"{manifest.source} has the run's training images, but which is unknown")
    return create_records(entries, manifest.patients, manifest.splits)[manifest.splits != "test"]


def _strip_split_directories(name: str) -> str:
    return "/".join(part for part in name.split("/") if part.lower() not in SPLIT_ALIASES)

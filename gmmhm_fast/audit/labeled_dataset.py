"""The dataset that a run's settings define: read, split, and with synthetic noise and verdicts applied."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gmmhm_fast.artifacts.fingerprint import GROUPS_KEY, Fingerprint
from gmmhm_fast.audit.verdicts import apply_verdicts
from gmmhm_fast.audit.verdicts.csv_file import format_digests
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Dataset, Manifest, Preprocessing, TableOptions, open_dataset, read_manifest
from gmmhm_fast.labels.synthetic_noise import add_noise, check_noise
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.arrays import factorize
from gmmhm_fast.utils.storage import compute_digest


class LabeledDataset(NamedTuple):
    dataset: Dataset  # an unusable image keeps its row, and is in no split
    labels: np.ndarray  # of every row, after synthetic noise and verdicts
    unreviewed: np.ndarray  # the same before the verdicts; the noise rate is estimated from these
    confirmed: np.ndarray  # bool, of the labels' shape: a reviewer has confirmed or corrected the label
    noise: dict[str, Any] | None  # a summary of the synthetic noise, for metrics.json
    verdicts: list[dict[str, str]]
    fingerprint: dict[str, str]  # digests of the images, labels, splits, verdicts and groups

    @property
    def manifest(self) -> Manifest:
        return self.dataset.manifest


def load_manifest(config: TrainConfig) -> Manifest:
    """Read `config.data` with the label file settings of `config`."""
    if not config.data:
        raise ValueError("no data was given: name class directories, a chest X-ray download or a label file")
    return read_manifest(config.data, TableOptions(**config.get_label_file_settings()))


def restore_grouping[Config: TrainConfig](config: Config, stored_fingerprint: Fingerprint) -> Config:
    """Return the settings with which to load the data of a stored run, so that it keeps its hold-out and groups.

    A run that began in format version 1 grouped only identical files and the patients that its reader supplied.
    """
    if stored_fingerprint and GROUPS_KEY not in stored_fingerprint:
        return replace(config, match_copies=False, dicom_patients=False)
    return config


def uses_consensus(config: TrainConfig, manifest: Manifest) -> bool:
    """Synthetic noise corrupts the majority's labels, which a consensus of the original votes would restore."""
    return manifest.votes is not None and config.consensus != "majority" and config.noise == "none"


def load_labeled_dataset(
    config: TrainConfig, manifest: Manifest, preprocessing: Preprocessing, device: torch.device, progress: Progress
) -> LabeledDataset:
    """Decode the images of `manifest`, hold out a validation split, add synthetic noise, and apply the verdicts.

    Validation labels get noise too, since real ones are no cleaner than the training labels; test labels never do.
    Verdicts come last: they refer to the labels that a report showed, and must not change the hold-out or the noise.
    """
    if config.noise != "none":  # reject an invalid specification before decoding the images
        check_noise(manifest.targets[manifest.labeled_mask], config.noise, manifest.classes)
    if missing_paths := [path for path in config.verdict_paths if not os.path.isfile(path)]:
        raise FileNotFoundError(f"there is no file of verdicts at {' or '.join(missing_paths)}")
    if manifest.votes and uses_consensus(config, manifest) and not manifest.multilabel:
        voted_labels = manifest.votes.compute_majority(break_ties=True)
        manifest = replace(manifest, targets=np.where(manifest.splits == "test", manifest.targets, voted_labels))
    dataset = open_dataset(
        manifest,
        preprocessing,
        device,
        config.loader,
        val_fraction=config.val_fraction,
        seed=config.seed,
        skip_bad_images=config.skip_bad_images,
        progress=partial(progress.update_task, "Reading images"),
        match_copies=config.match_copies,
        dicom_patients=config.dicom_patients,
    )
    labels, noise = dataset.manifest.targets.copy(), None
    if config.noise != "none":
        row_mask = dataset.manifest.splits != "test"
        # Instance-dependent noise reads the thumbnails, so that it is the same for every backbone.
        pixels = dataset.cache.entries["thumbnail"]["luma"][row_mask].reshape(row_mask.sum(), -1)
        noisy = add_noise(labels[row_mask], config.noise, dataset.manifest.classes, config.seed, features=pixels)
        labels[row_mask] = noisy.labels.numpy()
        noise = noisy.to_metrics()
    digests = format_digests(dataset.cache.entries["digest"])
    review = apply_verdicts(config.verdict_paths, manifest, dataset.manifest, labels, dataset.content_ids, digests)
    fingerprint = dataset.fingerprint | {"verdicts": review.digest}
    if config.match_copies or config.dicom_patients:
        fingerprint[GROUPS_KEY] = compute_digest(
            factorize(dataset.groups[dataset.manifest.splits != "test"])[0].tobytes()
        )
    if dataset.manifest.votes and uses_consensus(config, manifest):
        votes = dataset.manifest.votes.select_rows(np.flatnonzero(dataset.manifest.splits != "test"))
        arrays = votes.offsets, factorize(votes.annotator_indices)[0], votes.labels
        fingerprint["votes"] = compute_digest(*(array.tobytes() for array in arrays))
    usable = replace(dataset.manifest, splits=np.where(review.unusable, "", dataset.manifest.splits))
    if review.unusable.any() and not len(usable.rows("train")):
        raise ValueError("the verdicts mark every training image as unusable")
    dataset = replace(dataset, manifest=usable.with_notes(*review.notes))
    return LabeledDataset(dataset, review.labels, review.unreviewed, review.confirmed, noise, review.rows, fingerprint)

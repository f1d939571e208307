"""The images that `evaluate` scores: never one that the run trained on."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.fingerprint import check_fingerprint
from gmmhm_fast.artifacts.model_file import ModelFile
from gmmhm_fast.artifacts.training_set import RECORD_DTYPE, create_records, read_training_set
from gmmhm_fast.audit.labeled_dataset import load_labeled_dataset, load_manifest, restore_grouping
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Dataset, open_dataset
from gmmhm_fast.data.checks import SKIPPED_PREFIX
from gmmhm_fast.evaluation import version_1
from gmmhm_fast.evaluation.overlap import Overlap, find_overlap
from gmmhm_fast.evaluation.stored_reading import restore_reading
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.messages import format_count


class Selection(NamedTuple):
    split: str  # "test", "val" or "all"
    dataset: Dataset
    rows: np.ndarray  # of `dataset`, to score
    labels: np.ndarray  # of all its rows
    excluded: dict[str, int]  # the number of images that were left out, by reason
    notes: list[str]


class ImageSelector:
    """Selects the images of `data` (by default the run's own) on which to score `model`, from the run in `directory`.

    `columns` are label file settings, where they differ from the run's.
    """

    def __init__(
        self,
        directory: Path,
        model: ModelFile,
        data: str | os.PathLike[str] | None,
        columns: Mapping[str, Any],
        device: torch.device,
        progress: Progress,
    ) -> None:
        self._directory, self._model, self._device, self._progress = directory, model, device, progress
        self._report_reading = partial(progress.update_task, "Reading images")
        config_path = directory / files.CONFIG
        stored_config = TrainConfig.from_yaml(config_path) if config_path.exists() else TrainConfig()
        self.training_data = training_data = stored_config.data
        config = replace(model.config, data=str(data or training_data), loader="cache")
        default_columns = TrainConfig(uncertain=config.uncertain).get_label_file_settings()
        if unknown := columns.keys() - default_columns.keys():
            raise TypeError(f"evaluate has no setting {min(unknown)!r}")
        is_new_directory = os.path.isdir(config.data) and not os.path.isdir(training_data)
        if columns.keys() - {"uncertain", "image_directory"} or is_new_directory:
            config = replace(config, **default_columns)
        if config.data == training_data:
            config = replace(config, image_directory=stored_config.image_directory)
        config = replace(config, **columns)
        self.config = restore_reading(config, directory, model.fingerprint, model.multilabel, model.preprocessing)
        self.manifest = load_manifest(self.config).with_classes(model.classes, model.multilabel)

    def select_images(self, match_patients: bool) -> Selection:
        """Select the test split, or without one all images, except for those that the run has seen.

        If no image is left and there is no test split, select those that the run held out. Otherwise raise ValueError.
        """
        config, test_rows = self.config, self.manifest.rows("test")
        # Without splits, `open_dataset` reports no leak within the data: only overlap with the run matters.
        manifest = self.manifest.select_rows(test_rows) if len(test_rows) else self.manifest
        dataset = open_dataset(
            replace(manifest, splits=np.full(len(manifest), "test")),
            self._model.preprocessing,
            self._device,
            "cache",
            val_fraction=0,
            skip_bad_images=config.skip_bad_images,
            progress=self._report_reading,
            match_copies=False,
            dicom_patients=config.dicom_patients,
        )
        is_training_data = dataset.fingerprint["images"] == self._model.fingerprint["images"]
        stored_records = read_training_set(self._directory, self._model.fingerprint)
        has_hold_out = not len(test_rows) and (is_training_data or config.data == self.training_data)
        if has_hold_out and (selection := self._repeat_hold_out(stored_records is None, match_patients)):
            return selection

        seen, notes = (stored_records, []) if stored_records is not None else self._recover_records()
        notes += [note for note in dataset.manifest.notes if note.startswith(SKIPPED_PREFIX)]
        evaluated = create_records(dataset.cache.entries, dataset.manifest.patients, dataset.manifest.splits)
        overlap = find_overlap(seen, evaluated, config.match_copies, config.dicom_patients, match_patients)
        split, mask = "test" if len(test_rows) else "all", overlap.unseen
        if split == "all" and not mask.any():
            split, mask = "val", overlap.held_out
        selection = Selection(split, dataset, np.arange(len(mask)), dataset.manifest.targets, {}, notes)
        return _exclude_rows(
            selection, overlap, mask, f"the test split of {config.data}" if len(test_rows) else config.data
        )

    def _repeat_hold_out(self, required: bool, match_patients: bool) -> Selection | None:
        """Return the run's validation split with its noise and verdicts, or None if the inputs have changed.

        If it is `required`, changed inputs raise ValueError instead.
        """
        config, model = restore_grouping(self.config, self._model.fingerprint), self._model
        if (self._directory / files.VERDICTS).exists():
            config = replace(config, verdicts=str(self._directory / files.VERDICTS))
        try:
            data = load_labeled_dataset(config, self.manifest, model.preprocessing, self._device, self._progress)
            prefix = f"{config.data} has no test split and has changed, so the images held out of it are unknown"
            check_fingerprint(model.fingerprint, data.fingerprint, prefix)
        except ValueError:
            if required:
                raise
            return None
        if not len(val_rows := data.manifest.rows("val")):
            raise ValueError(f"the run trained on all of {config.data}: name other data to evaluate on")
        # A version-1 hold-out can share copies and DICOM patients with the training split.
        records = create_records(data.dataset.cache.entries, data.manifest.patients, data.manifest.splits)
        seen, options = records[data.manifest.rows("train")], (self.config.match_copies, self.config.dicom_patients)
        overlap = find_overlap(seen, records[val_rows], *options, match_patients)
        selection = Selection("val", data.dataset, val_rows, data.labels, {}, [])
        return _exclude_rows(selection, overlap, overlap.unseen, f"the validation split of {config.data}")

    def _recover_records(self) -> tuple[np.ndarray, list[str]]:
        """Return what the run's other files tell of its training set, and a note on what they do not."""
        model, prefix = self._model, f"The run has no {files.TRAINING_SET}, so"
        if model.seen_digests is not None:
            records = np.zeros(len(model.seen_digests), RECORD_DTYPE)
            records["digest"] = model.seen_digests
            return records, [f"{prefix} its training files are recognised, but not copies of them or their patients"]
        if (self._directory / files.EVIDENCE).is_file():
            manifests = [self.manifest]
            if self.training_data != self.config.data:
                with suppress(ValueError, OSError):  # the run's data has moved
                    manifests.insert(0, load_manifest(replace(model.config, data=self.training_data)))
            records, missing_count = version_1.recover_from_evidence(self._directory, manifests, self._report_reading)
            note = f"{prefix} {format_count(missing_count, 'training image')} that cannot be found would be missed"
            return records, [note] if missing_count else []
        recovered = version_1.recover_from_fingerprint(
            model.fingerprint, self.config, self.manifest, self._report_reading
        )
        if recovered is None:
            return np.zeros(0, RECORD_DTYPE), [f"{prefix} its training images cannot be recognised"]
        return recovered, []


def _exclude_rows(selection: Selection, overlap: Overlap, keep_mask: np.ndarray, scope: str) -> Selection:
    """Keep the rows in `keep_mask`, and count the others by reason. If none is left, an error names `scope`."""
    image_count, patient_count = (int((mask & ~keep_mask).sum()) for mask in (overlap.same_image, overlap.same_patient))
    phrases = []
    if image_count:
        phrases.append(f"{format_count(image_count, 'image')} that the run trained or validated on")
    if patient_count:
        phrases.append(
            f"{format_count(patient_count, 'image')} of patients that the run trained or validated on "
            "(pass --no-match-patients if equal IDs are different people)"
        )
    if not keep_mask.any():
        raise ValueError(f"{scope} has only {', and '.join(phrases)}: name other data to evaluate on")
    return selection._replace(
        rows=selection.rows[keep_mask],
        excluded={"same_image": image_count, "same_patient": patient_count},
        notes=[*selection.notes, *(f"Left out {phrase}" for phrase in phrases)],
    )

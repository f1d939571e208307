"""A comparison: one run for each method, noise setting and seed, in one resumable directory."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.comparison import OUTCOME_FILE, RunResult, slugify
from gmmhm_fast.artifacts.evidence import read_evidence
from gmmhm_fast.artifacts.fingerprint import Fingerprint, check_fingerprint
from gmmhm_fast.artifacts.run_directory import inherit_stored_settings
from gmmhm_fast.audit.labeled_dataset import LabeledDataset, load_labeled_dataset, load_manifest, restore_grouping
from gmmhm_fast.config.settings import CALIBRATION_SETTINGS, LABEL_FILE, SETTINGS, ResolvedConfig, TrainConfig
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.evaluation.metrics import get_thresholds, resample_primary_metric
from gmmhm_fast.labels.synthetic_noise import check_noise
from gmmhm_fast.labels.task import infer_task
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training import builder
from gmmhm_fast.training.trainer import Trainer
from gmmhm_fast.utils.messages import format_suggestion

RESAMPLE_COUNT = 1000


class RunSpec(NamedTuple):
    """One run of a comparison. `noise` and `method` are the strings that the user wrote."""

    noise: str
    method: str
    config: ResolvedConfig
    directory: Path


class Comparison:
    """A grid of runs. The constructor validates it, and checks that `out` has no run with other settings or data.

    A method is a name with optional settings of its own, as in `gmm-hm:preset=paper,epochs=20`. For one seed, all
    methods get the same hold-out and label noise, so their differences are paired.

    Example:
        >>> Comparison(TrainConfig(data="scans"), "comparison", ["ce", "gmm-hm"], ["symmetric:0.4"], [0]).train_all()
    """

    def __init__(
        self,
        config: TrainConfig,
        out: str | os.PathLike[str],
        methods: Sequence[str],
        noises: Sequence[str],
        seeds: Sequence[int | str],
        progress: Progress | None = None,
    ) -> None:
        self.directory, self.context = Path(out), DistributedContext.initialize(config.device)
        self.progress = progress if progress is not None and self.context.is_main_process else Progress()
        self.manifest = load_manifest(config)
        self._grouping = _read_any_fingerprint(self.directory)  # later runs get the hold-out of the stored ones
        if not len(self.manifest.rows("test")):
            raise ValueError(f"a comparison needs a test split, and {config.data} has none")
        self.specs = [self._create_spec(config, *values) for values in itertools.product(seeds, noises, methods)]
        if not self.specs:
            raise ValueError("a comparison needs at least one method, noise setting and seed")
        directories = [spec.directory for spec in self.specs]
        if len(set(directories)) < len(directories):
            raise ValueError(f"two runs would share {max(directories, key=directories.count)}: name each one once")
        self._fingerprints: dict[tuple[int, str], Fingerprint] = {}  # of the data, by seed and noise
        self.test_patients = np.zeros(0, object)  # known once the data is loaded, since DICOM headers can name them
        self._pending = [spec for spec in self.specs if not self._check_stored_run(spec)]
        if any(count != len(self._pending) for count in self.context.all_gather_object(len(self._pending))):
            raise ValueError(f"the processes see different runs: put {self.directory} on storage that all share")

    def train_all(self) -> list[RunResult]:
        """Train the unfinished runs, seed by seed. Return every run's result, or [] outside the main process."""
        for number, spec in enumerate(self._pending, len(self.specs) - len(self._pending) + 1):
            self.progress.log_message(
                f"Run {number} of {len(self.specs)}: {spec.method}, noise {spec.noise}, seed {spec.config.seed}"
            )
            self._train_run(spec)
        self._pending = []
        return [_read_result(spec, self.test_patients) for spec in self.specs] if self.context.is_main_process else []

    def _create_spec(self, base_config: TrainConfig, seed: int | str, noise: str, method: str) -> RunSpec:
        settings: dict[str, Any] = {**_parse_method(method), "noise": noise, "seed": seed}
        config = dataclasses.replace(base_config, **settings)
        if config.noise != "none":
            check_noise(self.manifest.targets[:1], config.noise, self.manifest.classes)
        # A new seed or noise setting gets the values of the method's stored runs, so that all are comparable.
        if stored_path := min(self.directory.glob(f"runs/*/{slugify(method)}/*/{files.CONFIG}"), default=None):
            config = inherit_stored_settings(config, stored_path.parent)
        class_count, task = len(self.manifest.classes), infer_task(self.manifest.targets)
        config = builder.resolve_config(config, class_count, task, self.manifest.count_outside_test())
        directory = self.directory / "runs" / slugify(noise) / slugify(method) / f"seed-{config.seed}"
        return RunSpec(noise, method, config, directory)

    def _check_stored_run(self, spec: RunSpec) -> bool:
        """Return whether the run is finished. Raise `ValueError` if it has other settings or inputs than `spec`."""
        _, _, config, directory = spec
        is_finished = (directory / OUTCOME_FILE).exists()
        if (directory / files.CONFIG).exists():
            stored_config = TrainConfig.from_yaml(directory / files.CONFIG)
            # A finished run is not calibrated again, so here these settings must not change either.
            config.check_resumable(stored_config, f"{directory} ran", fixed=CALIBRATION_SETTINGS)
        if is_finished:  # otherwise its trainer checks the inputs
            stored = files.read_tensors(directory / OUTCOME_FILE)[1]["fingerprint"]
            check_fingerprint(stored, self._load_fingerprint(config), f"the inputs have changed since {directory} ran")
        return is_finished

    def _load_fingerprint(self, config: ResolvedConfig) -> Fingerprint:
        if (key := (config.seed, config.noise)) not in self._fingerprints:
            config, preprocessing = restore_grouping(config, self._grouping), Preprocessing(config.image_size)
            data = load_labeled_dataset(config, self.manifest, preprocessing, self.context.device, self.progress)
            self._register_data(config, data)
        return self._fingerprints[key]

    def _register_data(self, config: ResolvedConfig, data: LabeledDataset) -> Fingerprint:
        """Store the test patients, and return the first fingerprint registered for the seed and noise of `config`."""
        self.test_patients = data.manifest.patients[data.manifest.rows("test")]
        return self._fingerprints.setdefault((config.seed, config.noise), data.fingerprint)

    def _is_finished(self, spec: RunSpec) -> bool:
        """Check the stored run again, since another job may have trained it. All processes get the same result."""
        return any(self.context.all_gather_object(self.context.is_main_process and self._check_stored_run(spec)))

    def _train_run(self, spec: RunSpec) -> None:
        if self._is_finished(spec):
            return
        trainer = Trainer(spec.config, spec.directory, resume=True, progress=self.progress, grouping=self._grouping)
        fingerprint, directory = trainer.session.data.fingerprint, trainer.session.directory
        expected = self._register_data(spec.config, trainer.session.data)
        check_fingerprint(expected, fingerprint, f"cannot train {spec.directory} on the inputs of the other runs")
        try:
            if self.context.is_main_process:
                directory.acquire_lock()  # reentrant: it is held after `fit`, until the outcome is written
            if self._is_finished(spec):
                return
            header = {"metrics": trainer.fit(score_last=True), "fingerprint": trainer.session.fingerprint}
            if self.context.is_main_process:
                files.write_tensors(spec.directory / OUTCOME_FILE, {}, header)
                (spec.directory / files.CHECKPOINT).unlink()  # twice the model's size, and no longer needed
        finally:
            directory.release_lock()


def _read_any_fingerprint(directory: Path) -> Fingerprint:
    paths = (path for name in (OUTCOME_FILE, files.CHECKPOINT) for path in directory.glob(f"runs/*/*/*/{name}"))
    return next((files.read_tensors(path)[1]["fingerprint"] for path in paths), {})


def _read_result(spec: RunSpec, patients: np.ndarray) -> RunResult:
    noise, method, config, directory = spec
    metrics, evidence = files.read_tensors(directory / OUTCOME_FILE)[1]["metrics"], read_evidence(directory)
    thresholds, sample = get_thresholds(metrics), (evidence.components, evidence.component_labels)
    labels = evidence.get_label_columns()
    resampled = resample_primary_metric(evidence.probabilities, labels, patients, RESAMPLE_COUNT, thresholds)
    return RunResult(noise, method, config.seed, config.epochs, metrics, *sample, resampled)


def _parse_method(text: str) -> dict[str, str]:
    """Parse `METHOD[:NAME=VALUE,...]` into settings."""
    method, _, assignments = text.partition(":")
    # The data and the seed must be the same for all methods, or the differences would not be paired.
    allowed_names = [
        name
        for name, field in SETTINGS.items()
        if field.metadata["group"] not in ("Data", LABEL_FILE) and name not in ("method", "seed", "device")
    ]
    settings = {"method": method}
    for assignment in filter(str.strip, assignments.split(",")):
        key, separator, value = assignment.partition("=")
        name = key.strip().lower().replace("-", "_")
        if not separator:
            raise ValueError(f"a method must look like ce or gmm-hm:preset=paper,epochs=20, not {text!r}")
        if name not in allowed_names:
            raise ValueError(f"a method cannot have its own {key.strip()!r}{format_suggestion(name, allowed_names)}")
        settings[name] = value.strip()
    return settings

"""One cell of `bench.accuracy`: its label file, and the scores of each method on it."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from bench import accuracy_peers as peers
from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.audit.labeled_dataset import load_manifest
from gmmhm_fast.labels.kernel_ridge import KernelRidge
from gmmhm_fast.labels.probe import compute_standardization
from gmmhm_fast.models.feature_files import read_feature_table
from gmmhm_fast.training.builder import TrainingSession
from gmmhm_fast.utils.arrays import factorize

IMAGE_SIZE = 32  # the features are given, so the images serve only the checks for copies and instance-dependent noise
type Scores = dict[str, float]  # in percent: accuracy, or for findings mean AUC


_last_ridges: dict[tuple[int, ...], KernelRidge] = {}  # by the number of landmarks


def _reuse_kernel_ridge(features: Tensor, labeled_mask: Tensor, groups: Tensor, *size: int) -> KernelRidge:
    """It depends on no label, so the label sets of one seed share it."""
    if not (size in _last_ridges and _last_ridges[size].features.equal(features)):
        _last_ridges[size] = KernelRidge(features, labeled_mask, groups, *size)
    return _last_ridges[size]


class Cell(NamedTuple):
    dataset: str
    backbone: str
    labels: str  # a column of CIFAR-10N's label file, or a value of `noise`
    seed: int


class CellRunner:
    """Trains on one cell. In `development`, the test split is replaced by a fifth of the training patients."""

    def __init__(self, cell: Cell, source: Path, feature_path: Path, directory: Path, development: bool) -> None:
        self.cell, self.source, self.feature_path = cell, source, feature_path
        self.directory, self.development = directory, development
        self.has_real_noise = cell.dataset == "cifar10n"

    def train_method(self, method: str) -> Scores:
        """Score the model that `Trainer.fit` selects. `method` is as in `gmmhm compare`: `gmm-hm:threshold=0`."""
        name, _, overrides = method.partition(":")
        with (
            tempfile.TemporaryDirectory() as output_directory,
            mock.patch("gmmhm_fast.training.results._run_audit", return_value=None),  # it does not change the model
            mock.patch("gmmhm_fast.labels.kernel_probe.KernelRidge", _reuse_kernel_ridge),
        ):
            settings = dict(override.split("=") for override in overrides.split(",") if override)
            trainer = Trainer(TrainConfig(**self._settings | settings, method=name), output_directory)
            trainer.fit()
        self._session = trainer.session
        with torch.no_grad():
            return self.score_logits(trainer.session.model.eval()(trainer.session.features.values))

    def train_logistic_regression(self) -> dict[str, Scores]:
        return self._score_settings(peers.fit_penalty_path(self._decorrelated_problem))

    def train_clean_learning(self, penalty: float) -> dict[str, Scores]:
        return self._score_settings(peers.fit_clean_learning(self._decorrelated_problem, penalty, self.cell.seed))

    def train_elr(self, dropout: float, strength: float) -> Scores:
        return self.score_logits(peers.fit_elr(self._problem, dropout, strength, self.cell.seed))

    def score_logits(self, logits: Tensor) -> Scores:
        """`validation` and `held_out` are the same images, scored against their given and their true labels."""
        manifest = self._session.manifest

        def score_split(split: str, labels: np.ndarray) -> float:
            values, labels = logits[manifest.rows(split)].numpy(), labels[manifest.rows(split)]
            if not manifest.multilabel:
                return round(100 * float((values.argmax(axis=1) == labels).mean()), 2)
            return round(100 * roc_auc_score(labels[:, labels.any(axis=0)], values[:, labels.any(axis=0)]), 2)

        true_labels = manifest.targets
        if self.has_real_noise:
            names = pd.read_csv(self._settings["data"], index_col="image").clean[manifest.images]
            true_labels = pd.Index(manifest.classes).get_indexer(names)
        return {
            "validation": score_split("val", self._session.data.labels),
            "held_out": score_split("val", true_labels),
            "test": score_split("test", true_labels),
        }

    def _score_settings(self, logits: dict[float, Tensor]) -> dict[str, Scores]:
        return {str(setting): self.score_logits(values) for setting, values in logits.items()}

    @cached_property
    def _settings(self) -> dict[str, object]:
        label_path = self.directory / f"{self.cell.dataset}-{self.cell.backbone}.csv"
        feature_path = label_path.with_suffix(".npz")
        if not (label_path.exists() and feature_path.exists()):
            table = read_feature_table(self.feature_path, None)
            rows = self._create_label_table()
            rows = rows[rows.index.isin(table.images)]
            rows.to_csv(label_path, index=False)
            values = table.values[pd.Index(table.images).get_indexer(rows.index)]
            np.savez(feature_path, features=values, images=rows.image.to_numpy(str))
        labels = {"label_column" if self.has_real_noise else "noise": self.cell.labels}
        files = {"data": label_path, "features": feature_path, "skip_bad_images": True}
        return files | labels | {"image_size": IMAGE_SIZE, "seed": self.cell.seed, "device": "cpu"}

    def _create_label_table(self) -> pd.DataFrame:
        """Return the rows of the label file, indexed by the images' names in the source."""
        if self.has_real_noise:
            table = pd.read_csv(self.source).set_index("image", drop=False)
            table["image"] = [str(self.source.parent.resolve() / name) for name in table.image]
            patients = np.arange(len(table))
        else:
            manifest = load_manifest(TrainConfig(data=self.source))
            table = pd.DataFrame({"image": manifest.paths, "patient": manifest.patients}, index=manifest.images)
            table["split"], patients = np.where(manifest.splits == "test", "test", "train"), manifest.patients
            if manifest.multilabel:
                table[list(manifest.classes)] = manifest.targets
            else:
                table["label"] = np.array(manifest.classes)[manifest.targets]
        buckets = np.random.default_rng(0).permutation(len(table))[factorize(patients)[0]]
        is_training = table.split != "test"
        if self.has_real_noise:  # one hold-out for all label sets
            table.loc[is_training & (buckets // 5 % 10 == 0), "split"] = "val"
        if not self.development:
            return table
        table.loc[buckets % 5 == 0, "split"] = "test"
        return table[is_training]

    @cached_property
    def _session(self) -> TrainingSession:
        with tempfile.TemporaryDirectory() as output_directory:
            return Trainer(TrainConfig(**self._settings, method="ce"), output_directory).session

    @cached_property
    def _problem(self) -> peers.Problem:
        session = self._session
        rows, features = torch.from_numpy(session.manifest.rows("train")), session.features.values
        mean, scale = compute_standardization(features[rows])
        labels = torch.from_numpy(session.data.labels)
        return peers.Problem((features - mean) * scale, labels, rows, len(session.manifest.classes))

    @cached_property
    def _decorrelated_problem(self) -> peers.Problem:
        return peers.decorrelate_features(self._problem)

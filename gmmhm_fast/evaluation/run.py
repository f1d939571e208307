"""`Run`: a trained model, loaded from its directory to predict, evaluate and export."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.edited_files import check_unedited
from gmmhm_fast.artifacts.model_file import read_model_file
from gmmhm_fast.audit.outliers import THRESHOLD as OUTLIER_THRESHOLD
from gmmhm_fast.audit.outliers import OutlierDetector
from gmmhm_fast.data import Batch, find_images, load_file_batches
from gmmhm_fast.evaluation import predictions
from gmmhm_fast.evaluation.calibration import compute_calibrated_probabilities
from gmmhm_fast.evaluation.external_features import (
    FeatureFile,
    iterate_feature_batches,
    read_run_features,
    read_training_features,
)
from gmmhm_fast.evaluation.metrics import compute_intervals, compute_metrics, format_thresholds
from gmmhm_fast.evaluation.outlier_features import FeatureRecorder
from gmmhm_fast.evaluation.selection import ImageSelector
from gmmhm_fast.evaluation.subgroups import create_group_masks, read_group_values
from gmmhm_fast.labels.task import get_task
from gmmhm_fast.models.classifier import restore_classifier
from gmmhm_fast.models.feature_files import FeatureTable, select_ordered_manifest
from gmmhm_fast.models.resnet_layers import is_int8
from gmmhm_fast.runtime.distributed import DistributedContext, resolve_device
from gmmhm_fast.runtime.inference import gather_outputs, get_inference_batch_size, should_run_concurrently
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.arrays import select_string_storage

if TYPE_CHECKING:
    import pandas as pd

MAX_RESAMPLES = 100_000


class Run:
    """The model of a run. Loading it executes no stored code and needs no network access.

    Args:
        path: The run's directory, or its model.safetensors.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Receives progress events.

    Attributes:
        network: Maps images [B, 3, S, S], prepared as `preprocessing` specifies, to logits [B, C] in the order of
            `classes`. It computes in float32, whatever the training precision was. Its logits are not calibrated.
        calibration: The map from those logits to the probabilities of `predict`; None if the run has none.
        thresholds: The decision threshold of each class or finding by name; None if the most probable class, or each
            finding of at least 0.5, is predicted.

    Example:
        >>> run = load_run("run")
        >>> run.predict("new/").idxmax(axis=1)
        >>> run.evaluate()["auc"]
    """

    def __init__(self, path: str | os.PathLike[str], device: str = "auto", progress: Progress | None = None) -> None:
        self.path, self.device, self._progress = Path(path), resolve_device(device), progress or Progress()
        if self.path.name == files.MODEL:
            self.path = self.path.parent
        model_path = self.path / files.MODEL
        if not model_path.is_file():
            raise FileNotFoundError(f"{self.path} is not a run with a finished epoch: it has no {files.MODEL}")
        try:
            model = read_model_file(model_path)
            self._model = model._replace(weights={})
            self.classes, self.multilabel = model.classes, model.multilabel
            self.preprocessing, self.config = model.preprocessing, model.config
            self.calibration, self.thresholds = model.calibration, format_thresholds(model.thresholds, model.classes)
            self.task = get_task(self.multilabel)
            self._detector = OutlierDetector.from_state_dict(model.feature_summary) if model.feature_summary else None
            self.network = restore_classifier(model)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{model_path} does not hold the model that it describes: {str(error)[:200]}") from error
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._context = DistributedContext(self.device)
        self._batch_size = get_inference_batch_size(self._context, self.preprocessing.size)

    def predict(
        self, *paths: str | os.PathLike[str], features: FeatureFile = None, details: bool = False
    ) -> "pd.DataFrame":
        """Return probabilities for image files and the images below directories: a row per file, a column per class.

        `details` adds the other columns of `gmmhm predict`: `uncertainty`, `outlier` and `predicted`.
        """
        import pandas as pd  # slow to import, and `gmmhm predict` does not need it

        images, outputs = self._predict_files(paths, features)
        with pd.option_context("mode.string_storage", select_string_storage(images, self.classes)):
            if details:
                return pd.DataFrame(predictions.create_prediction_columns(self._model, images, outputs)).set_index(
                    "image"
                )
            return pd.DataFrame(outputs.probabilities, pd.Index(images, name="image"), list(self.classes))

    def write_predictions(
        self, output_path: str | os.PathLike[str], *paths: str | os.PathLike[str], features: FeatureFile = None
    ) -> int:
        """Write `predict(*paths, details=True)` as a CSV, and return the image count.

        It overwrites an earlier predictions file and no other, so that a mistyped path cannot destroy labels.
        """
        predictions.check_output_path(Path(output_path))
        images, outputs = self._predict_files(paths, features)
        predictions.write_prediction_table(Path(output_path), self._model, images, outputs)
        return len(images)

    def evaluate(
        self,
        data: str | os.PathLike[str] | None = None,
        resamples: int = 1000,
        *,
        match_patients: bool = True,
        features: FeatureFile = None,
        group_by: str | None = None,
        **columns: Any,
    ) -> dict[str, Any]:
        """Score the test split of `data`, without the images and patients that the run trained or validated on.

        Without a test split, all new images are scored, or if there are none the images that training held out.

        Args:
            data: A dataset; by default the run's own.
            resamples: The number of bootstrap resamples; 0 computes no intervals.
            match_patients: False if the patient IDs of `data` are unrelated to the run's, as another hospital's are.
            features: The images' features, for a run without a backbone; for its own data by default its own file.
            group_by: A column of the label file. The images of each of its values are also scored apart.
            columns: Label file settings such as `label_column`, where they differ from the run's.

        Returns:
            The result of `compute_metrics`, with the scored `split`, the counts of `excluded` images, `notes` on
            them, the `thresholds` and the bootstrap `intervals`. With `group_by`, `groups` has the metrics and
            intervals of each value.

        Raises:
            ValueError: No image is left to score.
        """
        if not isinstance(resamples, int) or not 0 <= resamples <= MAX_RESAMPLES:
            raise ValueError(f"resamples must be a whole number from 0 to {MAX_RESAMPLES:,}, not {resamples!r}")
        selector = ImageSelector(self.path, self._model, data, columns, self.device, self._progress)
        manifest = select_ordered_manifest(selector.manifest, selector.config.data)
        group_values = None if group_by is None else read_group_values(selector.config, selector.manifest, group_by)
        table: FeatureTable | None
        if selector.config.data == selector.training_data and not (features or self.network.has_backbone):
            table = read_training_features(self.path, manifest, self._model.fingerprint)
        else:
            table = read_run_features(self.path, self.network, features, manifest)
        split, dataset, rows, labels, excluded, notes = selector.select_images(match_patients)
        group_masks = group_values and create_group_masks(group_values, dataset.manifest.paths[rows], str(group_by))
        for note in notes:
            self._progress.log_message(note)
        if table is None:
            batches = dataset.loader(rows, self._batch_size).epoch()
        else:
            names, paths = dataset.manifest.images, dataset.manifest.paths
            batches = iterate_feature_batches(table, names, paths, rows, self._batch_size, self.device)
        probabilities = self._predict_batches(batches, rows).probabilities
        labels, patients = labels[rows], dataset.manifest.patients[rows]
        result: dict[str, Any] = {"split": split, "excluded": excluded, "notes": notes, "thresholds": self.thresholds}
        result |= self._score_images(probabilities, labels, patients, resamples)
        if group_masks:
            result["group_by"] = group_by
            result["groups"] = {
                name: self._score_images(probabilities[mask], labels[mask], patients[mask], resamples)
                for name, mask in group_masks.items()
            }
        return result

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the model as ONNX to `path`, by default the run's model.onnx, and return that path."""
        if not self.network.has_backbone:
            raise ValueError(
                f"{self.path} was trained on another program's features, so it has no backbone to export: "
                "train with --backbone, or on a file from `gmmhm embed`"
            )
        from gmmhm_fast.evaluation.onnx_export import export_onnx

        path = Path(path or self.path / "model.onnx")
        check_unedited(path)
        export_onnx(self.network, self._model, path)
        predictions.log_limitations(self._model)
        return path

    def _score_images(
        self, probabilities: np.ndarray, labels: np.ndarray, patients: np.ndarray, resamples: int
    ) -> dict[str, Any]:
        thresholds = self._model.thresholds
        result = compute_metrics(probabilities, labels, self.classes, thresholds)
        if resamples:
            result["intervals"] = compute_intervals(
                probabilities, labels, self.classes, patients, resamples, thresholds
            )
        return result

    def _predict_files(
        self, paths: Sequence[str | os.PathLike[str]], features: FeatureFile
    ) -> tuple[list[str], predictions.Predictions]:
        images = find_images(paths)
        if not images:
            raise ValueError("predict needs at least one image file or directory")
        rows = np.arange(len(images))
        if (table := read_run_features(self.path, self.network, features)) is None:
            batches = load_file_batches(images, self.preprocessing, self._batch_size, self.device)
        else:
            batches = iterate_feature_batches(table, images, images, rows, self._batch_size, self.device)
        outputs = self._predict_batches(batches, rows)
        predictions.log_outliers(images, outputs.outlier_mask)
        return images, outputs

    def _predict_batches(self, batches: Iterable[Batch], rows: np.ndarray) -> predictions.Predictions:
        recorder, detector = FeatureRecorder(self.network), self._detector

        def compute_outputs(inputs: Tensor) -> Tensor:
            """Return the logits, and with a detector the outlier score as a further column."""
            logits, features = recorder(inputs)
            return torch.column_stack([logits, detector.compute_scores(features).to(logits)]) if detector else logits

        batch_count = math.ceil(len(rows) / self._batch_size)
        concurrent = should_run_concurrently(is_int8(self.network.architecture), batch_count, self._context)
        batches = self._progress.track_items("Predicting", batches, batch_count)
        outputs = gather_outputs(compute_outputs, batches, rows, self._context, concurrent)
        probabilities = compute_calibrated_probabilities(outputs[:, : len(self.classes)], self.task, self.calibration)
        return predictions.Predictions(probabilities, outputs[:, -1].numpy() > OUTLIER_THRESHOLD if detector else None)


load_run = Run

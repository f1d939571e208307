"""The table that `predict` writes: probabilities, uncertainty, the outlier mark and the predicted labels."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.model_file import ModelFile
from gmmhm_fast.artifacts.output_guard import check_replaceable
from gmmhm_fast.utils.messages import format_count, format_list

HEADER_PATTERN = r"(?s)image,.*?,predicted\r?\n"  # `predicted` stays last: the dataset readers also rely on it

_logger = logging.getLogger(__name__)  # without a handler, Python prints a warning on stderr


class Predictions(NamedTuple):
    """A model's outputs for N images."""

    probabilities: np.ndarray  # float64 [N, C]
    outlier_mask: np.ndarray | None  # bool [N]; None if the model has no summary of its training features


def predict_labels(probabilities: np.ndarray, multilabel: bool, thresholds: np.ndarray | None = None) -> np.ndarray:
    """Return the classes [N], or the findings as int8 [N, C], that probabilities [N, C] predict.

    A finding is predicted if its probability is at least its entry of `thresholds` [C], by default 0.5. The predicted
    class exceeds its threshold by the most; the thresholds of two classes sum to 1.
    """
    if multilabel:
        return (probabilities >= (0.5 if thresholds is None else thresholds)).astype(np.int8)
    return (probabilities if thresholds is None else probabilities - thresholds).argmax(axis=1)


def check_output_path(path: Path) -> None:
    """Raise unless `path` is unused or holds earlier predictions, so that a mistyped path cannot destroy labels."""
    check_replaceable(path, HEADER_PATTERN, "predictions")


def write_prediction_table(path: Path, model: ModelFile, images: list[str], predictions: Predictions) -> None:
    columns = create_prediction_columns(model, images, predictions)
    files.write_csv(path, columns, zip(*columns.values(), strict=True))


def create_prediction_columns(model: ModelFile, images: list[str], predictions: Predictions) -> dict[str, Any]:
    """Return the columns of the predictions file by name, and log the model's limitations."""
    probabilities, names = predictions.probabilities, np.array(model.classes, object)
    labels = predict_labels(probabilities, model.multilabel, model.thresholds)
    predicted_mask = labels == 1 if model.multilabel else labels[:, None] == np.arange(len(names))
    columns: dict[str, Any] = {}
    if model.calibration is not None:
        columns["uncertainty"] = compute_uncertainty(probabilities, predicted_mask, model.multilabel)
    if predictions.outlier_mask is not None:
        columns["outlier"] = predictions.outlier_mask.astype(int)
    columns["predicted"] = ["|".join(names[mask]) for mask in predicted_mask]
    class_columns = [f"{name} (class)" if name in ("image", *columns) else name for name in model.classes]
    log_limitations(model)
    return {"image": images, **dict(zip(class_columns, probabilities.T, strict=True)), **columns}


def compute_uncertainty(probabilities: np.ndarray, predicted_mask: np.ndarray, multilabel: bool) -> np.ndarray:
    """Return [N]: the probability that the predicted class is wrong, or the expected fraction of wrong findings."""
    if multilabel:
        return np.where(predicted_mask, 1 - probabilities, probabilities).mean(axis=1)
    return np.where(predicted_mask, 0, probabilities).sum(axis=1)  # 1 − p would round small values to 0


def log_limitations(model: ModelFile) -> None:
    """Warn of what would make a user misread the model's predictions."""
    if model.calibration is None and model.multilabel:
        _logger.warning(
            "This model has no fitted thresholds and predicts a finding at a probability of 0.5, which a rare finding "
            "seldom reaches: an empty `predicted` does not mean No Finding. "
            "To fit them, run `gmmhm train --out RUN --resume --calibrate true`"
        )
    for note in model.calibration.notes if model.calibration else ():
        _logger.warning("%s", note)


def log_outliers(images: list[str], outlier_mask: np.ndarray | None) -> None:
    if outlier_mask is not None and outlier_mask.any():
        names = [repr(images[row]) for row in np.flatnonzero(outlier_mask)]
        count = format_count(len(names), "image")
        _logger.warning("Predictions are unreliable for %s unlike the training data: %s", count, format_list(names, 3))

"""`gmmhm predict` for a few images without torch, which takes longer to import than they take to classify.

It covers a plain ResNet under a linear head. `Run` is the reference for its NumPy form of the layers after the ResNet.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from gmmhm_fast import _C
from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.model_file import ModelFile, read_model_file
from gmmhm_fast.data import Preprocessing, find_images
from gmmhm_fast.data.decoding.images import decode_image
from gmmhm_fast.evaluation import predictions
from gmmhm_fast.methods import cross_entropy, gmm_hm
from gmmhm_fast.models.resnet_layers import POOLED_STAGES, is_int8, is_plain_resnet
from gmmhm_fast.utils.errors import convert_errors

MAX_IMAGE_COUNT = 32  # beyond it, torch's faster kernels and a GPU repay its import

type Arrays = Mapping[str, Any]


def write_quick_predictions(run: Path, paths: Sequence[Path], output_path: Path) -> int | None:
    """As `Run.write_predictions`. Return None, and write nothing, if the run or the images need `Run`."""
    model_path = run if run.name == files.MODEL else run / files.MODEL
    if not (model_path.is_file() and find_spec("onnxruntime") and find_spec("onnx")):
        return None
    if not 0 < len(images := find_images(paths)) <= MAX_IMAGE_COUNT:
        return None
    error_prefix = f"{model_path} does not hold the model that it describes"
    if not _is_supported(files.read_tensors(model_path, (), "numpy")[1]):
        return None
    from gmmhm_fast.evaluation.onnx_resnet import OnnxResNet

    predictions.check_output_path(output_path)
    with convert_errors(error_prefix):
        model = read_model_file(model_path, "numpy")
        prefix = "backbone.model" if model.config.freeze_backbone else "backbone"
        resnet = OnnxResNet(files.select_prefix(prefix, model.weights), model.architecture)
    image_means = []
    for path in images:
        pixels = _load_image(path, model.preprocessing)
        with convert_errors(error_prefix):
            image_means.append(resnet.compute_stage_means(pixels))
    with convert_errors(error_prefix):
        outputs = _classify_stages(model, [np.concatenate(means) for means in zip(*image_means, strict=True)])
    predictions.log_outliers(images, outputs.outlier_mask)
    predictions.write_prediction_table(output_path, model, images, outputs)
    return len(images)


def _is_supported(header: Mapping[str, Any]) -> bool:
    config, architecture = header.get("config", {}), header.get("architecture")
    has_resnet = is_int8(architecture) or (architecture is None and is_plain_resnet(str(config.get("backbone"))))
    return has_resnet and config.get("method") in (gmm_hm.SPEC.name, cross_entropy.SPEC.name)


def _load_image(path: str, preprocessing: Preprocessing) -> np.ndarray:
    """Return float32 [1, 3, S, S], as `load_file_batches` does."""
    pixels = decode_image(path, preprocessing.max_cached_side).pixels
    height, width, channel_count = pixels.shape
    window = np.array([[0, width * channel_count, channel_count, height, width, 0]], np.int64)
    output = np.empty((1, preprocessing.size, preprocessing.size, 3), np.float32)
    gain, bias = np.array([preprocessing.gain, preprocessing.bias], np.float32)
    _C.resample(pixels.ravel(), window, gain, bias, output, thread_count=1)
    return output.transpose(0, 3, 1, 2)


def _classify_stages(model: ModelFile, stages: list[np.ndarray]) -> predictions.Predictions:
    weights: Arrays = model.weights
    hidden, features = stages[-1], np.concatenate(stages[-3:-1], axis=1)  # as `FeatureRecorder` selects them
    if model.config.freeze_backbone:
        features = np.concatenate(stages[-POOLED_STAGES:], axis=1)
        hidden = _apply_linear(weights, "neck.linear", (features - weights["neck.mean"]) * weights["neck.scale"]).clip(
            0
        )
    logits = _apply_linear(weights, "head.classifier", hidden)
    if probe := files.select_prefix("probe.predictor", weights):
        logits += weights["probe.weight"] * (_apply_kernel_predictor(probe, features) - logits)
    logits = logits.astype(np.float64).reshape(len(logits), len(model.classes))
    if model.calibration:
        logits = logits * model.calibration.scales + model.calibration.biases
    normalizers = np.logaddexp(logits, 0) if model.multilabel else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    outlier_mask = _find_outliers(model.feature_summary, features) if model.feature_summary else None
    return predictions.Predictions(np.exp(logits - normalizers), outlier_mask)


def _apply_linear(weights: Arrays, name: str, inputs: np.ndarray) -> np.ndarray:
    return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def _apply_kernel_predictor(probe: Arrays, features: np.ndarray) -> np.ndarray:
    """As `KernelPredictor`."""
    rows = np.pad((features - probe["kernel.mean"]) * probe["kernel.scale"], ((0, 0), (0, 1)), constant_values=2)
    cosines = rows / np.linalg.norm(rows, axis=1, keepdims=True) @ probe["kernel.landmarks"].T
    return (np.exp(cosines - 1) - probe["kernel.offset"]) @ probe["weight"] + probe["bias"]


def _find_outliers(detector: Arrays, features: np.ndarray) -> np.ndarray:
    """As `OutlierDetector.compute_scores` above its threshold."""
    roots = np.copysign(np.sqrt(np.abs(features)), features)
    norms = np.linalg.norm(roots, axis=1, keepdims=True).clip(1e-12)
    rows = (np.column_stack([roots / norms, np.log(norms)]) - detector["mean"]) * detector["scale"]
    coordinates = rows @ detector["components"]
    residuals = np.square(rows - coordinates @ detector["components"].T).sum(axis=1)
    distances = (np.column_stack([np.square(coordinates), residuals]) / detector["variances"]).sum(axis=1)
    return np.log(distances.clip(1e-6)) > detector["calibration"][1]

"""model.safetensors: the selected weights, and all that is needed to rebuild the classifier."""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.fingerprint import Fingerprint
from gmmhm_fast.config.settings import EXECUTION_SETTINGS, PATH_SETTINGS, ResolvedConfig
from gmmhm_fast.data import Preprocessing

type Architecture = Mapping[str, Any]  # of a backbone: JSON without local paths, whose "source" names its loader

_SUMMARY_PREFIX = "feature_summary"


class Calibration(NamedTuple):
    """How logits become probabilities and labels. The field names are stored keys."""

    scales: Sequence[float]  # probabilities = link(scales * logits + biases); one value for all, or C values
    biases: Sequence[float]
    thresholds: Sequence[float] | None = None  # [C], of those probabilities; None predicts the most probable class
    notes: Sequence[str] = ()  # limitations that whoever reads a prediction must know

    def get_thresholds(self) -> np.ndarray | None:
        return None if self.thresholds is None else np.array(self.thresholds)


class ModelFile(NamedTuple):
    weights: Mapping[str, Any]  # tensors, or arrays as `read_model_file` can return them
    classes: tuple[str, ...]
    multilabel: bool
    preprocessing: Preprocessing
    config: ResolvedConfig
    fingerprint: Fingerprint
    seen_digests: np.ndarray | None = None  # uint64, of the files outside the test split; None in format version 1
    architecture: Architecture | None = None  # the backbone's, if its name does not determine it
    calibration: Calibration | None = None  # None with `calibrate` off, as before format version 3
    feature_summary: Mapping[str, Any] | None = None  # of the training features, to recognize outliers

    @property
    def thresholds(self) -> np.ndarray | None:
        return self.calibration and self.calibration.get_thresholds()


def write_model_file(path: Path, model: ModelFile) -> None:
    """The file is shared with others, so it omits local paths and the settings that are specific to one machine.

    It has nothing derived from a patient ID either, since a short ID can be guessed from its hash.
    """
    header, omitted = model._asdict(), (*PATH_SETTINGS, *EXECUTION_SETTINGS)
    header["preprocessing"] = dataclasses.asdict(model.preprocessing)
    header["config"] = {name: value for name, value in model.config.to_dict().items() if name not in omitted}
    if model.seen_digests is not None:
        header["seen_digests"] = base64.b64encode(np.unique(model.seen_digests).astype("<u8").tobytes()).decode()
    header["config"]["backbone"] = model.config.backbone_label
    header["calibration"] = model.calibration and model.calibration._asdict()
    summary = files.add_prefix(_SUMMARY_PREFIX, header.pop("feature_summary") or {})
    files.write_tensors(path, {**header.pop("weights"), **summary}, header)


def read_model_file(path: Path, framework: str = "pt") -> ModelFile:
    """The returned config has `weights="none"`, so that building its classifier downloads nothing."""
    tensors, header = files.read_tensors(path, framework=framework)
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(_SUMMARY_PREFIX)}
    config, preprocessing = ResolvedConfig(**header["config"], weights="none"), Preprocessing(**header["preprocessing"])
    digests = np.frombuffer(base64.b64decode(text), "<u8") if (text := header.get("seen_digests")) else None
    classes, multilabel, fingerprint = tuple(header["classes"]), header["multilabel"], header["fingerprint"]
    return ModelFile(weights, classes, multilabel, preprocessing, config, fingerprint, digests)._replace(
        architecture=header.get("architecture"),
        calibration=Calibration(**header["calibration"]) if header.get("calibration") else None,
        feature_summary=files.select_prefix(_SUMMARY_PREFIX, tensors) or None,
    )

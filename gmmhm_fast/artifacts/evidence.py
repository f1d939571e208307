"""evidence.safetensors: the audit data of a finished run, from which the report is built without the model."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.noise_estimate import NoiseEstimate
from gmmhm_fast.labels import MixtureFit, MixtureFitStatus

MAX_CURVES = 21  # classes in a chart of the page: three panels of seven colors
MAX_PROBABILITIES = 2**22  # of classes; more are reduced to those that the page shows


class Evidence(NamedTuple):
    """The audit of N images: those outside the test split that are not unusable, in the dataset's order.

    "Per label" is [N] for classes and [N, C] for findings. A given finding of -1 is uncertain, and not audited.
    The field names are stored keys.
    """

    id: str  # a digest of the images and the given labels
    classes: list[str]
    multilabel: bool

    images: list[str]  # [N], as the user wrote them
    paths: list[str]  # [N], absolute
    splits: list[str]  # [N], train or val
    given: np.ndarray  # int, per label: after any synthetic noise and verdicts
    suggested: np.ndarray  # int, per label
    score: np.ndarray  # float32, per label: higher is more suspect. It is not a probability
    flagged: np.ndarray  # bool, per label
    confirmed: np.ndarray  # bool, per label: a person has confirmed or corrected it

    # The values that the last epoch's mixtures were fitted to: per label, or [N] for one mixture; NaN if held out.
    fitted: np.ndarray
    fitted_name: str
    mixtures: MixtureFit  # one for each class, or for each 2 · finding + given value, or one for all

    scored_split: str  # test, or else val, or else "" with M = 0
    probabilities: np.ndarray  # float64 [M, C], of that split; or reduced, as `top_classes` describes
    labels: np.ndarray  # [M] or [M, C]

    components: np.ndarray  # float32 [n, K]: principal components of the head's inputs, for a sample of images
    component_labels: np.ndarray  # [n] or [n, C]

    verdicts: list[dict[str, str]]  # the rows of applied-verdicts.csv
    digests: Sequence[str] = ()  # [N], the `digest` cell of each image; version 0.1 stored none

    # The following fields are None in a run that version 0.1 began.
    noise_estimate: NoiseEstimate | None = None
    # float32, per label: the probability that `given` is wrong; 0 if it is confirmed, NaN if the audit cannot tell.
    error_probability: np.ndarray | None = None
    # int32, per label: its position in the random sample, from 1, or 0 outside it. A queue must show the sample in
    # this order, flagged or not, because only a reviewed prefix of it is a random sample.
    random_sample: np.ndarray | None = None
    # Per label, so that later verdicts can update the noise rate: the labels before any verdicts, and the model's
    # log-odds that they are wrong.
    unreviewed: np.ndarray | None = None
    model_log_odds: np.ndarray | None = None

    # If they are set, `probabilities` is [M, 1 + K]: of each row's most probable class, then of K fixed classes.
    top_classes: np.ndarray | None = None  # [M]
    curve_classes: np.ndarray | None = None  # [K], ascending: those with the lowest AUC

    def get_label_columns(self) -> np.ndarray:
        """Return `labels` as values that equal `probabilities.argmax(axis=1)` where the top class is the label."""
        return self.labels if self.top_classes is None else np.where(self.labels == self.top_classes, 0, -1)

    def get_class_probabilities(self, class_index: int) -> np.ndarray:
        """Return [M], for any class, or for one of `curve_classes` if they are set."""
        column = class_index if self.curve_classes is None else 1 + self.curve_classes.tolist().index(class_index)
        return self.probabilities[:, column]


def select_curve_classes(aucs: Sequence[float | None]) -> np.ndarray:
    """Return the ascending indices of up to MAX_CURVES classes with the lowest `aucs`, skipping those with None."""
    values = np.array(aucs, float)
    return np.sort(np.argsort(values, kind="stable")[: min(MAX_CURVES, np.isfinite(values).sum())])


def reduce_probabilities(evidence: Evidence, run_directory: Path) -> Evidence:
    """Bound the size of `evidence.probabilities` for many classes. It needs the run's metrics.json."""
    probabilities = evidence.probabilities
    if evidence.multilabel or probabilities.size <= MAX_PROBABILITIES or probabilities.shape[1] <= MAX_CURVES:
        return evidence
    per_class = json.loads((run_directory / files.METRICS).read_bytes())[evidence.scored_split]["per_class"]
    classes = select_curve_classes([entry["auc"] for entry in per_class.values()])
    reduced = np.column_stack([probabilities.max(axis=1), probabilities[:, classes]])
    return evidence._replace(probabilities=reduced, top_classes=probabilities.argmax(axis=1), curve_classes=classes)


def write_evidence(run_directory: str | os.PathLike[str], evidence: Evidence) -> None:
    fields = evidence._asdict()
    *parameters, statuses = evidence.mixtures
    fields["mixtures"] = [status.description for status in statuses]
    array_names = [name for name, value in fields.items() if isinstance(value, np.ndarray)]
    tensors = {name: torch.tensor(fields.pop(name)) for name in array_names}
    tensors |= {name: tensor.cpu().clone() for name, tensor in zip(MixtureFit._fields, parameters, strict=False)}
    # Stored as a tensor, because the header is limited to 100 MB and a million paths exceed that.
    tensors["text"] = torch.frombuffer(bytearray(json.dumps(fields), "ascii"), dtype=torch.uint8)
    files.write_tensors(Path(run_directory) / files.EVIDENCE, tensors, {})


def read_evidence(run_directory: str | os.PathLike[str]) -> Evidence:
    path = Path(run_directory) / files.EVIDENCE
    if not path.is_file():
        raise FileNotFoundError(f"{run_directory} is not a finished run: it has no {files.EVIDENCE}")
    tensors, _ = files.read_tensors(path)
    try:
        fields: dict[str, Any] = json.loads(tensors.pop("text").numpy().tobytes())
        weights, means, variances = (tensors.pop(name) for name in MixtureFit._fields[:3])
        statuses = [MixtureFitStatus.from_description(description) for description in fields["mixtures"]]
        fields["mixtures"] = MixtureFit(weights, means, variances, statuses)
        if fields.get("noise_estimate"):
            fields["noise_estimate"] = NoiseEstimate.from_json(fields["noise_estimate"])
        fields |= {name: tensor.numpy() for name, tensor in tensors.items()}
        return Evidence(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or gmmhm did not write it ({error})") from error

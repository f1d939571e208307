"""An audit as a table: a row for each label, the most suspect first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gmmhm_fast.artifacts.noise_estimate import NoiseEstimate
from gmmhm_fast.labels.task import infer_task
from gmmhm_fast.utils.arrays import select_string_storage


class AuditResult(NamedTuple):
    """Arrays in the labels' shape: [N] for classes, or [N, C] for findings."""

    score: np.ndarray  # float32; higher is more suspect. It is not a probability
    suggested: np.ndarray  # a class, or 0 or 1
    flagged: np.ndarray  # bool
    extra_scores: dict[str, np.ndarray]  # of the signals that do not rank labels, by name; each may also be [N]
    error_probability: np.ndarray | None = None  # float32; NaN if the audit cannot tell
    noise_estimate: NoiseEstimate | None = None
    random_sample: np.ndarray | None = None  # int32: the position in the random sample, from 1, or 0 outside it
    model_log_odds: np.ndarray | None = None  # float32: of an error, before the verdicts on the random sample


def create_audit_table(
    labels: np.ndarray,
    result: AuditResult,
    images: Sequence[Any] | None,
    classes: Sequence[str] | None,
    digests: Sequence[str] = (),
) -> pd.DataFrame:
    """Return the table of audit.csv. A negative label has no row. Unnamed images and classes are shown by index."""
    multilabel = infer_task(labels).multilabel
    if images is not None and len(images) != len(labels):
        raise ValueError(f"images has {len(images):,} names, but there are labels for {len(labels):,} images")
    class_count = labels.shape[1] if multilabel else max(labels.max(initial=0), result.suggested.max(initial=0)) + 1
    if classes is not None and (len(classes) < class_count or (multilabel and len(classes) > class_count)):
        raise ValueError(f"classes has {len(classes):,} names, but there are {class_count:,} classes or findings")

    valid_indices = np.flatnonzero(labels.ravel() >= 0)
    order = valid_indices[np.argsort(-result.score.ravel()[valid_indices], kind="stable")]
    index = np.unravel_index(order, labels.shape)
    columns = {"given": labels[index], "suggested": result.suggested[index]}
    if multilabel:
        finding = _look_up_names(index[1], classes)
    else:
        finding = np.full(len(order), "", object)
        columns = {name: _look_up_names(values, classes) for name, values in columns.items()}
    columns |= {"score": result.score[index], "flagged": result.flagged[index].astype(np.int64)}
    optional_columns = {"error_probability": result.error_probability, "random_sample": result.random_sample}
    columns |= {name: values[index] for name, values in optional_columns.items() if values is not None}
    columns |= {name: scores[index[: scores.ndim]] for name, scores in result.extra_scores.items()}
    if digests:
        columns["digest"] = _look_up_names(index[0], digests)
    with pd.option_context("mode.string_storage", select_string_storage(images, classes)):
        return pd.DataFrame({"image": _look_up_names(index[0], images), "finding": finding, **columns})


def _look_up_names(indices: np.ndarray, names: Sequence[Any] | None) -> np.ndarray:
    return indices if names is None else np.fromiter(names, object)[indices]

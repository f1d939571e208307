"""A run's audit: scores its labels, and writes audit.csv and evidence.safetensors."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.edited_files import log_kept_file, may_be_edited
from gmmhm_fast.artifacts.evidence import Evidence, reduce_probabilities, write_evidence
from gmmhm_fast.audit.labeled_dataset import LabeledDataset
from gmmhm_fast.audit.noise_models.base import get_strata
from gmmhm_fast.audit.noise_rate import apply_samples
from gmmhm_fast.audit.random_sample import find_sample_verdicts, order_strata, select_random_sample
from gmmhm_fast.audit.scoring import score_labels
from gmmhm_fast.audit.signals import version_1
from gmmhm_fast.audit.signals.base import AuditInputs
from gmmhm_fast.audit.signals.predictions import select_candidates
from gmmhm_fast.audit.table import AuditResult, create_audit_table
from gmmhm_fast.audit.verdicts.csv_file import EARLIER_VERDICTS_COLUMN, format_digests, parse_digests
from gmmhm_fast.audit.verdicts.resolution import ReviewResult
from gmmhm_fast.data import Manifest
from gmmhm_fast.labels import NoiseTracker
from gmmhm_fast.utils.storage import compute_digest

TSNE_SAMPLE_SIZE, TSNE_COMPONENT_COUNT = 1000, 50
MAX_LOGITS = 2**28  # of a trained network, in memory at a time


class AuditRows(NamedTuple):
    """Ascending row indices of a manifest."""

    audited: np.ndarray  # outside the test split
    scored_split: str  # "test", or else "val", or else ""
    scored: np.ndarray
    sample: np.ndarray  # for t-SNE: of the scored split, or else of the training split


def select_audit_rows(manifest: Manifest) -> AuditRows:
    split = next((split for split in ("test", "val") if len(manifest.rows(split))), "")
    rows = manifest.rows(split or "train")
    sample = np.sort(np.random.default_rng(0).permutation(rows)[:TSNE_SAMPLE_SIZE])
    audited = np.union1d(manifest.rows("train"), manifest.rows("val"))
    return AuditRows(audited, split, rows if split else rows[:0], sample)


def estimate_max_noise_rate(val_metrics: Mapping[str, Any] | None) -> float:
    """Return an upper bound on the fraction of wrong classes: the validation error rate plus two standard errors.

    A probe cannot distinguish weakly separable features from heavy label noise. A more accurate network can.
    """
    if not val_metrics or val_metrics.get("accuracy") is None:
        return 1
    error_count = (1 - val_metrics["accuracy"]) * val_metrics["images"]
    return min(1, (error_count + 2 + 2 * math.sqrt(error_count + 1)) / val_metrics["images"])


def create_audit_inputs(data: LabeledDataset, rows: np.ndarray) -> AuditInputs:
    """Return the labels of `rows` before any verdicts, and their groups."""
    labels, groups = torch.from_numpy(data.unreviewed[rows]), torch.from_numpy(data.dataset.groups[rows])
    return AuditInputs(labels, groups=groups, min_class_count=len(data.manifest.classes))


def add_predictions(
    inputs: AuditInputs, rows: np.ndarray, compute_logits: Callable[[np.ndarray], Tensor]
) -> AuditInputs:
    """Add a trained network's logits for `rows`: whole, or reduced block by block if they exceed MAX_LOGITS."""
    block_size = max(1, MAX_LOGITS // inputs.class_count)
    if len(rows) <= block_size:
        return inputs._replace(predictions=compute_logits(rows))
    blocks = (compute_logits(rows[start : start + block_size]) for start in range(0, len(rows), block_size))
    return inputs._replace(candidates=select_candidates(blocks, inputs.labels))


def audit_rows(data: LabeledDataset, rows: np.ndarray, inputs: AuditInputs, model: str = "kernel") -> AuditResult:
    """Audit the labels of any `rows` of the manifest, with their verdicts.

    `inputs` are those of `rows`, and `model` is the setting `audit_model`.

    Example:
        >>> rows = data.manifest.rows("test")
        >>> audit_rows(data, rows, create_audit_inputs(data, rows)._replace(features=features[rows]))
    """
    labels, unreviewed, confirmed = data.labels[rows], data.unreviewed[rows], data.confirmed[rows]
    strata = order_strata(unreviewed, data.dataset.cache.entries["digest"][rows], data.manifest.classes)
    answered = confirmed | _find_unsure_labels(data.verdicts, data.manifest.images[rows], data.manifest.classes, labels)
    samples = [find_sample_verdicts(indices, answered, confirmed, labels != unreviewed) for indices in strata]
    if model == "linear":  # it counts only the classes up to the last one that has an image
        result = score_labels(inputs._replace(min_class_count=2), version_1.SIGNALS)
    else:
        # The validation error is measured on corrected labels, and the estimate is of the labels before the verdicts.
        max_noise_rate = inputs.max_noise_rate + float((labels != unreviewed).mean())
        result = score_labels(inputs._replace(samples=samples, max_noise_rate=max_noise_rate))
    # Confirmed labels go to the end of the ranking.
    score = np.where(confirmed, result.score[labels >= 0].min(initial=0) - 1, result.score).astype(np.float32)
    result = result._replace(
        score=score, suggested=np.where(confirmed, labels, result.suggested), flagged=result.flagged & ~confirmed
    )
    if result.error_probability is None:
        return result
    return result._replace(
        error_probability=np.where(confirmed, np.float32(0), result.error_probability),
        random_sample=select_random_sample(strata, answered),
    )


def update_noise_estimate(evidence: Evidence, review: ReviewResult) -> Evidence:
    """Update the overall noise rate of a finished run. `review` has the run's verdicts and the later ones."""
    if evidence.noise_estimate is None or evidence.unreviewed is None or evidence.model_log_odds is None:
        return evidence
    unreviewed = evidence.unreviewed.copy()
    unreviewed[review.unusable] = -1
    strata = order_strata(unreviewed, parse_digests(evidence.digests), evidence.classes)
    answered = review.confirmed | _find_unsure_labels(review.rows, evidence.images, evidence.classes, unreviewed)
    samples = [find_sample_verdicts(part, answered, review.confirmed, review.labels != unreviewed) for part in strata]
    masks = [mask.numpy() for mask in get_strata(torch.from_numpy(unreviewed))]
    estimate, _ = apply_samples(evidence.noise_estimate, evidence.model_log_odds, masks, samples)
    return evidence._replace(noise_estimate=estimate)


def _find_unsure_labels(
    verdicts: Sequence[Mapping[str, str]], images: Iterable[str], classes: Sequence[str], labels: np.ndarray
) -> np.ndarray:
    """Return the mask of the `labels` of `images` whose verdict is "unsure"."""
    mask = np.zeros(labels.shape, bool)
    if verdicts := [verdict for verdict in verdicts if verdict["verdict"] == "unsure"]:
        indices = {name: index for index, name in enumerate(images)}
        columns = {name: (column,) for column, name in enumerate(classes)} if labels.ndim == 2 else {"": ()}
        for verdict in verdicts:
            if verdict["image"] in indices and verdict["finding"] in columns:
                mask[indices[verdict["image"]], *columns[verdict["finding"]]] = True
    return mask


def write_audit(
    directory: Path,
    data: LabeledDataset,
    tracker: NoiseTracker,
    rows: AuditRows,
    inputs: AuditInputs,
    probabilities: np.ndarray,
    sample_features: Tensor,
    model: str,
) -> dict[str, Any] | None:
    """Write the audit's files, and return the `audit` entry of metrics.json.

    `inputs` are those of `rows.audited`, `probabilities` of `rows.scored`, and `sample_features` of `rows.sample`.
    """
    manifest = data.manifest.select_rows(rows.audited)
    labels, confirmed = data.labels[rows.audited], data.confirmed[rows.audited]
    result = audit_rows(data, rows.audited, inputs, model)

    fitted, fitted_name, mixtures = tracker.mixtures()
    identity = json.dumps([manifest.images.tolist(), manifest.classes, data.fingerprint["images"]])
    evidence = Evidence(
        id=compute_digest(identity.encode(), labels.tobytes()),
        classes=list(manifest.classes),
        multilabel=manifest.multilabel,
        images=manifest.images.tolist(),
        paths=manifest.paths.tolist(),
        splits=manifest.splits.tolist(),
        given=labels,
        suggested=result.suggested,
        score=result.score,
        flagged=result.flagged,
        confirmed=confirmed,
        fitted=fitted.cpu().numpy()[rows.audited],
        fitted_name=fitted_name,
        mixtures=mixtures,
        scored_split=rows.scored_split,
        probabilities=probabilities,
        labels=data.labels[rows.scored],
        components=_compute_principal_components(sample_features),
        component_labels=data.labels[rows.sample],
        verdicts=data.verdicts,
        digests=format_digests(data.dataset.cache.entries["digest"][rows.audited]),
        noise_estimate=result.noise_estimate,
        error_probability=result.error_probability,
        random_sample=result.random_sample,
        unreviewed=None if result.model_log_odds is None else data.unreviewed[rows.audited],
        model_log_odds=result.model_log_odds,
    )
    _write_audit_table(directory, evidence, result)
    write_evidence(directory, reduce_probabilities(evidence, directory))
    return result.noise_estimate and result.noise_estimate.to_metrics(manifest.classes, manifest.multilabel)


def _write_audit_table(directory: Path, evidence: Evidence, result: AuditResult) -> None:
    """Reviewers type verdicts into audit.csv, so an edited one keeps its name even if the scores have changed."""
    if may_be_edited(directory / files.AUDIT):
        log_kept_file(directory / files.AUDIT)
        return
    table = create_audit_table(evidence.given, result, evidence.images, evidence.classes, evidence.digests)
    if any(row["verdict"] != "unsure" for row in evidence.verdicts):
        # In every row, so that a filtered copy of the table still leads to the verdicts of earlier rounds.
        table[EARLIER_VERDICTS_COLUMN] = os.path.abspath(directory / files.VERDICTS)
    files.write_dataframe(directory / files.AUDIT, table)


def _compute_principal_components(features: Tensor) -> np.ndarray:
    left_vectors, singular_values, _ = torch.linalg.svd(features - features.mean(dim=0), full_matrices=False)
    return (left_vectors * singular_values)[:, :TSNE_COMPONENT_COUNT].contiguous().numpy()

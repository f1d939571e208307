"""The combination of the registered signals into one audit, and `audit_labels`, its public entry point."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gmmhm_fast.audit.flags import interleave_strata, select_flags
from gmmhm_fast.audit.noise_models.base import get_strata
from gmmhm_fast.audit.noise_rate import estimate_noise
from gmmhm_fast.audit.signals import SIGNALS
from gmmhm_fast.audit.signals.base import AuditInputs, AuditSignal
from gmmhm_fast.audit.table import AuditResult, create_audit_table
from gmmhm_fast.audit.user_labels import align_columns, encode_labels
from gmmhm_fast.labels.validation import factorize_groups, to_finite_float32, to_probabilities

_NO_EVIDENCE_MESSAGE = "an audit needs features or losses, or held-out probabilities"


@torch.inference_mode(False)
def score_labels(inputs: AuditInputs, signals: Sequence[AuditSignal] | None = None) -> AuditResult:
    """Run the `signals` that `inputs` allows, by default those of the registry.

    If no ranking signal is informative, the last of them ranks the labels.
    """
    labels, ranking, extra_scores = inputs.labels.numpy(), None, {}
    if not (labels >= 0).any():
        zeros = np.zeros(labels.shape, np.float32)
        return AuditResult(zeros, labels, np.zeros(labels.shape, bool), {}, zeros)
    for signal in signals or SIGNALS:
        if any(getattr(inputs, name) is None for name in signal.required_inputs):
            continue
        if not signal.ranks_labels:
            extra_scores[signal.name] = signal.compute_scores(inputs).score.numpy()
        elif ranking is None or not ranking.is_informative:
            ranking = signal.compute_scores(inputs)
    if ranking is None:
        raise ValueError(_NO_EVIDENCE_MESSAGE)
    score, probability, estimate, log_odds = ranking.score.numpy(), None, None, None
    if ranking.noise_fit is None:
        flagged = np.asarray(ranking.flagged)
    else:
        probability, estimate = estimate_noise(inputs, ranking.noise_fit)
        log_odds = ranking.noise_fit.log_odds.numpy()
        strata = [mask.numpy() for mask in get_strata(inputs.labels)]
        flagged = select_flags(probability, strata, bool(estimate.rate and estimate.rate.low > 0))
        score = interleave_strata(score, flagged, strata, not estimate.advice) if inputs.task.multilabel else score
    suggested = np.where(flagged, np.asarray(ranking.alternative), labels)
    return AuditResult(score, suggested, flagged, extra_scores, probability, estimate, model_log_odds=log_odds)


def audit_labels(
    labels: Tensor | ArrayLike | Sequence[Any],
    *,
    features: Tensor | ArrayLike | None = None,
    probabilities: Tensor | ArrayLike | None = None,
    losses: Tensor | ArrayLike | None = None,
    predictions: Tensor | ArrayLike | None = None,
    groups: Tensor | ArrayLike | None = None,
    images: Sequence[Any] | None = None,
    classes: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Rank labels from the most to the least suspect, and estimate how many are wrong.

    The first of `probabilities`, `features` and `losses` that can tell is used.

    Args:
        labels: Classes [N], as indices or names; findings [N, C] of 0, 1 or -1 (uncertain); or for each image a list
            of its findings' names or indices.
        features: [N, F], from a network that was not trained on the labels.
        probabilities: [N, C], each row from a model that was not trained on its label, as in cross-validation. A
            DataFrame's named columns are matched to the classes.
        losses: Cross-entropies in the labels' shape, optionally with a leading axis of epochs.
        predictions: Logits [N, C] of a network that was trained on the labels.
        groups: IDs [N]. Images with equal IDs, such as a patient's, are held out together. Their labels are evidence
            on each other, as far as they agree.
        images: The N image names; by default their indices.
        classes: The C class or finding names, in the order of the columns; by default the sorted names in `labels`,
            or else the indices.

    Returns:
        The table of audit.csv, with the columns `image`, `finding`, `given`, `suggested`, `score`, `flagged` and
        `error_probability`. Its `attrs["audit"]` is the `audit` entry of metrics.json.

    Example:
        >>> table = audit_labels(["cat", "dog", ...], features=embeddings)
        >>> table.query("flagged == 1"), table.attrs["audit"]["estimated_noise_rate"]
    """
    if features is None and losses is None and probabilities is None:
        raise ValueError(_NO_EVIDENCE_MESSAGE)
    shapes = [np.shape(values) for values in (probabilities, predictions) if values is not None]
    if isinstance(probabilities, pd.DataFrame):
        probabilities, classes = align_columns(probabilities, labels, classes)
    given, classes = encode_labels(labels, classes, shapes[0][-1] if shapes and len(shapes[0]) == 2 else None)
    groups = None if groups is None else factorize_groups(groups, len(given))
    features = None if features is None else to_finite_float32("features", features, [len(given), "F"])
    if losses is not None:
        losses = to_finite_float32("losses", losses, [*given.shape], ["epochs", *given.shape], ignore_mask=given < 0)
        if (losses < 0).any():
            raise ValueError("losses must be cross-entropies, which are never negative")
    if predictions is not None:
        predictions = to_finite_float32("predictions", predictions, [*given.shape, "C"][:2])
    probabilities = None if probabilities is None else to_probabilities(probabilities, given)
    inputs = AuditInputs(given, features, losses, predictions, groups, probabilities=probabilities)
    for name, values in (("predictions", predictions), ("probabilities", probabilities)):
        if values is not None and inputs.task.count_classes(given) > values.shape[1]:
            raise ValueError(f"{name} has {values.shape[1]} classes, but labels goes up to class {given.max()}")
    if predictions is not None and probabilities is not None and predictions.shape != probabilities.shape:
        raise ValueError(
            f"predictions has {predictions.shape[1]} classes, but probabilities has {probabilities.shape[1]}"
        )
    result = score_labels(inputs)
    table = create_audit_table(given.numpy(), result, images, classes)
    if result.noise_estimate:
        names: list[Any] = [] if classes is None else list(classes)
        names = [*names, *range(len(names), inputs.class_count)][: inputs.class_count]
        table.attrs["audit"] = result.noise_estimate.to_metrics(names, inputs.task.multilabel)
    return table

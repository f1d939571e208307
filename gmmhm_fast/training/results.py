"""Evaluation of the model under training, and a finished run's calibration, metrics.json and audit."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.model_file import Calibration, ModelFile, read_model_file, write_model_file
from gmmhm_fast.artifacts.run_directory import EpochRecord
from gmmhm_fast.audit import pipeline
from gmmhm_fast.audit.outliers import fit_outlier_detector
from gmmhm_fast.evaluation.calibration import compute_calibrated_probabilities
from gmmhm_fast.evaluation.metrics import compute_log_loss, compute_metrics, format_thresholds
from gmmhm_fast.evaluation.operating_point import fit_calibration
from gmmhm_fast.evaluation.outlier_features import FeatureRecorder
from gmmhm_fast.evaluation.thresholds import MIN_VAL_COUNT
from gmmhm_fast.runtime.inference import (
    MAX_BATCH_SIZE,
    AutocastForward,
    Forward,
    gather_outputs,
    get_inference_batch_size,
)
from gmmhm_fast.training.builder import TrainingSession
from gmmhm_fast.training.checkpoints import select_epoch
from gmmhm_fast.training.data_review import write_data_tables
from gmmhm_fast.training.teacher import can_fit_probe
from gmmhm_fast.utils.arrays import split_by_key

SAMPLE_SIZE, MIN_CLASS_SAMPLE_SIZE = 4000, 10  # images from which the training features are summarized


def create_divergence_error(epoch: int, cause: str) -> FloatingPointError:
    """`epoch` is the number of finished epochs."""
    checkpoint = f"the checkpoint of epoch {epoch} is kept" if epoch else "there is no checkpoint yet"
    return FloatingPointError(
        f"training diverged in epoch {epoch + 1}: {cause}; {checkpoint}. Try a lower learning_rate"
    )


def predict_split(session: TrainingSession, split: str, epoch: int, forward: AutocastForward | None = None) -> Tensor:
    """Return the logits [N, C] of `split`: from `forward` in the training precision, or by default in float32."""
    rows = session.manifest.rows(split)
    if not len(rows):
        return torch.zeros(0, len(session.manifest.classes))
    dtype = session.dtype if forward else torch.float32
    logits = _compute_outputs(session, forward or session.model, rows, f"Scoring {split}", dtype)
    if not logits.isfinite().all():
        raise create_divergence_error(epoch, f"a prediction on the {split} split is NaN or infinite")
    return logits


def score_split(
    session: TrainingSession, split: str, logits: Tensor, calibration: Calibration | None = None
) -> dict[str, Any] | None:
    """Return the loss and the metrics of `logits` on `split`, or None if the split is empty."""
    if not len(logits):
        return None
    probabilities = compute_calibrated_probabilities(logits, session.task, calibration)
    labels, classes = session.data.labels[session.manifest.rows(split)], session.manifest.classes
    metrics = compute_metrics(probabilities, labels, classes, calibration and calibration.get_thresholds())
    return {"loss": compute_log_loss(probabilities, labels), **metrics}


def predict_and_calibrate(session: TrainingSession, epoch: int) -> tuple[dict[str, Tensor], Calibration | None]:
    """Return the logits of the validation and test splits under the current weights, and their calibration."""
    logits = {split: predict_split(session, split, epoch) for split in ("val", "test")}
    if not session.config.calibrate:
        return logits, None
    train_labels, val_labels = (session.data.labels[session.manifest.rows(split)] for split in ("train", "val"))
    fitted_logits = logits["val"]
    if len(val_labels) < MIN_VAL_COUNT:
        fitted_logits = _compute_outputs(session, session.model, _sample_rows(session), "Calibrating", torch.float32)
    classes, has_probe = session.manifest.classes, session.model.probe is not None
    return logits, fit_calibration(session.config, classes, train_labels, fitted_logits, val_labels, has_probe)


def summarize_flags(session: TrainingSession) -> dict[str, float]:
    """Return the flagged fraction of all labels, and of each class's labels or each finding's positives."""
    tracker, classes = session.tracker, session.manifest.classes
    by_group = tracker.flagged_share()
    fractions = (by_group[:, 1] if session.task.multilabel else by_group).tolist()
    fractions += [0.0] * (len(classes) - len(fractions))
    overall = tracker.flagged.sum() / (tracker.epochs_seen > 0).sum().clamp_min(1)
    by_class = {f"flagged/{name}": fraction for name, fraction in zip(classes, fractions, strict=True)}
    return {"flagged": overall.item(), **by_class}


def write_results(
    session: TrainingSession, curves: Sequence[EpochRecord], mean_val_losses: Tensor, score_last: bool
) -> dict[str, Any]:
    """Load the selected epoch's weights, calibrate them, write metrics.json and the audit, and return the metrics."""
    context, path, epoch, last = session.context, session.directory.path, len(curves), {}
    if score_last:
        logits, calibration = predict_and_calibrate(session, epoch)
        last = {"last_test": score_split(session, "test", logits["test"], calibration)}
    model = read_model_file(path / files.MODEL) if context.is_main_process else None
    if model:
        session.network.load_state_dict(model.weights)
    context.broadcast_tensors(session.model.state_dict().values())
    logits, calibration = predict_and_calibrate(session, epoch)
    _update_model_file(session, model, calibration)
    metrics = {
        "method": session.config.method,
        "backend": session.backend,
        "device": context.device.type,
        "precision": session.network.get_precision(session.precision),
        "loader": session.data.dataset.loader_name,
        "processes": context.world_size,
        "selected_epoch": select_epoch(session, curves),
        "noise": session.data.noise,
        "thresholds": format_thresholds(calibration and calibration.thresholds, session.manifest.classes),
        "model_notes": list(calibration.notes) if calibration else [],
        **{split: score_split(session, split, values, calibration) for split, values in logits.items()},
        **last,
    }
    if context.is_main_process:
        files.write_json(path / files.METRICS, metrics)
    scored_logits = logits["test"] if len(logits["test"]) else logits["val"]
    probabilities = compute_calibrated_probabilities(scored_logits, session.task, calibration)
    audit = _run_audit(session, probabilities, metrics["val"], mean_val_losses)
    if context.is_main_process:
        files.write_json(path / files.METRICS, metrics | {"audit": audit})
    metrics["audit"] = context.all_gather_object(audit)[0]
    return metrics


def _update_model_file(session: TrainingSession, model: ModelFile | None, calibration: Calibration | None) -> None:
    """Store `calibration` and a summary of the training features. Only the main process has a `model`."""
    summary = None
    if calibration:
        rows, recorder = _sample_rows(session), FeatureRecorder(session.model.eval())
        features = _compute_outputs(
            session, lambda inputs: recorder(inputs)[1], rows, "Summarizing features", torch.float32
        )
        detector = fit_outlier_detector(features, torch.from_numpy(session.data.labels[rows]))
        summary = detector and detector.state_dict()
        for note in calibration.notes:
            session.progress.log_message(note)
    if model and (calibration or model.calibration):
        model = model._replace(config=session.config, calibration=calibration, feature_summary=summary)
        write_model_file(session.directory.path / files.MODEL, model)


def _sample_rows(session: TrainingSession) -> np.ndarray:
    """Return ascending rows outside the test split: a random sample, and some of each class, however rare."""
    rows = np.random.default_rng(0).permutation(pipeline.select_audit_rows(session.manifest).audited)
    if session.task.multilabel:
        return np.sort(rows[:SAMPLE_SIZE])
    count = min(MIN_CLASS_SAMPLE_SIZE, SAMPLE_SIZE // len(session.manifest.classes))
    labels = session.data.labels
    class_rows = split_by_key(rows[np.argsort(labels[rows], kind="stable")], labels)
    return np.unique(np.concatenate([rows[:SAMPLE_SIZE], *(members[:count] for members in class_rows)]))


def _run_audit(session: TrainingSession, probabilities: np.ndarray, val_metrics: Any, mean_val_losses: Tensor) -> Any:
    rows = pipeline.select_audit_rows(session.manifest)
    data = session.consensus.voted_data if session.consensus else session.data
    inputs = pipeline.create_audit_inputs(data, rows.audited)
    model = session.config.audit_model
    if session.features is not None and (model == "kernel" or can_fit_probe(session.config, session.manifest)):
        inputs = inputs._replace(features=session.features.values[rows.audited])
    if inputs.features is None or not session.config.freeze_backbone:
        losses = session.tracker.mean_losses.cpu().nan_to_num()
        losses[session.manifest.rows("val")] = mean_val_losses
        forward = AutocastForward(session.model, session.dtype)
        compute_logits = partial(_compute_outputs, session, forward, description="Auditing", dtype=session.dtype)
        inputs = pipeline.add_predictions(inputs, rows.audited, compute_logits)
        max_noise_rate = pipeline.estimate_max_noise_rate(val_metrics)
        inputs = inputs._replace(losses=losses[rows.audited], max_noise_rate=max_noise_rate)
    sample = _compute_outputs(session, session.model.extract_features, rows.sample, "Sampling features", torch.float32)
    if not session.context.is_main_process:
        return None
    path = session.directory.path
    write_data_tables(path, data, session.consensus, session.features, probabilities, session.progress)
    return pipeline.write_audit(path, data, session.tracker, rows, inputs, probabilities, sample, model)


def _compute_outputs(
    session: TrainingSession, forward: Forward, rows: np.ndarray, description: str, dtype: torch.dtype
) -> Tensor:
    batch_size = get_inference_batch_size(session.context, session.config.image_size)
    batch_size = MAX_BATCH_SIZE if session.config.freeze_backbone else batch_size
    loader = session.source.loader(rows, batch_size, dtype=dtype, **session.context.shard_arguments)
    session.model.eval()
    batches = session.progress.track_items(description, loader.epoch(), len(loader))
    return gather_outputs(forward, batches, rows, session.context)

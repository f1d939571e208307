"""What a run saves after each epoch: the checkpoint, the training set, the selected model, and the curves."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.model_file import ModelFile, write_model_file
from gmmhm_fast.artifacts.run_directory import Checkpoint, EpochRecord
from gmmhm_fast.artifacts.training_set import create_records, write_training_set
from gmmhm_fast.evaluation.operating_point import create_interim_calibration
from gmmhm_fast.training.builder import TrainingSession
from gmmhm_fast.training.epoch_selection import select_latest_comparable_epoch

AVERAGE_PREFIX = "average"  # of the averaged weights in a checkpoint


def select_epoch(session: TrainingSession, curves: Sequence[EpochRecord]) -> int:
    """Return the epoch whose weights the model file holds after the epochs in `curves`."""
    val_labels = session.data.labels[session.manifest.rows("val")]
    return select_latest_comparable_epoch(curves, val_labels, session.config.selection_margin)


def copy_to_host(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy that later steps do not change. GPU tensors go to pinned memory with a single synchronization."""
    host_state = {name: tensor.contiguous().to("cpu", non_blocking=True, copy=True) for name, tensor in state.items()}
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return host_state


def save_epoch(session: TrainingSession, state: Mapping[str, Tensor], curves: Sequence[EpochRecord]) -> None:
    session.directory.write_checkpoint(Checkpoint(state, session.config, session.fingerprint, curves))
    write_model_and_curves(session, state, curves)
    session.progress.log_epoch(curves[-1], session.config.epochs)


def write_model_and_curves(
    session: TrainingSession, state: Mapping[str, Tensor], curves: Sequence[EpochRecord]
) -> None:
    """Update the model file and the curves to the checkpoint `state`. They must never be newer than the checkpoint."""
    manifest, entries, directory = session.manifest, session.data.dataset.cache.entries, session.directory.path
    seen_mask = manifest.splits != "test"
    if len(curves) == 1 or not (directory / files.TRAINING_SET).exists():
        records = create_records(entries, manifest.patients, manifest.splits)[seen_mask]
        write_training_set(directory, records, session.fingerprint)
    if select_epoch(session, curves) == len(curves):
        prefix = AVERAGE_PREFIX if session.config.weight_average else "model"
        weights = session.network.state_dict() | files.select_prefix(prefix, state)
        classes, preprocessing = manifest.classes, session.data.dataset.preprocessing
        model = ModelFile(weights, classes, session.task.multilabel, preprocessing, session.config, session.fingerprint)
        model = model._replace(seen_digests=entries["digest"][seen_mask], architecture=session.network.architecture)
        calibration = create_interim_calibration(session.config, session.data.labels[manifest.rows("train")])
        write_model_file(directory / files.MODEL, model._replace(calibration=calibration))
    session.directory.write_curves(curves, session.config.tensorboard)

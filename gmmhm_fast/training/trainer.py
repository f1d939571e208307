"""The training loop: epochs of steps, each followed by the mixture fit, validation and a checkpoint."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor, nn

from gmmhm_fast.artifacts.files import add_prefix, select_prefix
from gmmhm_fast.artifacts.run_directory import EpochRecord
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.labels.adaptive_teacher import AdaptiveTeacher
from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.runtime.inference import AutocastForward
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training import checkpoints, results
from gmmhm_fast.training.batches import TrainingLoader, create_augmented_loader
from gmmhm_fast.training.builder import build_session
from gmmhm_fast.training.callbacks import Callback
from gmmhm_fast.training.data_review import CONSENSUS_KEY
from gmmhm_fast.training.optimizer import compute_learning_rate
from gmmhm_fast.training.step import TrainingStep
from gmmhm_fast.training.weight_average import WeightAverage


class Trainer:
    """Trains one run. The constructor validates the settings and the data, and writes nothing to `out`.

    Under `torchrun`, every process constructs one.

    Args:
        config: The settings.
        out: The run's directory.
        resume: Continue from the last finished epoch in `out`, if there is one.
        progress: Receives progress events.
        callbacks: Hooks in the training step, by the name under which the checkpoint stores their state.
        grouping: In a comparison, the fingerprint of a stored run whose grouping of images a new run must use.

    Attributes:
        config: The resolved settings.
        network: The classifier. After `fit` it has the selected epoch's weights.
        tracker: The loss history. After `fit` it has the last epoch's flags.
        curves: The rows of curves.csv.
        session: These components and all the others.

    Example:
        >>> metrics = Trainer(TrainConfig(data="scans", backbone="resnet18", epochs=10), "run").fit()
        >>> metrics["test"]["accuracy"]
    """

    def __init__(
        self,
        config: TrainConfig,
        out: str | os.PathLike[str],
        *,
        resume: bool = False,
        progress: Progress | None = None,
        callbacks: Mapping[str, Callback] | None = None,
        grouping: Mapping[str, str] | None = None,
    ) -> None:
        session, checkpoint = build_session(config, out, resume, progress, grouping)
        self.session, self.config = session, session.config
        self.network, self.tracker = session.network, session.tracker
        self.step = TrainingStep(session, callbacks or {})
        rows, labels = session.manifest.rows("train"), torch.from_numpy(session.data.labels)
        loader = create_augmented_loader(session.source, rows, self.config, session.context, session.dtype)
        self.loader = TrainingLoader(loader, labels.to(session.context.device))
        self._average, self._kept_model = None, session.model
        if self.config.weight_average:
            horizon_steps = self.config.weight_average * self.config.epochs * len(self.loader)
            self._average = WeightAverage(session.model, horizon_steps)
            self._kept_model = cast(Classifier, self._average.model)
        kept = self._kept_model
        forward = nn.Sequential(kept.backbone, kept.neck, kept.head)
        self._validation_forward = AutocastForward(forward, session.dtype, self.step.use_cuda_graph)
        self._val_probe_logits: Tensor | None = None  # computed once, since no step changes the probe
        self.curves: list[EpochRecord] = []
        self._val_labels = labels[session.manifest.rows("val")]
        # Summed over the epochs, for the audit. The tracker never sees them: its mixtures model training losses.
        self._val_losses = torch.zeros(self._val_labels.shape)
        if checkpoint:
            self.step.load_state_dict(checkpoint.state)
            if self._average:
                self._kept_model.load_state_dict(select_prefix(checkpoints.AVERAGE_PREFIX, checkpoint.state))
            self.curves, self._val_losses = list(checkpoint.curves), checkpoint.state["val_losses"]
            session.progress.log_message(f"Resuming after epoch {len(self.curves)} of {self.config.epochs}")

    def fit(self, *, score_last: bool = False) -> dict[str, Any]:
        """Train the remaining epochs, and return the content of metrics.json.

        `score_last` adds `last_test`, the test metrics of the last epoch's weights.
        """
        session = self.session
        try:
            if session.context.is_main_process:
                session.directory.acquire_lock()
                session.directory.check_unchanged(self.config, session.fingerprint, len(self.curves))
                session.directory.write_inputs(self.config, session.data.verdicts)
                if self.curves:  # the run may have been interrupted between its checkpoint and these files
                    checkpoints.write_model_and_curves(session, self._get_state(), self.curves)
            self._run_epochs()
            session.model.load_state_dict(self._kept_model.state_dict())
            return results.write_results(session, self.curves, self._val_losses / len(self.curves), score_last)
        finally:
            self.step.release_graph()
            session.directory.release_lock()

    def _get_state(self) -> dict[str, Tensor]:
        average = add_prefix(checkpoints.AVERAGE_PREFIX, self._kept_model.state_dict()) if self._average else {}
        labels = {CONSENSUS_KEY: torch.from_numpy(self.session.data.labels)} if self.session.consensus else {}
        return self.step.state_dict() | average | labels | {"val_losses": self._val_losses}

    def _run_epochs(self) -> None:
        pending_save: Future[None] | None = None
        with ThreadPoolExecutor(1) as executor:
            while len(self.curves) < self.config.epochs:
                self.curves.append(self._run_epoch(len(self.curves)))
                if not self.session.context.is_main_process:
                    continue
                if pending_save:
                    pending_save.result()
                state = checkpoints.copy_to_host(self._get_state())
                pending_save = executor.submit(checkpoints.save_epoch, self.session, state, list(self.curves))
                # An epoch on a GPU or on frozen features can be as short as its checkpoint's write, so they overlap.
                if self.session.context.device.type == "cpu" and not self.config.freeze_backbone:
                    pending_save.result()
        if pending_save:
            pending_save.result()

    def _predict_validation_split(self, epoch: int) -> Tensor:
        logits = results.predict_split(self.session, "val", epoch, self._validation_forward)
        if (probe := self._kept_model.probe) is None:
            return logits
        if self._val_probe_logits is None:
            forward = AutocastForward(probe.predictor, torch.float32)
            self._val_probe_logits = results.predict_split(self.session, "val", epoch, forward)
        return probe.blend_logits(logits, self._val_probe_logits)

    def _run_epoch(self, epoch: int) -> EpochRecord:
        session, start_time, step_count = self.session, time.perf_counter(), len(self.loader)
        if isinstance(self.tracker.teacher, AdaptiveTeacher):
            self.tracker.teacher.adapt(self.curves[-1]["val_accuracy"] if self.curves else 0)
        self.step.start_epoch(epoch)
        batches = session.progress.track_items(f"Epoch {epoch + 1}", self.loader.iterate_epoch(epoch), step_count)
        for step_index, (batch, batch_size) in enumerate(batches, epoch * step_count):
            learning_rate = compute_learning_rate(self.config, step_index, step_count)
            self.step(batch, batch_size, learning_rate)
            if self._average:
                self._average.update(step_index)
        image_count = len(session.manifest.rows("train"))
        loss = session.context.all_reduce_sum(self.step.loss_sum).item() / image_count
        throughput = image_count / (time.perf_counter() - start_time)

        session.context.all_reduce_mean(session.model.buffers())
        if self._average:
            session.context.all_reduce_mean(self._kept_model.buffers())
        try:
            self.tracker.update()
        except ValueError as error:
            raise results.create_divergence_error(epoch, str(error)) from None
        tensors = [self.step.loss_sum, *session.model.state_dict().values()]
        if not torch.nn.utils.get_total_norm(filter(Tensor.is_floating_point, tensors)).isfinite():
            raise results.create_divergence_error(epoch, "the loss or a weight is NaN or infinite")
        logits = self._predict_validation_split(epoch)
        self._val_losses = self._val_losses + session.task.compute_label_losses(logits, self._val_labels)
        val_metrics = results.score_split(session, "val", logits) or {}
        return {
            "epoch": epoch + 1,
            "learning_rate": learning_rate,
            "loss": loss,
            **{f"val_{name}": val_metrics.get(name) for name in ("loss", "accuracy", "auc")},
            **results.summarize_flags(session),
            "images_per_second": round(throughput, 1),
            "seconds": round(time.perf_counter() - start_time, 3),
        }

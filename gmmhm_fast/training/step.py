"""One training step: forward, loss, backward and update, with static shapes and no host synchronization."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gmmhm_fast.artifacts.files import add_prefix, select_prefix
from gmmhm_fast.labels import NoiseTracker
from gmmhm_fast.labels.class_weights import compute_class_weights
from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.runtime.cuda_graphs import capture_cuda_graph, enable_cudnn_benchmark
from gmmhm_fast.runtime.precision import create_autocast
from gmmhm_fast.training.batches import TrainingBatch
from gmmhm_fast.training.builder import TrainingSession
from gmmhm_fast.training.callbacks import Callback
from gmmhm_fast.training.compilation import should_compile
from gmmhm_fast.training.optimizer import create_optimizer
from gmmhm_fast.training.preflight import require_parity

DDP_WARM_UP_STEPS = 11  # DDP times its first ten steps with CUDA events, which a capture forbids


class Objective(nn.Module):
    """The sum of a batch's losses. The head records them in the tracker, whose flags select each label's branch."""

    def __init__(self, model: Classifier, tracker: NoiseTracker, dtype: torch.dtype, pos_weight: Tensor | None) -> None:
        super().__init__()
        # Its own references, so that replacing `backbone` with a fused one leaves `model` unchanged.
        self.backbone, self.neck, self.head = model.backbone, model.neck, model.head
        self.tracker, self.dtype, self.pos_weight = tracker, dtype, pos_weight

    def forward(self, inputs: Tensor, targets: Tensor, indices: Tensor, seed: Tensor) -> Tensor:
        with create_autocast(inputs.device, self.dtype):
            features = self.neck(self.backbone(inputs))
        return self.head.loss(
            features, targets, indices, self.tracker, pos_weight=self.pos_weight, reduction="sum", seed=seed
        )


def _create_pos_weight(session: TrainingSession) -> Tensor | None:
    """Return the class weights of findings. Those of classes are applied by the calibration instead."""
    labels = session.data.labels[session.manifest.rows("train")]
    weights = compute_class_weights(session.config.class_weights, session.manifest.classes, labels)
    if weights is None or not session.task.multilabel:
        return None
    return torch.tensor(weights, dtype=torch.float32, device=session.context.device)


class TrainingStep:
    """Updates `session.model` on one batch per call.

    Everything that varies between steps is a tensor on the device, so that a CUDA graph can replay `run_eagerly`.
    """

    def __init__(self, session: TrainingSession, callbacks: Mapping[str, Callback]) -> None:
        config, device = session.config, session.context.device
        self.model, self.tracker, self.dtype = session.model, session.tracker, session.dtype
        self.config, self.context, self.callbacks = config, session.context, callbacks
        self.tracker.allow_relabeling = bool(callbacks)  # `transform_batch` may change the targets
        self.use_cuda_graph = config.cuda_graphs and device.type == "cuda"
        self._learning_rate = torch.zeros((), device=device)
        self._image_weight = torch.zeros((), device=device)  # of each image's loss in the gradient
        self._seed = torch.zeros((), dtype=torch.int64, device=device)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self.optimizer = create_optimizer(self.model, config, self._learning_rate)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.objective: nn.Module = Objective(self.model, self.tracker, self.dtype, _create_pos_weight(session))
        uses_triton = session.backend == "triton" and device.type == "cuda"
        self.use_fusion = config.fuse_layers and uses_triton and not config.compile
        image_count = len(session.manifest.rows("train")) // session.context.world_size
        self._uncompiled_objective, self._progress = self.objective, session.progress
        self._is_compiled = should_compile(config, image_count, device, self.dtype)
        if self._is_compiled:
            session.progress.log_message("Compiling the network, which delays the first step; --no-compile skips it")
            self.objective = cast(nn.Module, torch.compile(self.objective, dynamic=False))
        for callback in callbacks.values():
            callback.initialize_state(self.model)
        self._run_step: Callable[..., None] | None = None

    def start_epoch(self, epoch: int) -> None:
        """Derive all random state from the seed and `epoch`, so that a checkpoint needs to store none.

        An image's Monte Carlo noise is selected by its index, so it is the same on every process.
        """
        seeds = np.random.SeedSequence([self.config.seed, epoch]).generate_state(1 + self.context.world_size)
        self._seed.fill_(int(seeds[0]))
        torch.manual_seed(int(seeds[1 + self.context.rank]))
        self.loss_sum.zero_()
        self.model.train()

    def __call__(self, batch: TrainingBatch, image_count: int, learning_rate: float) -> None:
        """Train on `batch`, this process's shard of a global batch of `image_count` images."""
        self._learning_rate.fill_(learning_rate)
        self._image_weight.fill_(self.context.world_size / image_count)  # DDP divides by world_size
        if self._run_step is None:
            if self._is_compiled and self.config.compile is None:
                self._try_compilation(batch)
            self._run_step = self._warm_up_and_capture(batch)
        self._run_step(*batch)

    def run_eagerly(self, inputs: Tensor, targets: Tensor, indices: Tensor) -> None:
        batch = TrainingBatch(inputs, targets, indices)
        for callback in self.callbacks.values():
            batch = callback.transform_batch(batch)
        loss = self.objective(*batch, self._seed)
        self.scaler.scale(loss * self._image_weight).backward()  # passing a gradient would import SymPy
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.loss_sum += loss.detach()
        for callback in self.callbacks.values():
            with torch.no_grad():
                callback.after_optimizer_step(self.model)

    def release_graph(self) -> None:
        """Free the CUDA graph. NCCL cannot shut down while a graph holds its kernels."""
        self._run_step = None

    def state_dict(self) -> dict[str, Tensor]:
        """Return all the state that one epoch passes to the next. The tensors are not copied."""
        scaler = {name: torch.tensor(value, dtype=torch.float64) for name, value in self.scaler.state_dict().items()}
        return self._get_state_tensors() | add_prefix("scaler", scaler)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state` in place, so that a captured graph stays valid."""
        tensors = self._get_state_tensors()
        if missing := tensors.keys() - state.keys():
            raise ValueError(f"the checkpoint has no tensor {min(missing)!r}: resume with the run's own callbacks")
        if dropped := select_prefix("callbacks_used", state).keys() - self.callbacks.keys():
            raise ValueError(f"the checkpoint has the callback {min(dropped)!r}: resume with the run's own callbacks")
        for name, tensor in tensors.items():
            tensor.copy_(state[name])
        # Only fp16 has a scaler, and precision="auto" may have resolved differently where the state was saved.
        current, stored = self.scaler.state_dict(), select_prefix("scaler", state)
        self.scaler.load_state_dict({name: type(value)(stored.get(name, value)) for name, value in current.items()})

    def _get_state_tensors(self) -> dict[str, Tensor]:
        state = add_prefix("model", self.model.state_dict()) | add_prefix("tracker", self.tracker.state_dict())
        for name, parameter in self.model.named_parameters():
            state |= add_prefix(f"optimizer.{name}", self.optimizer.state[parameter])
        for name, callback in self.callbacks.items():
            state[f"callbacks_used.{name}"] = torch.zeros(0)  # also records a callback that has no state
            state |= add_prefix(f"callbacks.{name}", callback.state_dict())
        return state

    def _try_compilation(self, batch: TrainingBatch) -> None:
        """Compile by running one step, then undo it. A failure must not stop a run that did not ask for compilation."""
        initial_state = self._copy_state()
        with torch.random.fork_rng([]):
            try:
                self.run_eagerly(*batch)
            except RuntimeError as error:  # an error of the model itself is raised again by the next step
                self._progress.log_message(f"Training without compilation, which failed: {str(error)[:200]}")
                self.objective = self._uncompiled_objective
                self.optimizer.zero_grad()
        self.load_state_dict(initial_state)
        self.loss_sum.zero_()

    def _copy_state(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def _warm_up_and_capture(self, batch: TrainingBatch) -> Callable[..., None]:
        """Run warm-up steps, capture the CUDA graph if enabled, then restore `state_dict()`.

        In the warm-up cuDNN selects its algorithms, and DDP its buckets, which fix the gradients' summation order.
        """
        device, is_distributed = self.context.device, self.context.is_distributed
        is_cuda = device.type == "cuda"
        if not (is_cuda or is_distributed or self.use_cuda_graph):
            return self.run_eagerly
        initial_state = self._copy_state()
        run_step: Callable[..., None] = self.run_eagerly
        with torch.random.fork_rng([device] if is_cuda else []), enable_cudnn_benchmark():
            if self.use_fusion:
                self._fuse_backbone(batch.inputs)
            if self.use_cuda_graph:
                stream = torch.cuda.Stream()
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):  # DDP's hooks run on the stream that it was constructed on
                    self._wrap_in_ddp()
                run_step = capture_cuda_graph(
                    self.run_eagerly, batch, stream, DDP_WARM_UP_STEPS if is_distributed else 2
                )
            else:
                self._wrap_in_ddp()
                for _ in range(2):
                    self.run_eagerly(*batch)
        self.load_state_dict(initial_state)
        self.loss_sum.zero_()
        return run_step

    def _fuse_backbone(self, images: Tensor) -> None:
        """If the backbone has a fused form, check its kernels on the shapes that `images` produces, and use it."""
        from gmmhm_fast.diagnostics.fusion_parity import compare_fused_layers  # both import Triton
        from gmmhm_fast.fusion import resnet

        if isinstance(self.objective, Objective) and resnet.can_fuse(self.objective.backbone):
            fused = resnet.fuse_resnet(self.objective.backbone, self.dtype)
            with create_autocast(images.device, self.dtype):
                errors = compare_fused_layers(fused, images)
                require_parity("the fused batch normalization kernel", "--no-fuse-layers", errors)
            self.objective.backbone = fused

    def _wrap_in_ddp(self) -> None:
        if self.context.is_distributed and not isinstance(self.objective, DistributedDataParallel):
            # Batch statistics are averaged once per epoch instead. The option has another name in torch 2.11.
            has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options: dict[str, Any] = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False}
            self.objective = DistributedDataParallel(self.objective, gradient_as_bucket_view=True, **options)

"""A timm training script at its best settings, and the epochs and steps of `Trainer` to compare with it."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.data_peers import CLASS_COUNT, create_torchvision_loader
from bench.harness import time_calls
from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.data.parallel import get_cpu_count
from gmmhm_fast.runtime.precision import DTYPES

WARM_UP_STEPS = 4  # reduce-overhead compiles, warms up and records on successive calls


class TimmScript:
    """Cross-entropy with autocast, channels-last, cuDNN's autotuner and fused SGD. It never reads a loss.

    `compile_options` are those of `torch.compile`; without any, the model runs eagerly.
    """

    def __init__(self, config: TrainConfig, precision: str, **compile_options: Any) -> None:
        self.config, self.precision, self.device = config, precision, config.device
        self.model = timm.create_model(config.backbone, num_classes=CLASS_COUNT)
        self.model.to(self.device, memory_format=torch.channels_last)
        if compile_options:
            self.model.compile(dynamic=False, **compile_options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
        self.scaler = torch.amp.GradScaler(self.device, enabled=precision == "fp16")
        images = torch.randn(config.batch_size, 3, config.image_size, config.image_size, device=self.device)
        targets = torch.randint(CLASS_COUNT, (config.batch_size,), device=self.device)
        self.run_example_step = partial(self.run_step, images.contiguous(memory_format=torch.channels_last), targets)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            time_calls(self.run_example_step, WARM_UP_STEPS)

    def run_step(self, images: Tensor, targets: Tensor) -> None:
        images = images.to(self.device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast(self.device, DTYPES[self.precision], enabled=self.precision != "fp32"):
            loss = F.cross_entropy(self.model(images), targets.to(self.device, non_blocking=True))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def run_epoch(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        for images, targets in batches:
            if len(images) == self.config.batch_size:  # as drop_last: a short batch would be tuned for again
                self.run_step(images, targets)

    def time_step(self, repeats: int) -> float:
        """The milliseconds of a step on a batch that is already on the device."""
        return time_milliseconds(self.run_example_step, repeats)

    def time_epoch(self, data: Path) -> float:
        """The images per second of an epoch, without validation or a checkpoint."""
        config = self.config
        loader = create_torchvision_loader(
            data, config.image_size, config.batch_size, get_cpu_count(), pin_memory=self.device == "cuda"
        )
        next(iter(loader))  # starts the workers; the next `iter` drains them, before the clock starts
        return round(len(loader.dataset) / time_calls(partial(self.run_epoch, iter(loader))), 1)


def time_milliseconds(step: Callable[[], object], repeats: int) -> float:
    return round(1e3 * statistics.median(time_calls(step, repeats) for _ in range(3)), 2)


def measure_our_epochs(config: TrainConfig) -> dict[str, Any]:
    """A whole run. An epoch includes the split, validation and the checkpoint, and counts training images."""
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        trainer = Trainer(config, output_directory)
        ready_time, end_times = time.perf_counter(), []
        trainer.session.progress.log_epoch = lambda *_: end_times.append(time.perf_counter())
        trainer.fit()
    image_count = len(trainer.session.manifest.rows("train"))
    return {
        "precision": trainer.session.precision,
        "setup_s": round(ready_time - start_time, 2),
        "first_epoch_s": round(end_times[0] - ready_time, 2),
        "images_per_s": round(image_count * (len(end_times) - 1) / (end_times[-1] - end_times[0]), 1),
        "training_pass_images_per_s": statistics.median(row["images_per_second"] for row in trainer.curves[1:]),
    }


def create_step(config: TrainConfig) -> Callable[[], None]:
    """A trainer's step on one batch, with every label flagged: the most work that the head can have."""
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = Trainer(config, output_directory)
    batch, image_count = next(trainer.loader.iterate_epoch())
    trainer.tracker.flagged.fill_(True)
    trainer.step.start_epoch(0)
    step = partial(trainer.step, batch, image_count, 1e-4)
    time_calls(step, 3)
    return step


def measure_overhead(
    ce_step: Callable[[], None], gmm_hm_step: Callable[[], None], rounds: int, repeats: int
) -> dict[str, float]:
    """What gmm-hm adds to ce. The two alternate, so that a drifting clock favours neither."""
    times = [(time_calls(ce_step, repeats), time_calls(gmm_hm_step, repeats)) for _ in range(rounds)]
    ce_ms, gmm_hm_ms = (round(1e3 * statistics.median(column), 3) for column in zip(*times, strict=True))
    added_percent = round(100 * statistics.median(gmm_hm / ce - 1 for ce, gmm_hm in times), 2)
    return {"ce_ms": ce_ms, "gmm-hm_ms": gmm_hm_ms, "added_percent": added_percent}


def create_config(scratch: Path, data: Path, **settings: Any) -> TrainConfig:
    """The paper's augmentation and 10,000 samples, on random weights, with a cache that starts empty."""
    os.environ["GMMHM_CACHE"] = str(scratch / "cache")
    settings["match_copies"] = False  # the benchmarks' datasets repeat a few images
    return TrainConfig(data=data, preset="paper", weights="none", noise="symmetric:0.4", **settings)

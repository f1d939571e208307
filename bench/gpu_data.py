"""The cache loader on a GPU, on synthetic radiograph-sized JPEGs.

`alone_us` is the time per batch over whole epochs on an otherwise idle GPU, planning included. `added_us` is the time
that the loader adds to each step of a GPU that is busy for 5 ms per step.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from bench.data_peers import create_torchvision_loader, write_distinct_copies, write_jpegs
from bench.harness import Benchmark, time_calls
from gmmhm_fast.data import Augmentation, Dataset, Preprocessing, open_dataset, read_manifest
from gmmhm_fast.data.loaders import producers
from gmmhm_fast.data.parallel import get_cpu_count

STEP_SECONDS, BUSY_STEPS = 0.005, 40
GOAL_MICROSECONDS = 250  # added to a step at batch 16


def consume_batches(batches: Iterable[object], run_step: Callable[[], object] = lambda: None) -> None:
    for _ in batches:
        run_step()


def create_busy_step(device: str) -> Callable[[], object]:
    if device == "cpu":
        return partial(time.sleep, 0)
    torch.cuda._sleep(10**7)
    return partial(torch.cuda._sleep, int(10**8 * STEP_SECONDS / time_calls(partial(torch.cuda._sleep, 10**8))))


def measure_loader(dataset: Dataset, batch_size: int, run_step: Callable[[], object]) -> dict[str, float]:
    image_count = len(dataset.manifest)
    create_loader = partial(dataset.loader, batch_size=batch_size, augmentation=Augmentation(), dtype=torch.bfloat16)
    full, short = create_loader(np.arange(image_count)), create_loader(np.arange(BUSY_STEPS * batch_size) % image_count)
    epoch_seconds = min(time_calls(partial(consume_batches, full.epoch(epoch))) for epoch in range(3))
    consume_batches(short.epoch())
    with_loader = time_calls(partial(consume_batches, short.epoch(1), run_step))
    without_loader = time_calls(partial(consume_batches, range(BUSY_STEPS), run_step))
    return {
        "batch_size": batch_size,
        "images_per_s": round(image_count / epoch_seconds),
        "alone_us": round(1e6 * epoch_seconds / len(full), 1),
        "added_us": round(1e6 * (with_loader - without_loader) / BUSY_STEPS, 1),
    }


def main(arguments: list[str] | None = None) -> int:
    benchmark = Benchmark(__doc__, arguments)
    device, run_step = benchmark.device, create_busy_step(benchmark.device)
    image_count, size, batch_sizes = (16, 16, (16,)) if benchmark.tiny else (4096, 224, (16, 64, 256))
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["GMMHM_CACHE"] = temporary_directory
        data = write_distinct_copies(
            write_jpegs(Path(temporary_directory)), Path(temporary_directory, "data"), image_count
        )
        open_data = partial(open_dataset, read_manifest(data), Preprocessing(size), device, "cache", val_fraction=0)
        benchmark.record("fill", {"images_per_s": round(image_count / time_calls(open_data))})
        for location, fraction in ("resident", producers.MAX_RESIDENT_FRACTION), ("streamed", 0):
            with benchmark.isolate_failure(location):
                with patch.object(producers, "MAX_RESIDENT_FRACTION", fraction):
                    dataset = open_data()
                for batch_size in batch_sizes:
                    row = measure_loader(dataset, batch_size, run_step)
                    benchmark.record("cache", {"location": location} | row)
                    if batch_size == 16:
                        benchmark.check_goal(f"time added by a {location} cache", row["added_us"] <= GOAL_MICROSECONDS)
        baseline_loader = create_torchvision_loader(data, size, 16, get_cpu_count(), pin_memory=device == "cuda")
        next(iter(baseline_loader))  # starts the workers
        batches = (images.to(device, non_blocking=True) for images, _ in iter(baseline_loader))
        seconds = time_calls(partial(consume_batches, batches))
        benchmark.record("torchvision", {"images_per_s": round(image_count / seconds)})
    return benchmark.finish()


if __name__ == "__main__":
    sys.exit(main())

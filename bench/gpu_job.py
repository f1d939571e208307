"""The main job, `gmmhm train DATA` with its defaults, from reading the images to the report.

It fails unless the Triton kernels, the CUDA EM kernel and the CUDA graph ran. The image cache starts empty.
"""

import csv
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench.data_peers import write_distinct_copies, write_jpegs
from bench.harness import Benchmark, time_calls
from gmmhm_fast import cli
from gmmhm_fast.backends import gmm_cuda
from gmmhm_fast.backends.triton.launch import Kernel

IMAGE_COUNT = 5232  # as in ChestX-ray2017's training split
REQUIRED_CALLS = ("sampling_kernel", "em_kernel", "graph_replay")
TINY_OPTIONS = ("--backbone", "test_resnet", "--image-size", "32", "--epochs", "2", "--device", "cpu")


@contextmanager
def count_gpu_calls() -> Iterator[Counter[str]]:
    """Count the launches of each Triton kernel and of the CUDA EM kernel, and the replays of CUDA graphs."""
    counts: Counter[str] = Counter()

    def patch_with_counter(owner: Any, attribute: str, name: str | None) -> Any:
        original = getattr(owner, attribute)

        def call_and_count(*args: Any, **kwargs: Any) -> Any:
            counts[name or args[0].function.__name__] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, attribute, call_and_count)

    with ExitStack() as stack:
        stack.enter_context(patch_with_counter(Kernel, "__call__", None))
        stack.enter_context(patch_with_counter(gmm_cuda, "fit_loss_gmm", "em_kernel"))
        stack.enter_context(patch_with_counter(torch.cuda.CUDAGraph, "replay", "graph_replay"))
        yield counts


def run_command(arguments: list[str]) -> None:
    with suppress(SystemExit):  # after a failure the run's files are missing
        cli.main(arguments)


def main(arguments: list[str] | None = None) -> int:
    benchmark = Benchmark(__doc__, arguments)
    options = benchmark.options
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        os.environ["GMMHM_CACHE"] = str(scratch / "cache")
        image_count = 40 if benchmark.tiny else IMAGE_COUNT
        data = options.data or write_distinct_copies(write_jpegs(scratch), scratch / "data", image_count)
        command = ["train", str(data), "--out", str(scratch / "run"), "--weights", options.weights]
        command += [] if options.data else ["--no-match-copies"]  # the synthetic dataset repeats four images
        with count_gpu_calls() as counts:
            seconds = time_calls(lambda: run_command(command + list(TINY_OPTIONS) * benchmark.tiny))
        metrics = json.loads((scratch / "run/metrics.json").read_text())
        epochs = list(csv.DictReader((scratch / "run/curves.csv").read_text().splitlines()))
        has_report = (scratch / "run/report.html").exists()
    row = {
        "data": Path(options.data).name if options.data else "synthetic",
        "pretrained": options.weights != "none",
        **{name: metrics[name] for name in ("backend", "precision", "loader")},
        "seconds": round(seconds, 1),
        "epochs": len(epochs),
        "first_epoch_seconds": float(epochs[0]["seconds"]),
        "median_epoch_seconds": statistics.median(float(epoch["seconds"]) for epoch in epochs),
        "test_accuracy": (metrics["test"] or {}).get("accuracy"),
        "calls": dict(counts),
    }
    benchmark.record("job", row)
    benchmark.check_goal("the report is written", has_report)
    for name in REQUIRED_CALLS:
        benchmark.check_goal(f"{name} runs", counts[name] > 0)
    return benchmark.finish()


if __name__ == "__main__":
    sys.exit(main())

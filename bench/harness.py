"""What the steps of `make gpu-check` share: their command line, their result file and their timers."""

import argparse
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gmmhm_fast.data.parallel import get_cpu_count


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="a dataset for the main job; default: synthetic radiograph-sized JPEGs")
    parser.add_argument("--weights", default="none", help="for the main job: none, pretrained or a file")
    parser.add_argument("--tiny", action="store_true", help="run on the CPU at tiny sizes, and apply no speed goal")


class Benchmark:
    """One step's arguments and results. The result file is rewritten after every row."""

    def __init__(self, description: str | None, arguments: list[str] | None = None) -> None:
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("output", type=Path, help="the JSON file to write")
        parser.add_argument("--precompile", action="store_true", help="only fill the compilers' caches")
        add_shared_arguments(parser)
        self.options = parser.parse_args(arguments)
        self.tiny: bool = self.options.tiny
        self.device = "cpu" if self.tiny else "cuda"
        self.failures: list[str] = []
        self._start_time = time.perf_counter()
        self._results: dict[str, Any] = {
            "device": "cpu" if self.tiny else torch.cuda.get_device_name(),
            "cores": get_cpu_count(),
            **{package: version(package) for package in ("torch", "triton", "timm")},
        }

    def record(self, section: str, row: dict[str, Any]) -> None:
        self._results.setdefault(section, []).append(row)
        self.options.output.write_text(json.dumps(self._results, indent=1) + "\n")
        print(f"{time.perf_counter() - self._start_time:4.0f} s  {section}: {json.dumps(row)}", flush=True)

    def check_goal(self, description: str, is_met: bool) -> None:
        if not (is_met or self.tiny):
            self.failures.append(f"missed: {description}")

    @contextmanager
    def isolate_failure(self, description: str) -> Iterator[None]:
        """Report an exception and continue, so that it does not cost the remaining measurements."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(f"failed: {description}")

    def finish(self) -> int:
        """Print the summary and return the exit status."""
        print("; ".join(self.failures) or "every goal is met")
        return int(bool(self.failures))


def synchronize(_: object = None) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_calls(function: Callable[[], Any], count: int = 1, wait: Callable[[Any], object] = synchronize) -> float:
    """The mean seconds of `count` consecutive calls, until `wait(last result)` returns."""
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        result = function()
    wait(result)
    return (time.perf_counter() - start) / count


def time_microseconds(function: Callable[[], Any], wait: Callable[[Any], object] = synchronize) -> float:
    """The median over five rounds, of about 10 ms each, of the mean time of consecutive calls."""
    time_calls(function, 1, wait)
    count = max(int(0.01 / time_calls(function, 2, wait)), 2)
    return round(1e6 * statistics.median(time_calls(function, count, wait) for _ in range(5)), 1)


def capture_graph(function: Callable[[], object], device: str) -> Callable[[], object]:
    """The replay of `function` as a CUDA graph; on the CPU, `function` itself."""
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would spend longer collecting garbage
        function()
        graph.capture_begin(capture_error_mode="thread_local")
        function()
        graph.capture_end()
    synchronize()
    return graph.replay

"""Shared setup of the CPU benchmarks. `--benchmark-json=FILE` keeps their times, the machine and versions."""

from importlib.metadata import distributions
from typing import Any

import pytest
import torch

from bench.measure import disable_malloc_trimming
from gmmhm_fast import _C, __version__

PACKAGES = ("jax", "numpy", "scikit-learn", "torch")


def pytest_configure() -> None:
    disable_malloc_trimming()


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(output_json: dict[str, Any]) -> None:
    machine = output_json.pop("machine_info")
    output_json["machine_info"] = {
        "cpu": machine["cpu"].get("brand_raw"),
        "family": machine["cpu"].get("family"),
        "instruction_set": _C.get_instruction_set(),
        "threads": torch.get_num_threads(),
        "python": machine["python_version"],
        "gmmhm-fast": __version__,
        **{package.name: package.version for package in distributions() if package.name in PACKAGES},
    }
    output_json["benchmarks"] = [
        {
            "name": result["name"],
            "stats": {key: float(f"{result['stats'][key]:.4g}") for key in ("min", "median", "rounds")},
            "extra_info": result["extra_info"],
        }
        for result in output_json["benchmarks"]
    ]
    del output_json["commit_info"], output_json["datetime"]


def pytest_terminal_summary(terminalreporter: Any, config: Any) -> None:
    """pytest-benchmark's own table shows times alone."""
    terminalreporter.section("ratios, errors and peak memory")
    for result in config._benchmarksession.benchmarks:
        if result.extra_info:
            metrics = ", ".join(f"{name} {value:g}" for name, value in result.extra_info.items())
            terminalreporter.line(f"{result.name}: {result.stats.min * 1e3:.4g} ms, {metrics}")

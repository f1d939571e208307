"""`make gpu-check`: every check and benchmark that needs a GPU, most valuable first.

Each step writes its results as they come. A failed step does not stop the others, and makes the exit status 1.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.harness import add_shared_arguments
from gmmhm_fast.data.parallel import get_cpu_count

CHECKS = ("doctor", "tests", "memcheck", "racecheck")
BENCHMARKS = {
    "job": "gpu_job",
    "ops": "gpu_ops",
    "em": "gpu_em",
    "training": "gpu_training",
    "data": "gpu_data",
    "tiles": "tiles",
}
PRECOMPILED = ("ops", "training", "tiles")
TIMEOUT_SECONDS = 240  # of one step
# What compute-sanitizer prints where the driver or a sandbox denies it the device.
SANITIZER_UNAVAILABLE = ("Device not supported", "Failed to initialize", "Unable to find injection library")


def build_commands(options: argparse.Namespace) -> dict[str, list[str]]:
    python, tiny = [sys.executable, "-m"], ["--tiny"] * options.tiny
    sanitize = [*python, "tests.gmm.sanitize", *tiny]
    workers = (
        ["--collect-only", "tests/triton"]
        if options.tiny
        else ["-n", str(min(get_cpu_count(), 12)), "--dist=worksteal"]
    )
    commands = {
        "doctor": [*python, "gmmhm_fast", "doctor"],
        "tests": [*python, "pytest", "-q", "-m", "gpu", "--tb=short", *workers],
    }
    for tool in ("memcheck", "racecheck"):
        commands[tool] = sanitize if tiny else ["compute-sanitizer", "--error-exitcode", "1", "--tool", tool, *sanitize]
    shared = [*tiny, "--weights", options.weights, *(["--data", options.data] if options.data else [])]
    for name, module in BENCHMARKS.items():
        commands[name] = [*python, f"bench.{module}", str(options.results / f"gpu_{name}.json"), *shared]
    return commands


def run_step(name: str, command: list[str], log_directory: Path) -> dict[str, Any]:
    start_time, log_path = time.monotonic(), log_directory / f"{name}.log"
    is_sanitizer = command[0] == "compute-sanitizer"
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if is_sanitizer:  # torch's allocator would hide an invalid access inside one of its large blocks
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if not shutil.which(command[0]):
        return {"status": "skipped", "seconds": 0, "last_line": f"{command[0]} is not installed"}
    with log_path.open("w") as log:
        limited = ["timeout", "--kill-after=5", str(TIMEOUT_SECONDS), *command]
        exit_status = subprocess.run(limited, stdout=log, stderr=subprocess.STDOUT, env=environment).returncode
    output = log_path.read_text()
    is_skipped = is_sanitizer and any(message in output for message in SANITIZER_UNAVAILABLE)
    status = "skipped" if is_skipped else "failed" if exit_status else "passed"
    seconds, lines = round(time.monotonic() - start_time), output.splitlines() or [""]
    print(f"== {name}: {status}, {seconds} s", *lines[-30:], sep="\n", flush=True)
    return {"status": status, "seconds": seconds, "last_line": lines[-1]}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the directory for the JSON files")
    parser.add_argument("steps", nargs="*", help=f"of {', '.join([*CHECKS, *BENCHMARKS])}; default: all")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-check"), help="the directory for the logs")
    add_shared_arguments(parser)
    options = parser.parse_args(arguments)
    if unknown := set(options.steps) - {*CHECKS, *BENCHMARKS}:
        parser.error(f"unknown step {min(unknown)!r}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    for directory in (options.results, options.logs):
        directory.mkdir(parents=True, exist_ok=True)
    commands = {name: command for name, command in build_commands(options).items() if name in (options.steps or [name])}
    summary_path = options.results / "gpu_check.json"
    summary = json.loads(summary_path.read_text()) if options.steps and summary_path.exists() else {}

    def run_and_record(names: list[str], pool: ThreadPoolExecutor) -> None:
        results = pool.map(lambda name: run_step(name, commands[name], options.logs), names)
        for name, result in zip(names, results, strict=True):
            summary[name] = result
            summary_path.write_text(json.dumps(summary, indent=1) + "\n")

    # Compilation and the checks are untimed, so they share the machine. A benchmark has it to itself.
    with ThreadPoolExecutor(len(CHECKS) + len(PRECOMPILED)) as pool:
        for name in commands.keys() & PRECOMPILED:
            pool.submit(run_step, f"precompile-{name}", [*commands[name], "--precompile"], options.logs)
        run_and_record([name for name in commands if name in CHECKS], pool)
    with ThreadPoolExecutor(1) as pool:
        run_and_record([name for name in commands if name in BENCHMARKS], pool)
    print(", ".join(f"{name} {summary[name]['status']}" for name in commands))
    return int(any(summary[name]["status"] == "failed" for name in commands))


if __name__ == "__main__":
    sys.exit(main())

"""ResNet-50 at 224 px beside a timm script, both plain and under torch.compile(mode="reduce-overhead").

steps     milliseconds of one step on a batch that is already on the device, and what GMM-HM adds to our own
kernels   the step's kernel time by kind, in µs. Kernels on two streams overlap, so their sum can exceed the step
epochs    images per second on synthetic radiograph-sized JPEGs. The peers are also given copies resized to 256 px
"""

import multiprocessing
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from bench.data_peers import write_distinct_copies, write_jpegs
from bench.harness import Benchmark, time_calls
from bench.training_peers import (
    TimmScript,
    create_config,
    create_step,
    measure_our_epochs,
    measure_overhead,
    time_milliseconds,
)
from gmmhm_fast import TrainConfig

IMAGE_COUNT = 5232  # as in ChestX-ray2017's training split
BATCH_SIZES = (16, 64)
GOAL_SPEEDUPS = {"plain": 2, "compiled": 1}
GOAL_ADDED_PERCENT = 2
# The first pattern that matches a kernel's name decides its kind.
KERNEL_KINDS = {
    "head": r"^(sampling|merge|apply_jacobian|normalizer|quadrature)_kernel",
    "normalisation": r"^(statistics|normalize|gradient_sums|input_gradient)_kernel|batch_?norm|bn_",
    "pooling": r"pool",
    "optimiser": r"Sgd|Adam",
    "convolution": r"cudnn|xmma|nvjet|cutlass|gemm|conv|[wd]grad|splitK",
    "other": r"",
}


def profile_kernels(step: Callable[[], object], device: str) -> dict[str, int]:
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as profile:
        time_calls(step)
    microseconds: Counter[str] = Counter()
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, event.key))
        microseconds[kind] += round(event.device_time_total if device == "cuda" else event.self_cpu_time_total)
    return dict(microseconds.most_common())


def create_compiled_peer(config: TrainConfig) -> TimmScript:
    if config.device == "cpu":
        return TimmScript(config, "fp32", backend="eager")
    return TimmScript(config, "bf16", mode="reduce-overhead")


def precompile_peer(config: TrainConfig) -> None:
    import torch._inductor.config as inductor

    inductor.compile_threads = 4
    create_compiled_peer(config)


def measure_batch_size(benchmark: Benchmark, config: TrainConfig, datasets: dict[str, Path]) -> None:
    case, repeats = {"batch_size": config.batch_size}, 1 if benchmark.tiny else 10
    step_config = replace(config, data=str(datasets["subset"]))
    steps = {"ours": create_step(step_config)}
    with benchmark.isolate_failure("fuse_layers"):
        steps["ours_fused"] = create_step(replace(step_config, fuse_layers=True))
    overhead = measure_overhead(create_step(replace(step_config, method="ce")), steps["ours"], 7, repeats)
    benchmark.record("overhead", case | overhead)
    benchmark.check_goal(f"overhead at {case}", overhead["added_percent"] <= GOAL_ADDED_PERCENT)

    precisions = ("fp32",) if benchmark.tiny else ("bf16", "fp16")
    plain = min((TimmScript(config, precision) for precision in precisions), key=lambda peer: peer.time_step(repeats))
    peers = {"plain": plain, "compiled": create_compiled_peer(config)}
    steps |= {name: peer.run_example_step for name, peer in peers.items()}
    step_times = {name: time_milliseconds(step, repeats) for name, step in steps.items()}
    benchmark.record("steps", case | step_times | {"plain_precision": plain.precision})

    ours = measure_our_epochs(config)
    rates = {
        name: {size: peer.time_epoch(datasets[size]) for size in ("full_size", "resized")}
        for name, peer in peers.items()
    }
    speedups = {name: round(ours["images_per_s"] / max(rates[name].values()), 2) for name in peers}
    benchmark.record("epochs", case | {"ours": ours, **rates, "speedups": speedups})
    for name, goal in GOAL_SPEEDUPS.items():
        benchmark.check_goal(f"epochs {goal}× {name} at {case}", speedups[name] >= goal)


def main(arguments: list[str] | None = None) -> int:
    benchmark = Benchmark(__doc__, arguments)
    model = {"backbone": "test_resnet", "image_size": 32} if benchmark.tiny else {"backbone": "resnet50"}
    settings = [model | {"batch_size": size, "device": benchmark.device} for size in BATCH_SIZES[: 2 - benchmark.tiny]]
    if benchmark.options.precompile:
        with ProcessPoolExecutor(len(settings), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(precompile_peer, [TrainConfig(**entry) for entry in settings]))
        return 0

    with tempfile.TemporaryDirectory() as directory:
        scratch, image_count = Path(directory), 40 if benchmark.tiny else IMAGE_COUNT
        resized = write_jpegs(scratch, (256, 256))
        datasets = {
            "full_size": write_distinct_copies(write_jpegs(scratch), scratch / "full_size", image_count),
            "resized": write_distinct_copies(resized, scratch / "resized", image_count),
            "subset": write_distinct_copies(resized, scratch / "subset", min(image_count, 256)),
        }
        configs = [create_config(scratch, datasets["full_size"], epochs=4, **entry) for entry in settings]
        for config in configs:
            with benchmark.isolate_failure(f"batch_size={config.batch_size}"):
                measure_batch_size(benchmark, config, datasets)
        # Last, because the profiler's hooks stay installed and slow every later launch.
        for config in configs:
            for fuse_layers in (False, True):
                step = create_step(replace(config, data=str(datasets["subset"]), fuse_layers=fuse_layers))
                case = {"batch_size": config.batch_size, "fuse_layers": fuse_layers}
                benchmark.record("kernels", case | profile_kernels(step, benchmark.device))
    return benchmark.finish()


if __name__ == "__main__":
    sys.exit(main())

"""The Triton kernels beside their peers.

Each time is of loss plus gradient through the public function, with fresh noise, in µs. `call` is the mean of
consecutive plain calls, and `graph` that of a CUDA graph's replays. JAX has one mode, which counts as both.
The peers may use TF32.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from bench.harness import Benchmark, capture_graph, time_microseconds
from bench.measure import make_fused_step
from bench.peers import PEERS, Step, Workload
from gmmhm_fast.diagnostics.kernel_parity import make_random_inputs

Shape = tuple[int, int, int, int]  # B, C, R, S
CE, BCE = "mc_cross_entropy", "mc_binary_cross_entropy"
# The op, the shape, and whether the goals apply to plain calls and memory as well as to graph replay.
CASES = [
    (CE, (16, 3, 2, 10_000), False),
    (BCE, (64, 14, 4, 10_000), False),
    (CE, (64, 100, 6, 10_000), True),
    (CE, (128, 1000, 15, 5000), True),
]
TINY_CASE = (CE, (2, 3, 2, 64), True)
GOALS = {"fastest": 4, "eager": 10, "memory": 100}  # minimum ratios, of a peer's result to the kernels'
# Shapes and options that the launch table was not tuned to.
UNTUNED_CASES: list[tuple[str, Shape, dict[str, Any]]] = [
    (CE, (1, 2, 1, 10_000), {}),
    (CE, (4096, 3, 2, 10_000), {}),
    (CE, (256, 12, 3, 10_000), {}),
    (CE, (256, 37, 5, 10_000), {}),
    (CE, (256, 200, 0, 10_000), {}),
    (CE, (16, 22_000, 50, 1000), {}),
    (BCE, (16, 22_000, 50, 1000), {}),
    (CE, (64, 100, 6, 10_000), {"label_smoothing": 0.1}),
    (CE, (64, 10, 3, 1024), {"estimator": "sobol"}),
    (CE, (128, 1000, 15, 1024), {"estimator": "sobol"}),
    (BCE, (64, 14, 4, 10_000), {"estimator": "quadrature"}),
]


def create_workload(op: str, shape: Shape, device: str) -> Workload:
    return Workload(*make_random_inputs(op, *shape[:3], device=device), samples=shape[3])


def measure_step(step: Step, device: str) -> dict[str, float]:
    result = {"call": time_microseconds(step), "graph": time_microseconds(capture_graph(step, device))}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        baseline = torch.cuda.memory_allocated()
        step()
        result["memory_mb"] = round((torch.cuda.max_memory_allocated() - baseline) / 1e6, 3)
    return result


def configure_peers() -> None:
    import torch._inductor.config as inductor

    torch.set_float32_matmul_precision("high")
    inductor.compile_threads = 1
    inductor.autotune_local_cache = False  # so that it tunes again when it has the GPU to itself
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def precompile_case(op: str, shape: Shape, peers: list[str], device: str) -> None:
    configure_peers()
    for peer in peers:
        PEERS[peer](create_workload(op, shape, device))()
        torch.cuda.empty_cache()


def measure_peer(peer: str, workload: Workload, device: str) -> dict[str, float]:
    step = PEERS[peer](workload)
    if peer.startswith("jax"):
        microseconds = time_microseconds(step, lambda arrays: [array.block_until_ready() for array in arrays])
        return {"call": microseconds, "graph": microseconds}
    return measure_step(step, device)


def compute_ratios(fused: dict[str, float], peers: dict[str, dict[str, float]]) -> dict[str, float]:
    """Each peer group's best result divided by that of the fused kernels."""
    groups = {"fastest": list(peers.values()), "eager": [peers[name] for name in peers if name.startswith("eager")]}
    comparisons = {f"{group} {mode}": (group, mode) for mode in ("graph", "call") for group in groups}
    if "memory_mb" in fused:
        comparisons["memory"] = ("eager", "memory_mb")
    return {
        name: round(min(result[key] for result in groups[group]) / fused[key], 1)
        for name, (group, key) in comparisons.items()
    }


def main(arguments: list[str] | None = None) -> int:
    benchmark = Benchmark(__doc__, arguments)
    device, cases = benchmark.device, [TINY_CASE] if benchmark.tiny else CASES
    peers = [name for name in PEERS if name.startswith("eager") or not benchmark.tiny]
    if benchmark.options.precompile:
        compiled = [name for name in peers if name.startswith("compile")]
        with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as pool:
            for future in [pool.submit(precompile_case, op, shape, compiled, device) for op, shape, _ in cases]:
                future.result()
        return 0

    configure_peers()
    for op, shape, is_large in cases:
        workload, results = create_workload(op, shape, device), {}
        fused = measure_step(make_fused_step(workload), device)
        for peer in peers:
            with benchmark.isolate_failure(f"{peer} at {shape}"):
                results[peer] = measure_peer(peer, workload, device)
            torch.cuda.empty_cache()
        ratios = compute_ratios(fused, results)
        benchmark.record("ops", {"op": op, "shape": shape, "ours": fused, "peers": results, "ratios": ratios})
        for name, ratio in ratios.items():
            if is_large or name.endswith("graph"):
                benchmark.check_goal(f"{name} at {shape}", ratio >= GOALS[name.split()[0]])
    for op, shape, options in UNTUNED_CASES[: 1 if benchmark.tiny else None]:
        with benchmark.isolate_failure(f"{op} at {shape}"):
            workload = create_workload(op, shape, device)
            fused, eager = (
                measure_step(make_fused_step(workload, **options), device),
                measure_peer("eager BCS", workload, device),
            )
            benchmark.record("untuned", {"op": op, "shape": shape, "options": options, "ours": fused, "eager": eager})
            torch.cuda.empty_cache()
    return benchmark.finish()


if __name__ == "__main__":
    sys.exit(main())

"""How the CPU kernels' time and memory grow, and their speed away from the usual shapes."""

import timeit

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.measure import make_fused_step, make_random_workload, measure_time_and_memory
from bench.peers import PEERS, Step, Workload

BASE_SIZES = {"B": 32, "C": 100, "S": 10_000}
RANK = 6
MAX_GROWTH = 13  # in time, for ten times the work
MIN_RATIO = 8
MIN_RATIO_ONE_ROW = 5  # of three classes, where two thirds of our time is Python and autograd


def measure_min_seconds(step: Step, repeat: int = 3) -> float:
    return min(timeit.repeat(step, number=1, repeat=repeat))


@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
@pytest.mark.parametrize("axis", BASE_SIZES)
def test_ten_times_the_size(benchmark: BenchmarkFixture, link: str, axis: str) -> None:
    benchmark.group = "ten times the size"
    base, large = (
        make_fused_step(make_random_workload(link, (size["B"], size["C"], RANK), samples=size["S"]))
        for size in (BASE_SIZES, BASE_SIZES | {axis: 10 * BASE_SIZES[axis]})
    )
    benchmark.extra_info["growth"] = growth = round(
        measure_time_and_memory(benchmark, large) / measure_min_seconds(base, 20), 1
    )
    assert growth <= MAX_GROWTH


@pytest.mark.parametrize("samples", [10**3, 10**5, 10**7])
def test_memory_does_not_grow_with_samples(benchmark: BenchmarkFixture, samples: int) -> None:
    benchmark.group = "one row of 100 classes"
    measure_time_and_memory(
        benchmark, make_fused_step(make_random_workload("softmax", (1, 100, RANK), samples=samples))
    )
    assert benchmark.extra_info.get("peak_mb", 0) < 2


def to_bfloat16(workload: Workload) -> Workload:
    return Workload(*(tensor.bfloat16() for tensor in workload[:3]), *workload[3:])


UNTUNED_WORKLOADS = {
    "B=1": lambda: make_random_workload("softmax", (1, 3, 2)),
    "B=1 C=1000": lambda: make_random_workload("softmax", (1, 1000, 15)),
    "B=4096": lambda: make_random_workload("softmax", (4096, 3, 2), samples=1000),
    "C=2": lambda: make_random_workload("softmax", (64, 2, 1)),
    "C=37": lambda: make_random_workload("softmax", (24, 37, 5)),
    "C=37 sigmoid": lambda: make_random_workload("sigmoid", (24, 37, 5)),
    "C=22000": lambda: make_random_workload("softmax", (2, 22_000, 15), samples=1000),
    "R=0": lambda: make_random_workload("softmax", (32, 10, 0)),
    "R=50": lambda: make_random_workload("softmax", (8, 100, 50)),
    "S=100": lambda: make_random_workload("sigmoid", (1024, 14, 4), samples=100),
    "forward only": lambda: make_random_workload("softmax", (32, 100, 6), gradient=False),
    "bfloat16": lambda: to_bfloat16(make_random_workload("softmax", (32, 100, 6))),
    "label smoothing": lambda: make_random_workload("softmax", (32, 100, 6)),
}
FASTEST_PEERS = [name for name in ("eager BCS", "jax BCS, threefry2x32", "compile BCS, eager noise") if name in PEERS]


@pytest.mark.parametrize("name", UNTUNED_WORKLOADS)
def test_unusual_shapes(benchmark: BenchmarkFixture, name: str) -> None:
    """Label smoothing takes our two-pass path. The peers are timed with a hard target."""
    benchmark.group = "unusual shapes"
    workload = UNTUNED_WORKLOADS[name]()
    fused_seconds = measure_time_and_memory(
        benchmark, make_fused_step(workload, **({"label_smoothing": 0.1} if name == "label smoothing" else {}))
    )
    peer_seconds = min(
        measure_min_seconds(PEERS[peer](workload), 3 if fused_seconds > 1e-3 else 30) for peer in FASTEST_PEERS
    )
    benchmark.extra_info.update(peer_ms=round(peer_seconds * 1e3, 2), ratio=round(peer_seconds / fused_seconds, 1))
    assert peer_seconds / fused_seconds >= (MIN_RATIO_ONE_ROW if name == "B=1" else MIN_RATIO)

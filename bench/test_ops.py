"""Loss plus gradient on the CPU through the public functions, beside every peer and two floors."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench.estimators import Case, fewest_sobol_points
from bench.measure import measure, our_step, random_work
from bench.peers import PEERS, Step, Work
from gmmhm_fast import _C
from gmmhm_fast.backends import cpu
from gmmhm_fast.backends.interface import Problem
from gmmhm_fast.reference.monte_carlo import TEMPERATURE

SHAPES = {
    "C=3": ("softmax", (16, 3, 2)),
    "C=14": ("sigmoid", (64, 14, 4)),
    "C=100": ("softmax", (32, 100, 6)),
    "C=1000": ("softmax", (8, 1000, 15)),
}
SOBOL_SHAPE = ("softmax", (64, 10, 3))


class Row(NamedTuple):
    link: str
    shape: tuple[int, int, int]
    shared_noise: bool
    goals: dict[str, float]  # by estimator, the least ratio of any peer's best time to ours


ROWS = {
    "C=3": Row(*SHAPES["C=3"], False, {"mc": 8}),
    "C=10": Row(*SOBOL_SHAPE, False, {"mc": 8, "sobol": 50}),
    "C=14": Row(*SHAPES["C=14"], False, {"mc": 15, "quadrature": 300}),
    "C=100": Row(*SHAPES["C=100"], False, {"mc": 15}),
    "C=1000": Row(*SHAPES["C=1000"], False, {"mc": 15}),
    **{f"{name} shared": Row(*shape, True, {"mc": 5}) for name, shape in SHAPES.items()},
}


def noise_alone(work: Work) -> Step:
    problem = Problem(*work[:3], torch.tensor(0), None, TEMPERATURE, work.samples, False, work.shared_noise)
    return lambda: cpu.draw_noise(problem)


def empty_op(work: Work) -> Step:
    """An `autograd.Function` that allocates its results and computes nothing."""
    leaves = [tensor.detach().requires_grad_() for tensor in work[:3]]

    class Empty(torch.autograd.Function):
        forward = staticmethod(lambda _, loc, *others: loc.new_empty(()))
        backward = staticmethod(lambda *_: tuple(map(torch.empty_like, leaves)))

    return lambda: torch.autograd.grad(Empty.apply(*leaves), leaves)


FLOORS: dict[str, Callable[[Work], Step]] = {"noise alone": noise_alone, "empty op": empty_op}
NARROWER = _C.list_instruction_sets()[:-1]


@pytest.fixture(scope="module")
def our_seconds() -> dict[tuple[str, str], float]:
    return {}


@pytest.mark.parametrize(
    ("name", "contender"),
    [(name, contender) for name, row in ROWS.items() for contender in (*row.goals, *NARROWER, *FLOORS, *PEERS)],
)
def test_speed(
    benchmark: BenchmarkFixture,
    request: pytest.FixtureRequest,
    our_seconds: dict[tuple[str, str], float],
    name: str,
    contender: str,
) -> None:
    link, shape, shared_noise, goals = ROWS[name]
    benchmark.group = f"{link} {shape}" + ", shared noise" * shared_noise
    work = random_work(link, shape, shared_noise=shared_noise)
    if contender in goals:
        samples = fewest_sobol_points(Case(link, shape)) if contender == "sobol" else work.samples
        our_seconds[name, contender] = measure(benchmark, our_step(work, estimator=contender, samples=samples))
    elif contender in NARROWER:
        request.addfinalizer(lambda: _C.select_instruction_set(_C.list_instruction_sets()[-1]))
        _C.select_instruction_set(contender)
        measure(benchmark, our_step(work))
    elif contender in FLOORS:
        measure(benchmark, FLOORS[contender](work))
    else:
        seconds = measure(benchmark, PEERS[contender](work))
        ratios = {
            estimator: seconds / our_seconds[name, estimator] for estimator in goals if (name, estimator) in our_seconds
        }
        benchmark.extra_info.update({f"ratio_to_{estimator}": round(ratio, 1) for estimator, ratio in ratios.items()})
        assert all(ratio >= goals[estimator] for estimator, ratio in ratios.items()), ratios

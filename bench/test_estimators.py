"""Error against time for plain samples, Sobol points and quadrature."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.estimators import Case, find_min_sobol_points, measure_errors
from bench.measure import make_fused_step
from gmmhm_fast.reference.monte_carlo import SAMPLES

SHAPES = [("softmax", (16, 3, 2)), ("softmax", (64, 10, 3)), ("sigmoid", (64, 14, 4)), ("softmax", (32, 100, 6))]
CASES = [Case(*shape) for shape in SHAPES]
SETTINGS = [("mc", 1000), ("mc", SAMPLES), ("sobol", 256), ("sobol", 1024), ("sobol", 4096), ("quadrature", 1)]
QUADRATURE_GOAL = 1e-5

pytestmark = pytest.mark.benchmark(max_time=0.1, min_rounds=3, warmup=True, warmup_iterations=2)


def format_case_id(value: object) -> str | None:
    return f"C={value.shape[1]}-spread={value.spread}" if isinstance(value, Case) else None


def record_errors(benchmark: BenchmarkFixture, case: Case, estimator: str, samples: int) -> None:
    benchmark.group = f"estimators, {case.link} {case.shape}"
    loss, gradient = (float(f"{error:.2g}") for error in measure_errors(case, estimator, samples))
    benchmark.extra_info.update(samples=samples, loss_error=loss, gradient_error=gradient)
    benchmark(make_fused_step(case.make_workload(), estimator=estimator, samples=samples))


@pytest.mark.parametrize(
    ("case", "estimator", "samples"),
    [
        (case, *setting)
        for case in CASES
        for setting in SETTINGS
        if case.link == "sigmoid" or setting[0] != "quadrature"
    ],
    ids=format_case_id,
)
def test_error_against_time(benchmark: BenchmarkFixture, case: Case, estimator: str, samples: int) -> None:
    record_errors(benchmark, case, estimator, samples)
    assert estimator != "quadrature" or max(measure_errors(case, estimator, samples)) < QUADRATURE_GOAL


@pytest.mark.parametrize(
    "case", [Case(*shape, spread) for shape in SHAPES for spread in (0.3, 1, 3, 10)], ids=format_case_id
)
def test_fewest_sobol_points(benchmark: BenchmarkFixture, case: Case) -> None:
    points = find_min_sobol_points(case)
    record_errors(benchmark, case, "sobol", points)
    assert case.spread > 1 or points < SAMPLES

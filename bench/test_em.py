"""The CPU EM kernel beside scikit-learn and eager PyTorch: 20 iterations from one initialization, and posteriors."""

from functools import partial

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.em_peers import fit_eager_em, fit_sklearn_em
from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics.kernel_parity import make_random_losses

ITERATIONS = 20
ONE_GROUP = [(5232, 1), (86_524, 1), (1_000_000, 1)]
GROUPED = [(5232, 3), (1_211_336, 28), (500_000, 10_000)]
GOALS = {"scikit-learn": 300, "eager": 5}  # minimum ratios of the best times, for one group
PEERS = {"eager": fit_eager_em, "scikit-learn": fit_sklearn_em}
CASES = [(*size, name) for size in ONE_GROUP + GROUPED for name in ("gmmhm", *PEERS)]
CASES.remove((500_000, 10_000, "scikit-learn"))  # it takes half a minute


@pytest.fixture(scope="module")
def fused_seconds() -> dict[tuple[int, int], float]:
    return {}


@pytest.mark.benchmark(max_time=0.3, min_rounds=2)
@pytest.mark.parametrize(("count", "n_groups", "name"), CASES)
def test_em(
    benchmark: BenchmarkFixture, fused_seconds: dict[tuple[int, int], float], count: int, n_groups: int, name: str
) -> None:
    benchmark.group = f"EM, N = {count:,}, G = {n_groups:,}"
    losses, groups = make_random_losses(count, n_groups)
    fit = partial(GF.fit_loss_gmm, losses, groups, n_groups, tol=0)
    if name == "gmmhm":  # its time includes the initialization
        assert (benchmark(fit, max_iter=ITERATIONS).n_iter == ITERATIONS).all()
        fused_seconds[count, n_groups] = benchmark.stats["min"]
        return
    clean_prob = benchmark(PEERS[name], losses, groups, fit(max_iter=0), ITERATIONS)
    median_difference = float((clean_prob - fit(max_iter=ITERATIONS).clean_prob).abs().nanmedian())
    benchmark.extra_info["median_gap"] = float(f"{median_difference:.2g}")
    assert median_difference < 5e-3  # the same fit; scikit-learn's own float32 sums drift by 2e-3 at a million losses
    if baseline_seconds := fused_seconds.get((count, n_groups)):
        benchmark.extra_info["ratio"] = ratio = round(benchmark.stats["min"] / baseline_seconds, 1)
        assert n_groups > 1 or ratio >= GOALS[name]

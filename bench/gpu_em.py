"""The CUDA EM kernel beside eager PyTorch.

Each time is of 20 iterations through the public function, in µs. `call` is one call, until the device is idle again,
so it includes Python and the launch. `graph` is the mean of consecutive replays of a CUDA graph.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial

from bench.em_peers import fit_eager_em
from bench.harness import Benchmark, capture_graph, time_calls, time_microseconds
from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics.kernel_parity import make_random_losses

ITERATIONS = 20
GOAL_LOSS_COUNT, GOAL_MICROSECONDS = 86_524, 300
SIZES = [  # (losses, groups)
    (5232, 1),
    (8193, 1),
    (GOAL_LOSS_COUNT, 1),
    (1_000_000, 1),
    (10_000_000, 1),
    (5232, 3),
    (1_211_336, 28),
    (1_281_167, 1000),
    (500_000, 10_000),
]


def time_single_call(function: Callable[[], object], repeats: int) -> float:
    function()
    return round(1e6 * statistics.median(time_calls(function) for _ in range(repeats)), 1)


def measure_size(loss_count: int, group_count: int, device: str) -> dict[str, float]:
    losses, groups = make_random_losses(loss_count, group_count, device)
    fit = partial(GF.fit_loss_gmm, losses, groups, group_count, tol=0, backend=device)
    fused = partial(fit, max_iter=ITERATIONS)
    eager = partial(fit_eager_em, losses, groups, fit(max_iter=0), ITERATIONS)
    return {
        "losses": loss_count,
        "groups": group_count,
        "call": time_single_call(fused, 100),
        "graph": time_microseconds(capture_graph(fused, device)),
        "eager_call": time_single_call(eager, 3),
        "eager_graph": time_microseconds(capture_graph(eager, device)),
        "median_difference": float((fused().clean_prob - eager()).abs().nanmedian()),
    }


def main(arguments: list[str] | None = None) -> int:
    benchmark = Benchmark(__doc__, arguments)
    for loss_count, group_count in [(300, 1), (300, 3)] if benchmark.tiny else SIZES:
        with benchmark.isolate_failure(f"{loss_count} losses in {group_count} groups"):
            row = measure_size(loss_count, group_count, benchmark.device)
            benchmark.record("em", row)
            if loss_count == GOAL_LOSS_COUNT:
                benchmark.check_goal(f"a call under {GOAL_MICROSECONDS} µs", row["call"] < GOAL_MICROSECONDS)
    return benchmark.finish()


if __name__ == "__main__":
    sys.exit(main())

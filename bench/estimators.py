"""The estimators' errors in loss and gradient, against a near-exact result."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from bench.measure import LOSSES, make_random_workload
from bench.peers import Workload
from gmmhm_fast import functional as GF
from gmmhm_fast.reference.monte_carlo import SAMPLES

SEED_COUNT = 16
EXACT_POINTS = 2**20


class Case(NamedTuple):
    link: str
    shape: tuple[int, int, int]
    spread: float = 1  # multiplies diag and factors. At 1 a logit's deviation is about 1.25

    def make_workload(self) -> Workload:
        workload = make_random_workload(self.link, self.shape)
        return workload._replace(diag=self.spread * workload.diag, factors=self.spread * workload.factors)


class Errors(NamedTuple):
    """Root mean squares over seeds: of one row's or entry's loss, and of the gradient's relative norm."""

    loss: float
    gradient: float


def _compute_estimate(case: Case, dtype: torch.dtype = torch.float32, **options: object) -> tuple[Tensor, Tensor]:
    workload = case.make_workload()
    leaves = [tensor.to(dtype).requires_grad_() for tensor in workload[:3]]
    losses = getattr(GF, LOSSES[case.link])(*leaves, workload.target, reduction="none", **options)
    gradients = torch.autograd.grad(losses.sum(), leaves)
    return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@functools.cache
def _compute_exact(case: Case) -> tuple[Tensor, Tensor]:
    if case.link == "sigmoid":
        return _compute_estimate(case, torch.float64, estimator="quadrature")
    return _compute_estimate(case, estimator="sobol", samples=EXACT_POINTS, seed=SEED_COUNT)


@functools.cache
def measure_errors(case: Case, estimator: str, samples: int) -> Errors:
    runs = [_compute_estimate(case, estimator=estimator, samples=samples, seed=seed) for seed in range(SEED_COUNT)]
    losses, gradients = (torch.stack(parts) - exact for *parts, exact in zip(*runs, _compute_exact(case), strict=True))
    return Errors(
        float(losses.square().mean().sqrt()), float(gradients.norm() / _compute_exact(case)[1].norm()) / SEED_COUNT**0.5
    )


def find_min_sobol_points(case: Case) -> int:
    """The first power of two that is no less accurate than 10,000 plain samples, in loss and in gradient."""
    mc_errors, points = measure_errors(case, "mc", SAMPLES), 16
    while any(
        sobol_error > mc_error
        for sobol_error, mc_error in zip(measure_errors(case, "sobol", points), mc_errors, strict=True)
    ):
        points *= 2
    return points

"""scikit-learn's EM for a mixture of two 1-D Gaussians, on many groups of losses at once."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

MAX_ITER = 100  # the three defaults are scikit-learn's
TOL = 1e-3
REG_COVAR = 1e-6

MIN_COUNT = 4  # two losses for each component's mean and variance
MAX_RMS = 1e12  # below this, the sums of squared losses fit in float32
MIN_VARIANCE = 1e-30  # keeps a collapsed component finite at reg_covar=0
MIN_MASS = 10 * torch.finfo(torch.float64).eps  # scikit-learn adds it to each component's total responsibility
INITIAL_MEAN_OFFSET = 0.9  # of the initial means from the group's mean, in standard deviations

type Mixture = tuple[Tensor, Tensor, Tensor]  # weights, means and variances, each [G, 2]


class GMMStatus(IntEnum):
    """The outcome of a group's fit. With the last three values, EM did not run.

    Attributes:
        CONVERGED: The mean log-likelihood changed by less than `tol`.
        MAX_ITER: EM stopped after `max_iter` iterations.
        TOO_FEW: The group has under four losses. All are clean, and the weights are (1, 0).
        CONSTANT: All losses are equal. All are clean, and the weights are (1, 0).
        NOT_FINITE: A loss is NaN or infinite, or their root mean square is over 1e12. The group's results are NaN.
    """

    CONVERGED = 0
    MAX_ITER = 1
    TOO_FEW = 2
    CONSTANT = 3
    NOT_FINITE = 4

    @property
    def reason(self) -> str:
        """An English description of the status."""
        return (
            "converged",
            "stopped at the iteration limit",
            f"fewer than {MIN_COUNT} losses",
            "all losses are equal",
            f"a loss is NaN, infinite or beyond {MAX_RMS:.0e}",
        )[self]


class LossGMM(NamedTuple):
    """A fitted mixture for each of G groups, low-loss component first.

    Attributes:
        weights: The components' weights, [G, 2].
        means: Their means, [G, 2].
        variances: Their variances, [G, 2].
        clean_prob: Each loss's posterior probability of the low-loss component, [N].
        n_iter: The number of iterations, int32 [G].
        status: Values of `GMMStatus`, int32 [G].
    """

    weights: Tensor
    means: Tensor
    variances: Tensor
    clean_prob: Tensor
    n_iter: Tensor
    status: Tensor


@torch.no_grad()
def fit_loss_gmm(
    losses: Tensor,
    groups: Tensor | None = None,
    n_groups: int = 1,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    reg_covar: float = REG_COVAR,
    init: Mixture | None = None,
    backend: str = "reference",
) -> LossGMM:
    """`functional.fit_loss_gmm` in float64. `backend` is accepted and ignored."""
    x = losses.double()
    group_ids = torch.zeros_like(x, dtype=torch.int64) if groups is None else groups.long()
    if len(invalid_ids := group_ids[(group_ids < 0) | (group_ids >= n_groups)]):
        raise ValueError(f"groups must be from 0 to n_groups - 1 = {n_groups - 1}, not {int(invalid_ids[0])}")

    def sum_by_group(values: Tensor) -> Tensor:
        return x.new_zeros(n_groups, *values.shape[1:]).index_add_(0, group_ids, values.double())

    def compute_log_joint(mixture: Tensor) -> Tensor:
        """log weight · density of each loss under each component, [N, 2]."""
        weights, means, variances = mixture
        log_peak = weights.log() - 0.5 * (2 * math.pi * variances).log()
        return log_peak[group_ids] - 0.5 * (x[:, None] - means[group_ids]) ** 2 / variances[group_ids]

    def run_m_step(posterior: Tensor) -> Tensor:
        """The weights, means and variances that posteriors [N, 2] give, as [3, G, 2]."""
        mass = sum_by_group(posterior) + MIN_MASS
        means = sum_by_group(posterior * x[:, None]) / mass
        variances = sum_by_group(posterior * (x[:, None] - means[group_ids]) ** 2) / mass + reg_covar
        return torch.stack([mass / mass.sum(1, keepdim=True), means, variances.clamp_min(MIN_VARIANCE)])

    count = sum_by_group(torch.ones_like(x))
    minimum = x.new_zeros(n_groups).scatter_reduce_(0, group_ids, x, "amin", include_self=False)
    mean = minimum + sum_by_group(x - minimum[group_ids]) / count.clamp_min(1)  # exact where all losses are equal
    variance = sum_by_group((x - mean[group_ids]) ** 2) / count.clamp_min(1)
    status = torch.full_like(count, GMMStatus.MAX_ITER, dtype=torch.int32)
    status[variance <= MIN_VARIANCE] = GMMStatus.CONSTANT
    status[count < MIN_COUNT] = GMMStatus.TOO_FEW
    status[~(mean**2 + variance <= MAX_RMS**2)] = GMMStatus.NOT_FINITE

    if init is None:  # two components of equal weight that match the group's mean and variance
        offset, component_variance = (
            INITIAL_MEAN_OFFSET * variance.sqrt(),
            (1 - INITIAL_MEAN_OFFSET**2) * variance + reg_covar,
        )
        mixture = _make_mixture((0.5, 0.5), (mean - offset, mean + offset), component_variance)
    else:
        mixture = check_init(torch.stack(init).double())

    n_iter = torch.zeros_like(status)
    log_likelihood = torch.full_like(count, -math.inf)
    for _ in range(max_iter):
        running = status == GMMStatus.MAX_ITER
        if not running.any():
            break
        log_joint = compute_log_joint(mixture)
        previous, log_likelihood = log_likelihood, sum_by_group(log_joint.logsumexp(1)) / count
        mixture = torch.where(running[:, None], run_m_step(log_joint.softmax(1)), mixture)
        n_iter += running
        status[running & ((log_likelihood - previous).abs() < tol)] = GMMStatus.CONVERGED

    mixture = torch.where(mixture[1, :, :1] > mixture[1, :, 1:], mixture.flip(2), mixture)
    clean_prob = compute_log_joint(mixture).softmax(1)[:, 0]

    single_component = _make_mixture((1.0, 0.0), (mean, mean), torch.full_like(mean, reg_covar))
    unfitted, not_finite = status > GMMStatus.MAX_ITER, status == GMMStatus.NOT_FINITE
    mixture = torch.where(unfitted[:, None], single_component, mixture).masked_fill(not_finite[:, None], math.nan)
    clean_prob = clean_prob.masked_fill(unfitted[group_ids], 1).masked_fill(not_finite[group_ids], math.nan)

    dtype = torch.promote_types(losses.dtype, torch.float32)
    weights, means, variances = (
        parameter.to(dtype).clone(memory_format=torch.contiguous_format) for parameter in mixture
    )
    return LossGMM(weights, means, variances, clean_prob.to(dtype), n_iter, status)


def check_init(init: Tensor) -> Tensor:
    """Return `init` (weights, means and variances, [3, G, 2]), or raise if it is not a valid mixture."""
    weights, _, variances = init
    if not (init.isfinite().all() and weights.min() >= 0 and weights.sum(1).min() > 0 and variances.min() > 0):
        raise ValueError("init must be finite, with positive variances and weights (one of a pair may be 0)")
    return init


def _make_mixture(weights: tuple[float, float], means: tuple[Tensor, Tensor], variance: Tensor) -> Tensor:
    """[3, G, 2], for two components of one variance."""
    parameters = variance.new_tensor(weights), torch.stack(means, dim=1), variance.clamp_min(MIN_VARIANCE)[:, None]
    return torch.stack(torch.broadcast_tensors(*parameters))

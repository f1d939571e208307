"""The C++ EM kernel as a backend."""

import torch
from torch import Tensor

from gmmhm_fast import _C
from gmmhm_fast.backends.gmm import allocate_results
from gmmhm_fast.reference.gmm import LossGMM, check_init


def fit_loss_gmm(
    losses: Tensor,
    groups: Tensor | None,
    n_groups: int,
    max_iter: int,
    tol: float,
    reg_covar: float,
    init: Tensor | None,
) -> LossGMM:
    """Fit contiguous float32 `losses` [N], int64 `groups` [N] and float32 `init` [3, G, 2], copied to the CPU."""
    if not losses.is_cpu:
        groups, init = (None if tensor is None else tensor.cpu() for tensor in (groups, init))
        results = fit_loss_gmm(losses.cpu(), groups, n_groups, max_iter, tol, reg_covar, init)
        return LossGMM(*[tensor.to(losses.device) for tensor in results])
    if init is not None:
        check_init(init)
    results = allocate_results(losses, n_groups)
    _C.fit_loss_gmm(
        losses,
        groups,
        init,
        max_iter,
        tol,
        reg_covar,
        results.weights,
        results.means,
        results.variances,
        results.clean_prob,
        results.n_iter,
        results.status,
        torch.get_num_threads(),
    )
    return results

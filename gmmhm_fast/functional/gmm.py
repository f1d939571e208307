"""The two-component mixture over losses that separates clean labels from noisy ones."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from gmmhm_fast.backends import gmm
from gmmhm_fast.backends.registry import select_backend
from gmmhm_fast.functional.checks import FLOATS, INTEGERS, check_dtype, check_tensor
from gmmhm_fast.reference.gmm import MAX_ITER, REG_COVAR, TOL, LossGMM, Mixture

_MAX_INT = 2**31 - 1  # the kernels count losses, groups and iterations in 32 bits


def fit_loss_gmm(
    losses: Tensor,
    groups: Tensor | None = None,
    n_groups: int = 1,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    reg_covar: float = REG_COVAR,
    init: Mixture | None = None,
    backend: str = "auto",
) -> LossGMM:
    """Fit two Gaussians to each group's losses by scikit-learn's EM, without rescaling the losses.

    Args:
        losses: [N], of any floating-point dtype.
        groups: Integers [N] from 0 to n_groups - 1, in any order. None puts every loss in group 0.
        n_groups: The number of groups, G.
        max_iter: The iteration limit. 0 returns the initial mixture.
        tol: A group converges once its mean log-likelihood changes by less. 0 runs every iteration.
        reg_covar: Added to each variance.
        init: (weights, means, variances), each [G, 2]. None initializes from the group's mean and variance.
        backend: "auto", "cpu", "cuda" or "reference".

    Returns:
        A `LossGMM` on the device of `losses`, in float32 (float64 for float64 losses), without a gradient. Its
        `status` gives the reason if a group cannot be fitted (see `GMMStatus`).

    Example:
        >>> fit = fit_loss_gmm(torch.tensor([0.1, 0.2, 0.15, 2.0, 2.2]))
        >>> (fit.clean_prob > 0.5).tolist()
        [True, True, True, False, False]
    """
    check_dtype("losses", losses, FLOATS)
    if losses.dim() != 1 or losses.shape[0] > _MAX_INT:
        raise ValueError(f"losses must have shape [N] with N under 2**31, not {list(losses.shape)}")
    for name, count, minimum in (("n_groups", n_groups, 1), ("max_iter", max_iter, 0)):
        if not isinstance(count, int) or not minimum <= count <= _MAX_INT:
            raise ValueError(f"{name} must be an int from {minimum} to {_MAX_INT:,}, not {count!r}")
    for name, number in (("tol", tol), ("reg_covar", reg_covar)):
        if not isinstance(number, (float, int)) or not 0 <= number < math.inf:
            raise ValueError(f"{name} must be a number of at least 0, not {number!r}")
    if groups is not None:
        check_tensor("groups", groups, INTEGERS, losses.shape, losses, "losses")
    stacked_init = None if init is None else _stack_init(init, n_groups, losses)
    backend, _ = select_backend(backend, losses.device, losses.dtype, "gmm")

    if torch.compiler.is_compiling() or type(losses) is not Tensor or is_in_torch_dispatch_mode():
        op = torch.ops.gmmhm.fit_loss_gmm
        return LossGMM(*op(losses.detach(), groups, n_groups, max_iter, tol, reg_covar, stacked_init, backend))
    return gmm.fit_loss_gmm(losses, groups, n_groups, max_iter, tol, reg_covar, stacked_init, backend)


def _stack_init(init: Mixture, n_groups: int, losses: Tensor) -> Tensor:
    """Validate `init` and stack it into one tensor, [3, G, 2]."""
    if not isinstance(init, (tuple, list)) or len(init) != 3:
        raise TypeError("init must be three tensors: (weights, means, variances)")
    for name, tensor in zip(("weights", "means", "variances"), init, strict=True):
        check_tensor(f"init {name}", tensor, FLOATS, (n_groups, 2), losses, "losses")
    return torch.stack(list(init)).detach()


def _allocate_fake_results(losses: Tensor, groups: Tensor | None, n_groups: int, *_: Any) -> LossGMM:
    return gmm.allocate_results(losses.to(torch.promote_types(losses.dtype, torch.float32)), n_groups)


torch.library.define(
    "gmmhm::fit_loss_gmm",
    "(Tensor losses, Tensor? groups, SymInt n_groups, SymInt max_iter, float tol, float reg_covar, "
    "Tensor? init, str backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
torch.library.impl("gmmhm::fit_loss_gmm", "default", gmm.fit_loss_gmm)
torch.library.register_fake("gmmhm::fit_loss_gmm", _allocate_fake_results)

"""The EM fit's backends, and the choice among them."""

import torch
from torch import Tensor

from gmmhm_fast import _C, reference
from gmmhm_fast.backends.choice import is_rocm, reference_reason
from gmmhm_fast.reference.gmm import LossGMM, check_start

BACKENDS = ("auto", "cpu", "cuda", "reference")
HAS_CUDA = _C.has_cuda


def choose(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[str, str]:
    """The backend that will run and the reason. One asked for by name runs or raises."""
    if reason := reference_reason(backend, BACKENDS, dtype):
        return "reference", reason
    if backend == "cpu":
        return backend, "asked for by name"
    kind = device.type
    if kind == "cuda" and HAS_CUDA and not is_rocm():
        return "cuda", "the losses are on a CUDA device"
    if backend == "cuda":
        if kind != "cuda":
            raise ValueError(f"backend='cuda' needs CUDA tensors, but the losses are on {device}")
        if is_rocm():
            raise ValueError("backend='cuda' needs an NVIDIA GPU: on ROCm, pass backend='auto' or 'cpu'")
        raise ValueError("backend='cuda' was not built: reinstall with nvcc 12 or later, or pass backend='cpu'")
    if kind == "cpu":
        return "cpu", "the losses are on the CPU"
    return "cpu", f"this build has no kernel for {kind} tensors, so the losses are copied to the CPU"


def fit(
    losses: Tensor,
    groups: Tensor | None,
    n_groups: int,
    max_iter: int,
    tol: float,
    reg_covar: float,
    init: Tensor | None,
    backend: str,
) -> LossGMM:
    """Run the named backend on checked arguments. `init` is [3, G, 2]."""
    if backend == "reference":
        start = None if init is None else (init[0], init[1], init[2])
        return reference.fit_loss_gmm(losses, groups, n_groups, max_iter, tol, reg_covar, start)
    inputs = (
        (losses.detach() if losses.requires_grad else losses).float().contiguous(),
        None if groups is None else groups.long().contiguous(),
        None if init is None else init.float().contiguous(),
    )
    kernel = _fit_cuda if backend == "cuda" else _fit_cpu
    return kernel(*inputs, n_groups, (max_iter, tol, reg_covar))


def empty_fit(losses: Tensor, n_groups: int) -> LossGMM:
    """The results' tensors, not yet filled, for losses of the results' dtype."""
    weights, n_iter = losses.new_empty(n_groups, 2), losses.new_empty(n_groups, dtype=torch.int32)
    like = torch.empty_like
    return LossGMM(weights, like(weights), like(weights), like(losses), n_iter, like(n_iter))


def _fit_cpu(
    losses: Tensor, groups: Tensor | None, init: Tensor | None, n_groups: int, limits: tuple[int, float, float]
) -> LossGMM:
    if not losses.is_cpu:
        groups, init = (None if tensor is None else tensor.cpu() for tensor in (groups, init))
        return LossGMM(*[part.to(losses.device) for part in _fit_cpu(losses.cpu(), groups, init, n_groups, limits)])
    if init is not None:
        check_start(init)
    results = empty_fit(losses, n_groups)
    max_iter, tol, reg_covar = limits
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


def _fit_cuda(
    losses: Tensor, groups: Tensor | None, init: Tensor | None, n_groups: int, limits: tuple[int, float, float]
) -> LossGMM:
    count, device = losses.shape[0], losses.get_device()
    results = empty_fit(losses, n_groups)
    # Freed at once, which is safe: torch hands the block out again only on this stream, behind the kernel.
    workspace = losses.new_empty(_C.get_cuda_workspace_bytes(count, n_groups, groups is not None), dtype=torch.uint8)
    max_iter, tol, reg_covar = limits
    with torch.cuda.device(device):
        _C.fit_loss_gmm_cuda(
            losses.data_ptr(),
            0 if groups is None else groups.data_ptr(),
            0 if init is None else init.data_ptr(),
            count,
            n_groups,
            max_iter,
            tol,
            reg_covar,
            results.weights.data_ptr(),
            results.means.data_ptr(),
            results.variances.data_ptr(),
            results.clean_prob.data_ptr(),
            results.n_iter.data_ptr(),
            results.status.data_ptr(),
            workspace.data_ptr(),
            device,
            torch._C._cuda_getCurrentRawStream(device),
        )
    return results

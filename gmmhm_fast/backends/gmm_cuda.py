"""The CUDA EM kernel as a backend."""

import torch
from torch import Tensor

from gmmhm_fast import _C
from gmmhm_fast.backends.gmm import allocate_results
from gmmhm_fast.reference.gmm import LossGMM


def fit_loss_gmm(
    losses: Tensor,
    groups: Tensor | None,
    n_groups: int,
    max_iter: int,
    tol: float,
    reg_covar: float,
    init: Tensor | None,
) -> LossGMM:
    """Enqueue the fit on torch's current stream. The arguments are those of `gmm_cpu.fit_loss_gmm`."""
    loss_count, device = losses.shape[0], losses.get_device()
    results = allocate_results(losses, n_groups)
    # Freeing this on return is safe: the allocator reuses the block only on this stream, after the kernel.
    workspace = losses.new_empty(
        _C.get_cuda_workspace_bytes(loss_count, n_groups, groups is not None), dtype=torch.uint8
    )
    with torch.cuda.device(device):
        _C.fit_loss_gmm_cuda(
            losses.data_ptr(),
            0 if groups is None else groups.data_ptr(),
            0 if init is None else init.data_ptr(),
            loss_count,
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

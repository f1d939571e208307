"""Launches every path of the CUDA EM kernel and no other kernel, for compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m tests.gmm.sanitize

Without the variable, torch's allocator hides an out-of-bounds access inside its own large blocks.
"""

import sys

import torch

from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics.kernel_parity import make_random_losses


def make_cases():
    """(losses, groups, n_groups) by the name of the code path that each exercises."""
    uneven_groups = torch.repeat_interleave(torch.tensor([5000, 0, 600, 3, 40, 2000]))
    return {
        "empty": (torch.zeros(0), None, 1),
        "one warp": (*make_random_losses(77), 1),
        "one block, with sums repeated": (torch.cat([torch.tensor([1e6]), make_random_losses(700)[0]]), None, 1),
        "several blocks": (*make_random_losses(8200), 1),
        "every thread group size": (make_random_losses(len(uneven_groups))[0], uneven_groups.flip(0), 6),
        "two sorting passes": (*make_random_losses(2500, 257), 257),
    }


def main():
    device = "cpu" if "--tiny" in sys.argv else "cuda"
    for name, (losses, groups, n_groups) in make_cases().items():
        options = {"n_groups": n_groups, "max_iter": 3, "tol": 0, "reg_covar": 1e-2}
        fit = GF.fit_loss_gmm(
            losses.to(device), None if groups is None else groups.to(device), backend=device, **options
        )
        expected = GF.fit_loss_gmm(losses, groups, **options)
        torch.testing.assert_close(fit.clean_prob.cpu(), expected.clean_prob, rtol=0, atol=1e-3)
        print(f"{name}: ok")


if __name__ == "__main__":
    main()

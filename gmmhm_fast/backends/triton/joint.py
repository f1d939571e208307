"""The host side of the joint losses: one pass over a few binary labels, and otherwise two over the positions."""

import math

import torch
from torch import Tensor

from gmmhm_fast.backends.interface import KernelArguments
from gmmhm_fast.backends.triton import rows, table
from gmmhm_fast.backends.triton.launch import Kernel, ceil_div, to_loop_bound
from gmmhm_fast.backends.triton.monte_carlo import get_sampler_arguments, run_kernels
from gmmhm_fast.backends.triton.plan import get_noise_arguments
from gmmhm_fast.backends.triton.positions import position_kernel
from gmmhm_fast.reference.losses import assert_probabilities

_launch_positions = Kernel(position_kernel)


def joint_binary_cross_entropy(
    arguments: KernelArguments, target: Tensor, weight: Tensor, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    if target.shape[1] >= table.MIN_TWO_PASS_LABELS:
        assert_probabilities(target.where(weight != 0, 0), "target must be in 0..1; weight 0 ignores an entry")
        return _run_two_passes(arguments, target[..., None], weight, reduction, compute_jacobian)
    loss = arguments.loc.new_empty(target.shape[:1] if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    run_kernels(rows.JOINT.value, arguments, loss, jacobian, target=target, weight=weight, reduction=reduction)
    return loss, jacobian


def joint_cross_entropy(
    arguments: KernelArguments, masses: Tensor, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    return _run_two_passes(arguments, masses, None, reduction, compute_jacobian)


def _run_two_passes(
    arguments: KernelArguments, target: Tensor, weight: Tensor | None, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    """`target` is [B, P, C]: binary labels with C = 1, or the masses of a softmax if `weight` is None."""
    batch_size, position_count, class_count = target.shape
    rank, samples = arguments.factors.shape[2], arguments.samples
    tile = table.select_tile(table.POSITIONS, class_count, rank, arguments.sobol)
    tile_count, step_count = ceil_div(position_count, tile.classes), ceil_div(samples, 4 * tile.quads)
    reduction_scale = 1 / batch_size if reduction == "mean" else 1.0
    common = {
        **get_sampler_arguments(arguments),
        **get_noise_arguments(tile, arguments.sobol, arguments.distribution, samples),
        "target_ptr": target,
        "weight_ptr": target if weight is None else weight,
        "P": position_count,
        "C": to_loop_bound(class_count),
        "R": rank,
        "S": samples,
        "jacobian_scale": reduction_scale / arguments.temperature,
        "HAS_SOFTMAX": weight is None,
        "BLOCK_POSITIONS": tile.classes,
        "BLOCK_QUADS": tile.quads,
        "BLOCK_RANK": tile.rank,
    }

    def launch_pass(sample_values: Tensor, jacobian: Tensor | None, tiles_per_split: int, part_count: int) -> None:
        split_count = ceil_div(tile_count, tiles_per_split)
        pass_arguments = {
            "samples_ptr": sample_values,
            "jacobian_ptr": target if jacobian is None else jacobian,
            "split_count": split_count,
            "tiles_per_split": to_loop_bound(tiles_per_split),
            "programs_per_split": part_count,
            "steps_per_program": to_loop_bound(1 if jacobian is None else step_count),
            "COMPUTE_JACOBIAN": jacobian is not None,
        }
        _launch_positions(batch_size * split_count * part_count, common | pass_arguments, tile.warps, tile.registers)

    tiles_per_split = ceil_div(tile_count, max(tile.programs // (batch_size * step_count), 1))
    partial_sums = target.new_empty(batch_size, ceil_div(tile_count, tiles_per_split), samples, dtype=torch.float64)
    launch_pass(partial_sums, None, tiles_per_split, step_count)
    log_likelihoods = partial_sums.sum(dim=1) * math.log(2)
    losses = (math.log(samples) - log_likelihoods.logsumexp(dim=1)) * reduction_scale
    jacobian = arguments.allocate_jacobian().zero_() if compute_jacobian else None
    if jacobian is not None:
        launch_pass(log_likelihoods.softmax(dim=1), jacobian, 1, max(ceil_div(rank, tile.rank), 1))
    return (losses if reduction == "none" else losses.sum()).float(), jacobian

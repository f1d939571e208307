"""The Triton backend's host side: `backends.interface.Backend` on the kernels of this package."""

import math
from typing import Any

import torch
from torch import Tensor

from gmmhm_fast.backends.interface import KernelArguments
from gmmhm_fast.backends.triton import merge, noise, rows, table
from gmmhm_fast.backends.triton.launch import Kernel, ceil_div
from gmmhm_fast.backends.triton.normalizer import normalizer_kernel
from gmmhm_fast.backends.triton.plan import NORMALIZERS_PER_QUAD, make_plan
from gmmhm_fast.backends.triton.sampling import sampling_kernel

_SIGMOID, _TARGET, _MEAN, _BACKWARD = (mode.value for mode in (rows.SIGMOID, rows.TARGET, rows.MEAN, rows.BACKWARD))
_JOINT, _SOFTMAX_VARIANCE, _SIGMOID_VARIANCE = (
    rows.JOINT.value,
    rows.SOFTMAX_VARIANCE.value,
    rows.SIGMOID_VARIANCE.value,
)
_LOSS_MODES = {
    None: merge.NO_LOSS.value,
    "none": merge.LOSS_UNREDUCED.value,
    "sum": merge.LOSS_SUM.value,
    "mean": merge.LOSS_MEAN.value,
}
_ROW_INDEX, _ROW_ID, _ROW_ZERO = (mode.value for mode in (noise.ROW_INDEX, noise.ROW_ID, noise.ROW_ZERO))

_launch_normalizer = Kernel(normalizer_kernel)
_launch_sampling = Kernel(sampling_kernel)
_launch_merge = Kernel(merge.merge_kernel, debug=True, sanitize_overflow=False)  # only debug keeps assertions
_launch_apply_jacobian = Kernel(merge.apply_jacobian_kernel)


def get_sampler_arguments(arguments: KernelArguments) -> dict[str, Any]:
    """The arguments from which a kernel draws the logits. `loc` and `seed` are placeholders for unused pointers."""
    loc, diag, factors, seed, row_ids, temperature, _, sobol, shared_noise, _ = arguments
    return {
        "loc_ptr": loc,
        "diag_ptr": diag,
        "factors_ptr": factors,
        "seed_ptr": seed,
        "row_ids_ptr": seed if row_ids is None else row_ids,
        "sobol_directions_ptr": arguments.get_sobol_directions() if sobol else loc,
        "scale": 1 / (math.log(2) * temperature),
        "row_id_mode": _ROW_ZERO if shared_noise else _ROW_INDEX if row_ids is None else _ROW_ID,
    }


def run_kernels(
    mode: int,
    arguments: KernelArguments,
    value: Tensor,
    auxiliary: Tensor | None,
    *,
    target: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = 0,
    reduction: str | None = None,
    backward_inputs: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """Sample, then merge into `value` and `auxiliary`, which is a Jacobian or MEAN's residual.

    `backward_inputs` is (log_probs, residual, upstream). `loc` is the placeholder for each pointer that a mode does not
    dereference.
    """
    loc, _, factors, _, _, temperature, samples, sobol, _, distribution = arguments
    shape = factors.shape
    plan = make_plan(mode, auxiliary is not None and mode != _MEAN, sobol, distribution, shape, samples)
    tile, normalizer, rows_per_slice = plan.tile, plan.normalizer_tile, plan.rows_per_slice
    scratch = loc.new_empty(plan.scratch_size)
    normalizers_size = rows_per_slice * plan.quads_per_row * NORMALIZERS_PER_QUAD
    log_probs, residual, upstream = backward_inputs or (loc, loc, loc)
    weighting = {
        "target_ptr": loc if target is None else target,
        "weight_ptr": loc if weight is None else weight,
        "has_weight": 0 if weight is None or mode == _JOINT else 1,
        "ignore_index": ignore_index,
    }
    inputs = {
        **get_sampler_arguments(arguments),
        "log_probs_ptr": log_probs,
        "residual_ptr": residual,
        "upstream_ptr": upstream,
        "normalizers_ptr": loc if normalizer is None else loc.new_empty(normalizers_size),
        **weighting,
    }
    for first_row in range(0, shape[0], rows_per_slice):
        row_count = min(rows_per_slice, shape[0] - first_row)
        if normalizer is not None:
            _launch_normalizer(
                row_count * plan.quads_per_row // normalizer.quads,
                {**plan.normalizer_arguments, **inputs, "first_row": first_row},
                normalizer.warps,
                normalizer.registers,
            )
        _launch_sampling(
            1 + row_count * plan.sampling_programs_per_row,
            {**plan.sampling_arguments, **inputs, "scratch_ptr": scratch, "first_row": first_row},
            tile.warps,
            tile.registers,
        )
    _launch_merge(
        plan.merge_program_count,
        {
            **plan.merge_arguments,
            **weighting,
            "scratch_ptr": scratch,
            "value_ptr": value,
            "auxiliary_ptr": loc if auxiliary is None else auxiliary,
            "inverse_temperature": 1 / temperature,
            "loss_mode": _LOSS_MODES[reduction],
        },
        plan.merge_warp_count,
    )


def log_softmax(arguments: KernelArguments, active: Tensor | None) -> tuple[Tensor, Tensor]:
    log_probs, residual = torch.empty_like(arguments.loc), torch.empty_like(arguments.loc)
    run_kernels(_MEAN, arguments, log_probs, residual, weight=None if active is None else active.float())
    return log_probs, residual


def log_softmax_backward(
    arguments: KernelArguments, active: Tensor | None, log_probs: Tensor, residual: Tensor, upstream: Tensor
) -> Tensor:
    gradient, weight = arguments.allocate_jacobian(), None if active is None else active.float()
    backward_inputs = (log_probs, residual, upstream)
    run_kernels(_BACKWARD, arguments, arguments.loc, gradient, weight=weight, backward_inputs=backward_inputs)
    return gradient


def cross_entropy(
    arguments: KernelArguments,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    compute_jacobian: bool,
) -> tuple[Tensor, Tensor | None]:
    loss = arguments.loc.new_empty(target.shape if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    run_kernels(
        _TARGET, arguments, loss, jacobian, target=target, weight=weight, ignore_index=ignore_index, reduction=reduction
    )
    return loss, jacobian


def sigmoid_logits(arguments: KernelArguments, compute_jacobian: bool) -> tuple[Tensor, Tensor | None]:
    logits, jacobian = torch.empty_like(arguments.loc), arguments.allocate_jacobian() if compute_jacobian else None
    run_kernels(_SIGMOID, arguments, logits, jacobian)
    return logits, jacobian


def binary_cross_entropy(
    arguments: KernelArguments, target: Tensor, weight: Tensor | None, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    loss = arguments.loc.new_empty(target.shape if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    run_kernels(_SIGMOID, arguments, loss, jacobian, target=target, weight=weight, reduction=reduction)
    return loss, jacobian


def softmax_variance(arguments: KernelArguments) -> tuple[Tensor, None]:
    variance = torch.empty_like(arguments.loc)
    run_kernels(_SOFTMAX_VARIANCE, arguments, variance, None)
    return variance, None


def sigmoid_variance(arguments: KernelArguments) -> tuple[Tensor, None]:
    variance = torch.empty_like(arguments.loc)
    run_kernels(_SIGMOID_VARIANCE, arguments, variance, None)
    return variance, None


def apply_jacobian(jacobian: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch_size, class_count, width = jacobian.shape
    grad_loc, grad_diag = jacobian.new_empty(batch_size, class_count), jacobian.new_empty(batch_size, class_count)
    grad_factors = jacobian.new_empty(batch_size, class_count, width - 2)
    row_stride, class_stride = (*upstream.stride(), 0, 0)[:2]
    _launch_apply_jacobian(
        ceil_div(batch_size * class_count * width, table.BLOCK_APPLY_JACOBIAN),
        {
            "jacobian_ptr": jacobian,
            "upstream_ptr": upstream,
            "grad_loc_ptr": grad_loc,
            "grad_diag_ptr": grad_diag,
            "grad_factors_ptr": grad_factors,
            "B": batch_size,
            "C": class_count,
            "K": width,
            "row_stride": row_stride,
            "class_stride": class_stride,
            "BLOCK_ELEMENTS": table.BLOCK_APPLY_JACOBIAN,
        },
        table.APPLY_JACOBIAN_WARPS,
    )
    return grad_loc, grad_diag, grad_factors

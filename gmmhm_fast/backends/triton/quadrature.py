"""The mean sigmoid by quadrature, entry by entry. docs/quadrature.md derives the rule.

The constants and steps are those of kernels/quadrature/quadrature.cpp, which explains them.
"""

import triton
import triton.language as tl
from torch import Tensor

from gmmhm_fast.backends.interface import KernelArguments
from gmmhm_fast.backends.triton import fastmath as fm
from gmmhm_fast.backends.triton.fastmath import LN2, LOG2E
from gmmhm_fast.backends.triton.launch import Kernel, ceil_div, to_loop_bound
from gmmhm_fast.backends.triton.rows import load_binary_target, load_weight

BLOCK_ENTRIES = 128
BLOCK_RANK = 8  # one 32-byte sector of an entry's factors
WARP_COUNT = 4

# What the kernel writes: a logit or a loss for each entry, or each program's sum of losses.
LOGIT, LOSS, LOSS_SUM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

NODE_COUNT = tl.constexpr(7)
SCALES = tl.constexpr((0.78100774, 1.03589285, 1.36713165, 1.8155996, 2.42169628, 3.22551138, 4.31639435))
WEIGHTS = tl.constexpr((0.0088545, 0.11034098, 0.31364244, 0.3535902, 0.17978623, 0.03276526, 0.00102039))
MAX_NODE_VARIANCE = tl.constexpr(SCALES.value[-1] ** 2)
INVERSE_SQRT_2PI = tl.constexpr(0.39894228)


@triton.jit
def _compute_scaled_tail(z: tl.tensor) -> tl.tensor:
    """Φ(−z) · exp(z² / 2) for z ≥ 0."""
    t = fm.reciprocal(z + 4)
    q = 1 - 8 * t
    high = -0.00750917639 + q * (-0.00347236743 + q * (0.00155857133 + q * (0.000127216657 - q * 0.000154550115)))
    low = 0.387137907 + q * (-0.186527296 + q * (0.0603932242 + q * high))
    return t * (0.755285119 + q * (-0.607896381 + q * low))


@triton.jit
def _compute_mean_sigmoid(mean: tl.tensor, variance: tl.tensor) -> tl.tuple:
    """The smaller probability p, log p, log (1 − p), the logit's gradients for mean and variance, and `sign`.

    The logit is sign · (log p - log (1 − p)).
    """
    abs_mean = tl.abs(mean)
    is_far_tail, is_positive = abs_mean > 0.5 * variance, abs_mean > variance
    distance = tl.where(is_far_tail, tl.abs(abs_mean - variance), abs_mean)
    distance = tl.where(distance > 1e18, 1e18, distance)  # tl.minimum would drop a NaN

    decay = -0.5 * LOG2E * fm.reciprocal(variance + MAX_NODE_VARIANCE)
    exponent = distance * decay * distance
    tail, density, density_derivative = tl.zeros_like(mean), tl.zeros_like(mean), tl.zeros_like(mean)
    for j in tl.static_range(NODE_COUNT):
        inverse = tl.rsqrt(variance + SCALES[j] * SCALES[j])
        z = distance * inverse
        node_weight = tl.exp2(z * z * decay * (MAX_NODE_VARIANCE - SCALES[j] * SCALES[j])) * WEIGHTS[j]
        tail += node_weight * _compute_scaled_tail(z)
        density += node_weight * inverse
        density_derivative += node_weight * inverse * inverse * z

    common_factor = tl.where(is_positive, tl.exp2(exponent), 1.0)
    scaled = tl.where(is_positive, 1 - common_factor * tail, tail)
    norm = common_factor * fm.reciprocal(scaled) * INVERSE_SQRT_2PI
    log2_p = (
        tl.log2(scaled)
        + tl.where(is_positive, 0.0, exponent)
        + tl.where(is_far_tail, (0.5 * variance - abs_mean) * LOG2E, 0.0)
    )
    grad_mean = density * norm
    grad_variance = tl.where(is_positive, -0.5, 0.5) * density_derivative * norm + tl.where(
        is_far_tail, 0.5 - grad_mean, 0.0
    )

    p = tl.exp2(log2_p)
    complement = 1 - p
    inverse_complement = fm.reciprocal(complement)
    log_complement = tl.log2(complement) * LN2 + ((1 - complement) - p) * inverse_complement
    sign = tl.where(mean > 0, -1.0, tl.where(mean < 0, 1.0, 0.0))
    grad_mean = tl.where(is_far_tail, 1 - grad_mean, grad_mean)
    return (
        p,
        log2_p * LN2,
        log_complement,
        grad_mean * inverse_complement,
        sign * grad_variance * inverse_complement,
        sign,
    )


@triton.jit
def quadrature_kernel(
    loc_ptr: tl.tensor,
    diag_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    values_ptr: tl.tensor,
    jacobian_ptr: tl.tensor,
    entry_count: tl.int64,
    rank: tl.int32,
    has_weight: tl.int32,
    inverse_temperature: tl.float32,
    reduction_scale: tl.float32,
    OUTPUT_MODE: tl.constexpr,
    COMPUTE_JACOBIAN: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Compute BLOCK_ENTRIES of the `entry_count` = B·C entries per program.

    Args:
        loc_ptr, diag_ptr, factors_ptr: The logit distribution: [B, C], [B, C] and [B, C, rank].
        target_ptr: [B, C]. Read unless OUTPUT_MODE is LOGIT.
        weight_ptr: [B, C]. Read if `has_weight` is nonzero.
        values_ptr: The output: [B, C], or one partial sum per program if OUTPUT_MODE is LOSS_SUM.
        jacobian_ptr: The output [B, C, 2 + rank]. Written with COMPUTE_JACOBIAN.
        reduction_scale: Multiplies each loss: 1 / (B·C) for a mean, otherwise 1.
    """
    entry = tl.program_id(0).to(tl.int64) * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
    in_bounds = entry < entry_count
    weight = load_weight(weight_ptr + entry, in_bounds, has_weight)
    active = in_bounds & (weight != 0)  # the inputs of skipped entries are not read, and default to 0
    diag = tl.load(diag_ptr + entry, active, 0.0)
    squares = tl.zeros([BLOCK_ENTRIES, BLOCK_RANK], tl.float32)
    for start in range(0, rank, BLOCK_RANK):
        column = start + tl.arange(0, BLOCK_RANK)[None, :]
        factor = tl.load(factors_ptr + entry[:, None] * rank + column, active[:, None] & (column < rank), 0.0)
        squares += factor * factor
    mean, variance = (
        tl.load(loc_ptr + entry, active, 0.0) * inverse_temperature,
        (diag * diag + tl.sum(squares, 1)) * inverse_temperature * inverse_temperature,
    )
    p, log_p, log_complement, grad_mean, grad_variance, sign = _compute_mean_sigmoid(mean, variance)

    if OUTPUT_MODE == LOGIT:
        value = sign * (log_p - log_complement)
    else:
        y = load_binary_target(target_ptr + entry, active)
        target_p, target_complement = tl.where(sign < 0, 1 - y, y), tl.where(sign < 0, y, 1 - y)
        value = -reduction_scale * weight * (target_p * log_p + target_complement * log_complement)
        grad_logit = reduction_scale * weight * tl.where(sign < 0, target_p - p, p - target_p)
        grad_mean, grad_variance = grad_logit * grad_mean, grad_logit * grad_variance
    if OUTPUT_MODE == LOSS_SUM:
        tl.store(values_ptr + tl.program_id(0), tl.sum(tl.where(in_bounds, value, 0.0), 0))
    else:
        tl.store(values_ptr + entry, value, in_bounds)

    if COMPUTE_JACOBIAN:
        grad_noise_scale = grad_variance * 2 * inverse_temperature * inverse_temperature
        record_ptr = jacobian_ptr + entry * 2 + entry * rank
        tl.store(record_ptr, grad_mean * inverse_temperature, in_bounds)
        tl.store(record_ptr + 1, grad_noise_scale * diag, in_bounds)
        for start in range(0, rank, BLOCK_RANK):
            column = start + tl.arange(0, BLOCK_RANK)[None, :]
            factor = tl.load(factors_ptr + entry[:, None] * rank + column, active[:, None] & (column < rank), 0.0)
            tl.store(
                record_ptr[:, None] + 2 + column,
                grad_noise_scale[:, None] * factor,
                in_bounds[:, None] & (column < rank),
            )


_launch_quadrature = Kernel(quadrature_kernel, debug=True, sanitize_overflow=False)  # only debug keeps assertions


def quadrature_logits(arguments: KernelArguments, compute_jacobian: bool) -> tuple[Tensor, Tensor | None]:
    return _run_quadrature(LOGIT.value, arguments, arguments.loc, None, 1.0, compute_jacobian)


def quadrature_binary_cross_entropy(
    arguments: KernelArguments, target: Tensor, weight: Tensor | None, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    if reduction == "none":
        return _run_quadrature(LOSS.value, arguments, target, weight, 1.0, compute_jacobian)
    reduction_scale = 1 / target.numel() if reduction == "mean" else 1.0
    sums, jacobian = _run_quadrature(LOSS_SUM.value, arguments, target, weight, reduction_scale, compute_jacobian)
    return sums.sum() if sums.dim() else sums, jacobian


def _run_quadrature(
    output_mode: int,
    arguments: KernelArguments,
    target: Tensor,
    weight: Tensor | None,
    reduction_scale: float,
    compute_jacobian: bool,
) -> tuple[Tensor, Tensor | None]:
    """`loc` is the placeholder for each pointer that the kernel does not dereference."""
    loc = arguments.loc
    batch_size, class_count, rank = arguments.factors.shape
    program_count = ceil_div(batch_size * class_count, BLOCK_ENTRIES)
    if output_mode != LOSS_SUM.value:
        values = loc.new_empty(batch_size, class_count)
    else:  # a single program's sum is the loss, which saves the launch of a reduction
        values = loc.new_empty(program_count if program_count > 1 else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    _launch_quadrature(
        program_count,
        {
            "loc_ptr": loc,
            "diag_ptr": arguments.diag,
            "factors_ptr": arguments.factors,
            "target_ptr": target,
            "weight_ptr": loc if weight is None else weight,
            "values_ptr": values,
            "jacobian_ptr": loc if jacobian is None else jacobian,
            "entry_count": batch_size * class_count,
            "rank": to_loop_bound(rank),
            "has_weight": int(weight is not None),
            "inverse_temperature": 1 / arguments.temperature,
            "reduction_scale": reduction_scale,
            "OUTPUT_MODE": output_mode,
            "COMPUTE_JACOBIAN": compute_jacobian,
            "BLOCK_ENTRIES": BLOCK_ENTRIES,
            "BLOCK_RANK": BLOCK_RANK,
        },
        WARP_COUNT,
    )
    return values, jacobian

"""The joint likelihood of a row's labels (Monteiro et al., NeurIPS 2020)."""

import torch
from torch import Tensor

from gmmhm_fast import reference
from gmmhm_fast.functional import checks, ops
from gmmhm_fast.functional.arguments import (
    is_differentiable,
    make_kernel_arguments,
    to_contiguous_float32,
    validate_and_select_backend,
)
from gmmhm_fast.functional.checks import FLOATS, INTEGERS
from gmmhm_fast.reference import losses
from gmmhm_fast.reference.monte_carlo import SAMPLES, TEMPERATURE, SamplingOptions, flatten_positions
from gmmhm_fast.utils.validation import check_choice


def mc_joint_binary_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -1,
    reduction: str = "mean",
    temperature: float | Tensor = TEMPERATURE,
    samples: int = SAMPLES,
    estimator: str = "mc",
    distribution: str = "normal",
    shared_noise: bool = False,
    seed: int | Tensor | None = None,
    row_ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute -log mean_s Π_c p_cs^weight_c, where log p_cs = y_c log σ(u_cs / τ) + (1 - y_c) log σ(-u_cs / τ).

    A sample's low-rank noise is common to all labels of its row, so `factors` learns their correlations. The loss of a
    row is on the scale of a sum over its labels. For binary masks, flatten the pixels into C.

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        target: y, [B, C], with values from 0 to 1, or `ignore_index`.
        weight: Broadcastable to [B, C]. Labels of weight 0 are omitted from the product.
        ignore_index: Labels with this target are omitted too. A row with no remaining label has loss 0.
        reduction: "none", "sum", or "mean", which divides the sum by B.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc" or "sobol".
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        The loss: a scalar, or [B] if `reduction` is "none".

    Raises:
        ValueError: If `target` or `weight` requires a gradient and the backend is not "reference".

    Example:
        >>> target = torch.tensor([[1, 1, 0], [0, -1, 1]])
        >>> loss = mc_joint_binary_cross_entropy(torch.randn(2, 3), None, torch.randn(2, 3, 1), target)
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SOFTMAX_ESTIMATORS)
    check_choice("reduction", reduction, losses.REDUCTIONS)
    checks.check_tensor("target", target, (*FLOATS, *INTEGERS, torch.bool), loc.shape, loc)
    if weight is not None:
        weight = checks.broadcast_to_loc("weight", weight, loc)
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, not {ignore_index!r}")

    if backend == "reference":
        return reference.mc_joint_binary_cross_entropy(
            loc,
            diag,
            factors,
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            **options._asdict(),
        )
    _check_no_gradient(target, weight)
    arguments, target = make_kernel_arguments(loc, diag, factors, options), to_contiguous_float32(target)
    weight = to_contiguous_float32(losses.mask_ignored_labels(target, weight, ignore_index))
    return ops.call_op("joint_binary_cross_entropy", arguments, backend, target, weight, reduction)


def mc_joint_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float | Tensor = TEMPERATURE,
    samples: int = SAMPLES,
    estimator: str = "mc",
    distribution: str = "normal",
    shared_noise: bool = False,
    seed: int | Tensor | None = None,
    row_ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute -log mean_s exp(-Σ_p cross_entropy(u_ps / τ, target_p)), over a row's P pixels or sequence elements.

    A sample's low-rank noise is common to all positions of its row, so `factors` learns their correlations. The loss
    of a row is on the scale of a sum over its positions.

    Args:
        loc: The mean of the logits, [B, P, C].
        diag: The scale of each logit's independent noise, [B, P, C], or None.
        factors: The loadings of the low-rank noise, [B, P, C, R], or None.
        target: Class indices [B, P] or probabilities [B, P, C].
        weight: Class weights [C], as in torch.
        ignore_index: Positions with this target are omitted. A row with no remaining position has loss 0.
        reduction: "none", "sum", or "mean", which divides the sum by B.
        label_smoothing: From 0 to 1, as in torch.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc" or "sobol".
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        The loss: a scalar, or [B] if `reduction` is "none".

    Raises:
        ValueError: If `target` or `weight` requires a gradient and the backend is not "reference".

    Example:
        >>> target = torch.tensor([[2, 0, 0, 1], [0, -100, 1, 1]])
        >>> loss = mc_joint_cross_entropy(torch.randn(2, 4, 3), None, torch.randn(2, 4, 3, 1), target)
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    checks.check_gaussians(loc, diag, factors, has_positions=True)
    flattened = flatten_positions(loc, diag, factors)
    backend = validate_and_select_backend(*flattened, options, checks.SOFTMAX_ESTIMATORS)
    check_choice("reduction", reduction, losses.REDUCTIONS)
    checks.check_class_targets(loc, target, weight, ignore_index, label_smoothing)

    if backend == "reference":
        return reference.mc_joint_cross_entropy(
            loc,
            diag,
            factors,
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            **options._asdict(),
        )
    _check_no_gradient(target, weight)
    masses = losses.compute_class_masses(target, loc, weight, ignore_index, label_smoothing).contiguous()
    return ops.call_op("joint_cross_entropy", make_kernel_arguments(*flattened, options), backend, masses, reduction)


def _check_no_gradient(target: Tensor, weight: Tensor | None) -> None:
    if torch.is_grad_enabled() and (is_differentiable(target) or is_differentiable(weight)):
        raise ValueError("the kernels have no gradient for target or weight: detach them, or pass backend='reference'")

"""Means of a tempered softmax or sigmoid over u = loc + diag ⊙ ε_C + factors @ ε_R (Eq. 6), and their losses.

A `diag` or `factors` of None omits that term, and its noise is not drawn. ε_R is always normal. A tensor `temperature`
may require a gradient. Half-precision inputs give float32 results, and gradients in their own dtype.
"""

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
from gmmhm_fast.reference.monte_carlo import SAMPLES, TEMPERATURE, SamplingOptions
from gmmhm_fast.utils.validation import check_choice


def mc_log_softmax(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None = None,
    *,
    temperature: float | Tensor = TEMPERATURE,
    samples: int = SAMPLES,
    estimator: str = "mc",
    distribution: str = "normal",
    shared_noise: bool = False,
    seed: int | Tensor | None = None,
    row_ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute log mean softmax(u / τ).

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc" or "sobol".
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        Log-probabilities, [B, C].

    Example:
        >>> probs = mc_log_softmax(torch.randn(16, 3), torch.ones(16, 3), samples=1000).exp()
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SOFTMAX_ESTIMATORS)
    if backend == "reference":
        return reference.mc_log_softmax(loc, diag, factors, **options._asdict())
    return ops.call_op("log_softmax", make_kernel_arguments(loc, diag, factors, options), backend, None)


def mc_sigmoid_logits(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None = None,
    *,
    temperature: float | Tensor = TEMPERATURE,
    samples: int = SAMPLES,
    estimator: str = "mc",
    distribution: str = "normal",
    shared_noise: bool = False,
    seed: int | Tensor | None = None,
    row_ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute the logit of mean sigmoid(u / τ).

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc", "sobol", or "quadrature", which draws no samples.
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        Logits, [B, C].

    Example:
        >>> probs = mc_sigmoid_logits(torch.randn(16, 14), torch.ones(16, 14), estimator="quadrature").sigmoid()
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SIGMOID_ESTIMATORS)
    if backend == "reference":
        return reference.mc_sigmoid_logits(loc, diag, factors, **options._asdict())
    name = "quadrature_logits" if estimator == "quadrature" else "sigmoid_logits"
    return ops.call_op(name, make_kernel_arguments(loc, diag, factors, options), backend)


def mc_cross_entropy(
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
    """Compute the cross-entropy of mean softmax(u / τ).

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        target: Class indices [B] or probabilities [B, C].
        weight: Class weights [C], as in torch.
        ignore_index: Rows with this target are skipped, and draw no samples.
        reduction: "mean", "sum" or "none", as in torch, except that a mean over no rows is 0.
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

    Example:
        >>> loss = mc_cross_entropy(torch.randn(2, 3), torch.ones(2, 3), None, torch.tensor([0, 2]))
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SOFTMAX_ESTIMATORS)
    check_choice("reduction", reduction, losses.REDUCTIONS)
    checks.check_class_targets(loc, target, weight, ignore_index, label_smoothing)
    is_soft = target.is_floating_point()
    target = target if is_soft else target.long().contiguous()

    if backend == "reference":
        return reference.mc_cross_entropy(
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
    arguments = make_kernel_arguments(loc, diag, factors, options)
    if is_soft or label_smoothing or is_differentiable(weight):
        log_probs = ops.call_op("log_softmax", arguments, backend, None if is_soft else target != ignore_index)
        return losses.cross_entropy(log_probs, target, weight, ignore_index, reduction, label_smoothing)
    weight = None if weight is None else to_contiguous_float32(weight)
    return ops.call_op("cross_entropy", arguments, backend, target, weight, ignore_index, reduction)


def mc_binary_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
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
    """Compute the binary cross-entropy of mean sigmoid(u / τ).

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        target: [B, C], with values from 0 to 1.
        weight: Broadcastable to [B, C], as in torch. Entries of weight 0 are skipped.
        reduction: "mean", "sum" or "none", as in torch.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc", "sobol", or "quadrature", which draws no samples.
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        The loss: a scalar, or [B, C] if `reduction` is "none".

    Example:
        >>> loss = mc_binary_cross_entropy(torch.randn(2, 14), torch.ones(2, 14), None, torch.zeros(2, 14))
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SIGMOID_ESTIMATORS)
    check_choice("reduction", reduction, losses.REDUCTIONS)
    checks.check_tensor("target", target, (*FLOATS, *INTEGERS, torch.bool), loc.shape, loc)
    if weight is not None:
        weight = checks.broadcast_to_loc("weight", weight, loc)

    if backend == "reference":
        return reference.mc_binary_cross_entropy(
            loc, diag, factors, target, weight=weight, reduction=reduction, **options._asdict()
        )
    if is_differentiable(target) or is_differentiable(weight):
        logits = mc_sigmoid_logits(loc, diag, factors, **options._asdict())
        return losses.binary_cross_entropy(logits, target, weight, reduction)
    arguments = make_kernel_arguments(loc, diag, factors, options)
    weight = None if weight is None else to_contiguous_float32(weight)
    name = "quadrature_binary_cross_entropy" if estimator == "quadrature" else "binary_cross_entropy"
    return ops.call_op(name, arguments, backend, to_contiguous_float32(target), weight, reduction)

"""The losses on logits. Unlike in torch, an empty mean is 0, so that a fully masked batch does not produce NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.utils.validation import check_choice

REDUCTIONS = ("mean", "sum", "none")
TARGET_SLACK = 2**-7  # a blend of labels may leave 0..1 by one bfloat16 rounding. The bindings read it by name


def assert_probabilities(target: Tensor, message: str) -> None:
    """Fail if a value is outside 0..1, where the loss has no lower bound. On CUDA it is a device-side assertion."""
    torch._assert_async(~((target - 0.5).abs() > 0.5 + TARGET_SLACK).any(), message)


def cross_entropy(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    """`F.cross_entropy` of log_probs [B, C] against classes [B] or probabilities [B, C]."""
    is_soft = target.is_floating_point()
    if is_soft:
        assert_probabilities(target, "a target of probabilities must be in 0..1")
    weight = None if weight is None else weight.to(log_probs.dtype)
    losses = F.cross_entropy(
        log_probs,
        target.to(log_probs.dtype) if is_soft else target,
        weight,
        ignore_index=-100 if is_soft else ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    if is_soft:
        return _reduce_losses(losses, reduction, max(len(target), 1))
    valid_mask = target != ignore_index
    total_weight = (valid_mask if weight is None else valid_mask * weight[target * valid_mask]).sum()
    return _reduce_losses(losses, reduction, torch.where(total_weight == 0, 1, total_weight))


def binary_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    """`F.binary_cross_entropy_with_logits` on [B, C]. An entry of weight 0 may have any target."""
    target = _validate_binary_target(target.to(logits.dtype), weight)
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    if weight is not None:
        losses = losses * weight.to(logits.dtype)
    return _reduce_losses(losses, reduction, max(losses.numel(), 1))


def mask_ignored_labels(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """`weight`, or a bool tensor if it is None, with 0 where `target` equals `ignore_index`."""
    valid_mask = target.float() != ignore_index  # in uint8, -1 would equal 255
    return valid_mask if weight is None else weight.where(valid_mask, 0)


def joint_binary_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor, reduction: str) -> Tensor:
    """-log mean_s Π_c p(target | logit)^weight, for sampled logits [B, C, S]. `target` and `weight` are [B, C]."""
    target = _validate_binary_target(target.to(logits.dtype), weight)[..., None]
    log_likelihoods = target * F.logsigmoid(logits) + (1 - target) * F.logsigmoid(-logits)
    return reduce_joint_likelihoods((weight.to(logits.dtype)[..., None] * log_likelihoods).sum(dim=1), reduction)


def compute_class_masses(
    target: Tensor, loc: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float
) -> Tensor:
    """m in the shape of `loc` [B, P, C], such that `F.cross_entropy` of a position is -Σ m · log p."""
    class_count, dtype = loc.shape[2], torch.promote_types(loc.dtype, torch.float32)
    if target.is_floating_point():
        assert_probabilities(target, "a target of probabilities must be in 0..1")
        masses = target.to(dtype) * (1 - label_smoothing) + label_smoothing / class_count
    else:
        classes = target.long()[..., None]
        is_ignored = classes == ignore_index
        is_in_range = (classes >= 0) & (classes < class_count)
        torch._assert_async((is_in_range | is_ignored).all(), "a target class must be from 0 to C - 1, or ignore_index")
        masses = (classes.masked_fill(is_ignored, -1) == torch.arange(class_count, device=loc.device)).to(dtype)
        if label_smoothing:
            masses = (masses * (1 - label_smoothing) + label_smoothing / class_count).masked_fill(is_ignored, 0)
    return masses if weight is None else masses * weight.to(dtype)


def reduce_joint_likelihoods(joint: Tensor, reduction: str) -> Tensor:
    """-log mean_s exp(joint), for the samples' log-likelihoods [B, S]."""
    maximum = joint.detach().amax(dim=1)  # unlike logsumexp, this gives a fully masked row a loss of exactly 0
    losses = 0 - maximum - (joint - maximum[:, None]).exp().mean(dim=1).log()
    return _reduce_losses(losses, reduction, max(len(losses), 1))


def _validate_binary_target(target: Tensor, weight: Tensor | None) -> Tensor:
    """Assert the range of the entries of nonzero weight. Return `target` with 0 for a NaN of weight 0."""
    if weight is not None:
        target = torch.where((weight == 0) & target.isnan(), 0, target)
    assert_probabilities(
        target if weight is None else target.where(weight != 0, 0), "target must be in 0..1; weight 0 ignores an entry"
    )
    return target


def _reduce_losses(losses: Tensor, reduction: str, divisor: int | Tensor) -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    return losses if reduction == "none" else losses.sum() / (divisor if reduction == "mean" else 1)

"""`Criterion`: the options of torch's two cross-entropies, for logits and for the Monte Carlo ops."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.functional import checks
from gmmhm_fast.labels.task import Task
from gmmhm_fast.labels.validation import check_unit_interval


class Criterion(NamedTuple):
    """The arguments `weight`, `pos_weight` and `label_smoothing` of `Head.loss`. `create_criterion` validates them."""

    task: Task
    weight: Tensor | None = None  # [C]; multi-label: [B, C]
    pos_weight: Tensor | None = None  # multi-label only: [B, C]
    label_smoothing: float = 0.0

    @property
    def is_unweighted(self) -> bool:
        """Whether the loss is the unmodified cross-entropy, which is what a tracker records."""
        return self.weight is None and self.pos_weight is None and not self.label_smoothing

    def compute_losses(self, logits: Tensor, target: Tensor, valid_mask: Tensor) -> Tensor:
        """Return each label's loss under logits [B, C], for the results of `Task.encode_targets`; 0 if invalid."""
        if self.is_unweighted:
            return self.task.compute_losses(logits, target, valid_mask)
        if self.task.multilabel:
            return self.task.compute_losses(logits, *self.reweight_binary_targets(target, valid_mask))
        weight = None if self.weight is None else self.weight.to(logits.dtype)
        losses = F.cross_entropy(logits, target, weight, reduction="none", label_smoothing=self.label_smoothing)
        return losses * valid_mask

    def reweight_binary_targets(self, target: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the target and the weight [B, C] with which the plain binary cross-entropy equals this loss.

        −a·y·log p − (1 − y)·log(1 − p) is m times the cross-entropy for the target a·y / m, with m = a·y + 1 − y.
        """
        weight = valid_mask if self.weight is None else valid_mask * self.weight
        if self.label_smoothing:
            target = target + self.label_smoothing * (0.5 - target)
        if self.pos_weight is not None:
            positive_mass = self.pos_weight * target
            total_mass = positive_mass + (1 - target)
            target, weight = positive_mass / total_mass.where(total_mass != 0, 1), weight * total_mass
        return target, weight

    def compute_mean_divisor(self, target: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the divisor of torch's mean: the class indices' total weight, or the number of valid labels."""
        if self.weight is None or target.is_floating_point():
            return valid_mask.sum().clamp_min(1)
        total_weight = (self.weight[target * valid_mask] * valid_mask).sum(dtype=torch.float32)
        return total_weight.where(total_weight != 0, 1)


def broadcast_weight(name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    sizes = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.dim() > len(shape) or any([size != 1 and size != expected for size, expected in sizes]):
        raise ValueError(f"{name} must be broadcastable to {list(shape)}, not {list(value.shape)}")
    return value.expand(shape)


def create_criterion(
    task: Task,
    logits_shape: tuple[int, ...],
    device: torch.device,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    label_smoothing: float,
) -> Criterion:
    """Validate the options for logits of `logits_shape`, [B, C] or [B, T, C], whose leading axes become one."""
    check_unit_interval("label_smoothing", label_smoothing)
    if pos_weight is not None and not task.multilabel:
        raise ValueError("pos_weight requires multilabel=True; for classes, pass weight")

    def prepare_weight(name: str, value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        checks.check_dtype(name, value, (*checks.FLOATS, *checks.INTEGERS, torch.bool))
        if value.device != device:
            raise ValueError(f"{name} is on {value.device}, but features is on {device}")
        value = value.to(torch.promote_types(value.dtype, torch.float32))
        if not task.multilabel:
            if value.shape != logits_shape[-1:]:
                raise ValueError(f"{name} must have shape [{logits_shape[-1]}], not {list(value.shape)}")
            return value
        return broadcast_weight(name, value, logits_shape).flatten(0, -2)

    return Criterion(task, prepare_weight("weight", weight), prepare_weight("pos_weight", pos_weight), label_smoothing)

"""The arguments of `Head.loss`, validated, masked and flattened to one row per image or sequence element."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gmmhm_fast.functional import checks
from gmmhm_fast.labels.target_match import TargetMatch, match_targets
from gmmhm_fast.labels.task import Task
from gmmhm_fast.labels.tracker import NoiseTracker
from gmmhm_fast.labels.validation import check_unit_interval
from gmmhm_fast.nn.criterion import Criterion


class LossInputs(NamedTuple):
    """N rows, where N is B for features [B, F] and B·T for features [B, T, F]."""

    batched_features: Tensor  # [B, F] or [B, T, F]
    target: Tensor  # int64 [N], IGNORE_INDEX where invalid; or float [N, C], 0 where invalid
    valid_mask: Tensor  # bool, one entry per label: [N], or multi-label [N, C]
    row_ids: Tensor | None  # int64 [N], from the argument `index`; -1 for a padding row
    seed: int | Tensor | None
    criterion: Criterion
    batch_shape: tuple[int, ...]  # (B,) or (B, T)
    tracker: NoiseTracker | None
    match: TargetMatch | None  # None without a tracker

    @property
    def features(self) -> Tensor:
        """[N, F]. It is a copy for transposed features, which `SegmentationHead` therefore reads unflattened."""
        return self.batched_features.flatten(0, -2)

    def get_tracked_inputs(self) -> Self | None:
        """Return the inputs whose losses the tracker records, or None if they are the training losses."""
        if self.match is None or (
            self.criterion.is_unweighted and not (self.match.is_soft or self.match.allow_relabeling)
        ):
            return None
        criterion = Criterion(self.criterion.task)
        return self._replace(target=self.match.labels, valid_mask=self.match.valid_mask, criterion=criterion)

    def compute_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the training losses under logits [N, C], and the losses for the tracker."""
        losses = self.criterion.compute_losses(logits, self.target, self.valid_mask)
        tracked = self.get_tracked_inputs()
        if tracked is None:
            return losses, losses
        return losses, tracked.criterion.compute_losses(logits.detach(), tracked.target, tracked.valid_mask)


def create_loss_inputs(
    features: Tensor,
    target: Tensor,
    index: Tensor | None,
    tracker: NoiseTracker | None,
    criterion: Criterion,
    seed: int | Tensor | None,
) -> LossInputs:
    """Flatten and encode the arguments that `check_loss_arguments` accepted."""
    task, batch_shape = criterion.task, tuple(features.shape[:-1])
    row_ids = None if index is None else index.long()
    if row_ids is not None and row_ids.dim() < len(batch_shape):
        rows_per_image = math.prod(batch_shape[1:])
        offsets = torch.arange(rows_per_image, device=features.device)
        row_ids = (row_ids[:, None] * rows_per_image + offsets).clamp_min(-1)
    row_ids = None if row_ids is None else row_ids.flatten()
    is_soft = target.is_floating_point()
    target = target.flatten(0, len(batch_shape) - 1)
    target, valid_mask = task.encode_targets(target, None if row_ids is None else row_ids >= 0)
    match = None
    if tracker is not None and row_ids is not None:
        labels = tracker.get_labels(row_ids, valid_mask.shape)
        match = match_targets(task, labels, target, valid_mask, is_soft, tracker.allow_relabeling)
    return LossInputs(features, target, valid_mask, row_ids, seed, criterion, batch_shape, tracker, match)


def check_loss_arguments(
    task: Task,
    class_count: int,
    features: Tensor,
    target: Tensor,
    index: Tensor | None,
    tracker: NoiseTracker | None,
    input_fraction: float | Tensor | None,
) -> None:
    """Check the types, shapes and devices of the arguments of `Head.loss`, for valid `features`."""
    batch_shape = list(features.shape[:-1])
    logits_shape = [*batch_shape, class_count]
    checks.check_dtype("target", target, (*checks.INTEGERS, *checks.FLOATS, torch.bool))
    if list(target.shape) != (logits_shape if task.multilabel or target.is_floating_point() else batch_shape):
        expected = "labels" if task.multilabel else f"integer classes of shape {batch_shape} or probabilities"
        raise ValueError(
            f"with multilabel={task.multilabel}, target must be {expected} of shape {logits_shape}, "
            f"not {target.dtype} {list(target.shape)}"
        )
    if index is not None:
        checks.check_dtype("index", index, checks.INTEGERS)
        if list(index.shape) != batch_shape and (tracker is not None or list(index.shape) != batch_shape[:1]):
            remedy = "; a tracker has one row per sequence element" if len(batch_shape) > 1 else ""
            raise ValueError(f"index must have shape {batch_shape}, not {list(index.shape)}{remedy}")
    elif tracker is not None:
        raise ValueError("a tracker needs index, each image's index in the training set")
    if isinstance(input_fraction, Tensor):
        checks.check_dtype("input_fraction", input_fraction, checks.FLOATS)
        if input_fraction.dim() and list(input_fraction.shape) != batch_shape:
            raise ValueError(f"input_fraction must have shape [] or {batch_shape}, not {list(input_fraction.shape)}")
    elif input_fraction is not None:
        check_unit_interval("input_fraction", input_fraction)
    for name, value in (("target", target), ("index", index)):
        if value is not None and value.device != features.device:
            raise ValueError(f"{name} is on {value.device}, but features is on {features.device}")

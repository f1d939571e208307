"""The base class of the heads: shapes, initialization, and the loss with its recording in a tracker.

No operation synchronizes with the host or has a data-dependent shape, so a step can be captured in a CUDA graph
and traces as one graph.
"""

import math
import operator
from typing import SupportsIndex

import torch
from torch import Tensor, nn

from gmmhm_fast.functional import checks
from gmmhm_fast.labels.target_match import select_records
from gmmhm_fast.labels.task import get_task
from gmmhm_fast.labels.tracker import NoiseTracker
from gmmhm_fast.nn.criterion import create_criterion
from gmmhm_fast.nn.linear import Float32Linear
from gmmhm_fast.nn.loss_inputs import LossInputs, check_loss_arguments, create_loss_inputs
from gmmhm_fast.reference.losses import REDUCTIONS
from gmmhm_fast.utils.validation import check_choice


def to_count(name: str, value: object, minimum: int = 1) -> int:
    """Validate `value` and convert it to an int. It may be a NumPy or torch scalar, such as `labels.max() + 1`."""
    if not isinstance(value, SupportsIndex) or operator.index(value) < minimum:
        raise ValueError(f"{name} must be an int of at least {minimum}, not {value!r}")
    return operator.index(value)


def to_positive_number(name: str, value: object, allow_zero: bool = False) -> float:
    if not isinstance(value, (float, int)) or not (0 < value < math.inf or (allow_zero and value == 0)):
        raise ValueError(f"{name} must be a positive number{' or 0' if allow_zero else ''}, not {value!r}")
    return value


def _reset_children(module: nn.Module) -> None:
    for child in module.children():
        if callable(reset_parameters := getattr(child, "reset_parameters", None)):
            reset_parameters()
        else:
            _reset_children(child)


class Head(nn.Module):
    """A model's last layer. `head(features)` returns logits, and `head.loss` the training loss.

    Features are [B, F] or [B, T, F]. A subclass implements `_compute_logits` and `_compute_losses`, and if it has
    noise `_compute_variance`, all on rows [N, F].

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        multilabel: Use one sigmoid per finding instead of a softmax over the classes.
    """

    def __init__(self, in_features: int, num_classes: int, *, multilabel: bool = False) -> None:
        super().__init__()
        self.in_features = to_count("in_features", in_features)
        self.num_classes = to_count("num_classes", num_classes)
        self.multilabel, self.task = multilabel, get_task(multilabel)
        self.classifier = Float32Linear(self.in_features, self.num_classes)

    @property
    def out_features(self) -> int:
        """C, under the name that `torch.nn.Linear` has for it."""
        return self.num_classes

    def reset_parameters(self) -> None:
        """Initialize every parameter in place, with the same random draws as the constructor."""
        _reset_children(self)

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers sets this on each module after the model's `_init_weights`, and on each loaded parameter.

        `_init_weights` covers only the module types that it lists, and `from_pretrained` allocates missing parameters
        with `torch.empty`. The assignment is the only call that reaches other modules, so the setter initializes.
        """
        return vars(self).get("_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, is_initialized: bool) -> None:
        tensors = [*self.parameters(), *self.buffers()]
        loaded = [tensor for tensor in tensors if getattr(tensor, "_is_hf_initialized", False)]
        if is_initialized and not self._is_hf_initialized and len(loaded) < len(tensors):
            with torch.no_grad():
                values = [tensor.clone() for tensor in loaded]
                self.reset_parameters()
                for tensor, value in zip(loaded, values, strict=True):
                    tensor.copy_(value)
        vars(self)["_is_hf_initialized"] = is_initialized

    def forward(self, features: Tensor) -> Tensor:
        """Compute the logits.

        Args:
            features: [B, F] or [B, T, F].

        Returns:
            Logits [B, C] or [B, T, C], to which torch's losses apply.
        """
        return self._unflatten_rows(self._compute_logits(self._flatten_features(features)), features)

    @torch.no_grad()
    def predictive_variance(self, features: Tensor) -> Tensor:
        """Compute the variance of each class's probability over the head's noise.

        It uses `eval_samples` fixed noise samples, also in training mode.

        Args:
            features: As for `forward`.

        Returns:
            The variances, in the shape of the logits and without a gradient.
        """
        return self._unflatten_rows(self._compute_variance(self._flatten_features(features)), features)

    def loss(
        self,
        features: Tensor,
        target: Tensor,
        index: Tensor | None = None,
        tracker: NoiseTracker | None = None,
        *,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
        label_smoothing: float = 0.0,
        input_fraction: float | Tensor | None = None,
        reduction: str = "mean",
        seed: int | Tensor | None = None,
    ) -> Tensor:
        """Compute the cross-entropy, or for a multi-label head the binary cross-entropy.

        Args:
            features: [B, F] or [B, T, F]. In the second case, B stands for B, T in the other shapes.
            target: Classes [B], where -100 is ignored, or probabilities [B, C]. Multi-label: [B, C] in [0, 1], where
                -1 is ignored.
            index: Each image's index in the training set, [B]; -1 marks a padding row, which is ignored. Without a
                tracker, one index per sequence is also accepted.
            tracker: In training mode, records the unweighted loss of its own labels and provides the noisy-label flags.
            weight: As in torch: class weights [C]; multi-label: broadcastable to [B, C].
            pos_weight: As in torch, multi-label only: the weight of the positive term, broadcastable to [B, C].
            label_smoothing: As in torch. A multi-label target moves toward 0.5.
            input_fraction: For mixup and CutMix, the fraction of each input that is the image `index`: a number or
                [B]. Below 0.5 the tracker records nothing. None takes the weight of the tracker's label in `target`.
            reduction: "mean" as in torch over the valid labels (0 if there is none), "sum" or "none".
            seed: The seed of the Monte Carlo noise, in which `index` selects each image's stream. None draws a seed
                from torch's generator.

        Returns:
            A scalar, or with `reduction="none"` one loss per label: [B], or multi-label [B, C].
        """
        check_choice("reduction", reduction, REDUCTIONS)
        self._check_features(features)
        check_loss_arguments(self.task, self.num_classes, features, target, index, tracker, input_fraction)
        logits_shape = (*features.shape[:-1], self.num_classes)
        criterion = create_criterion(self.task, logits_shape, features.device, weight, pos_weight, label_smoothing)
        inputs = create_loss_inputs(features, target, index, tracker if self.training else None, criterion, seed)

        losses, tracked_losses = self._compute_losses(inputs)
        if inputs.tracker is not None and inputs.match is not None and inputs.row_ids is not None:
            inputs.tracker.record(*select_records(inputs.match, inputs.row_ids, tracked_losses, input_fraction))
        if reduction == "none":
            return losses.unflatten(0, inputs.batch_shape)
        if reduction == "sum":
            return losses.sum()
        return losses.sum() / criterion.compute_mean_divisor(inputs.target, inputs.valid_mask)

    def _compute_logits(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Return the training losses, which are 0 for an invalid label, and the losses for the tracker."""
        raise NotImplementedError

    def _compute_variance(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(rows.shape[0], self.num_classes, dtype=torch.promote_types(rows.dtype, torch.float32))

    def _check_features(self, features: Tensor) -> None:
        checks.check_dtype("features", features, checks.FLOATS)
        if features.dim() not in (2, 3) or features.shape[-1] != self.in_features:
            size = self.in_features
            raise ValueError(f"features must have shape [B, {size}] or [B, T, {size}], not {list(features.shape)}")

    def _flatten_features(self, features: Tensor) -> Tensor:
        """Validate `features`, and return them as rows [N, F]."""
        self._check_features(features)
        return features.flatten(0, -2)

    def _unflatten_rows(self, rows: Tensor, features: Tensor) -> Tensor:
        """Give rows [N, C, ...] the batch axes of `features`."""
        return rows if features.dim() == 2 else rows.unflatten(0, features.shape[:-1])


class LinearHead(Head):
    """The paper's baseline: a linear layer with cross-entropy (Eq. 8 or 9).

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        multilabel: Use one sigmoid per finding instead of a softmax over the classes.

    Example:
        >>> LinearHead(8, 3).loss(torch.randn(2, 8), torch.tensor([0, 2]), reduction="none").shape
        torch.Size([2])
    """

    def _compute_logits(self, rows: Tensor) -> Tensor:
        return self.classifier(rows)

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        return inputs.compute_losses(self.classifier(inputs.features))

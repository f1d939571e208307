"""GMM-HM's two branches (Algorithm 1)."""

from typing import Any

import torch
from torch import Tensor

from gmmhm_fast.labels.target_match import replace_labels
from gmmhm_fast.nn.head import LinearHead
from gmmhm_fast.nn.loss_inputs import LossInputs
from gmmhm_fast.nn.noise import LogitNoise, resolve_rank
from gmmhm_fast.nn.sampler import Gaussian
from gmmhm_fast.utils.validation import check_choice

MAX_DENSE_WEIGHTS = 2**25  # a larger noisy branch gets a bottleneck by default; 1,000 classes need 17 million
MAX_DEFAULT_BOTTLENECK = 128


def get_default_bottleneck(input_size: int, num_classes: int, factor_count: int) -> int:
    """Return 0, unless the noisy branch's map to a shift, a diagonal and `factor_count` factors would be too large."""
    return MAX_DEFAULT_BOTTLENECK if input_size * num_classes * (2 + factor_count) > MAX_DENSE_WEIGHTS else 0


class GMMHMHead(LinearHead):
    """A linear classifier whose `loss` routes the labels that a `NoiseTracker` flags through a noisy branch.

    Calling the head returns the clean branch's logits r. The noisy branch's mean is v = r + W·input + b, with W and
    b initialized to 0. If the tracker has a teacher (an extension of the paper), the clean branch is trained on the
    teacher's targets, including for flagged labels. `predictive_variance` is that of the noisy branch.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        multilabel: Use one sigmoid per finding instead of a softmax over the classes.
        noise_input: The input of the noisy branch, "logits" or "features".
        noisy_labels: The labels that the noisy branch's loss applies to, "flagged" or "all".
        bottleneck: If positive, the noisy branch first projects its input to this size. None selects 0, or
            min(128, F / 8) if the branch would have over 2²⁵ weights; such a head also loads a `state_dict` without a
            bottleneck, and takes its shapes.
        **options: The other noise options of `HeteroscedasticHead`. With `joint_likelihood`, all findings of an image
            are routed together.

    Example:
        >>> from gmmhm_fast import NoiseTracker
        >>> labels, index = torch.tensor([0, 2, 1, 1]), torch.tensor([3, 0])
        >>> head, tracker = GMMHMHead(8, 3, samples=64), NoiseTracker(labels)
        >>> head.loss(torch.randn(2, 8), labels[index], index, tracker).backward()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        multilabel: bool = False,
        noise_input: str = "logits",
        noisy_labels: str = "flagged",
        bottleneck: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, num_classes, multilabel=multilabel)
        check_choice("noise_input", noise_input, ("logits", "features"))
        check_choice("noisy_labels", noisy_labels, ("flagged", "all"))
        self.noise_input, self.noisy_labels = noise_input, noisy_labels
        self.has_default_bottleneck = bottleneck is None
        input_size = self.num_classes if noise_input == "logits" else self.in_features
        if bottleneck is None:
            rank = resolve_rank(options.get("rank"), self.num_classes)
            factor_count = min(rank, 1) if options.get("parameter_efficient") else rank
            bottleneck = get_default_bottleneck(input_size, self.num_classes, factor_count)
            bottleneck = min(bottleneck, max(self.in_features // 8, 1))
        options |= {"task": self.task, "shift": True, "bottleneck": bottleneck}
        self.noise = LogitNoise(input_size, self.num_classes, **options)

    def _compute_gaussian(self, rows: Tensor, logits: Tensor) -> Gaussian:
        return self.noise(logits if self.noise_input == "logits" else rows, logits)

    def _compute_variance(self, rows: Tensor) -> Tensor:
        return self.noise.compute_variance(self._compute_gaussian(rows, self.classifier(rows)))

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        if not self.training:
            return super()._compute_losses(inputs)
        if inputs.tracker is None or inputs.match is None or inputs.row_ids is None:
            raise ValueError("in training mode GMMHMHead.loss needs index and tracker; to validate, call eval()")
        logits = self.classifier(inputs.features)
        clean_losses, tracked_losses = inputs.compute_losses(logits)
        flagged = inputs.tracker.get_flagged_mask(inputs.row_ids, clean_losses.shape)
        if self.noise.joint_likelihood:
            flagged = flagged.any(dim=1, keepdim=True)
        noisy_inputs = inputs if self.noisy_labels == "all" else inputs._replace(valid_mask=inputs.valid_mask & flagged)
        # The branch runs even if nothing is flagged, so every parameter gets a gradient, as DDP requires.
        noisy_losses = self.noise.compute_losses(self._compute_gaussian(inputs.features, logits), noisy_inputs)
        if inputs.tracker.teacher is None:
            return torch.where(flagged, 0, clean_losses) + noisy_losses, tracked_losses
        teacher_targets = inputs.tracker.teacher.compute_targets(inputs.row_ids, logits)
        soft_targets = replace_labels(self.task, inputs.match, inputs.target, teacher_targets)
        return inputs.criterion.compute_losses(logits, soft_targets, inputs.valid_mask) + noisy_losses, tracked_losses

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        weight = state_dict.get(f"{prefix}noise.linear.weight")
        is_dense = weight is not None and weight.shape[-1] == self.noise.in_features != self.noise.bottleneck
        if is_dense and self.has_default_bottleneck and self.noise.bottleneck:
            self.noise.remove_bottleneck()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

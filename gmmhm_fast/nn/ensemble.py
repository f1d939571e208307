"""A weighted ensemble of heads on the same features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gmmhm_fast.nn.batch_ensemble import BatchEnsembleHead
from gmmhm_fast.nn.gmm_hm import GMMHMHead
from gmmhm_fast.nn.head import Head
from gmmhm_fast.nn.loss_inputs import LossInputs
from gmmhm_fast.nn.segmentation import SegmentationHead
from gmmhm_fast.utils.validation import check_choice


class EnsembleHead(Head):
    """Predicts the weighted mean of its members' probabilities.

    Args:
        heads: The members, with equal `in_features`, `num_classes` and `multilabel`.
        weights: Positive, with sum 1. None is uniform.
        averaging: "probabilities": `loss` is that of the ensemble's prediction. "losses": it is the weighted mean of
            the members' losses (the Gibbs cross-entropy).

    Example:
        >>> from gmmhm_fast.nn import HeteroscedasticHead
        >>> head = EnsembleHead([HeteroscedasticHead(8, 3, samples=64) for _ in range(4)])
        >>> head.compute_member_logits(torch.randn(2, 8)).shape
        torch.Size([2, 4, 3])
    """

    def __init__(
        self, heads: Sequence[Head], weights: Sequence[float] | None = None, *, averaging: str = "probabilities"
    ) -> None:
        check_choice("averaging", averaging, ("probabilities", "losses"))
        unsupported_types = GMMHMHead, SegmentationHead, BatchEnsembleHead
        if not all(isinstance(head, Head) and not isinstance(head, unsupported_types) for head in heads):
            raise ValueError("heads must be heads other than GMMHMHead, SegmentationHead and BatchEnsembleHead")
        if len({(head.in_features, head.num_classes, head.multilabel) for head in heads}) != 1:
            raise ValueError("heads must be one or more heads with equal in_features, num_classes and multilabel")
        weights = [1 / len(heads)] * len(heads) if weights is None else [float(weight) for weight in weights]
        if len(weights) != len(heads) or not (min(weights) > 0 and math.isclose(sum(weights), 1, abs_tol=1e-5)):
            raise ValueError(f"weights must be {len(heads)} positive numbers with sum 1, not {weights}")
        with torch.device("meta"):  # the members replace the base class's classifier
            super().__init__(heads[0].in_features, heads[0].num_classes, multilabel=heads[0].multilabel)
        del self.classifier
        self.members, self.weights, self.averaging = nn.ModuleList(heads), tuple(weights), averaging

    def compute_member_logits(self, features: Tensor) -> Tensor:
        """Compute each member's logits.

        Args:
            features: [B, F] or [B, T, F].

        Returns:
            [B, E, C] or [B, T, E, C], for E members.
        """
        return torch.stack([member(features) for member in self.members], dim=-2)

    def _compute_logits(self, rows: Tensor) -> Tensor:
        log_probs = [self.task.expand_logits(member(rows)).log_softmax(dim=-1) for member in self.members]
        weighted = [values + math.log(weight) for values, weight in zip(log_probs, self.weights, strict=True)]
        return self.task.collapse_logits(torch.stack(weighted).logsumexp(dim=0))

    def _compute_variance(self, rows: Tensor) -> Tensor:
        """The law of total variance: the members' variances, plus the variance of their means."""
        modes = {module: module.training for module in self.modules()}
        try:
            probs = [self.task.compute_probabilities(member.eval()(rows)) for member in self.members]
        finally:
            for module, mode in modes.items():
                module.training = mode
        mean = self._average(probs)
        variances = [member.predictive_variance(rows) for member in self.members]  # type: ignore[operator]
        return self._average(variances) + self._average([(values - mean).square() for values in probs])

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        if self.averaging == "probabilities":
            return inputs.compute_losses(self._compute_logits(inputs.features))
        results = [member._compute_losses(inputs) for member in self.members]  # type: ignore[operator]
        return self._average([losses for losses, _ in results]), self._average([tracked for _, tracked in results])

    def _average(self, values: list[Tensor]) -> Tensor:
        return torch.stack([value * weight for value, weight in zip(values, self.weights, strict=True)]).sum(dim=0)

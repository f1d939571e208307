"""A heteroscedastic multi-label head with a closed form: the limit τ → 0 with diagonal noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.nn import onnx_ops
from gmmhm_fast.nn.head import Head, to_positive_number
from gmmhm_fast.nn.linear import Float32Linear
from gmmhm_fast.nn.loss_inputs import LossInputs
from gmmhm_fast.utils.validation import check_choice


class ExactSigmoidHead(Head):
    """Predicts P(loc + scale·ε > 0) for each finding, with no sampling. It is always multi-label.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        distribution: Of ε: "normal" gives Φ(loc / scale), and "logistic" gives sigmoid(loc / scale).
        min_scale: scale = softplus(a linear map of the features) + `min_scale`.

    Example:
        >>> ExactSigmoidHead(8, 3)(torch.randn(2, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self, in_features: int, num_classes: int, *, distribution: str = "normal", min_scale: float = 0.01
    ) -> None:
        super().__init__(in_features, num_classes, multilabel=True)
        check_choice("distribution", distribution, ("normal", "logistic"))
        self.distribution, self.min_scale = distribution, to_positive_number("min_scale", min_scale)
        self.scale = Float32Linear(self.in_features, self.num_classes)

    def _compute_logits(self, rows: Tensor) -> Tensor:
        z_scores = self.classifier(rows) / (F.softplus(self.scale(rows)) + self.min_scale)
        if self.distribution == "logistic":
            return z_scores
        if onnx_ops.is_exporting():
            log_probs = onnx_ops.compute_log_ndtr(torch.stack([z_scores, -z_scores]))
            return log_probs[0] - log_probs[1]
        precise = z_scores if z_scores.is_mps else z_scores.double()  # log Φ's gradient cancels in float32 tails
        return (torch.special.log_ndtr(precise) - torch.special.log_ndtr(-precise)).to(z_scores.dtype)

    def _compute_variance(self, rows: Tensor) -> Tensor:
        """A sample's probability is 0 or 1, so its variance is p·(1 − p)."""
        logits = self._compute_logits(rows)
        return logits.sigmoid() * (-logits).sigmoid()

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        return inputs.compute_losses(self._compute_logits(inputs.features))

"""The paper's HM: the heteroscedastic last layer of Collier et al. (CVPR 2021)."""

from typing import Any

import torch
from torch import Tensor

from gmmhm_fast import reference
from gmmhm_fast.nn.head import Head, to_count
from gmmhm_fast.nn.loss_inputs import LossInputs
from gmmhm_fast.nn.noise import LogitNoise
from gmmhm_fast.nn.sampler import Gaussian


class HeteroscedasticHead(Head):
    """Replaces a model's last `Linear`, and predicts the mean of softmax(u / τ) or sigmoid(u / τ) (Eq. 3).

    Its outputs are logits (the log of the mean softmax, or the logit of the mean sigmoid), so torch's losses apply to
    them. `loss` returns the same value with one pass over the samples instead of two.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        multilabel: Use one sigmoid per finding instead of a softmax over the classes.
        **options: The noise options below.

    Keyword Args:
        rank (int | None): R, the number of noise factors. 0 is diagonal noise. Default: 2 to 15, by C.
        parameter_efficient (bool): Scale one learned [C, R] matrix for each image and class, with F·C + C·R weights
            instead of F·C·R. Default: False.
        bottleneck (int): If positive, first project the noise layer's input to this size. It implies
            `parameter_efficient`. Default: 0.
        temperature (float | None): τ, or the initial value of a learned τ. Default: 1.5, or the middle of bounds that
            exclude it.
        temperature_bounds (tuple[float, float] | None): Learn τ in this interval. Default: None.
        samples (int): S in training mode. Default: 10,000.
        eval_samples (int | None): S in evaluation mode, in which all rows share fixed samples. Default: `samples`.
        joint_likelihood (bool): Multi-label only: train on the likelihood of all of a row's findings together.
            Default: False.
        estimator (str): "mc", "sobol", or for a multi-label head "quadrature". Default: "mc".
        distribution (str): Of the diagonal noise: "normal", "logistic" or "gumbel". Default: "normal".
        shared_noise (bool): Whether all rows use the same samples in training mode. Default: False.
        backend (str): "auto", "cpu", "triton" or "reference". Default: "auto".

    Example:
        >>> HeteroscedasticHead(8, 3, samples=64)(torch.randn(2, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, in_features: int, num_classes: int, *, multilabel: bool = False, **options: Any) -> None:
        super().__init__(in_features, num_classes, multilabel=multilabel)
        self.noise = self._create_noise(**options)

    def gaussian(self, features: Tensor) -> Gaussian:
        """Compute the distribution of the logits u, before their division by τ.

        Args:
            features: As for `forward`.

        Returns:
            `loc` [N, C], `diag` [N, C] or None, and `factors` [N, C, R], as the ops take them. There is one row per
                image, sequence element or pixel.
        """
        return self._compute_gaussian(self._flatten_features(features))

    def sample_logits(self, features: Tensor, samples: int, seed: int | Tensor | None = None) -> Tensor:
        """Draw samples of u / τ.

        Args:
            features: As for `forward`.
            samples: The number of samples.
            seed: The seed of the noise. None draws one from torch's generator.

        Returns:
            The samples, in the shape of the logits with a last axis of size `samples`.
        """
        options = {"temperature": self.noise.temperature, "distribution": self.noise.distribution, "seed": seed}
        return self._draw_logits(features, samples=to_count("samples", samples), **options)

    def _draw_logits(self, features: Tensor, **options: Any) -> Tensor:
        return self._unflatten_rows(reference.sample_logits(*self.gaussian(features), **options), features)

    def _create_noise(self, **options: Any) -> LogitNoise:
        return LogitNoise(self.in_features, self.num_classes, task=self.task, shift=False, **options)

    def _compute_gaussian(self, rows: Tensor) -> Gaussian:
        return self.noise(rows, self.classifier(rows))

    def _compute_logits(self, rows: Tensor) -> Tensor:
        return self.noise.compute_logits(self._compute_gaussian(rows))

    def _compute_variance(self, rows: Tensor) -> Tensor:
        return self.noise.compute_variance(self._compute_gaussian(rows))

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        gaussian = self._compute_gaussian(inputs.features)
        losses = self.noise.compute_losses(gaussian, inputs)
        tracked = inputs.get_tracked_inputs()
        if inputs.tracker is None or (tracked is None and not self.noise.joint_likelihood):
            return losses, losses
        with torch.no_grad():
            return losses, self.noise.compute_marginal_losses(gaussian, inputs if tracked is None else tracked)

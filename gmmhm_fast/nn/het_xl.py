"""HET-XL (Collier et al., ICLR 2023): a heteroscedastic head whose noise parameters do not depend on C."""

from typing import Any

import torch
from torch import Tensor

from gmmhm_fast.functional.arguments import divide_by_temperature
from gmmhm_fast.nn.heteroscedastic import HeteroscedasticHead
from gmmhm_fast.nn.noise import LogitNoise, resolve_rank
from gmmhm_fast.nn.sampler import Gaussian

_DEFAULT_OPTIONS: dict[str, Any] = {
    "parameter_efficient": True,
    "temperature_bounds": (0.3, 3.0),  # as in edward2
    "samples": 1024,
    "estimator": "sobol",
}


class HetXLHead(HeteroscedasticHead):
    """Adds the noise to the features h: u = W(h + ε) + b, with ε = v(h) ⊙ (Jζ) + d(h)·z and a learned τ.

    ζ has R entries and z is a scalar, so the logits have no diagonal noise and the R + 1 factors W·[diag(v)J, d].
    The noise has 2·F·(F + 1) + F·R parameters.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        multilabel: Use one sigmoid per finding instead of a softmax over the classes.
        **options: As for `HeteroscedasticHead`, with the defaults `parameter_efficient=True`, `samples=1024`,
            `estimator="sobol"` and `temperature_bounds=(0.3, 3.0)`. `temperature_bounds=None` fixes τ.

    Example:
        >>> HetXLHead(8, 100, rank=3).gaussian(torch.randn(2, 8)).factors.shape
        torch.Size([2, 100, 4])
    """

    def _create_noise(self, rank: int | None = None, distribution: str = "normal", **options: Any) -> LogitNoise:
        if distribution != "normal":
            raise ValueError(f"distribution must be 'normal' for HET-XL, not {distribution!r}")
        options = _DEFAULT_OPTIONS | options
        rank = resolve_rank(rank, self.num_classes)
        noise = LogitNoise(self.in_features, self.in_features, task=self.task, shift=False, rank=rank, **options)
        noise.applies_temperature = noise.temperature_bounds is None
        return noise

    def gaussian(self, features: Tensor) -> Gaussian:
        """Compute the distribution of the logits u, before their division by τ.

        Args:
            features: As for `forward`.

        Returns:
            `loc` [N, C], a `diag` of None, and `factors` [N, C, R + 1], with one row per image or sequence element.
        """
        return self._project_noise(self._flatten_features(features), 1.0)

    def _compute_gaussian(self, rows: Tensor) -> Gaussian:
        return self._project_noise(rows, self.noise.temperature)

    def _project_noise(self, rows: Tensor, temperature: float | Tensor) -> Gaussian:
        """Map the features' distribution to that of u, or of u / τ if τ is learned.

        The ops would divide a copy of the factors [N, C, R + 1] by a learned τ. Here it divides [N, R + 2, F].
        """
        _, scale, factors = self.noise(rows, rows)
        # One product for the mean and the factors reads W once, and allocates one gradient of its size.
        directions = torch.cat([rows[:, None].to(scale.dtype), factors.transpose(1, 2), scale[:, None]], dim=1)
        bias = self.classifier.get_bias(rows.shape[0])
        if isinstance(temperature, Tensor):
            directions, bias = divide_by_temperature((directions, bias.to(scale.dtype)), temperature)
        loc, logit_factors = self.classifier.project(directions).split([1, factors.shape[2] + 1], dim=1)
        return Gaussian(loc.squeeze(1) + bias, None, logit_factors.transpose(1, 2))

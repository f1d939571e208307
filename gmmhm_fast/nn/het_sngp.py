"""HetSNGP (Fortuin et al., TMLR 2022): heteroscedastic noise around a random-feature Gaussian process."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gmmhm_fast.nn.head import to_count, to_positive_number
from gmmhm_fast.nn.heteroscedastic import HeteroscedasticHead
from gmmhm_fast.nn.linear import apply_float32_linear
from gmmhm_fast.nn.noise import LogitNoise
from gmmhm_fast.nn.sampler import Gaussian


class RandomFourierFeatures(nn.Module):
    """Maps rows [N, F] to cosines [N, D], and holds the posterior of a Gaussian process on φ = √(2 / D)·cosines.

    φ(x)·φ(y) ≈ exp(−‖x − y‖² / (2·kernel_scale)). The output is not scaled, since a layer on φ would learn D / 2 times
    slower at the learning rate of the other layers.

    The weights' posterior covariance is AᵀA for the buffer A, `covariance_factor`, so no variance is negative.
    """

    weight: Tensor
    phase: Tensor
    covariance_factor: Tensor

    def __init__(self, in_features: int, out_features: int, kernel_scale: float, normalize_input: bool) -> None:
        super().__init__()
        self.kernel_scale, self.normalize_input = kernel_scale, normalize_input
        self.register_buffer("weight", torch.empty(out_features, in_features))
        self.register_buffer("phase", torch.empty(out_features))
        self.register_buffer("covariance_factor", torch.empty(out_features, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.kernel_scale**-0.5)
        nn.init.uniform_(self.phase, 0, 2 * math.pi)
        nn.init.eye_(self.covariance_factor)

    def forward(self, rows: Tensor) -> Tensor:
        if self.normalize_input:
            rows = F.layer_norm(rows.to(torch.promote_types(rows.dtype, torch.float32)), rows.shape[1:])
        return apply_float32_linear(rows, self.weight, self.phase).cos()

    def compute_variance(self, random_features: Tensor) -> Tensor:
        """Return the process's variance [N, 1] at the result of `forward`."""
        whitened = apply_float32_linear(random_features, self.covariance_factor)
        return 2 * whitened.square().mean(dim=1, keepdim=True)


class HetSNGPHead(HeteroscedasticHead):
    """A `HeteroscedasticHead` whose mean is a Gaussian process, so that it is less confident far from the data.

    In evaluation mode, the process's variance is added to each logit's. It is the prior's, about 1 for every input,
    until `fit_covariance` is called after training. Spectral normalization is a property of the backbone: see
    `torch.nn.utils.parametrizations.spectral_norm`.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        num_inducing: D, the number of random Fourier features.
        kernel_scale: The squared length scale of the Gaussian kernel. None selects F, for features of variance 1.
        normalize_input: Standardize each row, as a `LayerNorm` without parameters does, before the kernel.
        ridge_penalty: λ in the posterior covariance λ·(λ·I + Σ φφᵀ)⁻¹, for random features φ of norm 1.
        sngp_var_weight: The weight of the process's variance in evaluation mode.
        het_var_weight: The weight of the learned diagonal variance in evaluation mode.
        **options: `multilabel` and the noise options of `HeteroscedasticHead`.

    Example:
        >>> head, features = HetSNGPHead(8, 3, num_inducing=32, samples=64), torch.randn(20, 8)
        >>> head.fit_covariance(features.split(10))
        >>> head.eval()(features).shape
        torch.Size([20, 3])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        num_inducing: int = 1024,
        kernel_scale: float | None = None,
        normalize_input: bool = True,
        ridge_penalty: float = 1.0,
        sngp_var_weight: float = 1.0,
        het_var_weight: float = 1.0,
        **options: Any,
    ) -> None:
        in_features, num_inducing = to_count("in_features", in_features), to_count("num_inducing", num_inducing)
        # The classifier reads the random features, and the noise layer the head's input.
        super().__init__(num_inducing, num_classes, input_size=in_features, **options)
        self.in_features = in_features
        self.ridge_penalty = to_positive_number("ridge_penalty", ridge_penalty)
        self.sngp_var_weight = to_positive_number("sngp_var_weight", sngp_var_weight, allow_zero=True)
        self.het_var_weight = to_positive_number("het_var_weight", het_var_weight, allow_zero=sngp_var_weight > 0)
        kernel_scale = to_positive_number("kernel_scale", in_features if kernel_scale is None else kernel_scale)
        self.random_features = RandomFourierFeatures(in_features, num_inducing, kernel_scale, normalize_input)

    @torch.no_grad()
    def fit_covariance(self, batches: Iterable[Tensor] | Tensor, group: "dist.ProcessGroup | None" = None) -> None:
        """Replace the process's posterior covariance by that of the training set. It is part of the `state_dict`.

        Args:
            batches: The features of each training image once, in one tensor or in batches, as `forward` takes them.
            group: If given, `batches` is this rank's shard, and the ranks of the group must all make the call.

        Raises:
            ValueError: If there is no row, or a feature is not finite. The covariance is then unchanged.
        """
        factor = self.random_features.covariance_factor
        gram = torch.zeros_like(factor, dtype=torch.float32 if factor.is_mps else torch.float64)
        for features in [batches] if isinstance(batches, Tensor) else batches:
            random_features = self.random_features(self._flatten_features(features)).to(gram.dtype)
            gram.addmm_(random_features.T, random_features)
        if group is not None:
            dist.all_reduce(gram, group=group)
        if not 0 < gram.trace() < math.inf:
            raise ValueError("batches must hold at least one row of features, and only finite values")
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        cholesky_factor = torch.linalg.cholesky(identity + gram * (2 / len(gram) / self.ridge_penalty))
        factor.copy_(torch.linalg.solve_triangular(cholesky_factor, identity, upper=False))

    def _create_noise(self, **options: Any) -> LogitNoise:
        return LogitNoise(options.pop("input_size"), self.num_classes, task=self.task, shift=False, **options)

    def _compute_gaussian(self, rows: Tensor, add_process_variance: bool = False) -> Gaussian:
        random_features = self.random_features(rows)
        loc, diag, factors = self.noise(rows, self.classifier(random_features))
        if add_process_variance or not self.training:
            process_variance = self.random_features.compute_variance(random_features)
            diag = (self.het_var_weight * diag.square() + self.sngp_var_weight * process_variance).sqrt()
        return Gaussian(loc, diag, factors)

    def _compute_variance(self, rows: Tensor) -> Tensor:
        return self.noise.compute_variance(self._compute_gaussian(rows, add_process_variance=True))

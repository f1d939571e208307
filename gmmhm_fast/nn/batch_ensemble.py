"""A heteroscedastic head for a BatchEnsemble (Wen et al., ICLR 2020): members share weights up to rank-1 scales."""

from typing import Any

import torch
from torch import Tensor, nn

from gmmhm_fast.functional import checks
from gmmhm_fast.nn.head import to_count
from gmmhm_fast.nn.het_xl import HetXLHead
from gmmhm_fast.nn.heteroscedastic import HeteroscedasticHead
from gmmhm_fast.nn.linear import Float32Linear


class BatchEnsembleLinear(nn.Module):
    """Maps rows [B·E, F], where row i belongs to member i mod E, to shared(x ⊙ α_e) ⊙ γ_e + b_e."""

    def __init__(self, shared: Float32Linear, ensemble_size: int) -> None:
        super().__init__()
        self.shared = shared
        self.input_scale = nn.Parameter(torch.ones(ensemble_size, shared.in_features))
        self.output_scale = nn.Parameter(torch.ones(ensemble_size, shared.out_features))
        self.bias = nn.Parameter(torch.zeros(ensemble_size, shared.out_features))

    def reset_parameters(self) -> None:
        self.shared.reset_parameters()
        nn.init.ones_(self.input_scale)
        nn.init.ones_(self.output_scale)
        nn.init.zeros_(self.bias)

    def forward(self, rows: Tensor) -> Tensor:
        ensemble_size, in_features = self.input_scale.shape
        members = rows.reshape(rows.shape[0] // ensemble_size, ensemble_size, in_features)
        return (self.shared(members * self.input_scale) * self.output_scale + self.bias).flatten(0, 1)

    def project(self, directions: Tensor) -> Tensor:
        """As `Float32Linear.project`, with the scales of each row's member."""
        ensemble_size = self.bias.shape[0]
        members = directions.unflatten(0, (directions.shape[0] // ensemble_size, ensemble_size))
        return (self.shared.project(members * self.input_scale[:, None]) * self.output_scale[:, None]).flatten(0, 1)

    def get_bias(self, row_count: int) -> Tensor:
        return (self.shared.bias * self.output_scale + self.bias).repeat(row_count // self.bias.shape[0], 1)


class BatchEnsembleHead(HeteroscedasticHead):
    """Maps the features [B, E, F] of E members to their logits [B, E, C]. `loss` treats E as a sequence axis.

    Sequences are [B, T, E, F]. The scales start at 1, as in edward2, so the members start equal and differ by
    their features.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        ensemble_size: E, the number of members.
        **options: `multilabel` and the options of `HeteroscedasticHead`.

    Example:
        >>> BatchEnsembleHead(8, 3, ensemble_size=4, samples=64)(torch.randn(2, 4, 8)).shape
        torch.Size([2, 4, 3])
    """

    def __init__(self, in_features: int, num_classes: int, *, ensemble_size: int, **options: Any) -> None:
        super().__init__(in_features, num_classes, **options)
        self.ensemble_size = to_count("ensemble_size", ensemble_size)
        self.add_module("classifier", BatchEnsembleLinear(self.classifier, self.ensemble_size))
        self.noise.add_module("linear", BatchEnsembleLinear(self.noise.linear, self.ensemble_size))
        if self.noise.has_loadings:
            self.noise.member_scales = nn.Parameter(torch.ones(self.ensemble_size, self.noise.rank))

    def _check_features(self, features: Tensor) -> None:
        checks.check_dtype("features", features, checks.FLOATS)
        if features.dim() not in (3, 4) or features.shape[-2:] != (self.ensemble_size, self.in_features):
            sizes = f"{self.ensemble_size}, {self.in_features}"
            raise ValueError(f"features must have shape [B, {sizes}] or [B, T, {sizes}], not {list(features.shape)}")


class BatchEnsembleHetXLHead(BatchEnsembleHead, HetXLHead):
    """A `BatchEnsembleHead` whose members add their noise to the features, as `HetXLHead` does.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        ensemble_size: E, the number of members.
        **options: `multilabel` and the options of `HetXLHead`, with its defaults.

    Example:
        >>> BatchEnsembleHetXLHead(8, 100, ensemble_size=4, samples=64)(torch.randn(2, 4, 8)).shape
        torch.Size([2, 4, 100])
    """

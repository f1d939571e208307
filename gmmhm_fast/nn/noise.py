"""The heteroscedastic layer that the heads share: the noise on each row's logits (Eq. 6 and 7)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmmhm_fast.labels.task import Task
from gmmhm_fast.nn.head import to_count
from gmmhm_fast.nn.linear import Float32Linear
from gmmhm_fast.nn.sampler import Gaussian, NoiseSampler

MIN_DIAG = 1e-3  # as in edward2


def get_default_rank(num_classes: int) -> int:
    """Return R for `num_classes`: 2 for 3 classes, 4 for 14, 6 for 100 and 15 for 1,000."""
    return next(rank for limit, rank in ((4, 2), (9, 3), (49, 4), (499, 6), (math.inf, 15)) if num_classes <= limit)


def resolve_rank(rank: int | None, num_classes: int) -> int:
    return get_default_rank(num_classes) if rank is None else to_count("rank", rank, minimum=0)


class LogitNoise(NoiseSampler):
    """Maps inputs [N, F] to the parameters of the noise on C logits.

    Args:
        in_features: F.
        num_classes: C.
        task: Selects the link function.
        shift: Also learn an offset of the logits, initialized to 0.
        diagonal: Whether each logit also has independent noise.
        rank: R; 0 is diagonal noise; None selects `get_default_rank(num_classes)`.
        parameter_efficient: factors = a(x) ⊙ one learned [C, R] matrix, with F·C + C·R weights instead of F·C·R.
        bottleneck: If positive, first project the inputs to this size. It implies `parameter_efficient`.
        options: The keyword arguments of `NoiseSampler`.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        task: Task,
        shift: bool,
        diagonal: bool = True,
        rank: int | None = None,
        parameter_efficient: bool = False,
        bottleneck: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(task, **options)
        if not diagonal and self.distribution != "normal":
            raise ValueError(f"distribution must be 'normal' without diagonal noise, not {self.distribution!r}")
        self.in_features, self.num_classes, self.rank = in_features, num_classes, resolve_rank(rank, num_classes)
        self.shift, self.diagonal, self.parameter_efficient = shift, diagonal, parameter_efficient
        self.bottleneck = to_count("bottleneck", bottleneck, minimum=0)

        self.projection = Float32Linear(in_features, self.bottleneck) if self.bottleneck else None
        # One matrix product computes shift, diag and factors: one kernel launch instead of three.
        self.linear = Float32Linear(self.bottleneck or in_features, sum(self.output_sizes), self.output_sizes[0])
        self.loadings = nn.Parameter(torch.empty(num_classes, self.rank)) if self.has_loadings else None
        self.member_scales: nn.Parameter | None = None  # [E, R]: a BatchEnsemble member's scales of `loadings`
        if self.temperature_bounds is not None:
            self.temperature_logit = nn.Parameter(torch.empty(()))
        self._reset_own_parameters()

    @property
    def has_loadings(self) -> bool:
        return self.rank > 0 and (self.parameter_efficient or self.bottleneck > 0)

    @property
    def output_sizes(self) -> tuple[int, int, int]:
        """The outputs of `linear` for the shift, the diagonal and the factors."""
        size = self.num_classes
        return size * self.shift, size * self.diagonal, size if self.has_loadings else size * self.rank

    def reset_parameters(self) -> None:
        if self.projection is not None:
            self.projection.reset_parameters()
        self.linear.reset_parameters()
        self._reset_own_parameters()

    def _reset_own_parameters(self) -> None:
        if self.loadings is not None:
            nn.init.normal_(self.loadings, std=self.rank**-0.5)
        if self.member_scales is not None:
            nn.init.ones_(self.member_scales)
        self.reset_temperature()

    def remove_bottleneck(self) -> None:
        """Change to the shapes of `bottleneck=0`, with uninitialized weights in `linear`.

        The remaining parameters keep their identity, so an existing optimizer still updates them.
        """
        self.bottleneck, self.projection = 0, None
        if not self.has_loadings:
            self.loadings = None
        linear = self.linear
        linear.in_features, linear.out_features = self.in_features, sum(self.output_sizes)
        linear.weight.data = linear.weight.new_empty(linear.out_features, linear.in_features)
        linear.bias.data = linear.bias.new_empty(linear.out_features)
        linear.zero_grad()

    def forward(self, inputs: Tensor, logits: Tensor) -> Gaussian:
        """Return the distribution around logits [..., C], with parameters computed from inputs [..., F]."""
        outputs = self.linear(inputs if self.projection is None else self.projection(inputs))
        factors = outputs  # the backward pass of a split would copy it
        if self.shift or self.diagonal:
            shift, diag, factors = outputs.split(self.output_sizes, dim=-1)
        if self.loadings is None:
            factors = factors.unflatten(-1, (self.num_classes, self.rank))
        elif self.member_scales is None:
            factors = factors[..., None] * self.loadings
        else:
            member_count = self.member_scales.shape[0]
            members = factors.unflatten(0, (factors.shape[0] // member_count, member_count))
            factors = (members[..., None] * (self.loadings * self.member_scales[:, None])).flatten(0, 1)
        loc = logits + shift if self.shift else logits
        return Gaussian(loc, F.softplus(diag) + MIN_DIAG if self.diagonal else None, factors)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, samples={self.samples}, estimator={self.estimator!r}"

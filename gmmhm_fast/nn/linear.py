"""The heads' linear maps, which compute in at least float32. bfloat16 would round a logit near 10 by up to 0.03."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def disable_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def apply_float32_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in float32, or in float64 for such a `weight`, also under autocast."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    with disable_autocast(input.device):
        input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        if input.dim() == 3 and bias is not None and not input.is_contiguous():
            # `F.linear` would transpose feature maps in memory, which takes longer than the product.
            weights = weight.expand(input.shape[0], -1, -1)
            if weight.shape[0] < weight.shape[1]:  # MKL is up to ten times slower for few columns than for few rows
                return torch.baddbmm(bias[:, None], weights, input.mT).mT
            return torch.baddbmm(bias, input, weights.mT)
        return F.linear(input, weight, bias)


class Float32Linear(nn.Linear):
    """A `Linear` that computes in at least float32. Its first `zero_output_count` outputs are initialized to 0."""

    def __init__(self, in_features: int, out_features: int, zero_output_count: int = 0) -> None:
        self.zero_output_count = zero_output_count
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.weight[: self.zero_output_count])
        nn.init.zeros_(self.bias[: self.zero_output_count])

    def forward(self, input: Tensor) -> Tensor:
        return apply_float32_linear(input, self.weight, self.bias)

    def project(self, directions: Tensor) -> Tensor:
        """Apply the weights, without the bias, to K directions per row: [N, K, F] to [N, K, C]."""
        return apply_float32_linear(directions, self.weight)

    def get_bias(self, row_count: int) -> Tensor:
        """Return the output for inputs of 0, broadcastable to [row_count, C]."""
        return self.bias

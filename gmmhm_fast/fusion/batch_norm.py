"""Autograd for the fused batch normalisation kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from gmmhm_fast.backends.triton import batch_norm as kernels
from gmmhm_fast.backends.triton.launch import ALIGNMENT


def is_supported(module: nn.Module) -> bool:
    """Whether `module` is a batch normalisation that `FusedBatchNorm` can run."""
    return (
        type(module) is nn.BatchNorm2d
        and module.affine
        and module.track_running_stats
        and module.momentum is not None
        and all(_is_aligned_float32(t) for t in (module.weight, module.bias, module.running_mean, module.running_var))
        and module.num_features % kernels.CHANNEL_MULTIPLE.value == 0
    )


def _is_aligned_float32(tensor: Any) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


class FusedBatchNorm(nn.Module):
    """relu(norm(x) + residual) in training mode, on the parameters and buffers of `norm`.

    The result is returned twice. Where two consumers each read one copy, the backward kernel adds their gradients,
    which saves autograd's separate addition.
    """

    def __init__(self, norm: nn.BatchNorm2d, relu: bool) -> None:
        super().__init__()
        self.norm, self.relu = norm, relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if x.numel() == x.shape[1]:
            raise ValueError(f"batch normalisation needs more than one value per channel, not shape {list(x.shape)}")
        return _BatchNormFunction.apply(x, residual, self.norm.weight, self.norm.bias, self)


def _to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense channels-last tensor at an aligned address. `contiguous` alone keeps a view's storage offset."""
    tensor = tensor.to(dtype).contiguous(memory_format=torch.channels_last)
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


class _BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, module: FusedBatchNorm
    ) -> tuple[Tensor, Tensor]:
        x = _to_channels_last(x, x.dtype)
        residual = None if residual is None else _to_channels_last(residual, x.dtype)
        y, statistics = kernels.forward(x, residual, module.norm, module.relu)
        ctx.relu = module.relu
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, statistics, weight, bias, None if residual is None else y)
        return y, y.detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        x, statistics, weight, bias, y = ctx.saved_tensors
        gradients = [_to_channels_last(gradient, x.dtype) for gradient in grad_outputs if gradient is not None]
        if y is None and len(gradients) == 2:
            gradients = [gradients[0] + gradients[1]]
        return *kernels.backward(x, (statistics, weight, bias), y, ctx.relu, gradients), None

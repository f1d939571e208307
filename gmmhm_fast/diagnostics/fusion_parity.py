"""The fused batch normalisation against eager PyTorch in float32."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gmmhm_fast.diagnostics.kernel_parity import TOLERANCE, ParityError, compute_relative_error
from gmmhm_fast.fusion.batch_norm import FusedBatchNorm

_RESULT_NAMES = ("output", "running_mean", "running_var", "weight gradient", "bias gradient", "input gradient")
_RELU_MARGIN = 1e-3  # closer to 0, rounding decides the ReLU's derivative


def compare_batch_norm(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, relu: bool, residual: bool
) -> list[ParityError]:
    """The relative error of each result on random inputs of `shape` [N, C, H, W], allowed one rounding to `dtype`."""
    generator = torch.Generator(device).manual_seed(0)

    def draw_normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device).to(dtype)

    norm = nn.BatchNorm2d(shape[1], device=device)
    norm.weight.data += draw_normal(shape[1]) / 2
    norm.bias.data += draw_normal(shape[1]) / 2
    fused = FusedBatchNorm(copy.deepcopy(norm), relu)
    inputs = [(2 * draw_normal(*shape) + 3).requires_grad_() for _ in range(1 + residual)]

    exact_inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]
    expected = sum(exact_inputs[1:], norm(exact_inputs[0]))
    upstream = [draw_normal(*shape) * (expected.abs() > _RELU_MARGIN) for _ in range(1 + residual)]
    expected = expected.relu() if relu else expected
    expected.backward(torch.stack(upstream).float().sum(dim=0))
    outputs = fused(*inputs)
    torch.autograd.backward(outputs[: len(upstream)], upstream)

    def list_results(output: Tensor, module: Any, leaves: list[Tensor]) -> list[Any]:
        gradients = [tensor.grad for tensor in (*module.parameters(), *leaves)]
        return [output.detach(), module.running_mean, module.running_var, *gradients]

    pairs = zip(list_results(outputs[0], fused.norm, inputs), list_results(expected, norm, exact_inputs), strict=True)
    allowed = max(TOLERANCE, torch.finfo(dtype).eps)
    return [
        ParityError(f"{name} at shape {list(shape)}", compute_relative_error(*pair), allowed)
        for name, pair in zip((*_RESULT_NAMES, "residual gradient"), pairs, strict=False)
    ]


def compare_fused_layers(fused: nn.Module, images: Tensor) -> Iterator[ParityError]:
    """`compare_batch_norm` for each distinct call that `fused` makes on `images`. It restores the buffers."""
    calls: dict[tuple[Any, ...], None] = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls[tuple(inputs[0].shape), inputs[0].dtype, inputs[0].device, module.relu, len(inputs) == 2] = None

    layers = [module for module in fused.modules() if isinstance(module, FusedBatchNorm)]
    handles = [layer.register_forward_pre_hook(record_call) for layer in layers]
    saved_buffers = [(buffer, buffer.clone()) for buffer in fused.buffers()]
    try:
        with torch.no_grad():
            fused(images)
    finally:
        for handle in handles:
            handle.remove()
        for buffer, saved in saved_buffers:
            buffer.copy_(saved)
    for call in calls:
        yield from compare_batch_norm(*call)

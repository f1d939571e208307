"""cuDNN convolutions whose weight gradients are computed on a second stream.

The backward pass of a small batch is a chain of kernels that each fill only part of the GPU. No kernel in that chain
reads a weight gradient, so those run beside it.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

MAX_PENDING = 2  # weight gradients in flight; each keeps an activation and its gradient allocated


def is_supported(module: nn.Module) -> bool:
    """Whether `module` is a convolution that `ConvolutionGroup` can run."""
    return (
        type(module) is nn.Conv2d
        and module.bias is None
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


class ConvolutionGroup(nn.Module):
    """Convolutions whose weights are cast to `dtype` in one launch, and their gradients back in another.

    Calling the group returns the cast weights, to pass to `convolve`. The backward pass of that cast is the only
    reader of the weight gradients, and waits for `stream` first.
    """

    def __init__(self, convolutions: Sequence[nn.Conv2d], dtype: torch.dtype, stream: Any) -> None:
        super().__init__()
        self.convolutions, self.dtype, self.stream = nn.ModuleList(convolutions), dtype, stream
        self._pending: deque[tuple[torch.Event, tuple[Tensor, ...]]] = deque()

    def forward(self) -> tuple[Tensor, ...]:
        return _CastFunction.apply(self, *[convolution.weight for convolution in self.convolutions])

    def convolve(self, x: Tensor, weights: tuple[Tensor, ...], index: int) -> Tensor:
        convolution = self.convolutions[index]
        arguments = (convolution.stride, convolution.padding, convolution.dilation, False, (0, 0), convolution.groups)
        return _ConvolutionFunction.apply(x.to(self.dtype), weights[index], arguments, self)

    def compute_weight_gradient(self, tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> Tensor:
        """Enqueue the gradient on `stream`. `tensors` is (output gradient, input, weight)."""
        if not tensors[0].is_cuda:
            return _compute_gradient(tensors, arguments, 1)
        self.wait_for_gradients(MAX_PENDING - 1)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            gradient = _compute_gradient(tensors, arguments, 1)
        # The reference keeps the allocator from reusing `tensors` on the current stream while `stream` reads them.
        self._pending.append((self.stream.record_event(), tensors))
        return gradient

    def wait_for_gradients(self, max_pending: int = 0) -> None:
        """Make the current stream wait until at most `max_pending` weight gradients are unfinished."""
        while len(self._pending) > max_pending:
            torch.cuda.current_stream().wait_event(self._pending[0][0])
            self._pending.popleft()  # only now: this frees the tensors for reuse on the current stream


def _compute_gradient(tensors: tuple[Tensor, ...], arguments: tuple[Any, ...], index: int) -> Tensor:
    """The gradient of the input (`index` 0) or of the weight (1)."""
    return torch.ops.aten.convolution_backward(*tensors, None, *arguments, (index == 0, index == 1, False))[index]


def _cast_all(tensors: Sequence[Tensor], templates: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """`tensors` in `dtype`, with the strides of `templates`."""
    results = [torch.empty_like(template, dtype=dtype) for template in templates]
    torch._foreach_copy_(results, list(tensors))
    return tuple(results)


class _CastFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ConvolutionGroup, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.save_for_backward(*weights)
        return _cast_all(weights, weights, group.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.group.wait_for_gradients()
        weights = ctx.saved_tensors
        return None, *_cast_all(gradients, weights, weights[0].dtype)


class _ConvolutionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, arguments: tuple[Any, ...], group: ConvolutionGroup) -> Tensor:
        ctx.arguments, ctx.group = arguments, group
        ctx.save_for_backward(x, weight)
        return torch.convolution(x, weight, None, *arguments)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (grad_output, *ctx.saved_tensors)
        grad_weight = ctx.group.compute_weight_gradient(tensors, ctx.arguments) if ctx.needs_input_grad[1] else None
        grad_input = _compute_gradient(tensors, ctx.arguments, 0) if ctx.needs_input_grad[0] else None
        return grad_input, grad_weight, None, None

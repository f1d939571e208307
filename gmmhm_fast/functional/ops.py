"""The backends' Monte Carlo functions as differentiable `torch.library` ops, `torch.ops.gmmhm.*`.

An op's arguments are the fields of `KernelArguments`, the backend's name, and the backend function's other arguments.
It returns its value and an auxiliary tensor for the backward pass. Eager calls reach the same forward and backward
through an `autograd.Function`, because the dispatcher costs more than a small kernel does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from gmmhm_fast.backends.interface import KernelArguments, apply_jacobian
from gmmhm_fast.backends.registry import load_backend

_COMMON_SCHEMA = (
    "Tensor loc, Tensor diag, Tensor factors, Tensor seed, Tensor? row_ids, float temperature, SymInt samples, "
    "bool sobol, bool shared_noise, str distribution, str backend"
)
_FIELD_COUNT = len(KernelArguments._fields)
_TENSOR_FIELD_COUNT = 5  # loc to row_ids; the remaining fields are scalars
_EAGER_TYPES = (Tensor, torch.nn.Parameter)
_VARIANCE_OPS = ("softmax_variance", "sigmoid_variance")


def call_op(name: str, arguments: KernelArguments, backend: str, *op_arguments: Any) -> Tensor:
    """Run the backend function `name`, with autograd."""
    needs_grad = torch.is_grad_enabled() and (
        arguments.loc.requires_grad or arguments.diag.requires_grad or arguments.factors.requires_grad
    )
    if name != "log_softmax" and name not in _VARIANCE_OPS:
        op_arguments = (*op_arguments, needs_grad)
    if torch.compiler.is_compiling() or not _can_bypass_dispatcher(arguments.loc):
        return getattr(torch.ops.gmmhm, name)(*arguments, backend, *op_arguments)[0]
    if not needs_grad:
        return getattr(load_backend(backend), name)(arguments, *op_arguments)[0]
    return _EagerFunction.apply(
        arguments.loc, arguments.diag, arguments.factors, (name, arguments, backend, op_arguments)
    )


def _can_bypass_dispatcher(loc: Tensor) -> bool:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise RuntimeError("the fused kernels have no forward mode or torch.func rules: pass backend='reference'")
    return type(loc) in _EAGER_TYPES and not is_in_torch_dispatch_mode()


def _run_backend(name: str, *args: Any) -> Any:
    """A backend function on an op's flat arguments."""
    args = tuple(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)
    result = getattr(load_backend(args[_FIELD_COUNT]), name)(
        KernelArguments(*args[:_FIELD_COUNT]), *args[_FIELD_COUNT + 1 :]
    )
    if isinstance(result, tuple) and result[1] is None:
        return result[0], args[0].new_empty(0)
    return result


def _save_for_backward(
    name: str, ctx: Any, arguments: KernelArguments, backend: str, op_arguments: Any, value: Tensor, auxiliary: Tensor
) -> None:
    ctx.op_name, ctx.backend = name, backend
    if name == "log_softmax":
        ctx.sampling_options = arguments[_TENSOR_FIELD_COUNT:]
        ctx.save_for_backward(*arguments[:_TENSOR_FIELD_COUNT], *op_arguments, value, auxiliary)
    else:
        ctx.save_for_backward(auxiliary)


def _compute_gradients(
    ctx: Any, upstream: Tensor, apply_jacobian: Callable[..., tuple[Tensor, ...]]
) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("the fused kernels have no second derivative (create_graph): pass backend='reference'")
    if ctx.op_name in _VARIANCE_OPS:
        raise RuntimeError(
            f"the mc_{ctx.op_name} kernel has no gradient: detach its result, or pass backend='reference'"
        )
    saved = ctx.saved_tensors
    if ctx.op_name != "log_softmax":
        return apply_jacobian(saved[0], upstream)
    packed = torch.ops.gmmhm.log_softmax_backward(
        *saved[:_TENSOR_FIELD_COUNT], *ctx.sampling_options, ctx.backend, *saved[_TENSOR_FIELD_COUNT:], upstream
    )
    return packed[..., 0], packed[..., 1], packed[..., 2:]


class _EagerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loc: Tensor, diag: Tensor, factors: Tensor, invocation: tuple[Any, ...]) -> Tensor:
        name, arguments, backend, op_arguments = invocation
        value, auxiliary = getattr(load_backend(backend), name)(arguments, *op_arguments)
        _save_for_backward(name, ctx, arguments, backend, op_arguments, value, auxiliary)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_compute_gradients(ctx, upstream, load_backend(ctx.backend).apply_jacobian), None


def _setup_context(name: str, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.other_input_count = len(inputs) - 3
    _save_for_backward(
        name, ctx, KernelArguments(*inputs[:_FIELD_COUNT]), inputs[_FIELD_COUNT], inputs[_FIELD_COUNT + 1 :], *output
    )


def _run_backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_compute_gradients(ctx, upstream, apply_jacobian), *[None] * ctx.other_input_count


def _make_fake_jacobian(loc: Tensor, diag: Tensor, factors: Tensor, *_: Any) -> Tensor:
    return loc.new_empty(*loc.shape, 2 + factors.shape[2])


def _make_fake_log_softmax(loc: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return loc.new_empty(loc.shape), loc.new_empty(loc.shape)


def _make_fake_logits(*args: Any, dims: int = 2) -> tuple[Tensor, Tensor]:
    loc, compute_jacobian = args[0], args[-1]
    return loc.new_empty(loc.shape[:dims]), _make_fake_jacobian(*args) if compute_jacobian else loc.new_empty(0)


def _make_fake_loss(dims: int, *args: Any) -> tuple[Tensor, Tensor]:
    return _make_fake_logits(*args, dims=dims if args[-2] == "none" else 0)


def _make_fake_variance(loc: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return loc.new_empty(loc.shape), loc.new_empty(0)


def _define_op(name: str, op_arguments: str, make_fake: Callable[..., Any], returns: str = "(Tensor, Tensor)") -> None:
    op = f"gmmhm::{name}"
    parameters = f"{_COMMON_SCHEMA}, {op_arguments}" if op_arguments else _COMMON_SCHEMA
    torch.library.define(op, f"({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(op, "default", partial(_run_backend, name))
    torch.library.register_fake(op, make_fake)
    if not name.endswith("_backward"):
        torch.library.register_autograd(op, _run_backward, setup_context=partial(_setup_context, name))


_define_op("log_softmax", "Tensor? active", _make_fake_log_softmax)
_define_op(
    "log_softmax_backward",
    "Tensor? active, Tensor log_probs, Tensor residual, Tensor upstream",
    _make_fake_jacobian,
    returns="Tensor",
)
_define_op(
    "cross_entropy",
    "Tensor target, Tensor? weight, SymInt ignore_index, str reduction, bool compute_jacobian",
    partial(_make_fake_loss, 1),
)
for _name in ("sigmoid_logits", "quadrature_logits"):
    _define_op(_name, "bool compute_jacobian", _make_fake_logits)
for _name in ("binary_cross_entropy", "quadrature_binary_cross_entropy"):
    _define_op(
        _name, "Tensor target, Tensor? weight, str reduction, bool compute_jacobian", partial(_make_fake_loss, 2)
    )
_define_op(
    "joint_binary_cross_entropy",
    "Tensor target, Tensor weight, str reduction, bool compute_jacobian",
    partial(_make_fake_loss, 1),
)
_define_op("joint_cross_entropy", "Tensor masses, str reduction, bool compute_jacobian", partial(_make_fake_loss, 1))
for _name in _VARIANCE_OPS:
    _define_op(_name, "", _make_fake_variance)

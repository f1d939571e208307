"""The C++ Monte Carlo kernels as a `Backend`. Outputs are allocated here and filled by `_C`.

Arguments are passed by position: pybind11 takes about 1 µs per call to match keywords, a tenth of a small call.
"""

import torch
from torch import Tensor

from gmmhm_fast import _C
from gmmhm_fast.backends.interface import KernelArguments


def log_softmax(arguments: KernelArguments, active: Tensor | None) -> tuple[Tensor, Tensor]:
    log_probs, residual = arguments.loc.new_empty(*arguments.loc.shape), arguments.loc.new_empty(*arguments.loc.shape)
    _C.log_softmax(arguments, arguments.get_sobol_directions(), torch.get_num_threads(), active, log_probs, residual)
    return log_probs, residual


def log_softmax_backward(
    arguments: KernelArguments, active: Tensor | None, log_probs: Tensor, residual: Tensor, upstream: Tensor
) -> Tensor:
    jacobian = arguments.allocate_jacobian()
    _C.log_softmax_backward(
        arguments,
        arguments.get_sobol_directions(),
        torch.get_num_threads(),
        active,
        log_probs,
        residual,
        upstream,
        jacobian,
    )
    return jacobian


def cross_entropy(
    arguments: KernelArguments,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    compute_jacobian: bool,
) -> tuple[Tensor, Tensor | None]:
    loss = arguments.loc.new_empty(target.shape if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    _C.cross_entropy(
        arguments,
        arguments.get_sobol_directions(),
        torch.get_num_threads(),
        target,
        weight,
        ignore_index,
        reduction,
        loss,
        jacobian,
    )
    return loss, jacobian


def sigmoid_logits(arguments: KernelArguments, compute_jacobian: bool) -> tuple[Tensor, Tensor | None]:
    logits = arguments.loc.new_empty(*arguments.loc.shape)
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    _C.sigmoid_logits(arguments, arguments.get_sobol_directions(), torch.get_num_threads(), logits, jacobian)
    return logits, jacobian


def binary_cross_entropy(
    arguments: KernelArguments, target: Tensor, weight: Tensor | None, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    loss = arguments.loc.new_empty(target.shape if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    _C.binary_cross_entropy(
        arguments, arguments.get_sobol_directions(), torch.get_num_threads(), target, weight, reduction, loss, jacobian
    )
    return loss, jacobian


def joint_binary_cross_entropy(
    arguments: KernelArguments, target: Tensor, weight: Tensor, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    loss = arguments.loc.new_empty(target.shape[:1] if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    _C.joint_binary_cross_entropy(
        arguments, arguments.get_sobol_directions(), torch.get_num_threads(), target, weight, reduction, loss, jacobian
    )
    return loss, jacobian


def joint_cross_entropy(
    arguments: KernelArguments, masses: Tensor, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    loss = arguments.loc.new_empty(masses.shape[:1] if reduction == "none" else ())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    _C.joint_cross_entropy(
        arguments, arguments.get_sobol_directions(), torch.get_num_threads(), masses, reduction, loss, jacobian
    )
    return loss, jacobian


def softmax_variance(arguments: KernelArguments) -> tuple[Tensor, None]:
    variance = arguments.loc.new_empty(*arguments.loc.shape)
    _C.softmax_variance(arguments, arguments.get_sobol_directions(), torch.get_num_threads(), variance)
    return variance, None


def sigmoid_variance(arguments: KernelArguments) -> tuple[Tensor, None]:
    variance = arguments.loc.new_empty(*arguments.loc.shape)
    _C.sigmoid_variance(arguments, arguments.get_sobol_directions(), torch.get_num_threads(), variance)
    return variance, None


def quadrature_logits(arguments: KernelArguments, compute_jacobian: bool) -> tuple[Tensor, Tensor | None]:
    return quadrature_binary_cross_entropy(arguments, None, None, "none", compute_jacobian)


def quadrature_binary_cross_entropy(
    arguments: KernelArguments, target: Tensor | None, weight: Tensor | None, reduction: str, compute_jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the logits instead of the loss if `target` is None."""
    loc = arguments.loc
    batch_size, class_count = loc.shape
    values = loc.new_empty(batch_size, class_count) if reduction == "none" else loc.new_empty(())
    jacobian = arguments.allocate_jacobian() if compute_jacobian else None
    reduction_scale = 1 / (batch_size * class_count) if reduction == "mean" else 1.0
    _C.run_quadrature(
        loc,
        arguments.diag,
        arguments.factors,
        arguments.temperature,
        target,
        weight,
        reduction_scale,
        values,
        jacobian,
        torch.get_num_threads(),
    )
    return values, jacobian


def apply_jacobian(jacobian: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch_size, class_count, jacobian_width = jacobian.shape
    grad_loc, grad_diag = jacobian.new_empty(batch_size, class_count), jacobian.new_empty(batch_size, class_count)
    grad_factors = jacobian.new_empty(batch_size, class_count, jacobian_width - 2)
    _C.apply_jacobian(jacobian, upstream.contiguous(), grad_loc, grad_diag, grad_factors, torch.get_num_threads())
    return grad_loc, grad_diag, grad_factors


def draw_noise(arguments: KernelArguments, noise: Tensor | None = None) -> None:
    """Generate the noise, and store it in `noise` [B, R + C, S] if given. A lower bound on the ops' run time."""
    _C.draw_noise(arguments, arguments.get_sobol_directions(), torch.get_num_threads(), noise)

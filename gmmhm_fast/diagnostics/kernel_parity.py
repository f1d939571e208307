"""Comparison of a backend with the float64 reference, for the tests, `gmmhm doctor` and the preflight check."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gmmhm_fast import functional, reference

OPS = ("mc_log_softmax", "mc_sigmoid_logits", "mc_cross_entropy", "mc_binary_cross_entropy")
JOINT_OP = "mc_joint_binary_cross_entropy"
JOINT_SOFTMAX_OP = "mc_joint_cross_entropy"
VARIANCE_OPS = ("mc_softmax_variance", "mc_sigmoid_variance")  # the kernels have no gradient for these
ALL_OPS = (*OPS, JOINT_OP, JOINT_SOFTMAX_OP, *VARIANCE_OPS)
TOLERANCE = 1e-4
_ZERO_THRESHOLD = 1e-12  # a smaller expected norm is float64 rounding error, so the absolute error is used


class ParityError(NamedTuple):
    """The relative-norm error of one named result, and its tolerance. A record, not an exception."""

    result: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def make_random_inputs(
    op: str,
    batch_size: int,
    class_count: int,
    rank: int,
    device: str | torch.device = "cpu",
    seed: int = 0,
    position_count: int = 2,
) -> list[Tensor]:
    """loc, diag, factors and, for a loss, a target, at the scales of a trained head.

    Only `JOINT_SOFTMAX_OP` has an axis of size `position_count`.
    """
    generator = torch.Generator().manual_seed(seed)
    shape = (batch_size, position_count, class_count) if op == JOINT_SOFTMAX_OP else (batch_size, class_count)
    inputs = [
        2 * torch.randn(shape, generator=generator),
        torch.rand(shape, generator=generator) + 0.25,
        torch.randn(*shape, rank, generator=generator) / max(rank, 1) ** 0.5,
    ]
    if op in ("mc_cross_entropy", JOINT_SOFTMAX_OP):
        inputs.append(torch.randint(class_count, shape[:-1], generator=generator))
    elif op in ("mc_binary_cross_entropy", JOINT_OP):
        inputs.append(torch.randint(2, (batch_size, class_count), generator=generator).float())
    return [tensor.to(device) for tensor in inputs]


def compute_value_and_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], has_diag: bool = True, **options: Any
) -> list[Tensor]:
    """The value, then the gradients of loc, diag and factors under a fixed, non-uniform upstream gradient.

    Without `has_diag`, `function` receives None for diag, which has no gradient in the result.
    """
    loc, diag, factors = (tensor.detach().requires_grad_() for tensor in inputs[:3])
    value = function(loc, diag if has_diag else None, factors, *inputs[3:], **options)
    leaves = (loc, diag, factors) if has_diag else (loc, factors)
    upstream = torch.arange(value.numel(), dtype=torch.float64).cos().reshape(value.shape).to(value)
    return [value.detach(), *torch.autograd.grad(value, leaves, upstream)]


def compute_op_results(
    module: ModuleType, inputs: list[Tensor], op: str, has_diag: bool = True, **options: Any
) -> list[Tensor]:
    """`compute_value_and_gradients` of `op` in `functional` or `reference`; for a variance, the value alone."""
    if op in VARIANCE_OPS:
        return [getattr(module, op)(inputs[0], inputs[1] if has_diag else None, inputs[2], **options)]
    return compute_value_and_gradients(getattr(module, op), inputs, has_diag, **options)


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖, or the absolute error if `expected` is 0."""
    norm = float(expected.double().norm())
    return float((actual.double() - expected.double()).norm()) / (1 if norm < _ZERO_THRESHOLD else norm)


def compare_op(
    op: str,
    inputs: list[Tensor],
    backend: str,
    seed: int = 0,
    reference_rows: int | None = None,
    has_diag: bool = True,
    **options: Any,
) -> list[ParityError]:
    """Compare an op on `backend` with the float64 reference.

    Args:
        op: One of `ALL_OPS`.
        inputs: loc, diag, factors and, for a loss, the target.
        backend: The backend under test.
        seed: The seed of both runs.
        reference_rows: If given, the backend computes every row and the reference only that many, on the CPU. The op
            must then not reduce over rows.
        has_diag: False passes None instead of diag.
        options: Other keyword arguments of the op.

    Returns:
        The errors of the value and of its gradients. The tolerance is 1e-4 or twice the error of the float32
        reference, whichever is larger.

    Example:
        >>> all(error.ok for error in compare_op(OPS[0], make_random_inputs(OPS[0], 4, 3, 2), "cpu"))
        True
    """

    def compute_results(module: ModuleType, tensors: list[Tensor], **extra_options: Any) -> list[Tensor]:
        return compute_op_results(module, tensors, op, has_diag, seed=seed, **options, **extra_options)

    actual = compute_results(functional, inputs, backend=backend)
    if reference_rows is not None:
        actual, inputs = ([tensor[:reference_rows].cpu() for tensor in tensors] for tensors in (actual, inputs))
    float64_inputs = [tensor.double() for tensor in inputs[:3]] + inputs[3:]
    expected = compute_results(reference, float64_inputs)
    relative_errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    tolerances = [TOLERANCE] * len(relative_errors)
    if not all(error <= TOLERANCE for error in relative_errors):
        eager = compute_results(reference, inputs)
        tolerances = [max(TOLERANCE, 2 * compute_relative_error(*pair)) for pair in zip(eager, expected, strict=True)]
    names = ("value", "loc", "diag", "factors") if has_diag else ("value", "loc", "factors")
    return [ParityError(*row) for row in zip(names[: len(actual)], relative_errors, tolerances, strict=True)]


def make_random_losses(
    loss_count: int, n_groups: int = 1, device: str | torch.device = "cpu", seed: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Skewed clean losses with 30% noisy ones above them, and groups in no order (None for one group)."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(n_groups, (loss_count,), generator=generator)
    normal = torch.randn(loss_count, generator=generator)
    noisy = torch.rand(loss_count, generator=generator) < 0.3
    losses = torch.where(noisy, 2 + 0.6 * normal, (0.6 * normal - 1).exp()) * (1 + groups % 5 / 4)
    return losses.to(device), groups.to(device) if n_groups > 1 else None


def compare_gmm(
    losses: Tensor, groups: Tensor | None, n_groups: int, backend: str, **options: Any
) -> list[ParityError]:
    """The error of each result of `fit_loss_gmm` against float64. A NaN matches a NaN in the reference."""
    actual = functional.fit_loss_gmm(losses, groups, n_groups, backend=backend, **options)
    expected = reference.fit_loss_gmm(losses.double(), groups, n_groups, **options)
    errors = []
    for name, actual_tensor, expected_tensor in zip(expected._fields, actual, expected, strict=True):
        mask = ~(actual_tensor.isnan() & expected_tensor.isnan())
        tolerance = TOLERANCE if expected_tensor.is_floating_point() else 0
        errors.append(ParityError(name, compute_relative_error(actual_tensor[mask], expected_tensor[mask]), tolerance))
    return errors

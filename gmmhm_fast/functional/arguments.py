"""From the arguments of a public Monte Carlo op to a backend's name and its `KernelArguments`."""

import torch
from torch import Tensor

from gmmhm_fast.backends.interface import KernelArguments
from gmmhm_fast.backends.registry import select_backend
from gmmhm_fast.functional import checks
from gmmhm_fast.reference.monte_carlo import SamplingOptions
from gmmhm_fast.reference.noise import make_seed_tensor


def validate_and_select_backend(
    loc: Tensor, diag: Tensor | None, factors: Tensor | None, options: SamplingOptions, estimators: tuple[str, ...]
) -> str:
    """Validate the arguments that the ops share, and return the name of the backend that will run."""
    checks.check_gaussians(loc, diag, factors)
    channel_count = (0 if factors is None else factors.shape[2]) + (0 if diag is None else loc.shape[1])
    checks.check_options(options, estimators, loc, channel_count)
    has_float64 = torch.float64 in (
        loc.dtype,
        None if diag is None else diag.dtype,
        None if factors is None else factors.dtype,
    )
    backend, _ = select_backend(options.backend, loc.device, torch.float64 if has_float64 else torch.float32)
    return backend if loc.shape[0] else "reference"  # the kernels require B ≥ 1


def make_kernel_arguments(
    loc: Tensor, diag: Tensor | None, factors: Tensor | None, options: SamplingOptions
) -> KernelArguments:
    temperature, samples, estimator, shared_noise, seed, row_ids, _, distribution = options
    loc = to_contiguous_float32(loc)
    diag, distribution = (
        (torch.zeros_like(loc), "none") if diag is None else (to_contiguous_float32(diag), distribution)
    )
    factors = loc.new_empty(*loc.shape, 0) if factors is None else to_contiguous_float32(factors)
    if isinstance(temperature, Tensor):
        loc, diag, factors = divide_by_temperature((loc, diag, factors), temperature)
        temperature = 1.0
    seed = loc.new_empty(0, dtype=torch.int64) if estimator == "quadrature" else make_seed_tensor(seed, loc.device)
    row_ids = None if row_ids is None or shared_noise else row_ids.long().contiguous()
    sobol = estimator == "sobol"
    arguments = KernelArguments(
        loc, diag, factors, seed, row_ids, float(temperature), int(samples), sobol, shared_noise, distribution
    )
    if sobol and torch.compiler.is_dynamo_compiling():
        # Cached while tracing, since a compiled function's first call may allocate from a CUDA graph's private pool.
        arguments.get_sobol_directions()
    return arguments


def divide_by_temperature(tensors: tuple[Tensor, ...], temperature: Tensor) -> list[Tensor]:
    """Divide the tensors by τ. u / τ is linear in them, so autograd derives ∂/∂τ from their gradients.

    τ's gradient flows through a term of value 0 that excludes non-finite elements. Otherwise a class at -inf or
    a NaN in a skipped row, whose own gradients are 0, would make it NaN.
    """
    scale = temperature.reshape(()).float().reciprocal()
    zero = scale - scale.detach()
    return [torch.addcmul(x * scale.detach(), x.detach().nan_to_num(0, 0, 0), zero) for x in tensors]


def to_contiguous_float32(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def is_differentiable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad

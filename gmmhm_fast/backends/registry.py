"""The registry of kernel backends. Importing it imports neither torch nor any backend.

To add a backend, write one module and list it in `BACKENDS`. A "monte_carlo" module implements `interface.Backend`; a
"gmm" module has a `fit_loss_gmm` with the signature of the one in `gmm_cpu`.
"""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from gmmhm_fast.utils.validation import check_choice

if TYPE_CHECKING:
    import torch

HAS_TRITON = find_spec("triton") is not None


class BackendSpec(NamedTuple):
    """Where a backend is implemented, and when it can run.

    Attributes:
        module: The module's import path. It is imported on first use.
        device_type: The type of device for which "auto" selects the backend.
        get_unavailable_reason: Maps a device type to "cause: remedy" if the backend cannot run there, else to None.
        accepts_any_device: Whether the backend, if requested by name, also takes tensors of other device types.
    """

    module: str
    device_type: str
    get_unavailable_reason: Callable[[str], str | None] = lambda device_type: None
    accepts_any_device: Callable[[], bool] = lambda: False


def is_rocm() -> bool:
    """Whether torch's "cuda" devices are AMD GPUs, on which the Triton and CUDA kernels do not run."""
    import torch

    return torch.version.hip is not None


def _is_triton_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _get_triton_unavailable_reason(device_type: str) -> str | None:
    if device_type == "cuda" and is_rocm():  # the kernels contain NVIDIA assembly
        return "needs an NVIDIA GPU: on ROCm, pass backend='auto' or 'reference'"
    if not HAS_TRITON:  # an error for "auto" too, because the reference would be far slower
        raise ImportError("the GPU kernels need Triton: run `pip install triton`, or pass backend='reference'")
    return None


def _get_cuda_unavailable_reason(device_type: str) -> str | None:
    from gmmhm_fast import _C  # after torch, so that it links to torch's OpenMP runtime

    if is_rocm():
        return "needs an NVIDIA GPU: on ROCm, pass backend='auto' or 'cpu'"
    return None if _C.has_cuda else "was not built: reinstall with nvcc 12 or later, or pass backend='cpu'"


# By op family and name. "auto" selects the first available backend for the device type, or else the family's fallback.
BACKENDS = {
    "monte_carlo": {
        "cpu": BackendSpec("gmmhm_fast.backends.cpu", "cpu"),
        "triton": BackendSpec(
            "gmmhm_fast.backends.triton", "cuda", _get_triton_unavailable_reason, _is_triton_interpreted
        ),
    },
    "gmm": {
        "cpu": BackendSpec("gmmhm_fast.backends.gmm_cpu", "cpu", accepts_any_device=lambda: True),
        "cuda": BackendSpec("gmmhm_fast.backends.gmm_cuda", "cuda", _get_cuda_unavailable_reason),
    },
}
_FALLBACKS = {"monte_carlo": "reference", "gmm": "cpu"}


def list_backend_names(family: str = "monte_carlo") -> tuple[str, ...]:
    """The valid values of `backend` for an op family, "monte_carlo" or "gmm".

    Example:
        >>> list_backend_names("gmm")
        ('auto', 'cpu', 'cuda', 'reference')
    """
    return ("auto", *BACKENDS[family], "reference")


def select_backend(
    backend: str, device: "torch.device", dtype: "torch.dtype | None" = None, family: str = "monte_carlo"
) -> tuple[str, str]:
    """Resolve a `backend` argument. A backend requested by name is returned or raises; it never falls back.

    Args:
        backend: One of `list_backend_names(family)`.
        device: The inputs' device.
        dtype: The inputs' dtype. Only the reference computes in float64.
        family: "monte_carlo" or "gmm".

    Returns:
        The name of the backend that will run, and the reason.

    Example:
        >>> select_backend("auto", torch.device("cpu"))
        ('cpu', 'the inputs are CPU tensors')
    """
    import torch

    specs, device_type = BACKENDS[family], device.type
    if backend != "auto":
        check_choice("backend", backend, list_backend_names(family))
        if backend != "reference":
            spec = specs[backend]
            if dtype == torch.float64:
                raise TypeError(f"backend={backend!r} computes in float32: pass float32 or backend='reference'")
            if device_type != spec.device_type and not spec.accepts_any_device():
                expected = spec.device_type.upper()
                raise ValueError(f"backend={backend!r} needs {expected} tensors, but the inputs are on {device}")
            if unavailable := spec.get_unavailable_reason(device_type):
                raise ValueError(f"backend={backend!r} {unavailable}")
        return backend, "it was requested by name"
    if dtype == torch.float64:
        return "reference", "the kernels compute in float32, and the inputs are float64"
    reason = None
    for name, spec in specs.items():
        if spec.device_type == device_type:
            if not (unavailable := spec.get_unavailable_reason(device_type)):
                return name, f"the inputs are {device_type.upper()} tensors"
            reason = f"backend={name!r} {unavailable.partition(':')[0]}"
    return _FALLBACKS[family], reason or f"there is no kernel for {device_type} tensors"


@functools.cache
def load_backend(name: str, family: str = "monte_carlo") -> Any:
    """Import and return the module of the registered backend `name`."""
    return import_module(BACKENDS[family][name].module)

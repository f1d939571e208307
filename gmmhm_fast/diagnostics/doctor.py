"""`gmmhm doctor`: the installed versions, the selected kernels, and their parity with the reference on this machine."""

import platform
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import torch

from gmmhm_fast import _C, __version__
from gmmhm_fast.backends.registry import select_backend
from gmmhm_fast.diagnostics.kernel_parity import (
    ALL_OPS,
    JOINT_OP,
    ParityError,
    compare_gmm,
    compare_op,
    make_random_inputs,
    make_random_losses,
)
from gmmhm_fast.diagnostics.loader_parity import compare_loader, list_available_loaders

_PACKAGES = ("torch", "torchvision", "triton", "timm", "pydicom", "onnxruntime")
# (B, C, R) and options of `compare_op`. On a GPU the three class counts run the three kernel designs, and the last case
# runs the loop over the rank.
_CASES: tuple[tuple[tuple[int, int, int], dict[str, Any]], ...] = (
    ((4, 3, 2), {"estimator": "mc"}),
    ((4, 3, 2), {"estimator": "sobol"}),
    ((3, 100, 6), {"estimator": "mc"}),
    ((2, 300, 15), {"estimator": "mc"}),
    ((4, 3, 2), {"estimator": "mc", "distribution": "gumbel"}),
    ((4, 3, 2), {"estimator": "sobol", "distribution": "logistic"}),
    ((2, 20, 70), {"estimator": "mc", "has_diag": False}),
)
_SAMPLES = 501


class ReportLine(NamedTuple):
    text: str
    ok: bool = True


def run_diagnostics() -> Iterator[ReportLine]:
    """Yield the report line by line, since a GPU compiles its kernels during the checks."""
    devices = [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]
    yield ReportLine(f"gmmhm-fast {__version__} on Python {platform.python_version()}")
    yield ReportLine(", ".join(map(_format_version, _PACKAGES)))
    yield ReportLine(
        f"Extension: {', '.join(_C.list_instruction_sets())}; CUDA {'built' if _C.has_cuda else 'not built'}"
    )
    try:
        import_module("timm")
    except Exception as error:  # unlike `_C`, the torchvision that timm imports is built for one release of torch
        remedy = f"install the torchvision that was built for torch {torch.__version__}"
        yield ReportLine(
            f"  FAILED  timm does not import, so only the library works: {remedy} ({_format_exception(error)})",
            ok=False,
        )
    for device in devices:
        yield ReportLine("")
        yield from _check_device(device)
    yield ReportLine("")
    yield ReportLine("Loaders, in levels of 0..255:")
    for loader in list_available_loaders():
        yield _run_check(loader, partial(compare_loader, loader))


def _format_version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} not installed"


def _check_device(device: torch.device) -> Iterator[ReportLine]:
    if device.type == "cpu":
        yield ReportLine(f"cpu: {platform.machine()}, {torch.get_num_threads()} threads, {_C.get_instruction_set()}")
    else:
        major, minor = torch.cuda.get_device_capability(device)
        yield ReportLine(
            f"{device}: {torch.cuda.get_device_name(device)}, sm_{major}{minor}, CUDA {torch.version.cuda}"
        )
    try:
        backend, reason = select_backend("auto", device)
    except ImportError as error:
        yield ReportLine(f"  FAILED  Monte Carlo ops: {error}", ok=False)
    else:
        for op in ALL_OPS:
            yield _run_check(f"{op} uses {backend}, as {reason}", partial(_compare_op, op, device, backend))
    backend, reason = select_backend("auto", device, family="gmm")
    losses, groups = make_random_losses(20_000, 3, device)
    yield _run_check(f"fit_loss_gmm uses {backend}, as {reason}", partial(compare_gmm, losses, groups, 3, backend))


def _compare_op(op: str, device: torch.device, backend: str) -> Iterator[ParityError]:
    has_quadrature = op in ("mc_sigmoid_logits", "mc_binary_cross_entropy")
    cases = [*_CASES, *([((4, 14, 4), {"estimator": "quadrature"})] if has_quadrature else [])]
    if op == JOINT_OP:  # on a GPU, so many labels take two passes
        cases.append(((1, 1100, 2), {"estimator": "sobol", "has_diag": False}))
    for shape, options in cases:
        description = ", ".join(
            value if isinstance(value, str) else f"{name}={value}" for name, value in options.items()
        )
        for parity in compare_op(op, make_random_inputs(op, *shape, device), backend, samples=_SAMPLES, **options):
            yield parity._replace(result=f"{parity.result} at C = {shape[1]}, {description}")


def _run_check(subject: str, check: Callable[[], Iterable[ParityError]]) -> ReportLine:
    try:
        results = list(check())
    except Exception as error:  # a kernel that does not compile or launch here is reported as a failure
        return ReportLine(f"  FAILED  {subject}: {_format_exception(error)}", ok=False)
    for parity in results:
        if not parity.ok:
            return ReportLine(
                f"  FAILED  {subject}: {parity.result} has error {parity.error:.1e}, over {parity.tolerance:.1e}",
                False,
            )
    return ReportLine(f"  ok      {subject} (largest error {max(parity.error for parity in results):.1e})")


def _format_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"

from typing import NamedTuple

import pytest

from gmmhm_fast import _C
from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics import kernel_parity


class BackendRunner(NamedTuple):
    """An EM backend and its device. The methods take and return CPU tensors."""

    backend: str
    device: str

    def fit(self, losses, groups=None, n_groups=1, **options):
        fit = GF.fit_loss_gmm(
            *self._move_to_device(losses, groups), n_groups, backend=self.backend, **self._move_init_to_device(options)
        )
        return GF.LossGMM(*[tensor.cpu() for tensor in fit])

    def check(self, losses, groups=None, n_groups=1, **options):
        """Assert that every output matches the float64 reference."""
        parity_errors = kernel_parity.compare_gmm(
            *self._move_to_device(losses, groups), n_groups, self.backend, **self._move_init_to_device(options)
        )
        assert [parity_error for parity_error in parity_errors if not parity_error.ok] == []

    def _move_to_device(self, *tensors):
        return [None if tensor is None else tensor.to(self.device) for tensor in tensors]

    def _move_init_to_device(self, options):
        return options | {"init": self._move_to_device(*options["init"])} if "init" in options else options


KERNELS = [*_C.list_instruction_sets(), pytest.param("cuda", marks=pytest.mark.gpu)]


def _select_backend(name):
    if name in ("cuda", "reference"):
        yield BackendRunner(name, "cuda" if name == "cuda" else "cpu")
        return
    previous_name = _C.get_instruction_set()
    _C.select_instruction_set(name)
    yield BackendRunner("cpu", "cpu")
    _C.select_instruction_set(previous_name)


@pytest.fixture(params=KERNELS)
def kernel(request):
    yield from _select_backend(request.param)


@pytest.fixture(params=["reference", *KERNELS])
def backend(request):
    """Each kernel, and the reference implementation."""
    yield from _select_backend(request.param)

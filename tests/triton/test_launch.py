"""The host path of a launch on a GPU, with the compiled kernel and the driver mocked."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
from gmmhm_fast.backends.triton import launch, merge

POINTER_NAMES = ("jacobian_ptr", "upstream_ptr", "grad_loc_ptr", "grad_diag_ptr", "grad_factors_ptr")
TENSORS = {name: torch.empty(1) for name in POINTER_NAMES}
ARGUMENTS = {"BLOCK_ELEMENTS": 64, "class_stride": 0, "row_stride": 1, "K": 4, "C": 3, "B": 2, **TENSORS}
STREAM = 1234


@pytest.fixture
def kernel(monkeypatch):
    driver = mock.Mock(**{"active.get_current_stream.return_value": STREAM})
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch.triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # the device index of a CPU tensor
    kernel = launch.Kernel(merge.apply_jacobian_kernel)
    kernel.compile_for = mock.MagicMock()
    return kernel


def test_launch_passes_named_arguments_in_signature_order(kernel):
    kernel(7, ARGUMENTS, 4)
    get_runner = kernel.compile_for.return_value.__getitem__
    get_runner.assert_called_once_with((7, 1, 1))
    pointers = [tensor.data_ptr() for tensor in TENSORS.values()]
    get_runner.return_value.assert_called_once_with(*pointers, 2, 3, 4, 1, 0, 64, stream=STREAM)


@pytest.mark.parametrize(("changes", "compilation_count"), [({"row_stride": 5}, 1), ({"BLOCK_ELEMENTS": 32}, 2)])
def test_only_a_new_constant_recompiles(kernel, changes, compilation_count):
    kernel(7, ARGUMENTS, 4)
    kernel(9, ARGUMENTS | changes, 4)
    assert kernel.compile_for.call_count == compilation_count


def test_launch_names_a_missing_or_unexpected_argument(kernel):
    with pytest.raises(KeyError, match="row_stride"):
        kernel(7, {name: value for name, value in ARGUMENTS.items() if name != "row_stride"}, 4)
    with pytest.raises(TypeError, match="column_stride"):
        kernel(7, ARGUMENTS | {"column_stride": 1}, 4)

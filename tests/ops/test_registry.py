"""Backend selection, and the registration of a new backend."""

import subprocess
import sys

import pytest
import torch

from gmmhm_fast import functional as GF
from gmmhm_fast.backends import registry
from gmmhm_fast.diagnostics.kernel_parity import compare_gmm, compare_op, make_random_inputs, make_random_losses

# A backend that delegates to an existing one and records the names of the functions that are looked up.
BACKEND_SOURCE = """
from gmmhm_fast.backends import {delegate} as delegate

calls = []

def __getattr__(name):
    function = getattr(delegate, name)
    calls.append(name)
    return function
"""


@pytest.fixture
def register_backend(tmp_path, monkeypatch):
    def register(family, delegate, device_type):
        (tmp_path / "example_backend.py").write_text(BACKEND_SOURCE.format(delegate=delegate))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(registry.BACKENDS[family], "example", registry.BackendSpec("example_backend", device_type))

    yield register
    sys.modules.pop("example_backend", None)
    registry.load_backend.cache_clear()


def test_new_monte_carlo_backend_needs_one_file_and_one_registry_entry(register_backend):
    register_backend("monte_carlo", "cpu", "cpu")
    assert registry.list_backend_names() == ("auto", "cpu", "triton", "example", "reference")
    errors = compare_op("mc_cross_entropy", make_random_inputs("mc_cross_entropy", 2, 3, 2), "example", samples=9)
    assert [error.ok for error in errors] == [True] * 4
    assert {"cross_entropy", "apply_jacobian"} <= set(registry.load_backend("example").calls)


def test_new_gmm_backend_needs_one_file_and_one_registry_entry(register_backend):
    register_backend("gmm", "gmm_cpu", "cpu")
    assert all(error.ok for error in compare_gmm(*make_random_losses(200), 1, "example"))
    assert "fit_loss_gmm" in registry.load_backend("example", "gmm").calls


def test_auto_selects_a_new_backend_for_its_device_type(register_backend):
    device = torch.device("mps")
    assert registry.select_backend("auto", device) == ("reference", "there is no kernel for mps tensors")
    register_backend("monte_carlo", "cpu", "mps")
    assert registry.select_backend("auto", device)[0] == "example"
    with pytest.raises(ValueError, match="backend='example' needs MPS tensors, but the inputs are on cpu"):
        GF.mc_log_softmax(torch.zeros(1, 2), torch.ones(1, 2), backend="example")


def test_auto_raises_on_cuda_without_triton(monkeypatch):
    monkeypatch.setattr(registry, "HAS_TRITON", False)
    with pytest.raises(ImportError, match="pip install triton"):
        registry.select_backend("auto", torch.device("cuda"))


def test_backend_names_and_check_choice_do_not_import_torch():
    code = (
        "import sys; from gmmhm_fast.backends.registry import list_backend_names;"
        "from gmmhm_fast.utils.validation import check_choice;"
        "check_choice('backend', 'cpu', list_backend_names()); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"

import os
from pathlib import Path

import pytest
import torch

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Without a GPU, backend="triton" runs the same kernels in Triton's interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import onnxruntime themselves


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    """The directory of public data and oracles beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def _use_private_cache(tmp_path_factory):
    """No test, and no process that a test starts, touches the user's cache directory."""
    os.environ["GMMHM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


# These import tests.support on first use: it loads the trainer, which the kernels' tests do not need.
@pytest.fixture
def short_audit_fit(monkeypatch):
    """Applies `shorten_audit_fit` to the test's own runs. Fixtures of a wider scope are set up before it."""
    from tests.support import shorten_audit_fit

    shorten_audit_fit(monkeypatch)


@pytest.fixture(scope="session")
def class_directories(tmp_path_factory):
    from tests.support import write_class_directories

    return write_class_directories(tmp_path_factory.mktemp("class_directories"))


@pytest.fixture(scope="session")
def findings_csv(tmp_path_factory):
    from tests.support import write_findings_csv

    return write_findings_csv(tmp_path_factory.mktemp("findings"))


@pytest.fixture(scope="session")
def finished_trainer(class_directories, tmp_path_factory):
    """The trainer of an uninterrupted run with the tiny settings. Tests must not modify its directory."""
    from tests.support import create_tiny_config, run_training

    return run_training(create_tiny_config(class_directories), tmp_path_factory.mktemp("finished"))


@pytest.fixture(scope="session")
def int8_trainer(class_directories, tmp_path_factory):
    """As `finished_trainer`, on a frozen ResNet-18 in int8."""
    from tests.support import create_tiny_config, run_training

    config = create_tiny_config(class_directories, backbone="resnet18", freeze_backbone=True, precision="int8")
    return run_training(config, tmp_path_factory.mktemp("int8"))

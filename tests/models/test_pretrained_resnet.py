"""Frozen runs that read a ResNet's weights from the hub's cache, without timm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from gmmhm_fast import Trainer
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.models.backbones import timm_models
from gmmhm_fast.models.int8 import selection
from gmmhm_fast.models.resnet_layers import TORCHVISION_RESNETS, TORCHVISION_TAG, is_plain_resnet
from tests.support import create_tiny_config


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    return timm.create_model("resnet18").state_dict()


@pytest.fixture
def weights_path(weights, hub_cache):
    repository = hub_cache / "models--timm--resnet18.tv_in1k"
    for directory in ("refs", "snapshots/abc"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    save_file(weights, path := repository / "snapshots/abc/model.safetensors")
    return path


def create_network(data, directory, **settings):
    defaults = {"backbone": "resnet18", "weights": "pretrained", "freeze_backbone": True, "teacher": False}
    return Trainer(create_tiny_config(data, **defaults | {"precision": "int8"} | settings), directory).network


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_names_and_normalization_agree_with_timm():
    names = set(filter(is_plain_resnet, timm.list_pretrained(f"*.{TORCHVISION_TAG}")))
    assert names == {f"{name}.{TORCHVISION_TAG}" for name in TORCHVISION_RESNETS}
    for name in names:
        source = timm.get_pretrained_cfg(name)
        assert (source.hf_hub_id, source.hf_hub_filename) == (f"timm/{name}", None)
        assert Preprocessing(mean=source.mean, std=source.std) == Preprocessing()


def test_network_is_the_same_after_a_download(class_directories, tmp_path, weights_path, monkeypatch):
    expected = create_network(class_directories, tmp_path)
    downloaded_path = weights_path.rename(tmp_path / "downloaded.safetensors")
    monkeypatch.setattr(timm_models, "_find_cached_weights", lambda _: {"file": str(downloaded_path)})
    monkeypatch.setenv("GMMHM_CACHE", str(tmp_path / "cache"))
    assert_same_weights(create_network(class_directories, tmp_path), expected)


@pytest.mark.usefixtures("weights_path")
def test_inaccurate_int8_gives_the_float32_network(class_directories, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MIN_PIXEL_COUNT", 0)
    monkeypatch.setattr(selection, "MIN_CORRELATION", 1.1)
    monkeypatch.setattr(selection, "has_integer_kernels", lambda: True)
    actual, expected = (create_network(class_directories, tmp_path, precision=name) for name in ("auto", "fp32"))
    assert_same_weights(actual, expected)


def test_damaged_weights_are_named(class_directories, tmp_path, weights_path):
    weights_path.write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"cannot read the weights in .*model\.safetensors"):
        create_network(class_directories, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="t-SNE has a worker process only on Linux")
@pytest.mark.usefixtures("weights_path")
def test_audit_command_imports_no_slow_library(class_directories, tmp_path, hub_cache):
    script = """import atexit, sys
from gmmhm_fast.cli import main
atexit.register(lambda: print(sorted(sys.modules.keys() & {"torch", "torch._dynamo", "timm", "sklearn", "sympy"})))
main(sys.argv[1:])"""
    options = [
        "--precision",
        "int8",
        "--image-size",
        "16",
        "--epochs",
        "1",
        "--device",
        "cpu",
        "--out",
        tmp_path / "run",
    ]
    command = [sys.executable, "-c", script, "audit", class_directories, *options]
    environment = os.environ | {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "['torch']"
    assert "t-SNE" in (tmp_path / "run/report.html").read_text("utf-8")

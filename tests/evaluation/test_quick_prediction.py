"""`gmmhm predict` on ONNX Runtime and NumPy, against `Run`."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from gmmhm_fast import load_run
from gmmhm_fast.artifacts.files import read_tensors, write_tensors
from gmmhm_fast.evaluation import quick_prediction
from gmmhm_fast.evaluation.quick_prediction import write_quick_predictions
from tests.support import ROOT, create_tiny_config, run_training

pytest.importorskip("onnxruntime", reason="needs onnxruntime, which has no Python 3.15 build")


@pytest.fixture(scope="module")
def images(class_directories, tmp_path_factory):
    """Images like the training data, a larger gray one, and an outlier."""
    directory = tmp_path_factory.mktemp("new_images")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 90), dtype=np.uint8)).save(directory / "gray.png")
    Image.new("RGB", (20, 20), (114, 116, 104)).save(directory / "blank.png")
    return [class_directories / "test" / "red", directory]


def assert_matches_run(run, images, directory):
    """The outlier threshold is lowered to the median of the training images, so that some images are on each side."""
    tensors, header = read_tensors(run / "model.safetensors")
    tensors["feature_summary.calibration"][1] = tensors["feature_summary.calibration"][0] + 1e-3
    write_tensors(directory / "model.safetensors", tensors, header)
    assert write_quick_predictions(directory, images, directory / "quick.csv") == 12
    load_run(directory, "cpu").write_predictions(directory / "expected.csv", *images)
    actual, expected = (pd.read_csv(directory / name) for name in ("quick.csv", "expected.csv"))
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-4)
    assert set(expected.outlier) == {0, 1}


def test_int8_run_matches(int8_trainer, images, tmp_path):
    assert int8_trainer.network.probe is not None
    assert_matches_run(int8_trainer.session.directory.path, images, tmp_path)


@pytest.mark.parametrize(("data", "freeze_backbone"), [("class_directories", False), ("findings_csv", True)])
def test_float_run_matches(request, images, tmp_path, data, freeze_backbone):
    torch.manual_seed(0)  # timm's default zeroes each block's last normalization, which would hide its layers
    save_file(timm.create_model("resnet18", zero_init_last=False).state_dict(), tmp_path / "weights.safetensors")
    settings = {"backbone": "resnet18", "weights": tmp_path / "weights.safetensors", "freeze_backbone": freeze_backbone}
    config = create_tiny_config(request.getfixturevalue(data), epochs=1, image_size=16, batch_size=64, **settings)
    run_training(config, tmp_path / "run")
    assert_matches_run(tmp_path / "run", images, tmp_path)


def test_other_runs_and_many_images_are_left_to_run(finished_trainer, int8_trainer, images, tmp_path, monkeypatch):
    run, output_path = int8_trainer.session.directory.path, tmp_path / "predictions.csv"
    assert write_quick_predictions(finished_trainer.session.directory.path, images, output_path) is None
    assert write_quick_predictions(run, [int8_trainer.config.data], output_path) is None
    monkeypatch.setattr(quick_prediction, "find_spec", lambda _: None)
    assert write_quick_predictions(run, images, output_path) is None
    assert not output_path.exists()


def test_labels_are_not_overwritten(int8_trainer, images, tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\n")
    with pytest.raises(FileExistsError, match="does not hold predictions"):
        write_quick_predictions(int8_trainer.session.directory.path, images, tmp_path / "labels.csv")


def test_incomplete_model_file_is_named(int8_trainer, images, tmp_path):
    tensors, header = read_tensors(int8_trainer.session.directory.path / "model.safetensors")
    del tensors["neck.mean"]
    write_tensors(tmp_path / "model.safetensors", tensors, header)
    with pytest.raises(ValueError, match=r"model\.safetensors does not hold the model that it describes: 'neck\.mean'"):
        write_quick_predictions(tmp_path, images, tmp_path / "predictions.csv")


def test_command_imports_no_torch_and_turns_off_telemetry(int8_trainer, images, tmp_path):
    script = """import atexit, os, sys
from gmmhm_fast.cli import main
class TelemetryCheck:
    def find_spec(self, name, *_):
        assert name != "onnxruntime" or "onnx" not in sys.modules or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.meta_path.insert(0, TelemetryCheck())
atexit.register(lambda: print(sorted(sys.modules.keys() & {"torch", "pandas", "onnxruntime"})))
main(sys.argv[1:])"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    arguments = ["predict", int8_trainer.session.directory.path, images[0], "--out", tmp_path / "predictions.csv"]
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "['onnxruntime']"


def test_int8_run_exports(int8_trainer, tmp_path):
    pytest.importorskip("onnxscript")
    path = load_run(int8_trainer.session.directory.path, "cpu").export(tmp_path / "model.onnx")  # it checks the result
    assert path.stat().st_size > 10**7

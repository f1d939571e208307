"""Two real processes under torchrun, over gloo."""

import json
import subprocess
import sys

import pytest
import torch

from gmmhm_fast import Trainer
from tests.support import (
    ROOT,
    create_tiny_config,
    get_losses,
    interrupt_before_epoch,
    read_audit,
    read_checkpoint,
    run_torchrun,
    run_training,
)


@pytest.fixture(autouse=True)
def _use_one_thread():
    """Match torchrun's workers, which have one thread each: the thread count changes the order of float32 sums."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def assert_matches_single_process(run, single_process):
    state, header = read_checkpoint(run)
    torch.testing.assert_close(
        state, read_checkpoint(single_process.session.directory.path)[0], rtol=1e-3, atol=1e-4, equal_nan=True
    )
    assert [record["loss"] for record in header["curves"]] == pytest.approx(get_losses(single_process), rel=1e-5)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["processes"] == 2
    scores = [
        read_audit(directory).set_index(["image", "finding"]).score.to_dict()
        for directory in (run, single_process.session.directory.path)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3, abs=1e-3)
    for split in ("val", "test"):
        assert metrics[split]["images"] == single_process.metrics[split]["images"]
        assert metrics[split]["loss"] == pytest.approx(single_process.metrics[split]["loss"], rel=1e-4)


def test_two_processes_match_single_process(class_directories, tmp_path):
    """ConvNeXt has no batch normalisation. An odd batch, and a last one of one, leave the ranks unequal."""
    config = create_tiny_config(
        class_directories, backbone="test_convnext", learning_rate=0.002, batch_size=5, val_fraction=0.14, teacher=True
    )
    single_process = run_training(config, tmp_path / "one")
    assert (
        len(single_process.session.manifest.rows("train")) % 5 == 1
    )  # so the second rank ends each epoch without any row
    assert all(record["flagged"] for record in single_process.curves)
    (tmp_path / "settings.yaml").write_text(config.to_yaml())
    output = run_torchrun(2, "train", "--config", tmp_path / "settings.yaml", "--out", tmp_path / "two")
    assert output.count("epoch 3/3") == output.count("Selected epoch") == 1
    assert_matches_single_process(tmp_path / "two", single_process)


def test_two_processes_resume_frozen_single_process_run(findings_csv, tmp_path, monkeypatch):
    config = create_tiny_config(findings_csv, freeze_backbone=True, learning_rate=0.005, batch_size=15)
    single_process = run_training(config, tmp_path / "one")
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "two"), 2).fit()
    monkeypatch.setenv("GMMHM_CACHE", str(tmp_path / "cache"))  # so that the two share the embedding too
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as torchrun sets it
    launcher = [sys.executable, "-m", "tests.training.forked_torchrun", "2"]
    command = [*launcher, "train", "--out", tmp_path / "two", "--resume"]
    assert "Resuming after epoch 1" in subprocess.check_output(command, cwd=ROOT, text=True, timeout=100)
    assert_matches_single_process(tmp_path / "two", single_process)

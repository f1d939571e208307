"""Resuming interrupted runs, and the conditions that prevent it."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from gmmhm_fast import Trainer
from gmmhm_fast.training import builder
from tests.support import (
    ROOT,
    assert_same_run,
    create_tiny_config,
    interrupt_before_epoch,
    read_checkpoint,
    run_training,
    shorten_audit_fit,
    write_class_directories,
    write_image,
)

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def train_with_short_audit_fit(config, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        shorten_audit_fit(monkeypatch)
        return run_training(config, tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture(scope="module")
def finished_trainer(class_directories, tmp_path_factory):
    """As the session's fixture, with the same audit as this module's runs."""
    return train_with_short_audit_fit(create_tiny_config(class_directories), tmp_path_factory)


@pytest.fixture(scope="module")
def long_trainer(class_directories, tmp_path_factory):
    """An uninterrupted run that is long enough for a signal to arrive before its end."""
    return train_with_short_audit_fit(create_tiny_config(class_directories, epochs=8), tmp_path_factory)


def interrupt_run(config, out, epoch=2):
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, out), epoch).fit()
    return out


@pytest.mark.parametrize("is_exhaustive", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_resume_after_kill_at_any_write_is_bit_identical(finished_trainer, tmp_path, monkeypatch, is_exhaustive):
    """Simulate a kill at each write: copy the directory, with the temporary file truncated.

    Every copy is opened. Unless `is_exhaustive`, only the first and the last copy of each epoch train to the end.
    """
    counter, original_fsync = itertools.count(), os.fsync

    def copy_then_sync(descriptor):
        if any((tmp_path / "run").glob(".*.partial")):
            snapshot = shutil.copytree(tmp_path / "run", tmp_path / f"snapshot{next(counter)}")
            for file in snapshot.glob(".*.partial/*"):
                os.truncate(file, file.stat().st_size // 2)
        original_fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_then_sync)
        run_training(finished_trainer.config, tmp_path / "run")
    snapshots = [tmp_path / f"snapshot{index}" for index in range(next(counter))]
    start_epochs = [len(Trainer(finished_trainer.config, snapshot, resume=True).curves) for snapshot in snapshots]
    for index, epoch in enumerate(start_epochs):
        if not is_exhaustive and epoch in start_epochs[:index] and epoch in start_epochs[index + 1 :]:
            continue
        trainer = Trainer(finished_trainer.config, snapshots[index], resume=True)
        trainer.fit()
        assert_same_run(trainer.session.directory.path, finished_trainer.session.directory.path)
        assert not list(trainer.session.directory.path.glob(".*.partial"))
    assert start_epochs == sorted(start_epochs)
    assert set(start_epochs) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)], ids=["kill", "term"]
)
def test_signal_loses_at_most_current_epoch(long_trainer, tmp_path, signal_number, exit_code):
    config = long_trainer.config
    (tmp_path / "settings.yaml").write_text(config.to_yaml())
    command = [sys.executable, "-m", "gmmhm_fast", "train", "--config", tmp_path / "settings.yaml"]
    threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--out", tmp_path / "run"], cwd=ROOT, env=threads, **pipes) as process:
        next(line for line in process.stdout if line.startswith("epoch 2/8"))
        process.send_signal(signal_number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == exit_code
    assert "Traceback" not in errors
    assert ("--resume" in errors) == (signal_number == signal.SIGTERM)
    resumed = Trainer(config, tmp_path / "run", resume=True)
    assert 2 <= len(resumed.curves) < 8
    resumed.fit()
    assert_same_run(tmp_path / "run", long_trainer.session.directory.path)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "learning_rate": 1e-3, "precision": "bf16", "image_size": 8},
        {"precision": "fp16", "image_size": 8, "method": "hm"},
        {"freeze_backbone": True},
        {"backbone": "test_efficientnet", "preset": "paper"},
    ],
    ids=["adamw", "fp16", "frozen", "paper"],
)
def test_resume_restores_optimizer_scaler_and_tracker_state(findings_csv, tmp_path, settings):
    config = create_tiny_config(findings_csv, epochs=2, **settings)
    run_training(config, interrupt_run(config, tmp_path / "interrupted"), resume=True)
    assert_same_run(tmp_path / "interrupted", run_training(config, tmp_path / "whole").session.directory.path)


@pytest.mark.parametrize(("first", "second"), [("fp16", "fp32"), ("fp32", "fp16")])
def test_resume_accepts_different_auto_precision(class_directories, tmp_path, monkeypatch, first, second):
    config = create_tiny_config(class_directories, precision="auto", image_size=8, epochs=2)
    monkeypatch.setattr(builder, "resolve_precision", lambda *_: first)
    interrupt_run(config, tmp_path)
    monkeypatch.setattr(builder, "resolve_precision", lambda *_: second)
    assert run_training(config, tmp_path, resume=True).metrics["precision"] == second


def test_full_disk_keeps_last_checkpoint(finished_trainer, tmp_path):
    """A limit on the size of files makes the real write fail partway."""
    trainer = Trainer(finished_trainer.config, interrupt_run(finished_trainer.config, tmp_path), resume=True)
    before, limits = ((tmp_path / "checkpoint.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE))
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) * 3 // 4, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write .*checkpoint.safetensors: .*{os.strerror(errno.EFBIG)}"):
            trainer.fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before
    run_training(finished_trainer.config, tmp_path, resume=True)
    assert_same_run(tmp_path, finished_trainer.session.directory.path)


@pytest.mark.parametrize("poisoned", ["backbone.conv1.0.weight", "backbone.bn1.running_var"])
def test_nan_stops_run_and_keeps_last_checkpoint(finished_trainer, tmp_path, poisoned):
    trainer = Trainer(finished_trainer.config, interrupt_run(finished_trainer.config, tmp_path), resume=True)
    trainer.step.start_epoch, start = lambda epoch: (start(epoch), fill_with_nan()), trainer.step.start_epoch

    def fill_with_nan():
        trainer.network.state_dict()[poisoned].fill_(torch.nan)

    with pytest.raises(FloatingPointError, match=r"in epoch 2: .* NaN .* checkpoint of epoch 1 is kept"):
        trainer.fit()
    assert len(read_checkpoint(tmp_path)[1]["curves"]) == 1
    run_training(finished_trainer.config, tmp_path, resume=True)
    assert_same_run(tmp_path, finished_trainer.session.directory.path)


@pytest.mark.parametrize("epoch", [1, 2])
def test_resume_names_changed_settings(finished_trainer, tmp_path, epoch):
    interrupt_run(finished_trainer.config, tmp_path, epoch)
    with pytest.raises(ValueError, match="epochs was 3 and is now 4; seed was 0 and is now 1"):
        Trainer(replace(finished_trainer.config, seed=1, epochs=4, cuda_graphs=False), tmp_path, resume=True)


def test_resume_accepts_moved_data_and_rejects_changed_data(tmp_path):
    data = write_class_directories(tmp_path / "data", train=30, test=3)
    run = interrupt_run(create_tiny_config(data), tmp_path / "run")
    config = create_tiny_config(data.rename(tmp_path / "moved"))
    assert len(Trainer(config, run, resume=True).curves) == 1
    (tmp_path / "moved/train/red").rename(tmp_path / "moved/train/rose")
    (tmp_path / "moved/test/red").rename(tmp_path / "moved/test/rose")
    with pytest.raises(ValueError, match="the labels have changed"):
        Trainer(config, run, resume=True)
    write_image(tmp_path / "moved/train/blue/0.png", [1, 0, 0], np.random.default_rng(9))
    with pytest.raises(ValueError, match="the images and labels have changed"):
        Trainer(config, run, resume=True)


def test_trainer_never_overwrites_existing_files(finished_trainer, tmp_path):
    with pytest.raises(FileExistsError, match="holds a run already"):
        Trainer(finished_trainer.config, finished_trainer.session.directory.path)
    (tmp_path / "model.safetensors").write_text("someone else's")
    for resume in (False, True):
        with pytest.raises(FileExistsError, match=r"would overwrite .*model\.safetensors"):
            Trainer(finished_trainer.config, tmp_path, resume=resume)
    (tmp_path / "config.yaml").write_text(finished_trainer.config.to_yaml())
    with pytest.raises(FileExistsError, match="has a model, but no checkpoint"):
        Trainer(finished_trainer.config, tmp_path, resume=True)


def test_lock_excludes_second_run(finished_trainer, tmp_path):
    first, second = (Trainer(finished_trainer.config, tmp_path) for _ in range(2))
    first.session.directory.acquire_lock()
    first.session.directory.write_inputs(first.config, [])
    with pytest.raises(BlockingIOError, match="another process is training"):
        second.fit()
    first.session.directory.release_lock()
    with pytest.raises(FileExistsError, match="holds a run already"):
        second.fit()


def test_damaged_checkpoint_error_names_file(finished_trainer, tmp_path):
    run = shutil.copytree(finished_trainer.session.directory.path, tmp_path / "run")
    os.truncate(run / "checkpoint.safetensors", 100_000)
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        Trainer(finished_trainer.config, run, resume=True)


@pytest.mark.parametrize("frozen", [False, True])
def test_resume_accepts_moved_weights_file_and_rejects_changed_one(class_directories, tmp_path, frozen):
    original_path, moved_path = tmp_path / "weights.pth", tmp_path / "moved.pth"
    torch.save(timm.create_model("test_resnet").state_dict(), original_path)
    config = create_tiny_config(class_directories, weights=original_path, freeze_backbone=frozen, epochs=2)
    run_training(config, tmp_path / "whole")
    interrupt_run(config, tmp_path / "run")
    config = replace(config, weights=original_path.rename(moved_path))
    run_training(config, tmp_path / "run", resume=True)
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()

    torch.save(timm.create_model("test_resnet").state_dict(), moved_path)
    with pytest.raises(ValueError, match="the initial weights have changed"):
        Trainer(config, tmp_path / "run", resume=True)
    with pytest.raises(ValueError, match=r"weights was .* and is now none"):
        Trainer(replace(config, weights="none"), tmp_path / "run", resume=True)


def test_frozen_run_resumes_after_a_change_of_repr_and_rejects_other_weights(class_directories, tmp_path, monkeypatch):
    """torch 2.11 and 2.16 print `BatchNorm2d` differently."""
    config = create_tiny_config(class_directories, freeze_backbone=True, epochs=2)
    expected = run_training(config, tmp_path / "uninterrupted")
    interrupt_run(config, tmp_path / "run")
    monkeypatch.setattr(torch.nn.BatchNorm2d, "extra_repr", lambda self: "another release")
    assert run_training(config, tmp_path / "run", resume=True).curves[-1]["loss"] == expected.curves[-1]["loss"]
    monkeypatch.setattr(timm.models.ResNet, "init_weights", lambda *args, **kwargs: None)
    with pytest.raises(ValueError, match="the backbone weights have changed"):
        Trainer(config, tmp_path / "run", resume=True)

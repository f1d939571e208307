"""Small synthetic datasets that a tiny network learns in a few steps, and runs on them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.artifacts.files import read_tensors
from gmmhm_fast.audit.noise_models import base as noise_model_base

ROOT = Path(__file__).resolve().parents[1]
CLASSES = ("blue", "green", "red")
TINY_SETTINGS = {
    "backbone": "test_resnet",
    "weights": "none",
    "image_size": 32,
    "epochs": 3,
    "batch_size": 16,
    "learning_rate": 0.03,
    "samples": 64,
    "noise": "symmetric:0.3",
    "val_fraction": 0.15,
    "precision": "fp32",
    "device": "cpu",
}


def write_image(path, class_mask, rng):
    """Write uniform noise that is brighter in the channels of the given classes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(150, size=(20, 24, 3)) + 80 * np.asarray(class_mask)[::-1]
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_class_directories(root, train=111, test=30):
    rng = np.random.default_rng(0)
    for split, count in ("train", train), ("test", test):
        for index in range(count):
            write_image(root / split / CLASSES[index % 3] / f"{index}.png", np.eye(3)[index % 3], rng)
    return root


def write_findings_csv(root, count=140):
    """A multi-label CSV with two images per patient, and a few uncertain labels."""
    rng, lines = np.random.default_rng(1), [f"image,patient,split,{','.join(CLASSES)}"]
    for index in range(count):
        findings = rng.integers(2, size=3)
        write_image(root / f"{index}.png", findings, rng)
        findings[0] = -1 if index % 17 == 0 else findings[0]
        split = "test" if index < 30 else "train"
        lines.append(f"{index}.png,p{index // 2},{split},{','.join(map(str, findings))}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


def create_tiny_config(data, **settings):
    return TrainConfig(data=data, **(TINY_SETTINGS | settings))


def run_training(config, output_directory, **options):
    trainer = Trainer(config, output_directory, **options)
    trainer.metrics = trainer.fit()
    return trainer


def shorten_audit_fit(monkeypatch):
    """Stop the audit's L-BFGS fits early, which are half of a tiny run's time. The same code runs, deterministically.

    It is for tests that assert nothing about the quality of the audit.
    """
    monkeypatch.setattr(noise_model_base, "MAX_FIT_ITERATIONS", 2)
    monkeypatch.setattr(noise_model_base, "MAX_BOUND_ITERATIONS", 1)


def get_losses(trainer):
    return [record["loss"] for record in trainer.curves]


def read_checkpoint(run):
    return read_tensors(Path(run) / "checkpoint.safetensors")


def read_audit(run):
    return pd.read_csv(Path(run) / "audit.csv", keep_default_na=False)


def assert_same_run(first, second):
    """Assert bitwise equality of the model, metrics, audit, checkpoint tensors and curves, except for timings."""
    for name in ("model.safetensors", "metrics.json", "config.yaml", "audit.csv", "evidence.safetensors"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
    torch.testing.assert_close(read_checkpoint(first)[0], read_checkpoint(second)[0], rtol=0, atol=0, equal_nan=True)
    curves = [(run / "curves.csv").read_text().splitlines() for run in (first, second)]
    untimed_curves = [[line.rsplit(",", 2)[0] for line in lines] for lines in curves]
    assert untimed_curves[0] == untimed_curves[1]


def interrupt_before_epoch(trainer, epoch):
    """Make `fit` raise KeyboardInterrupt in `epoch`, counted from 1."""

    def update_task(task, *_):
        if task == f"Epoch {epoch}":
            raise KeyboardInterrupt

    trainer.session.progress.update_task = update_task
    return trainer


def run_torchrun(process_count, *arguments):
    """Run `gmmhm` in several processes that communicate over the loopback interface."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, f"--nproc-per-node={process_count}", "-m", "gmmhm_fast", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout

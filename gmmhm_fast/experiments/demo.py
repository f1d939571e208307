"""The demo: scikit-learn's digits written as class directories, and trained on like any other dataset."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from gmmhm_fast.config import TrainConfig
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training.trainer import Trainer

DEMO_CONFIG = TrainConfig(
    noise="symmetric:0.4",
    backbone="test_resnet",  # timm's smallest ResNet
    weights="none",
    image_size=32,
    epochs=20,
    batch_size=32,
    learning_rate=0.05,
    min_crop=1,
    flip=False,  # digits are not mirror-symmetric
    precision="fp32",
    device="cpu",
)
EPOCHS_PER_LINE = 5


class _BriefProgress(Progress):
    """Forwards the progress bars and one short line per `EPOCHS_PER_LINE` epochs, so that the demo fits one screen."""

    def __init__(self, progress: Progress, method: str) -> None:
        self._progress, self._method = progress, method

    def update_task(self, description: str, completed: int, total: int) -> None:
        self._progress.update_task(description, completed, total)

    def log_epoch(self, record: Mapping[str, Any], epoch_count: int) -> None:
        if record["epoch"] % EPOCHS_PER_LINE == 0:
            self._progress.log_message(
                f"{self._method:<6} epoch {record['epoch']:>2}/{epoch_count}  loss {record['loss']:.2f}  "
                f"accuracy on the noisy validation labels {record['val_accuracy']:.1%}"
            )


def write_digits(directory: Path) -> None:
    """Write 1,797 images of 8 × 8 pixels (Alpaydin and Kaynak, UCI), every fourth of them in the test split."""
    digits = load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        class_directory = directory / ("train" if index % 4 else "test") / str(digit)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8)).save(class_directory / f"{index:04}.png")


def run_demo(directory: Path, progress: Progress) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
    """Return each method's test accuracy, and masks [N] of the training labels: flipped, and flagged by gmm-hm."""
    write_digits(directory / "digits")
    progress.log_message(f"Training cross-entropy (ce) and gmm-hm on digits with --noise {DEMO_CONFIG.noise}")
    accuracies = {}
    for method in ("ce", "gmm-hm"):
        config = dataclasses.replace(DEMO_CONFIG, data=str(directory / "digits"), method=method)
        trainer = Trainer(config, directory / method, progress=_BriefProgress(progress, method))
        accuracies[method] = trainer.fit()["test"]["accuracy"]
    rows = trainer.session.manifest.rows("train")
    flipped = (trainer.session.data.labels != trainer.session.manifest.targets)[rows]
    return accuracies, flipped, trainer.tracker.flagged.cpu().numpy()[rows]

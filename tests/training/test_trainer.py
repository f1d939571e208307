"""Whole runs on the CPU."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.labels.task import get_task
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training.builder import resolve_config
from gmmhm_fast.training.epoch_selection import select_latest_comparable_epoch
from gmmhm_fast.training.optimizer import compute_learning_rate
from tests.support import (
    CLASSES,
    create_tiny_config,
    get_losses,
    read_checkpoint,
    run_training,
    write_class_directories,
)

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def test_fit_learns_and_writes_run_files(finished_trainer):
    run = finished_trainer.session.directory.path
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics == {"format_version": 3, **finished_trainer.metrics}
    assert metrics["backend"] == "cpu"
    assert finished_trainer.tracker.teacher is None  # its weights were random
    assert metrics["test"]["accuracy"] > 0.9
    assert TrainConfig.from_yaml(run / "config.yaml") == finished_trainer.config
    curves = list(csv.DictReader((run / "curves.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in curves] == get_losses(finished_trainer)
    assert {f"flagged/{name}" for name in CLASSES} <= curves[0].keys()
    assert float(curves[metrics["selected_epoch"] - 1]["val_accuracy"]) == metrics["val"]["accuracy"]


def test_synthetic_noise_skips_test_split_and_is_recorded(finished_trainer):
    changed, splits = (
        finished_trainer.session.data.labels != finished_trainer.session.manifest.targets,
        finished_trainer.session.manifest.splits,
    )
    assert {str(split) for split in splits[changed]} == {"train", "val"}
    matrix = np.array(finished_trainer.metrics["noise"]["matrix"])
    assert matrix.sum() - matrix.trace() == changed.sum() == 33
    assert finished_trainer.metrics["noise"]["share_changed"] == pytest.approx(33 / 111)


def test_each_training_image_is_counted_once_per_epoch(finished_trainer, tmp_path):
    train = torch.from_numpy(finished_trainer.session.manifest.splits == "train")
    assert train.sum() % finished_trainer.config.batch_size
    assert torch.equal(finished_trainer.tracker.epochs_seen, 3 * train.int())
    # The first epoch is all clean, so the loss trained on is the loss recorded.
    only_first = run_training(replace(finished_trainer.config, epochs=1), tmp_path)
    assert only_first.tracker.losses[train].mean().item() == pytest.approx(get_losses(only_first)[0])


def test_flagged_labels_match_flipped_labels(finished_trainer):
    rows = finished_trainer.session.manifest.rows("train")
    flipped = (finished_trainer.session.data.labels != finished_trainer.session.manifest.targets)[rows]
    assert (finished_trainer.tracker.flagged.numpy()[rows] == flipped).mean() > 0.85


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_small_clean_dataset_has_few_flags_in_every_epoch(tmp_path, seed):
    data = write_class_directories(tmp_path / "data", train=42, test=0)
    config = TrainConfig(
        data=data, backbone="test_resnet", weights="none", image_size=32, epochs=4, seed=seed, device="cpu"
    )
    assert max(row["flagged"] for row in run_training(config, tmp_path / "run").curves) < 0.1


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("class_directories", {}),
        pytest.param("class_directories", {"method": "hm", "estimator": "mc"}, marks=pytest.mark.slow),
        ("class_directories", {"preset": "paper", "samples": 500}),
        ("findings_csv", {}),
        ("findings_csv", {"method": "hm", "estimator": "mc"}),
    ],
    ids=["default", "hm", "paper", "multilabel", "multilabel-hm"],
)
def test_cpu_backend_matches_reference_backend(request, tmp_path, data, settings):
    """On a smooth network: at a ReLU's kink, rounding alone sends two runs apart."""
    smooth = {"backbone": "test_convnext", "learning_rate": 0.005, "epochs": 4}
    config = create_tiny_config(request.getfixturevalue(data), **smooth, **settings)
    fused, eager = (run_training(replace(config, backend=name), tmp_path / name) for name in ("cpu", "reference"))
    assert (fused.metrics["backend"], eager.metrics["backend"]) == ("cpu", "reference")
    assert get_losses(fused) == pytest.approx(get_losses(eager), rel=1e-4)
    assert [row["flagged"] for row in fused.curves] == [row["flagged"] for row in eager.curves]
    assert torch.equal(fused.tracker.flagged, eager.tracker.flagged)
    assert any(row["flagged"] for row in fused.curves[:-1])


@pytest.mark.parametrize(
    "settings",
    [{"method": "ce"}, {"method": "hm"}, {"precision": "bf16"}, {"optimizer": "adamw", "learning_rate": 0.003}],
    ids=["ce", "hm", "bf16", "adamw"],
)
def test_multilabel_training_learns_findings(findings_csv, tmp_path, settings):
    metrics = run_training(create_tiny_config(findings_csv, noise="none", **settings), tmp_path).metrics
    assert metrics["test"]["auc"] > 0.9
    assert "accuracy" not in metrics["test"]


@pytest.mark.parametrize(("method", "scale"), [("gmm-hm", 1), ("hm", 1.5)])
def test_multilabel_bias_starts_at_training_prevalence(findings_csv, tmp_path, method, scale):
    trainer = Trainer(create_tiny_config(findings_csv, method=method, noise="asymmetric:0.6"), tmp_path)
    labels = trainer.session.data.labels[trainer.session.manifest.rows("train")]
    start = (trainer.network.head.classifier.bias / scale).sigmoid()
    assert start.tolist() == pytest.approx((labels == 1).sum(0) / (labels >= 0).sum(0), abs=0.01)


def test_test_labels_do_not_affect_training(finished_trainer, tmp_path):
    changed = write_class_directories(tmp_path / "changed")
    (changed / "test/red").rename(changed / "test/was-red")
    (changed / "test/blue").rename(changed / "test/red")
    (changed / "test/was-red").rename(changed / "test/blue")
    swapped = run_training(create_tiny_config(changed), tmp_path / "swapped")
    assert swapped.metrics["test"]["accuracy"] < 0.5
    assert swapped.metrics["val"] == finished_trainer.metrics["val"]
    assert all(map(torch.equal, swapped.network.parameters(), finished_trainer.network.parameters()))


def test_frozen_backbone_reuses_cached_features(class_directories, tmp_path):
    class TaskRecorder(Progress, set):
        def update_task(self, task, *_):
            self.add(task)

    config, first, second = (
        create_tiny_config(class_directories, freeze_backbone=True, seed=77, epochs=5),
        TaskRecorder(),
        TaskRecorder(),
    )
    run = run_training(config, tmp_path / "first", progress=first)
    run_training(replace(config, method="ce"), tmp_path / "second", progress=second)
    assert "Embedding" in first - second
    assert run.metrics["test"]["accuracy"] > 0.9
    assert run.tracker.teacher.weight == 1
    assert not any("backbone" in name for name in read_checkpoint(tmp_path / "first")[0])


def test_fit_with_final_batch_of_one_and_no_validation_split(tmp_path):
    config = create_tiny_config(
        write_class_directories(tmp_path / "data", train=17, test=0), val_fraction=0, epochs=2, image_size=16
    )
    metrics = run_training(config, tmp_path / "run").metrics
    assert (metrics["selected_epoch"], metrics["val"]) == (2, None)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (0.9, 0.01)), ({"batch_size": 16}, (0.9, 0.0025)), ({"preset": "paper"}, (0, 0.01))],
)
def test_frozen_defaults_scale_learning_rate_with_batch_size(settings, expected):
    config = resolve_config(TrainConfig(freeze_backbone=True, **settings), 3, get_task(False))
    assert (config.dropout, config.learning_rate) == expected


@pytest.mark.parametrize(
    ("settings", "image_count", "expected"),
    [
        ({}, 1900, (64, 0.01)),
        ({}, 2000, (128, 0.02)),
        ({}, 10**6, (256, 0.04)),
        ({"epochs": 2}, 5000, (64, 0.01)),
        ({"learning_rate": 0.01}, 10**6, (64, 0.01)),
        ({"batch_size": 64}, 10**6, (64, 0.01)),
        ({"method": "ce"}, 10**6, (64, 0.003)),
    ],
)
def test_frozen_batch_grows_with_the_step_count(settings, image_count, expected):
    config = resolve_config(TrainConfig(freeze_backbone=True, **settings), 3, get_task(False), image_count)
    assert (config.batch_size, config.learning_rate) == expected


def test_epoch_selection_breaks_ties_by_later_epoch():
    rows = [(0.5, 0.9, 1.0), (0.7, 0.6, 0.8), (0.7, 0.7, 0.9), (0.6, 0.8, 0.1)]
    curves = [{"epoch": n, "val_accuracy": a, "val_auc": b, "val_loss": c} for n, (a, b, c) in enumerate(rows, 1)]
    assert select_latest_comparable_epoch(curves, np.zeros(100), 0) == 3
    assert select_latest_comparable_epoch([row | {"val_accuracy": None} for row in curves], np.eye(9), 0) == 1


@pytest.mark.parametrize(("multilabel", "epochs", "batch", "late_rate"), [(False, 50, 16, 0.01), (True, 90, 64, 0.001)])
def test_paper_preset_matches_paper_settings(multilabel, epochs, batch, late_rate):
    config = resolve_config(TrainConfig(preset="paper"), 14 if multilabel else 3, get_task(multilabel))
    expected = {
        "backbone": "resnet50.tv_in1k",
        "image_size": 224,
        "epochs": epochs,
        "batch_size": batch,
        "optimizer": "sgd",
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "temperature": 1.5,
        "estimator": "mc",
        "samples": 10_000,
        "threshold": 0.5,
        "split_rule": "paper",
        "warm_up": 1,
        "teacher": False,
        "min_crop": 0.08,
        "rank": 4 if multilabel else 2,
    }
    assert expected.items() <= config.to_dict().items()
    assert [compute_learning_rate(config, step, 10) for step in (0, 299, 300)] == [0.01, 0.01, late_rate]
    assert resolve_config(TrainConfig(preset="paper", epochs=2), 3, get_task(multilabel)).epochs == 2


@pytest.mark.parametrize(
    ("classes", "multilabel", "settings", "expected"),
    [
        (3, False, {}, ("sobol", 1024)),
        (100, False, {}, ("sobol", 8192)),
        (3, False, {"estimator": "mc"}, ("mc", 10_000)),
        (14, True, {}, ("quadrature", 10_000)),
    ],
)
def test_default_estimator_depends_on_task_and_class_count(classes, multilabel, settings, expected):
    config = resolve_config(TrainConfig(**settings), classes, get_task(multilabel))
    assert (config.estimator, config.samples) == expected


def test_cosine_schedule_warms_up_and_ends_near_zero():
    config = TrainConfig(schedule="cosine", learning_rate=1, epochs=10)
    rates = [compute_learning_rate(config, step, 10) for step in (0, 4, 50, 99)]
    assert rates == pytest.approx([0.2, 1, 0.5, 0], abs=5e-3)


def test_tensorboard_log_matches_curves(class_directories, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trainer = run_training(create_tiny_config(class_directories, epochs=2, tensorboard=True), tmp_path)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in scalars} == pytest.approx(dict(enumerate(get_losses(trainer), 1)))


def test_weights_file_loads_or_is_rejected(class_directories, tmp_path):
    source = timm.create_model("test_resnet", num_classes=7)
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    for name in ("weights.safetensors", "weights.pth"):
        backbone = Trainer(
            create_tiny_config(class_directories, weights=tmp_path / name), tmp_path / "run"
        ).network.backbone
        assert torch.equal(backbone.layer4[0].conv1.weight, source.layer4[0].conv1.weight)

    (tmp_path / "text.pth").write_text("no weights")
    for name, backbone in ("weights.pth", "test_convnext"), ("text.pth", "test_resnet"):
        with pytest.raises(ValueError, match=f"{name} does not hold weights of {backbone}"):
            Trainer(create_tiny_config(class_directories, weights=tmp_path / name, backbone=backbone), tmp_path / "run")


@pytest.mark.parametrize("frozen", [False, True])
def test_transformer_backbone_accepts_image_size(class_directories, tmp_path, frozen):
    trainer = run_training(
        create_tiny_config(class_directories, backbone="test_vit", image_size=48, epochs=1, freeze_backbone=frozen),
        tmp_path,
    )
    assert trainer.network.eval()(torch.zeros(2, 3, 48, 48)).shape == (2, 3)

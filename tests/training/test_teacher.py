"""The teacher in a run."""

from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score

from gmmhm_fast import TrainConfig, Trainer, load_run
from gmmhm_fast.labels.task import get_task
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training import teacher
from gmmhm_fast.training.builder import resolve_config
from tests.support import assert_same_run, create_tiny_config, interrupt_before_epoch, read_audit, run_training


@pytest.mark.parametrize(
    ("settings", "multilabel", "expected"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"weights": "none"}, False, False),
        ({"weights": "none", "freeze_backbone": True}, True, True),
        ({"method": "hm"}, False, False),
    ],
)
def test_default_teacher_depends_on_method_weights_and_task(settings, multilabel, expected):
    assert resolve_config(TrainConfig(**settings), 3, get_task(multilabel)).teacher is expected


def test_teacher_uses_only_training_split(class_directories, tmp_path):
    trainer = Trainer(create_tiny_config(class_directories, teacher=True), tmp_path)
    base_logits, held_out = (
        trainer.tracker.teacher.base_logits,
        torch.from_numpy(trainer.session.manifest.splits != "train"),
    )
    is_correct = trainer.session.data.labels == trainer.session.manifest.targets
    assert roc_auc_score(is_correct[~held_out], trainer.tracker.teacher.clean_prob[~held_out]) > 0.95
    trainer.session.features.values[held_out] = 0
    trainer.tracker.labels[held_out] = 0
    trainer.session.data.unreviewed[held_out] = 0
    teacher.fit_teacher(trainer.tracker, trainer.session.features, trainer.session.data, trainer.config, Progress())
    assert trainer.tracker.teacher.base_logits[~held_out].equal(base_logits[~held_out])


def test_correcting_top_errors_keeps_remaining_flags(class_directories, tmp_path):
    config = create_tiny_config(class_directories, freeze_backbone=True, epochs=1)
    first, table = run_training(config, tmp_path / "first"), read_audit(tmp_path / "first")
    table.head(15).assign(verdict="relabel", label=table.suggested).to_csv(tmp_path / "verdicts.csv")
    second = run_training(replace(config, verdicts=tmp_path / "verdicts.csv"), tmp_path / "second")
    assert (
        read_audit(tmp_path / "second").query("flagged == 1").image.tolist()
        == table.query("flagged == 1").image.tolist()[15:]
    )
    unconfirmed = ~second.tracker.confirmed
    assert second.tracker.teacher.base_logits[unconfirmed].equal(first.tracker.teacher.base_logits[unconfirmed])


@pytest.mark.usefixtures("short_audit_fit")
def test_resumed_run_fits_teacher_on_initial_backbone(class_directories, tmp_path, monkeypatch):
    config = create_tiny_config(class_directories, teacher=True)
    run_training(config, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "interrupted"), 2).fit()
    monkeypatch.setenv("GMMHM_CACHE", str(tmp_path / "cache"))
    run_training(config, tmp_path / "interrupted", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "interrupted")


@pytest.mark.parametrize(("limit", "frozen"), [("MAX_CLASSES", True), ("MAX_EMBEDDED_IMAGES", False)])
def test_run_above_linear_probe_limits_logs_message_and_audits_by_losses(
    class_directories, tmp_path, monkeypatch, limit, frozen
):
    monkeypatch.setattr(teacher, limit, 2)
    progress, messages = Progress(), []
    progress.log_message = messages.append
    trainer = run_training(
        create_tiny_config(
            class_directories, teacher=True, probe="linear", freeze_backbone=frozen, learning_rate=0.01, epochs=6
        ),
        tmp_path,
        progress=progress,
    )
    assert trainer.tracker.teacher is None
    assert any(message.startswith("No teacher: it takes up to") for message in messages)
    flipped = trainer.session.manifest.images[trainer.session.data.labels != trainer.session.manifest.targets]
    assert read_audit(tmp_path).head(len(flipped)).image.isin(flipped).mean() > 0.85


@pytest.mark.parametrize("dataset", ["class_directories", "findings_csv"])
@pytest.mark.usefixtures("short_audit_fit")
def test_frozen_run_stores_blend_of_head_and_kernel_classifier(dataset, request, tmp_path):
    config = create_tiny_config(request.getfixturevalue(dataset), freeze_backbone=True, epochs=1, noise="none")
    session = run_training(config, tmp_path).session
    features, network = session.features.values, load_run(tmp_path, device="cpu").network
    head_logits, probe = network.head(network.neck(features)), network.probe
    assert 0 < probe.weight < 1
    expected = head_logits.lerp(probe.predictor(features), probe.weight)
    torch.testing.assert_close(network.classify_features(features), expected)
    assert session.model.eval()(features).equal(network.classify_features(features))
    assert probe.predictor.to("meta")(features.to("meta")).shape == expected.shape


@pytest.mark.parametrize("settings", [{"probe": "linear"}, {"method": "ce"}, {"preset": "paper"}], ids=str)
def test_frozen_run_without_kernel_teacher_has_no_probe_and_keeps_dropout(class_directories, tmp_path, settings):
    session = Trainer(create_tiny_config(class_directories, freeze_backbone=True, **settings), tmp_path).session
    assert session.network.probe is None
    assert session.source.dropout == session.config.dropout


def test_whole_network_above_feature_limit_gets_teacher_from_projected_features(
    class_directories, tmp_path, monkeypatch
):
    monkeypatch.setattr("gmmhm_fast.models.features.MAX_FEATURE_ELEMENTS", 0)
    monkeypatch.setattr("gmmhm_fast.models.features.MIN_PROJECTED_FEATURES", 32)
    monkeypatch.setattr(teacher, "MAX_EMBEDDED_IMAGES", 2)
    trainer = Trainer(create_tiny_config(class_directories, teacher=True), tmp_path)
    rows, session = trainer.session.manifest.rows("train"), trainer.session
    assert session.features.values.shape[1] == 32
    is_correct = session.data.labels == session.manifest.targets
    assert roc_auc_score(is_correct[rows], trainer.tracker.teacher.clean_prob[rows]) > 0.95

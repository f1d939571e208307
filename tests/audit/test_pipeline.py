"""The audit and the evidence that every run writes."""

import csv
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from gmmhm_fast import Trainer, audit_labels
from gmmhm_fast.artifacts.evidence import read_evidence, reduce_probabilities, write_evidence
from gmmhm_fast.audit import pipeline
from gmmhm_fast.audit.scoring import score_labels
from gmmhm_fast.audit.signals import version_1
from gmmhm_fast.audit.signals.base import AuditInputs
from gmmhm_fast.audit.signals.predictions import summarize_network
from gmmhm_fast.evaluation.metrics import compute_metrics
from gmmhm_fast.report import charts
from gmmhm_fast.report.review_rounds import merge_verdicts
from gmmhm_fast.report.summary_tables import build_confusion_table
from gmmhm_fast.runtime.progress import Progress
from tests.labels.support import make_multiclass_data
from tests.support import CLASSES, create_tiny_config, read_audit, run_training, write_class_directories


def get_flipped_images(trainer):
    return set(trainer.session.manifest.images[trainer.session.data.labels != trainer.session.manifest.targets])


@pytest.mark.parametrize("settings", [{}, {"freeze_backbone": True}], ids=["whole", "frozen"])
def test_flipped_labels_rank_first(class_directories, tmp_path, settings):
    trainer = run_training(create_tiny_config(class_directories, **settings), tmp_path)
    table, manifest = read_audit(tmp_path), trainer.session.manifest
    assert " ".join(table) == "image finding given suggested score flagged error_probability random_sample digest"
    assert sorted(table.image) == sorted(manifest.images[manifest.splits != "test"])
    assert table.score.is_monotonic_decreasing
    assert set(table.finding) == {""}
    given = dict(zip(manifest.images, np.array(CLASSES)[trainer.session.data.labels], strict=True))
    assert table.given.tolist() == [given[image] for image in table.image]
    first = table.head(len(get_flipped_images(trainer)))
    assert first.image.isin(get_flipped_images(trainer)).mean() > 0.85
    flagged = table[table.flagged == 1]
    assert len(flagged) > 0.75 * len(first)
    assert (flagged.suggested == flagged.image.str.split("/").str[1]).mean() > 0.95


def test_whole_network_audit_gets_initial_features_and_mean_losses(class_directories, tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(pipeline, "score_labels", lambda inputs: given.update(inputs._asdict()) or score_labels(inputs))
    trainer = run_training(create_tiny_config(class_directories, method="ce"), tmp_path)
    splits = np.array(read_evidence(tmp_path).splits)
    for split, column in ("train", "loss"), ("val", "val_loss"):
        expected = np.mean([record[column] for record in trainer.curves])
        assert given["losses"][splits == split].mean().item() == pytest.approx(expected, rel=1e-5)
    assert given["predictions"].shape == (111, 3)
    frozen = Trainer(create_tiny_config(class_directories, freeze_backbone=True), tmp_path / "frozen")
    assert given["features"].equal(frozen.session.features.values[trainer.session.manifest.splits != "test"])


@pytest.mark.parametrize(
    ("settings", "groups"), [({}, 6), ({"freeze_backbone": True}, 6), ({"preset": "paper", "method": "hm"}, 1)]
)
def test_each_certain_finding_has_one_row(findings_csv, tmp_path, settings, groups):
    trainer = run_training(create_tiny_config(findings_csv, noise="symmetric:0.1", **settings), tmp_path)
    table, evidence = read_audit(tmp_path), read_evidence(tmp_path)
    rows, columns = np.nonzero(
        (trainer.session.data.labels >= 0) & (trainer.session.manifest.splits != "test")[:, None]
    )
    labels = zip(
        trainer.session.manifest.images[rows],
        np.array(CLASSES)[columns],
        trainer.session.data.labels[rows, columns],
        strict=True,
    )
    assert sorted(zip(table.image, table.finding, table.given, strict=True)) == sorted(labels)
    assert set(table.suggested) == {0, 1}
    assert len(evidence.mixtures.verdicts) == groups
    assert evidence.fitted.shape == ((110, 3) if groups > 1 else (110,))


@pytest.mark.parametrize(("sizes", "distance"), [([50] * 10, 0.8), ([50] * 10, 1.2), ([20] * 20, 2)])
def test_weak_features_flag_no_correct_label(sizes, distance):
    features, labels, _ = make_multiclass_data(sizes, distance=distance, seed=1)
    assert not score_labels(AuditInputs(labels, features)).flagged.any()


def test_validation_accuracy_limits_flags_of_weak_features():
    features, labels, _ = make_multiclass_data([100] * 10, distance=0.5)
    assert not score_labels(AuditInputs(labels, features)).flagged.any()
    assert score_labels(AuditInputs(labels, features), version_1.SIGNALS).flagged.mean() > 0.5
    max_rate = pipeline.estimate_max_noise_rate({"accuracy": 0.97, "images": 400})
    inputs = AuditInputs(labels, features, max_noise_rate=max_rate)
    assert 0.03 < score_labels(inputs, version_1.SIGNALS).flagged.mean() < 0.06


def test_verdicts_on_random_sample_reach_metrics_of_next_round(finished_trainer, tmp_path):
    sample = read_audit(finished_trainer.session.directory.path).query("random_sample > 0").sort_values("random_sample")
    true_classes = sample.image.str.split("/").str[1]
    verdicts = np.where(sample.given == true_classes, "confirm", "relabel")
    sample[["image"]].assign(verdict=verdicts, label=true_classes)[:13].to_csv(tmp_path / "verdicts.csv", index=False)
    config = replace(finished_trainer.config, epochs=1, verdicts=str(tmp_path / "verdicts.csv"))
    trainer = run_training(config, tmp_path / "run")
    audit = json.loads((tmp_path / "run/metrics.json").read_bytes())["audit"]
    assert audit == trainer.metrics["audit"]
    assert (finished_trainer.metrics["audit"]["sample_verdicts"], audit["sample_verdicts"]) == (0, 10)
    assert audit["interval"][0] < trainer.metrics["noise"]["share_changed"] < audit["interval"][1]
    table = read_audit(tmp_path / "run").set_index("image")
    assert table.random_sample[sample.image[12:15]].tolist() == [0, 1, 2]
    assert not table.error_probability[sample.image[:13]].any()


@pytest.mark.parametrize(("verdict", "direction"), [("confirm", -1), ("relabel", 1)])
def test_verdicts_on_random_sample_update_the_estimate_of_the_page(finished_trainer, tmp_path, verdict, direction):
    run = finished_trainer.session.directory.path
    sample = read_audit(run).query("random_sample > 0").sort_values("random_sample")[:13]
    labels = [CLASSES[CLASSES.index(name) - (verdict == "relabel")] for name in sample.given]
    sample[["image"]].assign(verdict=verdict, label=labels).to_csv(tmp_path / "verdicts.csv", index=False)
    evidence = read_evidence(run)
    estimate = merge_verdicts(evidence, run, [str(tmp_path / "verdicts.csv")], Progress())[0].noise_estimate
    assert estimate.sample_count == 10
    assert np.sign(estimate.rate.value - evidence.noise_estimate.rate.value) == direction


def test_reduced_probabilities_give_the_same_tables_and_curves(tmp_path, monkeypatch, finished_trainer):
    features, labels, _ = make_multiclass_data([5] * 40, distance=2, feature_count=40)
    probabilities, classes = features.double().softmax(dim=1).numpy(), list(map(str, range(40)))
    evidence = read_evidence(finished_trainer.session.directory.path)
    evidence = evidence._replace(classes=classes, probabilities=probabilities, labels=labels.numpy())
    metrics = compute_metrics(probabilities, evidence.labels, classes)
    (tmp_path / "metrics.json").write_text(json.dumps({"test": metrics}))
    monkeypatch.setattr("gmmhm_fast.artifacts.evidence.MAX_PROBABILITIES", 100)
    write_evidence(tmp_path, reduce_probabilities(evidence, tmp_path))
    reduced, aucs = read_evidence(tmp_path), [entry["auc"] for entry in metrics["per_class"].values()]
    assert reduced.probabilities.shape == (200, 22)
    assert build_confusion_table(reduced) == build_confusion_table(evidence)
    for plot_chart in (charts.plot_reliability, partial(charts.plot_roc_curves, aucs=aucs)):
        np.testing.assert_equal(
            *([[path for _, path in plot.paths] for plot in plot_chart(value)] for value in (reduced, evidence))
        )


def test_large_predictions_are_reduced_to_candidates_with_the_same_summary(monkeypatch):
    features, labels, _ = make_multiclass_data([5] * 40, "symmetric:0.2", feature_count=40)
    inputs, rows = AuditInputs(labels), np.arange(200)
    expected = summarize_network(pipeline.add_predictions(inputs, rows, features.__getitem__))
    monkeypatch.setattr(pipeline, "MAX_LOGITS", 40 * 64)
    reduced = pipeline.add_predictions(inputs, rows, features.__getitem__)
    assert (reduced.predictions, reduced.candidates.logits.shape) == (None, (200, 32))
    assert summarize_network(reduced).alternative.equal(expected.alternative)
    assert summarize_network(reduced).log_odds.tolist() == pytest.approx(expected.log_odds.tolist(), abs=0.1)


def test_evidence_matches_run_outputs(finished_trainer):
    evidence, table = (
        read_evidence(finished_trainer.session.directory.path),
        read_audit(finished_trainer.session.directory.path).set_index("image"),
    )
    assert table.score[evidence.images].tolist() == pytest.approx(evidence.score.tolist())
    assert table.flagged[evidence.images].tolist() == evidence.flagged.tolist()
    assert all(path.endswith(image) for path, image in zip(evidence.paths, evidence.images, strict=True))
    assert evidence.scored_split == "test"
    assert (evidence.probabilities.argmax(1) == evidence.labels).mean() == finished_trainer.metrics["test"]["accuracy"]
    assert len(evidence.components) == len(evidence.component_labels) == 30
    # Held-out losses reach the audit, and stay out of the mixtures.
    assert np.isnan(evidence.fitted).tolist() == [split == "val" for split in evidence.splits]
    assert (evidence.mixtures.means[:, 0] < evidence.mixtures.means[:, 1]).all()


def test_evidence_id_depends_on_labels_and_not_on_model(finished_trainer, tmp_path):
    config = replace(finished_trainer.config, epochs=1)
    same, other = (run_training(replace(config, noise=noise), tmp_path / noise[:3]) for noise in (config.noise, "none"))
    ids = [read_evidence(trainer.session.directory.path).id for trainer in (finished_trainer, same, other)]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("frozen", [False, True])
def test_audit_without_val_or_test_split_escapes_formulas(tmp_path, frozen):
    data = write_class_directories(tmp_path / "data", train=18, test=0) / "train"
    (data / "red").rename(data / "=1+1")
    run_training(create_tiny_config(data, val_fraction=0, epochs=1, freeze_backbone=frozen), tmp_path / "run")
    evidence = read_evidence(tmp_path / "run")
    assert (evidence.scored_split, evidence.probabilities.shape, len(evidence.components)) == ("", (0, 3), 18)
    cells = {cell for row in csv.reader((tmp_path / "run/audit.csv").read_text().splitlines()) for cell in row}
    assert {"'=1+1", "'=1+1/2.png"} <= cells
    assert not any(cell.startswith("=") for cell in cells)


def test_audit_labels_matches_audit_csv(class_directories, tmp_path):
    trainer = run_training(create_tiny_config(class_directories, freeze_backbone=True, epochs=1), tmp_path)
    rows = np.flatnonzero(trainer.session.manifest.splits != "test")
    table = audit_labels(
        trainer.session.data.labels[rows],
        features=trainer.session.source.values[rows].numpy(),
        groups=trainer.session.data.dataset.groups[rows],
        images=trainer.session.manifest.images[rows],
        classes=CLASSES,
    )
    pd.testing.assert_frame_equal(
        table, read_audit(tmp_path).drop(columns=["digest", "random_sample"]), check_dtype=False
    )


@pytest.mark.parametrize("name", ["audit.csv", "report.html", "applied-verdicts.csv"])
def test_existing_user_file_is_not_overwritten(finished_trainer, tmp_path, name):
    (tmp_path / name).write_text("someone else's")
    with pytest.raises(FileExistsError, match=f"would overwrite .*{name}"):
        Trainer(finished_trainer.config, tmp_path)


def test_read_evidence_names_missing_or_damaged_file(finished_trainer, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a finished run"):
        read_evidence(tmp_path)
    shutil.copy(finished_trainer.session.directory.path / "model.safetensors", tmp_path / "evidence.safetensors")
    with pytest.raises(ValueError, match=r"evidence\.safetensors is damaged"):
        read_evidence(tmp_path)

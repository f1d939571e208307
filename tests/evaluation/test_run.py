"""A finished run, read back."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import accuracy_score, precision_score, roc_auc_score

from gmmhm_fast import Trainer, load_run
from gmmhm_fast.artifacts.files import read_tensors, write_tensors
from gmmhm_fast.cli import main
from gmmhm_fast.data import load_file_batches
from tests.support import CLASSES, create_tiny_config, interrupt_before_epoch, run_training, write_class_directories

pytestmark = pytest.mark.usefixtures("short_audit_fit")


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"method": "hm"}, {"freeze_backbone": True}], ids=str)
def test_predict_evaluate_and_training_metrics_agree(class_directories, tmp_path, settings):
    metrics = run_training(
        create_tiny_config(class_directories, epochs=1, learning_rate=0.002, **settings), tmp_path
    ).metrics["test"]
    run = load_run(tmp_path, "cpu")
    result, table = run.evaluate(resamples=50), run.predict(class_directories / "test")
    truth = [image.split("/")[-2] for image in table.index]
    assert result["accuracy"] == metrics["accuracy"] == accuracy_score(truth, table.idxmax(axis=1))
    assert result["auc"] == pytest.approx(roc_auc_score(truth, table, multi_class="ovr"))
    assert result["calibration_error"] == pytest.approx(metrics["calibration_error"], abs=1e-5)
    assert result["intervals"]["accuracy"][0] <= result["accuracy"] <= result["intervals"]["accuracy"][1]


@pytest.fixture(scope="module")
def findings_trainer(findings_csv, tmp_path_factory):
    config = create_tiny_config(findings_csv, epochs=1, freeze_backbone=True)
    return run_training(config, tmp_path_factory.mktemp("findings_run"))


def test_findings_use_stored_thresholds_and_resample_by_patient(findings_trainer, findings_csv):
    metrics, run = findings_trainer.metrics, load_run(findings_trainer.session.directory.path, "cpu")
    result = run.evaluate(resamples=20)
    assert result["per_class"] == metrics["test"]["per_class"]
    assert result["intervals"]["resampled"] == "patients"
    assert result["thresholds"] == metrics["thresholds"] == run.thresholds != dict.fromkeys(CLASSES, 0.5)
    table = run.predict(*(findings_csv.parent / f"{index}.png" for index in range(30)), details=True)
    predicted_mask = table[list(CLASSES)] >= pd.Series(run.thresholds)
    assert table["predicted"].tolist() == ["|".join(row.index[row]) for _, row in predicted_mask.iterrows()]
    expected_errors = (predicted_mask - table[list(CLASSES)]).abs().mean(axis=1)
    assert table["uncertainty"].tolist() == pytest.approx(expected_errors.tolist())


def test_resume_of_finished_run_fits_other_thresholds(findings_trainer, findings_csv, tmp_path, caplog):
    directory = shutil.copytree(findings_trainer.session.directory.path, tmp_path / "run")
    config, youden_thresholds = findings_trainer.config, findings_trainer.metrics["thresholds"]
    run_training(replace(config, target_sensitivity=0.99), directory, resume=True)
    assert all(value < youden_thresholds[name] for name, value in load_run(directory).thresholds.items())
    run_training(replace(config, calibrate=False), directory, resume=True)
    table = load_run(directory).predict(findings_csv.parent / "0.png", details=True)
    assert list(table) == [*CLASSES, "predicted"]
    assert "an empty `predicted` does not mean No Finding" in caplog.text


def test_interrupted_run_predicts_findings_at_their_prevalence(findings_trainer, findings_csv, tmp_path, caplog):
    trainer = Trainer(replace(findings_trainer.config, epochs=2, freeze_backbone=False, dropout=0), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(trainer, 2).fit()
    run, labels = load_run(tmp_path), trainer.session.data.labels[trainer.session.manifest.rows("train")]
    assert [*run.thresholds.values()] == pytest.approx((labels == 1).sum(0) / (labels >= 0).sum(0), abs=0.01)
    assert run.write_predictions(tmp_path / "out.csv", findings_csv.parent / "0.png") == 1
    assert "Training did not finish" in caplog.text


def test_evaluate_groups_by_label_file_column(findings_trainer, findings_csv, tmp_path, capsys):
    table = pd.read_csv(findings_csv)
    table["image"] = [findings_csv.parent / name for name in table["image"]]
    table["Site"] = (["ward 10", "Ward 10", "ward 9", "", "ward 9"] * 28)[: len(table)]
    for split, rows in table.groupby("split"):
        rows.drop(columns="split").to_csv(tmp_path / f"{split}.csv", index=False)
    directory, out = findings_trainer.session.directory.path, tmp_path / "out.json"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["evaluate", *map(str, (directory, tmp_path, "--group-by", "site", "--resamples", 5, "--out", out))])
    assert "site = ward 9: 12 images" in capsys.readouterr().out
    groups, run = json.loads(out.read_text())["groups"], load_run(directory, "cpu")
    assert [(name, group["images"]) for name, group in groups.items()] == [
        ("ward 9", 12),
        ("ward 10", 12),
        ("(missing)", 6),
    ]
    rows = table[(table["split"] == "test") & (table["Site"] == "ward 9")]
    predicted = run.predict(*rows["image"]).loc[map(str, rows["image"]), "red"] >= run.thresholds["red"]
    assert groups["ward 9"]["per_class"]["red"]["ppv"] == pytest.approx(precision_score(rows["red"], predicted))
    with pytest.raises(ValueError, match=r"cannot group by 'sex'.*has no column 'sex'"):
        run.evaluate(group_by="sex")


def test_two_class_run_applies_threshold_and_marks_outliers(findings_csv, tmp_path, caplog):
    table, rng = pd.read_csv(findings_csv), np.random.default_rng(0)
    images, is_test = [str(findings_csv.parent / name) for name in table["image"]], table["split"] == "test"
    labels = np.array(["normal", "pneumonia"])[table["red"]]
    table[["split"]].assign(image=images, label=labels).to_csv(tmp_path / "labels.csv", index=False)
    features = rng.normal(5, 1, (len(table), 32)) + 0.4 * table[["red"]].to_numpy()
    features[0, :16] *= -1
    np.savez(tmp_path / "features.npz", features=features, images=images)
    settings = {"features": tmp_path / "features.npz", "noise": "none", "target_sensitivity": 0.99}
    metrics = run_training(create_tiny_config(tmp_path / "labels.csv", epochs=1, **settings), tmp_path / "run").metrics

    run = load_run(tmp_path / "run", "cpu")
    result = run.predict(*images[:30], features=settings["features"], details=True).loc[images[:30]]
    is_positive = result["pneumonia"] > metrics["thresholds"]["pneumonia"]
    assert (result["predicted"] == "pneumonia").equals(is_positive)
    assert is_positive.sum() > (result["pneumonia"] > 0.5).sum()
    assert metrics["test"]["accuracy"] == pytest.approx((result["predicted"] == labels[is_test]).mean())
    assert result["outlier"].tolist() == [1] + [0] * 29
    assert "unreliable for 1 image unlike the training data" in caplog.text


def test_evaluate_without_test_split_scores_held_out_images(class_directories, tmp_path):
    data = write_class_directories(tmp_path / "data", train=40, test=0)
    metrics = run_training(create_tiny_config(data, epochs=1), tmp_path / "run").metrics["val"]
    run = load_run(tmp_path / "run", "cpu")
    copy = shutil.copytree(data, tmp_path / "copy")
    for result in run.evaluate(resamples=0), run.evaluate(copy, resamples=0):
        assert (result["split"], result["per_class"]) == ("val", metrics["per_class"])
    other = run.evaluate(class_directories / "test", resamples=0)
    assert (other["split"], other["images"]) == ("all", 30)
    (data / "train/blue/0.png").unlink()
    assert run.evaluate(resamples=0)["images"] == metrics["images"]
    (tmp_path / "run/training-set.safetensors").unlink()
    with pytest.raises(ValueError, match="has changed, so the images held out of it are unknown"):
        run.evaluate()


def test_evaluate_with_fewer_classes_keeps_class_indices(finished_trainer, class_directories, tmp_path):
    for name in ("green", "red"):
        shutil.copytree(class_directories / "test" / name, tmp_path / name)
    result = load_run(finished_trainer.session.directory.path, "cpu").evaluate(tmp_path, resamples=0)
    assert result["accuracy"] > 0.9
    assert result["auc_classes"] == "2 of 3"


def test_model_file_alone_predicts_and_contains_no_path(finished_trainer, class_directories, tmp_path):
    shutil.copy(finished_trainer.session.directory.path / "model.safetensors", tmp_path)
    assert str(class_directories).encode() not in (tmp_path / "model.safetensors").read_bytes()
    run, image = load_run(tmp_path, "cpu"), class_directories / "test/red/2.png"
    table = run.predict(image)
    assert run.predict(image, details=True)["uncertainty"].item() == pytest.approx(1 - table["red"].item())
    assert list(table.columns) == list(CLASSES)
    assert table.iloc[0].idxmax() == "red"


def test_write_predictions_escapes_formulas_and_overwrites_only_predictions(class_directories, tmp_path, monkeypatch):
    data = shutil.copytree(class_directories / "test", tmp_path / "data")
    (data / "red").rename(data / "=1+1")
    run_training(create_tiny_config(data, epochs=1), tmp_path / "run")
    monkeypatch.chdir(data)
    run, file = load_run(tmp_path / "run", "cpu"), tmp_path / "out.csv"
    assert [run.write_predictions(file, "=1+1") for _ in range(2)] == [10, 10]
    table = pd.read_csv(file)
    assert list(table.columns) == ["image", "'=1+1", "blue", "green", "uncertainty", "predicted"]
    assert table["image"].str.startswith("'=1+1/").all()
    assert table.iloc[:, 1:4].to_numpy() == pytest.approx(run.predict("=1+1").to_numpy(), abs=1e-12)
    file.write_text("image,label\n")
    with pytest.raises(FileExistsError, match="does not hold predictions"):
        run.write_predictions(file, "=1+1")


def test_load_run_rejects_foreign_or_newer_model(finished_trainer, tmp_path):
    weights, header = read_tensors(finished_trainer.session.directory.path / "model.safetensors")
    file = tmp_path / "model.safetensors"
    for change, message in [
        ({"format_version": 4}, "format version 4, but this gmmhm reads versions 1 to 3"),
        ({"classes": ["one", "two"]}, "does not hold the model that it describes"),
        ({"config": header["config"] | {"backbone": "local-dir:/nowhere/test_resnet"}}, "timm has no backbone"),
    ]:
        write_tensors(file, weights, header | change)
        with pytest.raises(ValueError, match=message):
            load_run(tmp_path, "cpu")
    for write in (lambda: save_file(weights, file), lambda: torch.save(weights, file)):
        write()
        with pytest.raises(ValueError, match="gmmhm did not write it"):
            load_run(tmp_path, "cpu")


@pytest.mark.parametrize("trainer_name", ["finished_trainer", "findings_trainer"])
@pytest.mark.usefixtures("finished_trainer")  # so that it is set up before `short_audit_fit`
def test_onnx_export_matches_predictions(request, tmp_path, trainer_name):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime, which has no Python 3.15 build")
    trainer = request.getfixturevalue(trainer_name)
    shutil.copy(trainer.session.directory.path / "model.safetensors", tmp_path)
    run, files = load_run(tmp_path, "cpu"), list(trainer.session.manifest.paths[:5])
    file = run.export()
    assert b"site-packages" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"], metadata["multilabel"]) == (list(CLASSES), trainer_name == "findings_trainer")
    assert metadata["thresholds"] == (run.thresholds and [*run.thresholds.values()])
    mean, std = (np.float32(metadata["preprocessing"][name])[:, None, None] for name in ("mean", "std"))
    images = next(load_file_batches(files, run.preprocessing, 5)).images.numpy() * std + mean
    assert session.run(None, {"images": images})[0] == pytest.approx(run.predict(*files).to_numpy(), abs=1e-5)


def test_export_without_onnxruntime_names_remedy(finished_trainer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "gmmhm_fast.evaluation.onnx_export", raising=False)
    with pytest.raises(ImportError, match=r"pip install onnx onnxruntime onnxscript` on Python 3\.14"):
        load_run(finished_trainer.session.directory.path, "cpu").export(tmp_path / "model.onnx")

"""`gmmhm embed`, and runs with `--features`."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from gmmhm_fast import Trainer, load_run
from gmmhm_fast.data import read_manifest
from gmmhm_fast.training.embedding import write_features
from tests.models.support import edit_header, save_timm_model
from tests.support import assert_same_run, create_tiny_config, interrupt_before_epoch, read_audit, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")

EMBED_OPTIONS = ("--backbone", "test_resnet", "--weights", "none", "--image-size", 16, "--device", "cpu")


def write_class_features(path, data, offset=0.0):
    """Write features that identify each image's class, in an order other than the dataset's."""
    manifest, rng = read_manifest(data), np.random.default_rng(0)
    values = np.eye(3)[manifest.targets].repeat(20, axis=1) + rng.normal(offset, 0.1, (len(manifest), 60))
    order = rng.permutation(len(manifest))
    np.savez(path, features=values[order], images=manifest.paths[order].astype(str))
    return path


@pytest.mark.parametrize("is_repository", [False, True])
def test_embedded_features_give_the_frozen_run(data, tmp_path, is_repository):
    path, config = tmp_path / "features.safetensors", create_tiny_config(data, freeze_backbone=True, epochs=2)
    if is_repository:
        save_timm_model(tmp_path / "private/encoder")
        config = replace(config, backbone=tmp_path / "private/encoder", weights="pretrained")
    write_features(config, path)
    assert b"private" not in path.read_bytes()
    expected = run_training(config, tmp_path / "frozen")
    shutil.rmtree(tmp_path / "private", ignore_errors=True)
    config = replace(config, features=path, backbone="resnet50", image_size=224, freeze_backbone=False)
    actual = run_training(config, tmp_path / "run")
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)
    assert read_audit(tmp_path / "run").equals(read_audit(tmp_path / "frozen"))
    with pytest.raises(ValueError, match="omit --features"):
        load_run(tmp_path / "run", "cpu").predict(data / "test", features=path)
    path.unlink()
    first, second = (load_run(tmp_path / name, "cpu").predict(data / "test") for name in ("run", "frozen"))
    assert first.equals(second)


def test_embedded_features_follow_content_and_reject_stale_images(data, tmp_path):
    data, path = shutil.copytree(data, tmp_path / "data"), tmp_path / "features.safetensors"
    config = create_tiny_config(data, features=path)
    write_features(config, path)

    def read_image_features(name):
        session = Trainer(config, tmp_path / "run").session
        return session.features.values[session.manifest.images.tolist().index(name)]

    expected = read_image_features("train/red/2.png")
    moved = (data / "train/red/2.png").rename(data / "train/blue/moved.png")
    assert read_image_features("train/blue/moved.png").equal(expected)
    moved.write_bytes(moved.read_bytes() + b"\0")
    with pytest.raises(ValueError, match=r"no features for 1 image \(train/blue/moved.png\). Run `gmmhm embed`"):
        Trainer(config, tmp_path / "run")
    moved.replace(data / "train/blue/0.png")
    with pytest.raises(ValueError, match=r"is stale: .* 1 image \(train/blue/0.png\)"):
        Trainer(config, tmp_path / "run")
    edit_header(path, lambda header: header.update(backbone="hf-hub:owner/model"))
    with pytest.raises(ValueError, match="timm has no backbone"):
        Trainer(config, tmp_path / "run")


def test_embed_overwrites_only_its_own_file(data, tmp_path, run_cli, finished_trainer):
    model = shutil.copy(finished_trainer.session.directory.path / "model.safetensors", tmp_path)
    save_timm_model(tmp_path / "encoder")
    (tmp_path / "labels.csv").write_text("image,label")
    for path in (tmp_path / model, tmp_path / "encoder/model.safetensors", tmp_path / "labels.csv"):
        content = path.read_bytes()
        exit_code, _, errors = run_cli("embed", data, "--out", path, *EMBED_OPTIONS)
        assert (exit_code, errors.count("\n"), path.read_bytes()) == (1, 1, content)
    contents = set()
    for seed in (0, 1):
        exit_code, out, _ = run_cli("embed", data, "--out", tmp_path / "f.safetensors", "--seed", seed, *EMBED_OPTIONS)
        assert (exit_code, "for 54 images" in out) == (0, True)
        contents.add((tmp_path / "f.safetensors").read_bytes())
    assert len(contents) == 2


def test_external_features_support_audit_verdicts_predict_and_evaluate(data, tmp_path, run_cli):
    path, run = write_class_features(tmp_path / "own.npz", data), tmp_path / "run"
    (tmp_path / "verdicts.csv").write_text("image,verdict,label\ntrain/red/2.png,relabel,blue")
    options = "--features", path, "--verdicts", tmp_path / "verdicts.csv", "--image-size", 16, "--device", "cpu"
    assert run_cli("audit", data, "--out", run, "--batch-size", 8, "--epochs", 6, *options)[::2] == (0, "")
    assert read_audit(run).set_index("image").loc["train/red/2.png", "given"] == "blue"
    assert str(path) not in (run / "report.html").read_text()
    assert load_run(run, "cpu").evaluate(resamples=0)["accuracy"] == 1

    predict = "predict", run, data / "test/red", "--out", tmp_path / "p.csv"
    assert "pass them with --features" in run_cli(*predict)[2]
    assert run_cli(*predict, "--features", path)[0] == 0
    assert pd.read_csv(tmp_path / "p.csv")["predicted"].tolist() == ["red"] * 3
    assert "pass them with --features" in run_cli("evaluate", run, data / "test")[2]
    assert "Accuracy 1.0000" in run_cli("evaluate", run, data / "test", "--features", path, "--resamples", 0)[1]
    assert "no backbone to export" in run_cli("export", run)[2]
    write_class_features(path, data, offset=1)
    assert "the features have changed" in run_cli("evaluate", run)[2]
    np.savez(path, features=np.ones((1, 5)), images=["0.png"])
    assert "has 5 features" in run_cli(*predict, "--features", path)[2]


def test_resume_accepts_moved_features_and_rejects_changed_ones(data, tmp_path):
    path, run = write_class_features(tmp_path / "own.npz", data), tmp_path / "run"
    config = create_tiny_config(data, features=path, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, run), 2).fit()
    moved = replace(config, features=path.rename(tmp_path / "moved.npz"))
    with pytest.raises(FileNotFoundError, match="pass its path with --features"):
        Trainer(config, run, resume=True)
    run_training(moved, run, resume=True)
    run_training(moved, tmp_path / "uninterrupted")
    assert_same_run(run, tmp_path / "uninterrupted")
    write_class_features(path, data, offset=1)
    with pytest.raises(ValueError, match="the features have changed"):
        Trainer(config, run, resume=True)
    with pytest.raises(ValueError, match=r"features was .* and is now none"):
        Trainer(replace(config, features="none"), run, resume=True)

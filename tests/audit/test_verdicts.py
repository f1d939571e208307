"""Verdicts on labels, and the runs that are given them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from gmmhm_fast import Trainer, load_run
from gmmhm_fast.artifacts.evidence import read_evidence
from gmmhm_fast.audit.labeled_dataset import load_labeled_dataset, load_manifest
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.runtime.progress import Progress
from tests.support import (
    CLASSES,
    assert_same_run,
    create_tiny_config,
    interrupt_before_epoch,
    read_audit,
    run_training,
    write_class_directories,
)

HEADER = "image,finding,given,verdict,label\n"


@pytest.fixture
def load_with_verdicts(tmp_path):
    """Return a function that loads a dataset with the verdicts in `text`."""

    def load_dataset(data, text, **settings):
        (tmp_path / "verdicts.csv").write_text(text)
        config = create_tiny_config(data, verdicts=tmp_path / "verdicts.csv", **{"noise": "none"} | settings)
        return load_labeled_dataset(config, load_manifest(config), Preprocessing(32), torch.device("cpu"), Progress())

    return load_dataset


def summarize_verdicts(data):
    """The confirmed labels, by image or by image and finding, and the images that are left out."""
    manifest = data.dataset.manifest
    rows, *columns = np.nonzero(data.confirmed)
    keys = zip(manifest.images[rows], np.array(CLASSES)[columns[0]], strict=True) if columns else manifest.images[rows]
    excluded = manifest.images[~np.isin(manifest.splits, ["train", "val", "test"])]
    return dict(zip(keys, data.labels[data.confirmed].tolist(), strict=True)), excluded.tolist()


def test_second_round_applies_verdicts_after_synthetic_noise(finished_trainer, tmp_path):
    manifest, table = finished_trainer.session.manifest, read_audit(finished_trainer.session.directory.path)
    in_train = table.image.isin(manifest.images[manifest.rows("train")])
    confirmed, relabeled, unsure, unusable = table[in_train].head(4).itertuples()
    lines = [
        f"{confirmed.image},,{confirmed.given},confirm,",
        f"{relabeled.image},,{relabeled.given},relabel,{relabeled.suggested}",
        f"{unsure.image},,{unsure.given},unsure,",
        f"{unusable.image},,{unusable.given},unusable,",
    ]
    (tmp_path / "verdicts.csv").write_text(HEADER + "\n".join(lines))
    second = run_training(replace(finished_trainer.config, verdicts=tmp_path / "verdicts.csv"), tmp_path / "run")

    assert manifest.images[second.session.data.labels != finished_trainer.session.data.labels].tolist() == [
        relabeled.image
    ]
    assert manifest.images[second.session.manifest.splits != manifest.splits].tolist() == [unusable.image]
    assert second.tracker.epochs_seen[manifest.images == unusable.image].item() == 0
    wrong = manifest.images == confirmed.image
    assert finished_trainer.tracker.flagged[wrong].item()
    assert not second.tracker.flagged[wrong].item()

    after = read_audit(tmp_path / "run").set_index("image")
    assert set(table.image) - set(after.index) == {unusable.image}
    assert after.tail(2).given.to_dict() == {confirmed.image: confirmed.given, relabeled.image: relabeled.suggested}
    assert after.flagged[[confirmed.image, relabeled.image, unsure.image]].tolist() == [0, 0, 1]
    stored_lines = [",".join(row.values()) for row in read_evidence(tmp_path / "run").verdicts]
    reviewed = (confirmed, relabeled, unsure, unusable)
    assert stored_lines == [f"{line},{row.digest}," for line, row in zip(lines, reviewed, strict=True)]
    assert str(tmp_path).encode() not in (tmp_path / "run/model.safetensors").read_bytes()


def test_unsure_verdict_changes_nothing(finished_trainer, tmp_path):
    (tmp_path / "verdicts.csv").write_text("image,verdict\ntrain/red/2.png,unsure")
    run_training(replace(finished_trainer.config, verdicts=tmp_path / "verdicts.csv"), tmp_path / "run")
    for name in ("model.safetensors", "audit.csv"):
        assert (tmp_path / "run" / name).read_bytes() == (finished_trainer.session.directory.path / name).read_bytes()


def test_run_stores_verdicts_for_resume_and_evaluate(tmp_path):
    data, file = write_class_directories(tmp_path / "data", train=45, test=0), tmp_path / "verdicts.csv"
    manifest = Trainer(create_tiny_config(data), tmp_path / "run").session.manifest
    first, second, *_ = manifest.images[manifest.rows("val")]
    file.write_text(f"image,verdict,label\n{first},unusable\n{second},relabel,red")
    config = create_tiny_config(data, verdicts=file, epochs=2)
    whole = run_training(config, tmp_path / "run")
    whole_directory = whole.session.directory.path.rename(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "run"), 2).fit()

    file.write_text(f"image,verdict\n{first},unusable")
    for other in (config, replace(config, verdicts="none")):
        with pytest.raises(ValueError, match="the verdicts have changed"):
            Trainer(other, tmp_path / "run", resume=True)
    file.unlink()
    run_training(config, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", whole_directory)
    result = load_run(whole_directory).evaluate(resamples=0)
    assert result["images"] == len(manifest.rows("val")) - 1
    assert result["per_class"] == whole.metrics["val"]["per_class"]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "train/red/2.png,,red,relabel,blue\ntrain/green/31.png,,green,confirm,\ntrain/blue/33.png,,,unusable,",
        "Review\n\nVerdict;Image;Label\nRelabelled;Train\\Red\\2.PNG;BLUE\nConfirmed;31.png\n\nunusable;./blue/33.png;",
        "image,score,verdict,label\ntrain/red/2.png,3,relabel,blue\n40.png,2,,\n31.png,1,confirm,green\n33.png,0,unusable,",
        "image,verdict,label\n31.png,unsure\n31.png,confirm\n31.png,relabel,green\n33.png,unusable"
        "\ntrain/red/2.png,relabel,blue",
        HEADER + "train/red/2.png,,red,relabel,blue\ntrain/green/31.png,,red,relabel,green\n33.png,,red,unusable,",
    ],
    ids=["downloaded", "typed", "audit.csv filled in", "repeated", "dataset corrected since"],
)
def test_verdict_file_variants_give_same_decisions(load_with_verdicts, class_directories, text):
    assert summarize_verdicts(load_with_verdicts(class_directories, text)) == (
        {"train/red/2.png": 0, "train/green/31.png": 1},
        ["train/blue/33.png"],
    )


def test_multilabel_verdicts_apply_per_finding(load_with_verdicts, findings_csv):
    before = findings_csv.read_bytes()
    rows = "34.png,Blue,-1,relabel,yes\n40.png,red,,relabel,0.0\n41.png,red,,relabel,1\n41.png,green,,unusable,"
    assert summarize_verdicts(load_with_verdicts(findings_csv, HEADER + rows)) == (
        {("34.png", "blue"): 1, ("40.png", "red"): 0, ("41.png", "red"): 1},
        ["41.png"],
    )
    assert findings_csv.read_bytes() == before


@pytest.mark.parametrize(
    ("data", "rows", "message"),
    [
        (
            "class_directories",
            "31.png,,,keep,",
            "line 2: the verdict must be confirm, relabel, unsure or unusable, not 'keep'",
        ),
        ("class_directories", "31.png,,,,red", "line 2: the verdict must be"),
        ("class_directories", "31.png,,,,", "has no row with a verdict"),
        ("class_directories", "absent.png,,,unusable,", "line 2: .* has no image 'absent.png'"),
        ("class_directories", "2.png,,,confirm,", "may be test/red/2.png, train/red/2.png"),
        ("class_directories", "31.png,,,relabel,rose", "must be one of blue, green, red, not 'rose'"),
        ("class_directories", "31.png,,,relabel,", "must be one of blue, green, red, not ''"),
        ("class_directories", "31.png,,,confirm,red", "write relabel for 'red'"),
        ("class_directories", "31.png,red,,confirm,", "the finding must be empty"),
        ("class_directories", "31.png,,red,confirm,", "as 'red', but its label is now 'green'"),
        ("class_directories", "31.png,,red,relabel,blue", "as 'red', but its label is now 'green'"),
        (
            "class_directories",
            "31.png,,,confirm,\n31.png,,,relabel,red",
            r"line 3 \(label red\) contradicts .*line 2 \(label green\) on train/green/31",
        ),
        ("class_directories", "31.png,,,confirm,\n31.png,,,unusable,", r"line 3 \(unusable\) contradicts .*line 2"),
        ("findings_csv", "40.png,,,confirm,", "the finding must be one of blue, green, red, not ''"),
        ("findings_csv", "40.png,red,,relabel,2", "must be 0 or 1, not '2'"),
        ("findings_csv", "40.png,red,,relabel,", "must be 0 or 1, not ''"),
        ("findings_csv", "40.png,red,,relabel,-1", "must be 0 or 1, not '-1'"),
        ("findings_csv", "34.png,blue,,confirm,", "is uncertain"),
    ],
)
def test_invalid_verdict_error_names_line(request, load_with_verdicts, data, rows, message):
    with pytest.raises(ValueError, match=message):
        load_with_verdicts(request.getfixturevalue(data), HEADER + rows)


def test_verdicts_on_test_and_skipped_images_are_ignored(load_with_verdicts, tmp_path):
    data = write_class_directories(tmp_path / "data", train=12, test=3)
    (data / "train/red/broken.png").write_text("no image")
    text = "image,verdict,label\ntest/red/2.png,relabel,blue\ntest/blue/0.png,unusable\nbroken.png,confirm"
    result = load_with_verdicts(data, text, skip_bad_images=True)
    assert summarize_verdicts(result) == ({}, [])
    notes = "\n".join(result.dataset.manifest.notes)
    assert "Ignored 2 verdicts on test images" in notes
    assert "Ignored 1 verdict on skipped images: train/red/broken.png" in notes


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("2.png,confirm", ({"train/red/2.png": 2, "train/blue/a.png": 2, "train/red/b.png": 2}, [])),
        ("2.png,unusable", ({}, ["train/blue/a.png", "train/red/2.png", "train/red/b.png"])),
        ("2.png,confirm\na.png,confirm", ({"train/red/2.png": 2, "train/blue/a.png": 0}, [])),
    ],
)
def test_identical_files_share_verdict_unless_verdicts_conflict(load_with_verdicts, tmp_path, rows, expected):
    data = write_class_directories(tmp_path / "data", train=12, test=0)
    for copy in ("blue/a.png", "red/b.png"):
        shutil.copy(data / "train/red/2.png", data / "train" / copy)
    assert summarize_verdicts(load_with_verdicts(data, "image,verdict\n" + rows)) == expected


def test_escaped_formula_name_is_unescaped(load_with_verdicts, tmp_path):
    data = write_class_directories(tmp_path / "data", train=12, test=0) / "train"
    (data / "red").rename(data / "=1+1")
    result = load_with_verdicts(data, HEADER + "'=1+1/2.png,,'=1+1,confirm,\nblue/0.png,,blue,relabel,'=1+1")
    assert summarize_verdicts(result) == ({"=1+1/2.png": 0, "blue/0.png": 0}, [])

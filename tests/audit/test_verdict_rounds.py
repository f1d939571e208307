"""Verdicts over several files and rounds, on a dataset that changes between them."""

import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.artifacts.files import write_csv
from gmmhm_fast.audit.labeled_dataset import load_labeled_dataset, load_manifest
from gmmhm_fast.audit.verdicts.csv_file import COLUMNS
from gmmhm_fast.cli import main
from gmmhm_fast.cli.options import merge_settings
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.report import write_report
from gmmhm_fast.runtime.progress import Progress
from tests.report.support import read_script_data
from tests.support import (
    create_tiny_config,
    interrupt_before_epoch,
    read_audit,
    run_training,
    write_class_directories,
    write_image,
)

TYPED_HEADER = "image,verdict,label"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """blue/0.png, green/1.png, red/2.png, blue/3.png and so on, below the working directory."""
    monkeypatch.chdir(tmp_path)
    return write_class_directories(tmp_path, train=12, test=0) / "train"


def write_lines(path, *lines):
    with open(path, "w") as file:
        file.write("\n".join(lines))
    return path


def create_config(data, verdicts):
    return create_tiny_config(data, verdicts=verdicts, noise="none", val_fraction=0, epochs=1, method="ce")


def load_dataset(data, verdicts):
    config = create_config(data, verdicts)
    return load_labeled_dataset(config, load_manifest(config), Preprocessing(32), torch.device("cpu"), Progress())


def get_decisions(dataset):
    manifest = dataset.manifest
    names = np.where(manifest.splits == "", "unusable", np.array(manifest.classes)[dataset.labels])
    mask = dataset.confirmed | (manifest.splits == "")
    return dict(zip(manifest.images[mask], names[mask], strict=True))


def store_verdicts(data, paths, output_path):
    """Write the rows that a run stores for `paths`."""
    write_csv(data.parent / output_path, COLUMNS, [row.values() for row in load_dataset(data, paths).verdicts])
    return output_path


def test_verdict_files_accumulate_from_python_yaml_and_options(data, tmp_path):
    first = write_lines(tmp_path / "a.csv", TYPED_HEADER, "blue/0.png,relabel,red")
    second = write_lines("b,c.csv", TYPED_HEADER, "green/1.png,unusable", "blue/0.png,relabel,red")
    dataset = load_dataset(data, [first, second, "a.csv"])
    assert get_decisions(dataset) == {"blue/0.png": "red", "green/1.png": "unusable"}
    assert len(dataset.verdicts) == 2

    config = TrainConfig(verdicts=[first, second])
    assert TrainConfig(verdicts=first).verdicts == TrainConfig(verdicts=[first]).verdicts == str(first)
    assert TrainConfig.from_yaml(write_lines("both.yaml", config.to_yaml())) == config
    settings_path = write_lines("one.yaml", "verdicts: a.csv")
    assert merge_settings({"verdicts": [second]}, settings_path, None) == config
    assert merge_settings({"verdicts": ["none"]}, settings_path, None).verdicts == "none"


def test_contradiction_names_both_lines_and_revision_resolves_it(data):
    first = write_lines("a.csv", TYPED_HEADER, "red/2.png,confirm", "blue/0.png,relabel,red", "green/1.png,unusable")
    second = write_lines("b.csv", "image,given,verdict,label", "blue/0.png,red,relabel,green")
    with pytest.raises(ValueError, match=r"b.csv, line 2 \(label green\) contradicts .*a.csv, line 3 .* write 1 in"):
        load_dataset(data, [first, second])

    write_lines(second, "image,given,verdict,label,revision", "blue/0.png,red,relabel,green,1", "1.png,,unsure,,1")
    stored = store_verdicts(data, [first, second], "stored.csv")
    for paths in ([first, second], [second, first], [stored], [stored, first]):
        assert get_decisions(load_dataset(data, paths)) == {"blue/0.png": "green", "red/2.png": "red"}


def test_stored_verdict_follows_content_and_rejects_replaced_image(data):
    typed = write_lines("typed.csv", TYPED_HEADER, "blue/0.png,relabel,red")
    stored = store_verdicts(data, typed, "stored.csv")
    expected_digest = "sha256-" + hashlib.sha256((data / "blue/0.png").read_bytes()).hexdigest()[:16]
    assert load_dataset(data, stored).verdicts[0]["digest"] == expected_digest

    (data / "blue/0.png").rename(data / "blue/renamed.png")
    write_image(data / "blue/0.png", [1, 0, 0], np.random.default_rng(5))
    assert get_decisions(load_dataset(data, stored)) == {"blue/renamed.png": "red"}
    (data / "blue/renamed.png").unlink()
    with pytest.raises(ValueError, match=r"line 2: the content of blue/0\.png has changed"):
        load_dataset(data, stored)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_complete_name_of_removed_image_is_not_matched_as_suffix(data, is_absolute):
    shutil.copytree(data / "blue", data / "site2/blue")
    (data / "blue/0.png").unlink()
    images = sorted(path if is_absolute else path.relative_to(data) for path in data.rglob("*.png"))
    labels = write_lines(data / "labels.csv", "image,label", *(f"{path},{path.parent.name}" for path in images))
    with pytest.raises(ValueError, match=r"has no image 'blue/0\.png'"):
        load_dataset(labels, write_lines("typed.csv", TYPED_HEADER, "blue/0.png,relabel,red"))


def test_suffix_matches_only_typed_names(data):
    dataset = load_dataset(data, write_lines("typed.csv", TYPED_HEADER, "0.png,confirm"))
    assert "Matched 1 name by path suffix: 0.png as blue/0.png" in dataset.manifest.notes
    for lines in (
        ("image,verdict,digest", "0.png,confirm,sha256-0123456789abcdef"),
        ("image,verdict,score,flagged", "0.png,confirm,1.5,1"),
    ):
        with pytest.raises(ValueError, match=r"has no image '0\.png'"):
            load_dataset(data, write_lines("written.csv", *lines))


def test_carried_out_verdicts_are_accepted(data):
    typed = write_lines("typed.csv", TYPED_HEADER, "blue/0.png,relabel,red", "green/1.png,unusable")
    stored = store_verdicts(data, typed, "stored.csv")
    (data / "blue/0.png").rename(data / "red/0.png")
    (data / "green/1.png").unlink()
    dataset = load_dataset(data, stored)
    assert get_decisions(dataset) == {"red/0.png": "red"}
    assert dataset.unreviewed[dataset.confirmed].tolist() == [0]  # the noise rate is still estimated from blue
    assert get_decisions(load_dataset(data, typed)) == {}  # without a digest, red/0.png may be another image
    assert get_decisions(load_dataset(data, store_verdicts(data, [typed, stored], "next.csv"))) == {"red/0.png": "red"}


def test_deleted_unusable_copy_does_not_contradict_identical_file(data):
    shutil.copy(data / "blue/0.png", data / "red/copy.png")
    typed = write_lines("typed.csv", TYPED_HEADER, "blue/0.png,confirm", "red/copy.png,unusable")
    stored = store_verdicts(data, typed, "stored.csv")
    (data / "red/copy.png").unlink()
    assert get_decisions(load_dataset(data, stored)) == {"blue/0.png": "blue"}


def test_command_lists_all_errors_of_all_files(data, capsys):
    write_lines("settings.yaml", create_config(data, "none").to_yaml())
    write_lines("a.csv", TYPED_HEADER, "0.png,keep", "absent.png,confirm", "3.png,confirm")
    write_lines("b.csv", TYPED_HEADER + ",revision", "1.png,relabel,pink", "3.png,unusable", "2.png,confirm,,last")
    with pytest.raises(SystemExit):
        main(["train", "--config", "settings.yaml", "--out", "run", "--verdicts", "a.csv", "--verdicts", "b.csv"])
    heading, *lines = capsys.readouterr().err.replace(f"{data.parent}/", "").splitlines()
    assert heading == "error: the verdicts have 5 errors:"
    expected = [f"- {name}.csv, line {line}" for name, line in zip("aabbb", (2, 3, 2, 3, 4), strict=True)]
    assert sorted(line[: len(expected[0])] for line in lines) == expected


def test_later_round_includes_earlier_verdicts(data, tmp_path):
    first = write_lines("first.csv", TYPED_HEADER, "blue/0.png,relabel,red", "green/1.png,unusable")
    run_training(create_config(data, first), "run")
    table = read_audit("run").query("image == 'red/2.png'").assign(verdict="relabel", label="blue")
    expected = {"blue/0.png": "red", "green/1.png": "unusable", "red/2.png": "blue"}
    table.to_csv("filtered.csv", sep=";")
    assert get_decisions(load_dataset(data, "filtered.csv")) == expected

    # Each page includes the verdicts of the pages before it.
    write_report("run", verdicts="filtered.csv")
    write_report("run", verdicts=[write_lines("c.csv", TYPED_HEADER + ",revision", "blue/0.png,relabel,green,1")])
    write_csv(tmp_path / "download.csv", COLUMNS, read_script_data(write_report("run"))["importedRows"])
    assert get_decisions(load_dataset(data, "download.csv")) == expected | {"blue/0.png": "green"}
    with pytest.raises(ValueError, match=r"d.csv, line 2 \(unusable\) contradicts .*line"):
        write_report("run", verdicts=write_lines("d.csv", TYPED_HEADER, "red/2.png,unusable"))

    shutil.move("run", "moved")
    with pytest.raises(ValueError, match=r"continues the verdicts in .*run/applied-verdicts\.csv"):
        load_dataset(data, "filtered.csv")
    assert get_decisions(load_dataset(data, ["filtered.csv", "moved/applied-verdicts.csv"])) == expected
    for version_table in (table, table.drop(columns=["digest", "earlier_verdicts"])):  # 0.1 wrote neither column
        version_table.to_csv("moved/audit.csv")
        assert get_decisions(load_dataset(data, "moved/audit.csv")) == expected


def test_resume_before_first_checkpoint_keeps_stored_verdicts(data):
    config = create_config(data, write_lines("a.csv", TYPED_HEADER, "blue/0.png,relabel,red"))
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, "run"), 1).fit()
    config = replace(config, verdicts=write_lines("b.csv", TYPED_HEADER, "green/1.png,confirm"))
    decisions = get_decisions(Trainer(config, "run", resume=True).session.data)
    assert decisions == {"blue/0.png": "red", "green/1.png": "green"}

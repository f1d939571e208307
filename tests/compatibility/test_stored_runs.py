"""Runs that 0.1.0 stored, after they and their datasets have moved."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from gmmhm_fast import load_run
from gmmhm_fast.report import write_report
from tests.compatibility.assertions import (
    INFERENCE_TOLERANCE,
    TRAINING_TOLERANCE,
    assert_contains,
    assert_same_run,
    assert_same_table,
    read_header,
    read_json,
)
from tests.compatibility.support import COMPARISON_ARGUMENTS, STORED_RUNS, run_command

pytestmark = pytest.mark.usefixtures("workspace")
for_each_run = pytest.mark.parametrize("name", STORED_RUNS)

# Every status of a mixture that evidence.safetensors can hold in format version 1.
MIXTURE_STATUSES = [
    "split by the mixture",
    "too few losses",
    "all losses are equal",
    "the two components are too close for so few labels",
    "one Gaussian fits a rare label's losses as well as two",
    "most of a rare label would be flagged, and rarity alone raises its loss",
]


def copy_run(source):
    return shutil.copytree(source, Path("run"))


def read_evidence_text(run):
    return json.loads(load_file(run / "evidence.safetensors")["text"].numpy().tobytes())


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def summarize_report(run):
    """The number of embedded JPEG images, and the image names that the page contains."""
    page = (run / "report.html").read_text("utf-8")
    return page.count("data:image/jpeg"), set(re.findall(r"[\w/]+\.png", page))


@for_each_run
def test_predict_from_model_file_alone_matches_stored_output(name):
    Path("run").mkdir()
    shutil.copy(f"finished/{name}/model.safetensors", "run")
    shutil.copytree("scans/test", "images")
    run_command("predict run images --out predictions.csv")
    actual, expected = pd.read_csv("predictions.csv"), pd.read_csv(f"expected/{name}.csv")
    expected["image"] = expected["image"].str.replace("scans/test", "images")
    assert list(actual) == list(expected)
    assert_contains(actual.to_dict("list"), expected.to_dict("list"), INFERENCE_TOLERANCE)


@for_each_run
def test_evaluate_matches_stored_output(name):
    run_command(f"evaluate finished/{name} {STORED_RUNS[name].data} --resamples 20 --out metrics.json")
    assert_contains(read_json(Path("metrics.json")), read_json(Path(f"expected/{name}.json")), INFERENCE_TOLERANCE)


def test_load_run_predictions_match_stored_output():
    actual = load_run("finished/whole_multilabel_hm").predict("scans/test")
    expected = pd.read_csv("expected/whole_multilabel_hm.csv", index_col="image").drop(columns="predicted")
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=INFERENCE_TOLERANCE)


@for_each_run
def test_report_has_stored_gallery_and_storage_id(name):
    run = copy_run(f"finished/{name}")
    (run / "report.html").unlink()
    run_command(f"report run --data {STORED_RUNS[name].data}")
    image_count, image_names = summarize_report(run)
    assert image_count > 0
    assert (image_count, image_names) == summarize_report(Path("finished", name))
    # The browser's local storage holds a review's progress under this id.
    assert read_evidence_text(run)["id"] in (run / "report.html").read_text("utf-8")


def test_write_report_reads_every_stored_mixture_status():
    run = copy_run("finished/frozen_multilabel_verdicts")  # 3 findings × 2 values: one mixture for each status
    path = run / "evidence.safetensors"
    text = bytearray(json.dumps(read_evidence_text(run) | {"mixtures": MIXTURE_STATUSES}), "ascii")
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(
        tensors | {"text": torch.frombuffer(text, dtype=torch.uint8)}, path, {"gmmhm": json.dumps(read_header(path))}
    )
    (run / "report.html").unlink()
    write_report(run, verdicts=None, data="findings/labels.csv")
    assert summarize_report(run) == summarize_report(Path("finished/frozen_multilabel_verdicts"))


@for_each_run
def test_resume_interrupted_run_matches_uninterrupted_run(name):
    run = copy_run(f"interrupted/{name}")
    stored_epochs = read_header(run / "checkpoint.safetensors")["curves"]
    run_command(f"{STORED_RUNS[name].command} {STORED_RUNS[name].data} --out run --resume")
    assert_same_run(run, Path("finished", name))
    # Equal timings show that the stored epochs were not repeated.
    assert len(stored_epochs) == 2
    assert_contains(pd.read_csv(run / "curves.csv")["seconds"][:2], [row["seconds"] for row in stored_epochs], 1e-9)


@pytest.mark.parametrize("name", ["frozen_multilabel_verdicts", "whole_multiclass_teacher"])
def test_resume_finished_run_keeps_results(name):
    run, expected = copy_run(f"finished/{name}"), Path("finished", name)
    run_command(f"train {STORED_RUNS[name].data} --config {expected}/config.yaml --out run --resume")
    assert_same_run(run, expected)
    assert (run / "checkpoint.safetensors").read_bytes() == (expected / "checkpoint.safetensors").read_bytes()


def test_resume_with_changed_setting_is_refused(capsys):
    copy_run("interrupted/whole_multiclass_teacher")
    run_command("train scans --out run --resume --temperature 2", expected_status=1)
    assert "temperature" in capsys.readouterr().err


def test_resume_with_changed_backbone_weights_is_refused(capsys):
    run = copy_run("interrupted/frozen_multiclass_teacher")
    Path("hub").rename("original_hub")
    path = next(shutil.copytree("original_hub", Path("hub")).rglob("model.safetensors"))
    save_file({key: tensor * 2 for key, tensor in load_file(path).items()}, path)
    modification_times = get_modification_times(run)
    run_command("train scans --out run --resume", expected_status=1)
    assert "backbone" in capsys.readouterr().err
    assert get_modification_times(run) == modification_times


def assert_same_comparison_tables(directory, tolerance):
    for name in ("table.csv", "runs.csv"):
        assert_same_table(directory / name, Path("finished/comparison", name), tolerance)
    assert "gmm-hm" in (directory / "table.md").read_text("utf-8")


def test_compare_finished_comparison_writes_tables_without_training():
    directory = copy_run("finished/comparison")
    for name in ("table.csv", "runs.csv"):  # table.md stays, and must be recognised as the comparison's own file
        (directory / name).unlink()
    modification_times = get_modification_times(directory / "runs")
    run_command(f"compare {COMPARISON_ARGUMENTS} --out run")
    assert get_modification_times(directory / "runs") == modification_times
    assert_same_comparison_tables(directory, 1e-9)


def test_compare_interrupted_comparison_trains_only_unfinished_runs():
    directory = copy_run("interrupted/comparison")
    finished_runs = [path.parent for path in directory.rglob("outcome.safetensors")]
    modification_times = [get_modification_times(run) for run in finished_runs]
    run_command(f"compare {COMPARISON_ARGUMENTS} --out run")
    assert len(finished_runs) == 2
    assert [get_modification_times(run) for run in finished_runs] == modification_times
    for expected in Path("finished/comparison").glob("runs/*/*/seed-1"):
        assert_same_run(directory / expected.relative_to("finished/comparison"), expected)
    assert_same_comparison_tables(directory, TRAINING_TOLERANCE)

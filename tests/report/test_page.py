"""`write_report`: the text of the page, and the selection and encoding of its gallery."""

import base64
import html
import io
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from gmmhm_fast import TrainConfig
from gmmhm_fast.artifacts.evidence import read_evidence
from gmmhm_fast.artifacts.noise_estimate import NoiseEstimate
from gmmhm_fast.report import gallery, review_queue, write_report
from tests.report.support import (
    create_audit_fields,
    read_gallery_images,
    read_script_data,
    run_cli,
    write_synthetic_run,
)
from tests.support import create_tiny_config, run_training, write_class_directories, write_findings_csv


def make_verdict_row(image, verdict, finding=""):
    return {"image": image, "finding": finding, "given": "", "verdict": verdict, "label": ""}


@pytest.mark.parametrize(
    ("settings", "test_count", "expected_text"),
    [
        ({"method": "ce"}, 9, "Measured on 9 test images"),
        ({"method": "hm", "epochs": 1}, 0, "these images also chose the epoch"),
        ({"split_rule": "paper", "val_fraction": 0}, 0, "accuracy is unknown"),
    ],
)
def test_report_describes_evaluation_split_and_lists_flagged_images(tmp_path, settings, test_count, expected_text):
    run_training(
        create_tiny_config(write_class_directories(tmp_path / "data", 45, test_count), **({"epochs": 2} | settings)),
        tmp_path / "run",
    )
    report_path = write_report(tmp_path / "run")
    text, audit = report_path.read_text(), pd.read_csv(tmp_path / "run" / "audit.csv")
    assert expected_text in text
    assert "merely hard to read" in text
    assert not re.search(r"\bnan\b", text.partition('id="data"')[0], re.IGNORECASE)
    assert set(audit.image[audit.flagged == 1]) <= set(read_gallery_images(report_path))
    assert str(tmp_path) not in text


@pytest.mark.usefixtures("short_audit_fit")
def test_gallery_excludes_uncertain_findings(tmp_path, monkeypatch):
    monkeypatch.setattr(review_queue, "MIN_LABELS", 500)
    run_training(
        create_tiny_config(write_findings_csv(tmp_path / "data", 70), epochs=1, noise="none"), tmp_path / "run"
    )
    items = read_script_data(write_report(tmp_path / "run"))["items"]
    audit = pd.read_csv(tmp_path / "run" / "audit.csv", dtype=str)
    assert len(audit) < 40 * 3
    page = re.sub(r"base64,[^\"]+|sha256-[^']+?'", "", (tmp_path / "run" / "report.html").read_text())
    assert not re.search(r"\bp\d+\b", page), "a patient ID is in the report"
    assert sorted(item["csvCells"] for item in items) == sorted(
        audit[["image", "finding", "given"]].to_numpy().tolist()
    )


@pytest.mark.parametrize("multilabel", [False, True])
def test_report_with_1000_classes_is_under_2_mb(tmp_path, multilabel):
    write_synthetic_run(tmp_path, [f"class {index}" for index in range(1000)], 30 if multilabel else 1500, multilabel)
    report_path = write_report(tmp_path)
    assert len(read_gallery_images(report_path)) == review_queue.MAX_LABELS
    assert report_path.stat().st_size < 2_000_000


def test_gallery_without_flags_lists_highest_scores(tmp_path):
    write_synthetic_run(tmp_path, flagged=np.zeros(60, bool))
    report_path = write_report(tmp_path)
    assert "No label was flagged. These are" in report_path.read_text()
    assert read_gallery_images(report_path) == [f"{index}.png" for index in range(review_queue.MIN_LABELS)]


def test_gallery_round_robin_includes_low_scoring_class(tmp_path, monkeypatch):
    monkeypatch.setattr(review_queue, "MAX_LABELS", 4)
    monkeypatch.setattr(review_queue, "ROUND_ROBIN_LABELS", 2)
    write_synthetic_run(tmp_path, given=(np.arange(60) > 20).astype(int))
    assert read_gallery_images(write_report(tmp_path)) == ["0.png", "1.png", "2.png", "21.png"]


def test_gallery_with_verdicts_file_lists_next_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(review_queue, "MAX_LABELS", 3)
    write_synthetic_run(tmp_path, verdicts=[make_verdict_row("excluded.png", "unusable")])
    assert "27 more flagged labels" in write_report(tmp_path).read_text()
    verdicts_path = tmp_path / "verdicts.csv"
    verdicts_path.write_text(
        "image,verdict,label\nexcluded.png,unusable\n0.png,Confirm\n1.png,unsure\n2.png,relabel,A\n"
    )
    report_path = write_report(tmp_path, verdicts=verdicts_path)
    assert read_gallery_images(report_path) == ["3.png", "4.png", "5.png"]
    assert "24 more flagged labels" in report_path.read_text()
    assert len(read_script_data(report_path)["importedRows"]) == 4
    assert ["2.png", "", "c", "relabel", "a", "", ""] in read_script_data(report_path)["importedRows"]

    verdicts_path.write_text("image,verdict\nof another dataset.png,confirm\n")
    with pytest.raises(ValueError, match="has no image 'of another dataset"):
        write_report(tmp_path, verdicts=verdicts_path)


def test_gallery_excludes_confirmed_and_lists_unsure_last(tmp_path):
    write_synthetic_run(tmp_path, confirmed=np.arange(60) == 1, verdicts=[make_verdict_row("0.png", "unsure")])
    assert read_gallery_images(write_report(tmp_path)) == [f"{index}.png" for index in (*range(2, 30), 0)]


def test_gallery_preserves_aspect_ratio_and_respects_byte_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_TOTAL_IMAGE_BYTES", 100_000)
    write_synthetic_run(tmp_path)
    Image.linear_gradient("L").resize((2000, 1000)).save(tmp_path / "source.png")
    report_path = write_report(tmp_path)
    image_urls = read_script_data(report_path)["imageUrls"]
    assert 100_000 - len(image_urls[0]) < sum(map(len, image_urls)) <= 100_000
    assert f"{30 - len(image_urls)} more flagged labels" in report_path.read_text()
    assert Image.open(io.BytesIO(base64.b64decode(image_urls[0].partition(",")[2]))).size == (1024, 512)
    budget = len(image_urls) + 1
    assert len(read_script_data(write_report(tmp_path, budget=budget))["imageUrls"]) == budget


@pytest.mark.usefixtures("short_audit_fit")
def test_report_with_moved_dataset_requires_data_path(tmp_path):
    run, data = tmp_path / "run", write_class_directories(tmp_path / "data", 30, 0)
    run_training(create_tiny_config(data, epochs=1), run)
    original_bytes = write_report(run).read_bytes()
    script_data = read_script_data(run / "report.html")
    first_image = script_data["items"][0]["image"]
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"no such file.* is kept.*--data"):
        write_report(run)
    assert (run / "report.html").read_bytes() == original_bytes
    assert read_script_data(write_report(run, data=moved)) == script_data

    shutil.copytree(moved, data)
    (data / first_image).unlink()
    report_path = write_report(run)
    assert "1 of the images could not be read" in report_path.read_text()
    assert first_image not in read_gallery_images(report_path)
    Image.new("L", (24, 20)).save(data / first_image)
    assert "the file has changed since the audit" in write_report(run).read_text()
    assert first_image not in read_gallery_images(report_path)


def test_report_with_moved_images_takes_image_directory(tmp_path):
    run, images = tmp_path / "run", tmp_path / "elsewhere"
    evidence = write_synthetic_run(run, image_count=6)
    (run / "labels.csv").write_text("image,label\n" + "".join(f"{name},a\n" for name in evidence.images))
    images.mkdir()
    for name in "source.png", *evidence.images:
        (run / name).rename(images / name)
    run_cli("report", run, "--data", run / "labels.csv", "--image-directory", images, "--budget", 4)
    assert read_gallery_images(run / "report.html") == evidence.images[:4]
    command = "gmmhm train NEW_DATA --config run/config.yaml --out run-round2 --image-directory NEW_IMAGE_DIRECTORY"
    assert f"{command} --verdicts verdicts.csv --budget 4" in (run / "report.html").read_text()


@pytest.mark.usefixtures("short_audit_fit")
def test_next_commands_continue_run_with_noise_over_two_rounds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = create_tiny_config(write_class_directories(tmp_path / "data", 30, 0), epochs=1, seed=5)
    run_training(config, run := tmp_path / "-a $run")
    rows = []
    for round_number in 2, 3:
        page = write_report(run, budget=30).read_text()
        assert "apply-command" not in page
        rows += [
            ",".join([*item["csvCells"], "confirm"]) for item in read_script_data(run / "report.html")["items"][:9]
        ]
        (tmp_path / "verdicts.csv").write_text("\n".join(["image,finding,given,verdict", *rows]))
        run_cli(*shlex.split(html.unescape(re.search('id="train-command">gmmhm (.*?)<', page)[1])))
        run = tmp_path / f"-a $run-round{round_number}"
        assert read_evidence(run).confirmed.sum() == len(rows)
    stored = TrainConfig.from_yaml(run / "config.yaml")
    assert (stored.data, stored.noise, stored.seed) == (config.data, config.noise, 5)


def test_summary_states_near_chance_model_and_quota_of_version_1(tmp_path):
    write_synthetic_run(tmp_path, multilabel=True, probabilities=np.full((60, 3), 0.1))
    text = " ".join(write_report(tmp_path).read_text().split())
    assert "The model is near chance</b>: its AUC is 0.50" in text
    assert "It finds no test case of a, b, c." in text
    assert "at most a quarter of each finding's positives" in text


def test_summary_without_estimate_gives_advice_and_no_number(tmp_path):
    fields = create_audit_fields(3, 60) | {"error_probability": np.full(60, np.nan), "flagged": np.zeros(60, bool)}
    fields["noise_estimate"] = NoiseEstimate(None, [None] * 3, advice="Try another backbone.")
    write_synthetic_run(tmp_path, probabilities=np.eye(3)[np.arange(60) % 3], **fields)
    text = write_report(tmp_path).read_text()
    assert "<b>Cannot tell</b>" in text
    assert "Try another backbone." in text
    assert "10 labels among them were drawn at random" in text
    assert not re.search('id="(suspects|weak-model)"|Transition matrix|NaN', text.partition('"imageUrls"')[0])


def test_results_use_stored_thresholds(tmp_path):
    labels, probabilities = np.array([[1], [1], [0]]), np.array([[0.3], [0.1], [0.05]])
    write_synthetic_run(tmp_path, ["a"], 3, multilabel=True, labels=labels, probabilities=probabilities)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    (tmp_path / "metrics.json").write_text(json.dumps(metrics | {"thresholds": {"a": 0.2}}))
    text = write_report(tmp_path).read_text()
    assert "<th>a</th><td>2</td><td>0.2</td>" in text
    assert "<th>a</th><td>1</td><td>1</td><td>0</td><td>1</td>" in text

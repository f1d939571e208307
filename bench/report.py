"""Times the audit and report at ChestX-ray14's size: `python -m bench.report OUT.json [LABEL_FILE IMAGE_DIRECTORY]`.

Labels come from ChestX-ray14's LABEL_FILE, and images from IMAGE_DIRECTORY, repeated. Without these arguments both
are synthetic. Features are always synthetic: they correlate weakly with the findings, and contradict 10% of the
positive labels. Every image is audited. Training is not timed: it is replaced by one epoch of synthetic losses.
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from playwright.sync_api import sync_playwright

from bench.data_peers import write_jpegs
from gmmhm_fast import NoiseTracker, TrainConfig
from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.evidence import read_evidence
from gmmhm_fast.audit import pipeline
from gmmhm_fast.audit.labeled_dataset import LabeledDataset
from gmmhm_fast.data import Manifest, find_images
from gmmhm_fast.data.parallel import get_cpu_count
from gmmhm_fast.evaluation import metrics
from gmmhm_fast.labels.task import MULTI_LABEL
from gmmhm_fast.report import write_report
from gmmhm_fast.utils.storage import compute_file_digest

IMAGE_COUNT, FINDING_COUNT, VAL_COUNT, EPOCH_COUNT = 112_120, 14, 25_596, 20
FEATURE_DIMS = (512, 2048)  # of ResNet-18 and ResNet-50
GOAL_SECONDS, GOAL_MB, GOAL_OPEN_SECONDS = 60, 15, 1
OFFLINE_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def make_manifest(label_file: str | None, image_paths: list[str]) -> Manifest:
    if label_file:
        table = pd.read_csv(label_file, usecols=["Image Index", "Finding Labels", "Patient ID"], dtype=str)
        findings = table["Finding Labels"].str.get_dummies().drop(columns="No Finding")
        images, patients = table["Image Index"].to_numpy(object), table["Patient ID"].to_numpy(object)
    else:
        present = np.random.default_rng(0).random((IMAGE_COUNT, FINDING_COUNT)) < np.geomspace(
            0.002, 0.18, FINDING_COUNT
        )
        findings = pd.DataFrame(present).add_prefix("finding ")
        images, patients = np.array([f"{row}.png" for row in range(IMAGE_COUNT)], object), np.arange(IMAGE_COUNT) // 4
    return Manifest(
        source=Path(),
        layout="csv",
        classes=tuple(findings),
        images=images,
        paths=np.resize(np.array(image_paths, object), len(images)),
        targets=findings.to_numpy(np.int8),
        splits=np.where(np.arange(len(images)) < VAL_COUNT, "val", "train"),
        patients=patients,
    )


def simulate_training(run: Path, manifest: Manifest, feature_dim: int) -> tuple:
    """Write the metrics, config and curves of a trained run, and return the arguments of `write_audit`."""
    torch.manual_seed(0)
    given, rows = torch.from_numpy(manifest.targets).long(), pipeline.select_audit_rows(manifest)
    prevalence = given.float().mean(dim=0)
    noise_mask = torch.rand(given.shape) < 0.1 * torch.where(given == 1, 1, prevalence)
    signal = 2 * (given ^ noise_mask) + torch.randn(given.shape)
    latents = torch.cat([signal, torch.randn(len(given), 50)], dim=1)
    features = (
        torch.randn(len(given), feature_dim).addmm_(latents, torch.randn(latents.shape[1], feature_dim) / 8).relu_()
    )
    logits = 2 * (signal - 1) + prevalence.logit()

    tracker = NoiseTracker(given)
    tracker.record(torch.arange(len(given)), MULTI_LABEL.compute_label_losses(logits, given))
    tracker.update()
    probabilities = logits[rows.scored].double().sigmoid().numpy()
    val_metrics = metrics.compute_metrics(probabilities, manifest.targets[rows.scored], manifest.classes)
    summary = {"method": "gmm-hm", "device": "cpu", "selected_epoch": EPOCH_COUNT, "noise": None, "val": val_metrics}
    files.write_json(run / files.METRICS, summary)
    files.write_text(run / files.CONFIG, TrainConfig().to_yaml())
    header = ["epoch", "loss", "val_loss", "val_accuracy", "val_auc", *(f"flagged/{name}" for name in manifest.classes)]
    curve_row = [1, 1, None, val_metrics["auc"], *tracker.flagged_share()[:, 1].tolist()]
    files.write_csv(run / files.CURVES, header, [[epoch + 1, *curve_row] for epoch in range(EPOCH_COUNT)])

    digests = {path: compute_file_digest(path) for path in set(manifest.paths)}
    cache = SimpleNamespace(entries={"digest": np.array([digests[path] for path in manifest.paths], np.uint64)})
    dataset = SimpleNamespace(manifest=manifest, groups=pd.factorize(manifest.patients)[0], cache=cache)
    data = LabeledDataset(
        dataset, manifest.targets, manifest.targets, np.zeros(given.shape, bool), None, [], {"images": ""}
    )
    return (
        run,
        data,
        tracker,
        rows,
        pipeline.create_audit_inputs(data, rows.audited)._replace(features=features),
        probabilities,
        features[rows.sample],
    )


def measure_page_load(report_path: Path) -> dict:
    """Time navigation until the gallery's images are decoded: the median of three loads, each in a new context."""
    decode_script = "Promise.all([...document.querySelectorAll('#tiles img')].map((image) => image.decode()))"
    with sync_playwright() as driver:
        browser, times = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS), []
        for _ in range(3):
            tab = browser.new_page()
            tab.goto(report_path.as_uri())
            times.append(tab.evaluate(f"() => {decode_script}.then(() => performance.now() / 1000)"))
            item_count = int(tab.get_attribute("progress", "max"))
            tab.close()
        return {
            "open_seconds": round(statistics.median(times), 2),
            "in_gallery": item_count,
            "chromium": browser.version,
        }


def measure_audit_and_report(run: Path, manifest: Manifest, feature_dim: int) -> dict:
    arguments = simulate_training(run, manifest, feature_dim)
    start = time.perf_counter()
    pipeline.write_audit(*arguments, "kernel")
    audit_end = time.perf_counter()
    report_path = write_report(run)
    end = time.perf_counter()
    row = {
        "features": feature_dim,
        "flagged": int(read_evidence(run).flagged.sum()),
        "audit_seconds": round(audit_end - start, 1),
        "report_seconds": round(end - audit_end, 1),
        "page_mb": round(report_path.stat().st_size / 1e6, 1),
        **measure_page_load(report_path),
    }
    page_meets_goals = row["page_mb"] < GOAL_MB and row["open_seconds"] < GOAL_OPEN_SECONDS
    return row | {"met": end - start < GOAL_SECONDS and page_meets_goals}


def main(output_path: str, label_file: str | None = None, image_directory: str | None = None) -> int:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        image_paths = (
            find_images([image_directory]) if image_directory else list(map(str, write_jpegs(Path(directory))))
        )
        manifest = make_manifest(label_file, [str(Path(path).resolve()) for path in image_paths])
        for feature_dim in FEATURE_DIMS:
            rows.append(measure_audit_and_report(Path(directory) / str(feature_dim), manifest, feature_dim))
            print(rows[-1], flush=True)
    hardware = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": get_cpu_count()}
    versions = {name: version(name) for name in ("torch", "pillow", "scikit-learn")}
    size = {"images": len(manifest), "findings": len(manifest.classes), "real_labels": bool(label_file)}
    result = hardware | versions | size | {"real_pictures": bool(image_directory), "runs": rows}
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")
    return int(not all(row["met"] for row in rows))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

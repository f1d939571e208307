"""Calibration, uncertainty, thresholds and false outlier marks of default frozen runs, against true labels.

    python -m bench.calibration DATA FEATURES --noise none symmetric:0.2
    python -m bench.calibration labels.csv FEATURES --label-columns clean worst

No row of the dataset's test split is used: a third of the training patients takes its role. FEATURES is a file from
`gmmhm embed`. Each run prints one line of JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score, roc_curve

from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.artifacts.model_file import Calibration, read_model_file
from gmmhm_fast.audit.outliers import THRESHOLD, OutlierDetector
from gmmhm_fast.data import Manifest, TableOptions, read_manifest
from gmmhm_fast.data.holdout import compute_group_ids
from gmmhm_fast.evaluation.calibration import compute_calibrated_probabilities
from gmmhm_fast.evaluation.predictions import compute_uncertainty, predict_labels
from gmmhm_fast.models.feature_files import read_feature_table
from gmmhm_fast.training.builder import TrainingSession
from gmmhm_fast.training.results import predict_split, score_split


def write_inputs(options: argparse.Namespace, directory: Path) -> None:
    """Write labels.csv and features.npz. In every label column, the held-out rows have their true labels."""
    manifests = [read_manifest(options.data, TableOptions(label_column=name)) for name in options.label_columns]
    manifest, table = manifests[0], read_feature_table(options.features, None)
    feature_rows = pd.Index(table.images).get_indexer(manifest.images)
    rows = np.flatnonzero((manifest.splits != "test") & (feature_rows >= 0))[: options.max_rows]
    groups = compute_group_ids(manifest.patients, np.arange(len(manifest)))
    is_held_out = np.random.default_rng(0).random(len(manifest))[groups] < 1 / 3
    columns = {"image": manifest.paths, "patient": manifest.patients, "split": np.where(is_held_out, "test", "train")}
    for name, given in zip(options.label_columns, manifests, strict=True):
        columns[name or "label"] = np.where(is_held_out, format_labels(manifest), format_labels(given))
    pd.DataFrame(columns).iloc[rows].to_csv(directory / "labels.csv", index=False)
    features = table.values[feature_rows[rows]]
    np.savez(directory / "features.npz", features=features, images=manifest.paths[rows].astype(str))


def format_labels(manifest: Manifest) -> np.ndarray:
    names = np.array(manifest.classes)
    if manifest.multilabel:
        return np.array(["|".join(names[row == 1]) or "No Finding" for row in manifest.targets])
    return names[manifest.targets]


def measure_classes(session: TrainingSession, logits: dict[str, torch.Tensor], fitted: Calibration) -> dict[str, Any]:
    val_labels, labels = (session.data.labels[session.manifest.rows(split)] for split in ("val", "test"))

    def compute_val_loss(log_scale: float) -> float:
        return torch.nn.functional.cross_entropy(logits["val"] * np.exp(log_scale), torch.tensor(val_labels)).item()

    scale = float(np.exp(minimize_scalar(compute_val_loss, bounds=(-5, 5)).x))
    calibrations = {"none": None, "temperature": Calibration([scale], [0.0]), "ours": fitted}
    scores = {name: score_split(session, "test", logits["test"], value) for name, value in calibrations.items()}
    probabilities = compute_calibrated_probabilities(logits["test"], session.task, fitted)
    predicted = probabilities.argmax(axis=1)
    uncertainty = compute_uncertainty(
        probabilities, np.eye(probabilities.shape[1], dtype=bool)[predicted], session.task
    )
    top_probabilities = logits["test"].double().softmax(dim=1).amax(dim=1)
    return {
        "accuracy": scores["ours"]["accuracy"],
        **{f"calibration_error/{name}": score["calibration_error"] for name, score in scores.items()},
        "error_auc/uncalibrated_top_probability": roc_auc_score(predicted != labels, -top_probabilities),
        "error_auc/uncertainty": roc_auc_score(predicted != labels, uncertainty),
    }


def measure_findings(session: TrainingSession, logits: dict[str, torch.Tensor], fitted: Calibration) -> dict[str, Any]:
    val_labels, labels = (session.data.labels[session.manifest.rows(split)] for split in ("val", "test"))
    val_scores, scores = (compute_calibrated_probabilities(values, session.task, fitted) for values in logits.values())

    def find_empirical_threshold(truth: np.ndarray, values: np.ndarray) -> float:
        false_positive_rates, true_positive_rates, thresholds = roc_curve(truth, values)
        return float(thresholds[(true_positive_rates - false_positive_rates).argmax()].clip(max=1))

    empirical = fitted._replace(thresholds=[*map(find_empirical_threshold, val_labels.T, val_scores.T)])
    result: dict[str, Any] = {}
    for name, calibration in {"none": None, "empirical": empirical, "ours": fitted}.items():
        metrics = score_split(session, "test", logits["test"], calibration)
        usable = [entry for entry in metrics["per_class"].values() if (entry["auc"] or 0) > 0.6]
        result |= {
            "auc": metrics["auc"],
            "findings_above_auc_0.6": len(usable),
            f"never_predicted/{name}": sum(entry["ppv"] is None for entry in usable),
            f"youden_index/{name}": metrics["sensitivity"] + metrics["specificity"] - 1,
            f"calibration_error/{name}": metrics["calibration_error"],
        }
    predicted_mask = predict_labels(scores, session.task.multilabel, fitted.get_thresholds()) == 1
    error_counts = pd.Series((predicted_mask != labels).sum(axis=1))
    rankings = {"uncertainty": compute_uncertainty(scores, predicted_mask, session.task), "top": scores.max(axis=1)}
    return result | {
        f"error_spearman/{name}": error_counts.corr(pd.Series(values), "spearman") for name, values in rankings.items()
    }


def measure_run(directory: Path, **settings: Any) -> dict[str, Any]:
    files = {"data": directory / "labels.csv", "features": directory / "features.npz"}
    config = TrainConfig(**files, **settings, image_size=16, skip_bad_images=True, device="cpu")
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = Trainer(config, output_directory)
        trainer.fit()
        model, session = read_model_file(Path(output_directory, "model.safetensors")), trainer.session
    logits = {split: predict_split(session, split, 0) for split in ("val", "test")}
    result = (measure_findings if session.task.multilabel else measure_classes)(session, logits, model.calibration)
    features = session.features.values[session.manifest.rows("test")]
    outlier_mask = OutlierDetector.from_state_dict(model.feature_summary).compute_scores(features) > THRESHOLD
    result["outlier_fraction"] = outlier_mask.float().mean().item()
    sizes = {f"{split}_images": len(values) for split, values in logits.items()}
    return settings | sizes | {name: round(value, 4) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("--label-columns", nargs="+", default=[None], help="the first has the true labels")
    parser.add_argument("--noise", nargs="+", default=["none"])
    parser.add_argument("--max-rows", type=int)
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # subnormal numbers are slow
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(options, Path(directory))
        for column in options.label_columns:
            for noise in options.noise:
                result = measure_run(Path(directory), label_column=column or "label", noise=noise)
                print(json.dumps({"features": options.features.name} | result), flush=True)


if __name__ == "__main__":
    main()

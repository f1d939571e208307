"""The audit beside cleanlab, on real and synthetic label noise. It exits with 1 if a goal is missed.

    python -m bench.audit OUT.json CACHE_DIRECTORY NAME=DATA,FEATURES ...

NAME is cifar10n, chestxray2017, chestxray14 or mosaics. DATA is CIFAR-10N's labels.csv or an X-ray directory, and
FEATURES is the output of `gmmhm embed`; mosaics need none. Entries of OUT.json under other names are kept.

cleanlab gets the same features and groups. For each label set and each metric separately, it gets the penalty that
serves it best on the reported runs.
"""

import json
import sys
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score

from bench import audit_cases, audit_peers
from gmmhm_fast import audit_labels
from gmmhm_fast.labels import kernel_probe

TOP_K, CALIBRATION_BINS = 100, 10
GOAL_DISTANCE_CLOSED, GOAL_F1_MARGIN, GOAL_RATE_ERROR, GOAL_CLEAN_FLAGGED = 0.3, 0.02, 0.25, 0.03


def measure_ranking(
    score: np.ndarray, flagged: np.ndarray, given: np.ndarray, is_wrong: np.ndarray
) -> dict[str, float]:
    metrics = {"flagged": flagged.mean()}
    if is_wrong.any():
        metrics["average_precision"] = average_precision_score(is_wrong.ravel(), score.ravel())
        metrics["f1"] = 2 * (flagged & is_wrong).sum() / (flagged.sum() + is_wrong.sum())
        first = np.argsort(-score.ravel(), kind="stable")[:TOP_K]
        metrics["wrong_in_first_100"] = is_wrong.ravel()[first].sum()
        if given.ndim == 2:
            metrics["missed_in_first_100"] = (is_wrong & (given == 0)).ravel()[first].sum()
            metrics["missed_average_precision"] = average_precision_score(is_wrong[given == 0], score[given == 0])
    return metrics


def measure_estimate(
    audit: dict[str, Any], probability: np.ndarray, given: np.ndarray, is_wrong: np.ndarray
) -> dict[str, float]:
    if audit["estimated_noise_rate"] is None:
        return {"cannot_tell": 1}
    low, high = audit["interval"]
    covered = []
    for index, entry in audit["per_class"].items():
        if given.ndim == 1:
            groups = [(entry, is_wrong[given == index])]
        else:
            groups = [(entry[f"given_{value}"], is_wrong[given[:, index] == value, index]) for value in (0, 1)]
        covered += [g["interval"][0] <= errors.mean() <= g["interval"][1] for g, errors in groups if g["interval"]]
    known = np.isfinite(probability)
    excess = np.bincount((probability[known] * CALIBRATION_BINS).astype(int), probability[known] - is_wrong[known])
    return {
        "cannot_tell": 0,
        "estimate": audit["estimated_noise_rate"],
        "low": low,
        "high": high,
        "covered": low <= is_wrong.mean() <= high,
        "group_count": len(covered),
        "groups_covered": sum(covered),
        "calibration_error": np.abs(excess).sum() / known.sum(),
    }


def measure_dataset(dataset: audit_cases.Dataset, cache_directory: Path) -> dict[str, Any]:
    """Return the means over seeds, by label set."""
    # The factorization depends on no label, so it is computed once for each number of landmarks.
    features, groups = torch.tensor(dataset.features), torch.tensor(dataset.groups)
    create_ridge = cache(
        partial(kernel_probe.KernelRidge, features, torch.ones(len(features), dtype=torch.bool), groups)
    )
    rows, peer_rows = [], []
    for name, _, given in dataset.cases:
        is_wrong = given != dataset.true_labels
        with mock.patch.object(kernel_probe, "KernelRidge", lambda *arguments: create_ridge(*arguments[3:])):
            table = audit_labels(given, features=features, groups=groups)
        columns = table.sort_values(["image", "finding"])[["score", "flagged", "error_probability"]]
        score, flagged, probability = columns.to_numpy().T.reshape(3, *given.shape)
        metrics = measure_ranking(score, flagged == 1, given, is_wrong)
        metrics |= measure_estimate(table.attrs["audit"], probability, given, is_wrong)
        rows.append({"name": name, "true_rate": is_wrong.mean(), **metrics})
        peer_probabilities = audit_peers.predict_out_of_fold(dataset, given, cache_directory)
        for penalty, values in zip(audit_peers.PENALTIES, peer_probabilities, strict=True):
            metrics = measure_ranking(*audit_peers.find_issues(given, values), given, is_wrong)
            peer_rows.append({"name": name, "C": penalty, **metrics})
    ours = pd.DataFrame(rows).set_index("name").astype(float).groupby("name", sort=False).mean()
    by_penalty = pd.DataFrame(peer_rows).groupby(["name", "C"], sort=False).mean()
    best = by_penalty.groupby("name", sort=False).max().assign(flagged=by_penalty.flagged.groupby("name").min())
    print(ours.round(3).to_string(), by_penalty.round(3).to_string(), sep="\n", flush=True)
    distance_closed = 1 - (1 - ours.average_precision.mean()) / (1 - best.average_precision.mean())
    noisy = ours.drop("clean").reindex(columns=["true_rate", "f1", "estimate"])
    return {
        "images": len(features),
        "gmmhm": format_table(ours),
        "cleanlab_best": format_table(best),
        "cleanlab_by_c": {c: format_table(table.droplevel("C")) for c, table in by_penalty.groupby("C")},
        "distance_closed": round(distance_closed, 3),
        "missed_goals": [
            *["average precision"] * bool(distance_closed < GOAL_DISTANCE_CLOSED),
            *["flagged on clean labels"] * bool(ours.flagged["clean"] >= GOAL_CLEAN_FLAGGED),
            *(f"F1: {name}" for name in noisy.index[noisy.f1 < best.f1[noisy.index] + GOAL_F1_MARGIN]),
            *(
                f"rate: {name}"
                for name in noisy.index[~((noisy.estimate / noisy.true_rate - 1).abs() <= GOAL_RATE_ERROR)]
            ),
        ],
    }


def format_table(table: pd.DataFrame) -> dict[str, Any]:
    return {name: row.dropna().round(4).to_dict() for name, row in table.iterrows()}


def main(output_path: str, cache_path: str, *specifications: str) -> int:
    output, cache_directory = Path(output_path), Path(cache_path)
    cache_directory.mkdir(parents=True, exist_ok=True)
    results = json.loads(output.read_text()) if output.exists() else {}
    results["versions"] = {name: version(name) for name in ("torch", "cleanlab", "scikit-learn")}
    loaders = {"cifar10n": audit_cases.load_cifar, "mosaics": audit_cases.load_mosaics}
    for specification in specifications:
        name, _, paths = specification.partition("=")
        data, _, features = paths.partition(",")
        dataset = loaders.get(name, audit_cases.load_xrays)(Path(data), Path(features or cache_directory), False)
        results[name] = measure_dataset(dataset, cache_directory)
        if dataset.true_labels.ndim == 2:  # the goals are for classes
            del results[name]["missed_goals"]
        output.write_text(json.dumps(results, indent=1) + "\n")
    return int(any(entry.get("missed_goals") for entry in results.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

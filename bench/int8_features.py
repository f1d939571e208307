"""What int8 features change in the audit and in accuracy. It exits with 1 if they cost more than the goals allow.

    python -m bench.int8_features OUT.json FEATURES CACHE CIFAR10N_LABELS CHESTXRAY2017

FEATURES has the directories fp32 and int8, each with DATASET-resnet18.safetensors from `gmmhm embed --precision`. The
cases are those of bench.audit and bench.accuracy, and both precisions get the same labels and seeds.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import average_precision_score

from bench import audit_cases
from bench.accuracy import DATASETS, DEFAULT_METHOD, AccuracyBenchmark
from gmmhm_fast import audit_labels

MAX_LOSSES = {"average_precision": 0.005, "held_out": 0.3, "test": 0.3}
LOADERS = {"cifar10n": audit_cases.load_cifar, "chestxray2017": audit_cases.load_xrays}


def iterate_scores(features: Path, cache: Path, sources: dict[str, Path]) -> Iterator[dict[str, Any]]:
    for name, source in sources.items():
        dataset = LOADERS[name](source, features / f"{name}-resnet18.safetensors", False)
        for labels, seed, given in dataset.cases[1:]:  # the first is clean
            scores = audit_labels(given, features=dataset.features, groups=dataset.groups).sort_values("image").score
            value = average_precision_score(given != dataset.true_labels, scores)
            yield {"dataset": name, "metric": "average_precision", "labels": labels, "seed": seed, "value": value}
    options = argparse.Namespace(features=features, cache=cache, chestxray14=None, **sources)
    vars(options).update(backbones=["resnet18"], methods=[DEFAULT_METHOD], labels=None, max_seeds=None)
    vars(options).update(development=False, cached_only=False)
    for row in AccuracyBenchmark(options).iterate_rows():
        for metric in ("held_out", "test"):
            yield row | {"metric": metric, "value": row[metric]}


def main(output_path: str, features: str, cache: str, cifar10n: str, chestxray2017: str) -> int:
    DATASETS["cifar10n"].seed_counts["resnet18"] = 3  # as for the X-rays: one seed varies by more than the goal
    sources = {"cifar10n": Path(cifar10n), "chestxray2017": Path(chestxray2017)}
    scores = pd.DataFrame(
        row | {"precision": precision}
        for precision in ("int8", "fp32")
        for row in iterate_scores(Path(features, precision), Path(cache, precision), sources)
    ).pivot(index=["dataset", "metric", "labels", "seed"], columns="precision", values="value")
    groups = scores.assign(change=scores.int8 - scores.fp32).groupby(["dataset", "metric"])
    summary = groups.mean().assign(runs=groups.size(), standard_error=groups.change.sem(), worst=groups.change.min())
    print(summary.round(4).to_string())
    tables = {"summary": summary, "runs": scores}
    result = {name: table.round(4).reset_index().to_dict("records") for name, table in tables.items()}
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")
    return int((-summary.change > summary.index.get_level_values("metric").map(MAX_LOSSES)).any())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Time, memory and precision of an audit of Gaussian clusters: `python -m bench.audit_scale ROWS CLASSES [DIRECTORY]`.

Without DIRECTORY it runs `audit_labels`. With it, it writes tiny images there, which later calls reuse, and runs a
whole `gmmhm audit` of one epoch, with a tenth of the images in the test split.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

FEATURE_COUNT, CLUSTER_DEVIATION, NOISE_RATE, TEST_FRACTION, IMAGE_SIZE = 32, 0.4, 0.1, 0.1, 8


def run_function(features: np.ndarray, labels: np.ndarray) -> tuple[pd.DataFrame, dict[str, Any]]:
    from gmmhm_fast import audit_labels
    from gmmhm_fast.labels import add_noise

    given = add_noise(labels, f"symmetric:{NOISE_RATE}", list(map(str, range(labels.max() + 1))), 0).labels
    table = audit_labels(given, features=features)
    return table, table.attrs["audit"]


def run_command(features: np.ndarray, labels: np.ndarray, directory: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory.resolve() / f"{row}.png" for row in range(len(labels))]
    for row, path in enumerate(paths):
        if not path.exists():
            Image.fromarray(np.random.default_rng(row).integers(256, size=(IMAGE_SIZE,) * 2, dtype=np.uint8)).save(path)
    splits = np.where(np.arange(len(labels)) < (1 - TEST_FRACTION) * len(labels), "train", "test")
    with tempfile.TemporaryDirectory() as temporary:
        label_path, feature_path, run = (Path(temporary, name) for name in ("labels.csv", "features.npz", "run"))
        pd.DataFrame({"image": paths, "label": labels, "split": splits}).to_csv(label_path, index=False)
        np.savez(feature_path, features=features, images=np.array(paths, str))
        options = {
            "out": run,
            "features": feature_path,
            "epochs": 1,
            "noise": f"symmetric:{NOISE_RATE}",
            "image-size": 32,
        }
        arguments = [f"--{name}={value}" for name, value in options.items()]
        subprocess.run([sys.executable, "-m", "gmmhm_fast", "audit", label_path, *arguments], check=True)
        table = pd.read_csv(run / "audit.csv")
        table["image"] = [int(Path(name).stem) for name in table.image]
        return table, json.loads((run / "metrics.json").read_bytes())["audit"]


def main(row_count: int, class_count: int, directory: Path | None) -> None:
    rng, labels = np.random.default_rng(0), np.arange(row_count) % class_count
    features = rng.standard_normal((class_count, FEATURE_COUNT), np.float32)[labels]
    features += CLUSTER_DEVIATION * rng.standard_normal(features.shape, np.float32)
    table, audit = run_command(features, labels, directory) if directory else run_function(features, labels)
    is_wrong = table.given != labels[table.image]
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if directory else resource.RUSAGE_SELF)
    result = {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gigabytes": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "wrong_in_first_100": int(is_wrong[:100].sum()),
        "true_rate": is_wrong.mean(),
        **{key: audit[key] for key in ("estimated_noise_rate", "interval")},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3:] else None)

"""Time `read_manifest` on a million rows in each table format: `python -m bench.label_tables OUT.json`.

Every row has a file on disk. Times are CPU seconds, the best of two. It exits with 1 if one misses the goal.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from gmmhm_fast.data import read_manifest

ROW_COUNT, GOAL_SECONDS = 1_000_000, 5
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def write_dataset(root: Path) -> pd.DataFrame:
    """Write empty image files, 1,000 to a directory, and return their table: 100 classes, four images per patient."""
    images = [f"images/{index // 1000:03}/{index:07}.png" for index in range(ROW_COUNT)]
    for index, image in enumerate(images):
        if index % 1000 == 0:
            (first_path := root / image).parent.mkdir(parents=True)
            first_path.touch()
        else:
            (root / image).hardlink_to(first_path)
    patients = np.arange(ROW_COUNT) // 4
    labels = [f"class {index}" for index in np.random.default_rng(0).integers(100, size=ROW_COUNT)]
    splits = np.where(patients % 10, "train", "test")
    return pd.DataFrame({"image": images, "label": labels, "split": splits, "patient": patients})


def measure_cpu_seconds(path: Path) -> float:
    start_time = time.process_time()
    manifest = read_manifest(path)
    seconds = time.process_time() - start_time
    assert (len(manifest), len(manifest.classes), manifest.notes) == (ROW_COUNT, 100, ())
    return seconds


def main(output_path: str) -> int:
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        frame = write_dataset(Path(directory))
        for suffix, write_table in WRITERS.items():
            write_table(frame, path := Path(directory, f"labels.{suffix}"))
            seconds[suffix] = round(min(measure_cpu_seconds(path) for _ in range(2)), 2)
            print(suffix, seconds[suffix], flush=True)
    result = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "rows": ROW_COUNT, "cpu_seconds": seconds}
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")
    return int(max(seconds.values()) >= GOAL_SECONDS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

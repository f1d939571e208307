"""Compare the CPU input pipeline with a torchvision DataLoader: `python -m bench.cpu_data OUT.json DIRECTORY CSV`.

DIRECTORY contains full-size radiographs in jpeg/ and png/, and CSV is ChestX-ray14's label file. Throughput is in
images/s at 224 px and batch size 32, the best of its repeats. The DataLoader's workers are already running.
"""

import json
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import PIL
import torch

from bench.data_peers import create_torchvision_loader, write_distinct_copies
from gmmhm_fast.data import Augmentation, Dataset, Preprocessing, find_images, open_dataset, read_manifest
from gmmhm_fast.data.parallel import get_cpu_count
from gmmhm_fast.data.readers.table import read_text

IMAGE_SIZE, BATCH_SIZE = 224, 32
IMAGE_COUNTS = {"jpeg": 5232, "png": 2048}
BASELINE_DIVISOR = 4  # the DataLoader reads a quarter of the images, twice: its throughput is independent of the count
SPEEDUP_GOALS = {"jpeg": {"fill": 2, "epoch": 25}, "png": {"fill": 1.3, "epoch": 25}}
GOAL_LABEL_SECONDS, GOAL_TENFOLD_TIME_RATIO = 2, 13


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    times = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_loaders(files: list[str], image_count: int, temporary_directory: Path) -> dict[str, float]:
    baseline_count = image_count // BASELINE_DIVISOR
    baseline_loader = create_torchvision_loader(
        write_distinct_copies(files, temporary_directory / "baseline", baseline_count),
        IMAGE_SIZE,
        BATCH_SIZE,
        get_cpu_count(),
    )
    throughputs = {"torchvision": baseline_count / measure_seconds(lambda: deque(baseline_loader, 0), 2)}
    directory = write_distinct_copies(files, temporary_directory / "all", image_count)
    os.environ["GMMHM_CACHE"] = str(temporary_directory / "cache")

    def open_cached_dataset() -> Dataset:
        return open_dataset(read_manifest(directory), Preprocessing(IMAGE_SIZE), val_fraction=0)

    throughputs["fill"] = image_count / measure_seconds(open_cached_dataset)
    throughputs["reopen"] = image_count / measure_seconds(open_cached_dataset, 2)
    loader = open_cached_dataset().loader(np.arange(image_count), BATCH_SIZE, Augmentation())
    throughputs["epoch"] = image_count / measure_seconds(lambda: deque(loader.epoch(), 0), 3)
    return {"images": image_count} | {name: round(throughput) for name, throughput in throughputs.items()}


def measure_label_file(source: Path, temporary_directory: Path) -> dict[str, float]:
    """Time `read_manifest` with an empty file per image, then with nine renamed copies of each row added."""
    header, *rows = read_text(source).splitlines()
    (temporary_directory / "images").mkdir()
    for row in rows:
        (temporary_directory / "images" / row.partition(",")[0]).touch()
    result: dict[str, float] = {"rows": len(rows)}
    for name, prefixes in ("seconds", [""]), ("tenfold_seconds", ["", *"123456789"]):
        file = temporary_directory / "Data_Entry_2017.csv"
        file.write_text("\n".join([header, *(prefix + row for prefix in prefixes for row in rows)]))
        result[name] = round(measure_seconds(partial(read_manifest, file), 1 if len(prefixes) > 1 else 2), 2)
    return result


def main(output_path: str, directory: str, label_path: str) -> int:
    result = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": get_cpu_count()}
    result |= {"torch": torch.__version__, "pillow": PIL.__version__}
    goals_met = True
    for image_format, image_count in IMAGE_COUNTS.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            throughputs = result[image_format] = measure_loaders(
                find_images([Path(directory, image_format).resolve()]), image_count, Path(temporary_directory)
            )
        goals_met &= all(
            throughputs[name] >= goal * throughputs["torchvision"] for name, goal in SPEEDUP_GOALS[image_format].items()
        )
        print(image_format, throughputs, flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        times = result["label_file"] = measure_label_file(Path(label_path), Path(temporary_directory))
    goals_met &= (
        times["seconds"] < GOAL_LABEL_SECONDS and times["tenfold_seconds"] < GOAL_TENFOLD_TIME_RATIO * times["seconds"]
    )
    print(times)
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")
    return int(not goals_met)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

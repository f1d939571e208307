"""Each command from start to exit, beside a script for the same job: `python -m bench.commands OUT.json --help`.

The backbone is ResNet-18. The scripts are in job_peers.py. Results of other cases in OUT.json are kept.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from PIL import Image

from gmmhm_fast.data import TableOptions, read_manifest
from gmmhm_fast.data.parallel import get_cpu_count

GMMHM = [str(Path(sys.executable).with_name("gmmhm"))]
PEER = [sys.executable, str(Path(__file__).with_name("job_peers.py"))]
JOBS = ("audit", "audit again", "report", "train", "evaluate", "predict", "predict-one", "first step", "check")
GOAL_SPEEDUPS = {"audit": 2, "train": 2, "evaluate": 2, "predict": 2}
GOAL_SECONDS = {"audit again": 5, "predict-one": 1.5, "--help": 0.3}
REVIEWED_COUNT = 50


def time_command(*command: object, until_path: Path | None = None) -> float:
    """Return the seconds until the command exits, or until it creates the file `until_path`."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while until_path and process.poll() is None and not until_path.exists():
            time.sleep(0.01)
        if until_path and process.poll() is None:
            process.kill()
        elif process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)
    return round(time.perf_counter() - start, 2)


def write_label_file(data: str, label_column: str | None, count: int, directory: Path) -> Path:
    """Write `count` evenly spaced rows of `data`. Beyond its size, rotated copies of its images are added."""
    manifest = read_manifest(data, TableOptions(label_column=label_column))
    splits = np.where(manifest.splits == "test", "test", "train")
    table = pd.DataFrame({"image": manifest.paths, "label": manifest.targets, "split": splits})
    table = table.assign(patient=manifest.patients) if manifest.patients.any() else table
    table = table.iloc[np.linspace(0, len(table) - 1, count).astype(int)].reset_index(drop=True)
    for row, quarter_turns in table.groupby("image").cumcount().items():
        if quarter_turns:
            with Image.open(table.image[row]) as image:
                image.rotate(90 * quarter_turns).save(path := directory / f"{row}{Path(table.image[row]).suffix}")
            table.loc[row, "image"] = str(path)
    table.to_csv(directory / "labels.csv", index=False)
    (directory / "images").mkdir()
    for row, path in enumerate(map(Path, table.image)):  # for `predict`
        (directory / "images" / f"{row}{path.suffix}").symlink_to(path)
    return directory / "labels.csv"


def time_jobs(labels: Path, size: int, jobs: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """`audit` and `train` start with an empty cache. The jobs that take a run take that of `audit`."""
    scratch, run, verdicts = labels.parent, labels.parent / "run", labels.parent / "verdicts.csv"
    data = [labels, "--image-size", size, "--backbone", "resnet18", "--skip-bad-images", "--out"]
    commands = {
        "audit": ["audit", *data, run],
        "audit again": ["audit", *data, scratch / "again", "--verdicts", verdicts],
        "report": ["report", run, "--verdicts", verdicts],
        "train": ["train", *data, scratch / "frozen", "--freeze-backbone"],
        "evaluate": ["evaluate", run],
        "predict": ["predict", run, scratch / "images", "--out", scratch / "all.csv"],
        "predict-one": ["predict", run, next((scratch / "images").iterdir()), "--out", scratch / "one.csv"],
        "first step": ["train", *data, scratch / "whole"],
        "check": ["check", labels],
    }
    np.savez(scratch / "classifier.npz", weight=np.ones((10, 512), np.float32), bias=np.ones(10, np.float32))
    for job in sorted({"audit", *jobs}, key=JOBS.index):
        os.environ["GMMHM_CACHE"] = str(scratch / f"cache-{job if job in ('train', 'first step', 'check') else ''}")
        until_path = scratch / "whole" / "config.yaml" if job == "first step" else None  # written just before it
        repeat_count = 5 if job == "predict-one" else 1
        times = {
            "gmmhm": median(time_command(*GMMHM, *commands[job], until_path=until_path) for _ in range(repeat_count))
        }
        if job in GOAL_SPEEDUPS or job == "predict-one":
            times["script"] = time_command(*PEER, job, labels, size, scratch)
        if job == "audit":
            reviewed = pd.read_csv(run / "audit.csv").head(REVIEWED_COUNT)
            reviewed[["image"]].assign(verdict="confirm").to_csv(verdicts, index=False)
        yield job, times


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("data", help="a dataset with one class per image")
    parser.add_argument("--label-column")
    parser.add_argument("--counts", type=int, nargs="+", required=True, help="the numbers of images")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    return parser.parse_args()


def main() -> int:
    options, missed_count = parse_arguments(), 0
    result = json.loads(options.output.read_text()) if options.output.exists() else {}
    result |= {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": get_cpu_count(), "torch": torch.__version__}
    result |= {"instruction set": torch.backends.cpu.get_cpu_capability()}
    result["--help"] = median(time_command(*GMMHM, "--help") for _ in range(9))
    for count in options.counts:
        case = result.setdefault(f"{count} images at {options.image_size} px", {})
        with tempfile.TemporaryDirectory() as directory:
            labels = write_label_file(options.data, options.label_column, count, Path(directory))
            for job, times in time_jobs(labels, options.image_size, options.jobs):
                case[job] = times
                print(count, job, times, flush=True)
                options.output.write_text(json.dumps(result, indent=1) + "\n")
                max_seconds = times["script"] / GOAL_SPEEDUPS[job] if job in GOAL_SPEEDUPS else GOAL_SECONDS.get(job)
                missed_count += max_seconds is not None and times["gmmhm"] > max_seconds
    return int(missed_count > 0 or result["--help"] > GOAL_SECONDS["--help"])


if __name__ == "__main__":
    sys.exit(main())

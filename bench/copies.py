"""Measure the detection of copies: `python -m bench.copies OUT.json ORIGINALS DIRECTORY...`.

For each DIRECTORY of distinct images it records the groups found, which need a visual check, and the recall on copies
of a sample, searched among all its images. ORIGINALS has full-size versions of some of them, under the same stems.
The search is then timed, in CPU seconds, on up to a million thumbnails.
"""

import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gmmhm_fast.data import find_images
from gmmhm_fast.data.cache import NO_PIXELS, open_cache
from gmmhm_fast.data.copies import THUMBNAIL_DTYPE, compute_copy_ids

SAMPLE_SIZE, TIMED_COUNTS = 200, (10_000, 100_000, 1_000_000)
Filter = Image.Resampling


def encode_image(image: Image.Image, image_format: str = "PNG", **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def resize_image(image: Image.Image, side: int, resampling: Image.Resampling) -> Image.Image:
    return image.resize((side, side), resampling)


VARIANTS: dict[str, Callable[[Image.Image], bytes]] = {
    "PNG": lambda image: encode_image(image, compress_level=1),
    "other color mode": lambda image: encode_image(image.convert("RGB" if image.mode == "L" else "L")),
    "JPEG 95": lambda image: encode_image(image, "JPEG", quality=95),
    "JPEG 75": lambda image: encode_image(image, "JPEG", quality=75),
    "JPEG 50": lambda image: encode_image(image, "JPEG", quality=50),
    "JPEG 25": lambda image: encode_image(image, "JPEG", quality=25),
    "WebP 80": lambda image: encode_image(image, "WEBP", quality=80),
    "512 px bicubic, JPEG 75": lambda image: encode_image(resize_image(image, 512, Filter.BICUBIC), "JPEG"),
    "160 px nearest": lambda image: encode_image(resize_image(image, 160, Filter.NEAREST)),
    "128 px bilinear": lambda image: encode_image(resize_image(image, 128, Filter.BILINEAR)),
    "96 px box": lambda image: encode_image(resize_image(image, 96, Filter.BOX)),
    "64 px Lanczos, JPEG 75": lambda image: encode_image(resize_image(image, 64, Filter.LANCZOS), "JPEG"),
    "28 px bicubic": lambda image: encode_image(resize_image(image, 28, Filter.BICUBIC)),
}


def load_entries(paths: list[str], scratch_directory: Path) -> np.ndarray:
    return open_cache("bench", paths, NO_PIXELS, scratch_directory).entries


def measure_recall(entries: np.ndarray, rows: np.ndarray, copies: np.ndarray) -> float:
    """Return the fraction of `copies` that are grouped with their originals, `entries[rows]`."""
    combined = np.concatenate([entries, copies])
    copy_ids = compute_copy_ids(combined["digest"], combined["thumbnail"])
    return round(float((copy_ids[rows] == copy_ids[len(entries) :]).mean()), 3)


def measure_dataset(paths: list[str], entries: np.ndarray, originals: list[str], scratch_directory: Path) -> dict:
    copy_ids = compute_copy_ids(entries["digest"], entries["thumbnail"])
    groups = [np.flatnonzero(copy_ids == copy_id) for copy_id in np.flatnonzero(np.bincount(copy_ids) > 1)]
    copy_groups = [rows for rows in groups if len(set(entries["digest"][rows])) > 1]
    rows, recalls = np.random.default_rng(0).permutation(len(paths))[:SAMPLE_SIZE], {}
    for name, encode_copy in VARIANTS.items():
        copy_paths = [scratch_directory / str(row) for row in rows]
        for row, path in zip(rows, copy_paths, strict=True):
            path.write_bytes(encode_copy(Image.open(paths[row])))
        recalls[name] = measure_recall(entries, rows, load_entries(list(map(str, copy_paths)), scratch_directory))
    row_by_stem = {Path(path).stem: row for row, path in enumerate(paths)}
    if originals := [path for path in originals if Path(path).stem in row_by_stem]:
        rows = np.array([row_by_stem[Path(path).stem] for path in originals])
        recalls[f"{len(rows)} originals"] = measure_recall(entries, rows, load_entries(originals, scratch_directory))
    return {
        "images": len(paths),
        "groups_of_identical_files": len(groups) - len(copy_groups),
        "groups_of_copies": [" = ".join(Path(paths[row]).name for row in rows) for rows in copy_groups],
        "recall": recalls,
    }


def measure_search(thumbnails: np.ndarray, count: int) -> dict[str, float]:
    """Search `count` blends of three thumbnails each, the last 1% of which are noisy copies of the first."""
    generator, blends, copy_count = np.random.default_rng(0), np.zeros(count, THUMBNAIL_DTYPE), count // 100
    for _ in range(3):
        blends["luma"] += thumbnails["luma"][generator.integers(len(thumbnails), size=count)] // 3
    originals = blends["luma"][:copy_count]
    blends["luma"][-copy_count:] = np.clip(originals + generator.integers(-1, 2, originals.shape), 0, 255)
    start_time = time.process_time()
    copy_ids = compute_copy_ids(np.arange(1, count + 1), blends)
    seconds, recall = time.process_time() - start_time, (copy_ids[:copy_count] == copy_ids[-copy_count:]).mean()
    return {"images": count, "seconds": round(seconds, 2), "recall": round(float(recall), 3)}


def main(output_path: str, originals_directory: str, *directories: str) -> None:
    result: dict[str, object] = {"cpu": torch.cpu.get_capabilities()["cpu_name"]}
    originals, thumbnails = find_images([originals_directory]), []
    for directory in directories:
        with tempfile.TemporaryDirectory() as scratch_directory:
            paths = find_images([directory])
            entries = load_entries(paths, Path(scratch_directory))
            result[Path(directory).name] = measure_dataset(paths, entries, originals, Path(scratch_directory))
        thumbnails.append(entries["thumbnail"])
        print(result[Path(directory).name], flush=True)
    result["search"] = [measure_search(thumbnails[0], count) for count in TIMED_COUNTS]
    print(result["search"])
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

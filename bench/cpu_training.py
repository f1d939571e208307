"""Whole CPU epochs beside a plain and a compiled script: `python -m bench.cpu_training OUT.json [JPEG_DIRECTORY]`.

The images are copies of the directory's full-size JPEGs, or else synthetic ones of a radiograph's size.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import timm
import torch

from bench.data_peers import write_distinct_copies, write_jpegs
from bench.training_peers import TimmScript, create_config, create_step, measure_our_epochs, measure_overhead
from gmmhm_fast.data import find_images
from gmmhm_fast.data.parallel import get_cpu_count

# (backbone, pixels, images, minimum speed-up). The last case is all arithmetic, which both leave to oneDNN.
CASES = (("resnet18", 64, 1024, 1.5), ("resnet18", 224, 356, 1.3), ("resnet50", 224, 178, 1.3))
GOAL_ADDED_PERCENT = 2


def main(output_path: str, jpegs: str | None = None) -> int:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        files = [Path(file) for file in find_images([jpegs])] if jpegs else write_jpegs(scratch)
        for backbone, size, images, goal in CASES:
            data = write_distinct_copies(files, scratch / str(images), images)
            config = create_config(
                scratch, data, backbone=backbone, image_size=size, batch_size=16, epochs=3, device="cpu"
            )
            precisions = ("fp32", "bf16") if torch.cpu._is_avx512_bf16_supported() else ("fp32",)
            scripts = [TimmScript(config, precision) for precision in precisions]
            script = min(scripts, key=lambda script: script.time_step(2))
            ours = measure_our_epochs(config)
            plain = {"precision": script.precision, "images_per_s": max(script.time_epoch(data) for _ in range(2))}
            compiled = {"images_per_s": TimmScript(config, script.precision, backend="inductor").time_epoch(data)}
            row = {"backbone": backbone, "image_size": size, "ours": ours, "plain": plain, "compiled": compiled}
            row["speedup"] = round(ours["images_per_s"] / max(plain["images_per_s"], compiled["images_per_s"]), 2)
            rows.append(row | {"images": images, "met": row["speedup"] >= goal})
            print(rows[-1], flush=True)
        overhead = measure_overhead(
            *(create_step(replace(config, method=method)) for method in ("ce", "gmm-hm")), 15, 1
        )
    print(overhead)
    machine = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "cores": get_cpu_count()}
    versions = {"torch": torch.__version__, "timm": timm.__version__}
    result = machine | versions | {"real_jpegs": bool(jpegs), "epochs": rows, "overhead": overhead}
    Path(output_path).write_text(json.dumps(result, indent=1) + "\n")
    return int(not all(row["met"] for row in rows) or overhead["added_percent"] > GOAL_ADDED_PERCENT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

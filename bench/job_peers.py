"""The scripts that a user would write instead: `python bench/job_peers.py JOB LABELS.csv IMAGE_SIZE OUTPUT_DIRECTORY`.

JOB is `audit` (timm, scikit-learn and cleanlab), `train`, `predict`, `predict-one` or `evaluate`; the last three read
the classifier of `train`. Each imports only what it needs, and nothing from gmmhm_fast. The backbone has fused batch
normalization, channels-last tensors and bfloat16 where the CPU has it. JPEGs are decoded at a reduced scale, and malloc
keeps its memory.
"""

import csv
import ctypes
import gc
import os
import sys
from pathlib import Path

gc.disable()

import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from torch.fx.experimental.optimization import fuse  # noqa: E402

BATCH_PIXELS = 16 * 224**2


@torch.inference_mode()
def compute_features(paths: list[str], size: int) -> np.ndarray:
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (255 * torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    model = fuse(model).to(memory_format=torch.channels_last)

    def load_image(path: str) -> np.ndarray:
        with Image.open(path) as image:
            image.draft(None, (size, size))
            return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR).convert("RGB"))

    features, batch_size = [], min(256, BATCH_PIXELS // size**2)
    with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
        for start in range(0, len(paths), batch_size):  # DataLoader workers would take cores from the backbone
            pixels = torch.from_numpy(np.stack(list(map(load_image, paths[start : start + batch_size]))))
            features.append(model(pixels.permute(0, 3, 1, 2).float().sub_(mean).div_(std)).float())
    return torch.cat(features).numpy()


def main(job: str, label_path: str, size: str, output_directory: str) -> None:
    rows = list(csv.DictReader(Path(label_path).read_text().splitlines()))
    rows = [row for row in rows if job != "evaluate" or row["split"] == "test"][: 1 if job == "predict-one" else None]
    features = compute_features([row["image"] for row in rows], int(size))
    labels, is_train = (
        np.array([int(row["label"]) for row in rows]),
        np.array([row["split"] == "train" for row in rows]),
    )
    model_path = Path(output_directory) / "classifier.npz"
    if job in ("audit", "train"):
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_predict

        mean, std = features[is_train].mean(axis=0), features[is_train].std(axis=0) + 1e-6
        classifier, inputs = LogisticRegression(alpha=1000, tol=1e-3), (features - mean) / std
    if job == "audit":  # of the test labels too, as `gmmhm audit` does
        from cleanlab.filter import find_label_issues

        probabilities = cross_val_predict(classifier, inputs, labels, cv=5, method="predict_proba")
        results = find_label_issues(labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    else:
        if job == "train":
            weight = classifier.fit(inputs[is_train], labels[is_train]).coef_ / std
            np.savez(model_path, weight=weight, bias=classifier.intercept_ - weight @ mean)
        stored = np.load(model_path)
        results = torch.from_numpy(features @ stored["weight"].T + stored["bias"]).softmax(dim=1).numpy()
        print((results.argmax(axis=1) == labels)[~is_train].sum())
    np.savetxt(Path(output_directory) / f"{job}.csv", results, delimiter=",")


if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
    ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)

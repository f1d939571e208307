"""The datasets and label sets of `bench.audit`. No test split is read.

The noise model was developed on `development=True`: other CIFAR-10N rows, half of the ChestX-ray2017 patients,
and other noise seeds.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from gmmhm_fast.data import read_manifest
from gmmhm_fast.labels import add_noise
from gmmhm_fast.labels.validation import factorize_groups
from gmmhm_fast.models.batch_norm import fuse_batch_norm
from gmmhm_fast.models.extractor import PooledStages
from gmmhm_fast.models.feature_files.embedding_file import read_table

CIFAR_LABEL_SETS = ("clean", "aggregate", "annotator_1", "annotator_2", "annotator_3", "worst")
CIFAR_DEVELOPMENT_ROWS = 8000
FLIPS = ("symmetric:0.2", "symmetric:0.4", "symmetric:0.6", "asymmetric:0.2", "asymmetric:0.4")
PATIENT_FLIPS = "symmetric:0.2"
# The fraction of true findings that is missed, and the fraction of given positives that is false. "mined" is near the
# rates of ChestX-ray14's labels against radiologists' (Majkowska et al. 2020).
FINDING_ERRORS = {"dropped": (0.3, 0.0), "both": (0.2, 0.2), "mined": (0.55, 0.5)}
MOSAIC_COUNT, MOSAIC_SIZE = 2000, (80, 160)


class Case(NamedTuple):
    name: str
    seed: int
    given: np.ndarray


class Dataset(NamedTuple):
    features: np.ndarray
    groups: np.ndarray
    true_labels: np.ndarray
    cases: list[Case]


def get_seeds(development: bool) -> range:
    return range(100, 102) if development else range(2)


def read_features(path: Path) -> pd.DataFrame:
    table = read_table(path)
    return pd.DataFrame(table.values, list(table.images))


def select_cifar_rows(labels_path: Path, development: bool) -> pd.DataFrame:
    rows = pd.read_csv(labels_path, index_col="image").query("split == 'train'")
    return rows[:CIFAR_DEVELOPMENT_ROWS] if development else rows[CIFAR_DEVELOPMENT_ROWS:]


def load_cifar(labels_path: Path, features_path: Path, development: bool) -> Dataset:
    features, rows = read_features(features_path), select_cifar_rows(labels_path, development)
    rows = rows[rows.index.isin(features.index)]
    cases = [Case(name, 0, np.unique(rows.clean).searchsorted(rows[name])) for name in CIFAR_LABEL_SETS]
    return Dataset(features.loc[rows.index].to_numpy(), np.arange(len(rows)), cases[0].given, cases)


def load_xrays(directory: Path, features_path: Path, development: bool) -> Dataset:
    """The dataset's own labels count as true."""
    manifest = read_manifest(str(directory))
    groups = factorize_groups(np.where(manifest.patients == "", None, manifest.patients), len(manifest)).numpy()
    rows = np.flatnonzero((manifest.splits != "test") & ((groups % 2 == 0) | (not development)))
    labels = manifest.targets[rows]
    if manifest.multilabel:
        cases = list(generate_finding_cases(labels, development))
    else:
        cases = [Case("clean", 0, labels)] + [
            Case(noise, seed, add_noise(labels, noise, manifest.classes, seed).labels.numpy())
            for noise in FLIPS
            for seed in get_seeds(development)
        ]
        cases += [
            generate_patient_case(labels, groups[rows], manifest.classes, seed) for seed in get_seeds(development)
        ]
    return Dataset(read_features(features_path).loc[manifest.images[rows]].to_numpy(), groups[rows], labels, cases)


def generate_patient_case(labels: np.ndarray, groups: np.ndarray, classes: Sequence[str], seed: int) -> Case:
    """All images of a patient get the same wrong class, so that their agreement is no evidence."""
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_labels = add_noise(labels[first_rows], PATIENT_FLIPS, classes, seed).labels.numpy()
    is_flipped = (group_labels != labels[first_rows])[group_indices]
    return Case(f"{PATIENT_FLIPS} by patient", seed, np.where(is_flipped, group_labels[group_indices], labels))


def load_mosaics(labels_path: Path, cache_directory: Path, development: bool) -> Dataset:
    """Two CIFAR images side by side. Their clean classes are the findings."""
    rows = select_cifar_rows(labels_path, development=True)[: 2 * MOSAIC_COUNT]
    labels = pd.get_dummies(rows.clean).to_numpy(np.int8).reshape(len(rows) // 2, 2, -1).max(axis=1)
    path = cache_directory / f"mosaics-{len(labels)}.npy"
    if not path.exists():
        np.save(path, embed_mosaics([labels_path.parent / name for name in rows.index]))
    return Dataset(np.load(path), np.arange(len(labels)), labels, list(generate_finding_cases(labels, development)))


@torch.inference_mode()
def embed_mosaics(paths: list[Path]) -> np.ndarray:
    backbone = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    model = fuse_batch_norm(PooledStages(backbone).eval().to(memory_format=torch.channels_last))
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    mosaics = torch.from_numpy(np.concatenate([pixels[::2], pixels[1::2]], axis=2)).permute(0, 3, 1, 2)
    batches = (F.interpolate(batch / 255, MOSAIC_SIZE, mode="bilinear") for batch in mosaics.split(32))
    return torch.cat([model((batch - mean) / std) for batch in batches]).numpy()


def generate_finding_cases(labels: np.ndarray, development: bool) -> Iterator[Case]:
    yield Case("clean", 0, labels)
    prevalence = labels.mean(axis=0)
    for name, (missed, false) in FINDING_ERRORS.items():
        false_positive_rate = prevalence * (1 - missed) * false / (1 - false) / (1 - prevalence)
        seed = get_seeds(development)[0]
        draws = np.random.default_rng(seed).random(labels.shape)
        yield Case(name, seed, labels ^ (draws < np.where(labels == 1, missed, false_positive_rate)))

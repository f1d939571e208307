"""The file that `gmmhm embed` writes: features keyed by image, and the backbone that computed them."""

import dataclasses
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts import files
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Dataset, Preprocessing
from gmmhm_fast.models.extractor import Extractor, restore_extractor
from gmmhm_fast.models.feature_files.table import FeatureTable
from gmmhm_fast.utils.errors import convert_errors

SUFFIX = ".safetensors"
_CONTENT = "image features"  # the header's `content`, which distinguishes this file from a run's
_TABLE_TENSORS = ("features", "images", "digests")


def is_embedding_file(path: str) -> bool:
    return path.lower().endswith(SUFFIX)


def check_overwrite(path: Path) -> None:
    """Raise unless `path` is unused, or is an earlier output of `gmmhm embed`."""
    if path.suffix.lower() != SUFFIX:
        raise ValueError(f"--out must end in {SUFFIX}, not {path}")
    if not os.path.lexists(path):
        return
    with suppress(ValueError, TypeError, OSError):
        _read_file(path, ())
        return
    raise FileExistsError(f"{path} exists and `gmmhm embed` did not write it: choose another name")


def write_embedding_file(path: Path, features: Tensor, dataset: Dataset, extractor: Extractor, backbone: str) -> None:
    """Write `features` [N, F] of the images of `dataset`. `backbone` is a name without a local path."""
    check_overwrite(path)
    names = bytearray(json.dumps(dataset.manifest.images.tolist()).encode())  # a header is limited to 100 MB
    tensors = {
        "features": features,
        "images": torch.frombuffer(names, dtype=torch.uint8),
        "digests": torch.from_numpy(dataset.cache.entries["digest"].copy().view(np.int64)),
        **files.add_prefix("backbone", extractor.module.state_dict()),
    }
    header = {
        "content": _CONTENT,
        "backbone": backbone,
        "preprocessing": dataclasses.asdict(extractor.preprocessing),
        "architecture": extractor.architecture,
    }
    files.write_tensors(path, tensors, header)


def read_table(path: Path) -> FeatureTable:
    tensors, _ = _read_file(path, _TABLE_TENSORS)
    features, names, digests = (tensors[name].numpy() for name in _TABLE_TENSORS)
    images = list(map(str, json.loads(names.tobytes())))
    if digests.shape != (len(images),) or digests.dtype != np.int64:
        raise ValueError(f"it has {len(images):,} image names, and digests of shape {list(digests.shape)}")
    return FeatureTable(path, features, images, digests.view(np.uint64))


def apply_stored_settings(config: TrainConfig) -> TrainConfig:
    """Return `config` with the `backbone` and the `image_size` of the file `config.features`."""
    with convert_errors(f"cannot read the features in {config.features}"):
        _, header = _read_file(Path(config.features), ())
        return dataclasses.replace(config, backbone=header["backbone"], image_size=header["preprocessing"]["size"])


def read_extractor(config: TrainConfig, feature_count: int) -> Extractor:
    """Restore the backbone in the file `config.features`. `config` is the result of `apply_stored_settings`."""
    with convert_errors(f"{config.features} does not hold the backbone that it describes"):
        tensors, header = _read_file(Path(config.features), ("backbone.",))
        preprocessing, weights = Preprocessing(**header["preprocessing"]), files.select_prefix("backbone", tensors)
        extractor = restore_extractor(config, preprocessing, header["architecture"], weights)
        if extractor.feature_count != feature_count:
            raise ValueError(f"it computes {extractor.feature_count:,} features, and the rows have {feature_count:,}")
    return extractor


def _read_file(path: Path, prefixes: tuple[str, ...]) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    tensors, header = files.read_tensors(path, prefixes)
    if header.get("content") != _CONTENT:
        raise ValueError("`gmmhm embed` did not write it")
    return tensors, header

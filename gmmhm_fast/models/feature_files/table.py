"""`FeatureTable`: the rows of a feature file, and their assignment to images."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.utils.messages import format_count, format_list
from gmmhm_fast.utils.storage import compute_digest, compute_file_digest

MAX_MAGNITUDE = 1e15  # the standardization sums squares in float32


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The content of a feature file.

    Attributes:
        path: The file.
        values: Real numbers [M, F].
        images: Each row's image name or path. Empty if the file has none.
        content_digests: uint64 [M], each row's `compute_file_digest`. Only `gmmhm embed` stores them.
        notes: Messages for the user on how the file was read.
    """

    path: Path
    values: np.ndarray
    images: Sequence[str] = ()
    content_digests: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or not self.values.size or self.values.dtype.kind not in "fiub":
            raise ValueError(
                f"expected real numbers of shape [images, features], not {self.values.dtype} {list(self.values.shape)}"
            )
        if self.images and len(self.images) != len(self.values):
            raise ValueError(f"it has {len(self.images):,} image names for {len(self.values):,} rows")

    @property
    def feature_count(self) -> int:
        return self.values.shape[1]

    def compute_digest(self) -> str:
        """Return a digest of the image names and the values, which does not depend on the file's path."""
        values_hash = hashlib.sha256(np.ascontiguousarray(self.values).data)
        return compute_digest(json.dumps(self.images).encode(), values_hash.digest())

    def select_features(self, names: Sequence[str], paths: Sequence[str], digests: np.ndarray | None = None) -> Tensor:
        """Return float32 [N, F] for N images, or raise `ValueError` unless each has exactly one finite row.

        Args:
            names: The images as the dataset names them.
            paths: Their files.
            digests: uint64 [N], their `compute_file_digest`, if already computed.
        """
        if self.content_digests is None:
            rows = self._match_names(names, paths)
        else:
            image_digests = list(map(compute_file_digest, paths)) if digests is None else digests.tolist()
            rows = self._match_digests(self.content_digests.tolist(), names, image_digests)
        with np.errstate(over="ignore"):
            features = self.values[rows].astype(np.float32, order="C", copy=False)
        is_valid = (features.min(axis=1) >= -MAX_MAGNITUDE) & (features.max(axis=1) <= MAX_MAGNITUDE)
        if invalid := [names[index] for index in np.flatnonzero(~is_valid).tolist()]:
            raise ValueError(
                f"{self.path} has a feature that is NaN, infinite or beyond ±{MAX_MAGNITUDE:.0e} "
                f"for {_format_images(invalid)}"
            )
        return torch.from_numpy(features)

    def _match_digests(self, stored_digests: list[int], names: Sequence[str], digests: list[int]) -> list[int]:
        """Match by content, so that an image may move, and an edited one never gets its old features."""
        row_by_digest = {digest: row for row, digest in enumerate(stored_digests)}
        if unmatched := [name for name, digest in zip(names, digests, strict=True) if digest not in row_by_digest]:
            changed = sorted(set(unmatched).intersection(self.images))
            problem = "is stale: the content has changed for" if changed else "has no features for"
            raise ValueError(f"{self.path} {problem} {_format_images(changed or unmatched)}. Run `gmmhm embed` again")
        return [row_by_digest[digest] for digest in digests]

    def _match_names(self, names: Sequence[str], paths: Sequence[str]) -> list[int]:
        """Match a key to an image's name, or to its path from the working directory or from the file's directory."""
        keys = list(map(_normalize_key, self.images))
        row_by_key: dict[str, int] = {}
        for row, key in enumerate(keys):
            if row_by_key.setdefault(key, row) != row:
                raise ValueError(f"{self.path} has more than one row for {self.images[row]!r}")
        rows_by_path: dict[str, set[int]] = {}
        for directory in {os.getcwd(), str(self.path.parent)}:
            for row, key in enumerate(keys):
                rows_by_path.setdefault(_normalize_key(os.path.join(directory, key)), set()).add(row)

        rows, missing = [], []
        image_by_row: dict[int, tuple[str, str]] = {}
        for name, path in zip(names, map(_normalize_key, map(os.path.abspath, paths)), strict=True):
            row_by_name = row_by_key.get(_normalize_key(name))
            candidates = rows_by_path.get(path, set()) | (set() if row_by_name is None else {row_by_name})
            if len(candidates) > 1:
                spellings = format_list([repr(self.images[row]) for row in sorted(candidates)])
                raise ValueError(f"{self.path} has more than one row for {name}: {spellings}")
            if not candidates:
                missing.append(name)
                continue
            rows.append(row := min(candidates))
            other_name, other_path = image_by_row.setdefault(row, (name, path))
            if other_path != path:
                raise ValueError(
                    f"{self.images[row]!r} in {self.path} may mean {other_name} or {name}: save absolute paths"
                )
        if missing:
            raise ValueError(
                f"{self.path} has no features for {_format_images(missing)}. Its first row is for {self.images[0]!r}: "
                "name each image as the dataset does, or by its path"
            )
        return rows


def _normalize_key(key: str) -> str:
    """Return one spelling of a path, whether Windows, macOS or Linux wrote it."""
    return os.path.normpath(unicodedata.normalize("NFC", key).replace("\\", "/"))


def _format_images(names: Sequence[str]) -> str:
    return f"{format_count(len(names), 'image')} ({format_list(names, 3)})"

"""NumPy helpers for columns of labels and names. They avoid pandas, which is slow to import."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np


def to_string_array(values: Iterable[str]) -> np.ndarray:
    """Return an object array [N]. A fixed-width dtype would pad every element to the longest string."""
    return np.fromiter(values, object)


def select_string_storage(*name_lists: Iterable[Any] | None) -> Any:
    """Return pandas' `mode.string_storage` for these names. pyarrow rejects file names that are not UTF-8."""
    text = "".join(str(name) for names in name_lists if names is not None for name in names)
    return "python" if re.search("[\\ud800-\\udfff]", text) else "auto"


def factorize(values: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """Return int64 codes [N] and the distinct values that they index, in order of first appearance.

    Example:
        >>> factorize(np.array(["b", "a", "b"]))
        (array([0, 1, 0]), ['b', 'a'])
    """
    codes: dict[Any, int] = defaultdict(count().__next__)
    return np.fromiter(map(codes.__getitem__, values.tolist()), np.int64, len(values)), list(codes)


def split_by_key(indices: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `indices`, which must be sorted by `keys[indices]`, into one array per distinct key."""
    return np.split(indices, np.flatnonzero(np.diff(keys[indices])) + 1) if len(indices) else []

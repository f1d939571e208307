"""Results that depend on no label, kept in the cache directory so that the next review round reuses them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from gmmhm_fast.artifacts import files
from gmmhm_fast.data.cache import get_cache_directory
from gmmhm_fast.data.cache_file import FORMAT_VERSION
from gmmhm_fast.utils.storage import compute_digest


def get_cache_path(description: str, *contents: bytes | memoryview) -> Path:
    """Return the file for a result that is determined by `description`, `contents` and the decoding of images."""
    return get_cache_directory() / f"{compute_digest(f'{description} {FORMAT_VERSION}'.encode(), *contents)}.features"


def read_cached_tensors(path: Path) -> dict[str, Tensor] | None:
    """Return None if the file is missing or corrupt."""
    with suppress(FileNotFoundError, ValueError):
        return files.read_tensors(path)[0]
    return None


def write_cached_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with FileLock(path.with_suffix(".lock")):
        files.write_tensors(path, tensors, {})

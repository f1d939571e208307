"""Content digests and atomic file replacement."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DIGEST_BYTES = 8


def compute_digest(*chunks: bytes | memoryview) -> str:
    """Return the first 64 bits of the SHA-256 of the concatenated `chunks`, as 16 hexadecimal digits."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()[:_DIGEST_BYTES].hex()


def compute_file_digest(path: str) -> int:
    """Return the bytes of `compute_digest` for a file's content, as a little-endian uint64."""
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:_DIGEST_BYTES], "little")


def compute_cache_key(text: str) -> int:
    """Return the uint64 BLAKE2b hash by which the image cache names its files and entries."""
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=_DIGEST_BYTES).digest(), "little")


@contextmanager
def replace_atomically(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, then fsync that file and rename it to `path`.

    `path` is unchanged if the block raises or leaves no file at the temporary path. Concurrent writers of one
    `path` must hold a lock.

    Args:
        path: The destination. Missing parent directories are created.
        private: Whether only the owner may read the file. Otherwise the umask applies.

    Example:
        >>> with replace_atomically(Path("metrics.json")) as temporary_path:
        ...     temporary_path.write_text("{}")
    """
    # A directory, because some writers create temporary files of their own. Its name is fixed, so the next write
    # removes what a killed process left.
    temporary_directory = path.with_name(f".{path.name}.partial")
    temporary_path = temporary_directory / path.name
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        temporary_directory.mkdir(0o700 if private else 0o777, parents=True)
        yield temporary_path
        if temporary_path.exists():
            temporary_path.chmod(temporary_directory.stat().st_mode & 0o666)  # safetensors ignores the umask
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)

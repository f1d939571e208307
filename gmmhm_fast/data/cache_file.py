"""The files of the image cache: their layout, and the rules for sharing them between processes and machines.

A pixel file holds each image's pixels (uint8 [H, W, 1 or 3]), a table of ENTRY_DTYPE, the table's digests again as one
column, and a footer. It is named by those digests and never modified or replaced. Each memory map holds a shared lock,
and a locked file is never deleted: on NFS, that would invalidate the maps of other machines.
"""

import fcntl
import os
import re
import shutil
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock

from gmmhm_fast.data.copies import THUMBNAIL_DTYPE
from gmmhm_fast.data.patients import IDENTITY_DTYPE
from gmmhm_fast.utils.storage import compute_digest

FORMAT_VERSION = 3  # increment when the file layout or any decoded pixel changes
ENTRY_DTYPE = np.dtype(
    [
        ("key", "<u8"),  # hash of the file's path, size and timestamps; 0 marks an absent entry
        ("digest", "<u8"),  # hash of the file's content
        ("offset", "<i8"),
        ("shape", "<i8", 3),
        ("full_size", "<i4", 2),
        ("is_portable", "?"),
        ("is_flat", "?"),
        ("thumbnail", THUMBNAIL_DTYPE),
        ("identity", IDENTITY_DTYPE),
    ]
)
RETENTION_DAYS = 30  # since a file's last use
_FOOTER = struct.Struct("<8sqQqq")  # magic number, format version, dataset key, pixel byte count, entry count
_MAGIC = b"GMMHMPIX"
# Lock files are excluded: they are empty, and another process may hold one.
_PRUNABLE_NAME = re.compile(r"\.?[0-9a-f]{16}(-\d+)?\.(pixels|digests|features|partial)(\.partial)?")


class PixelFile(NamedTuple):
    """A mapped pixel file. It is locked until all views of its arrays are released."""

    path: Path
    dataset_key: int  # of the dataset for which it was written
    pixels: np.ndarray  # uint8 [byte_count]
    table: np.ndarray  # ENTRY_DTYPE [M]
    digests: np.ndarray  # uint64 [M]


def lock_directory(directory: Path) -> FileLock:
    """Return the lock that a process holds, briefly, to map, publish or delete files."""
    return FileLock(directory / "directory.lock")


def map_pixel_file(path: Path) -> PixelFile | None:
    """Map and lock a file. Return None if it is missing, unreadable, corrupt or of another format version."""
    try:
        with open(path, "rb") as file:
            with suppress(OSError):  # without lock support, `delete_if_unused` deletes nothing
                fcntl.flock(file, fcntl.LOCK_SH)  # the map's duplicate of the descriptor keeps the lock
            content = np.asarray(np.memmap(file, np.uint8, "r"))
        magic, version, dataset_key, pixel_bytes, count = _FOOTER.unpack(content[-_FOOTER.size :].tobytes())
    except (FileNotFoundError, PermissionError, ValueError, struct.error):
        return None
    table_end = pixel_bytes + count * ENTRY_DTYPE.itemsize
    if (magic, version, len(content)) != (_MAGIC, FORMAT_VERSION, table_end + 8 * count + _FOOTER.size):
        return None
    table, digests = content[pixel_bytes:table_end].view(ENTRY_DTYPE), content[table_end : -_FOOTER.size].view("<u8")
    return PixelFile(path, dataset_key, content[:pixel_bytes], table, digests)


def write_table(file: BinaryIO, table: np.ndarray, dataset_key: int) -> None:
    """Complete a `file` that holds the pixels of the entries in `table`."""
    footer = _FOOTER.pack(_MAGIC, FORMAT_VERSION, dataset_key, file.tell(), len(table))
    file.writelines([table.view(np.uint8).data, table["digest"].tobytes(), footer])


def publish_pixel_file(staged_path: Path, digests: np.ndarray, max_side: int) -> PixelFile:
    """Give a complete file its name, unless another process has published the same content, and map it."""
    name = compute_digest(f"{FORMAT_VERSION} ".encode(), np.unique(digests).tobytes())
    path = staged_path.with_name(f"{name}-{max_side}.pixels")
    with lock_directory(path.parent):
        if published := map_pixel_file(path):
            staged_path.unlink()
        elif not (published := map_pixel_file(staged_path.replace(path))):
            raise OSError(f"{path.name} is corrupt")
    return published


def delete_if_unused(path: Path) -> None:
    """Delete a file unless a process has mapped it. The caller holds the directory's lock."""
    with suppress(OSError), open(path, "rb+") as file:  # on NFS, an exclusive lock needs write access
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def prune_expired_files(directory: Path) -> None:
    """Delete this package's files that were unused for RETENTION_DAYS. The caller holds the directory's lock."""
    cutoff_time = time.time() - RETENTION_DAYS * 24 * 3600
    for path in map(directory.joinpath, filter(_PRUNABLE_NAME.fullmatch, os.listdir(directory))):
        with suppress(FileNotFoundError, PermissionError):  # deleted concurrently, or owned by another user
            status = path.stat()
            if max(status.st_atime, status.st_mtime) < cutoff_time:
                (shutil.rmtree if path.is_dir() else delete_if_unused)(path)

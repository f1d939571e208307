"""The image cache: every image decoded once, downsampled, and stored in a memory-mapped file.

Images are looked up by the digest of their content, so copies of a dataset share one file. A small index for each
dataset maps file metadata to digests, so that an unmodified file is not read again.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from gmmhm_fast.data import cache_file
from gmmhm_fast.data.cache_file import ENTRY_DTYPE, PixelFile
from gmmhm_fast.data.copies import create_thumbnail
from gmmhm_fast.data.decoding.images import UnreadableImageError, decode_image
from gmmhm_fast.data.grouping import find_indices
from gmmhm_fast.data.parallel import get_cpu_count, prefetch_map
from gmmhm_fast.data.patients import read_identity
from gmmhm_fast.utils.storage import compute_cache_key, compute_file_digest, replace_atomically

NO_PIXELS = 0  # a `max_side` at which each file is decoded, and only its entry is stored
MIN_IMAGES_FOR_PROCESSES = 4096  # most of a small file's time holds the GIL; fewer do not repay the processes' start
_IMAGES_PER_TASK, _MAX_IMAGES_PER_TASK, _BYTES_PER_TASK = 8, 256, 2**23  # a process gets more images than a thread
_INDEX_VERSIONS = 16  # an index holds the metadata of this many copies or versions of its dataset
# A thumbnail is made from the cached pixels if `max_side` is at least the first value, and otherwise at the second.
_MIN_THUMBNAIL_SOURCE_SIDE, _THUMBNAIL_SOURCE_SIDE = 96, 336

type ProgressCallback = Callable[[int, int], None]  # completed count, total count


@dataclass(frozen=True, eq=False)
class ImageCache:
    """Decoded images in one flat buffer.

    Attributes:
        pixels: uint8 [byte_count].
        entries: ENTRY_DTYPE [N], one per requested path; all zeros for an unreadable file.
        unreadable: The cause of each decoding failure, by row.
    """

    pixels: np.ndarray
    entries: np.ndarray
    unreadable: dict[int, str]

    @property
    def image_sizes(self) -> np.ndarray:
        """int64 [N, 2]: the cached height and width of each image."""
        return self.entries["shape"][:, :2]

    def get_image(self, entry: np.void) -> np.ndarray:
        """Return a uint8 [H, W, 1 or 3] view of an entry's pixels."""
        return self.pixels[entry["offset"] :][: entry["shape"].prod()].reshape(entry["shape"])


def get_cache_directory() -> Path:
    """Return $GMMHM_CACHE, or else gmmhm-fast in the XDG cache directory."""
    if directory := os.environ.get("GMMHM_CACHE"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gmmhm-fast"


def open_cache(
    name: str,
    paths: Sequence[str],
    max_side: int,
    directory: Path | None = None,
    progress: ProgressCallback | None = None,
) -> ImageCache:
    """Map a cache file that has all the images, after decoding those that no cache file has.

    Args:
        name: Identifies the dataset, for its index and for the lock under which it is decoded.
        paths: The N image files.
        max_side: The maximum height and width of a cached image, or NO_PIXELS.
        directory: The cache's directory. The default is `get_cache_directory()`.
        progress: Called as images are decoded.

    Returns:
        A cache with one entry per path.
    """
    directory, dataset_key = directory or get_cache_directory(), compute_cache_key(name)
    keys = np.fromiter(map(_compute_entry_key, paths), np.uint64, len(paths))
    index_path = directory / f"{dataset_key:016x}.digests"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the pixels are copies of patients' images
        with FileLock(directory / f"{dataset_key:016x}-{max_side}.lock"):
            index = _read_index(index_path)
            digests = np.append(index[:, 1], np.uint64(0))[find_indices(index[:, 0], keys)]
            builder = _CacheBuilder(directory, dataset_key, paths, digests, max_side)
            pixel_file = builder.find_complete_file() or builder.build_file(progress)
            with cache_file.lock_directory(directory):
                _update_index(index_path, np.stack([keys, digests], axis=1)[digests != 0])
                if pixel_file:
                    os.utime(pixel_file.path)  # some file systems do not update the access time
                for path in builder.release_files():
                    cache_file.delete_if_unused(path)
                cache_file.prune_expired_files(directory)
    except OSError as error:
        raise OSError(
            f"cannot write the image cache in {directory} ({error.strerror or error}): "
            "free disk space, or set GMMHM_CACHE to another directory"
        ) from error
    if pixel_file is None:
        return ImageCache(np.zeros(0, np.uint8), np.zeros(len(paths), ENTRY_DTYPE), builder.unreadable)
    entries = pixel_file.table[find_indices(pixel_file.digests, digests)]
    entries["key"] = keys
    entries[digests == 0] = np.zeros((), ENTRY_DTYPE)
    return ImageCache(pixel_file.pixels, entries, builder.unreadable)


def require_unchanged(path: str, entry: np.void) -> None:
    """Raise UnreadableImageError if the file's content differs from the content that `entry` was decoded from."""
    if _compute_entry_key(path) != entry["key"] and compute_file_digest(path) != entry["digest"]:
        raise UnreadableImageError(path, "the file has changed since it was checked")


def _compute_entry_key(path: str) -> int:
    """Hash a file's path and metadata. `st_ctime` changes even if a copy preserves the size and `st_mtime`."""
    try:
        status = os.stat(path)
        metadata = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    except (OSError, ValueError):
        metadata = ""
    return compute_cache_key(f"{path}\0{metadata}")


def _read_index(path: Path) -> np.ndarray:
    """Return uint64 [M, 2]: entry keys and their digests, newest first. A missing or corrupt index is empty."""
    with suppress(FileNotFoundError, ValueError):
        return np.frombuffer(path.read_bytes(), "<u8").reshape(-1, 2)
    return np.zeros((0, 2), np.uint64)


def _update_index(path: Path, records: np.ndarray) -> None:
    index = _read_index(path)
    if len(new_records := records[find_indices(index[:, 0], records[:, 0]) < 0]):
        capacity = max(len(index), _INDEX_VERSIONS * len(records))
        with replace_atomically(path, private=True) as temporary_path:
            temporary_path.write_bytes(np.concatenate([new_records, index])[:capacity].tobytes())
    elif len(index):
        os.utime(path)


class _CacheBuilder:
    """Finds or writes the pixel file of `paths`. It updates `digests` [N], in which 0 is unknown or unreadable."""

    def __init__(
        self, directory: Path, dataset_key: int, paths: Sequence[str], digests: np.ndarray, max_side: int
    ) -> None:
        self._dataset_key, self._paths, self._digests, self._max_side = dataset_key, paths, digests, max_side
        self._staged_path = directory / f"{dataset_key:016x}-{max_side}.partial"
        self._has_new_file = False
        self.unreadable: dict[int, str] = {}  # failures may be transient, and are not stored
        with cache_file.lock_directory(directory):
            files = filter(None, map(cache_file.map_pixel_file, sorted(directory.glob(f"*-{max_side}.pixels"))))
            self._files = sorted(files, key=lambda file: len(file.pixels))

    def find_complete_file(self) -> PixelFile | None:
        """Return the smallest file that has every image not in `unreadable`."""
        digests = np.delete(self._digests, list(self.unreadable))
        return next((file for file in self._files if (find_indices(file.digests, digests) >= 0).all()), None)

    def build_file(self, progress: ProgressCallback | None) -> PixelFile | None:
        """Hash and decode the images that no file has. Return a file with all readable ones, or None for none."""
        entries = np.zeros(len(self._paths), ENTRY_DTYPE)
        with replace_atomically(self._staged_path, private=True) as temporary_path, open(temporary_path, "wb") as file:
            self._write_decoded_images(file, entries, progress)
            if (complete_file := self.find_complete_file()) or not self._digests.any():
                temporary_path.unlink()  # cancels the replacement
                return complete_file
            self._write_cached_images(file, entries)
            entries = entries[self._digests != 0]
            cache_file.write_table(file, entries, self._dataset_key)
        self._has_new_file = True
        return cache_file.publish_pixel_file(self._staged_path, entries["digest"], self._max_side)

    def release_files(self) -> list[Path]:
        """Unmap the earlier files. Return those of this dataset of which a new file has more than half the images."""
        files, self._files = self._files, []
        return [
            file.path
            for file in files
            if self._has_new_file
            and file.dataset_key == self._dataset_key
            and (find_indices(self._digests, file.digests) >= 0).mean() > 0.5
        ]

    def _write_decoded_images(self, file: BinaryIO, entries: np.ndarray, progress: ProgressCallback | None) -> None:
        cached_digests = {digest for pixel_file in self._files for digest in pixel_file.digests.tolist()}
        rows = [row for row, digest in enumerate(self._digests.tolist()) if digest not in cached_digests]
        use_processes, chunk_size = len(rows) >= MIN_IMAGES_FOR_PROCESSES, _IMAGES_PER_TASK
        if use_processes:
            chunk_size = int(np.clip(_BYTES_PER_TASK // (3 * self._max_side**2 + 1), chunk_size, _MAX_IMAGES_PER_TASK))
        load_chunk = partial(_load_images, self._max_side, np.array(sorted(cached_digests), np.uint64))
        chunks, completed_count = batched((self._paths[row] for row in rows), chunk_size), 0
        for chunk_entries, results in prefetch_map(load_chunk, chunks, 3 * get_cpu_count(), use_processes):
            chunk_rows = rows[completed_count : completed_count + len(results)]
            entries[chunk_rows], self._digests[chunk_rows] = chunk_entries, chunk_entries["digest"]
            for row, result in zip(chunk_rows, results, strict=True):
                if isinstance(result, np.ndarray):
                    entries["offset"][row] = file.tell()
                    file.write(result.data)
                elif result is None:
                    entries["digest"][row] = 0  # `_write_cached_images` copies it
                else:
                    self.unreadable[row] = result
            completed_count += len(results)
            if progress:
                progress(completed_count, len(rows))
        self.unreadable = dict(sorted(self.unreadable.items()))

    def _write_cached_images(self, file: BinaryIO, entries: np.ndarray) -> None:
        for pixel_file in self._files:
            indices, source = (
                find_indices(pixel_file.digests, self._digests),
                ImageCache(pixel_file.pixels, entries, {}),
            )
            for row in np.flatnonzero((indices >= 0) & (entries["digest"] == 0)).tolist():
                entries[row] = pixel_file.table[indices[row]]
                entries["offset"][row] = file.tell()
                file.write(source.get_image(pixel_file.table[indices[row]]).data)


def _load_images(
    max_side: int, cached_digests: np.ndarray, paths: Sequence[str]
) -> tuple[np.ndarray, list[np.ndarray | str | None]]:
    """Return ENTRY_DTYPE [N], with a digest of 0 for an unreadable file, and a result for each path.

    That is its pixels, or the cause of its failure, or None if the ascending `cached_digests` have it.
    """
    entries, results = np.zeros(len(paths), ENTRY_DTYPE), list[np.ndarray | str | None]()
    for path, entry in zip(paths, entries, strict=True):
        try:
            key = _compute_entry_key(path)
            digest = np.uint64(compute_file_digest(path) if os.path.isfile(path) else 0)  # the decoder names the cause
            is_cached = cached_digests.searchsorted(digest) < cached_digests.searchsorted(digest, "right")
            pixels = None if is_cached else _decode_entry(path, max_side, entry)
            if _compute_entry_key(path) != key:
                raise UnreadableImageError(path, "the file changed while it was read")
            entry["digest"] = digest
            results.append(pixels)
        except UnreadableImageError as error:
            results.append(error.cause)
        except OSError as error:
            results.append(error.strerror or str(error))
    return entries, results


def _decode_entry(path: str, max_side: int, entry: np.void) -> np.ndarray:
    """Decode a file, fill in the fields of `entry` that describe its content, and return the pixels to cache."""
    source_side = max_side if max_side >= _MIN_THUMBNAIL_SOURCE_SIDE else _THUMBNAIL_SOURCE_SIDE
    pixels, full_size, is_portable = decode_image(path, source_side)
    entry["full_size"], entry["is_portable"] = full_size, is_portable
    entry["thumbnail"] = create_thumbnail(pixels, full_size)
    entry["is_flat"] = all(np.ptp(channel) <= 1 for channel in pixels.transpose(2, 0, 1))
    entry["identity"] = (0, 0, 0) if is_portable else read_identity(path)
    if max_side == NO_PIXELS:
        pixels = np.zeros((0, 0, 1), np.uint8)
    elif max(pixels.shape[:2]) > max_side:
        pixels = decode_image(path, max_side).pixels
    entry["shape"] = pixels.shape
    return pixels

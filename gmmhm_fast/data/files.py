"""Image file discovery: which files are images, and the walk of a directory."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from gmmhm_fast.utils.messages import format_count

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
DICOM_SUFFIXES = (".dcm", ".dicom")
IMAGE_SUFFIXES = (*JPEG_SUFFIXES, *DICOM_SUFFIXES, ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")
HEADER_BYTES = 132  # a DICOM preamble and its signature
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin", "lost+found"}
_SUFFIX_PATTERN = re.compile(rf"\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})/")
_MAX_DEPTH = 100


def has_dicom_signature(header: bytes) -> bool:
    """Return whether `header`, the first HEADER_BYTES of a file, ends in DICOM's signature."""
    return header[128:HEADER_BYTES] == b"DICM"


def is_image(path: str) -> bool:
    """Test the suffix, then the file's signature: scanners write DICOM files without a suffix."""
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            header = file.read(HEADER_BYTES)
    except OSError:
        return False
    return has_dicom_signature(header) or header.startswith(_SIGNATURES)


def scan_directory(directory: str | Path) -> tuple[list[str], list[str]]:
    """Return the subdirectory names and file names, unsorted, without hidden entries and file manager metadata."""
    subdirectories: list[str] = []
    file_names: list[str] = []
    with os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name
            if not name.startswith((".", "~$")) and name.lower() not in _IGNORED_NAMES:
                (subdirectories if entry.is_dir() else file_names).append(name)
    return subdirectories, file_names


def list_directory(directory: str | Path) -> tuple[list[str], list[str]]:
    """Return the result of `scan_directory`, sorted."""
    subdirectories, file_names = scan_directory(directory)
    return sorted(subdirectories), sorted(file_names)


def walk_directories(
    directory: str,
    notes: list[str],
    select_skipped: Callable[[list[str]], list[str]] | None = None,
    ancestors: tuple[str, ...] = (),
) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory, with a trailing separator, and its unsorted file names. Follow links, but not cycles.

    Args:
        directory: The root of the walk.
        notes: Receives a note for each nested copy of a directory whose files are skipped.
        select_skipped: Returns the subdirectory names not to enter, given all of a directory's.
        ancestors: The real paths of the enclosing directories, in recursive calls.
    """
    is_plain_child = ancestors and not os.path.islink(directory)
    real_path = (
        os.path.join(ancestors[-1], os.path.basename(directory)) if is_plain_child else os.path.realpath(directory)
    )
    if real_path in ancestors or len(ancestors) > _MAX_DEPTH:
        return
    subdirectories, file_names = scan_directory(directory)
    subdirectories = sorted(set(subdirectories).difference(select_skipped(subdirectories) if select_skipped else ()))
    prefix = os.path.join(directory, "")
    yield prefix, file_names
    for name in subdirectories:
        child = prefix + name
        descendants = walk_directories(child, notes, select_skipped, (*ancestors, real_path))
        if len(subdirectories) > 1 and os.path.isdir(os.path.join(child, subdirectories[name == subdirectories[0]])):
            # The child contains a sibling's name, so it may be a copy of its parent: Kaggle's chest_xray/chest_xray/.
            duplicate_count = 0
            for path, names in descendants:
                original = prefix + path[len(child) + 1 :]
                unique_names = [name for name in names if not _have_equal_size(path + name, original + name)]
                duplicate_count += len(names) - len(unique_names)
                yield path, unique_names
            if duplicate_count:
                notes.append(f"Ignored {format_count(duplicate_count, 'duplicate file')} in {child}")
        else:
            yield from descendants


def walk_files(directory: str, notes: list[str]) -> Iterator[str]:
    """Yield the files of `walk_directories` in sorted order."""
    return (prefix + name for prefix, file_names in walk_directories(directory, notes) for name in sorted(file_names))


def _have_equal_size(first: str, second: str) -> bool:
    return os.path.isfile(first) and os.path.isfile(second) and os.path.getsize(first) == os.path.getsize(second)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Expand files and directories to a list of image files.

    Args:
        paths: Files, which are included whatever their type, and directories, which are searched recursively.

    Returns:
        The file paths, without duplicates.

    Raises:
        FileNotFoundError: A path does not exist.
        ValueError: A directory contains no images.

    Example:
        >>> image_paths = find_images(["scans", "extra/001.dcm"])
    """
    image_paths = []
    for path in (os.fspath(path) for path in paths):
        if os.path.isdir(path):
            descendants = list(filter(is_image, walk_files(path, [])))
            if not descendants:
                raise ValueError(f"{path} contains no images")
            image_paths += descendants
        elif os.path.exists(path):
            image_paths.append(path)
        else:
            raise FileNotFoundError(f"{path} does not exist")
    return list(dict.fromkeys(image_paths))


def normalize_stems(file_names: Sequence[str]) -> list[str]:
    """Return the names in lower case and NFC, without an image suffix. Other dots remain, as in a DICOM UID."""
    text = unicodedata.normalize("NFC", "/".join([*file_names, ""])).lower()  # a file name has no slash
    return _SUFFIX_PATTERN.sub("/", text).split("/")[:-1]

"""The join of a label file's image names with the files on disk.

A name is first tried relative to its label file. The rest are searched for at any depth, in a way that cannot pair a
missing `cat/1.png` with `dog/1.png`: one of the two directory paths must end with the other.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np

from gmmhm_fast.data.files import IMAGE_SUFFIXES, list_directory, normalize_stems, scan_directory, walk_directories
from gmmhm_fast.data.readers.formats import is_table
from gmmhm_fast.data.readers.names import is_metadata_name, is_storage_name, select_mask_directories
from gmmhm_fast.data.readers.splits import find_split_name, parse_split_name
from gmmhm_fast.data.readers.table import Table
from gmmhm_fast.utils.arrays import factorize, split_by_key, to_string_array
from gmmhm_fast.utils.messages import format_list

_URL_PATTERN = re.compile(r"[a-z][a-z\d+]+://", re.IGNORECASE)
_LABEL_STUDIO_UPLOAD_PATTERN = re.compile(r"(/data/upload/\d+/)[0-9a-f]{8}-")

type Listing = tuple[str, list[str]]  # a directory with a trailing separator, and its file names


def resolve_image_paths(
    table: Table,
    images: Sequence[str],
    splits: np.ndarray | None,
    image_directory: str | None,
    root: Path | None,
    notes: list[str],
) -> np.ndarray:
    """Return str [N], the file of each row. A missing file gets its expected path, for the dataset checks to report.

    Args:
        table: The label file, for its location and its line numbers.
        images: The name, path or URL in each row.
        splits: The rows' splits, which select among equal names in `train/` and `test/`.
        image_directory: The only directory to search, if the user specified one.
        root: The dataset's directory, if the user passed one.
        notes: Receives notes on where the images were found.

    Raises:
        ValueError: A name matches several files, or no name matches although there are files.
    """
    if image_directory:
        image_directory = os.path.abspath(os.path.expanduser(image_directory))
        if not os.path.isdir(image_directory):
            raise FileNotFoundError(f"--image-directory {image_directory} is not a directory")
    paths = np.empty(len(table), object)
    row_groups = [np.arange(len(table))]
    if table.row_paths is not None:
        row_groups = split_by_key(row_groups[0], factorize(table.row_paths)[0])
    trees: dict[tuple[str, ...], _DirectoryTree] = {}
    for rows in row_groups:
        first_row, stop_row = int(rows[0]), int(rows[-1]) + 1
        label_path = table.get_path(first_row)
        base = image_directory or str(label_path.parent)
        resolver = _Resolver(table, first_row, images[first_row:stop_row], splits, trees)
        resolver.match_relative_paths(base, is_confined=bool(image_directory))
        resolver.search_directories((base,))
        if not (resolver.found_count or image_directory):
            other_directories = _list_neighbor_directories(label_path.parent, root)
            resolver.match_relative_paths(str(root or label_path.parent.parent))
            resolver.search_directories(other_directories)
            if resolver.found_count and root is None:
                notes.append(f"Found the images outside the label file's directory, below {label_path.parent.parent}")
        if not resolver.found_count:
            message = f"none of the images in {label_path}, such as {images[first_row]!r}, is in {base}"
            hint = "specify their directory with --image-directory, or their column with --image-column"
            # A label file without any image is still a manifest; the dataset checks reject it.
            has_images = any(tree.has_images() for tree in trees.values())
            if image_directory or has_images or _convert_to_path(images[first_row]).startswith("/"):
                raise ValueError(f"{message}: {hint}")
            notes.append(f"Warning: {message}: {hint}")
        paths[rows] = resolver.complete_paths(base)
    return paths


def _list_neighbor_directories(directory: Path, root: Path | None) -> tuple[str, ...]:
    """Return where to search next. An arbitrary sibling may be another dataset with the same file names."""
    if root is not None:
        return () if root == directory else (str(root),)
    if is_metadata_name(directory.name):
        return (str(directory.parent),)
    try:
        names = list_directory(directory.parent)[0]
    except PermissionError:
        return ()
    selected_names = [name for name in names if is_storage_name(name) or parse_split_name(name)]
    return tuple(str(directory.parent / name) for name in selected_names if name != directory.name)


def _convert_to_path(image: str) -> str:
    """Convert a URL, a Windows path or a Label Studio reference to a path with forward slashes."""
    if "?d=" in image:
        return unquote(image.partition("?d=")[2])
    if _URL_PATTERN.match(image):
        image = unquote(urlsplit(image).path)
    return _LABEL_STUDIO_UPLOAD_PATTERN.sub(r"\1", image).replace("\\", "/")


def _split_directory(directory: str) -> tuple[str, ...]:
    names = unicodedata.normalize("NFC", directory).lower().split("/")
    return tuple(name for name in names if name not in ("", ".", ".."))


class _DirectoryTree:
    """The files below some directories, without masks, indexed by the trailing components of their directory."""

    def __init__(self, roots: Iterable[str]) -> None:
        self._by_path: dict[tuple[str, ...], list[Listing]] = defaultdict(list)
        self._by_suffix: dict[tuple[str, ...], list[Listing]] = defaultdict(list)
        for root in roots:
            for directory, file_names in walk_directories(root, [], select_mask_directories):
                if file_names:
                    components = _split_directory(directory[len(os.path.dirname(root)) :])
                    self._by_path[components[1:]].append((directory, file_names))
                    for start in range(len(components) + 1):
                        self._by_suffix[components[start:]].append((directory, file_names))

    def has_images(self) -> bool:
        """Return whether any file has an image suffix."""
        return any(name.lower().endswith(IMAGE_SUFFIXES) for _, names in self.find_listings("") for name in names)

    def find_listings(self, directory: str) -> list[Listing]:
        """Return the directories whose path ends with `directory`, or else the longest that `directory` ends with."""
        components = _split_directory(directory)
        suffixes = (components[start:] for start in range(1, len(components) + 1))
        return self._by_suffix.get(components) or next(filter(None, map(self._by_path.get, suffixes)), [])


class _Resolver:
    """Matches the images of one label file, directory by directory, with no system call per image."""

    def __init__(
        self,
        table: Table,
        first_row: int,
        images: Sequence[str],
        splits: np.ndarray | None,
        trees: dict[tuple[str, ...], _DirectoryTree],
    ) -> None:
        self._table, self._first_row, self._images, self._splits, self._trees = table, first_row, images, splits, trees
        text = "\0".join(images)
        if any(marker in text for marker in ("\\", "://", "?d=", "/data/upload/")):
            images = list(map(_convert_to_path, images))
        self._names = list(images)
        self._pending: dict[str, list[int]] = defaultdict(list)  # unmatched indices, by the directory in their cell
        self._has_directories = "/" in text or "\\" in text
        if self._has_directories:
            for index, image in enumerate(images):
                directory, slash, self._names[index] = image.rpartition("/")
                self._pending[directory + slash].append(index)
        else:
            self._pending[""] = list(range(len(images)))
        self._paths = np.full(len(images), "", object)
        self.found_count = 0

    def match_relative_paths(self, base: str, is_confined: bool = False) -> None:
        """Match paths as written. With `is_confined`, an absolute path outside `base` is not tried."""
        for directory in list(self._pending):
            prefix = os.path.join(os.path.normpath(os.path.join(base, directory)), "")
            if os.path.isdir(prefix) and (not is_confined or prefix.startswith(os.path.join(base, ""))):
                # A name without a suffix may also be that of a subdirectory, which is slower to exclude.
                has_suffix = self._names[self._pending[directory][0]].lower().endswith(IMAGE_SUFFIXES)
                self._match_names(
                    directory, [(prefix, os.listdir(prefix) if has_suffix else scan_directory(prefix)[1])]
                )
                if directory in self._pending and directory:  # its directory exists, so the file is missing
                    indices = self._pending.pop(directory)
                    self._paths[indices] = [prefix + self._names[index] for index in indices]

    def search_directories(self, roots: tuple[str, ...]) -> None:
        """Match the remaining names at any depth below `roots`."""
        if not (self._pending and roots):
            return
        if roots not in self._trees:
            self._trees[roots] = _DirectoryTree(roots)
        tree, searched = self._trees[roots], dict(self._pending)
        for directory in searched:
            self._match_names(directory, tree.find_listings(directory))
        if not self.found_count and self._has_directories:  # a server's directories, which do not exist here
            self._pending = {"": [index for indices in searched.values() for index in indices]}
            self._match_names("", tree.find_listings(""))
            if not self.found_count:
                self._pending = searched
        if len(searched) > 1:
            self._check_distinct(searched)

    def complete_paths(self, base: str) -> np.ndarray:
        """Return every path, with the expected one for each unmatched name."""
        for directory, indices in self._pending.items():
            prefix = os.path.join(os.path.normpath(os.path.join(base, directory)), "")
            cells = self._names if directory or not self._has_directories else self._images
            self._paths[indices] = to_string_array([prefix + cells[index] for index in indices])
        return self._paths

    def _match_names(self, directory: str, listings: list[Listing]) -> None:
        """Match the pending names of `directory` by file name, and then by stem."""
        if all(is_table(name, ".txt") for _, file_names in listings for name in file_names):
            return
        indices = self._pending[directory]
        names = [self._names[index] for index in indices]
        if len(listings) == 1 and set(listings[0][1]).issuperset(names):
            matches: list[str | None] = [listings[0][0] + name for name in names]
        else:
            matches = self._match_stems(indices, listings)
        if not any(matches):
            return
        if None in matches:
            self._pending[directory] = [index for index, path in zip(indices, matches, strict=True) if not path]
            indices = [index for index, path in zip(indices, matches, strict=True) if path]
        else:
            del self._pending[directory]
        self._paths[indices] = to_string_array(filter(None, matches))
        self.found_count += len(indices)

    @cached_property
    def _stems(self) -> list[str]:
        return normalize_stems(self._names)

    def _match_stems(self, indices: list[int], listings: list[Listing]) -> list[str | None]:
        paths = [prefix + name for prefix, file_names in listings for name in file_names]
        file_stems = normalize_stems([name for _, file_names in listings for name in file_names])
        paths_by_stem, stems = dict(zip(file_stems, paths, strict=True)), [self._stems[index] for index in indices]
        matches = list(map(paths_by_stem.get, stems))
        if len(paths_by_stem) < len(paths):
            rivals = defaultdict(list)
            for stem, path in zip(file_stems, paths, strict=True):
                if paths_by_stem[stem] is not path:
                    rivals[stem].append(path)
            for position, stem in enumerate(stems):
                if stem in rivals:
                    matches[position] = self._select_path(indices[position], [*rivals[stem], paths_by_stem[stem]])
        return matches

    def _select_path(self, index: int, paths: list[str]) -> str:
        """Select among files with one stem by the exact name, and then by the row's split."""
        name, row = self._names[index], self._first_row + index
        paths = sorted([path for path in paths if path.endswith(os.sep + name)] or paths)
        if len(paths) > 1 and self._splits is not None:
            start = len(os.path.commonpath(paths))
            split = self._splits[row]
            splits = [find_split_name(path[start:].split(os.sep)[:-1]) for path in paths]
            split = "train" if split == "val" and "val" not in splits else split
            paths = [path for path, path_split in zip(paths, splits, strict=True) if path_split == split] or paths
        # Kaggle's HAM10000 has each directory twice, in two letter cases.
        if len(paths) > 1 and len({(path.lower(), os.path.getsize(path)) for path in paths}) > 1:
            raise self._table.make_error(
                row,
                f"{self._images[index]!r} matches {len(paths)} files ({format_list(paths, 2)}): "
                "specify its path and suffix, or pass --image-directory",
            )
        return paths[0]

    def _check_distinct(self, searched: dict[str, list[int]]) -> None:
        """Raise if the search has matched one file to names in two directories."""
        first_indices: dict[str, tuple[str, int]] = {}
        for directory, indices in searched.items():
            for index, path in zip(indices, self._paths[indices].tolist(), strict=True):
                first_directory, first_index = first_indices.setdefault(path, (directory, index))
                if path and first_directory != directory and directory and first_directory:
                    raise self._table.make_error(
                        self._first_row + index,
                        f"{self._images[index]!r} and {self._images[first_index]!r} both match {path}: "
                        "pass the --image-directory that contains their directories",
                    )

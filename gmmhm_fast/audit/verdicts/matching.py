"""Finds the image that a verdict refers to: by content if the verdict has a digest, and otherwise by name."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from gmmhm_fast.audit.verdicts.csv_file import Verdict
from gmmhm_fast.data import Manifest
from gmmhm_fast.data.manifest import normalize_name
from gmmhm_fast.utils.messages import format_list


class ImageMatch(NamedTuple):
    """`row` is set for the kinds "name", "suffix" and "content".

    The other kinds: "replaced", the name has other content; "moved", the file is in the directory of its corrected
    class; "removed", the dataset may have had the name; "unknown", nothing suggests that it had.
    """

    kind: Literal["name", "suffix", "content", "replaced", "moved", "removed", "unknown"]
    row: int | None = None


class ImageMatcher:
    """Matches verdicts to the rows of `manifest`. `digests` has a `digest` cell for each row, "" if it is unknown."""

    def __init__(self, manifest: Manifest, digests: Sequence[str]) -> None:
        self._manifest, self._digests = manifest, digests

    def match_verdict(self, verdict: Verdict) -> ImageMatch:
        """Raise `ValueError` if the verdict's name is ambiguous."""
        name = _normalize_path(verdict.image)
        rows = self._rows_by_name.get(verdict.image) or self._rows_by_normalized_name.get(name, [])
        if verdict.digest:
            return self._match_content(verdict.digest, name, rows)
        if not verdict.image:
            raise ValueError("the image is empty")
        if rows:
            return ImageMatch("name", self._require_single_row(verdict, rows))

        candidates = self._rows_by_file_name.get(posixpath.basename(name), [])
        is_complete = not verdict.is_typed
        for root in self._roots:
            path = posixpath.normpath(posixpath.join(root, name))
            if rows := self._rows_by_path.get(path, []):
                return ImageMatch("name", self._require_single_row(verdict, rows))
            # scans/0.png is a complete name if scans/ has other images, so it is no suffix of site2/scans/0.png.
            if is_complete := is_complete or posixpath.dirname(path) in self._directories:
                break
        is_complete = is_complete or os.path.isfile(os.path.join(self._source_directory, verdict.image))
        if not is_complete and (rows := [row for row in candidates if _has_suffix(self._paths[row], name)]):
            return ImageMatch("suffix", self._require_single_row(verdict, rows))
        if verdict.verdict == "relabel" and any(self._is_moved(name, verdict.label, row) for row in candidates):
            return ImageMatch("moved")
        is_removed = is_complete or verdict.given or posixpath.dirname(name).lstrip("/") in self._directory_suffixes
        return ImageMatch("removed" if is_removed else "unknown")

    def _match_content(self, digest: str, name: str, named_rows: list[int]) -> ImageMatch:
        for row in named_rows:
            if self._digests[row] in (digest, ""):
                return ImageMatch("name", row)
        if rows := self._rows_by_digest.get(digest):
            file_name = posixpath.basename(name)
            return ImageMatch("content", max(rows, key=lambda row: _has_suffix(self._paths[row], file_name)))
        return ImageMatch("replaced" if named_rows else "removed")

    def _is_moved(self, name: str, label: str, row: int) -> bool:
        """Whether the path of `row` is `name` with one directory replaced by `label`, which is the row's class."""
        manifest, components = self._manifest, name.lstrip("/").split("/")
        if manifest.multilabel or normalize_name(manifest.classes[manifest.targets[row]]) != normalize_name(label):
            return False
        path_components = self._paths[row].split("/")[-len(components) :]
        changed = [normalize_name(new) for old, new in zip(components, path_components, strict=False) if old != new]
        return changed == [normalize_name(label)]

    def _require_single_row(self, verdict: Verdict, rows: list[int]) -> int:
        if len(rows) > 1:
            names = format_list(list(self._manifest.images[rows]), 3)
            raise ValueError(f"{verdict.image!r} may be {names}: give more of its path")
        return rows[0]

    @cached_property
    def _source_directory(self) -> str:
        source = self._manifest.source
        return os.path.abspath(source if source.is_dir() else source.parent)

    @cached_property
    def _roots(self) -> list[str]:
        """The directories that a complete name can be relative to."""
        absolute_directories = [directory for directory in self._directories if posixpath.isabs(directory)]
        return [_normalize_path(self._source_directory), posixpath.commonpath(absolute_directories or ["/"])]

    @cached_property
    def _paths(self) -> list[str]:
        return list(map(_normalize_path, self._manifest.paths))

    @cached_property
    def _directories(self) -> set[str]:
        return set(map(posixpath.dirname, self._paths))

    @cached_property
    def _directory_suffixes(self) -> set[str]:
        component_lists = (directory.split("/") for directory in self._directories)
        return {"/".join(components[start:]) for components in component_lists for start in range(1, len(components))}

    @cached_property
    def _rows_by_path(self) -> dict[str, list[int]]:
        return _group_rows(self._paths)

    @cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        return _group_rows(name.strip() for name in self._manifest.images)

    @cached_property
    def _rows_by_normalized_name(self) -> dict[str, list[int]]:
        return _group_rows(map(_normalize_path, self._manifest.images))

    @cached_property
    def _rows_by_file_name(self) -> dict[str, list[int]]:
        return _group_rows(map(posixpath.basename, self._paths))

    @cached_property
    def _rows_by_digest(self) -> dict[str, list[int]]:
        return _group_rows(self._digests)


def _normalize_path(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/").casefold())


def _has_suffix(path: str, suffix: str) -> bool:
    return path.endswith("/" + suffix.lstrip("/"))


def _group_rows(keys: Iterable[str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows

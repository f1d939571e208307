"""Splits that are stored apart from the labels: in lists such as `test.txt`, or in a table of images and splits."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gmmhm_fast.data.files import normalize_stems
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.splits import parse_split_name, to_split_array
from gmmhm_fast.data.readers.table import read_text
from gmmhm_fast.utils.messages import format_count, format_list


class SplitFile(NamedTuple):
    path: Path
    images: Sequence[str]  # names, or the ends of paths
    splits: Sequence[str | None]


def read_split_lists(paths: Iterable[Path]) -> list[SplitFile]:
    """Read those of `paths` that are text files named as a split. A line is an image and an optional class index."""
    split_files = []
    for path in paths:
        if path.suffix.lower() == ".txt" and (split := parse_split_name(path.stem)):
            lines = filter(None, map(str.strip, read_text(path).splitlines()))
            images = [re.sub(r"[\s,]+-?\d+$", "", line) for line in lines]
            split_files.append(SplitFile(path, images, [split] * len(images)))
    return split_files


def apply_split_files(manifest: Manifest, split_files: Sequence[SplitFile]) -> Manifest:
    """Return `manifest`, which has no splits, with those of `split_files`. An unlisted image stays in training."""
    if not split_files:
        return manifest
    rows_by_key: dict[int, dict[str, int]] = {}  # by the number of trailing path components; -1 if ambiguous
    path_keys = _normalize_paths(manifest.paths.tolist())
    splits: list[str | None] = [None] * len(manifest)
    applied_names: dict[str, None] = {}
    remedy = "correct it, or pass --split-column none to train on all images"
    for path, images, file_splits in split_files:
        for image, key, split in zip(images, _normalize_paths(images), file_splits, strict=True):
            if (depth := key.count("/") + 1) not in rows_by_key:
                index = rows_by_key[depth] = {}
                for row, path_key in enumerate(path_keys):
                    suffix = "/".join(path_key.split("/")[-depth:])
                    index[suffix] = -1 if suffix in index else row
            if (match := rows_by_key[depth].get(key)) is None:
                continue
            if match < 0:
                raise ValueError(f"{path} lists {image!r}, which matches several images: {remedy}")
            # PASCAL VOC lists a validation image in both trainval.txt and val.txt.
            if splits[match] not in (None, split) and {splits[match], split} != {"train", "val"}:
                raise ValueError(f"{path} puts {image!r} in {split}, but it is also in {splits[match]}: {remedy}")
            splits[match] = "val" if splits[match] == "val" else split
            applied_names[path.name] = None
    if unmatched_names := [file.path.name for file in split_files if file.path.name not in applied_names]:
        manifest = manifest.with_notes(f"Ignored {format_list(unmatched_names)}, with no labelled image")
    if not applied_names:
        return manifest
    unlisted = f"; training on the {format_count(splits.count(None), 'unlisted image')} too" if None in splits else ""
    note = f"Read the splits from {format_list([*applied_names])}{unlisted}"
    return replace(manifest, splits=to_split_array(splits)).with_notes(note)


def _normalize_paths(paths: Sequence[str]) -> list[str]:
    parts = [path.replace("\\", "/").removeprefix("./").rpartition("/") for path in paths]
    stems = normalize_stems([name for _, _, name in parts])
    return [directory.lower() + slash + stem for (directory, slash, _), stem in zip(parts, stems, strict=True)]

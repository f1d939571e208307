"""ChestX-ray14 (NIH): a label file, two official split lists, and images in any directories beside them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from gmmhm_fast.data.files import list_directory, normalize_stems
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.data.readers.table import read_text
from gmmhm_fast.utils.messages import format_count, format_list

_LABEL_FILE_PATTERN = re.compile(r"(data_entry_2017.*|sample_labels)\.csv(\.gz)?", re.IGNORECASE)
_REVISIONS = {"data_entry_2017.csv", "data_entry_2017_v2020.csv"}  # the newer one sorts last


def matches_source(source: DatasetSource) -> bool:
    """Return whether there is a label file with NIH's columns."""
    paths = source.find_label_files(_select_label_files)
    return bool(paths) and source.read_table(paths[0]).has_columns("Image Index", "Finding Labels")


def read_manifest(source: DatasetSource) -> Manifest:
    """Read the label file, and apply the official split lists unless the file has its own splits."""
    (path,) = source.find_label_files(_select_label_files)
    manifest = replace(build_manifest(source.read_table(path), source.options, root=source.root), layout="chestxray14")
    if source.options.split_column or (manifest.splits != "train").any():
        return manifest
    train_stems, test_stems = (_read_split_list(path.parent, name) for name in ("train_val_list", "test_list"))
    if train_stems is None and test_stems is None:
        return manifest.with_notes("There is no test split: test_list.txt is not in the label file's directory")
    if test_stems is None:
        raise FileNotFoundError(f"{path.parent} has train_val_list.txt, but no test_list.txt")
    stems = _list_stems(manifest.images)
    test_mask = np.array([stem in test_stems for stem in stems])
    if train_stems is not None:
        train_mask = np.array([stem in train_stems for stem in stems])
        for invalid_mask, quantifier in (train_mask & test_mask, "both"), (~train_mask & ~test_mask, "neither"):
            if names := list(manifest.images[invalid_mask]):
                raise ValueError(
                    f"{format_count(len(names), 'image')} in {quantifier} of train_val_list.txt and test_list.txt: "
                    + format_list(names)
                )
    if unlabeled_count := len(test_stems.union(train_stems or ()).difference(stems)):
        note = f"Ignored {format_count(unlabeled_count, 'name')} in the split lists with no row in the label file"
        manifest = manifest.with_notes(note)
    return replace(manifest, splits=np.where(test_mask, "test", "train"))


def _select_label_files(directory: Path, file_names: list[str]) -> list[Path]:
    matches = {name.lower(): name for name in file_names if _LABEL_FILE_PATTERN.fullmatch(name)}
    if len(matches) > 1 and not matches.keys() <= _REVISIONS:
        raise ValueError(f"{directory} has several label files ({format_list([*matches.values()])}): pass one of them")
    return [directory / matches[max(matches)]] if matches else []


def _list_stems(images: Iterable[str]) -> list[str]:
    return normalize_stems([image.rpartition("/")[2] for image in images])


def _read_split_list(directory: Path, name: str) -> set[str] | None:
    """Return the stems in `{name}.txt`, which some mirrors call `{name}_NIH.txt`, or None if neither exists."""
    matches = [file for file in list_directory(directory)[1] if file.lower() in (f"{name}.txt", f"{name}_nih.txt")]
    if not matches:
        return None
    return set(_list_stems(token.strip('",;') for token in read_text(directory / matches[0]).split())) - {""}

"""CheXpert (Stanford): one label file per split, one column per finding, and the patient ID in each path.

Stanford's archive has the label files in `CheXpert-v1.0 batch 1 (validate & csv)`, and the training patients directly
in three other batch directories. CheXlocalize adds `test_labels.csv`, with only the paths and the findings.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gmmhm_fast.data.files import list_directory
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.formats import is_table
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.data.readers.splits import parse_split_name
from gmmhm_fast.data.readers.table import concatenate_tables, normalize_column_name
from gmmhm_fast.utils.arrays import to_string_array
from gmmhm_fast.utils.messages import format_list

_LABEL_FILE_NAMES = {
    "train": ("train.csv",),
    "val": ("valid.csv", "val_labels.csv"),
    "test": ("test.csv", "test_labels.csv"),
}
_FINDING_KEYS = normalize_column_name(
    "No Finding,Enlarged Cardiomediastinum,Cardiomegaly,Lung Opacity,Lung Lesion,Edema,Consolidation,"
    "Pneumonia,Atelectasis,Pneumothorax,Pleural Effusion,Pleural Other,Fracture,Support Devices"
).split(",")
_PATIENT_PATTERN = re.compile(r"patient\d+")
_STUDY_PATTERN = re.compile(r"(patient\d+)/study\d+/.*")


def matches_source(source: DatasetSource) -> bool:
    """Return whether there is a label file with CheXpert's columns, or with only its paths and findings."""
    paths = source.find_label_files(_select_label_files)
    if not paths or not (table := source.read_table(paths[0])).has_columns("Path"):
        return False
    has_study_paths = _STUDY_PATTERN.search(table.columns[table.require_column("Path")][0])
    has_only_findings = len(_list_findings(table.header)) == len(table.header) - 1
    return table.has_columns("Frontal/Lateral") or bool(has_study_paths and has_only_findings)


def read_manifest(source: DatasetSource) -> Manifest:
    """Concatenate the label files. If there are several, each file's name determines its split."""
    paths, options = source.find_label_files(_select_label_files), source.options
    table = concatenate_tables(list(map(source.read_table, paths)))
    if not options.has_label_columns:
        # Detection by content would miss a rare finding whose column is empty in a small file.
        options = replace(options, finding_columns=_list_findings(table.header))
    root = source.root or (paths[0].parent.parent if "batch" in paths[0].parent.name.lower() else paths[0].parent)
    directories = _find_patient_directories(Path(options.image_directory or root).expanduser().absolute())
    locations = []
    for image in table.get_column(table.require_column(options.image_column or "Path")):
        match = _STUDY_PATTERN.search(image)
        locations.append(directories[match[1]] + match[0] if match and match[1] in directories else image)
    file_splits = {path: split for path in paths for split, names in _LABEL_FILE_NAMES.items() if path.name in names}
    manifest = build_manifest(table, options, root=source.root, file_splits=file_splits, locations=locations)
    if not manifest.patients.any():
        matches = map(_PATIENT_PATTERN.search, manifest.images)
        manifest = replace(manifest, patients=to_string_array(match[0] if match else "" for match in matches))
    other_paths = [path for path in _list_files(root) if is_table(path.name) and path not in paths]
    if other_paths:
        manifest = manifest.with_notes(f"Ignored {format_list([path.name for path in other_paths])}")
    return replace(manifest, layout="chexpert")


def _list_findings(header: list[str]) -> tuple[str, ...]:
    return tuple(name for name in header if normalize_column_name(name) in _FINDING_KEYS)


def _list_files(directory: Path) -> Iterator[Path]:
    """Yield the files in `directory` and in its descendants that are named after the dataset."""
    subdirectories, file_names = list_directory(directory)
    yield from (directory / name for name in file_names if is_table(name))
    for name in subdirectories:
        if name.lower().startswith("chex") and directory.resolve() != (directory / name).resolve():
            yield from _list_files(directory / name)


def _select_label_files(directory: Path, file_names: list[str]) -> list[Path]:
    """Return the first file of each split. Many other datasets have a train.csv."""
    candidates, paths = list(_list_files(directory)), []
    for names in _LABEL_FILE_NAMES.values():
        paths += [path for name in names for path in candidates if path.name == name][:1]
    if not paths:
        return []
    with open(paths[0], "rb") as file:
        head = file.read(4096).decode(errors="replace")
    return paths if "frontal/lateral" in head.lower() or _STUDY_PATTERN.search(head) else []


def _find_patient_directories(directory: Path) -> dict[str, str]:
    """Return the parent of each patient's directory, with a trailing separator."""
    subdirectories = list_directory(directory)[0] if directory.is_dir() else []
    parents: dict[str, str] = {}
    for name in reversed(subdirectories):  # the first copy of a patient takes precedence
        if name.lower().startswith("chex") or parse_split_name(name):
            parents |= _find_patient_directories(directory / name)
    return parents | dict.fromkeys(filter(_PATIENT_PATTERN.fullmatch, subdirectories), os.path.join(directory, ""))

"""MIMIC-CXR-JPG (PhysioNet): labels per study, splits per image, and images in `files/pNN/pSUBJECT/sSTUDY/`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from gmmhm_fast.data.files import list_directory
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.data.readers.table import Table, read_table
from gmmhm_fast.utils.arrays import to_string_array
from gmmhm_fast.utils.messages import format_count, format_list

_FILE_PATTERN = re.compile(r"mimic-cxr-[\d.]+-(chexpert|negbio|split|test-set-labeled)\.csv(\.gz)?")
_ID_COLUMNS = ("subject_id", "study_id")


def matches_source(source: DatasetSource) -> bool:
    """Return whether there is a label or split file with MIMIC-CXR-JPG's name."""
    return bool(source.match_label_files(_FILE_PATTERN))


def read_manifest(source: DatasetSource) -> Manifest:
    """Give each image its study's labels: those of the CheXpert labeler, unless another label file is passed."""
    directory = source.match_label_files(_FILE_PATTERN)[0].parent
    matches = map(_FILE_PATTERN.fullmatch, reversed(list_directory(directory)[1]))
    paths = {match[1]: directory / match[0] for match in matches if match}
    label_path = paths.get("chexpert") or paths.get("negbio")
    if source.path.is_file() and "-split." not in source.path.name:
        label_path = source.path
    if label_path is None or "split" not in paths:
        missing_name = f"mimic-cxr-2.0.0-{'split' if label_path else 'chexpert'}.csv.gz"
        raise FileNotFoundError(f"{directory} has no {missing_name}: download it to that directory")
    labels, images = (_read_table(path) for path in (label_path, paths["split"]))
    label_rows: dict[str, int] = {}
    for row, study in enumerate(labels.get_column(labels.require_column("study_id"))):
        if label_rows.setdefault(study, row) != row:
            raise labels.make_error(row, f"the study {study} is listed twice")
    ids = [images.get_column(images.require_column(name)) for name in (*_ID_COLUMNS, "dicom_id")]
    rows = np.array([label_rows.get(study, -1) for study in ids[1]])
    if (rows < 0).all():
        raise ValueError(f"{label_path} has none of the studies in {images.path}")
    image_paths = to_string_array(
        f"files/p{subject[:2]}/p{subject}/s{study}/{image}.jpg" for subject, study, image in zip(*ids, strict=True)
    )
    findings = {
        name: cells for name, cells in zip(labels.header, labels.columns, strict=True) if name not in _ID_COLUMNS
    }
    columns = {"image": image_paths, "patient": to_string_array(ids[0])}
    columns["split"] = images.columns[images.require_column("split")]
    columns |= {name: cells[rows] for name, cells in findings.items()}
    line_numbers = np.array(labels.line_numbers)[rows].tolist()
    table = Table(label_path, list(columns), list(columns.values()), line_numbers)
    options = source.options
    if not options.has_label_columns:
        options = replace(options, finding_columns=tuple(filter(None, findings)))
    manifest = build_manifest(table.select_rows(np.flatnonzero(rows >= 0)), options, root=source.root)
    if other_names := [path.name for path in paths.values() if path not in (label_path, images.path)]:
        manifest = manifest.with_notes(f"Read {label_path.name}; to use {format_list(other_names)}, pass that file")
    if unlabeled_count := int((rows < 0).sum()):
        manifest = manifest.with_notes(f"Ignored {format_count(unlabeled_count, 'image')} whose study has no labels")
    return replace(manifest, layout="mimic-cxr-jpg")


def _read_table(path: Path) -> Table:
    return read_table(path, ["study_id"], "as MIMIC-CXR-JPG has it")

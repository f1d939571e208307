"""VinDr-CXR (PhysioNet): three radiologists' rows per training image, and one consensus row per test image.

Kaggle's edition, with one row per box and radiologist in `train.csv`, is a generic label file.
"""

import re
from dataclasses import replace

from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.data.readers.table import concatenate_tables, normalize_column_name

_FILE_PATTERN = re.compile(r"image_labels_(train|test)\.csv")
_TRAINING_COLUMN_NAMES = {"Other disease": "Other diseases"}  # the test file spells one finding differently


def matches_source(source: DatasetSource) -> bool:
    """Return whether there is a label file with VinDr-CXR's name and columns."""
    paths = source.match_label_files(_FILE_PATTERN)
    return bool(paths) and source.read_table(paths[0]).has_columns("image_id", "No finding")


def read_manifest(source: DatasetSource) -> Manifest:
    """Concatenate the image-level label files. The bounding boxes in `annotations_*.csv` are not read."""
    paths, options = sorted(source.match_label_files(_FILE_PATTERN), reverse=True), source.options
    tables = [
        replace(table, header=[_TRAINING_COLUMN_NAMES.get(name, name) for name in table.header])
        for table in map(source.read_table, paths)
    ]
    table = concatenate_tables(tables)
    if not options.has_label_columns:
        findings = tuple(name for name in table.header if normalize_column_name(name) not in ("", "imageid", "radid"))
        options = replace(options, finding_columns=findings)
    file_splits = {path: path.stem.rpartition("_")[2] for path in paths}
    manifest = build_manifest(table, options, root=source.root, file_splits=file_splits)
    if len(paths) == 1:
        manifest = manifest.with_notes(f"Read only {paths[0].name}; pass the dataset's directory for both splits")
    return replace(manifest, layout="vindr-cxr")

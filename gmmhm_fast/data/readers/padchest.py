"""PadChest (BIMCV): a Python list of findings per row, and images in numbered directories."""

import re
from dataclasses import replace

import numpy as np

from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.cells import is_missing
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.utils.messages import format_count

_FILE_PATTERN = re.compile(r"padchest_chest_x_ray_images_labels.*\.csv(\.gz)?", re.IGNORECASE)


def matches_source(source: DatasetSource) -> bool:
    """Return whether there is a label file with PadChest's name."""
    return bool(source.match_label_files(_FILE_PATTERN))


def read_manifest(source: DatasetSource) -> Manifest:
    """Read `Labels` as findings. An empty cell is an unlabelled report: a normal image has the finding `normal`."""
    path, options = max(source.match_label_files(_FILE_PATTERN)), source.options
    table = source.read_table(path)
    codes, values = table.factorize_column(table.require_column("Labels"))
    labeled_mask = np.array([bool(value.strip("[]'\" ")) and not is_missing(value) for value in values])[codes]
    if not labeled_mask.any():
        raise ValueError(f"{path}: no row has a finding in the column 'Labels'")
    if not options.has_label_columns:
        options = replace(options, label_column="Labels", task=options.task.replace("auto", "multilabel"))
    manifest = build_manifest(table.select_rows(np.flatnonzero(labeled_mask)), options, root=source.root)
    if unlabeled_count := int((~labeled_mask).sum()):
        manifest = manifest.with_notes(f"Ignored {format_count(unlabeled_count, 'row')} with no labels")
    return replace(manifest, layout="padchest")

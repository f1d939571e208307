"""The RSNA Pneumonia Detection Challenge: one row per box, in which `patientId` is the name of a DICOM file."""

import re
from dataclasses import replace

from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.data.readers.table import read_table

_FILE_PATTERN = re.compile(r"stage_[12]_(train_labels|detailed_class_info)\.csv(\.gz)?")
_CLASS_NAMES = {"0": "No Lung Opacity", "1": "Lung Opacity"}


def matches_source(source: DatasetSource) -> bool:
    """Return whether there is a label file with the challenge's name."""
    return bool(source.match_label_files(_FILE_PATTERN))


def read_manifest(source: DatasetSource) -> Manifest:
    """Read the latest stage's binary `Target`, or the three classes if the detailed file is passed."""
    path, options = max(source.match_label_files(_FILE_PATTERN)), source.options
    table = read_table(path, ["patientId"], "as the RSNA Pneumonia Detection Challenge has it")
    image_directory = path.parent / f"{path.name[: len('stage_2')]}_train_images"
    if not options.image_directory and image_directory.is_dir():
        options = replace(options, image_directory=str(image_directory))
    manifest = build_manifest(
        table, replace(options, image_column=options.image_column or "patientId"), root=source.root
    )
    note = "There is no test split: the challenge's test images have no labels"
    if "train_labels" in path.name:
        note += f". For three classes, pass {path.name.replace('train_labels', 'detailed_class_info')}"
    classes = tuple(_CLASS_NAMES.get(name, name) for name in manifest.classes)
    return replace(manifest, layout="rsna-pneumonia", classes=classes).with_notes(note)

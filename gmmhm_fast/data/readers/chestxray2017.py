"""ChestX-ray2017 (Kermany et al.): two class directories, with the pathogen and the patient in the file names."""

import os
import re
from dataclasses import replace

import numpy as np

from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.interface import DatasetSource
from gmmhm_fast.utils.arrays import to_string_array
from gmmhm_fast.utils.messages import format_list

CLASSES = ("bacterial", "normal", "viral")
_PATHOGEN_PATTERN = re.compile(r"(?:^|_)(bacteria|virus)[_-]", re.IGNORECASE)
# person1_virus_6.jpeg and NORMAL2-IM-0381-0001.jpeg on Kaggle; VIRUS-1040221-0001.jpeg on Mendeley.
_PATIENT_PATTERN = re.compile(r"person\d+|(?:normal\d*-)?im-\d+|(?:bacteria|virus|normal)-\d+", re.IGNORECASE)


def matches_source(source: DatasetSource) -> bool:
    """Return whether the class directories are NORMAL and PNEUMONIA, and a file name contains a pathogen."""
    if not source.path.is_dir():
        return False
    manifest = source.directory_manifest
    if manifest.layout != "directories" or manifest.multilabel:
        return False
    return [name.lower() for name in manifest.classes] == ["normal", "pneumonia"] and any(
        _PATHOGEN_PATTERN.search(os.path.basename(path)) for path in manifest.paths[manifest.targets == 1]
    )


def read_manifest(source: DatasetSource) -> Manifest:
    """Derive the three CLASSES and the patient IDs from the file names."""
    manifest = source.directory_manifest
    targets, patients, invalid_images = [], [], []
    for image, has_pneumonia in zip(manifest.images, manifest.targets, strict=True):
        file_name = image.rpartition("/")[2]
        pathogen, patient = _PATHOGEN_PATTERN.search(file_name), _PATIENT_PATTERN.match(file_name)
        if has_pneumonia and not pathogen:
            invalid_images.append(image)
        label = ("viral" if pathogen[1].lower() == "virus" else "bacterial") if has_pneumonia and pathogen else "normal"
        targets.append(CLASSES.index(label))
        patients.append(f"{label}/{patient[0].lower()}" if patient else "")  # IDs are unique only within a class
    if invalid_images:
        raise ValueError(
            f"ChestX-ray2017's pneumonia file names must contain 'bacteria' or 'virus': {format_list(invalid_images)}"
        )
    return replace(
        manifest,
        layout="chestxray2017",
        classes=CLASSES,
        targets=np.array(targets, np.int64),
        patients=to_string_array(patients),
    )

"""training-set.safetensors: the images and patients that a run has seen, by content.

Unlike the model file, it is not for sharing: it holds thumbnails, and short patient IDs can be guessed from hashes.
"""

from pathlib import Path

import numpy as np
import torch

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.fingerprint import Fingerprint
from gmmhm_fast.data.copies import THUMBNAIL_DTYPE
from gmmhm_fast.data.patients import IDENTITY_DTYPE, hash_listed_patients

# A stored layout: a change needs a new format version.
RECORD_DTYPE = np.dtype(
    [
        ("digest", "<u8"),
        ("thumbnail", THUMBNAIL_DTYPE),
        ("identity", IDENTITY_DTYPE),
        ("patient", "<u8"),  # the hash of the ID in the label file or the file name; 0 if there is none
        ("is_val", "?"),  # the image only selected the epoch
    ]
)


def create_records(entries: np.ndarray, patients: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return RECORD_DTYPE [N] for cache `entries` [N], and the manifest's `patients` and `splits` of the same rows."""
    records = np.zeros(len(entries), RECORD_DTYPE)
    for name in ("digest", "thumbnail", "identity"):
        records[name] = entries[name]
    records["patient"], records["is_val"] = hash_listed_patients(patients), splits == "val"
    return records


def write_training_set(directory: Path, records: np.ndarray, fingerprint: Fingerprint) -> None:
    tensors = {"records": torch.from_numpy(records.view(np.uint8))}
    files.write_tensors(directory / files.TRAINING_SET, tensors, {"fingerprint": fingerprint})


def read_training_set(directory: Path, fingerprint: Fingerprint) -> np.ndarray | None:
    """Return RECORD_DTYPE [N], or None if `directory` has no training set of the model with this `fingerprint`."""
    path = directory / files.TRAINING_SET
    if not path.is_file():
        return None
    tensors, header = files.read_tensors(path)
    try:
        is_same_run = all(header["fingerprint"][name] == fingerprint[name] for name in ("images", "splits"))
        return tensors["records"].numpy().view(RECORD_DTYPE) if is_same_run else None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or gmmhm did not write it ({error})") from error

"""Which images of a dataset a run has seen: as files, as copies, or through their patients."""

from typing import NamedTuple

import numpy as np

from gmmhm_fast.data.copies import compute_copy_ids
from gmmhm_fast.data.grouping import compute_component_ids
from gmmhm_fast.data.patients import compute_patient_keys, drop_constant_ids


class Overlap(NamedTuple):
    """Masks [N] over the evaluated images."""

    same_image: np.ndarray  # a file or a copy from the run's training or validation split
    same_patient: np.ndarray  # another image of a patient from those splits
    held_out: np.ndarray  # an image of the validation split that has no copy or patient in the training split

    @property
    def unseen(self) -> np.ndarray:
        return ~(self.same_image | self.same_patient)


def find_overlap(
    seen: np.ndarray, evaluated: np.ndarray, match_copies: bool, dicom_patients: bool, match_patients: bool
) -> Overlap:
    """Compare two arrays of RECORD_DTYPE. `match_patients=False` ignores the patients of both."""
    records, seen_count = np.concatenate([seen, evaluated]), len(seen)
    if match_copies:
        copy_ids = compute_copy_ids(records["digest"], records["thumbnail"])
    else:
        copy_ids = compute_component_ids(len(records), records["digest"])
    key_columns = [copy_ids + 1]
    if match_patients:
        key_columns.append(records["patient"])
        if dicom_patients and not records["patient"].all():
            identities = np.concatenate([drop_constant_ids(seen["identity"]), evaluated["identity"]])
            key_columns.append(compute_patient_keys(identities))
    group_ids = compute_component_ids(len(records), *key_columns)

    def find_shared(ids: np.ndarray, seen_rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.isin(ids[seen_count:], ids[:seen_count][seen_rows])

    same_image = find_shared(copy_ids)
    return Overlap(
        same_image, find_shared(group_ids) & ~same_image, same_image & ~find_shared(group_ids, ~seen["is_val"])
    )

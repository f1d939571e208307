"""Patients from DICOM headers. Only hashes leave this module, so no PatientID can reach a message or a file."""

import re
from dataclasses import replace

import numpy as np

from gmmhm_fast.data.files import DICOM_SUFFIXES, HEADER_BYTES, has_dicom_signature
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.utils.arrays import factorize
from gmmhm_fast.utils.messages import format_count
from gmmhm_fast.utils.storage import compute_cache_key

IDENTITY_DTYPE = np.dtype([("patient", "<u8"), ("issuer", "<u8"), ("study", "<u8")])  # hashes; 0 if absent
DICOM_PATIENT_PREFIX = "the DICOM patient of "  # followed by the name of the patient's first image
_KEYWORDS = ("PatientID", "IssuerOfPatientID", "StudyInstanceUID")
_PLACEHOLDER = re.compile(
    r"0*|x+|anon|anonymous|anonymi[sz]ed|deidentified|unknown|none|null|na|removed|redacted|(no)?(patient)?(id)?"
)
# An ID is an anonymizer's constant if it has more studies than this, or more than half of all and the minimum.
_MIN_CONSTANT_STUDIES, _MAX_PATIENT_STUDIES = 20, 1000


def read_identity(path: str) -> tuple[int, ...]:
    """Return the IDENTITY_DTYPE fields of a file: zeros if it is not DICOM, and for empty or placeholder values."""
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
        if not has_dicom_signature(header) and not path.lower().endswith(DICOM_SUFFIXES):
            return (0, 0, 0)
        try:
            from pydicom import dcmread

            file.seek(0)
            dataset = dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(_KEYWORDS))
        except Exception:  # the file has been decoded, so it is another format with a DICOM suffix
            return (0, 0, 0)
    # Raw values are not validated. pydicom's warnings would print an invalid one.
    values = (getattr(dataset.get_item(keyword), "value", None) or b"" for keyword in _KEYWORDS)
    texts = (value.decode("latin-1").strip(" \0") for value in values)
    return tuple(0 if _is_placeholder(text) else compute_cache_key(ascii(text)) for text in texts)


def drop_constant_ids(identities: np.ndarray) -> np.ndarray:
    """Return a copy of IDENTITY_DTYPE [N] in which an ID that cannot be one patient's is 0."""
    identities = identities.copy()
    rows = np.flatnonzero(identities["patient"])
    codes, studies = factorize(compute_patient_keys(identities[rows]))[0], factorize(identities["study"][rows])[0]
    studies = np.where(identities["study"][rows] == 0, -1 - rows, studies)  # a file without a UID is its own study
    study_counts = np.bincount(np.unique([codes, studies], axis=1)[0])
    limit = np.clip(study_counts.sum() / 2, _MIN_CONSTANT_STUDIES, _MAX_PATIENT_STUDIES)
    is_constant = (study_counts > limit) | (len(study_counts) == 1 and len(rows) > 1)
    identities["patient"][rows[is_constant[codes]]] = 0
    return identities


def compute_patient_keys(identities: np.ndarray) -> np.ndarray:
    """Return uint64 [N], equal for one patient and 0 if unknown.

    Equal IDs of different issuers are different patients, unless a file has that ID without an issuer.
    """
    patients, issuers = identities["patient"], identities["issuer"]
    ignores_issuer = (patients == 0) | np.isin(patients, patients[issuers == 0])
    return np.where(ignores_issuer, patients, patients ^ (issuers >> np.uint64(1)))


def assign_dicom_patients(manifest: Manifest, identities: np.ndarray) -> Manifest:
    """Return `manifest` with its unknown patients filled in from IDENTITY_DTYPE [N], and with notes."""
    keys, unknown_mask = compute_patient_keys(drop_constant_ids(identities)), manifest.patients == ""
    if ignored_count := int((unknown_mask & (identities["patient"] != 0) & (keys == 0)).sum()):
        manifest = manifest.with_notes(
            f"Ignored the PatientID of {format_count(ignored_count, 'DICOM file')}: it is an anonymizer's constant"
        )
    rows = np.flatnonzero(unknown_mask & (keys != 0))
    if not len(rows):
        return manifest
    patients = manifest.patients.astype(object)
    names = dict(zip(keys[~unknown_mask].tolist(), patients[~unknown_mask], strict=True))
    for row, key in zip(rows.tolist(), keys[rows].tolist(), strict=True):
        patients[row] = names.setdefault(key, f"{DICOM_PATIENT_PREFIX}{manifest.images[row]}")
    note = f"Took the patients of {format_count(len(rows), 'image')} from DICOM's PatientID"
    return replace(manifest, patients=patients).with_notes(note)


def hash_listed_patients(patients: np.ndarray) -> np.ndarray:
    """Return uint64 [N]: hashes of the `Manifest.patients` that a reader supplied, and 0 for the others."""
    is_listed = (name and not name.startswith(DICOM_PATIENT_PREFIX) for name in patients)
    return np.fromiter(
        (compute_cache_key(name) if listed else 0 for name, listed in zip(patients, is_listed, strict=True)), np.uint64
    )


def _is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\x00-/:-@\[-`{-~]", "", text.lower())))  # without punctuation

"""Dataset checks: unreadable files, flat images, duplicates, and leakage between splits."""

from dataclasses import dataclass

import numpy as np

from gmmhm_fast.data.cache import NO_PIXELS, ImageCache, ProgressCallback, open_cache
from gmmhm_fast.data.copies import compute_copy_ids
from gmmhm_fast.data.manifest import SPLITS, Manifest
from gmmhm_fast.data.patients import DICOM_PATIENT_PREFIX, assign_dicom_patients
from gmmhm_fast.utils.arrays import factorize, split_by_key
from gmmhm_fast.utils.messages import format_count, format_list

SKIPPED_PREFIX = "Skipped "  # begins each note on rows that were dropped
_MAX_LISTED_CASES = 50  # per type of error, in a one-line message


@dataclass(frozen=True, eq=False)
class DatasetCheckResult:
    """The result of `check_dataset`.

    Attributes:
        manifest: The manifest that was checked, with any patients from DICOM headers.
        unreadable: The cause of each decoding failure, by row.
        duplicates: The rows of each group of identical files and re-encoded or resized copies.
        leaked_images: The groups in `duplicates` that span more than one split.
        leaked_patients: The rows of each patient who is in more than one split.
        flat_images: The rows of the images whose pixels are all equal, to within one level.
        copy_ids: int64 [N], equal within each group of `duplicates`.
    """

    manifest: Manifest
    unreadable: dict[int, str]
    duplicates: list[np.ndarray]
    leaked_images: list[np.ndarray]
    leaked_patients: list[np.ndarray]
    flat_images: np.ndarray
    copy_ids: np.ndarray

    def list_warnings(self) -> dict[str, list[str]]:
        """Return the defects that do not prevent training, in the format of `list_errors`."""
        manifest, leaked_first_rows = self.manifest, {int(rows[0]) for rows in self.leaked_images}
        consistent: list[str] = []
        conflicting: list[str] = []
        for rows in self.duplicates:
            if rows[0] not in leaked_first_rows:
                has_equal_targets = (manifest.targets[rows] == manifest.targets[rows[0]]).all()
                (consistent if has_equal_targets else conflicting).append(self._format_duplicates(rows))
        train_rows = manifest.rows("train")
        empty_classes = np.flatnonzero((manifest.count_classes(train_rows) == 0) & (len(train_rows) > 0))
        warnings = {
            f"{format_count(len(consistent), 'group')} of duplicate images": consistent,
            f"{format_count(len(conflicting), 'group')} of duplicate images with different labels": conflicting,
            format_count(len(self.flat_images), "flat image"): list(manifest.images[self.flat_images]),
            "classes with no training image": [manifest.classes[index] for index in empty_classes],
        }
        return {heading: cases for heading, cases in warnings.items() if cases}

    def list_errors(self) -> dict[str, list[str]]:
        """Return the defects that prevent training, as {heading: [one line per case]}."""
        manifest = self.manifest
        unreadable = [f"{manifest.images[row]} ({cause})" for row, cause in self.unreadable.items()]
        images = [self._format_duplicates(rows) for rows in self.leaked_images]
        patients = [self._format_patient(rows) for rows in self.leaked_patients]
        errors = {
            format_count(len(unreadable), "unreadable file"): unreadable,
            f"{format_count(len(images), 'image')} in more than one split": images,
            f"{format_count(len(patients), 'patient')} in more than one split": patients,
        }
        return {heading: cases for heading, cases in errors.items() if cases}

    def select_usable_rows(self, skip_bad_images: bool) -> tuple[np.ndarray, list[str]]:
        """Return the rows to use, and notes on the skipped rows and the warnings.

        Args:
            skip_bad_images: Drop unreadable files, and keep a leaked image only in the last of its SPLITS.

        Raises:
            ValueError: An error remains, or no image is readable. The message names every type of error.
        """
        errors = [
            f"{heading}: {format_list(cases, _MAX_LISTED_CASES)}" for heading, cases in self.list_errors().items()
        ]
        if self.leaked_patients or (errors and not skip_bad_images):
            remedy = "keep each patient in one split" if self.leaked_patients else "pass --skip-bad-images to skip them"
            if any(self._is_dicom_patient(rows) for rows in self.leaked_patients):
                remedy += ", or pass --no-dicom-patients if PatientID does not identify patients"
            if len(self.unreadable) == len(self.manifest):
                remedy = "if the images are elsewhere, pass --image-directory"
            raise ValueError(f"{'; '.join(errors)}. `gmmhm check` lists them all; {remedy}")
        usable_mask = np.ones(len(self.manifest), bool)
        usable_mask[list(self.unreadable)] = False
        for rows in self.leaked_images:
            splits = self.manifest.splits[rows]
            usable_mask[rows] = splits == max(splits, key=SPLITS.index)
        if not usable_mask.any():
            raise ValueError(f"no image can be read: {errors[0]}")
        return np.flatnonzero(usable_mask), [
            *(SKIPPED_PREFIX + error for error in errors),
            *(f"Warning: {heading}: {format_list(cases, 1)}" for heading, cases in self.list_warnings().items()),
        ]

    def _is_dicom_patient(self, rows: np.ndarray) -> bool:
        return self.manifest.patients[rows[0]].startswith(DICOM_PATIENT_PREFIX)

    def _format_patient(self, rows: np.ndarray) -> str:
        splits = self.manifest.splits[rows]
        if self._is_dicom_patient(rows):
            first_rows = rows[np.sort(np.unique(splits, return_index=True)[1])]
            return f"one PatientID in {self._format_duplicates(first_rows, ' and ')}"
        return f"{self.manifest.patients[rows[0]]} ({' and '.join(dict.fromkeys(splits))})"

    def _format_duplicates(self, rows: np.ndarray, separator: str = " = ") -> str:
        return separator.join(f"{self.manifest.images[row]} ({self.manifest.splits[row]})" for row in rows)


def check_dataset(
    manifest: Manifest,
    progress: ProgressCallback | None = None,
    *,
    match_copies: bool = True,
    dicom_patients: bool = True,
) -> DatasetCheckResult:
    """Find unreadable files, duplicates and leakage. Only files modified since the last check are decoded.

    Args:
        manifest: The dataset to check.
        progress: Called with the decoded and total image counts.
        match_copies: Treat re-encoded and resized copies as identical files.
        dicom_patients: Take the patients that `manifest` lacks from DICOM's PatientID.

    Returns:
        All defects. None of them raises an exception here.

    Example:
        >>> errors = check_dataset(read_manifest("chest_xray")).list_errors()
    """
    cache = open_cache(str(manifest.source), list(manifest.paths), NO_PIXELS, progress=progress)
    return check_cached_dataset(manifest, cache, match_copies, dicom_patients)


def check_cached_dataset(
    manifest: Manifest, cache: ImageCache, match_copies: bool, dicom_patients: bool
) -> DatasetCheckResult:
    """Run the checks of `check_dataset` on a `cache` that has one entry per row of `manifest`."""

    def filter_leaked(groups: list[np.ndarray]) -> list[np.ndarray]:
        return [rows for rows in groups if (manifest.splits[rows] != manifest.splits[rows[0]]).any()]

    entries = cache.entries
    if dicom_patients:
        manifest = assign_dicom_patients(manifest, entries["identity"])
    digests = entries["digest"]
    copy_ids = compute_copy_ids(digests, entries["thumbnail"]) if match_copies else factorize(digests)[0]
    duplicates = _group_repeated_values(copy_ids, entries["key"] != 0)
    patients = _group_repeated_values(manifest.patients, manifest.patients != "")
    leaked_images, leaked_patients = filter_leaked(duplicates), filter_leaked(patients)
    flat_images = np.flatnonzero(entries["is_flat"])
    return DatasetCheckResult(
        manifest, cache.unreadable, duplicates, leaked_images, leaked_patients, flat_images, copy_ids
    )


def _group_repeated_values(values: np.ndarray, valid_mask: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each valid value that occurs more than once."""
    codes = factorize(values)[0]
    rows = np.flatnonzero(valid_mask & (np.bincount(codes)[codes] > 1))
    return split_by_key(rows[np.argsort(codes[rows], kind="stable")], codes)

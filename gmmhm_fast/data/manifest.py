"""The manifest: the output of every reader, and the only description of a dataset that other modules use."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gmmhm_fast.data.label_source import LabelSource
from gmmhm_fast.data.votes import UNCERTAIN as UNCERTAIN
from gmmhm_fast.data.votes import Votes
from gmmhm_fast.utils.messages import format_list
from gmmhm_fast.utils.validation import check_choice

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NO_FINDING = "no finding"
PER_IMAGE_FIELDS = ("images", "paths", "targets", "splits", "patients")


@dataclass(frozen=True, kw_only=True, eq=False)
class Manifest:
    """A table with one row per image. Throughout the package, an image's index is its row in this table.

    Attributes:
        source: The directory or label file that was read.
        layout: The name of the layout, such as "directories", "csv" or "chexpert".
        classes: The C class or finding names.
        images: str [N], image names as written in the source.
        paths: str [N], absolute file paths.
        targets: int64 [N] of class indices and UNCERTAIN, or int8 [N, C] of 0, 1 and UNCERTAIN.
        splits: str [N], each in SPLITS.
        patients: str [N], patient IDs; "" if unknown.
        votes: Every annotator's labels, of which `targets` is the majority; None if the source names no annotators.
        source_classes: `classes` before `with_normalized_classes`, for the fingerprint that runs have stored.
        notes: Messages for the user on what was ignored, merged, skipped or held out.
        label_source: The rows of the label files; None for class directories.

    Example:
        >>> manifest = read_manifest("chest_xray")
        >>> train_counts = manifest.count_classes(manifest.rows("train"))
    """

    source: Path
    layout: str
    classes: tuple[str, ...]
    images: np.ndarray
    paths: np.ndarray
    targets: np.ndarray
    splits: np.ndarray
    patients: np.ndarray
    votes: Votes | None = None
    source_classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    label_source: LabelSource | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def multilabel(self) -> bool:
        """Whether `targets` has one column per finding."""
        return self.targets.ndim == 2

    @property
    def labeled_mask(self) -> np.ndarray:
        """bool [N]: False for an image whose class is UNCERTAIN, which is neither trained on nor scored."""
        return np.ones(len(self), bool) if self.multilabel else self.targets != UNCERTAIN

    def rows(self, split: str) -> np.ndarray:
        """Return the int64 indices of the images in `split`, which is one of SPLITS."""
        check_choice("split", split, SPLITS)
        return np.flatnonzero(self.splits == split)

    def count_outside_test(self) -> int:
        return int((self.splits != "test").sum())

    def select_rows(self, rows: np.ndarray) -> "Manifest":
        """Return a copy with only `rows`, in the given order."""
        votes = self.votes and self.votes.select_rows(rows)
        return replace(self, votes=votes, **{name: getattr(self, name)[rows] for name in PER_IMAGE_FIELDS})

    def with_notes(self, *notes: str) -> "Manifest":
        """Return a copy with `notes` appended."""
        return replace(self, notes=self.notes + notes)

    def with_normalized_classes(self) -> "Manifest":
        """Return a copy whose class names are in NFC, as people type them. macOS stores directory names in NFD."""
        return replace(self, classes=_normalize_to_nfc(self.classes), source_classes=self.classes)

    def count_classes(self, rows: np.ndarray) -> np.ndarray:
        """Return int64 [C]: the number of `rows` that have each class or finding."""
        if self.multilabel:
            return (self.targets[rows] == 1).sum(0)
        return np.bincount(self.targets[rows][self.labeled_mask[rows]], minlength=len(self.classes))

    def with_classes(self, classes: Sequence[str], multilabel: bool | None = None) -> "Manifest":
        """Return a copy whose targets are indexed by a model's class list.

        Args:
            classes: The model's class names. A finding that the manifest lacks becomes UNCERTAIN.
            multilabel: Whether the model is multi-label; the default is `self.multilabel`. True converts single
                labels to findings, for a label file in which no image has more than one.

        Raises:
            ValueError: The manifest has a class that is not in `classes`, or only the manifest is multi-label.
        """
        multilabel = self.multilabel if multilabel is None else multilabel
        if self.multilabel and not multilabel:
            raise ValueError(f"{self.source} is multi-label, but the model is single-label")
        index_by_name = {normalize_name(name): index for index, name in enumerate(classes)}
        indices = np.array([index_by_name.get(normalize_name(name), -1) for name in self.classes])
        unknown = [name for name, index in zip(self.classes, indices, strict=True) if index < 0]
        if multilabel and not self.multilabel:
            unknown = [name for name in unknown if normalize_name(name) != NO_FINDING]
        if unknown:
            raise ValueError(
                f"{self.source} has {format_list(unknown)}, but the model's classes are {format_list(classes)}"
            )

        def convert_labels(labels: np.ndarray) -> np.ndarray:
            if not multilabel:
                return np.where(labels == UNCERTAIN, UNCERTAIN, indices[labels])
            if labels.ndim == 1:
                labels = np.where(labels[:, None] == UNCERTAIN, UNCERTAIN, labels[:, None] == np.arange(len(indices)))
            converted = np.full((len(labels), len(classes)), UNCERTAIN, np.int8)
            converted[:, indices[indices >= 0]] = labels[:, indices >= 0]
            return converted

        votes = self.votes and replace(self.votes, labels=convert_labels(self.votes.labels))
        source_classes = self.source_classes if _normalize_to_nfc(classes) == self.classes else ()
        targets = convert_labels(self.targets)
        return replace(self, classes=tuple(classes), source_classes=source_classes, targets=targets, votes=votes)


def _normalize_to_nfc(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", name) for name in names)


def normalize_name(name: str) -> str:
    """Return a key that is equal for spellings of one name: `Normal` and `normal `, or `1` and `1.0`."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". \0").split()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words))


def build_class_index(label_counts: Counter[str]) -> tuple[tuple[str, ...], dict[str, int], list[str]]:
    """Merge the spellings of each class and sort the classes in natural order.

    Args:
        label_counts: The number of images with each spelling.

    Returns:
        The most frequent spelling of each class, the class index of every spelling, and notes on the merges.
    """
    spellings: dict[str, list[str]] = {}
    for name, _ in label_counts.most_common():
        spellings.setdefault(normalize_name(name), []).append(name)

    def make_sort_key(key: str) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key)] + [key]

    groups = [spellings[key] for key in sorted(spellings, key=make_sort_key)]
    notes = []
    for canonical, *variants in groups:
        if variants and len(canonical) == 1 and canonical.isalpha():
            raise ValueError(
                f"{canonical!r} and {variants[0]!r} may be one class or two: use one spelling, or distinct names"
            )
        if variants:
            notes.append(f"Read {format_list([repr(name) for name in variants])} as the class {canonical!r}")
    class_indices = {name: index for index, group in enumerate(groups) for name in group}
    return tuple(group[0] for group in groups), class_indices, notes

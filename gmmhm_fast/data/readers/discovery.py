"""A directory of no known dataset: find its tables, and select between them and its class directories."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gmmhm_fast.data.manifest import Manifest, normalize_name
from gmmhm_fast.data.readers.columns import (
    MissingLabelsError,
    assign_roles,
    find_image_column,
    read_label_file,
)
from gmmhm_fast.data.readers.directories import (
    DirectoryListing,
    MissingClassesError,
    list_dataset_files,
    read_class_directories,
)
from gmmhm_fast.data.readers.formats import FORMAT_NAMES, is_table
from gmmhm_fast.data.readers.label_file import build_manifest
from gmmhm_fast.data.readers.options import NO_COLUMN, TableOptions
from gmmhm_fast.data.readers.split_files import SplitFile, apply_split_files, read_split_lists
from gmmhm_fast.data.readers.splits import detect_split_columns, find_split_name, parse_split_columns
from gmmhm_fast.data.readers.table import MissingHeaderError, Table, concatenate_tables, normalize_column_name
from gmmhm_fast.utils.messages import format_count, format_list

_SUBMISSION_PATTERN = re.compile(r"submission", re.IGNORECASE)  # Kaggle's sample has placeholder labels
_MAX_TABLES = 1000  # more are per-image sidecar files


@dataclass
class _Tables:
    """A directory's tables, by content."""

    label_files: list[Table] = field(default_factory=list)
    split_files: list[SplitFile] = field(default_factory=list)
    ignored: dict[Path, ValueError | None] = field(default_factory=dict)  # with the reason, if it may be a label file
    errors: list[ValueError] = field(default_factory=list)  # of files that are malformed or ambiguous
    unlabeled_errors: list[ValueError] = field(default_factory=list)  # why each split file is not a label file


def read_directory(root: Path, options: TableOptions) -> Manifest:
    """Read the label files below `root`, or else its class directories. If both exist, they must agree."""
    listing = list_dataset_files(root)
    paths = [root / name for name in listing.other_files if is_table(name)]
    if len(paths) > _MAX_TABLES or options.label_column == NO_COLUMN:
        paths = []
    tables = _classify_tables(paths, options)
    try:
        manifest = _select_manifest(listing, tables, options)
    except MissingClassesError as error:
        raise _explain_missing_labels(listing, tables, error) from None
    if not options.split_column and (manifest.splits == "train").all():
        split_lists = read_split_lists(root / name for name in listing.other_files)
        manifest = apply_split_files(manifest, tables.split_files + split_lists)
    else:
        tables.ignored |= dict.fromkeys(file.path for file in tables.split_files)
    if tables.ignored:
        names = format_list([str(path.relative_to(root)) for path in tables.ignored])
        manifest = manifest.with_notes(f"Read no labels or splits from {names}; to use a label file, pass it instead")
    return manifest


def _classify_tables(paths: list[Path], options: TableOptions) -> _Tables:
    tables = _Tables()
    for path in paths:
        try:
            table = None if _SUBMISSION_PATTERN.search(path.name) else read_label_file(path, options)
            if table is None or _is_own_output(table):
                tables.ignored[path] = None
            else:
                _add_table(tables, table, options)
        except ValueError as error:
            tables.ignored[path] = error
            if not isinstance(error, MissingHeaderError | MissingLabelsError):
                tables.errors.append(error)
    return tables


def _is_own_output(table: Table) -> bool:
    """Return whether `table` is an audit, verdicts or predictions, which users save beside their data."""
    return table.has_columns("verdict") or table.has_columns("suggested", "flagged") or table.header[-1] == "predicted"


def _add_table(tables: _Tables, table: Table, options: TableOptions) -> None:
    """Add a label file or a split file, or raise MissingLabelsError."""
    try:
        specified_names = [*filter(None, [options.label_column]), *options.finding_columns, *options.vote_columns]
        if specified_names and not any(map(table.has_columns, specified_names)):
            header = format_list(table.header, 20)
            raise MissingLabelsError(f"{table.path} has no column {specified_names[0]!r}; it has {header}")
        columns = assign_roles(table, options).label_columns
        if not any(any(table.factorize_column(column)[1]) for column in columns):
            raise MissingLabelsError(f"{table.path} has no labels in {table.format_columns(columns)}")
        tables.label_files.append(table)
    except MissingLabelsError as error:
        image_column = find_image_column(table, options)
        candidates = [column for column in range(len(table.header)) if column != image_column]
        if not (columns := detect_split_columns(table, candidates, has_label_column=True)):
            raise
        splits = parse_split_columns(table, columns).tolist()
        tables.split_files.append(SplitFile(table.path, table.get_column(image_column), splits))
        tables.unlabeled_errors.append(error)


def _select_manifest(listing: DirectoryListing, tables: _Tables, options: TableOptions) -> Manifest:
    root = listing.root
    try:
        if options.requires_label_file:
            raise MissingClassesError(f"column options and --image-directory require a label file, but {root} has none")
        directories = read_class_directories(listing, options)
        if len(directories.classes) == 1 and (tables.label_files or tables.ignored):
            raise MissingClassesError(f"{root} has no class directories, only {directories.classes[0]}")
    except ValueError:
        if tables.errors:
            raise tables.errors[0] from None
        if not tables.label_files:
            raise
        return _read_label_files(listing, tables.label_files, options)
    remedy = "pass a label file to use its labels, or --label-column none to use the directories"
    if tables.errors:
        raise ValueError(f"{tables.errors[0]}. To use the class directories instead, pass --label-column none")
    if not tables.label_files:
        return directories
    try:
        labeled = _read_label_files(listing, tables.label_files, options)
    except ValueError as error:
        raise ValueError(f"{error}. To use the class directories instead, pass --label-column none") from None
    rows_by_path = {path: row for row, path in enumerate(directories.paths.tolist())}
    rows = np.array([rows_by_path.get(path, -1) for path in labeled.paths.tolist()])
    shared, rows = labeled.select_rows(np.flatnonzero(rows >= 0)), rows[rows >= 0]
    has_groups = shared.patients.any() or (
        len(set(shared.splits)) > 1 and (shared.splits != directories.splits[rows]).any()
    )
    is_complete = len(rows) == len(directories)
    if not _are_equivalent(shared, directories.select_rows(rows)) or (has_groups and not is_complete):
        raise ValueError(
            f"{labeled.source} and the directories {format_list(directories.classes, 3)} disagree: {remedy}"
        )
    if is_complete and (has_groups or len(labeled) > len(directories)):
        return labeled
    tables.ignored |= dict.fromkeys(table.path for table in tables.label_files)
    return directories


def _are_equivalent(labeled: Manifest, directories: Manifest) -> bool:
    """Return whether the labels of the same images are equal, or are the same partition under other names."""
    keys = [list(map(normalize_name, manifest.classes)) for manifest in (labeled, directories)]
    if set(keys[0]) == set(keys[1]) and labeled.multilabel == directories.multilabel:
        return np.array_equal(labeled.with_classes(directories.classes).targets, directories.targets)
    first, second = (np.unique(part.targets, axis=0, return_inverse=True)[1] for part in (labeled, directories))
    return len(set(zip(first.tolist(), second.tolist(), strict=True))) == len(set(first)) == len(set(second))


def _read_label_files(listing: DirectoryListing, tables: list[Table], options: TableOptions) -> Manifest:
    """Concatenate the files of different splits or directories. Other files are alternatives."""
    root = listing.root
    parts = {table.path: table.path.relative_to(root).parts for table in tables}
    while len({names[0] for names in parts.values()}) == 1 and min(map(len, parts.values())) > 1:
        parts = {path: names[1:] for path, names in parts.items()}
    file_splits = {path: find_split_name(names[::-1]) for path, names in parts.items()}
    keys = {(split, path.parent) for path, split in file_splits.items()}
    is_per_directory = len({path.name for path in parts}) == 1 and not any(file_splits.values())
    names = format_list(["/".join(names) for names in parts.values()])
    if len(keys) < len(tables) or not (is_per_directory or all(file_splits.values()) or len(tables) == 1):
        raise ValueError(f"{root} has several label files ({names}): pass one of them, or keep one per split")
    if len(tables) > 1 and len({_describe_columns(table, options) for table in tables}) > 1:
        raise ValueError(
            f"{root} has label files with different columns ({names}): "
            "rename the columns, or select them with --label-column or --finding-columns"
        )
    splits = {path: split for path, split in file_splits.items() if split and options.split_column != NO_COLUMN}
    manifest = build_manifest(concatenate_tables(tables), options, root=root, file_splits=splits)
    listed_paths = set(manifest.paths.tolist())
    images = [image for paths in listing.images.values() for image in paths if f"{root}/{image}" not in listed_paths]
    notes = [f"Ignored {format_count(len(images), 'image')} with no label: {format_list(images, 3)}"] if images else []
    return replace(manifest, notes=(f"Read the labels from {names}", *manifest.notes, *notes))


def _describe_columns(table: Table, options: TableOptions) -> frozenset[str]:
    roles = assign_roles(table, options)
    return frozenset(normalize_column_name(table.header[column]) for column in (roles.image, *roles.label_columns))


def _explain_missing_labels(listing: DirectoryListing, tables: _Tables, error: ValueError) -> ValueError:
    """Return the reason why the most probable label file was not read, or else `error`."""
    reasons = [*tables.unlabeled_errors, *filter(None, tables.ignored.values())]
    if reason := next((reason for reason in reasons if isinstance(reason, MissingLabelsError)), None):
        return reason
    if paths := [path for path, reason in tables.ignored.items() if reason]:
        return ValueError(
            f"{listing.root} has no class directories: pass its label file, such as {paths[0]}, with --image-column"
        )
    if names := [name for name in listing.other_files if name.lower().endswith((".json", ".xml", ".txt", ".mat"))]:
        return ValueError(f"{error}. {names[0]} is not read: a label file is {FORMAT_NAMES}")
    return error

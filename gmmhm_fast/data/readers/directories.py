"""The generic directory layout: class directories, optionally inside or around split directories."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gmmhm_fast.data.files import is_image, walk_directories
from gmmhm_fast.data.manifest import Manifest, build_class_index
from gmmhm_fast.data.readers.names import is_mask_name, is_storage_name, select_mask_directories, select_mask_files
from gmmhm_fast.data.readers.options import NO_COLUMN, TableOptions
from gmmhm_fast.data.readers.splits import detect_path_splits, parse_split_name, to_split_array
from gmmhm_fast.utils.arrays import to_string_array
from gmmhm_fast.utils.messages import format_count, format_list

type Components = tuple[str, ...]


class MissingClassesError(ValueError):
    """A directory's subdirectories are not classes."""


@dataclass(frozen=True)
class DirectoryListing:
    """The files below `root`. Paths are relative to it, with forward slashes."""

    root: Path
    images: dict[Components, list[str]]  # by directory, without masks
    masks: list[str]
    other_files: list[str]
    notes: list[str]


def list_dataset_files(root: Path) -> DirectoryListing:
    """Walk `root`, and separate its images from masks and other files."""
    listing = DirectoryListing(root, {}, [], [], [])
    root_length = len(os.path.join(root, ""))
    for directory, file_names in walk_directories(str(root), listing.notes):
        prefix = directory[root_length:].replace(os.sep, "/")
        mask_names = select_mask_files(file_names)
        images: list[str] = []
        for name in sorted(file_names):
            paths = listing.masks if name in mask_names else images
            (paths if is_image(directory + name) else listing.other_files).append(prefix + name)
        if images:
            listing.images[tuple(prefix.split("/")[:-1])] = images
    children = _list_children(listing.images)
    mask_directories = {
        (*parent, name) for parent, names in children.items() for name in select_mask_directories(names)
    }
    # Masks may also be in a lone subdirectory of their images' directory.
    mask_directories |= {
        (*parent, names[0])
        for parent, names in children.items()
        if parent in listing.images and len(names) == 1 and is_mask_name(names[0])
    }
    for components in list(listing.images) if mask_directories else ():
        if any(components[:depth] in mask_directories for depth in range(1, len(components) + 1)):
            listing.masks.extend(listing.images.pop(components))
    return listing


def read_class_directories(listing: DirectoryListing, options: TableOptions) -> Manifest:
    """Read `CLASS/**` or `SPLIT/CLASS/**`, below any directories that an archive added.

    Raises:
        MissingClassesError: The directories are absent, or their names show that they are not classes.
        ValueError: The splits are ambiguous.
    """
    root, children, notes = listing.root, _list_children(listing.images), list(listing.notes)
    if not listing.images:
        raise MissingClassesError(f"{root} contains no images")
    class_splits, has_splits = _find_class_directories(children)
    depths = set(map(len, class_splits))
    images, labels, splits, unlabeled_images = [], [], [], []
    for components, paths in listing.images.items():
        directory = next((components[:depth] for depth in depths if components[:depth] in class_splits), None)
        if directory is None:
            unlabeled_images += paths
        else:
            images += paths
            labels += [directory[-1]] * len(paths)
            splits += [class_splits[directory]] * len(paths)
    if not images:
        raise MissingClassesError(f"{root} has no class directories: use one directory per class")
    if options.label_column != NO_COLUMN:
        _check_class_directories(root, class_splits, children, notes)
    for paths, noun, reason in (
        (unlabeled_images, "image", "in no split's class directory" if has_splits else "in no class directory"),
        (listing.masks, "image", "named as masks or annotations"),
        (listing.other_files, "file", "of no known image format"),
    ):
        if paths:
            notes.append(f"Ignored {format_count(len(paths), noun)} {reason}: {format_list(paths, 3)}")
    classes, class_indices, merge_notes = build_class_index(Counter(labels))
    split_array = to_split_array([None] * len(splits) if options.split_column else splits)
    if not (has_splits or options.split_column):
        nested_splits = detect_path_splits(images, set(labels), root)
        if nested_splits is not None:
            split_array = nested_splits
            notes.append("Read the splits from the directories inside the classes; --split-column none ignores them")
    prefix = os.path.join(root, "")
    manifest = Manifest(
        source=root,
        layout="directories",
        classes=classes,
        images=to_string_array(images),
        paths=to_string_array([prefix + image for image in images]),
        targets=np.array([class_indices[label] for label in labels], np.int64),
        splits=split_array,
        patients=np.full(len(images), "", object),
        notes=(*notes, *merge_notes),
    )
    return manifest.with_classes(classes, multilabel=True) if options.task == "multilabel" else manifest


def _list_children(directories: Collection[Components]) -> dict[Components, list[str]]:
    """Return the subdirectory names of every ancestor of `directories`."""
    children: dict[Components, dict[str, None]] = defaultdict(dict)
    for components in directories:
        for depth, name in enumerate(components):
            children[components[:depth]][name] = None
    return {parent: list(names) for parent, names in children.items()}


def _find_class_directories(children: dict[Components, list[str]]) -> tuple[dict[Components, str | None], bool]:
    """Return the split of each class directory, and whether there are split directories.

    CIFAR-100 has a class named `train`, so a directory of that name is a split only if it has subdirectories.
    """
    parent: Components = ()
    while names := children.get(parent, []):
        splits = {name: parse_split_name(name) for name in names}
        if {"train"} < set(map(parse_split_name, names, [True] * len(names))) - {None}:
            splits = {name: parse_split_name(name, True) for name in names}
        nested_splits = {splits[name] for name in names if (*parent, name) in children}
        if "train" in nested_splits or (nested_splits and all(splits.values())):
            return {
                directory: split
                for name, split in splits.items()
                for directory in (_list_split_classes((*parent, name), children) if split else ())
            }, True
        if len(names) > 1 or not nested_splits:
            break
        parent = (*parent, names[0])
    return {(*parent, name): None for name in names}, False


def _list_split_classes(directory: Components, children: dict[Components, list[str]]) -> list[Components]:
    """Descend through `seg_train/seg_train` and `val/images`. Keras users put unlabelled images in `test/unknown`."""
    names = children.get(directory, [])
    if len(names) == 1 and (
        is_storage_name(names[0])
        or names[0].lower() in (directory[-1].lower(), "unknown", "unlabeled", "unlabelled")
        or (parse_split_name(names[0]) and (*directory, names[0]) in children)
    ):
        return _list_split_classes((*directory, names[0]), children)
    return [(*directory, name) for name in names]


def _check_class_directories(
    root: Path, directories: Collection[Components], children: dict[Components, list[str]], notes: list[str]
) -> None:
    """Raise if the names or the nesting of `directories` show that they are not classes."""
    names = sorted({directory[-1] for directory in directories})
    remedy = "use one directory per class, or pass --label-column none if these are the classes"
    if all(is_storage_name(name) or parse_split_name(name, True) for name in names):
        raise MissingClassesError(f"{root} has no class directories, only {format_list(names, 3)}: {remedy}")
    if storage_names := [name for name in names if name.lower() in ("images", "imgs")]:
        raise MissingClassesError(f"{root} has {storage_names[0]} among its class directories: {remedy}")
    for directory in directories:
        split_names = [name for name in children.get(directory, []) if parse_split_name(name) == "train"]
        is_dataset = any(len(_list_split_classes((*directory, name), children)) > 1 for name in split_names)
        if is_dataset or parse_split_name(directory[-1]) in ("val", "test"):
            raise MissingClassesError(
                f"{root.joinpath(*directory)} is {'a dataset' if is_dataset else 'a split'}, but is among the class "
                "directories: arrange them as SPLIT/CLASS, or pass --label-column none if it is a class"
            )
    subdirectory_sets = [set(children.get(directory, [])) for directory in directories]
    shared_names = sorted(name for name in set.intersection(*subdirectory_sets) if not parse_split_name(name))
    if len(shared_names) > 1:
        notes.append(
            f"Warning: the classes are {format_list(names, 3)}, but each has the subdirectories "
            f"{format_list(shared_names, 3)}; if those are the classes, list them in a label file"
        )

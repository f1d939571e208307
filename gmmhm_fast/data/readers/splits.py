"""Splits, from the values or flags in a table, and from the names of files and directories."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

import numpy as np

from gmmhm_fast.data.manifest import SPLIT_ALIASES, normalize_name
from gmmhm_fast.data.readers.cells import parse_finding_value
from gmmhm_fast.data.readers.table import Table, normalize_column_name
from gmmhm_fast.utils.arrays import factorize, to_string_array
from gmmhm_fast.utils.messages import format_list

_SPLIT_WORDS = SPLIT_ALIASES | {"trainval": "train", "eval": "eval", "evaluation": "eval"}
_QUALIFIER_PATTERN = re.compile(r"sets?|split|data|images?|imgs?|list|stage|public|private")
_FLAG_PATTERN = re.compile(rf"(is|in|for|usefor)?({'|'.join(_SPLIT_WORDS)}|holdout)(set|split|flag|image|img|data)?")
_SPLIT_COLUMN_KEYS = ("partition", "subset", "set", "usage", "fold", "phase", "datasplit", "traintest")
_MAX_SPLIT_VALUES = 20
_MAX_VALUES_BESIDE_TEST = 4  # a column with "test" among more values than this is text, such as comments


@lru_cache(4096)
def parse_split_name(name: str, allow_other_words: bool = False) -> str | None:
    """Return "train", "val", "test" or "eval" for a name such as `training_set`, `train_val` or `val2017`, or None.

    With `allow_other_words`, `ISIC_2019_Test_Input` is a split name, but so is the class name `test tube`.
    """
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word.removesuffix("set") or word for word in words]
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    if not allow_other_words and not all(word in _SPLIT_WORDS or _QUALIFIER_PATTERN.fullmatch(word) for word in words):
        return None
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def find_split_name(names: Iterable[str], allow_other_words: bool = True) -> str | None:
    """Return the first result of `parse_split_name` among `names`, the components of a path."""
    return next(filter(None, (parse_split_name(name, allow_other_words) for name in names)), None)


def to_split_array(splits: Sequence[str | None]) -> np.ndarray:
    """Convert results of `parse_split_name`. "eval" is the test split unless there is another one; None is "train"."""
    replacements = {"eval": "val" if "test" in splits else "test", None: "train"}
    codes, values = factorize(np.array(splits, object))
    return np.array([replacements.get(split, split) for split in values], "U5")[codes]


def detect_split_columns(table: Table, candidates: Sequence[int], has_label_column: bool) -> list[int]:
    """Return the one column of split names, or the flag columns, among `candidates`."""
    name_columns, flag_columns = [], []
    for column in candidates:
        values = table.list_categories(column, _MAX_SPLIT_VALUES) or []
        key = normalize_column_name(table.header[column])
        splits = set(map(parse_split_name, values)) - {None}
        if _FLAG_PATTERN.fullmatch(key) and _is_flag(values):
            flag_columns.append(column)
        elif splits and (
            len(splits) > 1
            or key in _SPLIT_COLUMN_KEYS
            or all(map(parse_split_name, values))
            or (splits != {"train"} and len(values) <= _MAX_VALUES_BESIDE_TEST)
        ):
            name_columns.append(column)
    varying_columns = [column for column in name_columns if len(table.factorize_column(column)[1]) > 1]
    if len(varying_columns) + bool(flag_columns) > 1:
        names = table.format_columns(varying_columns + flag_columns)
        raise ValueError(f"{table.path} has several columns of splits ({names}): select one with --split-column")
    if len(flag_columns) == 1:
        _check_flag_is_unambiguous(table, flag_columns[0], has_label_column)
    return varying_columns or flag_columns or name_columns[:1]


def _is_flag(values: Sequence[str]) -> bool:
    return any(value and parse_finding_value(value) in (0, 1) for value in values)


def _parse_flags(table: Table, column: int) -> np.ndarray:
    codes, values = table.factorize_column(column)
    for value in values:
        if parse_finding_value(value) not in (0, 1):
            message = f"{table.header[column]!r} is {value!r}, not 0 or 1: correct it, or pass --split-column none"
            raise table.make_value_error(column, value, message)
    return np.array([parse_finding_value(value) == 1 for value in values])[codes]


def _check_flag_is_unambiguous(table: Table, column: int, has_label_column: bool) -> None:
    """`train` is a finding in PASCAL VOC. `is_valid` is fastai's validation flag, but may also mark usable images."""
    name = table.header[column]
    key = normalize_column_name(name)
    if (key == "train" and not has_label_column) or (
        key.endswith("valid") and _parse_flags(table, column).mean() > 0.5
    ):
        raise ValueError(
            f"{table.path}: the column {name!r} may or may not mark a split: "
            f"pass --split-column {name} or --split-column none"
        )


def parse_split_columns(table: Table, columns: Sequence[int]) -> np.ndarray:
    """Return str [N] from one column of split names, or from flag columns."""
    matches = [_FLAG_PATTERN.fullmatch(normalize_column_name(table.header[column])) for column in columns]
    codes, values = table.factorize_column(columns[0])
    if not (matches[0] and _is_flag(values)):
        for value in values:
            if not parse_split_name(value):
                raise table.make_value_error(
                    columns[0],
                    value,
                    f"the split is {value!r}, not train, val or test: correct the column "
                    f"{table.header[columns[0]]!r}, or pass --split-column with another column or none",
                )
        return to_split_array(list(map(parse_split_name, values)))[codes]
    splits = to_split_array([_SPLIT_WORDS.get(match[2], "test") for match in matches if match]).tolist()
    flags = np.stack([_parse_flags(table, column) for column in columns], axis=1)
    default = next((split for split in ("train", "test") if split not in splits), "")
    invalid_mask = (flags.sum(axis=1) > 1) | (~flags.any(axis=1) & (not default))
    if invalid_mask.any():
        message = f"exactly one of {table.format_columns(columns)} must be set; or select one with --split-column"
        raise table.make_error(int(invalid_mask.argmax()), message)
    return np.array([*splits, default], "U5")[np.where(flags.any(axis=1), flags.argmax(axis=1), -1)]


def detect_path_splits(paths: Sequence[str], classes: Collection[str], source: os.PathLike[str]) -> np.ndarray | None:
    """Return str [N] if `paths` are in the directories of several splits, and None if they are not.

    A directory that all paths share, or that has the name of one of `classes`, is not a split.
    """
    codes, directories = factorize(to_string_array([path.rpartition("/")[0] for path in paths]))
    component_lists = [directory.split("/") for directory in directories]
    shared_count = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*component_lists, strict=False))))
    class_keys = set(map(normalize_name, classes))
    split_names = {
        name
        for name in {name for components in component_lists for name in components[shared_count:]}
        if parse_split_name(name, True) and normalize_name(name) not in class_keys
    }
    name_lists = [[name for name in components[shared_count:] if name in split_names] for components in component_lists]
    splits = [find_split_name(names, False) or find_split_name(names) for names in name_lists]
    if None not in splits:
        return to_split_array(splits)[codes] if len(set(splits)) > 1 else None
    if held_out_names := sorted(name for name in split_names if parse_split_name(name) not in (None, "train")):
        raise ValueError(
            f"{source} has images in {format_list(held_out_names, 3)} and in directories of no split: "
            "list each image's split in a column, or pass --split-column none to train on all"
        )
    return None

"""Readers of the NumPy and Parquet files in which other programs save features. Nothing is unpickled."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gmmhm_fast.models.feature_files.table import FeatureTable
from gmmhm_fast.utils.messages import format_list

# These names, also in the plural, select one of several arrays or columns.
IMAGE_FIELDS = ("image", "image_path", "path", "file", "filename", "file_name")
FEATURE_FIELDS = ("feature", "embedding")


def read_numpy(path: Path) -> FeatureTable:
    """Read a matrix [M, F] from .npy, or from .npz together with its strings [M] of image names."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return FeatureTable(path, content)
            arrays = dict(content)
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise ValueError(
            "it is not a NumPy file, or holds Python objects, which are never unpickled: "
            "save numbers as floats, and names as `np.array(names, dtype=str)`"
        ) from None
    if len(arrays) == 1:
        return FeatureTable(path, *arrays.values())
    matrices = [name for name, array in arrays.items() if array.ndim == 2]
    strings = [name for name, array in arrays.items() if array.ndim == 1 and array.dtype.kind in "SU"]
    values = arrays[_select_field(matrices, FEATURE_FIELDS, "2-D array of features", arrays)]
    images = arrays[_select_field(strings, IMAGE_FIELDS, "string array of image names", arrays)]
    if not len(images):
        raise ValueError("its array of image names is empty")
    return FeatureTable(path, values, (np.strings.decode(images) if images.dtype.kind == "S" else images).tolist())


def read_parquet(path: Path) -> FeatureTable:
    """Read a column of image names, and either a column of lists or numbered columns such as f0, f1, f2."""
    import pyarrow as pa
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(path)
    types = {
        field.name: field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        for field in table.schema
    }
    strings = [name for name, dtype in types.items() if dtype in (pa.string(), pa.large_string(), pa.string_view())]
    lists = [name for name, dtype in types.items() if hasattr(dtype, "value_type")]
    image_column = _select_field(strings, IMAGE_FIELDS, "string column of image names", types)
    if table[image_column].null_count or not len(table):
        raise ValueError(f"the column {image_column} has a row without an image name, or no rows")
    if lists:
        columns = [_select_field(lists, FEATURE_FIELDS, "list column of features", types)]
        values = _stack_lists(table[columns[0]], columns[0])
    else:
        columns = _select_numbered_columns([name for name in types if name not in strings])
        values = np.column_stack([table[name].to_numpy() for name in columns])
    ignored = sorted(types.keys() - {image_column, *columns})
    notes = (f"Ignored the columns {format_list(ignored)} of {path.name}",) if ignored else ()
    return FeatureTable(path, values, table[image_column].to_pylist(), notes=notes)


def _select_field(candidates: Sequence[str], known_names: Sequence[str], role: str, all_names: Iterable[str]) -> str:
    """Return the only candidate, or else the only one with one of `known_names`."""
    named = [name for name in candidates if name.lower().removesuffix("s") in known_names]
    if len(selected := named or candidates) != 1:
        raise ValueError(
            f"expected one {role} among {format_list(list(all_names))}, and found {len(selected)}: "
            f"name it `{known_names[0]}s`"
        )
    return selected[0]


def _stack_lists(column: Any, name: str) -> np.ndarray:
    import pyarrow.compute

    lengths = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy()
    if lengths.min() != lengths.max():
        raise ValueError(f"the lists in the column {name} have from {lengths.min()} to {lengths.max()} values")
    return pyarrow.compute.list_flatten(column).to_numpy().reshape(len(lengths), lengths[0])


def _select_numbered_columns(names: Sequence[str]) -> list[str]:
    """Return one series of columns in numeric order. Any other number, such as a label, must not become a feature."""
    matches = [match for name in names if (match := re.fullmatch(r"(.*?)(\d+)", name))]
    if len({match[1] for match in matches}) != 1:
        raise ValueError(
            f"the feature columns among {format_list(names) or 'its columns'} are ambiguous: "
            "save one column of lists, or one numbered series such as f0, f1, f2"
        )
    return [match[0] for match in sorted(matches, key=lambda match: int(match[2]))]

"""The names of a run's files, and atomic writers for their formats. No file contains code."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gmmhm_fast.artifacts.edited_files import preserve_edits
from gmmhm_fast.config.migration import FORMAT_VERSION, check_format_version, migrate_settings
from gmmhm_fast.config.settings import CONFIG_FILE
from gmmhm_fast.data import escape_formula
from gmmhm_fast.utils.storage import replace_atomically

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

CONFIG = CONFIG_FILE
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
CURVES = "curves.csv"
AUDIT = "audit.csv"
EVIDENCE = "evidence.safetensors"
TRAINING_SET = "training-set.safetensors"
REPORT = "report.html"
VERDICTS = "applied-verdicts.csv"  # not verdicts.csv, which is the name of the report's next download
_HEADER_KEY = "gmmhm"  # a single metadata entry, because safetensors writes several in a random order


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """As `replace_atomically`, but edits to `path` are preserved, and an `OSError` names `path`."""
    try:
        with replace_atomically(path) as temporary_path:
            yield temporary_path
            preserve_edits(path, temporary_path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", "surrogateescape", newline="")


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table, with its strings escaped so that no spreadsheet evaluates them as formulas."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows)
    )
    write_text(path, buffer.getvalue())


def write_dataframe(path: Path, table: "pd.DataFrame") -> None:
    """Write `table` as `write_csv` would, but escape each distinct string once, for millions of rows."""
    import pandas as pd

    escaped = table.copy(deep=False)
    for name in table.select_dtypes(exclude="number"):
        codes, unique_values = table[name].factorize()
        cells = np.fromiter(map(escape_formula, unique_values), object)[codes]
        escaped[name] = pd.Series(cells, table.index, object)  # pyarrow's strings reject file names that are not UTF-8
    with write_atomically(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, lineterminator="\r\n", errors="surrogateescape")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], header: Mapping[str, Any]) -> None:
    """Write a safetensors file, with `header` and the format version as JSON metadata."""
    from safetensors.torch import save_file  # reading needs no torch

    metadata = {_HEADER_KEY: json.dumps({"format_version": FORMAT_VERSION, **header})}
    with write_atomically(path) as temporary_path:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path, metadata)


def read_tensors(
    path: Path, prefixes: tuple[str, ...] = ("",), framework: str = "pt"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tensors whose names start with one of `prefixes`, and the header that `write_tensors` wrote.

    They are torch's tensors, or arrays if `framework` is "numpy".
    """
    try:
        with safe_open(path, framework) as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            version = header["format_version"]
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
            tensors = {name: file.get_tensor(name) for name in names}
            if framework == "pt":  # they map the file
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or gmmhm did not write it ({error})") from error
    check_format_version(version, path)
    if "config" in header:
        header["config"] = migrate_settings(header["config"], int(version))
    return tensors, header


def add_prefix[Value](prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def select_prefix[Value](prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Return the tensors under `prefix`, without it: the inverse of `add_prefix`."""
    prefix += "."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

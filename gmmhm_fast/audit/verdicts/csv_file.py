"""Files of verdicts: the page's download, a run's copy, audit.csv with verdicts added, or a file typed by hand."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gmmhm_fast.artifacts import files
from gmmhm_fast.data.manifest import normalize_name
from gmmhm_fast.data.readers.table import Table, read_table

COLUMNS = ("image", "finding", "given", "verdict", "label", "digest", "revision")
VERDICTS = ("confirm", "relabel", "unsure", "unusable")
EARLIER_VERDICTS_COLUMN = "earlier_verdicts"  # of audit.csv: the path of its run's applied-verdicts.csv
_SYNONYMS = {"confirmed": "confirm", "relabeled": "relabel", "relabelled": "relabel", "re-label": "relabel"}
_DIGEST_PREFIX = "sha256-"  # a spreadsheet would convert bare digits such as 12e4 to a number


class Verdict(NamedTuple):
    """One row with a verdict. The fields after `is_typed` are its cells under COLUMNS."""

    path: str
    line_number: int
    is_typed: bool  # whether a person may have typed `image`, which may then be a path suffix
    image: str
    finding: str
    given: str
    verdict: str
    label: str
    digest: str
    revision: int

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"

    def to_row(self) -> dict[str, str]:
        return {column: str(getattr(self, column) or "") for column in COLUMNS}


def format_digests(digests: Iterable[int]) -> list[str]:
    """Return the `digest` cell for each result of `compute_file_digest`: the first 16 digits of the file's SHA-256."""
    return [_DIGEST_PREFIX + int(digest).to_bytes(8, "little").hex() for digest in digests]


def parse_digests(cells: Iterable[str]) -> np.ndarray:
    """Invert `format_digests`: uint64 [N]."""
    return np.frombuffer(bytes.fromhex("".join(cell.removeprefix(_DIGEST_PREFIX) for cell in cells)), "<u8")


def parse_verdict(path: str, line_number: int, cells: dict[str, str], is_audit_table: bool = False) -> Verdict:
    """Validate the cells that do not depend on the dataset. A missing cell is empty."""
    image, finding, given, spelling, label, digest, revision = (cells.get(column, "") for column in COLUMNS)
    verdict = _SYNONYMS.get(normalized := normalize_name(spelling), normalized)
    if verdict not in VERDICTS:
        raise ValueError(f"the verdict must be confirm, relabel, unsure or unusable, not {spelling!r}")
    if digest and not re.fullmatch(_DIGEST_PREFIX + "[0-9a-f]{16}", digest.lower()):
        raise ValueError(f"the digest must be empty or {_DIGEST_PREFIX} and 16 hexadecimal digits, not {digest!r}")
    if not re.fullmatch("[0-9]{0,9}", number := normalize_name(revision)):
        raise ValueError(f"the revision must be empty or a whole number, not {revision!r}")
    is_typed = not (digest or is_audit_table)
    return Verdict(path, line_number, is_typed, image, finding, given, verdict, label, digest.lower(), int(number or 0))


def read_verdicts(paths: Sequence[str]) -> tuple[list[Verdict], list[str]]:
    """Return the verdicts in `paths` and in the files of earlier rounds that they refer to, and all error messages."""
    verdicts: list[Verdict] = []
    errors: list[str] = []
    visited_paths = set()
    has_run_copy = any(os.path.basename(path) == files.VERDICTS for path in paths)

    def read_file(path: str) -> None:
        if (real_path := os.path.realpath(path)) in visited_paths:
            return
        visited_paths.add(real_path)
        table = read_table(Path(path), ["verdict"], "and a column 'image'")
        table.require_column("image")
        for earlier_path in _find_earlier_files(table):
            if os.path.isfile(earlier_path):
                read_file(earlier_path)
            elif not has_run_copy:
                errors.append(
                    f"{path} continues the verdicts in {earlier_path}, which does not exist: pass that file's new "
                    f"path with --verdicts too, or delete the column {EARLIER_VERDICTS_COLUMN} to discard them"
                )
        is_audit_table = _is_audit_table(table)
        for line_number, cells in _select_reviewed_rows(table).items():
            try:
                verdicts.append(parse_verdict(path, line_number, cells, is_audit_table))
            except ValueError as error:
                errors.append(f"{path}, line {line_number}: {error}")

    for path in paths:
        try:
            read_file(path)
        except ValueError as error:
            errors.append(str(error))
    return verdicts, errors


def _select_reviewed_rows(table: Table) -> dict[int, dict[str, str]]:
    """Return the cells of each row that has a verdict or a label, by line number."""
    columns = {name: table.get_column(index) for name in COLUMNS if (index := table.find_column([name])) is not None}
    verdicts = columns["verdict"]
    rows = {
        table.line_numbers[index]: {name: cells[index] for name, cells in columns.items()}
        for index, (verdict, label) in enumerate(zip(verdicts, columns.get("label", verdicts), strict=True))
        if verdict or label
    }
    if not rows:
        raise ValueError(f"{table.path} has no row with a verdict")
    return rows


def _is_audit_table(table: Table) -> bool:
    return table.has_columns("score", "flagged")


def _find_earlier_files(table: Table) -> list[str]:
    """Return the applied-verdicts.csv of the run that wrote `table`, if it is the audit.csv of a later round.

    Either the run or the table may have moved, so both the recorded file and one beside the table count.
    """
    index = table.find_column([EARLIER_VERDICTS_COLUMN])
    recorded_paths = [] if index is None else sorted(set(table.get_column(index)) - {""})
    is_version_1 = _is_audit_table(table) and not table.has_columns("digest")  # it recorded no path
    sibling_path = table.path.with_name(files.VERDICTS)
    if (len(recorded_paths) == 1 or is_version_1) and sibling_path.is_file():
        return [str(sibling_path), *filter(os.path.isfile, recorded_paths)]
    return recorded_paths

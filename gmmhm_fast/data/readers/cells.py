"""The values in a label file's cells: findings, lists of names, missing values and patient IDs."""

import json
import re
from collections import Counter
from collections.abc import Sequence

from gmmhm_fast.data.manifest import UNCERTAIN, normalize_name

_BOOLEAN_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0, "": 0}
_MISSING_WORDS = frozenset(("na", "n/a", "nan", "null", "#n/a", "<na>", "?"))
_NUMBER_PATTERN = re.compile(r"-?\d+([.,]0+)?")
_GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,'\s]\d{3})+")
_LIST_ITEM_PATTERN = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))""")


def is_missing(cell: str) -> bool:
    """Return whether `cell` is a spelling of NA."""
    return cell.lower() in _MISSING_WORDS


def is_integer(cell: str) -> bool:
    """Return whether `cell` is a whole number, possibly with a zero fraction."""
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def parse_finding_value(cell: str) -> int | None:
    """Parse a number or a Boolean word as 1, 0 or UNCERTAIN. An empty cell is 0; any other text is None."""
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return _BOOLEAN_WORDS.get(cell.lower())
    return int(number) if number in (1, 0, UNCERTAIN) else None


def is_list_literal(cell: str) -> bool:
    """Return whether `cell` is a JSON or Python collection."""
    return cell[:1] + cell[-1:] in ("[]", "{}") or cell.startswith(("('", '("'))


def parse_list_literal(cell: str) -> list[str] | None:
    """Return the names in a list as JSON, Python, NumPy or Label Studio writes it, or None if it is nested."""
    try:
        items = json.loads(cell, parse_int=str, parse_float=str)
    except RecursionError:
        return None
    except ValueError:
        if re.search(r"""^.\s*[\[{(]|['"]\s*:""", cell):
            return None
        content = cell[1:-1].strip()
        if re.fullmatch(r"[\d\s]+", content):
            return content.split()
        return ["".join(groups).strip() for groups in _LIST_ITEM_PATTERN.findall(content)]
    if isinstance(items, dict):
        items = items.get("choices")
    is_flat = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return [item.strip() for item in items] if is_flat else None


def split_cell(cell: str, separators: str) -> list[str]:
    """Return the non-empty parts of `cell` between any of the characters `separators`."""
    parts = re.split(f"[{separators}]", cell) if separators else [cell]
    return [name for part in parts if (name := part.strip())]


def measure_list_evidence(values: Sequence[str], separators: str) -> tuple[bool, bool]:
    """Compare a column's distinct `values` as lists with the same values as class names that contain `separators`.

    Returns:
        Whether the values are combinations of their parts, as in `a`, `b` and `a, b`; and whether any two share a
        part, which class names such as `pneumonia, viral` and `pneumonia, bacterial` also do.
    """
    part_sets = {frozenset(map(normalize_name, split_cell(value, separators))) for value in values} - {frozenset()}
    part_counts = Counter(part for parts in part_sets for part in parts)
    single_parts = {part for parts in part_sets if len(parts) == 1 for part in parts}
    combinations = [parts for parts in part_sets if len(parts) > 1]
    composed_count = sum(parts <= single_parts for parts in combinations)
    are_combinations = len(part_sets) > len(part_counts) or 0 < len(combinations) <= 2 * composed_count
    return are_combinations, any(count > 1 for count in part_counts.values())


def normalize_patient_ids(values: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return one spelling per patient for the distinct `values`, and notes. NA becomes "", the unknown patient.

    Spreadsheets convert between `00017`, `17` and `17.0`, so these are merged. `1.000` may be 1 or 1000: it is merged
    only with `1000`.
    """
    if (text := "".join(values)).isascii() and text.isdigit():
        return [value.lstrip("0") or value[:1] for value in values], []
    keys: list[str] = []
    grouped_indices, notes = [], []
    for value in values:
        if value.isascii() and value.isalnum():  # the common case, without a regular expression
            key = value.lower()
        elif _GROUPED_DIGITS_PATTERN.fullmatch(value):
            grouped_indices.append(len(keys))
            key = value
        else:
            key = normalize_name(value)
        keys.append((key.lstrip("0") or "0") if key.isdigit() else "" if key in _MISSING_WORDS else key)
    if grouped_indices:
        known_keys = set(keys)
        for index in grouped_indices:
            if (digits := re.sub(r"\D", "", keys[index])) in known_keys:
                keys[index] = digits
        notes.append(
            f"Patient IDs such as {values[grouped_indices[0]]!r} may have a thousands separator: "
            "each is its own patient, unless the same digits also occur without one"
        )
    spellings = dict(zip(keys[::-1], values[::-1], strict=True)) | {"": ""}
    return [key if key.isdigit() else spellings[key] for key in keys], notes

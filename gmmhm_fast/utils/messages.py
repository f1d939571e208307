"""Formatting of notes and error messages."""

import difflib
from collections.abc import Iterable, Sequence


def format_list(names: Sequence[str], limit: int = 5) -> str:
    """Join the first `limit` names and count the rest, as in `a, b and 3 more`."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`, as in `1,200 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the known name closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name, known_names, n=1)
    return f"; did you mean {matches[0]}?" if matches else ""

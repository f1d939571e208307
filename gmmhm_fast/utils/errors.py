"""Conversion of other libraries' exceptions to the errors that the commands print as one line."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_CAUSE_LENGTH = 500


@contextmanager
def convert_errors(prefix: str) -> Iterator[None]:
    """Raise `ValueError` with `prefix` for the many exception types that a library raises on a malformed file.

    An error of the environment, not of the file's content, passes unchanged.
    """
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise ValueError(f"{prefix}: {cause[:MAX_CAUSE_LENGTH]}") from error

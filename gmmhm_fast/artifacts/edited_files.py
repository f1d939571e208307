"""Protection of the files that a person has edited since gmmhm wrote them.

The hidden file `.NAME.digests` lists the digest of each version of NAME that gmmhm wrote, the latest last. Any other
content counts as edited, and so does a file without that list, such as one that version 0.1 wrote.
"""

import itertools
import logging
from pathlib import Path

from gmmhm_fast.utils.storage import compute_file_digest

_logger = logging.getLogger(__name__)  # without a handler, Python prints a warning on stderr


def may_be_edited(path: Path) -> bool:
    """Whether `path` is a non-empty file whose content gmmhm has no record of writing."""
    return path.is_file() and path.stat().st_size > 0 and _compute_digest(path) not in _read_digests(path)


def check_unedited(path: Path) -> None:
    """Raise `FileExistsError` if gmmhm wrote `path` and it has changed since. Call it before the work starts."""
    if _read_digests(path) and may_be_edited(path):
        raise FileExistsError(f"{path} was edited after gmmhm wrote it: rename or delete it, or pass another --out")


def log_kept_file(path: Path) -> None:
    _logger.warning("Kept %s, which may have been edited. Rename or delete it to have it written again", path)


def preserve_edits(path: Path, temporary_path: Path) -> None:
    """Prepare the replacement of `path` by `temporary_path`, in a block of `replace_atomically`.

    An edited `path` stays if the new content equals the version that was edited, and is otherwise renamed to
    NAME.backup-N.SUFFIX. Tensor files are exempt: no editor opens them, and they are large.
    """
    if path.suffix == ".safetensors":
        return
    digest = _compute_digest(temporary_path)
    is_latest = _read_digests(path)[-1:] == [digest]
    if may_be_edited(path) and _compute_digest(path) != digest:
        if is_latest:
            temporary_path.unlink()  # cancels the replacement
            log_kept_file(path)
            return
        backup_paths = (path.with_stem(f"{path.stem}.backup-{number}") for number in itertools.count(1))
        backup_path = path.rename(next(candidate for candidate in backup_paths if not candidate.exists()))
        _logger.warning("Renamed %s, which may have been edited, to %s", path, backup_path.name)
    if not is_latest:
        # Appended before the replacement, so that the list has the file's digest wherever the process is killed.
        with _get_digests_path(path).open("a", encoding="ascii") as file:
            file.write(f"{digest}\n")


def _get_digests_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.digests")


def _read_digests(path: Path) -> list[str]:
    digests_path = _get_digests_path(path)
    return digests_path.read_text("ascii", "replace").split() if digests_path.is_file() else []


def _compute_digest(path: Path) -> str:
    return f"{compute_file_digest(str(path)):016x}"

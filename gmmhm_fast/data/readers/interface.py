"""The protocol that a dataset reader implements, and the input that it receives."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

from gmmhm_fast.data.files import list_directory
from gmmhm_fast.data.manifest import Manifest
from gmmhm_fast.data.readers.columns import read_label_file
from gmmhm_fast.data.readers.discovery import read_directory
from gmmhm_fast.data.readers.names import is_metadata_name
from gmmhm_fast.data.readers.options import TableOptions
from gmmhm_fast.data.readers.table import Table

type LabelFileSelector = Callable[[Path, list[str]], list[Path]]  # (directory, its file names) -> label files


@dataclass(frozen=True, eq=False)
class DatasetSource:
    """The user's input, with the generic parsers. Their results are cached, so all readers share one parse.

    Attributes:
        path: The absolute path of an existing file or directory.
        options: The user's label file options.
    """

    path: Path
    options: TableOptions
    _tables: dict[Path, Table] = field(default_factory=dict, init=False, repr=False)
    _list_directory: Callable[[Path], tuple[list[str], list[str]]] = field(
        default_factory=lambda: cache(list_directory), init=False, repr=False
    )

    def find_label_files(self, select_label_files: LabelFileSelector) -> list[Path]:
        """Return `path` if it is a file, or else the first non-empty result of `select_label_files`.

        The search starts at `path` and descends while a directory has exactly one subdirectory, as archives add.
        Subdirectories with names such as `annotations` are also tried.
        """
        if not self.path.is_dir():
            return [self.path]
        directory = self.path
        while True:
            subdirectories, file_names = self._list_directory(directory)
            label_files = select_label_files(directory, file_names)
            for name in filter(is_metadata_name, subdirectories):
                label_files = label_files or select_label_files(
                    directory / name, self._list_directory(directory / name)[1]
                )
            if label_files or len(subdirectories) != 1 or (directory / subdirectories[0]).is_symlink():
                return label_files
            directory /= subdirectories[0]

    def match_label_files(self, pattern: re.Pattern[str]) -> list[Path]:
        """Return the result of `find_label_files` whose whole file names match `pattern`."""
        paths = self.find_label_files(lambda directory, names: [directory / n for n in names if pattern.fullmatch(n)])
        return [path for path in paths if pattern.fullmatch(path.name)]

    def read_table(self, path: Path) -> Table:
        """Parse a label file that has an image column, or raise ValueError."""
        if path not in self._tables:
            self._tables[path] = read_label_file(path, self.options)
        return self._tables[path]

    @cached_property
    def directory_manifest(self) -> Manifest:
        """The directory `path` read by its label files or as class directories. Raises ValueError if it has neither."""
        return read_directory(self.path, self.options)

    @property
    def root(self) -> Path | None:
        """`path` if it is a directory, which may then be searched for images."""
        return self.path if self.path.is_dir() else None


class DatasetReader(Protocol):
    """A reader of one dataset layout. A module with these two functions implements the protocol."""

    def matches_source(self, source: DatasetSource) -> bool:
        """Return whether `source` has this reader's layout."""

    def read_manifest(self, source: DatasetSource) -> Manifest:
        """Read a source that matches. Raise ValueError, with the file and the remedy, if it is malformed."""

import tarfile

import pytest

from tests.compatibility.support import ARCHIVE, use_workspace


@pytest.fixture(scope="session")
def extracted_directory(tmp_path_factory):
    """The archive's contents, which tests must not modify."""
    directory = tmp_path_factory.mktemp("version_1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def workspace(extracted_directory, tmp_path):
    """A working directory with a link to each top-level entry of the archive. Copy a run before modifying it."""
    for path in extracted_directory.iterdir():
        (tmp_path / path.name).symlink_to(path)
    with use_workspace(tmp_path):
        yield tmp_path

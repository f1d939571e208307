import os
import resource
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from gmmhm_fast.data import cache as cache_module
from gmmhm_fast.data import cache_file, find_images, parallel
from gmmhm_fast.data.cache import open_cache
from tests.data.support import make_pixels, write_class_directories


@pytest.fixture
def paths(tmp_path):
    return find_images([write_class_directories(tmp_path / "data", 20, "bmp")])


@pytest.fixture
def fill_cache(tmp_path):
    return lambda paths: open_cache("data", paths, 64, tmp_path / "cache")


@pytest.fixture
def decoded_paths(monkeypatch):
    calls, decode_image = [], cache_module.decode_image
    monkeypatch.setattr(
        cache_module, "decode_image", lambda path, max_side: calls.append(path) or decode_image(path, max_side)
    )
    return calls


def get_cached_pixels(cache):
    return [cache.get_image(entry).tobytes() for entry in cache.entries]


def read_file_pixels(paths):
    return [Image.open(path).tobytes() for path in paths]


def test_processes_fill_the_same_cache_as_threads(paths, tmp_path, monkeypatch, decoded_paths):
    paths = [*paths, str(tmp_path / "missing.png")]
    expected = open_cache("data", paths, 64, tmp_path / "threads")
    open_cache("other", paths[::3], 64, tmp_path / "processes")
    decoded_paths.clear()
    monkeypatch.setattr(cache_module, "MIN_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr(cache_module, "_BYTES_PER_TASK", 0)
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)
    actual = open_cache("data", paths, 64, tmp_path / "processes")
    assert not decoded_paths  # in this process
    assert actual.unreadable == expected.unreadable == {len(paths) - 1: "no such file"}
    assert get_cached_pixels(actual) == get_cached_pixels(expected)
    for name in set(cache_file.ENTRY_DTYPE.names) - {"offset"}:
        assert np.array_equal(actual.entries[name], expected.entries[name])


def test_open_cache_repeated_calls_decode_once_and_store_grayscale_as_one_channel(paths, fill_cache, decoded_paths):
    Image.fromarray(make_pixels(channels=3)).save(paths[0])
    assert fill_cache(paths).pixels.size == 22 * 48 * 64
    assert get_cached_pixels(fill_cache(paths[::-2])) == read_file_pixels(paths[::-2])
    assert get_cached_pixels(fill_cache(paths)) == read_file_pixels(paths)
    assert sorted(decoded_paths) == paths


def test_open_cache_replaced_file_is_decoded_again_and_open_mapping_is_unchanged(paths, fill_cache, decoded_paths):
    open_mapping, before, status = fill_cache(paths), read_file_pixels(paths), os.stat(paths[3])
    Image.fromarray(make_pixels(1)).save(paths[3])
    os.utime(paths[3], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert os.stat(paths[3]).st_size == status.st_size
    assert get_cached_pixels(fill_cache(paths)) == read_file_pixels(paths) != before
    assert decoded_paths[20:] == [paths[3]]
    assert get_cached_pixels(open_mapping) == before


def test_open_cache_local_copies_share_one_file_and_are_hashed_once(paths, fill_cache, tmp_path, monkeypatch):
    def get_file_identities():
        return [(file.name, file.stat().st_ino) for file in (tmp_path / "cache").glob("*.pixels")]

    copied_paths = find_images([shutil.copytree(tmp_path / "data", tmp_path / "copy")])
    fill_cache(paths)
    identities = get_file_identities()
    monkeypatch.delattr(cache_module, "decode_image")
    fill_cache(copied_paths)
    open_cache("another name", copied_paths, 64, tmp_path / "cache")
    monkeypatch.delattr(cache_module, "compute_file_digest")
    for node_paths in paths, copied_paths:
        assert get_cached_pixels(fill_cache(node_paths)) == read_file_pixels(paths)
    assert len(identities) == 1
    assert get_file_identities() == identities


def test_open_cache_deletes_superseded_or_expired_file_only_if_unmapped(paths, fill_cache, tmp_path):
    def list_files():
        return {(file, file.stat().st_ino) for file in (tmp_path / "cache").glob("*.pixels")}

    open_mapping = fill_cache(paths[:17])
    ((mapped_path, _),) = mapped_files = list_files()
    os.utime(mapped_path, (0, 0))
    fill_cache(paths[:18])
    fill_cache(paths[:19])
    assert len(list_files()) == 2
    assert mapped_files < list_files()
    del open_mapping
    fill_cache(paths)
    assert len(list_files()) == 1


def test_open_cache_concurrent_calls_decode_once(paths, fill_cache, decoded_paths):
    with ThreadPoolExecutor(4) as executor:
        assert all(
            get_cached_pixels(cache) == read_file_pixels(paths) for cache in executor.map(fill_cache, [paths] * 4)
        )
    assert len(decoded_paths) == 20


def test_open_cache_disk_full_keeps_previous_cache_and_no_temporary_file(paths, fill_cache, tmp_path, decoded_paths):
    fill_cache(paths[:2])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write the image cache.*GMMHM_CACHE"):
            fill_cache(paths)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "cache").glob("*.partial"))
    decoded_paths.clear()
    assert get_cached_pixels(fill_cache(paths)) == read_file_pixels(paths)
    assert len(decoded_paths) == 18


@pytest.mark.parametrize("corruption", ["emptied", "truncated", "version mismatch"])
def test_open_cache_invalid_file_is_rebuilt(paths, fill_cache, tmp_path, decoded_paths, monkeypatch, corruption):
    fill_cache(paths)
    (file,) = (tmp_path / "cache").glob("*.pixels")
    if corruption == "version mismatch":
        monkeypatch.setattr(cache_file, "FORMAT_VERSION", 0)
    else:
        os.truncate(file, 0 if corruption == "emptied" else 30_000)
    assert get_cached_pixels(fill_cache(paths)) == read_file_pixels(paths)
    assert len(decoded_paths) == 40


def test_open_cache_decoding_failure_is_not_stored(paths, fill_cache, decoded_paths):
    os.truncate(paths[1], 0)
    assert fill_cache(paths).unreadable == fill_cache(paths).unreadable == {1: "the file is empty"}
    assert decoded_paths[20:] == [paths[1]]


def test_open_cache_leaves_dataset_unmodified_and_writes_private_file(paths, fill_cache, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}
    fill_cache(paths)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}
    assert [file.stat().st_mode & 0o077 for file in (tmp_path / "cache").glob("*.pixels")] == [0]


def test_open_cache_prunes_only_its_own_expired_files(paths, fill_cache, tmp_path, decoded_paths):
    def set_age(files, days):
        for file in files:
            os.utime(file, (time.time() - days * 24 * 3600,) * 2)

    directory = tmp_path / "cache"
    fill_cache(paths)
    open_cache("old", paths[:1], 8, directory)
    for name in ("0123456789abcdef.features", "0123456789abcdef-9.partial", "notes.txt", "mine.features"):
        (directory / name).touch()
    (directory / ".0123456789abcdef-9.pixels.partial").mkdir()
    (directory / ".0123456789abcdef-9.pixels.partial/0123456789abcdef-9.pixels").touch()
    set_age(directory.iterdir(), cache_file.RETENTION_DAYS + 1)
    open_cache("recent", paths[:1], 16, tmp_path)
    set_age([file.rename(directory / file.name) for file in tmp_path.glob("*.pixels")], cache_file.RETENTION_DAYS - 1)
    decoded_paths.clear()
    assert get_cached_pixels(fill_cache(paths)) == read_file_pixels(paths)
    assert not decoded_paths
    (index_path,) = directory.glob("*.digests")
    remaining_files = set(directory.iterdir()) - {index_path, *directory.glob("*.lock")}
    remaining_names = {file.name.rpartition("-")[2] for file in remaining_files}
    assert remaining_names == {"64.pixels", "16.pixels", "notes.txt", "mine.features"}


def test_open_cache_peak_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "get_cpu_count", lambda: 1)
    Image.fromarray(np.zeros((256, 256), np.uint8)).save(tmp_path / "a.png")
    tracemalloc.start()
    cache = open_cache("data", [str(tmp_path / "a.png")] * 400, 256, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cache.pixels.size / 5

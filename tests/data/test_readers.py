"""The reader registry as an extension point."""

import importlib

import pytest

from gmmhm_fast.data import Preprocessing, open_dataset, read_manifest, readers
from gmmhm_fast.data.readers import interface
from tests.data.support import get_labels, write_class_directories, write_images

JSON_READER_SOURCE = """
import json

import numpy as np

from gmmhm_fast.data import Manifest
from gmmhm_fast.utils.arrays import factorize, to_string_array


def find_label_files(source):
    paths = source.find_label_files(lambda directory, file_names: [*directory.glob("labels.json")])
    return [path for path in paths if path.suffix == ".json"]


def matches_source(source):
    return bool(find_label_files(source))


def read_manifest(source):
    (path,) = find_label_files(source)
    labels = json.loads(path.read_bytes())
    targets, classes = factorize(to_string_array(labels.values()))
    return Manifest(
        source=path,
        layout="json",
        classes=tuple(classes),
        images=to_string_array(labels),
        paths=to_string_array(str(path.parent / image) for image in labels),
        targets=targets,
        splits=np.full(len(labels), "train"),
        patients=np.full(len(labels), "", object),
    )
"""


@pytest.fixture
def register_json_reader(tmp_path, monkeypatch):
    (tmp_path / "json_reader.py").write_text(JSON_READER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: monkeypatch.setattr(readers, "READERS", [importlib.import_module("json_reader"), *readers.READERS])


@pytest.mark.parametrize("relative_path", ["archive", "archive/labels.json"])
def test_read_manifest_registered_reader_reads_new_layout(tmp_path, register_json_reader, relative_path):
    root = write_images(tmp_path / "data/archive", ["1.png", "2.png", "3.png"])
    (root / "labels.json").write_text('{"1.png": "cat", "2.png": "dog", "3.png": "cat"}')
    with pytest.raises(ValueError, match=r"no class directories|no header"):
        read_manifest(tmp_path / "data" / relative_path)

    register_json_reader()
    manifest = read_manifest(tmp_path / "data" / relative_path)
    assert (manifest.layout, get_labels(manifest)) == ("json", {"1.png": "cat", "2.png": "dog", "3.png": "cat"})
    assert read_manifest(root.parent).source == root / "labels.json"
    (batch,) = open_dataset(manifest, Preprocessing(8), val_fraction=0).loader(manifest.rows("train"), 3).epoch()
    assert batch.images.shape == (3, 3, 8, 8)
    assert manifest.targets[batch.indices].tolist() == [0, 1, 0]


def test_read_manifest_registered_reader_leaves_other_layouts_unchanged(tmp_path, register_json_reader):
    register_json_reader()
    root = write_class_directories(tmp_path / "data", 2)
    (root / "labels.csv").write_text("image,label\na/000.png,cat\n")
    assert [read_manifest(path).layout for path in (root, root / "labels.csv")] == ["directories", "csv"]


@pytest.mark.parametrize(("parser", "relative_path"), [("read_directory", ""), ("read_label_file", "a.csv")])
def test_read_manifest_several_readers_parse_source_once(tmp_path, monkeypatch, parser, relative_path):
    write_class_directories(tmp_path, 2).joinpath("a.csv").write_text("image,label\na/000.png,cat\n")
    calls, parse = [], getattr(interface, parser)
    monkeypatch.setattr(interface, parser, lambda *arguments: calls.append(arguments) or parse(*arguments))
    read_manifest(tmp_path / relative_path)
    assert len(calls) == 1

"""Reading feature files, and matching their rows to images."""

import numpy as np
import pandas as pd
import pytest

from gmmhm_fast.data import read_manifest
from gmmhm_fast.models.feature_files import read_feature_table, select_ordered_manifest

NAMES = ["a/é.png", "a/1.png", "b/1.png"]
VALUES = np.arange(36, dtype=np.float32).reshape(3, 12)


def select_features(path, names=NAMES, manifest=None):
    paths = [str(path.parent / "scans" / name) for name in names]
    return read_feature_table(path, manifest).select_features(names, paths).numpy()


def write_parquet(directory, columns):
    pytest.importorskip("pyarrow")
    pd.DataFrame(columns).to_parquet(directory / "features.parquet")
    return directory / "features.parquet"


@pytest.mark.parametrize("spelling", ["{}", "./{}", "scans/{}", "{root}/scans/{}", "windows", "decomposed", "bytes"])
def test_npz_rows_are_matched_by_name_or_path(tmp_path, spelling):
    keys = {
        "windows": [name.replace("/", "\\") for name in NAMES],
        "decomposed": [name.replace("é", "e\u0301") for name in NAMES],
        "bytes": [name.encode() for name in NAMES],
    }.get(spelling) or [spelling.format(name, root=tmp_path) for name in NAMES]
    np.savez(tmp_path / "f.npz", x=VALUES[::-1].astype(">f8"), names=keys[::-1], labels=[0, 1, 1])
    np.testing.assert_array_equal(select_features(tmp_path / "f.npz"), VALUES)
    np.testing.assert_array_equal(select_features(tmp_path / "f.npz", NAMES[1:]), VALUES[1:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": NAMES[:2]}, "2 image names for 3 rows"),
        ({"images": [*NAMES[:2], "1.png"]}, r"no features for 1 image \(b/1.png\)"),
        ({"images": [*NAMES[:2], "./a/1.png"]}, "more than one row for './a/1.png'"),
        ({"images": [*NAMES[:2], "scans/a/1.png"]}, "more than one row for a/1.png"),
        ({"images": np.array(NAMES, object)}, "never unpickled"),
        ({"images": [2, 0, 1]}, "expected one string array of image names"),
        ({"embeddings": VALUES}, "expected one 2-D array of features"),
        ({"features": VALUES.astype(complex)}, "expected real numbers"),
        ({"features": np.where(VALUES == 13, np.nan, VALUES)}, r"NaN.* 1 image \(a/1.png\)"),
        ({"features": VALUES.astype(float) * 1e300}, "infinite"),
    ],
)
def test_ambiguous_or_invalid_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **{"features": VALUES, "images": NAMES} | arrays)
    with pytest.raises(ValueError, match=message):
        select_features(tmp_path / "f.npz")


def test_key_that_means_two_images_is_rejected(tmp_path):
    np.savez(tmp_path / "f.npz", features=VALUES[:1], images=["scans/1.png"])
    with pytest.raises(ValueError, match=r"may mean 1\.png or scans/1\.png"):
        select_features(tmp_path / "f.npz", ["1.png", "scans/1.png"])


@pytest.mark.parametrize("name", ["f.npy", "f.npz", "f.safetensors", "f.pkl"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 truncated"])
def test_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        read_feature_table(tmp_path / name, None)


def test_unnamed_rows_need_one_label_file_of_equal_length(data, tmp_path):
    images = [str(data / f"train/{name}.png") for name in ("red/2", "blue/0", "green/1")]
    pd.DataFrame({"image": images, "label": ["y", "x", "y"]}).to_csv(tmp_path / "labels.csv", index=False)
    path = tmp_path / "f.npy"
    manifest = select_ordered_manifest(read_manifest(tmp_path / "labels.csv"), tmp_path / "labels.csv")
    np.save(path, VALUES)
    np.testing.assert_array_equal(select_features(path, images, manifest), VALUES)
    np.save(path, np.ones((54, 2)))
    with pytest.raises(ValueError, match=r"54 rows without image names, and .* lists 3 images"):
        read_feature_table(path, manifest)
    for unordered in (select_ordered_manifest(read_manifest(data), data), select_ordered_manifest(manifest, tmp_path)):
        with pytest.raises(ValueError, match=r"has no image names.*np\.savez"):
            read_feature_table(path, unordered)


def test_parquet_reads_lists_or_numbered_columns_and_never_labels(tmp_path):
    numbered = dict(sorted((f"f{index}", column) for index, column in enumerate(VALUES.T)))
    for columns in ({"vector": list(VALUES)}, numbered):
        path = write_parquet(tmp_path, {"image": pd.Categorical(NAMES), "split": "train", "label": 1.0, **columns})
        np.testing.assert_array_equal(select_features(path), VALUES)
        assert read_feature_table(path, None).notes == ("Ignored the columns label, split of features.parquet",)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"vector": [[1.0], [1.0, 2.0], None]}, "from 0 to 2 values"),
        ({"vector": [[1.0], [None], [3.0]]}, "NaN"),
        ({"area": 1.0, "label": 0}, "are ambiguous"),
        ({"f0": 1.0, "reader_1": 0}, "are ambiguous"),
        ({"f0": 1.0, "path": NAMES}, "expected one string column"),
        ({"f0": 1.0, "image": [None, *NAMES[1:]]}, "without an image name"),
    ],
)
def test_ambiguous_or_invalid_parquet_is_rejected(tmp_path, columns, message):
    path = write_parquet(tmp_path, {"image": NAMES} | columns)
    with pytest.raises(ValueError, match=message):
        select_features(path)

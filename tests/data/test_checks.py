"""The checks before training, `gmmhm check`, and the validation split."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gmmhm_fast.cli import main
from gmmhm_fast.data import Manifest, Preprocessing, open_dataset, read_manifest
from gmmhm_fast.data.holdout import ensure_validation_split
from gmmhm_fast.utils.arrays import to_string_array
from tests.data.support import write_images


@pytest.fixture
def label_file(tmp_path):
    write_images(tmp_path, ["a.jpg", "b.jpg", "c.jpg", "partial.jpg"])
    shutil.copy(tmp_path / "a.jpg", tmp_path / "leak.jpg")
    shutil.copy(tmp_path / "b.jpg", tmp_path / "copy.jpg")
    (tmp_path / "partial.jpg").write_bytes((tmp_path / "partial.jpg").read_bytes()[:500])
    (tmp_path / "empty.jpg").touch()
    rows = "a,x,test b,x,train c,y,train partial,x,train empty,x,train missing,y,test leak,x,train copy,y,train"
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,split,patient", *rows.split(), ""]))
    return tmp_path / "labels.csv"


def run_check_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["check", *map(str, arguments)])
    return exit_info.value.code, " ".join(capsys.readouterr().out.split())


def test_open_dataset_bad_files_are_all_named_in_one_error(label_file):
    expected = (
        r"3 unreadable files: partial \(.*truncated.*empty \(.*missing \(no such file\); 1 image in more than one"
    )
    with pytest.raises(ValueError, match=expected):
        open_dataset(read_manifest(label_file), Preprocessing(16))


def test_open_dataset_skip_bad_images_drops_them_and_keeps_test_copy(label_file):
    manifest = open_dataset(read_manifest(label_file), Preprocessing(16), val_fraction=0, skip_bad_images=True).manifest
    assert list(manifest.images) == ["a", "b", "c", "copy"]
    assert all(name in " ".join(manifest.notes) for name in ("partial", "empty", "missing", "leak"))


def test_open_dataset_leaked_patient_raises_despite_skip_bad_images(label_file):
    label_file.write_text("image,label,split,patient\na,x,train,7\nb,x,test,007\nc,y,test,8\n")
    with pytest.raises(ValueError, match=r"1 patient in more than one split: 7 \(train and test\)"):
        open_dataset(read_manifest(label_file), Preprocessing(16), skip_bad_images=True)


def test_check_command_invalid_dataset_reports_all_defects(label_file, capsys):
    label_file.write_text(
        label_file.read_text().replace("a,x,test", "a,x,test,[red]p").replace("c,y,train", "c,y,train,[red]p")
    )
    status, output = run_check_command(capsys, label_file)
    assert status == 1
    assert "class train test x 4 1 y 2 1 all images 6 2 patients 1 1" in output
    for line in ("3 unreadable files", "a (test) = leak (train)", "different labels b (train) = copy", "[red]p (test"):
        assert line in output


def test_check_command_valid_dataset_exits_with_zero(label_file, capsys):
    label_file.write_text("scan,m,n,o\na,1,0,1\nb,1,1,1\n")
    status, output = run_check_command(capsys, label_file, "--image-column", "scan", "--finding-columns", "m, n")
    assert status == 0
    assert output.endswith("finding train m 2 n 1 all images 2 No problems found.")


def split_manifest(targets, splits=None, patients=None, digests=None, seed=0):
    image_count, names = len(targets), to_string_array(map(str, range(len(targets))))
    manifest = Manifest(
        source=Path("data"),
        layout="csv",
        classes=tuple("abc"),
        images=names,
        paths=names,
        targets=np.asarray(targets),
        splits=np.array(splits or ["train"] * image_count),
        patients=to_string_array([""] * image_count if patients is None else map(str, patients)),
    )
    return ensure_validation_split(manifest, np.arange(image_count) if digests is None else digests, 0.1, seed)


def test_validation_split_is_stratified_and_seeded():
    targets, splits = [0] * 500 + [1] * 20 + [2] + [1] * 9, ["train"] * 521 + ["test"] * 9
    first, repeated, reseeded = (split_manifest(targets, splits, seed=seed) for seed in (0, 0, 1))
    assert first.count_classes(first.rows("val")).tolist() == [50, 2, 0]
    assert first.rows("test").tolist() == list(range(521, 530))
    assert list(first.splits) == list(repeated.splits) != list(reseeded.splits)


@pytest.mark.parametrize("seed", range(5))
def test_validation_split_keeps_groups_intact_and_stratifies_rare_finding(seed):
    generator = np.random.default_rng(seed)
    targets = (generator.random((1000, 3)) < [0.5, 0.2, 0.02]).astype(np.int8)
    patients, digests = generator.integers(400, size=1000), generator.integers(10_000, size=1000)
    manifest = split_manifest(targets, patients=patients, digests=digests, seed=seed)
    train, val = manifest.rows("train"), manifest.rows("val")
    assert not set(patients[train]) & set(patients[val])
    assert not set(digests[train]) & set(digests[val])
    assert 85 <= len(val) <= 115
    assert 0 < manifest.count_classes(val)[2] < manifest.count_classes(train)[2]


def test_validation_split_is_kept_if_usable_and_otherwise_replaced():
    targets = [0, 1, 2] * 100
    assert split_manifest(targets, ["val"] * 30 + ["train"] * 270).rows("val").tolist() == list(range(30))
    for splits in (["val"] * 3 + ["train"] * 297, ["val", "val", "train"] * 15 + ["train"] * 255):
        manifest = split_manifest(targets, splits)
        assert manifest.count_classes(manifest.rows("val")).tolist() == [10, 10, 10]
        assert "merged into training" in manifest.notes[0]


def test_validation_split_single_patient_raises():
    with pytest.raises(ValueError, match="too few patients"):
        split_manifest([0, 1] * 10, patients=[1] * 20)

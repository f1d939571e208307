import shutil

import numpy as np
import pytest

from gmmhm_fast.data import SPLITS, find_images, read_manifest
from tests.data.support import get_labels, write_images

KAGGLE_FILES = {
    "train/NORMAL/NORMAL2-IM-0001-0001.jpeg": ("normal", "normal/normal2-im-0001"),
    "train/PNEUMONIA/person1_bacteria_1.jpeg": ("bacterial", "bacterial/person1"),
    "val/PNEUMONIA/VIRUS-77-0002.jpeg": ("viral", "viral/virus-77"),
    "test/PNEUMONIA/person1_virus_6.jpeg": ("viral", "viral/person1"),
}
NIH_HEADER = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Sex,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],\r\n"
)
CHEXPERT_HEADER = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Fracture,Remarks\n"


def test_class_directories_list_each_image_once_and_note_ignored_files(tmp_path):
    write_images(tmp_path, ["cat/1.JPG", "cat/deep/2.png", "dog/3", "preview.png", "__MACOSX/cat/1.JPG"])
    for ignored_name in (".DS_Store", "cat/._1.JPG", "cat/Thumbs.db", "dog/notes.txt"):
        (tmp_path / ignored_name).write_text("junk")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    manifest = read_manifest(tmp_path)
    assert get_labels(manifest) == {"cat/1.JPG": "cat", "cat/deep/2.png": "cat", "dog/3": "dog"}
    assert [note.rpartition(": ")[2] for note in manifest.notes] == ["preview.png", "dog/notes.txt"]
    assert len(find_images([tmp_path, tmp_path / "dog/3"])) == 4


def test_class_directories_class_named_train_is_not_a_split(tmp_path):
    assert read_manifest(write_images(tmp_path, ["train/1.png", "bus/2.png"])).classes == ("bus", "train")


def test_split_directories_inside_archive_directory_are_read(tmp_path):
    manifest = read_manifest(write_images(tmp_path, ["x/Training/Cat/1.png", "x/valid/cat/2.png", "x/test/3.png"]))
    assert (manifest.classes, list(manifest.splits)) == (("Cat",), ["train", "val"])
    assert "x/test/3.png" in manifest.notes[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "contains no images"),
        (["1.png"], "no class directories"),
        (["train/1.png", "test/2.png"], "no class directories"),
    ],
)
def test_directory_without_classes_raises(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        read_manifest(write_images(tmp_path, names))


def test_directory_with_label_file_error_names_file(tmp_path):
    write_images(tmp_path, ["images/1.png"]).joinpath("labels.csv").touch()
    with pytest.raises(ValueError, match=r"pass its label file.*labels\.csv"):
        read_manifest(tmp_path)


@pytest.mark.parametrize("relative_path", ["", "chest_xray"])
def test_chestxray2017_kaggle_layout_is_read(tmp_path, relative_path):
    root = write_images(tmp_path / "chest_xray", KAGGLE_FILES)
    write_images(root / "chest_xray", KAGGLE_FILES)
    write_images(root / "__MACOSX/chest_xray", KAGGLE_FILES)
    manifest = read_manifest(tmp_path / relative_path)
    actual = zip(manifest.paths, get_labels(manifest).values(), manifest.patients, strict=True)
    assert {path: (label, patient) for path, label, patient in actual} == {
        str(root / name): expected for name, expected in KAGGLE_FILES.items()
    }
    assert manifest.layout == "chestxray2017"
    write_images(root, ["train/PNEUMONIA/other.jpeg"])
    with pytest.raises(ValueError, match=r"other\.jpeg"):
        read_manifest(root)


@pytest.fixture
def nih_directory(tmp_path):
    write_images(tmp_path, ["images_001/images/1_0.png", "images_002/images/2_0.jpg"])
    rows = "1_0.png,Effusion|Mass,0,00000001,58,M,PA,2,2,1,1\r\n2_0.png,No Finding,0,2,5,F,PA,2,2,1,1\r\n"
    (tmp_path / "Data_Entry_2017.csv").write_bytes((NIH_HEADER + rows).encode())
    (tmp_path / "train_val_list.txt").write_text("1_0.png\n")
    (tmp_path / "test_list.txt").write_text("2_0.png")
    return tmp_path


@pytest.mark.parametrize("relative_path", ["", "Data_Entry_2017.csv"])
def test_chestxray14_official_layout_is_read(nih_directory, relative_path):
    manifest = read_manifest(nih_directory / relative_path)
    assert get_labels(manifest) == {"1_0.png": ["Effusion", "Mass"], "2_0.png": []}
    assert (list(manifest.splits), list(manifest.patients)) == (["train", "test"], ["1", "2"])
    assert manifest.paths[1] == str(nih_directory / "images_002/images/2_0.jpg")


@pytest.mark.parametrize(("names", "message"), [("1_0.png\n2_0.png", "1 image in both"), ("", "1 image in neither")])
def test_chestxray14_split_lists_not_a_partition_raises(nih_directory, names, message):
    (nih_directory / "test_list.txt").write_text(names)
    with pytest.raises(ValueError, match=message):
        read_manifest(nih_directory)


def test_chexpert_renamed_root_directory_is_read(tmp_path):
    names = {
        "train": "train/patient00001/study1/view1_frontal.jpg",
        "valid": "valid/patient64541/study1/view1_frontal.jpg",
    }
    root = write_images(tmp_path / "data", names.values())
    for (split, name), finding_cells in zip(names.items(), [",-1.0,", "1.0,0.0,0.0,seen"], strict=True):
        (root / f"{split}.csv").write_text(
            f"{CHEXPERT_HEADER}CheXpert-v1.0-small/{name},Male,1,Frontal,AP,{finding_cells}\n"
        )
    manifest = read_manifest(tmp_path)
    assert manifest.classes == ("No Finding", "Edema", "Fracture")
    assert manifest.targets.tolist() == [[0, -1, 0], [1, 0, 0]]
    assert list(manifest.paths) == [str(root / name) for name in names.values()]
    assert (list(manifest.splits), list(manifest.patients)) == (["train", "val"], ["patient00001", "patient64541"])


def test_public_datasets_have_expected_counts(shared):
    kermany = read_manifest(shared / "data/chestxray2017")
    counts = [kermany.count_classes(kermany.rows(split)).tolist() for split in SPLITS]
    assert counts == [[2530, 1341, 1345], [8, 8, 0], [242, 234, 148]]
    subset = read_manifest(shared / "data/chestxray14-subset")
    assert (len(subset.rows("train")), len(subset.rows("test")), len(subset.classes)) == (2187, 1221, 14)


def test_chestxray14_label_file_variants_agree(shared, tmp_path):
    directory = shared / "formats/nih-labels"
    full_manifest = read_manifest(directory / "Data_Entry_2017_v2020.csv.gz")
    assert (len(full_manifest), len(set(full_manifest.patients)), int((full_manifest.targets.sum(1) == 0).sum())) == (
        112_120,
        30_805,
        60_361,
    )
    for name in ("Data_Entry_2017_head.csv", "sample_labels_head.csv"):
        head = read_manifest(shutil.copy(directory / name, tmp_path))
        matching_rows = full_manifest.select_rows(
            np.flatnonzero([image in set(head.images) for image in full_manifest.images[:5000]])
        )
        assert get_labels(matching_rows) == get_labels(head)
        assert sorted(matching_rows.patients) == sorted(head.patients)

import csv
import gzip
import os

import pytest

from gmmhm_fast.data import TableOptions, escape_formula, read_manifest
from gmmhm_fast.data.readers import table
from tests.data.support import get_labels, write_images

CANONICAL_CSV = "image,label,split,patient\na.png,Normal,train,1\nb.png,Viral,val,2\nc.png,Normal,test,3\n"
CSV_VARIANTS = {
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "title": "Labels of each image, May\n,,,\n" + CANONICAL_CSV,
    "separator line": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n, ,,\n"),
    "empty columns": CANONICAL_CSV.replace("\n", ",,\n"),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "letter case": CANONICAL_CSV.replace("image,label", "Image,LABEL").replace("Normal,test", "normal ,Test"),
    "other names": CANONICAL_CSV.replace("image,label,split,patient", "File Name,class,usage,PatientID"),
    "full stop": CANONICAL_CSV.replace("Normal,test", "Ｎormal.,test"),
    "header twice": CANONICAL_CSV + CANONICAL_CSV,
    "numbers": CANONICAL_CSV.replace(",1\n", ",001\n").replace(",2\n", ",2.0\n"),
}


@pytest.fixture
def read_csv_text(tmp_path):
    def read_csv_text(text, **options):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_manifest(tmp_path / "labels.csv", TableOptions(**options))

    return read_csv_text


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_label_file_formatting_variants_give_same_manifest(read_csv_text, variant):
    manifest = read_csv_text(CSV_VARIANTS[variant])
    assert get_labels(manifest) == {"a.png": "Normal", "b.png": "Viral", "c.png": "Normal"}
    assert list(manifest.splits) == ["train", "val", "test"]
    assert list(manifest.patients) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("a.png,cat\nb.png,dog\n", "no header"),
        ("image,label\n", "no rows"),
        ("image,label\na.png,cat\n\nb.png,\n", "line 4: the 'label' cell is empty"),
        ("image,label\n,cat\n", "line 2: the image cell is empty"),
        ("image,label\na.png,cat,dog\n", "line 2.*3 cells for 2 columns"),
        ('image,label\na.png,"cat\nb.png,dog\n', "line 2: not a CSV row"),
        ("image,label,split\na.png,cat,holdout\n", "line 2: the split is 'holdout'"),
        ("image,label,Label\na.png,cat,dog\n", "two columns named"),
        ("image,label\na.png,cat\nb.png,dog\n./a.png,dog\n", "lines 2 and 4.*different labels"),
        ("image,label,split\na.png,cat,train\na.png,cat,test\n", "lines 2 and 3.*different splits"),
        ("image,label\na.png,A\nb.png,a\n", "one class or two"),
        ("image,mass\na.png,1\nb.png,0\nc.png,l\n", "line 4: 'mass' is 'l'"),
        ("image,kind\na.png,cat\n", r"--label-column \(it has image, kind"),
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_label_file_invalid_content_error_names_line(read_csv_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_csv_text(text)


def test_label_file_pipe_separated_labels_are_multilabel(read_csv_text):
    manifest = read_csv_text("image,label\na,Effusion|Mass\nb,No Finding\nc, mass | Mass\nd,\n")
    assert get_labels(manifest) == {"a": ["Effusion", "Mass"], "b": [], "c": ["Mass"], "d": []}


@pytest.mark.parametrize(("uncertain", "value"), [("mask", -1), ("positive", 1), ("negative", 0)])
def test_label_file_finding_columns_apply_uncertain_option(read_csv_text, uncertain, value):
    manifest = read_csv_text("image;age;Mass;Edema\na;61;1,0;\nb;1;-1e+00;TRUE\nc;35;0;no\n", uncertain=uncertain)
    assert manifest.classes == ("Mass", "Edema")
    assert manifest.targets.tolist() == [[1, 0], [value, 1], [0, 0]]
    assert "age" in manifest.notes[0]


def test_label_file_column_options_override_detection(read_csv_text):
    text = "scan,label,dx,fold,who,x,y\na,1,cat,test,p,1,0\n"
    names = {"image_column": "scan", "split_column": "fold", "patient_column": "who"}
    manifest = read_csv_text(text, label_column="DX", **names)
    assert (get_labels(manifest), manifest.splits[0], manifest.patients[0]) == ({"a": "cat"}, "test", "p")
    assert read_csv_text(text, finding_columns=("y", "x"), **names).targets.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="no column 'z'; it has scan, label"):
        read_csv_text(text, label_column="z", **names)


def test_label_file_class_names_stay_strings_in_natural_order(read_csv_text):
    assert read_csv_text("image,label\na,NA\nb,None\nc,10\nd,9\ne,9.0\n").classes == ("9", "10", "NA", "None")


def test_escape_formula_round_trips_through_label_file(tmp_path):
    names = ["=1+1", "-2", "@a", "'=b", "<script>", "'tis"]
    with open(tmp_path / "out.csv", "w", newline="") as file:
        csv.writer(file).writerows([["image", "label"], *([escape_formula(name)] * 2 for name in names)])
    assert not any(escape_formula(name)[0] in "=-@" for name in names)
    assert get_labels(read_manifest(tmp_path / "out.csv")) == {name: name for name in names}


def test_label_file_image_id_resolves_to_unique_file(read_csv_text, tmp_path):
    files = ["x/00017.png", "x/17.png", "b.jpg", "y/C.PNG", "y/1.2.3.png", "d.png", "d.jpg", "y/e.png", "y/f.png"]
    write_images(tmp_path, files)
    ids = ["00017", "17", "b.png", "y\\c.png", "1.2.3", "d.png", "d.jpg", tmp_path / "y/e.png", f"{tmp_path.name}/y/f"]
    manifest = read_csv_text("image,label\n" + "".join(f"{name},cat\n" for name in ids))
    assert list(manifest.paths) == [str(tmp_path / name) for name in files]
    assert manifest.images[0] == "00017"
    with pytest.raises(ValueError, match="line 2: 'd' matches 2 files"):
        read_csv_text("image,label\nd,cat\n")


def test_label_file_image_id_ignores_sidecar_file(read_csv_text, tmp_path):
    write_images(tmp_path, ["a.png"]).joinpath("a.json").write_text("{}")
    assert read_csv_text("image,label\na,cat\n").paths[0] == str(tmp_path / "a.png")


def test_label_file_size_limit_applies_to_plain_and_gzip(tmp_path, monkeypatch):
    (tmp_path / "big.csv").touch()
    os.truncate(tmp_path / "big.csv", table.MAX_LABEL_BYTES + 1)
    with pytest.raises(ValueError, match="limit for a label file, 512 MiB"):
        read_manifest(tmp_path / "big.csv")
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(CANONICAL_CSV.encode() + b"\n" * 1000))
    assert len(read_manifest(tmp_path / "labels.csv.gz")) == 3
    monkeypatch.setattr(table, "MAX_LABEL_BYTES", 1000)
    with pytest.raises(ValueError, match="limit for a label file"):
        read_manifest(tmp_path / "labels.csv.gz")


def test_with_classes_reindexes_targets_for_model(read_csv_text):
    single_label, multilabel = (
        read_csv_text("image,label\na,mass\nb,No Finding\n"),
        read_csv_text("image,Mass,Edema\na,1,-1\n"),
    )
    assert single_label.with_classes(["no finding", "x", "Mass"]).targets.tolist() == [2, 0]
    assert single_label.with_classes(["Edema", "Mass"], multilabel=True).targets.tolist() == [[-1, 1], [-1, 0]]
    assert multilabel.with_classes(["Edema", "Mass"]).targets.tolist() == [[-1, 1]]
    with pytest.raises(ValueError, match="has No Finding, but the model's classes are Edema, Mass"):
        single_label.with_classes(["Edema", "Mass"])
    with pytest.raises(ValueError, match="is multi-label"):
        multilabel.with_classes(["Edema", "Mass"], multilabel=False)

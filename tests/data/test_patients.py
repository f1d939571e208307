"""Patients from DICOM headers."""

import numpy as np
import pytest

from gmmhm_fast.data import Preprocessing, check_dataset, open_dataset, read_manifest
from tests.data.support import make_texture
from tests.data.test_checks import run_check_command
from tests.data.test_dicom import write_dicom


def write_dataset(directory, patient_ids, test_count=0, **tag_lists):
    """Write one DICOM file for each ID, the last `test_count` of them in the test split."""
    for index, patient_id in enumerate(patient_ids):
        path = directory / ("train" if index < len(patient_ids) - test_count else "test") / "a" / f"{index:02}.dcm"
        path.parent.mkdir(parents=True, exist_ok=True)
        tags = {keyword: values[index] for keyword, values in tag_lists.items()}
        write_dicom(path, np.asarray(make_texture(index).convert("L"), np.uint16), PatientID=patient_id, **tags)
    return directory


def test_check_command_dicom_patient_in_two_splits_names_files_and_not_id(tmp_path, capsys):
    write_dataset(tmp_path, ["SECRET-1", "SECRET-2", "SECRET-3", " SECRET-1"], test_count=2)
    status, output = run_check_command(capsys, tmp_path)
    assert status == 1
    assert all(text in output for text in ("1 patient in more", "train/a/00.dcm (train)", "test/a/03.dcm (test)"))
    with pytest.raises(ValueError, match="--no-dicom-patients") as caught:
        open_dataset(read_manifest(tmp_path), Preprocessing(8), skip_bad_images=True)
    assert "SECRET" not in output + str(caught.value)
    assert run_check_command(capsys, tmp_path, "--no-dicom-patients")[0] == 0


@pytest.mark.parametrize(
    ("patient_ids", "tags", "leak_count"),
    [
        (["", "1", "2", ""], {}, 0),
        (["Anonymized", "000", "1", "2", "000", "Anonymized"], {}, 0),
        (["SITE"] * 4, {}, 0),
        (["1", "2", *["SITE"] * 22], {}, 0),
        (["1", "2", *["CT"] * 22], {"StudyInstanceUID": ["1.2"] * 24}, 1),
        (["1", "2", "1", "2"], {"IssuerOfPatientID": ["A", "A", "B", "B"]}, 0),
        (["1", "2", "1", "2"], {"IssuerOfPatientID": ["A", "A", "A", ""]}, 2),
    ],
    ids=["empty", "placeholders", "only ID", "majority ID", "slices of one study", "other issuer", "no other issuer"],
)
def test_check_dataset_counts_only_ids_that_identify_patients(tmp_path, patient_ids, tags, leak_count):
    result = check_dataset(read_manifest(write_dataset(tmp_path, patient_ids, test_count=2, **tags)))
    assert len(result.leaked_patients) == leak_count


def test_open_dataset_holds_out_by_dicom_patient(tmp_path):
    write_dataset(tmp_path, [f"P{index % 5}" for index in range(15)])
    dataset = open_dataset(read_manifest(tmp_path), Preprocessing(8), val_fraction=0.4)
    assert dataset.groups.tolist() == [0, 1, 2, 3, 4] * 3
    assert np.bincount(dataset.manifest.rows("val") % 5).tolist().count(3) == 2


def test_check_dataset_patient_column_takes_precedence_and_blanks_are_filled(tmp_path):
    write_dataset(tmp_path, ["A", "A", "B", "B"])
    rows = [f"train/a/0{index}.dcm,x,{patient}" for index, patient in enumerate(["p", "q", "r", ""])]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,patient", *rows]))
    assert list(check_dataset(read_manifest(tmp_path / "labels.csv")).manifest.patients) == ["p", "q", "r", "r"]

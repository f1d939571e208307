"""`evaluate` never scores an image or a patient that the run has seen."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gmmhm_fast import load_run
from gmmhm_fast.artifacts.files import read_tensors
from gmmhm_fast.artifacts.training_set import read_training_set
from gmmhm_fast.cli import main
from tests.data.support import make_texture, save_image
from tests.support import create_tiny_config, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def write_labels(path, rows):
    """Write rows of image, split and patient."""
    lines = [f"{image},{index % 2},{split},{patient}" for index, (image, split, patient) in enumerate(rows)]
    Path(path).write_text("\n".join(["image,label,split,patient", *lines]))
    return path


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """A run on images 0 to 19, of the patients SECRET0 to SECRET9. Images 20 to 25 are new."""
    directory = tmp_path_factory.mktemp("selection")
    for index in range(26):
        save_image(directory / f"{index}.png", make_texture(index))
    data = write_labels(directory / "labels.csv", [(f"{n}.png", "train", f"SECRET{n // 2}") for n in range(20)])
    run_training(create_tiny_config(data, epochs=1, noise="none", val_fraction=0.2), directory / "run")
    return directory


@pytest.fixture
def run(trained_directory, tmp_path, monkeypatch):
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return load_run("run", "cpu")


def test_evaluate_test_split_of_training_images_is_refused(run):
    write_labels("new.csv", [(f"{n}.png", "test" if n < 20 else "train", "") for n in range(26)])
    with pytest.raises(ValueError, match=r"test split of .* has only 20 images that the run trained or validated on"):
        run.evaluate("new.csv")


def test_evaluate_leaves_out_files_copies_and_patients_and_counts_them(run, capsys):
    make_texture(1).resize((70, 70)).save("copy.jpg")
    rows = [("0.png", ""), ("copy.jpg", "x"), ("20.png", "x"), ("21.png", "SECRET3"), ("22.png", "y"), ("23.png", "")]
    write_labels("new.csv", [(image, "test", patient) for image, patient in rows])
    expected = run.evaluate(write_labels("clean.csv", [("22.png", "test", ""), ("23.png", "test", "")]), 0)
    result = run.evaluate("new.csv", 0)
    assert result["excluded"] == {"same_image": 2, "same_patient": 2}
    assert (result["per_class"], result["calibration_error"]) == (expected["per_class"], expected["calibration_error"])
    assert run.evaluate("new.csv", 0, match_patients=False)["images"] == 4
    with pytest.raises(SystemExit):
        main(["evaluate", "run", "new.csv", "--resamples", "0"])
    output = capsys.readouterr().out
    assert "Left out 2 images that the run trained" in output
    assert "Left out 2 images of patients" in output
    assert "2 images, the rest of the test split" in output


def test_evaluate_without_test_split_scores_new_images_or_else_held_out_ones(run):
    result = run.evaluate(write_labels("more.csv", [(f"{n}.png", "train", "") for n in range(21)]), 0)
    assert (result["split"], result["images"], result["excluded"]["same_image"]) == ("all", 1, 20)
    result = run.evaluate(write_labels("reversed.csv", [(f"{19 - n}.png", "train", "") for n in range(20)]), 0)
    assert (result["split"], result["images"], result["excluded"]["same_image"]) == ("val", 4, 16)


def test_model_file_alone_recognises_training_files_and_holds_no_patient(run):
    records = read_training_set(Path("run"), read_tensors("run/model.safetensors")[1]["fingerprint"])
    for path in Path("run").iterdir():
        assert b"SECRET" not in path.read_bytes(), path
    assert records["patient"][0].tobytes() not in Path("run/model.safetensors").read_bytes()
    Path("shared").mkdir()
    shutil.copy("run/model.safetensors", "shared")
    result = load_run("shared", "cpu").evaluate(
        write_labels("new.csv", [(f"{n}.png", "test", "") for n in range(26)]), 0
    )
    assert (result["images"], result["excluded"]["same_image"]) == (6, 20)
    assert "not copies of them or their patients" in result["notes"][0]


def test_evaluate_command_replaces_only_an_earlier_evaluation(run):
    metrics, statuses = Path("run/metrics.json").read_bytes(), []
    for output_path in "out.json", "out.json", "run/metrics.json":
        with pytest.raises(SystemExit) as caught:
            main(["evaluate", "run", "labels.csv", "--resamples", "0", "--out", output_path])
        statuses.append(caught.value.code)
    assert statuses == [0, 0, 1]
    assert Path("run/metrics.json").read_bytes() == metrics


def test_evaluate_leaves_out_dicom_patients(tmp_path):
    from tests.data.test_dicom import write_dicom

    for index in range(14):
        path = tmp_path / ("old" if index < 10 else "new") / str(index % 2) / f"{index}.dcm"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_dicom(path, np.asarray(make_texture(index).convert("L"), np.uint16), PatientID=f"SECRET{index % 13}")
    run_training(create_tiny_config(tmp_path / "old", epochs=1, skip_bad_images=True), tmp_path / "run")
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "run").iterdir())
    (tmp_path / "new/0/empty.png").touch()
    result = load_run(tmp_path / "run", "cpu").evaluate(tmp_path / "new", 0)
    assert (result["images"], result["excluded"]["same_patient"]) == (3, 1)
    assert result["notes"][0].startswith("Skipped 1 unreadable file")

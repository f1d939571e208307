import dataclasses
import json

import pytest

from gmmhm_fast import TrainConfig, Trainer, __version__
from gmmhm_fast.cli.console import ConsoleProgress
from gmmhm_fast.diagnostics import doctor
from gmmhm_fast.experiments import demo
from tests.support import read_audit

pytestmark = pytest.mark.usefixtures("short_audit_fit")

TINY_OPTIONS = ["--backbone", "test_resnet", "--weights", "none", "--image-size", 32, "--epochs", 2, "--device", "cpu"]
INSTALL_LINE_COUNT = 1  # what the Makefile prints before the demo


def test_version_option_prints_version(run_cli):
    assert run_cli("--version") == (0, f"gmmhm-fast {__version__}\n", "")


def test_train_applies_verdicts_from_audit(run_cli, data, tmp_path):
    quick = ["--weights", "none", "--image-size", 32, "--epochs", 1, "--device", "cpu"]
    exit_code, out, _ = run_cli(
        "audit", data / "train", "--out", tmp_path / "audit", "--noise", "symmetric:0.2", *quick
    )
    config, table = TrainConfig.from_yaml(tmp_path / "audit/config.yaml"), read_audit(tmp_path / "audit")
    assert (exit_code, config.backbone, config.freeze_backbone) == (0, "resnet18", True)
    assert f"flags {table.flagged.sum()} of 45 labels" in out
    assert str(next(tmp_path.glob("audit/*.html"))) in out.splitlines()[-1]

    verdicts = tmp_path / "verdicts.csv"
    verdicts.write_text(f"image,verdict\n{table.image[0]},unusable")
    assert (
        "of 44 labels"
        in run_cli("train", data / "train", "--out", tmp_path / "run", "--verdicts", verdicts, *TINY_OPTIONS)[1]
    )
    verdicts.write_text("the next round's")
    assert "of 44 labels" in run_cli("train", "--out", (tmp_path / "run").rename(tmp_path / "moved"), "--resume")[1]


def test_evaluate_reads_other_layout_and_columns(run_cli, data, tmp_path):
    rows = "".join(f"{file},{file.parent.name}\n" for file in sorted(data.glob("train/*/*")))
    for name, header in ("own", "Photo,Colour"), ("other", "image,Tint"):
        (tmp_path / f"{name}.csv").write_text(f"{header}\n{rows}")
    columns, run = ["--image-column", "Photo", "--label-column", "Colour"], tmp_path / "run"
    assert "45 images, single-label" in run_cli("check", tmp_path / "own.csv", *columns)[1]
    assert run_cli("train", tmp_path / "own.csv", "--out", run, *columns, *TINY_OPTIONS)[0] == 0
    assert "the val split" in run_cli("evaluate", run / "model.safetensors")[1]
    assert "9 images, the test split" in run_cli("evaluate", run, data)[1]
    assert "the val split" in run_cli("evaluate", run, tmp_path / "other.csv", "--label-column", "Tint")[1]


def test_train_evaluate_and_predict_commands_agree(run_cli, data, tmp_path):
    run, settings = tmp_path / "run", tmp_path / "settings.yaml"
    settings.write_text("epochs: 9\nseed: 3\n")
    exit_code, out, _ = run_cli(
        "train", data, "--out", run, "--config", settings, "--lr", "1e-2", "--no-flip", *TINY_OPTIONS
    )
    assert exit_code == 0
    line = next(line for line in out.splitlines() if line.startswith("epoch 2/2"))
    assert all(word in line for word in ("loss", "val accuracy", "flagged", "green", "images/s"))
    config = TrainConfig.from_yaml(run / "config.yaml")
    assert (config.epochs, config.seed, config.learning_rate, config.flip) == (2, 3, 0.01, False)

    before = (run / "metrics.json").read_text()
    assert "holds a run already" in run_cli("train", data, "--out", run, *TINY_OPTIONS)[2]
    assert "Resuming after epoch 2 of 2" in run_cli("train", "--out", run, "--resume")[1]
    assert "seed was 3 and is now 4" in run_cli("train", data, "--out", run, "--resume", "--seed", 4)[2]
    assert (
        "would override --preset"
        in run_cli("train", "--out", run, "--config", run / "config.yaml", "--preset", "paper")[2]
    )
    assert run_cli("train", "--out", tmp_path / "again", "--config", run / "config.yaml")[0] == 0
    assert (run / "metrics.json").read_text() == (tmp_path / "again/metrics.json").read_text() == before

    exit_code, out, _ = run_cli("evaluate", run, "--out", tmp_path / "evaluation.json", "--resamples", 20)
    accuracy = json.loads(before)["test"]["accuracy"]
    assert (exit_code, json.loads((tmp_path / "evaluation.json").read_text())["accuracy"]) == (0, accuracy)
    assert f"Accuracy {accuracy:.4f} (" in out
    assert run_cli("predict", run, data / "test/red", data / "train/red/2.png", "--out", tmp_path / "p.csv")[0] == 0
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--method", "svm"], "method must be one of"),
        (["--epochs", "many"], "epochs must be a whole number"),
        (["--epoks", "3"], "--epoks"),
        (["--backbone", "resnet19"], "resnet19"),
        (["--backbone", "resnet18.best"], "resnet18.best"),
        (["--backbone", "test_vit", "--image-size", "4"], "image_size of 4"),
        (["--weights", "absent.pth"], "absent.pth"),
        (["--noise", "symmetric"], "noise must look like"),
        (["--estimator", "quadrature"], "estimator"),
        (["--temperature", "0"], "temperature"),
        (["--dropout", "0.5"], "needs freeze_backbone"),
        (["--teacher", "maybe"], "teacher must be true or false"),
        (["--teacher", "true", "--method", "ce"], "teacher applies to the method gmm-hm, not to ce"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--verdicts", "absent.csv"], "no file of verdicts at"),
    ],
)
def test_invalid_option_prints_one_line_and_writes_nothing(run_cli, data, tmp_path, options, expected_text):
    exit_code, _, errors = run_cli("train", data, "--out", tmp_path / "run", *TINY_OPTIONS, *options)
    assert exit_code
    assert errors.count("\n") == 1
    assert expected_text in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["train", "absent", "--out", "run"], "absent"),
        (["train", "--out", "run"], "no data was given"),
        (["train", "absent"], "--out"),
        (["evaluate", "absent"], "absent is not a run"),
        (["predict", "absent", "x.png", "--out", "p.csv"], "absent is not a run"),
        (["export", "absent", "--out", "labels.csv"], "must end in .onnx"),
        (["fly"], "fly"),
    ],
)
def test_invalid_path_prints_one_line(run_cli, tmp_path, monkeypatch, arguments, expected_text):
    monkeypatch.chdir(tmp_path)
    exit_code, _, errors = run_cli(*arguments)
    assert exit_code
    assert errors.count("\n") == 1
    assert expected_text in errors


def test_console_escapes_control_characters_and_markup(capsys):
    fractions = {"flagged": 0.25, "flagged/[red]a/b\x1b[2J:smile:": 0.5}
    ConsoleProgress().log_epoch({"epoch": 1, "loss": 1, "val_loss": None, "images_per_second": 5, **fractions}, 1)
    assert r"flagged 25.0% ([red]a/b\x1b[2J:smile: 50%)" in capsys.readouterr().out


@pytest.mark.parametrize("is_ok", [True, False])
def test_doctor_exit_code_reflects_failed_line(run_cli, monkeypatch, is_ok):
    monkeypatch.setattr(
        doctor, "run_diagnostics", lambda: [doctor.ReportLine("first", is_ok), doctor.ReportLine("second")]
    )
    assert run_cli("doctor") == (0 if is_ok else 1, "first\nsecond\n", "")


def test_short_demo_finds_flipped_labels(run_cli, monkeypatch):
    monkeypatch.setenv("GMMHM_CACHE", "restored afterwards")
    epoch_line_count = 2 * (demo.DEMO_CONFIG.epochs // demo.EPOCHS_PER_LINE)

    def create_short_trainer(config, *arguments, **options):
        """Recall is 0.94 to 0.96 with these settings. At the demo's 40% noise it is about 0.9 at any length."""
        epochs = 1 if config.method == "ce" else 6  # only gmm-hm's result is asserted, and the demo reads no audit
        config = dataclasses.replace(config, noise="symmetric:0.2", epochs=epochs, audit_model="linear")
        return Trainer(config, *arguments, **options)

    monkeypatch.setattr(demo, "Trainer", create_short_trainer)
    exit_code, out, _ = run_cli("demo")
    *_, plain, actual, flips = (line.split() for line in out.splitlines())
    assert (exit_code, plain[0], actual[0]) == (0, "ce", "gmm-hm")
    assert float(actual[-1].rstrip("%")) > 85
    assert int(flips[2]) > 0.9 * int(flips[5])
    # `make demo` must fit 24 lines of 80 columns. This run prints one of the lines on epochs.
    line_count = sum(len(line) // 80 + 1 for line in out.splitlines())
    assert out.count(" epoch ") == 1
    assert INSTALL_LINE_COUNT + line_count - 1 + epoch_line_count <= 24

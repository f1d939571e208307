import csv
import json
import shutil

import pytest

from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.artifacts.files import select_prefix
from gmmhm_fast.cli.console import ConsoleProgress
from gmmhm_fast.training.results import predict_and_calibrate, score_split
from tests.support import read_checkpoint, write_class_directories, write_findings_csv

pytestmark = pytest.mark.usefixtures("short_audit_fit")

SETTINGS = "--backbone test_resnet --weights none --image-size 16 --epochs 3 --precision fp32 --device cpu"
TINY_OPTIONS = SETTINGS.split()
ONE_RUN = [*TINY_OPTIONS, "--method", "ce", "--seed", 0, "--epochs", 1, "--no-tsne"]


def read_runs_csv(directory):
    return list(csv.DictReader((directory / "runs.csv").read_text().splitlines()))


def test_interrupted_comparison_resumes_to_single_run_metrics(run_cli, data, tmp_path, monkeypatch):
    grid = ["--method", "ce,gmm-hm:preset=paper,samples=64", "--seed", "1, 2"]
    grid += ["--noise", "asymmetric:0.4:red=blue,blue=red"]
    command, epochs = ["compare", data, "--out", tmp_path, *TINY_OPTIONS, *grid], []

    def interrupt_second_run(*_):
        epochs.append(None)
        if len(epochs) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(ConsoleProgress, "log_epoch", interrupt_second_run)
    assert run_cli(*command)[0]
    exit_code, out, _ = run_cli(*command)
    assert (exit_code, len(epochs)) == (0, 4 * 3)
    assert "Run 1 of" not in out
    assert "Resuming after epoch 2 of 3" in out
    assert (tmp_path / "tsne-asymmetric-0.4-red-blue-blue-red.png").exists()
    assert not list(tmp_path.rglob("checkpoint.safetensors"))

    selected, last = read_runs_csv(tmp_path)[2:4]
    directory = tmp_path / "runs/asymmetric-0.4-red-blue-blue-red/gmm-hm-preset-paper-samples-64/seed-1"
    config = TrainConfig.from_yaml(directory / "config.yaml")
    assert (config.split_rule, config.samples, config.epochs) == ("paper", 64, 3)
    trainer = Trainer(config, tmp_path / "alone")
    metrics, stored = trainer.fit(), json.loads((directory / "metrics.json").read_text())
    assert stored["test"] == metrics["test"]
    assert float(selected["auc"]) == pytest.approx(metrics["test"]["weighted"]["auc"], abs=1e-6)
    trainer.session.model.load_state_dict(select_prefix("model", read_checkpoint(tmp_path / "alone")[0]))
    logits, calibration = predict_and_calibrate(trainer.session, 3)
    assert stored["last_test"] == score_split(trainer.session, "test", logits["test"], calibration)
    assert float(last["auc"]) == pytest.approx(stored["last_test"]["weighted"]["auc"], abs=1e-6)


def test_multilabel_comparison_shares_frozen_features(run_cli, tmp_path, monkeypatch):
    labels, out, embedded = write_findings_csv(tmp_path / "data", 70), tmp_path / "out", []
    monkeypatch.setattr(ConsoleProgress, "update_task", lambda _, *step: embedded.append(step))
    options = ["--freeze-backbone", "--seed", 0, "--epochs", 1, "--no-tsne"]
    assert run_cli("compare", labels, "--out", out, *TINY_OPTIONS, *options)[0] == 0
    assert embedded.count(("Embedding", 1, 1)) == 1
    assert [row["method"] for row in read_runs_csv(out)[::2]] == ["ce", "hm", "gmm-hm"]
    assert "| Noise | Method | blue | green | red |" in (out / "table.md").read_text(encoding="utf-8")


def test_comparison_rejects_changed_settings_or_data(run_cli, data, tmp_path):
    moved, out = shutil.copytree(data, tmp_path / "moved"), tmp_path / "out"
    assert run_cli("compare", data, "--out", out, *ONE_RUN)[0] == 0
    assert run_cli("compare", moved, "--out", out, *ONE_RUN, "--resume")[0] == 0
    assert "epochs was 1 and is now 2" in run_cli("compare", data, "--out", out, *ONE_RUN, "--epochs", 2)[2]
    (moved / "test/red/2.png").unlink()
    assert "have changed since" in run_cli("compare", moved, "--out", out, *ONE_RUN)[2]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--method", "svm"], "method must be one of"),
        (["--method", "CE"], "two runs would share"),
        (["--method", "hm:paper"], "a method must look like"),
        (["--method", "hm:epoch=2"], "did you mean epochs"),
        (["--method", "hm:noise=none"], "cannot have its own 'noise'"),
        (["--noise", "none,asymmetric:0.2:red=pink"], "pink"),
        (["--seed", "1-3"], "seed must be a whole number"),
    ],
)
def test_invalid_grid_is_rejected_before_training(run_cli, data, tmp_path, options, expected_text):
    exit_code, _, errors = run_cli("compare", data, "--out", tmp_path / "out", *ONE_RUN, *options)
    assert exit_code
    assert expected_text in errors
    assert not (tmp_path / "out").exists()


def test_comparison_requires_test_split(run_cli, tmp_path):
    data = write_class_directories(tmp_path / "data", train=9, test=0)
    assert "needs a test split" in run_cli("compare", data, "--out", tmp_path / "out", *ONE_RUN)[2]

"""The `gmmhm` commands and Python snippets of the README and docs, page by page, on a tiny network and dataset."""

import dataclasses
import re
import shlex
import shutil
from importlib.util import find_spec
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import yaml

from gmmhm_fast import functional as GF
from gmmhm_fast.config.settings import LABEL_FILE, SETTINGS
from gmmhm_fast.experiments.comparison import Comparison
from gmmhm_fast.training import builder
from tests.support import ROOT, create_tiny_config, run_training, write_class_directories, write_findings_csv

pytestmark = pytest.mark.usefixtures("short_audit_fit")

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TESTED_ELSEWHERE = ("demo", "doctor")
FRAGMENTS = ("em.md", "quadrature.md")  # their snippets take tensors as given
PLACEHOLDERS = {
    **dict.fromkeys(("DATA", "CHESTXRAY2017", "NEW_PATH"), "scans"),
    **dict.fromkeys(("NEW_IMAGES", "PATH..."), "new"),
    "CHESTXRAY14": "findings/labels.csv",
}


def find_code_blocks(text, *languages):
    return [code for language, code in CODE_BLOCK.findall(text) if language in languages]


def find_commands(text):
    """Those in blocks, and those in the text that name their data or run. Optional parts are included."""
    lines = "".join(find_code_blocks(text, "", "sh")).replace("\\\n", "").splitlines()
    lines += re.findall(r"`(gmmhm \w+ [A-Z][^`]*)`", text)
    split = (shlex.split(re.sub(r"[\[\]]", "", line), comments=True) for line in lines if line.startswith("gmmhm "))
    return [[PLACEHOLDERS.get(word, word) for word in words[1:]] for words in split if words[1] not in TESTED_ELSEWHERE]


@pytest.fixture
def workspace(empty_workspace, tmp_path):
    """A working directory with the files that the pages name."""
    scans = write_class_directories(tmp_path / "scans", train=24, test=6)
    write_findings_csv(tmp_path / "findings", 60)
    shutil.copytree(scans, "chest_xray")
    shutil.copytree(scans / "test/red", "new")
    shutil.copy(scans / "test/red/2.png", "one.dcm")  # a file is read by its content
    (tmp_path / "verdicts.csv").write_text("image,verdict,label\ntrain/red/2.png,relabel,blue")
    return tmp_path


@pytest.fixture
def empty_workspace(tmp_path, monkeypatch):
    """An empty working directory, in which every run is a tiny one."""
    monkeypatch.chdir(tmp_path)
    resolve_config, train_all = builder.resolve_config, Comparison.train_all
    small = {"backbone": "test_resnet", "weights": "none", "image_size": 16, "epochs": 1, "precision": "fp32"}

    def train_first_run(comparison):
        comparison.specs = comparison._pending = comparison.specs[:1]
        return train_all(comparison)

    monkeypatch.setattr(
        builder, "resolve_config", lambda config, *data: resolve_config(dataclasses.replace(config, **small), *data)
    )
    monkeypatch.setattr(Comparison, "train_all", train_first_run)
    return tmp_path


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if find_commands(text)])
def test_documented_commands_succeed(run_cli, workspace, page):
    for command, *arguments in find_commands(PAGES[page]):
        if command in ("train", "audit", "compare") and "--resume" not in arguments:
            shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)  # lines may be alternatives
        elif "RUN" in arguments and not (workspace / "RUN").exists():
            run_training(create_tiny_config("scans", noise="none"), "RUN")
        exit_code, _, errors = run_cli(command, *arguments)
        if command == "export" and not find_spec("onnxruntime"):
            assert (exit_code, errors.count("\n")) == (1, 1)
            assert "pip install onnx onnxruntime" in errors
        else:
            assert (exit_code, errors) == (0, ""), (command, arguments)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if find_code_blocks(text, "python")])
def test_documented_snippets_run(workspace, page):
    names = {"GF": GF, "losses": torch.rand(60), "labels": torch.arange(60) % 3, "target": torch.ones(8, 3)}
    names |= {"loc": torch.randn(8, 3), "diag": torch.rand(8, 3), "factors": torch.randn(8, 3, 2)}
    names = names if page in FRAGMENTS else {}
    for code in find_code_blocks(PAGES[page], "python"):
        if ".export(" in code:
            pytest.importorskip("onnxruntime", reason="needs onnxruntime, which has no Python 3.15 build")
        exec(compile(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), page, "exec"), names)


def run_tutorial(name, run_cli):
    """Run the page's Python and shell blocks in order, and return the Python blocks' variables."""
    variables = {}
    for language, code in CODE_BLOCK.findall((ROOT / "docs/tutorials" / name).read_text()):
        if language == "python":
            exec(compile(code, name, "exec"), variables)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            exit_code, _, errors = run_cli(*arguments)
            assert (program, exit_code, errors) == ("gmmhm", 0, ""), arguments
    return variables


def test_audit_tutorial_corrects_the_reviewed_labels(run_cli, empty_workspace):
    variables = run_tutorial("audit-and-retrain.md", run_cli)
    original, corrected = pd.read_csv("digits/labels.csv"), pd.read_csv("digits/corrected.csv")
    relabeled_count = variables["is_wrong"].sum()
    assert (original.label != original.truth).sum() == 60
    assert (corrected.label != corrected.truth).sum() == 60 - relabeled_count
    assert relabeled_count > 32  # with random weights; a random order would find 16
    assert len(pd.read_csv("predictions.csv")) == 1


def test_own_model_tutorial_beats_cross_entropy_and_restores_the_model(run_cli, empty_workspace):
    names = SimpleNamespace(**run_tutorial("own-model.md", run_cli))
    assert names.accuracy > names.baseline_accuracy + 0.03
    assert (names.flagged & names.is_wrong).sum() > 0.9 * max(names.flagged.sum(), names.is_wrong.sum())
    assert (names.predictions == names.test_labels).float().mean() == names.accuracy
    assert torch.equal(names.restored.tracker.flagged, names.flagged)


def test_navigation_lists_every_page():
    sections = [next(iter(entry.values())) for entry in yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]]
    listed = [page for section in sections for page in ([section] if isinstance(section, str) else section)]
    pages = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")]
    assert sorted(listed) == sorted(["README.md", "CHANGELOG.md", *pages])


def test_manual_lists_every_setting():
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", PAGES["settings.md"], re.MULTILINE)))
    label_file_names = {name for name, field in SETTINGS.items() if field.metadata["group"] == LABEL_FILE}
    assert set(documented) == SETTINGS.keys() - label_file_names - {"data", "preset"}
    assert [name for name in label_file_names if f"--{name.replace('_', '-')}" not in PAGES["data.md"]] == []

"""Definitions that the fixture generator and the tests share."""

import pkgutil
import shlex
import tomllib
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import constants

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"
ARCHIVE = FIXTURE_DIRECTORY / "runs.tar.xz"
SNIPPET_DIRECTORY = FIXTURE_DIRECTORY / "snippets"
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]


class StoredRun(NamedTuple):
    """The arguments of a run that is stored twice: as `finished/NAME`, and after epoch 2 as `interrupted/NAME`."""

    command: str
    data: str
    options: str


COMMON_OPTIONS = (
    "--backbone test_resnet --image-size 32 --epochs 4 --batch-size 32 --samples 64 --val-fraction 0.2 "
    "--precision fp32 --device cpu"
)
STORED_RUNS = {
    "frozen_multiclass_teacher": StoredRun("audit", "scans", "--dropout 0.3 --noise symmetric:0.3 --lr 0.02"),
    "frozen_multiclass_hm_adamw": StoredRun(
        "train", "scans", "--dropout 0.3 --freeze-backbone --method hm --optimizer adamw --lr 0.001"
    ),
    "frozen_multilabel_verdicts": StoredRun(
        "audit", "findings/labels.csv", "--dropout 0.3 --verdicts findings-verdicts.csv --lr 0.02"
    ),
    "whole_multiclass_teacher": StoredRun("train", "scans", "--noise symmetric:0.3"),
    # With no test split, `evaluate` reconstructs the hold-out from the stored fingerprint and verdicts.
    "whole_multiclass_ce_verdicts": StoredRun("train", "scans/train", "--method ce --verdicts verdicts.csv"),
    "whole_multilabel_paper": StoredRun(
        "train", "findings/labels.csv", "--preset paper --lr 0.002 --noise symmetric:0.2"
    ),
    "whole_multilabel_hm": StoredRun("train", "findings/labels.csv", "--method hm"),
}
COMPARISON_ARGUMENTS = (
    f"scans {COMMON_OPTIONS} --method ce,gmm-hm:teacher=false,learning_rate=0.001 "
    "--noise symmetric:0.3 --seed 0,1 --no-tsne"
)


def run_command(arguments, expected_status=0):
    """Run `gmmhm ARGUMENTS` in this process, through the console script's entry point."""
    with pytest.raises(SystemExit) as caught:
        pkgutil.resolve_name(PROJECT["scripts"]["gmmhm"])(shlex.split(arguments))
    assert caught.value.code == expected_status, f"gmmhm {arguments}"


@contextmanager
def use_workspace(directory):
    """Change to `directory`, and load pretrained weights from the Hugging Face cache in `directory/hub`, offline.

    A run with `--weights FILE` resumes only with the file at the same absolute path, and `--weights none` is not
    bit-identical across CPUs. Runs with `--weights pretrained` have neither restriction.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(constants, "HF_HUB_CACHE", str(directory / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield

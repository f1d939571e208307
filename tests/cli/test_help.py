import re
import subprocess
import sys

import pytest

from gmmhm_fast.cli.help import COMMON_SETTINGS
from gmmhm_fast.config.settings import SETTINGS
from tests.support import ROOT

GROUPS = dict.fromkeys(field.metadata["group"] for field in SETTINGS.values())
TRAINING_TITLES = ["Arguments", "Common options", *(f"{group} options" for group in GROUPS)]


def parse_sections(help_text):
    """Map each section's title to the names of its options."""
    _, *parts = re.split(r"^(\w[\w ]*):$", help_text, flags=re.MULTILINE)
    return {
        title: [flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+)", body, re.MULTILINE)]
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }


def test_help_imports_neither_torch_nor_rich():
    command = [sys.executable, "-X", "importtime", "-m", "gmmhm_fast", "train", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--resume" in result.stdout
    assert " torch" not in result.stderr
    assert " rich" not in result.stderr


@pytest.mark.parametrize(
    ("command", "expected_titles"),
    [
        ("train", TRAINING_TITLES),
        ("audit", TRAINING_TITLES),
        ("compare", TRAINING_TITLES),
        ("evaluate", ["Arguments", "Common options", "Label file options"]),
        ("export", ["Arguments", "Options"]),
        ("doctor", ["Options"]),
    ],
)
def test_help_lists_common_options_before_topics(run_cli, command, expected_titles):
    exit_code, out, _ = run_cli(command, "--help")
    assert (exit_code, list(parse_sections(out))) == (0, expected_titles)


def test_train_help_lists_each_setting_once(run_cli):
    sections = parse_sections(run_cli("train", "--help")[1])
    own_options = ["out", "config", "resume", "budget"]
    assert sorted(sections["Common options"]) == sorted([*own_options, *COMMON_SETTINGS])
    assert "temperature" in sections["Method options"]
    listed = [name for names in sections.values() for name in names]
    assert sorted(listed) == sorted([*own_options, *SETTINGS.keys() - {"data"}])

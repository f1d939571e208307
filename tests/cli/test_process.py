import subprocess
import sys

import pytest

from tests.support import ROOT


def run_python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    "entry_point",
    [["-m", "gmmhm_fast"], ["-c", "import sys; from gmmhm_fast.cli import main; main(sys.argv[1:])"]],
    ids=["finalization skipped", "finalization runs"],
)
def test_train_writes_nothing_to_stderr(data, tmp_path, entry_point):
    options = ["--backbone", "test_resnet", "--weights", "none", "--image-size", 16, "--epochs", 1, "--device", "cpu"]
    exit_code, stdout, stderr = run_python(*entry_point, "train", data, "--out", tmp_path, *options)
    assert (exit_code, stderr) == (0, "")
    assert "report.html" in stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("statement", "expected_code", "expected_stdout"),
    [
        ("sys.exit(0)", 0, "thread handler "),
        ("sys.exit(3)", 3, "thread handler "),
        ("raise RuntimeError", 1, "thread handler finalized"),
    ],
)
def test_skip_finalization_keeps_exit_code_threads_handlers_and_output(statement, expected_code, expected_stdout):
    script = f"""
import atexit, os, sys, threading
from gmmhm_fast.cli.process import skip_finalization

class Sentinel:
    def __del__(self, write=os.write):
        write(1, b"finalized")

sentinel = Sentinel()
with skip_finalization():
    atexit.register(sys.stdout.write, "handler ")
    threading.Timer(0.1, sys.stdout.write, ["thread "]).start()
    {statement}
"""
    assert run_python("-c", script)[:2] == (expected_code, expected_stdout)

"""The package installed outside the checkout without CUDA, from a wheel and from a git URL: `make test-wheel`.

The wheel is built from the working tree's sdist, and the git URL installs the last commit. Each environment borrows the
dependencies of the one that runs the tests, which spares a second torch.
test_imports.py checks that they are declared.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest
from PIL import Image

from gmmhm_fast import __version__

ROOT = Path(__file__).resolve().parents[1]
EXTENSION = f"gmmhm_fast/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
UV = (sys.executable, "-m", "uv")

pytestmark = pytest.mark.wheel


def run_command(*command, cwd=None):
    variables = {"CMAKE_ARGS": "-DGMMHM_CUDA=OFF", "PYTHONPATH": ""}  # which must not lead to the checkout
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(*UV, "build", "--python", sys.executable, "--out-dir", directory, ROOT)
    (path,) = directory.glob("*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, tmp_path_factory):
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=True)
    run_command(*UV, "pip", "install", "--python", directory, "--no-deps", source)
    # A path in a .pth file brings no further .pth files with it, so the editable install stays out.
    (site,) = directory.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return directory


def test_wheel_contains_exactly_the_package(wheel):
    with ZipFile(wheel) as archive:
        archived = {name for name in archive.namelist() if not name.startswith(f"gmmhm_fast-{__version__}.dist-info/")}
    files = [path for path in ROOT.glob("gmmhm_fast/**/[!.]*") if path.is_file()]
    sources = {path.relative_to(ROOT).as_posix() for path in files if path.suffix not in (".pyc", ".so")}
    assert archived == sources | {EXTENSION}


def test_extension_loads_without_torch(environment):
    code = "import sys; from gmmhm_fast import _C; assert 'torch' not in sys.modules; print(_C.__file__)"
    assert Path(run_command(environment / "bin/python", "-c", code, cwd=environment).strip()).is_relative_to(
        environment
    )


def test_installed_doctor_passes(environment):
    assert "CUDA not built" in run_command(environment / "bin/gmmhm", "doctor", cwd=environment)


def test_installed_demo_fits_one_screen_and_beats_cross_entropy(environment, tmp_path):
    output = run_command(environment / "bin/gmmhm", "demo", cwd=tmp_path)
    accuracies = dict(re.findall(r"^(\S+) +test accuracy ([\d.]+)%", output, re.MULTILINE))
    assert float(accuracies["gmm-hm"]) > float(accuracies["ce"])
    assert sum(len(line) // 80 + 1 for line in output.splitlines()) < 24


def test_installed_audit_writes_the_report(environment, tmp_path):
    for label, level in {"dark": 0, "light": 200}.items():
        (tmp_path / "images" / label).mkdir(parents=True)
        for number in range(40):
            Image.new("L", (32, 32), level + number).save(tmp_path / "images" / label / f"{number}.png")
    options = ["--backbone", "test_resnet", "--weights", "none", "--image-size", "32", "--epochs", "2"]
    run_command(environment / "bin/gmmhm", "audit", "images", "--out", "run", *options, "--device", "cpu", cwd=tmp_path)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["backend"] == "cpu"
    assert "light" in (tmp_path / "run/report.html").read_text()
    assert len((tmp_path / "run/audit.csv").read_text().splitlines()) == 81

import sys

import torch
from typer.testing import CliRunner

from gmmhm_fast import cli
from gmmhm_fast.backends import cpu
from gmmhm_fast.diagnostics import doctor


def test_doctor_passes_on_working_installation():
    lines = list(doctor.run_diagnostics())
    assert all(line.ok for line in lines), lines
    text = "\n".join(line.text for line in lines)
    assert "mc_cross_entropy uses cpu, as the inputs are CPU tensors" in text
    assert "fit_loss_gmm uses cpu" in text
    assert "cache on the CPU" in text
    assert ("uses triton" in text) == torch.cuda.is_available()


def test_doctor_names_inaccurate_and_failing_kernels(monkeypatch):
    original = cpu.apply_jacobian
    monkeypatch.setattr(cpu, "apply_jacobian", lambda *args: [1.001 * gradient for gradient in original(*args)])
    monkeypatch.delattr(cpu, "log_softmax")
    monkeypatch.setattr(doctor, "list_available_loaders", list)
    result = CliRunner().invoke(cli.app, ["doctor"])
    assert result.exit_code == 1
    failed = " ".join(result.output.split()).split("FAILED ")
    assert failed[1].startswith("mc_log_softmax") and "AttributeError" in failed[1]  # noqa: PT018
    assert "loc at C = 3, mc has error 1.0e-03" in failed[2]


def test_doctor_names_incompatible_torchvision(monkeypatch, tmp_path):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    failure = next(line.text for line in doctor.run_diagnostics() if not line.ok)
    assert f"torchvision that was built for torch {torch.__version__}" in failure

"""Each step of `make gpu-check`, on the CPU at tiny sizes. No time is asserted."""

import json
import sys
from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")
from bench import check_gpu
from tests.gmm import sanitize

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs these at full size")
EXPECTED_SECTIONS = {
    "job": {"job"},
    "ops": {"ops", "untuned"},
    "em": {"em"},
    "training": {"overhead", "steps", "epochs", "kernels"},
    "data": {"fill", "cache", "torchvision"},
    "tiles": {"tiles"},
}


@pytest.mark.parametrize(
    "step", [pytest.param(step, marks=[pytest.mark.slow] * (step == "training")) for step in check_gpu.BENCHMARKS]
)
@pytest.mark.usefixtures("short_audit_fit")
def test_benchmark_writes_every_section(step, tmp_path, monkeypatch):
    monkeypatch.setenv("GMMHM_CACHE", str(tmp_path))  # restored afterwards, since the benchmarks set it
    command = check_gpu.build_commands(check_gpu.parse_arguments([str(tmp_path), "--tiny"]))[step]
    assert import_module(command[2]).main(command[3:]) == 0
    results = json.loads((tmp_path / f"gpu_{step}.json").read_text())
    assert {name for name, rows in results.items() if isinstance(rows, list)} == EXPECTED_SECTIONS[step]


def test_sanitizer_step_runs_every_case(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", check_gpu.build_commands(check_gpu.parse_arguments([".", "--tiny"]))["memcheck"])
    sanitize.main()
    assert capsys.readouterr().out.count(": ok") == len(sanitize.make_cases())


@pytest.mark.parametrize("steps", ["stubs", pytest.param("real", marks=pytest.mark.slow)])
def test_driver_runs_the_selected_steps_and_records_a_failure(tmp_path, monkeypatch, pytestconfig, steps):
    if steps == "stubs":  # each real step spends seconds importing torch
        names = check_gpu.build_commands(check_gpu.parse_arguments([str(tmp_path)]))
        commands = {name: ["false" if name == "job" else "true"] for name in names}
        monkeypatch.setattr(check_gpu, "build_commands", lambda _: commands)
    monkeypatch.chdir(pytestconfig.rootpath)
    options = ["--tiny", "--logs", str(tmp_path), "--data", str(tmp_path / "missing")]
    assert check_gpu.main([str(tmp_path), "job", "memcheck", "tests", *options]) == 1
    summary = json.loads((tmp_path / "gpu_check.json").read_text())
    statuses = [(name, step["status"]) for name, step in summary.items()]
    assert statuses == [("tests", "passed"), ("memcheck", "passed"), ("job", "failed")]

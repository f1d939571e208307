"""The binaries that a GPU would run, fast math included, compiled with no GPU."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
LOSSES = ("log_softmax", "cross_entropy", "binary_cross_entropy", "joint_binary_cross_entropy")
FUNCTIONS = (*LOSSES, "joint_cross_entropy", "softmax_variance", "sigmoid_variance")
MAX_SHARED_BYTES = 99 * 1024  # of a block on sm_86 and sm_120. Only a launch would detect more
KERNELS = {"resnet": {"statistics", "normalize", "gradient_sums"}, "joint_cross_entropy": {"position"}}


@pytest.mark.parametrize(
    ("function", "scope"),
    [
        *((function, "common") for function in (*LOSSES, "resnet")),
        *(pytest.param(function, "covering", marks=pytest.mark.slow) for function in FUNCTIONS),
    ],
)
def test_variants_compile_without_spills(function, scope, pytestconfig):
    process = subprocess.run(
        [sys.executable, "-m", "tests.triton.compile_table", function, scope, "90"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    variants = [json.loads(line) for line in process.stdout.splitlines()]
    expected = KERNELS.get(function, {"sampling", "merge"})
    assert expected <= {name.removesuffix("_kernel") for name, *_ in variants}
    assert [(name, constants, spilled) for name, constants, _, spilled, _ in variants if spilled] == []
    assert max(shared_bytes for *_, shared_bytes in variants) <= MAX_SHARED_BYTES

"""The CUDA EM kernel on a CPU emulator: its sort, thread groups and inter-block reduction."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from gmmhm_fast.backends import gmm, gmm_cpu
from gmmhm_fast.diagnostics.kernel_parity import compare_gmm, make_random_losses
from tests.gmm.sanitize import make_cases

EMULATOR_DIRECTORY = Path(__file__).parent / "emulator"


class KernelArguments(ctypes.Structure):
    _fields_ = (
        ("input_ptrs", ctypes.c_void_p * 3),
        ("counts", ctypes.c_int32 * 3),
        ("tol_and_reg_covar", ctypes.c_float * 2),
        ("output_ptrs", ctypes.c_void_p * 6),
    )


@pytest.fixture(scope="module")
def launch_kernel(tmp_path_factory, pytestconfig):
    if not shutil.which("c++") or platform.libc_ver()[0] != "glibc":
        pytest.skip("needs a C++ compiler and glibc's ucontext")
    library = tmp_path_factory.mktemp("emulator") / "launch.so"
    flags = [
        "-std=c++17",
        "-O1",
        "-shared",
        "-fPIC",
        "-pthread",
        f"-I{EMULATOR_DIRECTORY}",
        f"-I{pytestconfig.rootpath}",
    ]
    subprocess.run(["c++", *flags, EMULATOR_DIRECTORY / "launch.cpp", "-o", library], check=True)
    function = ctypes.CDLL(str(library)).launch_emulated_kernel
    function.restype = ctypes.c_bool
    return function


@pytest.fixture
def assert_matches_reference(launch_kernel, monkeypatch):
    """Return a function that replaces the CPU kernel with the emulated one and compares it with the reference."""

    def get_data_ptrs(*tensors):
        return tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)

    def assert_matches_reference(losses, groups, n_groups, multiprocessor_count, **options):
        def fit_emulated(losses, groups, n_groups, max_iter, tol, reg_covar, init):
            results = gmm.allocate_results(losses, n_groups)
            counts = (len(losses), n_groups, max_iter)
            arguments = KernelArguments(
                get_data_ptrs(losses, groups, init), counts, (tol, reg_covar), get_data_ptrs(*results)
            )
            assert launch_kernel(ctypes.byref(arguments), multiprocessor_count)
            return results

        monkeypatch.setattr(gmm_cpu, "fit_loss_gmm", fit_emulated)
        parity_errors = compare_gmm(losses, groups, n_groups, "cpu", **{"max_iter": 2, "tol": 0} | options)
        assert all(parity_error.ok for parity_error in parity_errors), parity_errors

    return assert_matches_reference


@pytest.mark.parametrize("multiprocessor_count", [1, 3, 132])
@pytest.mark.parametrize("name", make_cases())
def test_emulated_kernel_every_code_path_matches_reference(assert_matches_reference, name, multiprocessor_count):
    assert_matches_reference(*make_cases()[name], multiprocessor_count)


@pytest.mark.parametrize("n_groups", [1, 3])
def test_emulated_kernel_over_32_blocks_matches_reference(assert_matches_reference, n_groups):
    assert_matches_reference(*make_random_losses(70_001, n_groups), n_groups, 132)


@pytest.mark.parametrize("seed", range(6))
def test_emulated_kernel_groups_near_segment_boundaries_converge_independently(assert_matches_reference, seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.tensor([0, 1, 511, 512, 513, 1023, 1536, 2047, 2048, 2049, 4096])
    groups = torch.repeat_interleave(sizes[torch.randint(len(sizes), (9,), generator=generator)])
    losses, _ = make_random_losses(len(groups), seed=seed)
    losses[seed] = torch.nan
    assert_matches_reference(
        losses, groups[torch.randperm(len(groups), generator=generator)], 9, 132, max_iter=20, tol=1e-2
    )


def test_emulated_kernel_three_sort_passes_matches_reference(assert_matches_reference):
    losses, groups = make_random_losses(300, 5)
    assert_matches_reference(losses, groups * 16_384, 65_537, 2)

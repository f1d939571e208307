"""Behaviour specific to the CUDA EM kernel: large grids, streams and graphs."""

import subprocess
import sys

import pytest
import torch

from gmmhm_fast import _C
from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics.kernel_parity import compare_gmm, make_random_losses

pytestmark = pytest.mark.gpu
SIZES = [(300, 1), (5232, 1), (86_524, 1), (86_524, 28)]


@pytest.mark.parametrize(
    ("count", "n_groups"), [(1_000_000, 1), (1_211_336, 28), (1_000_000, 300), (1_000_000, 5000), (9_000_001, 2)]
)
def test_full_grid_matches_reference_and_is_reproducible(count, n_groups):
    losses, groups = make_random_losses(count, n_groups, "cuda")
    assert [
        parity for parity in compare_gmm(losses, groups, n_groups, "cuda", max_iter=3, tol=0) if not parity.ok
    ] == []
    first = GF.fit_loss_gmm(losses, groups, n_groups)
    for _ in range(20):
        assert all(map(torch.equal, GF.fit_loss_gmm(losses, groups, n_groups), first))


@pytest.mark.parametrize(("count", "n_groups"), SIZES)
def test_graph_replay_fits_the_current_losses(count, n_groups):
    losses, groups = make_random_losses(count, n_groups, "cuda")
    GF.fit_loss_gmm(losses, groups, n_groups)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fit = GF.fit_loss_gmm(losses, groups, n_groups)
    for _ in range(2):
        losses.sqrt_()
        graph.replay()
        assert all(map(torch.equal, fit, GF.fit_loss_gmm(losses, groups, n_groups)))


def test_fit_runs_on_the_current_stream_without_synchronizing():
    losses, groups = make_random_losses(86_524, 28, "cuda")
    expected = GF.fit_loss_gmm(losses, groups, 28)
    delayed_losses, side_stream = torch.zeros_like(losses), torch.cuda.Stream()
    with torch.cuda.stream(side_stream):
        GF.fit_loss_gmm(
            delayed_losses, groups, 28
        )  # fills this stream's pool, since a first allocation may synchronize
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        delayed_losses.copy_(losses)
        fit = GF.fit_loss_gmm(delayed_losses, groups, 28)
        assert not side_stream.query()
    side_stream.synchronize()
    assert all(map(torch.equal, fit, expected))


def test_concurrent_streams_give_equal_results():
    losses, _ = make_random_losses(1_000_000, 1, "cuda")
    expected = GF.fit_loss_gmm(losses)
    torch.cuda.synchronize()
    fits = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            fits.append(GF.fit_loss_gmm(losses))
    torch.cuda.synchronize()
    assert all(torch.equal(fit.clean_prob, expected.clean_prob) for fit in fits)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_fit_on_another_device_restores_the_current_device():
    losses, _ = make_random_losses(20_000, 1, "cuda:1")
    assert all(parity.ok for parity in compare_gmm(losses, None, 1, "cuda"))
    assert torch.cuda.current_device() == 0


def test_build_without_nvcc_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr(_C, "has_cuda", False)
    losses, groups = make_random_losses(5232, 3, "cuda")
    fit, on_cpu = GF.fit_loss_gmm(losses, groups, 3), GF.fit_loss_gmm(losses.cpu(), groups.cpu(), 3)
    assert all(
        actual.is_cuda and torch.equal(actual.cpu(), expected) for actual, expected in zip(fit, on_cpu, strict=True)
    )


def test_invalid_init_gives_status_not_finite():
    pair = torch.ones(1, 2, device="cuda")
    fit = GF.fit_loss_gmm(make_random_losses(100, 1, "cuda")[0], init=(pair, pair, -pair))
    assert fit.status == GF.GMMStatus.NOT_FINITE


def test_group_id_out_of_range_is_a_device_side_assertion():
    script = (
        "import torch; from gmmhm_fast.functional import fit_loss_gmm;"
        "ids = torch.zeros(9000, dtype=torch.int64); ids[77] = -1;"
        "fit_loss_gmm(torch.rand(9000).cuda(), ids.cuda(), 2); torch.cuda.synchronize()"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert process.returncode != 0
    assert "groups must be from 0 to n_groups - 1" in process.stdout + process.stderr

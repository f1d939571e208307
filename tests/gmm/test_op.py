"""`fit_loss_gmm` as a public function and a `torch.library` op."""

import math

import pytest
import torch

from gmmhm_fast import _C
from gmmhm_fast import functional as GF
from gmmhm_fast.backends import gmm, registry
from gmmhm_fast.diagnostics.kernel_parity import make_random_losses

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LOSSES, GROUPS = make_random_losses(200, 2)
PAIR = torch.ones(1, 2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("use_reference", [False, True])
def test_opcheck(device, use_reference):
    losses, groups = LOSSES.to(device), GROUPS.to(device)
    init = torch.stack(GF.fit_loss_gmm(losses, groups, 2)[:3])
    backend = "reference" if use_reference else device
    torch.library.opcheck(torch.ops.gmmhm.fit_loss_gmm, (losses, groups, 2, 5, 1e-3, 1e-6, init, backend))
    torch.library.opcheck(torch.ops.gmmhm.fit_loss_gmm, (losses.half()[::2], None, 1, 5, 0.0, 0.0, None, backend))


def test_fullgraph_compile_handles_changing_sizes(device):
    def compute_clean_prob(losses, groups):
        return GF.fit_loss_gmm(losses, groups, 2).clean_prob

    compiled = torch.compile(compute_clean_prob, fullgraph=True, backend="aot_eager")
    for count in (100, 150, 170):
        losses, groups = make_random_losses(count, 2, device)
        assert torch.equal(compiled(losses.requires_grad_(), groups), compute_clean_prob(losses, groups))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_dtype_and_stride_gives_float32_without_a_gradient(device, dtype):
    losses = LOSSES.to(device, dtype).requires_grad_()[::2]
    groups = GROUPS.to(device, torch.uint8)[::2]
    with torch.autocast(device):
        fit = GF.fit_loss_gmm(losses, groups, 2)
    expected = GF.fit_loss_gmm(losses.detach().float().contiguous(), groups.long().contiguous(), 2)
    assert all(map(torch.equal, fit, expected))
    assert fit.clean_prob.dtype == torch.float32
    assert not fit.clean_prob.requires_grad


def test_float64_stays_float64(device):
    assert GF.fit_loss_gmm(LOSSES.double().to(device)).means.dtype == torch.float64


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("invalid_id", [-1, 2, 2**32, -(2**63)])
def test_group_id_out_of_range_raises_with_its_value(backend, invalid_id):
    with pytest.raises(ValueError, match=f"groups must be from 0 to n_groups - 1 = 1, not {invalid_id}$"):
        GF.fit_loss_gmm(LOSSES, GROUPS.index_fill(0, torch.tensor(77), invalid_id), 2, backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "init", [(-PAIR, PAIR, PAIR), (0 * PAIR, PAIR, PAIR), (PAIR, math.nan * PAIR, PAIR), (PAIR, PAIR, 0 * PAIR)]
)
def test_invalid_init_raises(backend, init):
    with pytest.raises(ValueError, match="init must be finite, with positive"):
        GF.fit_loss_gmm(LOSSES, init=init, backend=backend)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"losses": [1.0, 2.0]}, TypeError, "losses must be a tensor"),
        ({"losses": GROUPS}, TypeError, "losses must have one of the dtypes"),
        ({"losses": LOSSES[:, None]}, ValueError, r"losses must have shape \[N\]"),
        ({"losses": torch.zeros(1).expand(2**31)}, ValueError, "N under"),
        ({"groups": LOSSES}, TypeError, "groups must have one of the dtypes"),
        ({"groups": GROUPS[1:]}, ValueError, r"groups must have shape \[200\]"),
        ({"groups": GROUPS.to("meta")}, ValueError, "groups is on meta"),
        ({"n_groups": 0}, ValueError, "n_groups must be"),
        ({"max_iter": 2.5}, ValueError, "max_iter must be"),
        ({"tol": -1}, ValueError, "tol must be"),
        ({"reg_covar": math.nan}, ValueError, "reg_covar must be"),
        ({"init": (PAIR, PAIR)}, TypeError, "init must be three tensors"),
        ({"init": (PAIR, PAIR[0], PAIR)}, ValueError, r"means must have shape \[1, 2\]"),
        ({"backend": "triton"}, ValueError, "backend must be one of auto, cpu, cuda, reference"),
        ({"backend": "cuda"}, ValueError, "needs CUDA tensors"),
        ({"backend": "cpu", "losses": LOSSES.double()}, TypeError, "computes in float32"),
    ],
)
def test_invalid_argument_raises_with_its_name(arguments, error, message):
    with pytest.raises(error, match=message):
        GF.fit_loss_gmm(**{"losses": LOSSES} | arguments)


def test_auto_selects_a_kernel_and_falls_back_to_cpu_without_nvcc(monkeypatch):
    monkeypatch.setattr(_C, "has_cuda", True)
    assert [
        registry.select_backend("auto", device, family="gmm")[0] for device in (CPU, CUDA, torch.device("mps"))
    ] == ["cpu", "cuda", "cpu"]
    monkeypatch.setattr(_C, "has_cuda", False)
    assert registry.select_backend("auto", CUDA, family="gmm")[0] == "cpu"
    with pytest.raises(ValueError, match="reinstall with nvcc"):
        registry.select_backend("cuda", CUDA, family="gmm")


def test_binding_rejects_an_undersized_output():
    results = gmm.allocate_results(LOSSES[1:], 1)
    with pytest.raises(ValueError, match="clean_prob must have shape"):
        _C.fit_loss_gmm(LOSSES, None, None, max_iter=1, tol=0, reg_covar=0, thread_count=1, **results._asdict())


def test_status_reasons_are_distinct():
    assert len({status.reason for status in GF.GMMStatus}) == len(GF.GMMStatus)

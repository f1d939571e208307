"""The fused ResNet training pass: on a GPU, or without one in Triton's interpreter."""

import copy

import pytest
import timm
import torch

pytest.importorskip("triton")
from gmmhm_fast.backends.triton import batch_norm as kernels
from gmmhm_fast.backends.triton.launch import ALIGNMENT, Kernel
from gmmhm_fast.diagnostics.fusion_parity import compare_batch_norm, compare_fused_layers
from gmmhm_fast.diagnostics.kernel_parity import compute_relative_error
from gmmhm_fast.fusion.batch_norm import FusedBatchNorm, is_supported
from gmmhm_fast.fusion.resnet import can_fuse, fuse_resnet

CPU = pytest.param("cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter"))
on_every_device = pytest.mark.parametrize("device", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
every_variant = pytest.mark.parametrize(("relu", "residual"), [(False, False), (True, False), (True, True)])


def create_resnet(name, device, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, zero_init_last=False, **options)
    return model.to(device, memory_format=torch.channels_last)


def assert_within_tolerance(errors):
    assert [parity for parity in errors if not parity.ok] == []


@on_every_device
@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(3, 8, 1, 1), (3, 40, 13, 15)])
def test_batch_norm_matches_eager(device, relu, residual, dtype, shape, monkeypatch):
    monkeypatch.setattr(kernels, "CONFIG", kernels.CONFIG._replace(programs=4))  # several steps and several chunks
    assert_within_tolerance(compare_batch_norm(shape, dtype, torch.device(device), relu, residual))


@pytest.mark.gpu
@every_variant
@pytest.mark.parametrize("shape", [(64, 64, 112, 112), (16, 2048, 7, 7), (1, 8, 999, 1001)])
def test_batch_norm_matches_eager_at_full_size(relu, residual, shape):
    assert_within_tolerance(compare_batch_norm(shape, torch.bfloat16, torch.device("cuda"), relu, residual))


@on_every_device
def test_batch_norm_keeps_the_variance_under_a_large_mean_and_propagates_nan(device):
    x = 1000 + torch.randn(4, 8, 9, 9, generator=torch.Generator().manual_seed(0)).to(device)
    x[1, 7, 0, 0] = torch.nan
    norm = torch.nn.BatchNorm2d(8, momentum=1.0, device=device)
    output, _ = FusedBatchNorm(norm, relu=True)(x)
    torch.testing.assert_close(norm.running_var[:7], x.double().var((0, 2, 3))[:7].float(), rtol=1e-4, atol=0)
    assert output.isnan().all((0, 2, 3)).tolist() == [False] * 7 + [True]
    assert norm.num_batches_tracked == 1


@on_every_device
def test_batch_norm_launches_only_aligned_pointers_for_offset_views(device, monkeypatch):
    launch, addresses = Kernel.__call__, []

    def record_addresses(kernel, program_count, arguments, *limits):
        addresses.extend(tensor.data_ptr() for name, tensor in arguments.items() if name.endswith("_ptr"))
        launch(kernel, program_count, arguments, *limits)

    monkeypatch.setattr(Kernel, "__call__", record_addresses)
    x = torch.randn(1 + 2 * 3 * 3 * 8, device=device)[1:].view(2, 3, 3, 8).permute(0, 3, 1, 2)
    output, _ = FusedBatchNorm(torch.nn.BatchNorm2d(8, device=device), relu=True)(x, x)
    output.backward(x)
    assert {address % ALIGNMENT for address in addresses} == {0}
    torch.testing.assert_close(output, (torch.nn.BatchNorm2d(8, device=device)(x) + x).relu())


def test_batch_norm_with_half_precision_or_misaligned_parameters_is_unsupported():
    norm = torch.nn.BatchNorm2d(8)
    assert is_supported(norm)
    norm.weight.data = torch.ones(9)[1:]
    assert not is_supported(norm)
    assert not is_supported(torch.nn.BatchNorm2d(8).bfloat16())


def test_batch_norm_rejects_one_value_per_channel():
    with pytest.raises(ValueError, match="more than one value per channel"):
        FusedBatchNorm(torch.nn.BatchNorm2d(8), relu=True)(torch.ones(1, 8, 1, 1))


@on_every_device
@pytest.mark.parametrize("options", [{}, {"act_layer": "silu", "block_args": {"attn_layer": "se"}}], ids=["relu", "se"])
def test_fused_resnet_matches_float64(device, options):
    model = create_resnet("test_resnet", device, **options)
    exact, keys = copy.deepcopy(model).double(), list(model.state_dict())
    images, upstream = torch.randn(4, 3, 40, 40, device=device), torch.randn(4, model.num_features, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output, expected = fuse_resnet(model, torch.float32)(images), exact(images.double())
        torch.autograd.backward([output, expected], [upstream, upstream.double()])
    assert list(model.state_dict()) == keys
    pairs = [(output.detach(), expected.detach()), *zip(model.buffers(), exact.buffers(), strict=True)]
    pairs += [
        (parameter.grad, exact_parameter.grad)
        for parameter, exact_parameter in zip(model.parameters(), exact.parameters(), strict=True)
    ]
    assert max(compute_relative_error(*pair) for pair in pairs) < 1e-4


@pytest.mark.gpu
def test_weight_gradients_wait_for_a_busy_side_stream():
    model = create_resnet("resnet18", "cuda")
    fused, images = fuse_resnet(model, torch.bfloat16), torch.randn(8, 3, 64, 64, device="cuda")

    def compute_gradients():
        return torch.autograd.grad(fused(images).float().square().sum(), list(model.parameters()))

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = [gradient.clone() for gradient in compute_gradients()]
        torch.autograd.grad(fused(-images).sum(), list(model.parameters()))  # overwrites the freed blocks
        with torch.cuda.stream(fused.layer4_convolutions.stream):
            torch.cuda._sleep(1_000_000_000)
        assert all(map(torch.equal, compute_gradients(), expected))


@on_every_device
def test_compare_fused_layers_restores_the_buffers(device):
    model = create_resnet("test_resnet", device)
    state = copy.deepcopy(model.state_dict())
    errors = list(compare_fused_layers(fuse_resnet(model, torch.float32), torch.randn(4, 3, 16, 16, device=device)))
    assert any(parity.result.startswith("residual gradient") for parity in errors)
    assert_within_tolerance(errors)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model.bn1.register_forward_hook(print),
        lambda model: model.bn1.eval(),
        lambda model: model.set_grad_checkpointing(),
    ],
    ids=["hook", "eval", "checkpointing"],
)
def test_can_fuse_is_false_where_fusion_would_change_behaviour(modify):
    model = create_resnet("test_resnet", "cpu")
    assert can_fuse(model)
    modify(model)
    assert not can_fuse(model)

"""The checks before a GPU run's first step. Without a GPU they are run on the CPU kernels."""

import pytest
import torch

from gmmhm_fast import _C, Trainer
from gmmhm_fast.backends import gmm, registry
from gmmhm_fast.data.loaders import producers
from gmmhm_fast.training.preflight import KernelMismatchError, check_kernels
from tests.support import create_tiny_config

on_every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run_preflight(trainer):
    session = trainer.session
    check_kernels(session.config, session.data, session.context, session.dtype)


def create_checked_trainer(config, output_directory):
    trainer = Trainer(config, output_directory)
    if config.device == "cpu":  # on a GPU the constructor must do it
        run_preflight(trainer)
    return trainer


def corrupt_result(monkeypatch, owner, name, corrupt):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: corrupt(original(*args, **kwargs)))


@on_every_device
@pytest.mark.parametrize("data", ["class_directories", "findings_csv"])
@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"method": "hm", "preset": "paper", "loader": "cpu"}])
def test_correct_kernels_pass_and_consume_no_random_state(request, tmp_path, device, data, settings):
    trainer = create_checked_trainer(
        create_tiny_config(request.getfixturevalue(data), device=device, **settings), tmp_path
    )
    state = torch.get_rng_state()
    run_preflight(trainer)
    assert torch.equal(torch.get_rng_state(), state)


@on_every_device
def test_wrong_loss_gradient_stops_the_run_and_the_named_setting_avoids_it(
    class_directories, tmp_path, monkeypatch, device
):
    backend = registry.load_backend(registry.select_backend("auto", torch.device(device))[0])
    corrupt_result(
        monkeypatch, backend, "apply_jacobian", lambda gradients: [1.001 * gradient for gradient in gradients]
    )
    with pytest.raises(KernelMismatchError, match=r"kernel of mc_cross_entropy .* 1.0e-03.* --backend reference"):
        create_checked_trainer(create_tiny_config(class_directories, device=device), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    create_checked_trainer(create_tiny_config(class_directories, device=device, backend="reference"), tmp_path / "run")


@on_every_device
def test_wrong_em_kernel_stops_the_run(class_directories, tmp_path, monkeypatch, device):
    corrupt_result(monkeypatch, gmm, "fit_loss_gmm", lambda fit: fit._replace(clean_prob=1 - fit.clean_prob))
    with pytest.raises(KernelMismatchError, match=r"kernel of fit_loss_gmm .* clean_prob .* --backend reference"):
        create_checked_trainer(create_tiny_config(class_directories, device=device), tmp_path)


def test_kernel_that_raises_is_named(class_directories, tmp_path, monkeypatch):
    monkeypatch.delattr(registry.load_backend("cpu"), "cross_entropy")
    with pytest.raises(KernelMismatchError, match=r"mc_cross_entropy failed: AttributeError.* --backend reference"):
        create_checked_trainer(create_tiny_config(class_directories), tmp_path)


@on_every_device
def test_wrong_loader_stops_the_run(class_directories, tmp_path, monkeypatch, device):
    owner = producers if device == "cpu" else pytest.importorskip("gmmhm_fast.data.loaders.resample_triton")
    corrupt_result(monkeypatch, owner, "resample", lambda images: images.flip(3))
    with pytest.raises(KernelMismatchError, match=r"resample kernel .* worst pixel .* --loader cpu"):
        create_checked_trainer(create_tiny_config(class_directories, device=device), tmp_path)


@pytest.mark.gpu
def test_wrong_batch_norm_kernel_stops_the_run(class_directories, tmp_path, monkeypatch):
    kernels = pytest.importorskip("gmmhm_fast.backends.triton.batch_norm")
    corrupt_result(monkeypatch, kernels, "backward", lambda gradients: (1.01 * gradients[0], *gradients[1:]))
    with pytest.raises(KernelMismatchError, match=r"batch normalization .* input gradient .* --no-fuse-layers"):
        Trainer(create_tiny_config(class_directories, device="cuda", fuse_layers=True), tmp_path / "fused").fit()
    Trainer(
        create_tiny_config(class_directories, device="cuda", fuse_layers=False, epochs=1), tmp_path / "unfused"
    ).fit()


def test_dali_passes_on_images_with_fine_texture(class_directories, tmp_path):
    pytest.importorskip("nvidia.dali")
    assert (
        create_checked_trainer(
            create_tiny_config(class_directories, loader="dali", image_size=8), tmp_path
        ).session.data.dataset.loader_name
        == "dali"
    )


def test_auto_on_rocm_selects_backends_without_nvidia_code(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(_C, "has_cuda", True)
    device = torch.device("cuda")
    assert (registry.select_backend("auto", device)[0], registry.select_backend("auto", device, family="gmm")[0]) == (
        "reference",
        "cpu",
    )
    for family, backend in ("monte_carlo", "triton"), ("gmm", "cuda"):
        with pytest.raises(ValueError, match="needs an NVIDIA GPU: on ROCm, pass backend='auto'"):
            registry.select_backend(backend, device, family=family)

"""The fast step on a GPU, against eager float32 on the reference backend."""

from dataclasses import replace

import pytest
import torch

from gmmhm_fast import Trainer, load_run
from tests.support import (
    create_tiny_config,
    get_losses,
    interrupt_before_epoch,
    read_checkpoint,
    run_torchrun,
    run_training,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*without a graph")]


def create_gpu_config(data, **settings):
    return create_tiny_config(data, **{"device": "cuda", "learning_rate": 0.005} | settings)


def create_eager_config(config):
    return replace(config, precision="fp32", cuda_graphs=False, backend="reference")


@pytest.mark.parametrize(
    ("data", "settings", "tolerance"),
    [
        ("class_directories", {"precision": "fp32"}, 0.02),
        ("class_directories", {"precision": "bf16", "estimator": "mc", "samples": 10_000}, 0.05),
        ("class_directories", {"precision": "fp16", "method": "hm"}, 0.1),  # the scaler may skip its first steps
        ("class_directories", {"precision": "bf16", "optimizer": "adamw", "learning_rate": 3e-4}, 0.05),
        ("class_directories", {"freeze_backbone": True}, 0.02),
        ("findings_csv", {"precision": "bf16"}, 0.05),
        ("class_directories", {"precision": "fp32", "fuse_layers": True}, 0.02),
        ("class_directories", {"precision": "bf16", "fuse_layers": True}, 0.05),
    ],
    ids=["fp32", "bf16", "fp16", "adamw", "frozen", "multilabel", "fused-fp32", "fused-bf16"],
)
def test_captured_step_matches_eager_float32(request, tmp_path, data, settings, tolerance):
    config = create_gpu_config(request.getfixturevalue(data), **settings)
    captured, reference = (
        run_training(config, tmp_path / "fast"),
        run_training(create_eager_config(config), tmp_path / "slow"),
    )
    assert (captured.step.use_cuda_graph, captured.metrics["backend"]) == (True, "triton")
    assert get_losses(captured) == pytest.approx(get_losses(reference), rel=tolerance)
    assert get_losses(captured)[-1] < get_losses(captured)[0]
    assert captured.curves[-1]["val_loss"] == pytest.approx(reference.curves[-1]["val_loss"], rel=2 * tolerance)
    assert (captured.tracker.epochs_seen.cpu() == reference.tracker.epochs_seen.cpu()).all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_capture_restores_state(class_directories, tmp_path, precision):
    """One step at learning rate 0 must be the only one that the statistics have seen."""
    trainer = Trainer(create_gpu_config(class_directories, precision=precision), tmp_path)
    before = [parameter.clone() for parameter in trainer.session.model.parameters()]
    batch, image_count = next(trainer.loader.iterate_epoch())
    trainer.step.start_epoch(0)
    trainer.step(batch, image_count, 0.0)
    assert all(map(torch.equal, before, trainer.session.model.parameters()))
    assert trainer.network.backbone.bn1.num_batches_tracked == 1
    assert trainer.step.loss_sum.item() == pytest.approx(
        trainer.tracker.history.recorded[batch.indices + 1].sum().item()
    )
    assert trainer.step.scaler.get_scale() in (1, 2**16, 2**15)


@pytest.mark.parametrize(("precision", "graphs"), [("bf16", True), ("bf16", False), ("fp16", False)])
def test_epoch_has_no_host_synchronization(class_directories, tmp_path, precision, graphs):
    trainer = Trainer(create_gpu_config(class_directories, precision=precision, cuda_graphs=graphs), tmp_path)
    trainer.step.start_epoch(0)
    try:
        for batch, image_count in trainer.loader.iterate_epoch():
            trainer.step(batch, image_count, 0.01)
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step.loss_sum.item() > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_resume_and_predict_on_gpu(class_directories, tmp_path, precision):
    config = create_gpu_config(class_directories, precision=precision)
    whole = run_training(config, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "interrupted"), 3).fit()
    assert len(read_checkpoint(tmp_path / "interrupted")[1]["curves"]) == 2
    resumed = run_training(config, tmp_path / "interrupted", resume=True)
    assert get_losses(resumed) == pytest.approx(get_losses(whole), rel=0.03)
    assert resumed.step.scaler.state_dict().keys() == whole.step.scaler.state_dict().keys()

    on_device, on_cpu = (
        load_run(tmp_path / "interrupted", device).predict(class_directories / "test") for device in ("cuda", "cpu")
    )
    assert on_device.to_numpy() == pytest.approx(on_cpu.to_numpy(), abs=5e-3)
    assert load_run(tmp_path / "interrupted").evaluate(resamples=0)["accuracy"] == resumed.metrics["test"]["accuracy"]


def test_synchronizing_backbone_trains_without_graph(class_directories, tmp_path):
    def synchronize_with_host(module, inputs):
        inputs[0].sum().item()

    trainer = Trainer(create_gpu_config(class_directories), tmp_path)
    trainer.network.backbone.register_forward_pre_hook(synchronize_with_host)
    with pytest.warns(UserWarning, match="without a graph"):
        trainer.fit()
    assert get_losses(trainer)[-1] < get_losses(trainer)[0]


def test_captured_ddp_over_nccl_matches_single_process(class_directories, tmp_path):
    """With as many processes as there are GPUs, up to two."""
    config = create_gpu_config(class_directories, backbone="test_convnext", precision="bf16")
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    run_torchrun(
        min(torch.cuda.device_count(), 2), "train", "--config", tmp_path / "config.yaml", "--out", tmp_path / "ddp"
    )
    curves = read_checkpoint(tmp_path / "ddp")[1]["curves"]
    assert [record["loss"] for record in curves] == pytest.approx(
        get_losses(run_training(config, tmp_path / "one")), rel=0.03
    )

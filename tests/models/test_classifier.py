"""Building a classifier, and fusing it for inference."""

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from gmmhm_fast import TrainConfig
from gmmhm_fast.labels.task import MULTI_CLASS
from gmmhm_fast.models.batch_norm import fuse_batch_norm
from gmmhm_fast.models.classifier import build_classifier


def count_batch_norms(network):
    return sum(isinstance(module, nn.BatchNorm2d) for module in network.modules())


@pytest.mark.parametrize(
    ("backbone", "remaining_count"),
    [("resnet18", 0), ("test_resnet", 1), ("seresnext26d_32x4d", 1), ("test_efficientnet", None)],
)
def test_fuse_batch_norm_keeps_logits_and_original_network(backbone, remaining_count):
    torch.manual_seed(0)
    network, _ = build_classifier(
        TrainConfig(backbone=backbone, weights="none", method="ce", image_size=32), 3, MULTI_CLASS
    )
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1)
    images = torch.randn(2, 3, 32, 32)
    before, fused = network(images), fuse_batch_norm(network)
    assert count_batch_norms(fused) == (count_batch_norms(network) if remaining_count is None else remaining_count)
    torch.testing.assert_close(fused(images), before, rtol=1e-4, atol=1e-5)
    assert torch.equal(network(images), before)


def test_cached_weights_load_without_hub_request(tmp_path, monkeypatch):
    source, repository = timm.create_model("test_resnet"), tmp_path / "models--timm--test_resnet.r160_in1k"
    for directory in ("refs", "snapshots/abc"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    save_file(source.state_dict(), repository / "snapshots/abc/model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda *_, **__: pytest.fail("queried the hub"))
    network, _ = build_classifier(TrainConfig(backbone="test_resnet", method="ce", image_size=32), 3, MULTI_CLASS)
    assert torch.equal(network.backbone.layer4[0].conv1.weight, source.layer4[0].conv1.weight)

"""`--weights FILE` for timm's registry, and the error when pretrained weights are unavailable."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from gmmhm_fast import TrainConfig
from gmmhm_fast.models.backbones.timm_models import load_backbone


def load_weights(name, weights, directory):
    save_file(weights, directory / "weights.safetensors")
    return load_backbone(TrainConfig(backbone=name, weights=directory / "weights.safetensors")).module


@pytest.mark.parametrize("name", ["levit_128s", "repvit_m0_9", "test_efficientnet"])
def test_timm_file_loads_with_any_classifier_layers(tmp_path, name):
    weights = timm.create_model(name, num_classes=7).state_dict()
    loaded = load_weights(name, weights, tmp_path).state_dict()
    assert loaded.keys() < weights.keys()
    assert all(tensor.equal(weights[key]) for key, tensor in loaded.items())


def test_incomplete_or_larger_file_is_rejected(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    for removed in ("layer2.0.conv1.weight", "bn1.running_var"):
        with pytest.raises(ValueError, match=f"does not hold weights of test_resnet: the weights lack {removed}"):
            load_weights("test_resnet", {key: weights[key] for key in weights if key != removed}, tmp_path)
    with pytest.raises(ValueError, match=r"the architecture has no layer2\.1\.conv1\.weight"):
        load_weights("test_resnet", weights | {"layer2.1.conv1.weight": torch.zeros(1)}, tmp_path)
    with pytest.raises(ValueError, match="it has no tensors"):
        load_weights("test_resnet", {}, tmp_path)


def test_offline_error_names_existing_repository(monkeypatch):
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda *_, **__: {}["offline"])
    with pytest.raises(OSError, match=r"the model\.safetensors of timm/test_resnet\.r160_in1k on Hugging Face"):
        load_backbone(TrainConfig(backbone="test_resnet"))
    with pytest.raises(ValueError, match="timm has no pretrained weights of levit_512,"):
        load_backbone(TrainConfig(backbone="levit_512"))

"""The pretrained weights of a ResNet that is about to be quantized, read without the slow import of timm."""

from collections.abc import Mapping

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.models.backbones import find_backbone_source, timm_models
from gmmhm_fast.models.extractor import Extractor, load_extractor
from gmmhm_fast.models.resnet_layers import (
    POOLED_STAGES,
    TORCHVISION_RESNETS,
    TORCHVISION_TAG,
    get_convolution_shapes,
    list_layers,
    list_stage_outputs,
)
from gmmhm_fast.utils.errors import convert_errors


class ResNetWeights(nn.Module):
    """Holds the state dict of timm's ResNet in place of the network, which `load_extractor` builds if it is needed."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weights = weights


def read_pretrained_resnet(config: TrainConfig) -> Extractor | None:
    """Return an extractor of `ResNetWeights`, if `config` selects a frozen ResNet with torchvision's weights."""
    name, _, tag = config.backbone.partition(".")
    is_known = name in TORCHVISION_RESNETS and tag == TORCHVISION_TAG and config.weights == "pretrained"
    if not (is_known and config.freeze_backbone and find_backbone_source(config.backbone) is timm_models.SOURCE):
        return None
    if path := timm_models.find_cached_weights_file(f"timm/{config.backbone}"):
        with convert_errors(f"cannot read the weights in {path}"):
            weights = {key: tensor for key, tensor in load_file(path).items() if not key.startswith("fc.")}
    else:
        with torch.random.fork_rng([]):  # so that the head's initialization is the same after a download
            weights = load_extractor(config).module.get_submodule("model").state_dict()
    shapes = get_convolution_shapes(weights)
    feature_count = sum(shapes[name][0] for name in list_stage_outputs(list_layers(shapes))[-POOLED_STAGES:])
    return Extractor(ResNetWeights(weights), feature_count, Preprocessing(config.image_size), None)

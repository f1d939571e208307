"""`Extractor`: a classifier's backbone and its preprocessing, loaded from its source or restored from a stored file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gmmhm_fast.artifacts.files import select_prefix
from gmmhm_fast.artifacts.model_file import Architecture
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.models.backbones import create_stored_module, find_backbone_source
from gmmhm_fast.models.int8.network import restore_int8_resnet
from gmmhm_fast.models.resnet_layers import POOLED_STAGES, is_int8

EXTERNAL_ARCHITECTURE = {"source": "features"}  # of a run on features that another program computed


class Extractor(NamedTuple):
    """`module` maps images to features [B, feature_count]. With EXTERNAL_ARCHITECTURE it is the identity."""

    module: nn.Module
    feature_count: int
    preprocessing: Preprocessing
    architecture: Architecture | None


class PooledStages(nn.Module):
    """Concatenates the spatial means of a backbone's last stages. Stored digests depend on this class's `repr`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def has_stages(self) -> bool:
        return hasattr(self.model, "forward_intermediates")

    def compute_stages(self, images: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(images, indices=POOLED_STAGES, intermediates_only=True)

    def forward(self, images: Tensor) -> Tensor:
        if not self.has_stages:
            return self.model(images)
        return torch.cat([stage.mean(dim=(2, 3)) for stage in self.compute_stages(images)], dim=1)


def load_extractor(config: TrainConfig) -> Extractor:
    """Load `config.backbone` from its source, in evaluation mode."""
    module, mean, std, architecture = find_backbone_source(config.backbone).load_backbone(config)
    return _create_extractor(module, config, Preprocessing(config.image_size, mean, std), architecture)


def restore_extractor(
    config: TrainConfig, preprocessing: Preprocessing, architecture: Architecture | None, weights: Mapping[str, Tensor]
) -> Extractor:
    """Rebuild a stored extractor whose module has the state dict `weights`, without access to its source."""
    if architecture and is_int8(architecture):
        network = restore_int8_resnet(architecture["shapes"], select_prefix("model", weights))
        return _create_extractor(network, config, preprocessing, architecture)
    module = create_stored_module(config, architecture, weights)
    extractor = _create_extractor(module, config, preprocessing, architecture)
    extractor.module.load_state_dict(weights)
    return extractor


def create_external_extractor(feature_count: int, image_size: int) -> Extractor:
    """Return the extractor of a run on external features. Its images are still decoded, for the checks and report."""
    return Extractor(nn.Identity(), feature_count, Preprocessing(image_size), EXTERNAL_ARCHITECTURE)


@torch.no_grad()
def _create_extractor(
    module: nn.Module, config: TrainConfig, preprocessing: Preprocessing, architecture: Architecture | None
) -> Extractor:
    module = PooledStages(module) if config.freeze_backbone else module
    try:
        feature_count = module.eval()(torch.zeros(1, 3, config.image_size, config.image_size)).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"{config.backbone} cannot take an image_size of {config.image_size}: {error}") from error
    return Extractor(module, feature_count, preprocessing, architecture)

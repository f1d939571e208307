"""The registry of backbone sources. To add one, define a `BackboneSource` in a new module and list it here."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from gmmhm_fast.config import TrainConfig
from gmmhm_fast.models.backbones import repository_models, timm_models
from gmmhm_fast.models.backbones.size_limit import check_numbers, limit_module_size
from gmmhm_fast.models.backbones.source import Architecture, BackboneSource
from gmmhm_fast.utils.errors import convert_errors

BACKBONE_SOURCES = [
    repository_models.SOURCE,
    timm_models.SOURCE,  # stays last: it accepts every name, and reports the unknown ones
]


def find_backbone_source(name: str) -> BackboneSource:
    """Return the first source that accepts `name`."""
    return next(source for source in BACKBONE_SOURCES if source.accepts_name(name))


def create_stored_module(
    config: TrainConfig, architecture: Architecture | None, weights: Mapping[str, Tensor]
) -> nn.Module:
    """Return the module that a stored file describes, with random weights and without access to the network.

    `config` and `architecture` are untrusted. `weights`, the file's tensors, bound the size of the module.
    """
    if architecture is None:
        # A source with `create_module` would read a directory or the hub for its names.
        offline_sources = (source for source in BACKBONE_SOURCES if not source.create_module)
        source = next(source for source in offline_sources if source.accepts_name(config.backbone))
        return source.load_backbone(replace(config, weights="none")).module
    with convert_errors(f"the stored architecture of {config.backbone} is invalid"), torch.random.fork_rng([]):
        factories = {source.name: source.create_module for source in BACKBONE_SOURCES if source.create_module}
        create_module = factories[architecture["source"]]
        check_numbers(architecture)
        with torch.device("meta"), limit_module_size(weights):
            create_module(architecture, config.image_size)
        return create_module(architecture, config.image_size)

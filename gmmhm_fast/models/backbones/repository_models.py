"""Backbones from a directory or from the Hugging Face Hub. Their config.json selects timm or transformers."""

import json

import torch
from torch import nn

from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.models.backbones import timm_models, transformers_models
from gmmhm_fast.models.backbones.repository import (
    CONFIG_FILE,
    ModelRepository,
    is_repository_name,
    read_weights_file,
    resolve_directory,
)
from gmmhm_fast.models.backbones.size_limit import check_numbers
from gmmhm_fast.models.backbones.source import Architecture, Backbone, BackboneSource
from gmmhm_fast.utils.errors import convert_errors

SOURCE_NAME = "repository"
# Each has `read_architecture(repository)` and `create_module(architecture, image_size, weights)`.
_LIBRARIES = {"timm": timm_models, "transformers": transformers_models}


def load_backbone(config: TrainConfig) -> Backbone:
    timm_models.check_weights_file(config)
    repository = ModelRepository(config.backbone)
    if not repository.config.keys() & {"architecture", "model_type"}:
        raise ValueError(
            f"the {CONFIG_FILE} of {config.backbone} has neither timm's `architecture` nor transformers' `model_type`"
        )
    library_name = "timm" if "architecture" in repository.config else "transformers"
    library = _LIBRARIES[library_name]
    with convert_errors(f"cannot use the backbone {config.backbone}"):
        description = {"source": SOURCE_NAME, "library": library_name, **library.read_architecture(repository)}
        architecture = json.loads(json.dumps(description))  # the module is built from exactly what will be stored
        check_numbers(architecture)
        preprocessing = Preprocessing(config.image_size, architecture.pop("mean"), architecture.pop("std"))
    weights = None
    if config.weights != "none":
        location = config.weights if config.has_weights_file else config.backbone
        with convert_errors(f"cannot read the weights in {location}"):
            weights = read_weights_file(config.weights) if config.has_weights_file else repository.read_weights()
    # The random state is restored, so that a head is initialized equally after loading and after `create_module`.
    with convert_errors(f"cannot use the backbone {config.backbone}"), torch.random.fork_rng([]):
        module = library.create_module(architecture, config.image_size, weights)
    return Backbone(module, preprocessing.mean, preprocessing.std, architecture)


def create_module(architecture: Architecture, image_size: int) -> nn.Module:
    return _LIBRARIES[architecture["library"]].create_module(architecture, image_size, None)


SOURCE = BackboneSource(
    accepts_name=is_repository_name,
    load_backbone=load_backbone,
    resolve_name=lambda config: resolve_directory(config.backbone) or config.backbone,
    create_module=create_module,
    name=SOURCE_NAME,
)

"""timm's models: by a name in its registry, or from the config.json of a repository.

Each function imports timm itself: that takes two seconds, and a quantized ResNet does not need it.
"""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import huggingface_hub
from torch import Tensor, nn

from gmmhm_fast.config import TrainConfig
from gmmhm_fast.models.backbones.repository import ModelRepository, read_weights_file
from gmmhm_fast.models.backbones.source import Architecture, Backbone, BackboneSource
from gmmhm_fast.models.backbones.timm_weights import create_with_weights
from gmmhm_fast.models.resnet_layers import TORCHVISION_RESNETS, TORCHVISION_TAG
from gmmhm_fast.utils.errors import convert_errors
from gmmhm_fast.utils.messages import format_suggestion

# The fields of `pretrained_cfg` that affect the module. The others locate weights, or describe the classes.
_STORED_FIELDS = ("input_size", "fixed_input_size", "first_conv", "classifier")


def resolve_name(config: TrainConfig) -> str:
    """Return the backbone's name with the tag of torchvision's weights, if it has them: they transfer better."""
    if config.weights != "pretrained" or "." in config.backbone:
        return config.backbone
    name = f"{config.backbone}.{TORCHVISION_TAG}"
    if config.backbone in TORCHVISION_RESNETS:
        return name
    import timm

    return name if name in timm.list_pretrained() else config.backbone


def check_weights_file(config: TrainConfig) -> None:
    if config.has_weights_file and not os.path.isfile(config.weights):
        raise FileNotFoundError(f"weights must be pretrained, none or a file, and there is no file {config.weights}")


def load_backbone(config: TrainConfig) -> Backbone:
    import timm

    name = config.backbone
    _check_name(name)
    check_weights_file(config)
    options: dict[str, Any] = {"num_classes": 0}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = config.image_size
    if config.has_weights_file:
        with convert_errors(f"{config.weights} does not hold weights of {name}"):
            model = create_with_weights(name, read_weights_file(config.weights), options)
    else:
        model = timm.create_model(name, **options) if config.weights == "none" else _load_pretrained(name, options)
    return Backbone(model, tuple(model.pretrained_cfg["mean"]), tuple(model.pretrained_cfg["std"]))


def read_architecture(repository: ModelRepository) -> dict[str, Any]:
    """Return the input of `create_module`, with the `mean`, `std` and `input_size` that the weights expect."""
    import timm
    from timm.models._hub import load_model_config_from_path  # the parser of `local-dir:`, which has no public name

    fields, name, arguments = load_model_config_from_path(repository.directory)
    fields = timm.models.PretrainedCfg().to_dict(remove_null=False) | fields
    if (channel_count := fields["input_size"][0]) != 3:
        raise ValueError(f"in_chans={channel_count}, and a backbone must take 3 channels")
    return {
        "name": name,
        "arguments": arguments,
        "pretrained_cfg": {field: fields[field] for field in _STORED_FIELDS},
        "input_size": fields["input_size"][-1],
        "mean": fields["mean"],
        "std": fields["std"],
    }


def create_module(architecture: Architecture, image_size: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
    """Build the model of an untrusted `architecture`, with random weights if `weights` is None."""
    import timm

    name, arguments = architecture["name"], architecture["arguments"]
    _check_name(name)
    # The factories' own parameters name files and URLs to load. A nested mapping could pass them to a submodel.
    factories = timm.create_model, timm.models.build_model_with_cfg
    reserved = {"device", "dtype"}.union(*(inspect.signature(factory).parameters for factory in factories))
    if rejected := [key for key, value in arguments.items() if key in reserved or isinstance(value, dict)]:
        raise ValueError(f"model_args must not set {rejected[0]}")
    stored_fields = {field: architecture["pretrained_cfg"][field] for field in _STORED_FIELDS}
    fields = {field: tuple(value) if isinstance(value, list) else value for field, value in stored_fields.items()}
    options = {**arguments, "pretrained_cfg": fields, "num_classes": 0}
    if fields["fixed_input_size"] or "img_size" in arguments:
        options["img_size"] = image_size
    return timm.create_model(name, **options) if weights is None else create_with_weights(name, weights, options)


def _check_name(name: str) -> None:
    """Accept only timm's own registry: it would fetch the configuration of a name such as hf-hub:owner/model."""
    import timm

    if not timm.is_model(name) or ("." in name and name not in timm.list_models(include_tags=True)):
        known_names = timm.list_models(include_tags="." in name)
        raise ValueError(f"timm has no backbone {name!r}{format_suggestion(name, known_names)}")


def _load_pretrained(name: str, options: dict[str, Any]) -> Any:
    import timm

    source = timm.get_pretrained_cfg(name)
    if source is None or not source.has_weights:
        raise ValueError(f"timm has no pretrained weights of {name}, so pass --weights FILE or --weights none")
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=_find_cached_weights(source), **options)
    except Exception as error:  # timm and the hub's client raise many exception types
        hub_file = f"the {source.hf_hub_filename or 'model.safetensors'} of {source.hf_hub_id} on Hugging Face"
        remedy = f"pass --weights FILE ({hub_file if source.hf_hub_id else source.url}) or --weights none"
        raise OSError(f"cannot get the pretrained weights of {name}, so {remedy}: {error}") from error


def _find_cached_weights(source: Any) -> dict[str, Any]:
    """Return an overlay for weights in the hub's cache. Without it timm queries the hub, and times out if offline."""
    if not source.hf_hub_id or source.hf_hub_filename or "@" in source.hf_hub_id:
        return {}
    path = find_cached_weights_file(source.hf_hub_id)
    return {"file": path, "custom_load": False} if path else {}


def find_cached_weights_file(hub_id: str) -> str | None:
    """Return the path of the repository's model.safetensors in the hub's cache, without a request."""
    path = huggingface_hub.try_to_load_from_cache(hub_id, "model.safetensors")
    return path if isinstance(path, str) else None


SOURCE = BackboneSource(accepts_name=lambda name: True, load_backbone=load_backbone, resolve_name=resolve_name)

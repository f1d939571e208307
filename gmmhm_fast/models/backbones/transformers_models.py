"""The image encoders of Hugging Face transformers, which is an optional dependency."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from gmmhm_fast.models.backbones.repository import ModelRepository
from gmmhm_fast.models.backbones.source import Architecture

type Pooling = Literal["pooler", "class token", "token mean", "stages"]

# The pooling of each supported `model_type`, as in its classification model. Other types are refused: some fetch a
# submodel in their constructor, mask patches at random, or take inputs other than a square image.
POOLING_BY_MODEL_TYPE: dict[str, Pooling] = {
    "beit": "pooler",
    "bit": "stages",
    "chinese_clip_vision_model": "pooler",
    "clip_vision_model": "pooler",
    "convnext": "stages",
    "convnextv2": "stages",
    "deit": "class token",
    "dinov2": "pooler",
    "dinov2_with_registers": "pooler",
    "dinov3_vit": "pooler",
    "ijepa": "token mean",
    "regnet": "stages",
    "resnet": "stages",
    "siglip_vision_model": "pooler",
    "swin": "pooler",
    "swinv2": "pooler",
    "vit": "class token",  # its pooler is a dense layer that most checkpoints omit
    "vit_msn": "class token",
}
PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class PooledEncoder(nn.Module):
    """Maps images [B, 3, S, S] to one vector [B, F] with a transformers `model`, which is called with `options`."""

    def __init__(self, model: nn.Module, pooling: Pooling, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.pooling, self.options = model, pooling, dict(options)

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(images, **self.options)
        if self.pooling == "class token":
            return outputs.last_hidden_state[:, 0]
        if self.pooling == "token mean" or outputs.pooler_output is None:  # SigLIP's pooler is optional
            return outputs.last_hidden_state.mean(dim=1)
        return outputs.pooler_output.flatten(1)


class StagedEncoder(PooledEncoder):
    """A convolutional network, which also provides its stages to `PooledStages` as timm's models do."""

    def forward_intermediates(self, images: Tensor, indices: int, intermediates_only: bool) -> list[Tensor]:
        """Return the feature maps [B, C, H, W] of the last `indices` stages."""
        return list(self.model(images, output_hidden_states=True).hidden_states[-indices:])


def read_architecture(repository: ModelRepository) -> dict[str, Any]:
    """Return the input of `create_module`, with the `mean`, `std` and `input_size` that the weights expect."""
    content = repository.config
    if "auto_map" in content:
        raise ValueError("its config.json has an `auto_map` to its own code, which is never run: use --features")
    model_type = content["model_type"]
    with _import_transformers() as transformers:
        if f"{model_type}_vision_model" in POOLING_BY_MODEL_TYPE:  # an image and a text encoder
            config = transformers.CONFIG_MAPPING[model_type](**content).vision_config
            model_type += "_vision_model"
        else:
            config = _get_config_class(transformers, model_type)(**content)
        if config.num_channels != 3:
            raise ValueError(f"num_channels={config.num_channels}, and a backbone must take 3 channels")
        fields = _select_fields(transformers, type(config), config.to_dict())
        return {"name": model_type, "arguments": fields, **_read_preprocessing(transformers, repository)}


def create_module(architecture: Architecture, image_size: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
    """Build the encoder of an untrusted `architecture`, with random weights if `weights` is None."""
    with _import_transformers() as transformers:
        config_class = _get_config_class(transformers, architecture["name"])
        config = config_class(**_select_fields(transformers, config_class, architecture["arguments"]))
        model_class, pooling = transformers.MODEL_MAPPING[config_class], POOLING_BY_MODEL_TYPE[architecture["name"]]
        options = _select_forward_options(model_class, config, image_size)
        arguments = {}
        if pooling in ("class token", "token mean") and _has_parameter(model_class.__init__, "add_pooling_layer"):
            arguments["add_pooling_layer"] = False
        if weights is None:
            model = model_class(config, **arguments)
        else:
            model = _create_with_weights(model_class, config, weights, arguments)
    for name, parameter in model.named_parameters():
        if name.endswith("mask_token"):  # only pretraining uses it, and DDP requires a gradient for every parameter
            parameter.requires_grad_(False)
    return (StagedEncoder if pooling == "stages" else PooledEncoder)(model, pooling, options)


@contextmanager
def _import_transformers() -> Iterator[Any]:
    """Yield the package with its progress bars and load reports disabled: the callers report every mismatch."""
    try:
        import transformers
    except ImportError:
        raise ImportError("this backbone needs transformers: run `pip install transformers`") from None
    logging = transformers.utils.logging
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def _get_config_class(transformers: Any, model_type: str) -> Any:
    if model_type not in POOLING_BY_MODEL_TYPE:
        supported = ", ".join(name.removesuffix("_vision_model") for name in POOLING_BY_MODEL_TYPE)
        raise ValueError(f"model_type={model_type!r} is not one of {supported}: pass its features with --features")
    return transformers.CONFIG_MAPPING[model_type]


def _select_fields(transformers: Any, config_class: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the hyperparameters that `config_class` declares.

    The other keys hold a local path, class names, a dtype, or an attention kernel that transformers would download.
    """
    declared, inherited = (
        {field.name for field in dataclasses.fields(cls)} for cls in (config_class, transformers.PreTrainedConfig)
    )
    return {name: value for name, value in values.items() if name in declared - inherited and not name.startswith("_")}


def _read_preprocessing(transformers: Any, repository: ModelRepository) -> dict[str, Any]:
    """Return the image processor's normalization for pixels in [0, 1], and its output size if that is one number."""
    if repository.find_file(*PREPROCESSOR_FILES) is None:
        raise ValueError(f"it has no {PREPROCESSOR_FILES[0]}, so its normalization is unknown: save its processor too")
    processor = transformers.AutoImageProcessor.from_pretrained(
        repository.directory, trust_remote_code=False, local_files_only=True
    )
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    pixel_range = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = ((np.broadcast_to(values, 3) / pixel_range).tolist() for values in (mean, std))
    size = (processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size) or {}
    return {"input_size": size.get("height") or size.get("shortest_edge"), "mean": mean, "std": std}


def _select_forward_options(model_class: Any, config: Any, image_size: int) -> dict[str, Any]:
    """Return the options with which the model takes images of `image_size`, or raise `ValueError`."""
    if not hasattr(config, "patch_size") or image_size == getattr(config, "image_size", None):
        return {}
    patch_size = int(np.lcm.reduce(np.ravel(config.patch_size)))
    if image_size % patch_size:  # the patch embedding would drop the last rows and columns
        raise ValueError(
            f"image_size={image_size} is not a multiple of its patch_size={patch_size}: "
            f"pass --image-size {max(round(image_size / patch_size), 1) * patch_size}"
        )
    return {"interpolate_pos_encoding": True} if _has_parameter(model_class.forward, "interpolate_pos_encoding") else {}


def _create_with_weights(model_class: Any, config: Any, weights: Mapping[str, Tensor], arguments: Any) -> Any:
    """transformers converts the key names, and would leave a layer that `weights` lack random."""
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(weights),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **arguments,
    )
    if missing_keys := [key for key in report["missing_keys"] if not key.endswith("mask_token")]:
        raise ValueError(f"the weights lack {min(missing_keys)}")
    if report["mismatched_keys"]:
        key, stored_shape, expected_shape = min(report["mismatched_keys"])
        raise ValueError(f"{key} has the shape {list(stored_shape)}, and the architecture needs {list(expected_shape)}")

    def remove_layer_indices(key: str) -> str:
        return re.sub(r"\.\d+\.", "..", key.removeprefix(f"{model.base_model_prefix}."))

    # Classifiers and text encoders are unused. More layers of the encoder itself mean a wrong config.json.
    patterns = set(map(remove_layer_indices, model.state_dict()))
    if extra_keys := [key for key in report["unexpected_keys"] if remove_layer_indices(key) in patterns]:
        raise ValueError(f"the architecture has no {min(extra_keys)}")
    return model


def _has_parameter(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters

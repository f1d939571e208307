"""A plain ResNet as a list of convolutions, derived from the names of its weights. It needs no torch."""

import itertools
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

IMAGES = "images"  # the `input` of the first layer
STEM = "conv1"  # the first layer. Its output passes through max pooling with a size of 3 and a stride of 2
STAGE_COUNT = 4
POOLED_STAGES = 3  # of any frozen backbone: the last stage alone is too specific to ImageNet's classes
BATCH_NORM_EPSILON = 1e-5

INT8_SOURCE = "int8-resnet"  # the `source` in the architecture of a quantized ResNet
MAX_LEVEL = 255  # of its activations
PADDING_LEVEL = 114  # the gray level around a quantized ResNet's input: ImageNet's mean
SHORTCUT_GAIN = 2  # a quantized shortcut convolution has twice the step of the sum, since its values are signed

# timm's other ResNets have deep stems, grouped convolutions, attention or anti-aliasing.
_PLAIN_NAME = re.compile(r"(resnet(18|26|34|50|101|152|200)|wide_resnet(50|101)_2)(\.\w+)?")
TORCHVISION_TAG = "tv_in1k"  # timm's tag of torchvision's weights, which expect ImageNet's normalization
TORCHVISION_RESNETS = (
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "wide_resnet50_2",
    "wide_resnet101_2",
)


class Layer(NamedTuple):
    """A convolution and its batch normalization, then the addition of `residual`, then a ReLU unless `is_shortcut`."""

    name: str  # of the convolution, in timm
    norm_name: str
    input: str  # the name of an earlier layer, or IMAGES
    stride: int = 1
    residual: str | None = None  # the name of an earlier layer
    stage: int = 0  # from 1 to STAGE_COUNT, and 0 for the stem

    @property
    def is_shortcut(self) -> bool:
        return "downsample" in self.name

    @property
    def residual_gain(self) -> int:
        """The factor of `residual` in a quantized network."""
        return SHORTCUT_GAIN if "downsample" in (self.residual or "") else 1


def is_plain_resnet(backbone_name: str) -> bool:
    """Return whether `list_layers` describes the timm model `backbone_name`."""
    return _PLAIN_NAME.fullmatch(backbone_name) is not None


def is_int8(architecture: Mapping[str, Any] | None) -> bool:
    return architecture is not None and architecture.get("source") == INT8_SOURCE


def list_layers(module_names: Container[str]) -> list[Layer]:
    """Return the layers in execution order. `module_names` include each convolution's, as in `layer1.0.conv1`."""
    layers = [Layer(STEM, "bn1", IMAGES, stride=2)]
    for stage in range(1, STAGE_COUNT + 1):
        for block in itertools.count():
            prefix, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            if f"{prefix}.conv1" not in module_names:
                break
            source = residual = layers[-1].name
            if f"{prefix}.downsample.0" in module_names:
                residual = f"{prefix}.downsample.0"
                layers.append(Layer(residual, f"{prefix}.downsample.1", source, stride, stage=stage))
            depth = 3 if f"{prefix}.conv3" in module_names else 2
            for index in range(1, depth + 1):
                layer = Layer(f"{prefix}.conv{index}", f"{prefix}.bn{index}", source, stage=stage)
                layers.append(layer._replace(stride=stride) if index == depth - 1 else layer)
                source = layer.name
            layers[-1] = layers[-1]._replace(residual=residual)
    return layers


def get_convolution_shapes(weights: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the output channels, input channels and kernel size of each convolution in a timm ResNet's weights."""
    names = [layer.name for layer in list_layers({key.rpartition(".")[0] for key in weights})]
    return {name: list(weights[f"{name}.weight"].shape[:3]) for name in names}


def find_last_readers(layers: list[Layer]) -> dict[str, Layer]:
    """Return the layer after which each output can be freed, by the output's name. The last output has none."""
    return {name: layer for layer in layers for name in (layer.input, layer.residual) if name}


def list_stage_outputs(layers: list[Layer]) -> list[str]:
    """Return the name of each stage's last layer."""
    return list({layer.stage: layer.name for layer in layers if layer.stage}.values())

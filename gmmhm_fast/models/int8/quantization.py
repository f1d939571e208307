"""Post-training quantization of a plain ResNet, with activation ranges from a sample of images."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from gmmhm_fast.data import Preprocessing
from gmmhm_fast.models.int8.network import Int8ResNet
from gmmhm_fast.models.resnet_layers import (
    BATCH_NORM_EPSILON,
    IMAGES,
    MAX_LEVEL,
    SHORTCUT_GAIN,
    STEM,
    Layer,
    find_last_readers,
    get_convolution_shapes,
)

# Without VNNI, x86 adds two products in 16 bits, with saturation: 2 · 64 · 255 is the most that fits.
MAX_WEIGHT = 64
MULTIPLIER_BITS = 4
MIN_MULTIPLIER = 2**-12  # so that float32 resolves half of a multiplier's last bit in any sum up to MAX_LEVEL
SHORTCUT_ZERO_LEVEL = 128
MIN_CHANNEL_RATIO = 1 / 16  # the lowest ratio of a channel's maximum to its layer's that sets its range


class FloatLayer(NamedTuple):
    """A convolution with its batch normalization fused."""

    weight: Tensor
    bias: Tensor


class Calibration(NamedTuple):
    """Statistics of each layer's output channels over the sample, by the layer's name."""

    maxima: dict[str, Tensor]
    means: dict[str, Tensor]  # [B, C], over the positions of each image


@torch.no_grad()
def quantize_resnet(
    weights: Mapping[str, Tensor], preprocessing: Preprocessing, batches: Iterable[Tensor]
) -> tuple[Int8ResNet, dict[str, Tensor]]:
    """Quantize the state dict of a timm ResNet on the CPU, for normalized images like `batches` of [B, 3, S, S].

    Returns:
        The quantized network, and the float network's spatial means [N, C] of the N images, by layer name.
    """
    network = Int8ResNet(get_convolution_shapes(weights)).eval()
    layers = network.layers
    float_layers = {layer.name: _fuse_layer(weights, layer) for layer in layers}
    calibration = _calibrate_layers(layers, float_layers, batches)
    gain, offset = torch.tensor([preprocessing.gain, preprocessing.bias])
    network.pixel_scale, network.pixel_offset = 1 / gain, -offset / gain
    steps = _select_steps(layers, calibration.maxima) | {IMAGES: gain}
    for layer, convolution in zip(layers, network.convolutions, strict=True):
        (weight, bias), step = float_layers[layer.name], steps[layer.name]
        input_means = calibration.means[layer.input].mean(dim=0)
        mean_outputs = (weight.sum(dim=(2, 3)) @ input_means + bias) / step
        mean_levels = (input_means - offset if layer.name == STEM else input_means) / steps[layer.input]
        weight = weight * steps[layer.input][:, None, None] / step[:, None, None, None]
        integers, multiplier = _quantize_weight(weight, layer.name == STEM)
        # The bias restores the mean output, which the rounding of the weights has shifted.
        bias = mean_outputs - integers.sum(dim=(2, 3)) @ mean_levels * multiplier
        bias += SHORTCUT_ZERO_LEVEL * (layer.is_shortcut - SHORTCUT_GAIN * (layer.residual_gain > 1))
        unit = _get_last_bit(multiplier).clamp_max(1 / 2)
        tensors = {"weight": integers, "multiplier": multiplier, "bias": ((bias / unit).floor() + 0.5) * unit}
        convolution.load_state_dict(tensors | {"step": step})
    return network, calibration.means


def _fuse_layer(weights: Mapping[str, Tensor], layer: Layer) -> FloatLayer:
    mean, variance, scale, shift = (
        weights[f"{layer.norm_name}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
    )
    convolution = weights[f"{layer.name}.weight"]
    weight, bias = fuse_conv_bn_weights(convolution, None, mean, variance, BATCH_NORM_EPSILON, scale, shift)
    return FloatLayer(weight.detach().cpu().contiguous(memory_format=torch.channels_last), bias.detach().cpu())


def _calibrate_layers(
    layers: list[Layer], float_layers: dict[str, FloatLayer], batches: Iterable[Tensor]
) -> Calibration:
    maxima: dict[str, Tensor] = {}
    means: dict[str, list[Tensor]] = {}
    last_readers = find_last_readers(layers)

    def record_output(name: str, values: Tensor) -> Tensor:
        positions = values.flatten(2).mT
        maximum = positions.amax(dim=1).amax(dim=0)
        maxima[name] = maximum.maximum(maxima.get(name, maximum))
        means.setdefault(name, []).append(positions.mean(dim=1))
        return values

    for images in batches:
        outputs = {IMAGES: record_output(IMAGES, images.cpu())}
        for layer in layers:
            weight, bias = float_layers[layer.name]
            values = F.conv2d(outputs[layer.input], weight, bias, layer.stride, weight.shape[-1] // 2)
            if layer.residual:
                values += outputs[layer.residual]
            values = F.max_pool2d(values, 3, 2, 1) if layer.name == STEM else values
            outputs = {name: output for name, output in outputs.items() if last_readers[name] is not layer}
            outputs[layer.name] = record_output(layer.name, values if layer.is_shortcut else values.relu_())
    return Calibration(maxima, {name: torch.cat(values) for name, values in means.items()})


def _select_steps(layers: list[Layer], maxima: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the activation per level [C] of each layer's output. The terms of a chain of sums share theirs.

    A channel's range is the geometric mean of its own maximum and its layer's. That splits the disparity of the
    channels between the activations and the next layer's weights, and leaves room in a channel that the sample misses.
    """
    chains = {layer.name: [layer.name] for layer in layers}
    for layer in layers:
        if layer.residual:
            chains[layer.name] = chains[layer.residual]
            chains[layer.name].append(layer.name)
    steps = {}
    for layer in layers:
        channel_maxima = torch.stack([maxima[name] for name in chains[layer.name]]).amax(dim=0)
        maximum = channel_maxima.max().clamp_min(1e-12)
        step = (channel_maxima / maximum).clamp_min(MIN_CHANNEL_RATIO).sqrt() * maximum / MAX_LEVEL
        steps[layer.name] = step * SHORTCUT_GAIN if layer.is_shortcut else step
    return steps


def _quantize_weight(weight: Tensor, is_stem: bool) -> tuple[Tensor, Tensor]:
    """Return integers [O, I, K, K] as float32, and their multipliers [O].

    The stem's sums over the color channels are the kernels for gray images, and stay within MAX_WEIGHT too.
    Its green weights absorb the rounding errors of those sums, which are less than 3.
    """
    gray_weight = weight.sum(dim=1, keepdim=True) if is_stem else None
    peaks = (weight if gray_weight is None else torch.cat([weight, gray_weight], dim=1)).abs().amax(dim=(1, 2, 3))
    multiplier = (peaks / (MAX_WEIGHT - 3 * is_stem)).clamp_min(MIN_MULTIPLIER)
    multiplier = (multiplier / _get_last_bit(multiplier)).ceil() * _get_last_bit(multiplier)
    divisor = multiplier[:, None, None, None]
    if gray_weight is None:
        return (weight / divisor).round_(), multiplier
    integers = _round_kernels(weight / divisor)
    integers[:, 1:2] += _round_kernels(gray_weight / divisor) - integers.sum(dim=1, keepdim=True)
    return integers, multiplier


def _get_last_bit(multiplier: Tensor) -> Tensor:
    return torch.ldexp(torch.ones_like(multiplier), multiplier.frexp().exponent - MULTIPLIER_BITS)


def _round_kernels(values: Tensor) -> Tensor:
    """Round each kernel of [O, I, K, K] so that its sum is rounded too: an edge filter must ignore the brightness."""
    kernels = values.flatten(2)
    floors = kernels.floor()
    remainders = kernels - floors
    ranks = remainders.argsort(dim=2, descending=True).argsort(dim=2)
    return (floors + (ranks < remainders.sum(dim=2, keepdim=True).round())).view(values.shape)

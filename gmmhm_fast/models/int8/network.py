"""`Int8ResNet`: a quantized ResNet that returns the same values on every device.

Each layer computes clamp(round(conv(x, weight · multiplier) + bias + gain · residual), 0, 255) from inputs in 0..255.
The multipliers have four significant bits and the biases are odd multiples of half their last bit. So float32 holds
every sum exactly and none is a tie, and oneDNN's integer kernels agree with a float32 convolution.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmmhm_fast.models.resnet_layers import (
    IMAGES,
    INT8_SOURCE,
    MAX_LEVEL,
    PADDING_LEVEL,
    STEM,
    find_last_readers,
    list_layers,
    list_stage_outputs,
)
from gmmhm_fast.nn.linear import disable_autocast


@cache
def has_integer_kernels() -> bool:
    """Return whether oneDNN has vectorized int8 convolutions for this CPU."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Int8Convolution(nn.Module):
    """One layer. It runs oneDNN's kernel on uint8 inputs, and a differentiable equivalent on floating-point ones."""

    def __init__(self, out_channels: int, in_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(out_channels, in_channels, kernel_size, kernel_size, dtype=torch.int8))
        self.multiplier, self.bias = nn.Buffer(torch.ones(out_channels)), nn.Buffer(torch.zeros(out_channels))
        self.step = nn.Buffer(torch.ones(out_channels))  # the float network's activation per output level
        self._packed_weights: dict[int, Tensor] = {}  # in oneDNN's layout, by input channel count

    def forward(self, levels: Tensor, stride: int, padding: int, residual: Tensor | None, gain: int) -> Tensor:
        """A uint8 `residual` is overwritten."""
        if levels.dtype == torch.uint8:
            return self.run_integer_kernel(levels, self.weight, stride, padding, residual, gain)
        weight = self.weight * self.multiplier[:, None, None, None]
        values = F.conv2d(levels, weight, self.bias, stride, padding)
        return _round_levels(values if residual is None else values + gain * residual)

    def run_integer_kernel(
        self, levels: Tensor, weight: Tensor, stride: int, padding: int, residual: Tensor | None = None, gain: int = 1
    ) -> Tensor:
        geometry = [stride] * 2, [padding] * 2, [1, 1], 1  # then the dilation and the group count
        if (packed := self._packed_weights.get(levels.shape[1])) is None:
            packed = torch.ops.onednn.qconv_prepack(weight.contiguous(), self.multiplier, 1, 0, *geometry, levels.shape)
            self._packed_weights[levels.shape[1]] = packed
        inputs = levels, 1.0, 0, packed, self.multiplier, torch.zeros(1, dtype=torch.int64)
        options = self.bias, *geometry, 1.0, 0, None
        if residual is None:
            return torch.ops.onednn.qconv2d_pointwise(*inputs, *options, "none", [], "")
        return torch.ops.onednn.qconv2d_pointwise.binary(*inputs, residual, *options, gain, 0, "sum", 1, None, [], "")

    def _load_from_state_dict(self, *args: Any) -> None:
        self._packed_weights = {}
        super()._load_from_state_dict(*args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed_weights": {}}  # oneDNN's tensors cannot be copied


class Int8ResNet(nn.Module):
    """Maps normalized images to the outputs of its stages, with the interface that `PooledStages` uses.

    Args:
        shapes: The output channels, input channels and kernel size of each convolution, by its name in timm.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        self.layers, self.architecture = list_layers(shapes), {"source": INT8_SOURCE, "shapes": shapes}
        self.convolutions = nn.ModuleList(Int8Convolution(*shapes[layer.name]) for layer in self.layers)
        # The inverse of the normalization: level = image · pixel_scale + pixel_offset.
        self.pixel_scale, self.pixel_offset = nn.Buffer(torch.ones(3)), nn.Buffer(torch.zeros(3))

    def forward_intermediates(self, images: Tensor, indices: int, intermediates_only: bool = True) -> list[Tensor]:
        """Return float32 [B, C, H, W] for each of the last `indices` stages."""
        names, stages = list_stage_outputs(self.layers)[-indices:], []
        last_readers = find_last_readers(self.layers)
        with disable_autocast(images.device):
            outputs = {IMAGES: self._convert_to_levels(images.float())}
            for layer, convolution in zip(self.layers, self.convolutions, strict=True):
                assert isinstance(convolution, Int8Convolution)
                if layer.name == STEM:
                    levels = _apply_stem(convolution, outputs[IMAGES])
                else:
                    residual, padding = outputs.get(layer.residual or ""), convolution.weight.shape[-1] // 2
                    levels = convolution(outputs[layer.input], layer.stride, padding, residual, layer.residual_gain)
                if layer.name in names:
                    stages.append(levels * convolution.step[:, None, None])
                outputs = {name: value for name, value in outputs.items() if last_readers[name] is not layer}
                outputs[layer.name] = levels
        return stages

    def _convert_to_levels(self, images: Tensor) -> Tensor:
        """Return the pixels in 0..255: as uint8 if the integer kernels can run, and otherwise as float32."""
        is_traced = images.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or not (images.is_cpu and has_integer_kernels()):
            return _round_levels(images * self.pixel_scale[:, None, None] + self.pixel_offset[:, None, None])
        # Whole rows of interleaved channels, since an innermost dimension of 3 is not vectorized.
        rows, width = images.permute(0, 2, 3, 1).flatten(2), images.shape[3]
        levels = (rows * self.pixel_scale.repeat(width)).add_(self.pixel_offset.repeat(width)).round_()
        return levels.clamp_(0, MAX_LEVEL).short().byte().unflatten(2, (width, 3)).permute(0, 3, 1, 2)


def restore_int8_resnet(shapes: Mapping[str, Sequence[int]], weights: Mapping[str, Tensor]) -> Int8ResNet:
    """Return the network of a stored file. `shapes` is untrusted, so nothing is allocated by it."""
    if len(shapes) > len(weights):
        raise ValueError(f"the architecture is larger than the {len(weights):,} stored tensors")
    with torch.device("meta"):
        network = Int8ResNet(shapes)
    network.load_state_dict(weights, assign=True)
    return network


def _round_levels(values: Tensor) -> Tensor:
    """Round and clamp to 0..255. The gradient passes through the rounding, as saliency maps need."""
    values = values.clamp(0, MAX_LEVEL)
    return values.detach().round() + (values - values.detach()) if values.requires_grad else values.round()


def _apply_stem(convolution: Int8Convolution, levels: Tensor) -> Tensor:
    """Apply the 7 × 7 convolution with a stride of 2, and the max pooling."""
    if levels.dtype != torch.uint8:
        return F.max_pool2d(convolution(F.pad(levels, [3] * 4, value=PADDING_LEVEL), 2, 0, None, 1), 3, 2, 1)
    if levels[:, 0].equal(levels[:, 1]) and levels[:, 0].equal(levels[:, 2]):
        # One channel needs a third of the products, and the kernel is efficient once 2 × 2 pixels are 4 channels.
        padding = 3, 3 + levels.shape[3] % 2, 3, 3 + levels.shape[2] % 2
        pairs = F.pad(levels[:, 0], padding, value=PADDING_LEVEL).view(torch.int16)
        blocks = torch.stack([pairs[:, ::2], pairs[:, 1::2]], dim=3).view(torch.uint8).permute(0, 3, 1, 2)
        weight = F.pixel_unshuffle(F.pad(convolution.weight.sum(1, keepdim=True, dtype=torch.int8), (0, 1, 0, 1)), 2)
        levels = convolution.run_integer_kernel(blocks, weight, 1, 0)
    else:
        levels = convolution(F.pad(levels, [3] * 4, value=PADDING_LEVEL), 2, 0, None, 1)
    # torch's `max_pool2d` rejects large channels-last uint8 tensors, and its quantized one needs a deprecated dtype.
    return _pool_rows(_pool_rows(levels).mT).mT.contiguous(memory_format=torch.channels_last)


def _pool_rows(levels: Tensor) -> Tensor:
    """Return the maximum of each even row of [B, C, H, W] and its neighbors."""
    even, odd = levels[:, :, ::2].clone(), levels[:, :, 1::2]
    even[:, :, : odd.shape[2]].clamp_min_(odd)
    even[:, :, 1:].clamp_min_(odd[:, :, : even.shape[2] - 1])
    return even

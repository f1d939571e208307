"""Heat maps of the regions that drive a run's model: activation times gradient, summed over the channels.

For features that are spatial means, as a CNN's are, this is the class activation map (Zhou et al. 2016). Gradients
flow only from the logit to the last spatial layer, so a map costs about one forward pass.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmmhm_fast.data import load_file_batches
from gmmhm_fast.evaluation.run import load_run
from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.models.extractor import PooledStages
from gmmhm_fast.models.int8.network import Int8Convolution

MAP_SIDE = 16
DEFAULT_MULTIPLY_ADDS = 60e9  # of all maps together: 33 for ResNet-18 at 224 px, or about 2 CPU-seconds
_BATCH_SIZE = 8
_MAX_PREFIX_TOKENS = 8  # a class token and registers


def compute_heat_maps(
    run: Path, paths: Sequence[str], class_indices: Sequence[int], count: int | None
) -> Iterator[np.ndarray]:
    """Yield uint8 [MAP_SIDE, MAP_SIDE] for the first `count` images, or for as many as DEFAULT_MULTIPLY_ADDS covers.

    A map spans the whole image, and shows where the evidence for its class is above the image's mean. There are no
    maps if the run has no backbone, or the backbone has no spatial layer.
    """
    model = load_run(run, "cpu")
    if not model.network.has_backbone:
        return
    mapper = HeatMapper(model.network, model.preprocessing.size, model.multilabel)
    count = int(DEFAULT_MULTIPLY_ADDS // mapper.multiply_adds) if count is None else count
    for batch in load_file_batches(paths[:count], model.preprocessing, _BATCH_SIZE) if mapper.has_layer else ():
        yield from mapper.compute_maps(batch.images, torch.tensor(class_indices)[batch.indices])


class HeatMapper:
    """Finds the last spatial layer of any backbone by tracing one image. It consumes `network`.

    Attributes:
        multiply_adds: The cost of one image in the backbone's convolutions and linear layers.
    """

    @torch.enable_grad()
    def __init__(self, network: Classifier, image_size: int, multilabel: bool) -> None:
        self._backbone, self._multilabel = network.requires_grad_(False).backbone, multilabel
        self._classify_features, network.backbone = network, nn.Identity()
        self.multiply_adds, outputs = 1, []
        self._has_stages = isinstance(self._backbone, PooledStages) and self._backbone.has_stages

        def record_output(module: nn.Module, _: Any, output: Any) -> None:
            if isinstance(module, nn.Conv2d | nn.Linear | Int8Convolution):
                self.multiply_adds += output.numel() * module.weight[0].numel()
            # Attention weights [B, heads, T, T], which pass through these modules, look like a feature map.
            if isinstance(output, Tensor) and not isinstance(module, nn.Dropout | nn.Identity | nn.Softmax):
                outputs.append((module, output))

        handles = [module.register_forward_hook(record_output) for module in self._backbone.modules()]
        image = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
        features = self._backbone(image.requires_grad_(not self._has_stages))
        for handle in handles:
            handle.remove()
        self._layer = next(
            (module for module, output in reversed(outputs) if _has_spatial_gradient(features, output)), None
        )

    @property
    def has_layer(self) -> bool:
        return self._has_stages or self._layer is not None

    @torch.enable_grad()
    def compute_maps(self, images: Tensor, class_indices: Tensor) -> np.ndarray:
        """Return uint8 [B, MAP_SIDE, MAP_SIDE] for images [B, 3, S, S] and a class or finding [B] for each."""
        if isinstance(self._backbone, PooledStages) and self._has_stages:
            activations = [stage.detach().requires_grad_() for stage in self._backbone.compute_stages(images)]
            features = torch.cat([stage.mean(dim=(2, 3)) for stage in activations], dim=1)
        else:
            activations, features = self._trace_layer(images)
        logits = self._classify_features(features)
        if not self._multilabel:  # a softmax ignores what all logits share
            logits = logits - logits.mean(dim=1, keepdim=True)
        gradients = torch.autograd.grad(logits.gather(1, class_indices[:, None]).sum(), activations)
        maps = torch.zeros(len(images), 1, MAP_SIDE, MAP_SIDE)
        for activation, gradient in zip(activations, gradients, strict=True):
            if (grid := _sum_channels(activation.detach() * gradient)) is not None:
                density = grid[:, None] * grid[0].numel()  # per unit area, so that stages of any resolution add up
                maps += nn.functional.interpolate(density, MAP_SIDE, mode="bilinear", antialias=True)
        maps = (maps - maps.mean(dim=(2, 3), keepdim=True)).relu()[:, 0]
        return (255 * maps / maps.amax(dim=(1, 2), keepdim=True)).nan_to_num().round().byte().numpy()

    def _trace_layer(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the layer's last output as a leaf of the graph, and the backbone's features [B, F]."""
        leaves = []

        def detach_output(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            leaves.append(output.detach().requires_grad_())
            return leaves[-1].clone()  # the next operation may be in-place

        assert self._layer is not None
        with self._layer.register_forward_hook(detach_output):
            features = self._backbone(images)
        return leaves[-1:], features


def _has_spatial_gradient(features: Tensor, output: Tensor) -> bool:
    """False for a transformer's last layers if only the class token is pooled: their patches affect nothing."""
    if not output.requires_grad or len(output) != 1 or _sum_channels(output) is None:
        return False
    (gradient,) = torch.autograd.grad(features[0, ::2].square().sum(), output, retain_graph=True, allow_unused=True)
    return gradient is not None and (grid := _sum_channels(gradient.abs())) is not None and bool(grid.any())


def _sum_channels(values: Tensor) -> Tensor | None:
    """Return [B, H, H] for [B, C, H, H], [B, H, H, C] or tokens [B, prefix + H², C]; None if there is no H > 1."""
    if values.ndim == 4 and values.shape[2] in (values.shape[3], values.shape[1]):
        grid = values.sum(dim=1 if values.shape[2] == values.shape[3] else 3)
        return grid if grid.shape[1] > 1 else None
    if values.ndim == 3 and (side := math.isqrt(values.shape[1])) > 1:
        prefix_count = values.shape[1] - side**2
        return values[:, prefix_count:].sum(dim=2).view(-1, side, side) if prefix_count <= _MAX_PREFIX_TOKENS else None
    return None

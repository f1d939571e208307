"""The features on which a model's outlier detector is fitted and applied, from the pass that computes its logits.

A trained backbone's output keeps little but the class: on it, the detector marked no noise image among X-rays. So a
whole network supplies the two stages before its last. A frozen backbone's output already includes them.
"""

import threading
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gmmhm_fast.models.batch_norm import fuse_batch_norm
from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.models.extractor import PooledStages

_STAGES = slice(-3, -1)


class FeatureRecorder:
    """Runs an inference copy of `network`, which must be in evaluation mode. Threads may call it concurrently."""

    def __init__(self, network: Classifier) -> None:
        self._network = cast(Classifier, fuse_batch_norm(network))
        self._thread_state = threading.local()
        for module, channel_count in [*_find_stages(self._network.backbone), (self._network.backbone, None)]:
            module.register_forward_hook(partial(self._record_output, channel_count))

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [B, C] and the features [B, F]."""
        self._thread_state.outputs = outputs = list[Tensor]()
        logits = self._network(inputs)
        return logits, torch.cat(outputs[:-1] or outputs, dim=1)

    def _record_output(self, channel_count: int | None, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """Append the mean over positions of [B, F, H, W], [B, H, W, F] or [B, T, F]; or [B, F] as it is."""
        values = output[0] if isinstance(output, tuple | list) else output
        if values.ndim == 4 and channel_count in (None, values.shape[1]):
            values = values.movedim(1, -1)
        self._thread_state.outputs.append(values.reshape(len(values), -1, values.shape[-1]).mean(dim=1))


def _find_stages(backbone: nn.Module) -> list[tuple[nn.Module, int | None]]:
    """Return modules and their channel counts: by timm's description, or else from the outermost list of blocks."""
    if isinstance(backbone, PooledStages):
        return []
    modules = dict(backbone.named_modules())
    if entries := list(getattr(backbone, "feature_info", ()))[_STAGES]:
        return [(modules[entry["module"]], entry["num_chs"]) for entry in entries if entry["module"] in modules]
    blocks = next((module for module in modules.values() if isinstance(module, nn.ModuleList) and len(module) > 1), ())
    return [(block, None) for block in list(blocks)[_STAGES]]

"""Loading of a state dict into a timm model, with a check that every layer received its weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook


def create_with_weights(name: str, weights: Mapping[str, Tensor], options: Mapping[str, Any]) -> Any:
    """Return `timm.create_model(name, **options)` with `weights`, which may include a classifier of any size.

    timm converts older key names and resizes position embeddings. It then loads non-strictly, which would leave the
    layers that a wrong file lacks random, so this function raises `ValueError` for those.
    """
    import timm

    if not weights:  # timm would download its own
        raise ValueError("it has no tensors")
    overlay = {"state_dict": dict(weights), "num_classes": 1}  # unlike the model's 0, so timm drops the classifier
    with _record_load_results() as results:
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    model.pretrained_cfg.pop("state_dict", None)  # a second copy of the weights
    missing_keys, unexpected_keys = map(set, results[-1])
    buffer_names = dict(model.named_buffers(remove_duplicate=False)).keys()
    # Constructors compute every buffer but the batch statistics, and timm's releases differ in which they save.
    derived_keys = {key for key in buffer_names if not key.endswith(("running_mean", "running_var"))}
    if missing_keys := missing_keys - derived_keys:
        raise ValueError(f"the weights lack {min(missing_keys)}")
    if unexpected_keys := unexpected_keys - derived_keys:
        # The classifier may include layers that `pretrained_cfg["classifier"]` does not name, such as LeViT's norms.
        with torch.device("meta"):
            unexpected_keys -= timm.create_model(name, **{**options, "num_classes": 1}).state_dict().keys()
    classifier_prefixes = model.pretrained_cfg.get("classifier") or ()
    if unexpected_keys := {key for key in unexpected_keys if not key.startswith(classifier_prefixes)}:
        raise ValueError(f"the architecture has no {min(unexpected_keys)}")
    return model


@contextmanager
def _record_load_results() -> Iterator[list[Any]]:
    """Record the (missing keys, unexpected keys) of `load_state_dict` on modules constructed in this context."""
    results: list[Any] = []
    with ExitStack() as handles:

        def add_load_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
            handles.enter_context(parent.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)))

        handles.enter_context(register_module_module_registration_hook(add_load_hook))
        yield results

"""Bounds on a stored architecture, so that a small file cannot request a module that exhausts time or memory."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

MAX_NUMBER = 2**18  # of layers, channels or pixels. Constructors build lists of such lengths before their first layer
# Constructors also register tensors that are not stored: index buffers, and layers that they replace.
_SIZE_FACTOR, _EXTRA_TENSORS, _EXTRA_ELEMENTS = 4, 256, 2**27


def check_numbers(value: Any) -> None:
    """Raise `ValueError` if the JSON `value` contains NaN, or a number whose magnitude exceeds MAX_NUMBER."""
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            check_numbers(item)
    elif isinstance(value, int | float) and not abs(value) <= MAX_NUMBER:
        raise ValueError(f"the architecture has the value {value}, and the maximum is {MAX_NUMBER:,}")


@contextmanager
def limit_module_size(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Raise `ValueError` as soon as the modules constructed on the meta device are far larger than `weights`."""
    max_tensor_count = _SIZE_FACTOR * len(weights) + _EXTRA_TENSORS
    remaining_elements = _SIZE_FACTOR * sum(tensor.numel() for tensor in weights.values()) + _EXTRA_ELEMENTS
    tensor_counter = itertools.count(1)

    def count_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal remaining_elements
        if tensor is not None and tensor.is_meta:  # the hooks are global, and other threads may construct modules
            remaining_elements -= tensor.numel()
            if next(tensor_counter) > max_tensor_count or remaining_elements < 0:
                raise ValueError(f"the architecture is larger than the {len(weights):,} stored tensors")

    with (
        module_hooks.register_module_parameter_registration_hook(count_tensor),
        module_hooks.register_module_buffer_registration_hook(count_tensor),
    ):
        yield

"""Argument checks of the ops. None of them synchronizes with a device."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.reference.monte_carlo import SamplingOptions
from gmmhm_fast.reference.noise import DISTRIBUTIONS, MAX_SOBOL_CHANNELS, SOBOL_BITS
from gmmhm_fast.utils.validation import check_choice

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
SOFTMAX_ESTIMATORS = ("mc", "sobol")
SIGMOID_ESTIMATORS = ("mc", "sobol", "quadrature")
MAX_SAMPLES = 2**SOBOL_BITS
_INTEGER_TYPES = (int, np.integer)


def check_dtype(name: str, value: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = ", ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
        raise TypeError(f"{name} must have one of the dtypes {allowed}, not {value.dtype}")


def check_tensor(
    name: str,
    value: Tensor,
    dtypes: Collection[torch.dtype],
    shape: tuple[int, ...],
    primary: Tensor,
    primary_name: str = "loc",
) -> None:
    """Check the dtype and shape of `value`, and that it is on the device of the op's `primary` input."""
    check_dtype(name, value, dtypes)
    if value.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, not {list(value.shape)} "
            f"({primary_name} has shape {list(primary.shape)})"
        )
    if value.device != primary.device:
        raise ValueError(f"{name} is on {value.device}, but {primary_name} is on {primary.device}")


def broadcast_to_loc(name: str, value: Tensor, loc: Tensor) -> Tensor:
    """A numeric tensor expanded to [B, C]."""
    dtypes = (*FLOATS, *INTEGERS, torch.bool)
    check_dtype(name, value, dtypes)
    if value.shape != loc.shape:
        pairs = zip(value.shape[::-1], loc.shape[::-1], strict=False)
        if value.dim() <= 2 and all([size == 1 or size == expected_size for size, expected_size in pairs]):
            value = value.expand_as(loc)
    check_tensor(name, value, dtypes, loc.shape, loc)
    return value


def check_gaussians(loc: Tensor, diag: Tensor | None, factors: Tensor | None, has_positions: bool = False) -> None:
    """Check the logit distribution, whose `loc` is [B, C], or [B, P, C] with `has_positions`."""
    axes, axis_count = ("B, P, C", 3) if has_positions else ("B, C", 2)
    check_dtype("loc", loc, FLOATS)
    if loc.dim() != axis_count or loc.shape[1] == 0 or loc.shape[-1] == 0:
        contents = "position and class" if has_positions else "class"
        raise ValueError(f"loc must have shape [{axes}] with at least one {contents}, not {list(loc.shape)}")
    if diag is not None:
        check_tensor("diag", diag, FLOATS, loc.shape, loc)
    if factors is not None:
        check_dtype("factors", factors, FLOATS)
        if factors.dim() != axis_count + 1:
            raise ValueError(f"factors must have shape [{axes}, R], not {list(factors.shape)}")
        check_tensor("factors", factors, FLOATS, (*loc.shape, factors.shape[-1]), loc)


def check_class_targets(
    loc: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float
) -> None:
    """Check the arguments that a loss shares with `F.cross_entropy`. The classes are on the last axis of `loc`."""
    check_dtype("target", target, INTEGERS + FLOATS)
    if target.is_floating_point():
        check_tensor("a target of probabilities", target, FLOATS, loc.shape, loc)
    else:
        check_tensor("a target of classes", target, INTEGERS, loc.shape[:-1], loc)
    if weight is not None:
        check_tensor("weight", weight, FLOATS, loc.shape[-1:], loc)
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, not {ignore_index!r}")
    if not isinstance(label_smoothing, (float, int)) or not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")


def check_options(options: SamplingOptions, estimators: Collection[str], loc: Tensor, channel_count: int) -> None:
    temperature, samples, estimator, shared_noise, seed, row_ids, _, distribution = options
    if isinstance(temperature, Tensor):
        check_dtype("temperature", temperature, FLOATS)
        if temperature.numel() != 1:
            raise ValueError(f"temperature must hold one value, not shape {list(temperature.shape)}")
        torch._assert_async(temperature > 0, "temperature must be positive")
    elif not isinstance(temperature, (float, np.floating, *_INTEGER_TYPES)) or not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive number, not {temperature!r}")
    if not isinstance(samples, _INTEGER_TYPES) or not 1 <= samples <= MAX_SAMPLES:
        raise ValueError(f"samples must be an int from 1 to {MAX_SAMPLES:,}, not {samples!r}")
    check_choice("estimator", estimator, estimators)
    check_choice("distribution", distribution, DISTRIBUTIONS)
    if estimator == "quadrature" and distribution != "normal":
        raise ValueError(f"estimator='quadrature' needs distribution='normal', not {distribution!r}: use 'sobol'")
    if estimator == "sobol" and channel_count > MAX_SOBOL_CHANNELS:
        raise ValueError(
            f"estimator='sobol' covers C + R up to {MAX_SOBOL_CHANNELS:,}, not {channel_count:,}: use 'mc'"
        )
    if not isinstance(shared_noise, bool):
        raise TypeError(f"shared_noise must be True or False, not {shared_noise!r}")
    if isinstance(seed, Tensor):
        check_dtype("seed", seed, (torch.int64,))
        if seed.numel() != 1:
            raise ValueError(f"seed must hold one value, not shape {list(seed.shape)}")
    elif seed is not None and (not isinstance(seed, _INTEGER_TYPES) or not -(2**63) <= int(seed) < 2**64):
        raise ValueError(f"seed must be None, an int64 tensor or an int of 64 bits, not {seed!r}")
    if row_ids is not None:
        check_tensor("row_ids", row_ids, INTEGERS, loc.shape[:1], loc)

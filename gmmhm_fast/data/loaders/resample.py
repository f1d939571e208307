"""The resample op: crop, antialiased bilinear resize, flip and normalisation of cached pixels.

A window describes one crop as six int64 values: the offset of its first byte, the row stride in bytes, the channel
count, the height, the width, and the flip flag.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor
from torch.nn.functional import interpolate

from gmmhm_fast import _C
from gmmhm_fast.data.cache import ImageCache
from gmmhm_fast.data.loaders.sampler import EpochPlan
from gmmhm_fast.data.transforms import Preprocessing

BYTE_OFFSET, ROW_STRIDE, CHANNELS, HEIGHT, WIDTH, FLIP = range(6)


def compute_windows(plan: EpochPlan, cache: ImageCache) -> np.ndarray:
    """Return int64 [step_count, B, 6]: the window into `cache.pixels` of each slot of `plan`."""
    top, left, height, width = np.moveaxis(plan.boxes, -1, 0)
    shapes = cache.entries["shape"]
    channels = shapes[plan.rows, 2]
    row_stride = shapes[plan.rows, 1] * channels
    byte_offset = cache.entries["offset"][plan.rows] + top * row_stride + left * channels
    return np.stack([byte_offset, row_stride, channels, height, width, plan.flips], axis=-1, dtype=np.int64)


def allocate_batch(batch_size: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised channels-last tensor [batch_size, 3, size, size]."""
    return torch.empty((batch_size, 3, size, size), dtype=dtype, device=device, memory_format=torch.channels_last)


def resample(pixels: np.ndarray, windows: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """Run the C++ kernel on flat uint8 `pixels` and `windows` [B, 6]. Return float32 [B, 3, size, size]."""
    output = allocate_batch(len(windows), preprocessing.size, torch.float32, torch.device("cpu"))
    gain, bias = np.array([preprocessing.gain, preprocessing.bias], np.float32)
    _C.resample(pixels, windows, gain, bias, output=output.permute(0, 2, 3, 1), thread_count=torch.get_num_threads())
    return output


def resample_reference(pixels: np.ndarray, windows: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """Compute `resample` with eager PyTorch in float64. This is the kernels' specification."""
    size, images = preprocessing.size, []
    for byte_offset, row_stride, channels, height, width, flip in windows.tolist():
        crop = as_strided(pixels[byte_offset:], (1, channels, height, width), (0, 1, row_stride, channels))
        image = interpolate(torch.from_numpy(crop / 255), (size, size), mode="bilinear", antialias=True)
        images.append((image.flip(3) if flip else image).expand(1, 3, size, size))
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float64)[..., None, None]
    return (torch.cat(images) - mean) / std

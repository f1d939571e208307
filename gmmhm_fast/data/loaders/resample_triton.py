# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202
"""The resample op in Triton: one launch reads cached bytes and writes the model's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gmmhm_fast.data.loaders.resample import allocate_batch
from gmmhm_fast.data.transforms import Preprocessing

_BLOCK_PIXELS = 512


@triton.jit
def _compute_taps(position, extent, SIZE: tl.constexpr):
    """Return the index of the first of an output pixel's three triangle filter taps, and their weights.

    An image is cached at no more than 1.5 × SIZE, so the filter is at most three pixels wide. At an edge the
    weights are normalised over the pixels inside the crop, as in Pillow.
    """
    scale = extent.to(tl.float32) / SIZE
    radius = tl.maximum(scale, 1.0)
    center = (position.to(tl.float32) + 0.5) * scale
    first_tap = tl.maximum(center - radius + 0.5, 0.0).to(tl.int32)
    distance = first_tap.to(tl.float32) + 0.5 - center
    w0 = tl.maximum(radius - tl.abs(distance), 0.0)
    w1 = tl.where(first_tap + 1 < extent, tl.maximum(radius - tl.abs(distance + 1.0), 0.0), 0.0)
    w2 = tl.where(first_tap + 2 < extent, tl.maximum(radius - tl.abs(distance + 2.0), 0.0), 0.0)
    normalizer = 1.0 / (w0 + w1 + w2)
    return first_tap, w0 * normalizer, w1 * normalizer, w2 * normalizer


@triton.jit
def _filter_row(row_ptr, pixel_stride, w0, w1, w2, mask):
    """Apply the horizontal taps. A tap with zero weight may be outside the crop, and is not loaded."""
    value = w0 * tl.load(row_ptr, mask, other=0).to(tl.float32)
    value += w1 * tl.load(row_ptr + pixel_stride, mask & (w1 > 0), other=0).to(tl.float32)
    return value + w2 * tl.load(row_ptr + 2 * pixel_stride, mask & (w2 > 0), other=0).to(tl.float32)


@triton.jit
def _filter_channel(corner_ptr, row_stride, pixel_stride, x0, x1, x2, y0, y1, y2, mask):
    """Apply the 3 × 3 separable filter to one channel."""
    value = y0 * _filter_row(corner_ptr, pixel_stride, x0, x1, x2, mask)
    value += y1 * _filter_row(corner_ptr + row_stride, pixel_stride, x0, x1, x2, mask & (y1 > 0))
    return value + y2 * _filter_row(corner_ptr + 2 * row_stride, pixel_stride, x0, x1, x2, mask & (y2 > 0))


@triton.jit
def resample_kernel(
    pixels_ptr,
    windows_ptr,
    output_ptr,
    gain0,
    gain1,
    gain2,
    bias0,
    bias1,
    bias2,
    SIZE: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
):
    """Write BLOCK_PIXELS pixels of one image per program. A grayscale image is filtered once for all channels.

    Args:
        pixels_ptr: uint8, the flat cached pixels.
        windows_ptr: int64 [B, 6], as defined in `resample.py`.
        output_ptr: [B, SIZE, SIZE, 3], set to filtered value * gain + bias for each channel.
    """
    blocks_per_image: tl.constexpr = (SIZE * SIZE + BLOCK_PIXELS - 1) // BLOCK_PIXELS
    image_index = tl.program_id(0) // blocks_per_image
    pixel_index = tl.program_id(0) % blocks_per_image * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    mask = pixel_index < SIZE * SIZE

    window_ptr = windows_ptr + image_index * 6
    row_stride = tl.load(window_ptr + 1).to(tl.int32)
    channels = tl.load(window_ptr + 2).to(tl.int32)
    column = tl.where(tl.load(window_ptr + 5) != 0, SIZE - 1 - pixel_index % SIZE, pixel_index % SIZE)
    top, y0, y1, y2 = _compute_taps(pixel_index // SIZE, tl.load(window_ptr + 3).to(tl.int32), SIZE)
    left, x0, x1, x2 = _compute_taps(column, tl.load(window_ptr + 4).to(tl.int32), SIZE)
    corner_ptr = pixels_ptr + tl.load(window_ptr) + (top * row_stride + left * channels)  # 64-bit offset

    red = _filter_channel(corner_ptr, row_stride, channels, x0, x1, x2, y0, y1, y2, mask)
    green = red
    blue = red
    if channels == 3:
        green = _filter_channel(corner_ptr + 1, row_stride, channels, x0, x1, x2, y0, y1, y2, mask)
        blue = _filter_channel(corner_ptr + 2, row_stride, channels, x0, x1, x2, y0, y1, y2, mask)

    destination_ptr = output_ptr + image_index.to(tl.int64) * (3 * SIZE * SIZE) + 3 * pixel_index
    tl.store(destination_ptr, (red * gain0 + bias0).to(output_ptr.dtype.element_ty), mask)
    tl.store(destination_ptr + 1, (green * gain1 + bias1).to(output_ptr.dtype.element_ty), mask)
    tl.store(destination_ptr + 2, (blue * gain2 + bias2).to(output_ptr.dtype.element_ty), mask)


def resample(pixels: Tensor, windows: Tensor, preprocessing: Preprocessing, dtype: torch.dtype) -> Tensor:
    """Run `resample.resample` on the tensors' device and its current stream, with an output of `dtype`."""
    size, gain, bias = preprocessing.size, preprocessing.gain, preprocessing.bias
    output = allocate_batch(len(windows), size, dtype, pixels.device)
    grid = (len(windows) * -(-size * size // _BLOCK_PIXELS),)
    with torch.cuda.device_of(pixels):
        resample_kernel[grid](
            pixels, windows, output, *gain, *bias, SIZE=size, BLOCK_PIXELS=_BLOCK_PIXELS, enable_fp_fusion=True
        )
    return output

"""The C++ and Triton kernels of the input pipeline, each compared with an independent implementation."""

import numpy as np
import pytest
import torch

from gmmhm_fast import _C
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.data.loaders.resample import resample, resample_reference
from gmmhm_fast.diagnostics.loader_parity import CACHE_TOLERANCE


def make_pixels_and_windows(size, window_count):
    """Return random pixels, which expose any wrong tap, and windows. The first two have the extreme sizes."""
    generator, max_side = np.random.default_rng(size), size * 3 // 2
    height, width = generator.integers(1, max_side + 1, size=(2, window_count))
    height[:2] = width[:2] = max_side, 1
    channels, pixels = (
        generator.choice([1, 3], window_count),
        generator.integers(256, size=3 * max_side**2, dtype=np.uint8),
    )
    byte_offset = pixels.size - ((height - 1) * max_side + width) * channels  # each window ends at the last byte
    return pixels, np.stack(
        [byte_offset, max_side * channels, channels, height, width, np.arange(window_count) % 2], axis=1
    )


def assert_close(actual, pixels, windows, preprocessing):
    assert actual.permute(0, 2, 3, 1).is_contiguous()
    tolerance = CACHE_TOLERANCE * max(preprocessing.gain)
    torch.testing.assert_close(
        actual.cpu().double(), resample_reference(pixels, windows, preprocessing), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("size", [2, 7, 32, 224])
def test_resample_on_cpu_matches_reference(size, instruction_set):
    inputs = *make_pixels_and_windows(size, 12), Preprocessing(size)
    assert_close(resample(*inputs), *inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resample_on_triton_matches_reference(device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is disabled when a GPU is available")
    from gmmhm_fast.data.loaders import resample_triton

    size = 25 if device == "cpu" else 224
    pixels, windows = make_pixels_and_windows(size, 8)
    tensors = [torch.from_numpy(array).to(device) for array in (pixels, windows)]
    actual = resample_triton.resample(*tensors, Preprocessing(size), torch.float32)
    assert_close(actual, pixels, windows, Preprocessing(size))


@pytest.mark.parametrize(
    "window",
    [(1, 12, 1, 12, 12, 0), (-1, 12, 1, 2, 2, 0), (0, 12, 2, 2, 2, 0), (0, 13, 1, 2, 13, 0), (0, 2**62, 1, 5, 1, 0)],
)
def test_resample_invalid_window_raises_value_error(window):
    with pytest.raises(ValueError, match="window 0"):
        resample(np.zeros(144, np.uint8), np.array([window]), Preprocessing(8))


@pytest.mark.parametrize(("size", "output_size"), [((37, 50), (20, 13)), ((9, 64), (9, 63)), ((31, 45), (1, 1))])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("extent_deficit", [0, 0.75])
def test_downsample_area_any_scale_returns_area_means(size, output_size, channels, extent_deficit, instruction_set):
    pixels = np.random.default_rng(0).integers(256, size=(*size, channels), dtype=np.uint8)
    output, expected = np.empty((*output_size, channels), np.uint8), pixels
    _C.downsample_area(pixels, extent_y=size[0] - extent_deficit, extent_x=size[1] - extent_deficit, output=output)
    for extent, output_extent in zip(size, output_size, strict=True):  # upsample until output edges are sample edges
        upsampled = expected.repeat(4 * output_extent, axis=0)[: int(4 * output_extent * (extent - extent_deficit))]
        expected = upsampled.reshape(output_extent, -1, *upsampled.shape[1:]).mean(axis=1).swapaxes(0, 1)
    assert np.abs(output - expected).max() <= 0.501


def test_downsample_area_extent_beyond_pixels_raises_value_error():
    with pytest.raises(ValueError, match="extents"):
        _C.downsample_area(np.zeros((4, 4, 1), np.uint8), 4.5, 4, np.zeros((2, 2, 1), np.uint8))

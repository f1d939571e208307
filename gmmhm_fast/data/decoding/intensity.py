"""Code shared by the decoders: the pixel count limit, and min-max scaling of high-bit-depth samples."""

import numpy as np

MAX_PIXELS = 150_000_000  # a mammogram has about 30 million


def check_pixel_count(height: int, width: int) -> None:
    """Raise ValueError if the image has more than MAX_PIXELS."""
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width:,} × {height:,} pixels exceeds the limit of {MAX_PIXELS:,}")


def scale_min_max(samples: np.ndarray, valid_samples: np.ndarray | None = None) -> np.ndarray:
    """Map the range of `valid_samples`, by default all `samples`, to float32 [0, 1]. A constant image maps to 0."""
    valid_samples = samples if valid_samples is None or not valid_samples.size else valid_samples
    minimum, maximum = float(valid_samples.min()), float(valid_samples.max())
    if not np.isfinite(maximum - minimum):
        raise ValueError("some pixels are NaN or infinite")
    return np.clip((samples.astype(np.float32) - minimum) / ((maximum - minimum) or 1), 0, 1)

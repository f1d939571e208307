"""Detection of inverted and rotated images in a dataset whose images share one layout, as radiographs do.

A backbone's pooled features change little under an inversion. The thumbnail's correlation with the dataset's typical
thumbnail changes its sign.
"""

import numpy as np

from gmmhm_fast.audit.outliers import MIN_ROW_COUNT

MIN_TYPICAL_CORRELATION = 0.5  # of the median image with the template; below it the images share no layout
MIN_GAIN = 0.5  # in correlation, from undoing the inversion or rotation
_MIN_CLASS_SIZE = 5
_MAX_TEMPLATE_ROWS, _CHUNK_SIZE = 4096, 16_384


def compute_orientation_scores(thumbnails: np.ndarray, template_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return float32 [N] for uint8 `thumbnails` [N, S, S]: above 1 for an image that is inverted or rotated.

    Such an image is as typical as most of `template_rows` once that is undone, and far less typical as it is. All
    scores are 0 if that holds for most of a class in `labels` [N]: the orientation is then what the classes mean.
    """
    scores = np.zeros(len(thumbnails), np.float32)
    if len(template_rows) < MIN_ROW_COUNT:
        return scores
    sample = _normalize_images(thumbnails[template_rows[:_MAX_TEMPLATE_ROWS]])
    template = np.median(sample, axis=0).reshape(thumbnails.shape[1:])
    variants = _normalize_images(np.stack([np.rot90(template, turns) for turns in range(4)] + [-template]))
    lowest_typical, median = np.quantile(sample @ variants[0], [0.05, 0.5]) - [0.1, 0]
    for start in range(0, len(thumbnails) if median >= MIN_TYPICAL_CORRELATION else 0, _CHUNK_SIZE):
        correlations = _normalize_images(thumbnails[start : start + _CHUNK_SIZE]) @ variants.T
        undone = correlations[:, 1:].max(axis=1)
        scores[start : start + _CHUNK_SIZE] = (undone - correlations[:, 0]) / MIN_GAIN * (undone > lowest_typical)
    if labels.ndim == 1:
        counts, marked_counts = (np.bincount(labels[template_rows] + 1, w) for w in (None, scores[template_rows] > 1))
        scores *= not (marked_counts > np.maximum(counts / 2, _MIN_CLASS_SIZE))[1:].any()
    return scores


def _normalize_images(images: np.ndarray) -> np.ndarray:
    """Return centered unit vectors [N, S²], or zeros for a constant image."""
    rows = images.reshape(len(images), -1).astype(np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-6)

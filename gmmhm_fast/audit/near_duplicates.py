"""Detection of cropped, mirrored and contrast-changed copies. bench/data_issues.py measures the result.

Features alone cannot tell a crop from another radiograph. They only propose each image's nearest neighbors, which are
then registered at increasing resolutions, and accepted if their details correlate.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gmmhm_fast.audit.neighbors import find_neighbors
from gmmhm_fast.data.cache import ImageCache
from gmmhm_fast.data.decoding.images import downsample_pixels
from gmmhm_fast.data.registration import estimate_warps, extract_details, refine_warps

_CANDIDATE_COUNT = 2
_MIN_COARSE_CORRELATION, _MIN_THUMBNAIL_CORRELATION, MIN_CORRELATION = 0.8, 0.88, 0.9
_FINE_SIDE = 64
# Lowe's ratio test: simple images, such as digits, also correlate with the last of the neighbors. A copy is closer.
_NEIGHBOR_COUNT, _REFERENCE_COUNT, _MAX_DISTANCE_RATIO = 20, 4, 0.4
_CHUNK_SIZE = 256


class NearDuplicates(NamedTuple):
    """P distinct pairs, by descending correlation."""

    pairs: np.ndarray  # int64 [P, 2], the lower row first
    correlations: np.ndarray  # float32 [P], from MIN_CORRELATION to 1


def find_near_duplicates(features: Tensor, cache: ImageCache, rows: np.ndarray) -> NearDuplicates:
    """Search `rows` [M] of `features` [N, F] and of `cache`. They should include one image of each set of copies."""
    rows = rows[~cache.entries["thumbnail"]["is_tiny"][rows]]
    if len(rows) < 2:
        return NearDuplicates(np.zeros((0, 2), np.int64), np.zeros(0, np.float32))
    neighbors = rows[find_neighbors(features, torch.from_numpy(rows), min(_NEIGHBOR_COUNT, len(rows) - 1)).numpy()]
    candidates = neighbors[:, :_CANDIDATE_COUNT]
    queries = np.arange(len(rows)).repeat(candidates.shape[1])
    # Registration converges more often if the first image is the uncropped one, which is usually a crop's neighbor.
    pairs = np.stack([candidates.ravel(), rows[queries]], axis=1)
    correlations = _correlate_pairs(cache, pairs, exit_early=True)
    indices = np.flatnonzero((correlations >= MIN_CORRELATION) & (pairs[:, 0] != pairs[:, 1]))
    if neighbors.shape[1] == _NEIGHBOR_COUNT:
        references = neighbors[queries[indices], -_REFERENCE_COUNT:].ravel()
        reference_pairs = np.stack([references, pairs[indices, 1].repeat(_REFERENCE_COUNT)], axis=1)
        reference_correlations = _correlate_pairs(cache, reference_pairs, exit_early=False)
        reference_distances = 1 - reference_correlations.reshape(-1, _REFERENCE_COUNT).max(axis=1)
        indices = indices[1 - correlations[indices] < _MAX_DISTANCE_RATIO * reference_distances]
    indices = indices[np.argsort(-correlations[indices], kind="stable")]
    indices = indices[np.sort(np.unique(np.sort(pairs[indices], axis=1), axis=0, return_index=True)[1])]
    return NearDuplicates(np.sort(pairs[indices], axis=1), correlations[indices].clip(max=1))


def _correlate_pairs(cache: ImageCache, pairs: np.ndarray, exit_early: bool) -> np.ndarray:
    """Return the correlation [P] of each of `pairs` [P, 2] after registration, or 0 if it exits at a low resolution."""
    correlations = np.zeros(len(pairs), np.float32)
    for start in range(0, len(pairs), _CHUNK_SIZE):
        indices = np.arange(start, min(start + _CHUNK_SIZE, len(pairs)))
        thumbnails = torch.from_numpy(cache.entries["thumbnail"]["luma"][pairs[indices].T]).float()  # [2, B, S, S]
        warps, values = estimate_warps(*extract_details(F.avg_pool2d(thumbnails, 2)))
        if not (mask := (values >= _MIN_COARSE_CORRELATION) | (not exit_early)).any():
            continue
        first, second = extract_details(thumbnails[:, mask])
        indices, (warps, values) = indices[mask.numpy()], refine_warps(first, second, warps[mask], 3)
        if not (mask := (values >= _MIN_THUMBNAIL_CORRELATION) | (not exit_early)).any():
            continue
        indices = indices[mask.numpy()]
        rows, positions = np.unique(pairs[indices].T, return_inverse=True)
        first, second = extract_details(_read_luma(cache, rows))[positions.reshape(2, -1)]
        correlations[indices] = refine_warps(first, second, warps[mask], 2)[1].numpy()
    return correlations


def _read_luma(cache: ImageCache, rows: np.ndarray) -> Tensor:
    """Return float32 [M, _FINE_SIDE, _FINE_SIDE]."""
    arrays = (downsample_pixels(cache.get_image(entry), _FINE_SIDE) for entry in cache.entries[rows])
    images = (Image.fromarray(array if array.shape[2] == 3 else array[..., 0]).convert("L") for array in arrays)
    return torch.from_numpy(np.stack([image.resize((_FINE_SIDE, _FINE_SIDE)) for image in images])).float()

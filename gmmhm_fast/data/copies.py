"""Detection of re-encoded and resized copies, from a thumbnail of each image, in O(N log N) time.

Distinct radiographs have nearly equal low frequencies, so images are compared by their detail: the thumbnail minus its
local mean, soft-clipped so that a few strong edges that all images share (a collimator, a fundus camera's aperture) do
not dominate. The distance of two images is 1 minus the cosine of their details. bench/copies.py measures the result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from gmmhm_fast.data.grouping import compute_component_ids

_SIDE, _CHROMA_SIDE = 24, 4
THUMBNAIL_DTYPE = np.dtype(
    [
        ("luma", "u1", (_SIDE, _SIDE)),
        ("chroma", "i1", (_CHROMA_SIDE, _CHROMA_SIDE, 2)),  # (R - luma) / 2 and (B - luma) / 2; zero if grayscale
        ("is_tiny", "?"),  # a side of the image is below _MIN_IMAGE_SIDE
    ]
)
_MIN_IMAGE_SIDE = 16
_MIN_LUMA_RANGE = 8  # a thumbnail with less contrast matches nothing
_DETAIL_SCALE = 3  # levels at which the soft clipping sets in
_MIN_DETAIL_RMS = 0.15  # below this, rounding errors dominate the detail, and only equal thumbnails match
_MAX_LUMA_DIFFERENCE, _MAX_CHROMA_DIFFERENCE = 40, 8  # at any one pixel

# Lowe's ratio test: a copy is much closer than unrelated images are, which are closer in a uniform dataset.
_DISTANCE_RATIO, _DISTANCE_LIMITS = 0.15, (0.01, 0.12)
_REFERENCE_COUNT, _REFERENCE_RANK = 512, 5  # unrelated images are represented by the 5th nearest of a sample of 512
_MIN_REFERENCE_DISTANCE = 0.03  # a nearer reference is the image itself or a copy

# Candidates are neighbors in the sort order of random-hyperplane hashes (Charikar, 2002).
_SKETCH_BITS, _SORT_COUNT, _NEIGHBOR_COUNT = 512, 48, 3
_HAMMING_MARGIN = 4  # standard deviations above the expected Hamming distance at the distance limit
_CHUNK_SIZE = 4096


class _Descriptors(NamedTuple):
    """What the search needs of M thumbnails."""

    rows: np.ndarray  # int64 [M], of the thumbnails
    details: np.ndarray  # int8 [M, _SIDE²]
    sketches: np.ndarray  # uint8 [M, _SKETCH_BITS / 8]
    limits: np.ndarray  # float32 [M]: the maximum distance of a copy


def create_thumbnail(pixels: np.ndarray, full_size: tuple[int, int]) -> np.ndarray:
    """Return the THUMBNAIL_DTYPE scalar of uint8 [H, W, 1 or 3] `pixels`, which are downsampled from `full_size`."""
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    image = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    thumbnail = np.zeros((), THUMBNAIL_DTYPE)
    thumbnail["luma"], thumbnail["is_tiny"] = image.convert("L"), min(full_size) < _MIN_IMAGE_SIDE
    if image.mode == "RGB":
        image = image.reduce(_SIDE // _CHROMA_SIDE)
        thumbnail["chroma"] = (np.asarray(image, np.int16)[..., ::2] - np.asarray(image.convert("L"))[..., None]) / 2
    return thumbnail


def compute_copy_ids(digests: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Return int64 [N], equal for files with equal `digests` [N] and for copies among THUMBNAIL_DTYPE [N].

    The groups do not depend on the order of the images. An all-zero thumbnail matches nothing.
    """
    rows = np.flatnonzero(np.ptp(thumbnails["luma"], axis=(1, 2)) >= _MIN_LUMA_RANGE)
    unique, inverse = np.unique(thumbnails[rows].view(f"V{THUMBNAIL_DTYPE.itemsize}"), return_inverse=True)
    group_ids = np.zeros(len(digests), np.int64)
    group_ids[rows] = 1 + _group_thumbnails(unique.view(THUMBNAIL_DTYPE))[inverse]
    return compute_component_ids(len(digests), digests, group_ids)


def _group_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return the int64 [N] group of each of N distinct thumbnails."""
    random_state = np.random.RandomState(0)  # unlike a Generator's, its stream is fixed across NumPy releases
    hyperplanes = random_state.standard_normal((_SIDE**2, _SKETCH_BITS)).astype(np.float32)
    references = _normalize_rows(_compute_details(thumbnails[:: len(thumbnails) // _REFERENCE_COUNT + 1])[0])
    chunks = [
        _describe_rows(thumbnails, rows, hyperplanes, references) for rows in _split_chunks(np.arange(len(thumbnails)))
    ]
    descriptors = _Descriptors(*map(np.concatenate, zip(*chunks, strict=True)))
    group_ids = np.arange(len(thumbnails))
    for pairs in _iterate_candidate_pairs(descriptors, random_state):
        pair_groups = group_ids[descriptors.rows[pairs]]
        is_new = pair_groups[:, 0] != pair_groups[:, 1]
        is_copy = np.concatenate(
            [_verify_pairs(thumbnails, descriptors, chunk) for chunk in _split_chunks(pairs[is_new])]
        )
        if is_copy.any():
            group_ids = compute_component_ids(len(thumbnails), pairs=pair_groups[is_new][is_copy])[group_ids]
    return group_ids


def _split_chunks(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, len(array) // _CHUNK_SIZE + 1)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1)[:, None]


def _compute_details(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 [M, _SIDE²] details of the thumbnails that can be compared, and a mask [N] of those."""
    luma = thumbnails["luma"].astype(np.int16)
    padded = np.pad(luma, ((0, 0), (1, 1), (1, 1)), "edge")
    sums = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    details = np.tanh((9 * luma - sums[..., :-2] - sums[..., 1:-1] - sums[..., 2:]) / np.float32(9 * _DETAIL_SCALE))
    interior = details[:, 1:-1, 1:-1]  # on the border, a linear gradient has detail too
    mask = (np.square(interior).mean(axis=(1, 2)) >= _MIN_DETAIL_RMS**2) & ~thumbnails["is_tiny"]
    return np.rint(127 * details[mask]).astype(np.int8).reshape(-1, _SIDE**2), mask


def _describe_rows(
    thumbnails: np.ndarray, rows: np.ndarray, hyperplanes: np.ndarray, references: np.ndarray
) -> _Descriptors:
    details, mask = _compute_details(thumbnails[rows])
    vectors = _normalize_rows(details)
    distances = np.pad(1 - vectors @ references.T, ((0, 0), (0, _REFERENCE_RANK)), constant_values=1)
    distances[distances < _MIN_REFERENCE_DISTANCE] = 1
    unrelated_distances = np.partition(distances, _REFERENCE_RANK - 1)[:, _REFERENCE_RANK - 1]
    limits = np.clip(_DISTANCE_RATIO * unrelated_distances, *_DISTANCE_LIMITS)
    return _Descriptors(rows[mask], details, np.packbits(vectors @ hyperplanes > 0, axis=1), limits)


def _iterate_candidate_pairs(descriptors: _Descriptors, random_state: np.random.RandomState) -> Iterator[np.ndarray]:
    """Yield _SORT_COUNT arrays [P, 2] of indices into `descriptors`. P is at most _NEIGHBOR_COUNT · M for any input."""
    expected_bits = _SKETCH_BITS * np.arccos(1 - descriptors.limits) / np.pi
    max_bits = expected_bits + _HAMMING_MARGIN * np.sqrt(expected_bits)
    for _ in range(_SORT_COUNT):
        keys = descriptors.sketches.take(random_state.permutation(_SKETCH_BITS // 8)[:8], axis=1).view(">u8")[:, 0]
        order, pairs = np.argsort(keys.astype(np.uint64), kind="stable"), []
        words, sorted_max_bits = descriptors.sketches.view(np.uint64).take(order, axis=0), max_bits[order]
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            bit_counts = np.einsum("ij->i", np.bitwise_count(words[offset:] ^ words[:-offset]), dtype=np.uint16)
            indices = np.flatnonzero(bit_counts <= sorted_max_bits[offset:])
            pairs.append(np.stack([order[indices], order[indices + offset]], axis=1))
        yield np.concatenate(pairs)


def _verify_pairs(thumbnails: np.ndarray, descriptors: _Descriptors, pairs: np.ndarray) -> np.ndarray:
    """Return a mask [P] of the copies among `pairs` [P, 2] of indices into `descriptors`."""
    first, second = (_normalize_rows(descriptors.details[indices]) for indices in pairs.T)
    is_near = 1 - np.einsum("ij,ij->i", first, second) <= descriptors.limits[pairs].min(axis=1)
    near_pairs = pairs[is_near]
    near_rows = descriptors.rows[near_pairs]
    near = thumbnails[near_rows]
    luma_difference, chroma_difference = (
        np.abs(near[name][:, 0].astype(np.int16) - near[name][:, 1]) for name in ("luma", "chroma")
    )
    has_grayscale = ~near["chroma"].any(axis=(2, 3, 4)).all(axis=1)
    has_equal_color = has_grayscale | (chroma_difference.max(axis=(1, 2, 3)) <= _MAX_CHROMA_DIFFERENCE)
    is_near[is_near.copy()] = has_equal_color & (luma_difference.max(axis=(1, 2)) <= _MAX_LUMA_DIFFERENCE)
    return is_near

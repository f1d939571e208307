"""The epoch plan: the image, crop and flip in each slot of each batch.

Every loader executes the same plan. It depends only on the seed, the epoch and the image indices; a rank selects its
own columns of the global plan.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gmmhm_fast.data.transforms import Augmentation

_CROP_ATTEMPTS = 10  # the first candidate that fits the image is used, as in torchvision's RandomResizedCrop
_MAX_LOG_ASPECT_RATIO = math.log(4 / 3)


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplerConfig:
    """The images of an epoch and the sharding of its global batches. `Dataset.loader` documents the fields."""

    rows: np.ndarray
    batch_size: int
    augmentation: Augmentation | None = None
    seed: int = 0
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {self.batch_size}")
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be in [0, {self.world_size - 1}], not {self.rank}")

    @property
    def step_count(self) -> int:
        """The number of batches per epoch."""
        return -(-len(self.rows) // self.batch_size)

    @property
    def local_batch_size(self) -> int:
        """The size of each of this rank's batches, including padding."""
        return -(-min(self.batch_size, len(self.rows)) // self.world_size)


class EpochPlan(NamedTuple):
    """One rank's shard of an epoch, with S = `step_count` and B = `local_batch_size`."""

    rows: np.ndarray  # [S, B]: the image in each slot, including padding
    indices: np.ndarray  # [S, B]: `rows` with -1 for padding, which comes last
    boxes: np.ndarray  # [S, B, 4]: top, left, height and width, in cached pixels
    flips: np.ndarray  # bool [S, B]
    counts: list[int]  # [S]: the number of non-padding images on this rank
    totals: list[int]  # [S]: the sum of `counts` over all ranks


def plan_epoch(config: SamplerConfig, image_sizes: np.ndarray, epoch: int) -> EpochPlan:
    """Return this rank's plan. `image_sizes` [N, 2] is the cached height and width of every image in the dataset."""
    order, augmentation, image_count = config.rows, config.augmentation, len(image_sizes)
    if augmentation:
        # Row i of a generator's output does not depend on the number of rows drawn, so it is assigned to image i.
        order_generator, crop_generator = np.random.default_rng([config.seed % 2**64, epoch]).spawn(2)
        order = order[np.argsort(order_generator.random(image_count)[order], kind="stable")]

    # Slots are assigned round-robin, so the ranks' counts differ by at most one in a partial batch.
    batch_offsets = np.arange(config.local_batch_size) * config.world_size + config.rank
    batch_starts = np.arange(config.step_count) * config.batch_size
    positions = batch_starts[:, None] + batch_offsets
    valid_mask: np.ndarray = (batch_offsets < config.batch_size) & (positions < len(order))
    rows = order[positions % max(len(order), 1)]  # padding repeats real images, which is safe for batch norm

    sizes = image_sizes[rows]
    boxes = np.concatenate([np.zeros_like(sizes), sizes], axis=-1)
    flips = np.zeros(rows.shape, bool)
    if augmentation:
        uniforms = crop_generator.random((image_count, 3 + 2 * _CROP_ATTEMPTS), np.float32)[rows]
        boxes = _compute_crop_boxes(uniforms[..., 1:], sizes, augmentation.min_scale)
        flips = (uniforms[..., 0] < 0.5) & augmentation.flip
    counts, totals = valid_mask.sum(axis=1), np.minimum(config.batch_size, len(order) - batch_starts)
    return EpochPlan(rows, np.where(valid_mask, rows, -1), boxes, flips, counts.tolist(), totals.tolist())


def _compute_crop_boxes(uniforms: np.ndarray, sizes: np.ndarray, min_scale: float) -> np.ndarray:
    """Map `uniforms` [..., 2 + 2 * _CROP_ATTEMPTS] to boxes [..., 4]. If no candidate fits, use the whole image."""
    areas = min_scale + (1 - min_scale) * uniforms[..., 2::2]
    aspect_ratios = np.exp(_MAX_LOG_ASPECT_RATIO * (2 * uniforms[..., 3::2] - 1))
    heights, widths = np.sqrt(areas / aspect_ratios), np.sqrt(areas * aspect_ratios)
    valid_mask = (heights <= 1) & (widths <= 1)
    first_valid = valid_mask.argmax(axis=-1, keepdims=True)
    fractions = np.concatenate([np.take_along_axis(sides, first_valid, -1) for sides in (heights, widths)], axis=-1)
    fractions[~valid_mask.any(axis=-1)] = 1
    extents = np.maximum(np.rint(fractions * sizes), 1).astype(np.int64)
    corners = (uniforms[..., :2] * (sizes - extents + 1)).astype(np.int64)
    return np.concatenate([corners, extents], axis=-1)

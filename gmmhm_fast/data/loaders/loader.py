"""Batch iterators over a dataset's epoch and over a list of files."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.data.cache import ImageCache
from gmmhm_fast.data.cache_file import ENTRY_DTYPE
from gmmhm_fast.data.decoding.images import decode_image
from gmmhm_fast.data.loaders.producers import BatchProducer, copy_to_device, select_producer_class
from gmmhm_fast.data.loaders.sampler import SamplerConfig, plan_epoch
from gmmhm_fast.data.parallel import get_cpu_count, prefetch_map
from gmmhm_fast.data.transforms import Preprocessing


class Batch(NamedTuple):
    """One rank's shard of a global batch.

    Attributes:
        images: [B, 3, size, size], normalised, channels-last.
        indices: int64 [B], each image's row in the manifest, or -1 for padding.
        count: The number of non-padding images, which come first.
        total: The sum of `count` over all ranks.
    """

    images: Tensor
    indices: Tensor
    count: int  # type: ignore[assignment]
    total: int


class Loader:
    """One rank's batches, all of one shape. In each epoch, every image is in exactly one batch of one rank.

    `Dataset.loader` creates one. Its length is the number of batches per epoch.
    """

    def __init__(
        self, producer: BatchProducer, sampler_config: SamplerConfig, dtype: torch.dtype = torch.float32
    ) -> None:
        self._producer, self.sampler_config, self._dtype = producer, sampler_config, dtype

    def __len__(self) -> int:
        return self.sampler_config.step_count

    def epoch(self, epoch: int = 0) -> Iterator[Batch]:
        """Yield the batches of `epoch`, which determines the order, crops and flips together with the seed."""
        if not len(self):
            return
        plan = plan_epoch(self.sampler_config, self._producer.cache.image_sizes, epoch)
        indices = copy_to_device(plan.indices, self._producer.device)
        for step, images in enumerate(self._producer.produce_batches(plan, self._dtype)):
            yield Batch(images, indices[step], plan.counts[step], plan.totals[step])


def load_file_batches(
    paths: Sequence[str],
    preprocessing: Preprocessing,
    batch_size: int,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Iterator[Batch]:
    """Decode files to the same pixels as a loader without augmentation, without writing a cache file.

    Args:
        paths: The image files.
        preprocessing: The size and normalisation of the batches.
        batch_size: The number of images per batch. The last batch may be smaller; none is padded.
        device: The device of the batches.
        dtype: The dtype of the images.

    Yields:
        Batches in the order of `paths`, whose `indices` refer to `paths`.

    Example:
        >>> logits = [model(batch.images) for batch in load_file_batches(paths, Preprocessing(), 32)]
    """
    device, max_side = torch.device(device), preprocessing.max_cached_side
    decoded = prefetch_map(lambda path: decode_image(path, max_side).pixels, paths, batch_size + get_cpu_count())
    for step, images in enumerate(batched(decoded, batch_size)):
        entries = np.zeros(len(images), ENTRY_DTYPE)
        entries["shape"] = [pixels.shape for pixels in images]
        entries["offset"][1:] = entries["shape"][:-1].prod(axis=1).cumsum()
        cache = ImageCache(np.concatenate(images, axis=None), entries, {})
        producer = select_producer_class(cache, device)(cache, preprocessing, device)
        for batch in Loader(producer, SamplerConfig(rows=np.arange(len(images)), batch_size=batch_size), dtype).epoch():
            yield batch._replace(indices=batch.indices + step * batch_size)

"""Training batches, which carry their targets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.config import ResolvedConfig
from gmmhm_fast.data import Augmentation, Dataset, Loader
from gmmhm_fast.models.features import FeatureDataset, FeatureLoader
from gmmhm_fast.runtime.distributed import DistributedContext


class TrainingBatch(NamedTuple):
    """One process's shard of a batch: the inputs of the step's CUDA graph. Every batch has the same shapes."""

    inputs: Tensor  # images [B, 3, S, S], or frozen features [B, F]
    targets: Tensor  # classes [B], or findings [B, C] of 0, 1 or -1 (uncertain); arbitrary in a padding row
    indices: Tensor  # int64 [B]: each image's row in the dataset, or -1 for a padding row


class TrainingLoader:
    """Adds `labels` ([N] or [N, C], on the loader's device) to the batches of `loader`."""

    def __init__(self, loader: Loader | FeatureLoader, labels: Tensor) -> None:
        self._loader, self._labels = loader, labels

    def __len__(self) -> int:
        return len(self._loader)

    def iterate_epoch(self, epoch: int = 0) -> Iterator[tuple[TrainingBatch, int]]:
        """Yield each batch, and its image count over all processes without padding."""
        for batch in self._loader.epoch(epoch):
            yield TrainingBatch(batch.images, self._labels[batch.indices], batch.indices), batch.total


def create_augmented_loader(
    source: Dataset | FeatureDataset,
    rows: np.ndarray,
    config: ResolvedConfig,
    context: DistributedContext,
    dtype: torch.dtype,
) -> Any:
    """Return this process's shuffled and augmented loader over `rows` of `source`."""
    options: dict[str, Any] = {"augmentation": Augmentation(config.min_crop, config.flip), "seed": config.seed}
    return source.loader(rows, config.batch_size, dtype=dtype, **options, **context.shard_arguments)

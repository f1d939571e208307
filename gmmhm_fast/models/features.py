"""The features of an untrained backbone: computed once, cached on disk, and loaded in place of images."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmmhm_fast.artifacts.model_file import Architecture
from gmmhm_fast.artifacts.tensor_cache import get_cache_path, read_cached_tensors, write_cached_tensors
from gmmhm_fast.data import Batch, Dataset
from gmmhm_fast.data.loaders.sampler import SamplerConfig, plan_epoch
from gmmhm_fast.labels.probe import compute_standardization
from gmmhm_fast.models.batch_norm import fuse_batch_norm
from gmmhm_fast.models.resnet_layers import POOLED_STAGES, is_int8
from gmmhm_fast.nn.head import Float32Linear
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.inference import (
    AutocastForward,
    gather_outputs,
    get_inference_batch_size,
    should_run_concurrently,
)
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.storage import compute_digest

# For the teacher and the audit of a whole network. Each process holds the features of every image: 4 GB at most.
MAX_FEATURE_ELEMENTS, MIN_PROJECTED_FEATURES, STANDARDIZATION_ROWS = 2**30, 256, 2048
DROPOUT_WINDOW_COUNT = 2**16


@dataclass(frozen=True, eq=False)
class FeatureDataset:
    """Every image's features, with the `loader` interface of `Dataset`."""

    values: Tensor  # float32 [N, F], on the CPU
    weights_digest: str  # of the backbone that computed them; empty if they were read from the user's file
    dropout: float
    device: torch.device
    reuses_draws: bool = False  # each dropout mask is a random window of one array per epoch, which is faster

    @cached_property
    def _device_values(self) -> Tensor:
        return self.values.to(self.device)

    def loader(self, rows: np.ndarray, batch_size: int, dtype: torch.dtype, **options: Any) -> "FeatureLoader":
        """As `Dataset.loader`. With any augmentation it shuffles, and applies dropout instead of cropping."""
        sampler = SamplerConfig(rows=rows, batch_size=batch_size, **options)
        return FeatureLoader(self._device_values.to(dtype), sampler, self.dropout, self.reuses_draws)


def compute_weights_digest(weights: Mapping[str, Tensor], description: str = "") -> str:
    buffers = (tensor.cpu().contiguous().numpy().data for tensor in weights.values())
    return compute_digest(description.encode(), *buffers)


def limit_feature_count(
    backbone: nn.Module, dataset: Dataset, dtype: torch.dtype, context: DistributedContext
) -> nn.Module:
    """Return `backbone`, followed by a random projection if its features of `dataset` exceed MAX_FEATURE_ELEMENTS.

    The features are standardized first, so the projection approximately preserves the kernel probe's cosines.
    """
    row_count, size = len(dataset.manifest), dataset.preprocessing.size
    output_count = max(MIN_PROJECTED_FEATURES, MAX_FEATURE_ELEMENTS // row_count)
    forward = AutocastForward(backbone, dtype)
    with torch.no_grad():
        feature_count = forward(torch.zeros(1, 3, size, size, device=context.device)).shape[1]
    if feature_count <= output_count:
        return backbone
    rows = np.sort(np.random.default_rng(0).permutation(row_count)[:STANDARDIZATION_ROWS])
    loader = dataset.loader(rows, get_inference_batch_size(context, size), dtype=dtype, **context.shard_arguments)
    mean, scale = compute_standardization(gather_outputs(forward, loader.epoch(), rows, context))
    weight = torch.randn(output_count, feature_count, generator=torch.Generator().manual_seed(0)) * scale
    with torch.random.fork_rng([]):
        projection = Float32Linear(feature_count, output_count)
    projection.load_state_dict({"weight": weight, "bias": -weight @ mean})
    return nn.Sequential(backbone, projection.to(context.device)).eval()


def embed_dataset(
    backbone: nn.Module,
    architecture: Architecture | None,
    dataset: Dataset,
    dtype: torch.dtype,
    dropout: float,
    context: DistributedContext,
    progress: Progress,
) -> FeatureDataset:
    """Compute every image's features, or read them from the cache. In float32 they equal those of `predict`."""
    weights_digest = compute_weights_digest(backbone.state_dict(), repr(backbone))
    key = f"{weights_digest} {dataset.fingerprint['images']} {dataset.preprocessing} {POOLED_STAGES} {dtype}"
    if architecture:  # hyperparameters such as the head count are in neither the weights nor the repr
        key += f" {architecture}"
    path = get_cache_path(key)
    values = (read_cached_tensors(path) or {}).get("features")
    if not all(context.all_gather_object(values is not None)) or values is None:
        rows = np.arange(len(dataset.manifest))
        batch_size = get_inference_batch_size(context, dataset.preprocessing.size)
        loader = dataset.loader(rows, batch_size, dtype=dtype, **context.shard_arguments)
        batches = progress.track_items("Embedding", loader.epoch(), len(loader))
        concurrent = should_run_concurrently(is_int8(architecture), len(loader), context)
        values = gather_outputs(AutocastForward(fuse_batch_norm(backbone), dtype), batches, rows, context, concurrent)
        write_cached_tensors(path, {"features": values})
    return FeatureDataset(values, weights_digest, dropout, context.device)


class FeatureLoader:
    """One process's batches of features, with the interface of `data.Loader`."""

    def __init__(self, values: Tensor, sampler: SamplerConfig, dropout: float, reuses_draws: bool) -> None:
        self._values, self._sampler, self._dropout, self._reuses_draws = values, sampler, dropout, reuses_draws
        self._mean = values[sampler.rows].mean(dim=0) if sampler.augmentation else values.new_zeros(())

    def __len__(self) -> int:
        return self._sampler.step_count

    def epoch(self, epoch: int = 0) -> Iterator[Batch]:
        plan = plan_epoch(self._sampler, np.ones((len(self._values), 2), np.int64), epoch)
        rows, indices = (torch.from_numpy(array).to(self._values.device) for array in (plan.rows, plan.indices))
        seed = np.random.SeedSequence([self._sampler.seed, epoch], spawn_key=[2]).generate_state(1)
        keep_masks = self._generate_keep_masks(int(seed[0])) if self._sampler.augmentation else None
        for step in range(len(self)):
            features = self._values.index_select(0, rows[step])
            if keep_masks is not None:
                features = self._apply_dropout(features, next(keep_masks))
            yield Batch(features, indices[step], plan.counts[step], plan.totals[step])

    def _generate_keep_masks(self, seed: int) -> Iterator[Tensor]:
        """Return the mask of each global batch, so that world_size has no effect."""
        device, feature_count = self._values.device, self._values.shape[1]
        size = min(self._sampler.batch_size, len(self._sampler.rows)) * feature_count
        generator = torch.Generator(device).manual_seed(seed)

        def draw_mask(count: int) -> Tensor:
            return torch.rand(count, generator=generator, device=device).ge_(self._dropout)

        if self._reuses_draws:
            draws = draw_mask(size + DROPOUT_WINDOW_COUNT)
            offsets = np.random.default_rng(seed).integers(DROPOUT_WINDOW_COUNT, size=len(self)).tolist()
            return (draws[offset : offset + size].view(-1, feature_count) for offset in offsets)
        return (draw_mask(size).view(-1, feature_count) for _ in range(len(self)))

    def _apply_dropout(self, features: Tensor, keep_mask: Tensor) -> Tensor:
        """Apply dropout about the mean."""
        sampler = self._sampler
        if sampler.world_size > 1:
            local_rows = torch.arange(len(features), device=features.device) * sampler.world_size + sampler.rank
            keep_mask = keep_mask[local_rows % len(keep_mask)]
        return features.sub_(self._mean).mul_(keep_mask).div_(1 - self._dropout).add_(self._mean)

"""Batch producers that execute an epoch plan from the image cache, on the CPU or on a GPU."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.backends.registry import HAS_TRITON
from gmmhm_fast.data.cache import ImageCache
from gmmhm_fast.data.loaders.resample import BYTE_OFFSET, CHANNELS, HEIGHT, ROW_STRIDE, WIDTH, compute_windows, resample
from gmmhm_fast.data.loaders.sampler import EpochPlan
from gmmhm_fast.data.parallel import prefetch_map
from gmmhm_fast.data.transforms import Preprocessing

MAX_RESIDENT_FRACTION = 0.25  # of free GPU memory, measured before the model allocates its own
PREFETCH_BATCHES = 4


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without synchronising the host."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class BatchProducer(ABC):
    """Executes epoch plans whose rows and boxes refer to `cache`."""

    description: ClassVar[str]  # the end of `Dataset.loader_reason`, for a producer of cached pixels

    def __init__(self, cache: ImageCache, preprocessing: Preprocessing, device: torch.device) -> None:
        self.cache, self.preprocessing, self.device = cache, preprocessing, device

    @abstractmethod
    def produce_batches(self, plan: EpochPlan, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield each step's images: [B, 3, size, size], normalised, channels-last, on `device`."""


class CpuProducer(BatchProducer):
    """Resamples on the CPU and copies each batch to the device. It also serves devices without Triton."""

    description = "memory-mapped, with batches made on the CPU"

    def produce_batches(self, plan: EpochPlan, dtype: torch.dtype) -> Iterator[Tensor]:
        for windows in compute_windows(plan, self.cache):
            yield resample(self.cache.pixels, windows, self.preprocessing).to(self.device, dtype)


class ResidentProducer(BatchProducer):
    """Keeps the whole cache in GPU memory: a batch is one kernel launch and no host-to-device copy."""

    description = "resident on the GPU"

    def __init__(self, cache: ImageCache, preprocessing: Preprocessing, device: torch.device) -> None:
        super().__init__(cache, preprocessing, device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self._pixels = torch.from_numpy(cache.pixels).to(device)

    def produce_batches(self, plan: EpochPlan, dtype: torch.dtype) -> Iterator[Tensor]:
        from gmmhm_fast.data.loaders import resample_triton

        windows = copy_to_device(compute_windows(plan, self.cache), self.device)
        for step in range(len(windows)):
            yield resample_triton.resample(self._pixels, windows[step], self.preprocessing, dtype)


class StreamedProducer(BatchProducer):
    """Gathers each batch's bytes into pinned memory on worker threads, and copies them to the GPU on a second stream.

    The worker threads make no CUDA calls, which would invalidate another thread's graph capture. The host blocks on a
    ring buffer slot only when it is PREFETCH_BATCHES ahead of the GPU, so the GPU's queue is never empty.
    """

    description = "too large for the GPU, so prefetched through pinned memory"

    def produce_batches(self, plan: EpochPlan, dtype: torch.dtype) -> Iterator[Tensor]:
        from gmmhm_fast.data.loaders import resample_triton

        windows = compute_windows(plan, self.cache)
        offsets = windows[..., BYTE_OFFSET].copy()
        lengths = (windows[..., HEIGHT] - 1) * windows[..., ROW_STRIDE] + windows[..., WIDTH] * windows[..., CHANNELS]
        windows[..., BYTE_OFFSET] = lengths.cumsum(axis=1) - lengths
        device_windows, batch_bytes = copy_to_device(windows, self.device), lengths.sum(axis=1).tolist()

        ring_size = 2 * PREFETCH_BATCHES + 1
        # All slots have the same alignment, so Triton compiles one specialisation.
        shape = (min(ring_size, len(batch_bytes)), -(-max(batch_bytes) // 256) * 256)
        pinned_ring = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        device_ring, pinned_array = torch.empty(shape, dtype=torch.uint8, device=self.device), pinned_ring.numpy()
        release_events = [torch.cuda.Event() for _ in range(ring_size)]
        copy_stream = torch.cuda.Stream(self.device)
        copy_stream.wait_stream(torch.cuda.current_stream(self.device))  # `device_ring` may reuse memory still in use

        def wait_for_slots() -> Iterator[int]:
            for step in range(len(batch_bytes)):
                release_events[step % ring_size].synchronize()
                yield step

        def gather_crops(step: int) -> int:
            spans = zip(offsets[step].tolist(), lengths[step].tolist(), strict=True)
            crops = [self.cache.pixels[offset : offset + length] for offset, length in spans]
            np.concatenate(crops, out=pinned_array[step % ring_size, : batch_bytes[step]])
            return step

        for step in prefetch_map(gather_crops, wait_for_slots(), PREFETCH_BATCHES):
            slot = step % ring_size
            buffer, compute_stream = device_ring[slot, : batch_bytes[step]], torch.cuda.current_stream(self.device)
            with torch.cuda.stream(copy_stream):
                buffer.copy_(pinned_ring[slot, : batch_bytes[step]], non_blocking=True)
            compute_stream.wait_stream(copy_stream)
            images = resample_triton.resample(buffer, device_windows[step], self.preprocessing, dtype)
            release_events[slot].record(compute_stream)
            yield images


def select_producer_class(cache: ImageCache, device: torch.device, allow_resident: bool = True) -> type[BatchProducer]:
    """Select the producer for `device`. With `allow_resident`, a small enough cache is kept in GPU memory."""
    if device.type != "cuda" or not HAS_TRITON:
        return CpuProducer
    free_bytes, _ = torch.cuda.mem_get_info(device)
    fits_in_memory = cache.pixels.size <= MAX_RESIDENT_FRACTION * free_bytes
    return ResidentProducer if allow_resident and fits_in_memory else StreamedProducer

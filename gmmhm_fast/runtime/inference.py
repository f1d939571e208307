"""Batched inference, with each image computed once however many processes share the work."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.data import Batch
from gmmhm_fast.data.parallel import prefetch_map
from gmmhm_fast.runtime.cuda_graphs import capture_cuda_graph, enable_cudnn_benchmark
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.precision import create_autocast

type Forward = Callable[[Tensor], Tensor]

MAX_BATCH_SIZE = 256  # of small images and of frozen features, where a small batch mostly reads weights
MIN_BATCHES_PER_THREAD = 4  # with fewer, threads would idle while the last batches are computed


def get_inference_batch_size(context: DistributedContext, image_size: int) -> int:
    """Return the global batch size. On a CPU, 64 images of 224 px lose a fifth of their time to page faults."""
    pixel_count = (64 if context.device.type == "cuda" else 16) * 224**2
    return min(max(pixel_count // image_size**2, 1), MAX_BATCH_SIZE) * context.world_size


def gather_outputs(
    forward: Forward, batches: Iterable[Batch], rows: np.ndarray, context: DistributedContext, concurrent: bool = False
) -> Tensor:
    """Apply `forward` to `batches`, this process's shard of the ascending `rows`.

    With `concurrent`, each of torch's threads computes whole batches, and none waits for another after each layer.

    Returns:
        The outputs of all processes, as float32 [len(rows), K] on the CPU.
    """
    sorted_rows, result = torch.from_numpy(rows).to(context.device), None

    @torch.no_grad()
    def compute_batch(batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.indices[: batch.count], forward(batch.images)[: batch.count]

    for indices, outputs in (_map_on_single_threads if concurrent else map)(compute_batch, batches):
        if result is None:
            result = outputs.new_zeros(len(rows), outputs.shape[1], dtype=torch.float32)
        result.index_copy_(0, torch.searchsorted(sorted_rows, indices), outputs.float())
    assert result is not None
    return context.all_reduce_sum(result).cpu()


def should_run_concurrently(is_int8: bool, batch_count: int, context: DistributedContext) -> bool:
    """Return `concurrent` for a backbone. Float activations would take four times the memory on each thread."""
    return is_int8 and context.device.type == "cpu" and batch_count >= MIN_BATCHES_PER_THREAD * torch.get_num_threads()


def _map_on_single_threads[Result](function: Callable[[Batch], Result], batches: Iterable[Batch]) -> Iterator[Result]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # the worker threads start with this value
    try:
        yield from prefetch_map(function, batches, thread_count)
    finally:
        torch.set_num_threads(thread_count)


class AutocastForward:
    """The forward pass of `model` in `dtype`. With `use_cuda_graph`, every batch must have the first one's shape."""

    def __init__(self, model: Forward, dtype: torch.dtype, use_cuda_graph: bool = False) -> None:
        self._forward: Forward = partial(_run_with_autocast, model, dtype)
        self._needs_capture = use_cuda_graph

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._needs_capture:
            with enable_cudnn_benchmark():
                self._forward = capture_cuda_graph(self._forward, [inputs], torch.cuda.Stream())
            self._needs_capture = False
        return self._forward(inputs)


def _run_with_autocast(model: Forward, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    with create_autocast(inputs.device, dtype):
        return model(inputs)

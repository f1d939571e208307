"""Capture of a function of tensors as one CUDA graph, which the host launches with one call."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def capture_cuda_graph[Result](
    function: Callable[..., Result], example_inputs: Sequence[Tensor], stream: torch.cuda.Stream, warm_up_count: int = 2
) -> Callable[..., Result]:
    """Capture `function` and return a function that replays it. Each replay overwrites the previous result.

    Args:
        function: It must have static shapes, and keep its state in tensors that it updates in place.
        example_inputs: Tensors with the shapes and dtypes of the later arguments.
        stream: The stream of the warm-up calls and the capture.
        warm_up_count: The number of eager calls before the capture, in which libraries autotune and allocate.

    Returns:
        The replay, or `function` itself if it still synchronizes with the host after the warm-up, as a few
        backbones do.
    """
    static_inputs = [tensor.clone() for tensor in example_inputs]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_up_count - 1):
            function(*static_inputs)
        synchronizes = _detect_host_synchronization(function, static_inputs)
    stream.synchronize()
    if synchronizes:
        warnings.warn("the backbone synchronizes with the host, so it runs without a graph", stacklevel=2)
        return function

    gc.collect()  # collecting an earlier graph during the capture would invalidate the capture
    graph = torch.cuda.CUDAGraph()
    # thread_local: the loader's threads and NCCL's watchdog keep calling CUDA during the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function(*static_inputs)

    def replay_graph(*inputs: Tensor) -> Result:
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return result

    return replay_graph


def _detect_host_synchronization(function: Callable[..., object], inputs: Sequence[Tensor]) -> bool:
    """Call `function` eagerly to find out, because a failed capture leaves the stream and the generator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any("called a synchronizing CUDA operation" in str(warning.message) for warning in caught or ())


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN autotune the shapes that it sees inside the block. It keeps the selected algorithms afterwards."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous

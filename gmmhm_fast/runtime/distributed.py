"""The device of this process, and its collectives with the other processes of `torchrun`."""

import atexit
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

# Processes wait while one decodes its node's images or audits the labels. NCCL's default timeout is 10 minutes.
COLLECTIVE_TIMEOUT = timedelta(hours=4)


@dataclass(frozen=True)
class DistributedContext:
    """A device and a rank. Every process must call each collective; with a single process they are no-ops."""

    device: torch.device
    is_distributed: bool = False
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, device_name: str) -> Self:
        """Select the device, and under `torchrun` initialize the default process group if there is none."""
        device = resolve_device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_available() or not (dist.is_initialized() or "LOCAL_RANK" in os.environ):
            return cls(device)
        if not dist.is_initialized():
            backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT, device_id=device_id)
            atexit.register(_destroy_process_group)
        return cls(device, True, dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes files and prints."""
        return self.rank == 0

    @property
    def shard_arguments(self) -> dict[str, Any]:
        """The keyword arguments that select this process's shard in a loader."""
        return {"rank": self.rank, "world_size": self.world_size}

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` in place with its sum over the processes, and return it."""
        if self.is_distributed:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_mean(self, tensors: Iterable[Tensor]) -> None:
        """Replace each floating-point tensor in place with its mean over the processes."""
        if self.is_distributed:
            for tensor in filter(Tensor.is_floating_point, tensors):
                tensor.copy_(self.all_reduce_sum(tensor.double().contiguous()) / self.world_size)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor in place with the main process's values."""
        if self.is_distributed:
            for tensor in tensors:
                contiguous = tensor.contiguous()
                dist.broadcast(contiguous, 0)
                tensor.copy_(contiguous)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every process's `value`. It is also a barrier."""
        values = [value] * self.world_size
        if self.is_distributed:
            dist.all_gather_object(values, value)
        return values


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def resolve_device(name: str) -> torch.device:
    """Return the device for "auto", "cpu", "cuda" (the GPU at `LOCAL_RANK`) or "cuda:N"."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device(name)
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ValueError(f"device is cuda:{index}, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)

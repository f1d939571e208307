"""Whether the training step is compiled: on request, or automatically where a run repays the wait."""

import os
import shutil
import sys

import torch

from gmmhm_fast.config import ResolvedConfig

# Pixels over all epochs. The wait and the gain per pixel both grow with the number of layers, so it suits any network.
MIN_TRAINED_PIXELS = 50_000 * 224**2


def should_compile(config: ResolvedConfig, image_count: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether to compile a run that trains on `image_count` images in each epoch, in each process.

    The result does not depend on the finished epochs, so that a resumed run rounds as an uninterrupted one does.
    In float32 the convolutions are 85% of a step, and compilation gained nothing. A GPU step is already one CUDA graph.
    """
    if config.compile is not None:
        return config.compile
    is_long = config.epochs * image_count * config.image_size**2 >= MIN_TRAINED_PIXELS
    has_compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")) is not None
    return is_long and has_compiler and device.type == "cpu" and dtype == torch.bfloat16

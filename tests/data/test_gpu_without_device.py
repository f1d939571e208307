"""Checks of the GPU producers that need no GPU: their arithmetic, and kernel compilation."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from gmmhm_fast.data import Augmentation, Preprocessing
from gmmhm_fast.data.cache import open_cache
from gmmhm_fast.data.loaders.producers import CpuProducer, ResidentProducer, StreamedProducer
from gmmhm_fast.data.loaders.sampler import SamplerConfig, plan_epoch
from gmmhm_fast.diagnostics.loader_parity import CACHE_TOLERANCE, write_synthetic_images

pytest.importorskip("triton")
COMPILE_SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from gmmhm_fast.data.loaders.resample_triton import resample_kernel as kernel

types = ["*u8", "*i64", "*bf16", *["fp32"] * 6, "constexpr", "constexpr"]
source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), {"SIZE": 224, "BLOCK_PIXELS": 512})
print(len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]))
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py tests the producers on the device")
@pytest.mark.parametrize("producer_class", [ResidentProducer, StreamedProducer])
def test_gpu_producer_in_interpreter_with_mock_streams_matches_cpu(producer_class, tmp_path, monkeypatch):
    preprocessing, cpu, empty = Preprocessing(12), torch.device("cpu"), torch.empty
    for name in ("Event", "Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    cache = open_cache(
        "data", write_synthetic_images(tmp_path, 23, side_range=(10, 30)), preprocessing.max_cached_side, tmp_path
    )
    sampler_config = SamplerConfig(rows=np.arange(23), batch_size=2, augmentation=Augmentation())
    plan = plan_epoch(sampler_config, cache.image_sizes, 0)
    producers = producer_class(cache, preprocessing, cpu), CpuProducer(cache, preprocessing, cpu)
    actual, expected = (list(producer.produce_batches(plan, torch.float32)) for producer in producers)
    torch.testing.assert_close(actual, expected, atol=CACHE_TOLERANCE * max(preprocessing.gain), rtol=0)


def test_resample_kernel_compiles_for_sm90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-c", COMPILE_SCRIPT], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 0

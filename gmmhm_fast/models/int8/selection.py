"""Whether a run computes its frozen features in int8, and the quantized backbone if so."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.artifacts.tensor_cache import get_cache_path, read_cached_tensors, write_cached_tensors
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Dataset
from gmmhm_fast.models.extractor import Extractor, PooledStages
from gmmhm_fast.models.features import compute_weights_digest
from gmmhm_fast.models.int8.network import Int8ResNet, has_integer_kernels, restore_int8_resnet
from gmmhm_fast.models.int8.pretrained import ResNetWeights
from gmmhm_fast.models.int8.quantization import quantize_resnet
from gmmhm_fast.models.resnet_layers import POOLED_STAGES, get_convolution_shapes, is_plain_resnet, list_stage_outputs
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.progress import Progress

MIN_IMAGE_COUNT, MIN_PIXEL_COUNT = 64, 64 * 224**2  # below either, quantization takes longer than it saves
MIN_CORRELATION = 0.97  # of the features with those in float32; torchvision's weights give 0.99
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 16, 64  # calibration images: the minimum at 224 px, and more of smaller ones
_CALIBRATION_BATCH_SIZE = 4
_ALGORITHM_VERSION = 1  # increment when `quantize_resnet` changes, so that the cache is not used


def check_int8_settings(config: TrainConfig) -> None:
    """Raise `ValueError` if `config` asks for int8 and does not allow it."""
    if config.precision == "int8" and not (config.freeze_backbone and is_plain_resnet(config.backbone)):
        raise ValueError(
            "precision=int8 needs freeze_backbone and one of timm's plain ResNets, such as resnet18 or resnet50, "
            f"not backbone={config.backbone} with freeze_backbone={str(config.freeze_backbone).lower()}"
        )


def should_quantize(config: TrainConfig, image_count: int, device: torch.device) -> bool:
    """Return whether a new run of `config` tries int8 for the features of its untrained backbone."""
    if config.precision != "auto":
        return config.precision == "int8"
    is_large = image_count >= MIN_IMAGE_COUNT and image_count * config.image_size**2 >= MIN_PIXEL_COUNT
    is_supported = is_plain_resnet(config.backbone) and device.type == "cpu" and has_integer_kernels()
    return is_large and is_supported and config.preset != "paper"


def quantize_extractor(
    extractor: Extractor, dataset: Dataset, is_required: bool, context: DistributedContext, progress: Progress
) -> Extractor | None:
    """Return a float ResNet's `extractor` in int8, or None if that is inaccurate and not `is_required`.

    The result depends on no label and on no test image, so each review round of a dataset gets the same one.
    """
    # The first process decides, since another CPU may round the calibration differently.
    result = _load_or_quantize(extractor, dataset) if context.is_main_process else None
    network, correlation = context.all_gather_object(result)[0]
    if not correlation >= MIN_CORRELATION:
        outcome = "used as requested" if is_required else "not used"
        progress.log_message(f"int8 features correlate only {correlation:.2f} with those in float32, and are {outcome}")
        if not is_required:
            return None
    module = PooledStages(network).eval().to(context.device)
    return extractor._replace(module=module, architecture=network.architecture)


def _load_or_quantize(extractor: Extractor, dataset: Dataset) -> tuple[Int8ResNet, float]:
    """Return the network on the CPU, and the mean correlation of its features on the calibration images."""
    resnet = extractor.module.model if isinstance(extractor.module, PooledStages) else extractor.module
    weights = resnet.weights if isinstance(resnet, ResNetWeights) else resnet.state_dict()
    rows = _select_sample(dataset)
    key = f"int8 {_ALGORITHM_VERSION} {compute_weights_digest(dict(sorted(weights.items())))} {dataset.preprocessing}"
    path = get_cache_path(key, dataset.cache.entries["digest"][rows].tobytes())
    if state := read_cached_tensors(path):
        correlation = float(state.pop("correlation"))
        return restore_int8_resnet(get_convolution_shapes(weights), state), correlation
    loader = dataset.loader(rows, _CALIBRATION_BATCH_SIZE)
    batches = [batch.images[: batch.count].cpu() for batch in loader.epoch()]
    network, float_means = quantize_resnet(weights, dataset.preprocessing, batches)
    expected = torch.cat([float_means[name] for name in list_stage_outputs(network.layers)[-POOLED_STAGES:]], dim=1)
    with torch.no_grad():
        correlation = _compute_mean_correlation(torch.cat(list(map(PooledStages(network), batches))), expected)
    write_cached_tensors(path, network.state_dict() | {"correlation": torch.tensor(correlation)})
    return network, correlation


def _select_sample(dataset: Dataset) -> np.ndarray:
    """Return the rows outside the test split with the lowest distinct digests, which no seed or order changes."""
    rows = np.flatnonzero(dataset.manifest.splits != "test")
    rows = rows if len(rows) else np.arange(len(dataset.manifest))
    size = np.clip(MIN_SAMPLE_SIZE * 224**2 // dataset.preprocessing.size**2, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    return rows[np.unique(dataset.cache.entries["digest"][rows], return_index=True)[1][:size]]


def _compute_mean_correlation(actual: Tensor, expected: Tensor) -> float:
    """Return the mean over the columns of [N, F] in which `expected` varies, or 0 if there is none."""
    correlations = F.cosine_similarity(actual - actual.mean(dim=0), expected - expected.mean(dim=0), dim=0, eps=1e-30)
    return float(correlations[(expected != expected[0]).any(dim=0)].mean().nan_to_num())

"""Parity checks of each available loader, used by the tests, `gmmhm doctor` and the start of a GPU run."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from gmmhm_fast.backends.registry import HAS_TRITON
from gmmhm_fast.data.cache import ImageCache, open_cache
from gmmhm_fast.data.dataset import Dataset, has_dali
from gmmhm_fast.data.loaders.loader import Batch, Loader
from gmmhm_fast.data.loaders.producers import BatchProducer, CpuProducer, ResidentProducer, StreamedProducer
from gmmhm_fast.data.loaders.resample import compute_windows, resample_reference
from gmmhm_fast.data.loaders.sampler import EpochPlan, SamplerConfig
from gmmhm_fast.data.transforms import Augmentation, Preprocessing
from gmmhm_fast.diagnostics.kernel_parity import ParityError
from gmmhm_fast.utils.arrays import to_string_array

# In intensity levels of 0..255. The cache kernels differ only by float32 rounding, so their tolerance is per pixel.
# DALI resizes the original once where the cache resizes it twice, so its tolerance is on each image's mean error.
CACHE_TOLERANCE = 0.02
DALI_TOLERANCE = 2.0
_FORMAT_COUNT = 5  # of `write_synthetic_images`
_PREPROCESSING = Preprocessing(size=64)
_IMAGE_COUNT, _BATCH_SIZE = 35, 3  # more steps than StreamedProducer has ring slots, and a partial last batch


class ReferenceProducer(BatchProducer):
    """Produces float64 batches on the CPU with `resample_reference`."""

    def produce_batches(self, plan: EpochPlan, dtype: torch.dtype) -> Iterator[Tensor]:
        for windows in compute_windows(plan, self.cache):
            yield resample_reference(self.cache.pixels, windows, self.preprocessing)


# Name: (device type, producer class). None stands for DaliProducer, which is importable only if DALI is installed.
_LOADERS: dict[str, tuple[str, type[BatchProducer] | None]] = {
    "cache on the CPU": ("cpu", CpuProducer),
    "cache resident on the GPU": ("cuda", ResidentProducer),
    "cache streamed to the GPU": ("cuda", StreamedProducer),
    "DALI on the CPU": ("cpu", None),
    "DALI on the GPU": ("cuda", None),
}


def list_available_loaders() -> list[str]:
    """Return the names for `compare_loader` whose device and library are available."""
    devices = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    return [
        name
        for name, (device, producer_class) in _LOADERS.items()
        if device in devices and (has_dali() if producer_class is None else device == "cpu" or HAS_TRITON)
    ]


def compare_loader(name: str) -> list[ParityError]:
    """Return a loader's index mismatch count and pixel error over an augmented epoch of synthetic images."""
    device_type, producer_class = _LOADERS[name]
    config = SamplerConfig(rows=np.arange(_IMAGE_COUNT), batch_size=_BATCH_SIZE, augmentation=Augmentation())
    return _compare_on_synthetic_images(producer_class, torch.device(device_type), _PREPROCESSING, config)


def compare_first_batch(dataset: Dataset, loader: Loader) -> Iterator[ParityError]:
    """Yield the errors of one batch of `loader`, a training loader of `dataset`.

    DALI gets synthetic images in a batch of the same shape. On images with fine texture its different filter exceeds
    any tolerance that would detect a fault.
    """
    if dataset.loader_name == "dali":
        preprocessing = replace(dataset.preprocessing, size=max(dataset.preprocessing.size, _PREPROCESSING.size))
        rows = np.arange(loader.sampler_config.local_batch_size) % _FORMAT_COUNT
        config = SamplerConfig(rows=rows, batch_size=len(rows), augmentation=Augmentation())
        yield from _compare_on_synthetic_images(None, dataset.device, preprocessing, config)
    else:
        expected = _create_expected_loader(dataset.cache, dataset.preprocessing, loader.sampler_config, dataset.device)
        pair = next(loader.epoch()), next(expected.epoch())
        yield from _compare_batches([pair], dataset.preprocessing, is_dali=False)


def _create_expected_loader(
    cache: ImageCache, preprocessing: Preprocessing, config: SamplerConfig, device: torch.device
) -> Loader:
    """Create the baseline for a loader on `device`: the C++ kernel for a GPU, and the reference for the CPU."""
    cpu = torch.device("cpu")
    return Loader((ReferenceProducer if device == cpu else CpuProducer)(cache, preprocessing, cpu), config)


def _compare_on_synthetic_images(
    producer_class: type[BatchProducer] | None,
    device: torch.device,
    preprocessing: Preprocessing,
    config: SamplerConfig,
) -> list[ParityError]:
    with tempfile.TemporaryDirectory() as directory:
        paths = write_synthetic_images(Path(directory), int(config.rows.max()) + 1)
        cache = open_cache(directory, paths, preprocessing.max_cached_side, Path(directory))
        producer: BatchProducer
        if producer_class is None:
            from gmmhm_fast.data.loaders.dali import DaliProducer

            producer = DaliProducer(to_string_array(paths), cache, preprocessing, device)
        else:
            producer = producer_class(cache, preprocessing, device)
        actual, expected = Loader(producer, config), _create_expected_loader(cache, preprocessing, config, device)
        pairs = list(zip(actual.epoch(1), expected.epoch(1), strict=True))
    return _compare_batches(pairs, preprocessing, is_dali=producer_class is None)


def _compare_batches(
    pairs: list[tuple[Batch, Batch]], preprocessing: Preprocessing, is_dali: bool
) -> list[ParityError]:
    """Compare (actual, expected) pairs. The cache's pixel error excludes the rounding of the output dtype."""
    mismatch_count = sum(int((actual.indices.cpu() != expected.indices).sum()) for actual, expected in pairs)
    actual, expected = (torch.cat([batch.images.cpu() for batch in batches]) for batches in zip(*pairs, strict=True))
    gain = torch.tensor(preprocessing.gain)[:, None, None]
    errors = ((actual.float() - expected.float()) / gain).abs()
    if is_dali:
        pixel_error = ParityError("worst image's mean", float(errors.mean((1, 2, 3)).max()), DALI_TOLERANCE)
    else:
        rounding = torch.finfo(actual.dtype).eps / 2 * expected.abs() / gain
        pixel_error = ParityError("worst pixel", float((errors - rounding).clamp_min(0).max()), CACHE_TOLERANCE)
    return [ParityError("indices", mismatch_count, 0), pixel_error]


def write_synthetic_images(directory: Path, image_count: int, side_range: tuple[int, int] = (40, 320)) -> list[str]:
    """Write smooth random images, with heights and widths in `side_range`, and return their paths.

    The formats alternate: grayscale JPEG, RGB JPEG, RGB JPEG with an EXIF rotation, 8-bit PNG and 16-bit PNG.
    """
    generator, paths = np.random.default_rng(0), []
    for index in range(image_count):
        format_index = index % _FORMAT_COUNT
        coarse_pixels = generator.integers(256, size=(8, 8, 3), dtype=np.uint8)
        width, height = generator.integers(*side_range, size=2).tolist()
        image = Image.fromarray(coarse_pixels if format_index in (1, 2) else coarse_pixels[..., 0])
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        if format_index == 4:
            image = Image.fromarray(np.asarray(image).astype(np.uint16) * 16)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if format_index == 2 else 1
        paths.append(str(directory / f"{index}.{'jpg' if format_index < 3 else 'png'}"))
        image.save(paths[-1], quality=95, exif=exif)
    return paths

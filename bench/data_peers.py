"""The baseline torchvision input pipeline, and large datasets generated from a few files."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from gmmhm_fast.data import Preprocessing

CLASS_COUNT = 4


def write_jpegs(directory: Path, size: tuple[int, int] = (1320, 970)) -> list[Path]:
    """Write four smooth random images with noise. At the default size their file size matches ChestX-ray2017's."""
    generator, paths = np.random.default_rng(0), [directory / f"{size[0]}-{index}.jpg" for index in range(4)]
    for path in paths:
        background = Image.fromarray(generator.integers(230, size=(12, 16), dtype=np.uint8)).resize(size)
        noise = generator.integers(10, size=size[::-1], dtype=np.uint8)
        Image.fromarray(np.minimum(background, 240) + noise).save(path, quality=90)
    return paths


def write_distinct_copies(files: Sequence[Path | str], directory: Path, image_count: int) -> Path:
    """Write class directories of copies with distinct trailing bytes, so that the cache decodes each one."""
    sources = [(Path(file).suffix, Path(file).read_bytes()) for file in files]
    for index, (suffix, content) in zip(range(image_count), cycle(sources)):
        path = directory / f"class{index % CLASS_COUNT}" / f"{index}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content + str(index).encode())
    return directory


def create_torchvision_loader(
    directory: Path, size: int, batch_size: int, worker_count: int, pin_memory: bool = False
) -> DataLoader:
    preprocessing = Preprocessing(size)
    operations = [
        transforms.RandomResizedCrop(size),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing.mean, preprocessing.std, inplace=True),
    ]
    images = datasets.ImageFolder(str(directory), transforms.Compose(operations))
    return DataLoader(
        images, batch_size, shuffle=True, num_workers=worker_count, persistent_workers=True, pin_memory=pin_memory
    )

"""Synthetic images and datasets."""

import gzip
import struct
import zlib

import numpy as np
from PIL import Image

from gmmhm_fast import read_image


def make_pixels(seed=0, height=48, width=64, channels=1):
    """Return smooth, asymmetric uint8 pixels that include 0 and 255."""
    coarse_pixels = np.random.default_rng(seed).integers(256, size=(4, 4, channels), dtype=np.uint8).squeeze()
    values = np.asarray(Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC), float)
    return np.rint(255 * (values - values.min()) / np.ptp(values)).astype(np.uint8)


def make_texture(seed):
    """Return a 96 × 96 RGB image with detail at the scale of a thumbnail's pixels."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(30, 190, size=(20, 20, 1)) + generator.integers(30, size=(20, 20, 3))
    return Image.fromarray(pixels.astype(np.uint8)).resize((96, 96), Image.Resampling.BICUBIC)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_images(root, names, **shape):
    """Write a distinct image to each relative path in `names`."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_pixels(zlib.crc32(name.encode()), **shape)).save(path, None if path.suffix else "PNG")
    return root


def write_class_directories(root, image_count, suffix="png"):
    return write_images(root, [f"{'ab'[index % 2]}/{index:03}.{suffix}" for index in range(image_count)])


def write_files(root, files):
    """Write {name: text}. A key with empty text is a tuple of names, or names separated by spaces."""
    for key, text in files.items():
        for name in [key] if text else key.split() if isinstance(key, str) else key:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return root


def get_labels(manifest, keys=None):
    """Map each image name, or each of `keys`, to its class name or its list of findings."""
    classes = np.array(manifest.classes)
    names = [list(classes[target == 1]) if manifest.multilabel else classes[target] for target in manifest.targets]
    return dict(zip(manifest.images if keys is None else keys, names, strict=True))


def encode_png(width, height, bit_depth, color_type, scanlines, trailing_chunks=()):
    """Encode a PNG with two IDAT chunks, in formats that Pillow cannot write."""
    compressed = zlib.compress(scanlines)
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + compressed[:9], b"IDAT" + compressed[9:], *trailing_chunks, b"IEND"]
    encoded_chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks)


def read_intensities(path):
    """Return `read_image(path)` in the shape and scale of `make_pixels`."""
    return 255 * read_image(path).permute(1, 2, 0).squeeze().numpy()

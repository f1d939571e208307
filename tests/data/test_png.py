"""The libpng path against Pillow."""

import io

import numpy as np
import pytest
from PIL import Image

from gmmhm_fast.data import read_image
from gmmhm_fast.data.decoding import png

pytest.importorskip("imagecodecs")


def encode_png(channel_count, **options):
    pixels = np.random.default_rng(0).integers(4, size=(31, 67, channel_count), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels.squeeze()).save(file, "PNG", **options)
    return file


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_decode_png_matches_pillow_and_logs_nothing(channel_count, caplog):
    file = encode_png(channel_count, icc_profile=b"not a profile")
    assert np.array_equal(png.decode_png(Image.open(file), file), Image.open(file))
    assert caplog.text == ""


def test_decode_png_leaves_a_truncated_file_to_pillow():
    file = io.BytesIO(encode_png(3).getvalue()[:-200])
    assert png.decode_png(Image.open(file), file) is None


def test_read_image_applies_an_orientation_that_follows_the_pixels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_png(1, exif=exif).getvalue()
    exif_start, pixels_start, end_start = (content.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    parts = content[:exif_start], content[pixels_start:end_start], content[exif_start:pixels_start], content[end_start:]
    (tmp_path / "image.png").write_bytes(b"".join(parts))
    assert read_image(tmp_path / "image.png").shape == (1, 67, 31)

import os
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from gmmhm_fast import read_image
from gmmhm_fast.data import UnreadableImageError
from gmmhm_fast.data.decoding.images import decode_image
from tests.data.support import encode_png, make_pixels, read_intensities

GRAY, COLOR = make_pixels(height=80, width=96), make_pixels(1, 80, 96, channels=3)
# The stored pixels of an upright image, for each EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def encode_16_bit_tiff(samples, byte_order, planar=1):
    """Encode an uncompressed 16-bit RGB TIFF, which Pillow cannot write."""
    height, width, _ = samples.shape
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 1,
        262: 2,
        273: 134,
        277: 3,
        278: height,
        279: samples.size * 2,
        284: planar,
    }
    table = b"".join(struct.pack(f"{byte_order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HIH", 42, 8, len(tags))
    return header + table + bytes(4) + samples.astype(f"{byte_order}u2").tobytes()


@pytest.mark.parametrize(
    "name",
    [
        "L.png",
        "RGB.png",
        "RGBA.png",
        "LA.png",
        "P.png",
        "L.tif",
        "RGBA.tiff",
        "CMYK.tif",
        "L.bmp",
        "RGB.bmp",
        "L.jpeg",
        "RGB.JPG",
        "CMYK.jpg",
    ],
)
def test_read_image_grayscale_in_any_format_returns_one_channel(tmp_path, name):
    lossy = "j" in name.lower()
    Image.fromarray(GRAY).convert(name.split(".")[0]).save(tmp_path / name, **{"quality": 98} if lossy else {})
    image = read_image(tmp_path / name)
    assert (image.shape, image.dtype) == ((1, 80, 96), torch.float32)
    np.testing.assert_allclose(read_intensities(tmp_path / name), GRAY, atol=3 if lossy else 1e-3)


@pytest.mark.parametrize("name", ["RGB.png", "RGBA.png", "CMYK.tif", "RGB.bmp"])
def test_read_image_color_is_preserved(tmp_path, name):
    Image.fromarray(COLOR).convert(name.split(".")[0]).save(tmp_path / name)
    np.testing.assert_allclose(read_intensities(tmp_path / name), COLOR, atol=1e-3)


def test_read_image_transparent_pixels_are_white(tmp_path):
    Image.fromarray(np.array([[[0, 0], [0, 255], [0, 51]]], np.uint8)).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_intensities(tmp_path / "a.png"), [255, 0, 204], atol=1e-3)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("file_format", ["gray.png", "gray.tif", "lzw.tif", "color.png", "<.tif", ">.tif"])
def test_read_image_16_bit_spans_full_range(tmp_path, file_format, bits):
    expected = GRAY if file_format[:3] in ("gra", "lzw") else COLOR
    samples, path = np.rint(expected / 255 * (2**bits - 1)).astype(np.uint16), tmp_path / f"a{file_format[-4:]}"
    if file_format == "color.png":
        scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
        path.write_bytes(encode_png(96, 80, 16, 2, scanlines))
    elif expected is COLOR:
        path.write_bytes(encode_16_bit_tiff(samples, file_format[0]))
    else:
        Image.fromarray(samples).save(path, compression="tiff_lzw" if file_format == "lzw.tif" else None)
    np.testing.assert_allclose(read_intensities(path), expected, atol=0.13)
    np.testing.assert_array_equal(decode_image(str(path), 96).pixels.squeeze(), expected)


@pytest.mark.parametrize("scale", [1, 16])
def test_read_image_white_is_zero_tiff_is_inverted(tmp_path, scale):
    Image.fromarray(GRAY if scale == 1 else GRAY.astype(np.uint16) * scale).save(tmp_path / "a.tif")
    black, white = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes().replace(black, white))
    np.testing.assert_allclose(read_intensities(tmp_path / "a.tif"), 255 - GRAY, atol=1e-3)


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
@pytest.mark.parametrize("file_format", ["8.jpg", "8.png", "8.tif", "16.png", "16.tif"])
def test_read_image_exif_orientation_is_applied(tmp_path, file_format, orientation):
    stored, path = STORAGE_TRANSFORMS[orientation](GRAY), tmp_path / file_format
    image = Image.fromarray(stored.astype(np.uint16) * 16 if "16" in file_format else stored)
    image.save(path, exif=make_exif(orientation), **{"quality": 98} if "jpg" in file_format else {})
    np.testing.assert_allclose(read_intensities(path), GRAY, atol=3)
    downsampled = decode_image(str(path), 20)
    assert downsampled.full_size == GRAY.shape
    assert downsampled.is_portable == (orientation == 1 and file_format in ("8.jpg", "8.png"))
    assert np.abs(downsampled.pixels[..., 0] - np.asarray(Image.fromarray(GRAY).resize((20, 20)), float)).mean() < 2


@pytest.mark.parametrize("exif", [b"not a directory", b"II*\0"])
@pytest.mark.parametrize("file_format", ["8.jpg", "8.png", "16.png"])
def test_read_image_corrupt_exif_is_ignored(tmp_path, file_format, exif):
    image = Image.fromarray(GRAY.astype(np.uint16) * 16 if "16" in file_format else GRAY)
    image.save(tmp_path / file_format, exif=b"Exif\0\0" + exif, dpi=(72, 72), quality=98)
    np.testing.assert_allclose(read_intensities(tmp_path / file_format), GRAY, atol=3)


def test_read_image_exif_chunk_after_pixels_is_applied(tmp_path):
    scanlines = b"".join(b"\0" + row.tobytes() for row in STORAGE_TRANSFORMS[3](GRAY))
    (tmp_path / "a.png").write_bytes(encode_png(96, 80, 8, 0, scanlines, [b"eXIf" + make_exif(3).tobytes()[6:]]))
    np.testing.assert_allclose(read_intensities(tmp_path / "a.png"), GRAY, atol=1e-3)


@pytest.mark.parametrize("max_side", [None, 1, 24])
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif"])
def test_decode_image_truncated_file_raises(tmp_path, suffix, max_side):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(GRAY).save(path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UnreadableImageError, match=rf"a\.{suffix}: .*truncated"):
        decode_image(str(path), max_side)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG"),
        (encode_png(20_000, 20_000, 8, 0, b""), "limit of 150,000,000"),
        (encode_png(13_000, 13_000, 8, 0, b""), "limit of 150,000,000"),
        (encode_png(64, 64, 8, 0, b"\x05" * 65 * 64), "data stream"),
        (encode_16_bit_tiff(COLOR, "<", planar=2), "planar color channels"),
    ],
    ids=["missing", "empty", "text", "huge", "large", "bad filter", "planar"],
)
def test_read_image_invalid_file_error_names_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=cause):
        read_image(tmp_path / "a.png")


def test_read_image_multi_frame_raises_but_thumbnail_is_accepted(tmp_path):
    image = Image.fromarray(GRAY)
    image.save(tmp_path / "stack.tif", save_all=True, append_images=[image])
    image.save(tmp_path / "thumbnail.tif", save_all=True, append_images=[image.reduce(4)])
    np.testing.assert_allclose(read_intensities(tmp_path / "thumbnail.tif"), GRAY, atol=1e-3)
    with pytest.raises(UnreadableImageError, match="multi-frame"):
        read_image(tmp_path / "stack.tif")


def test_read_image_pngsuite_transparency_formats_agree(shared):
    files = {path.stem: read_intensities(path) for path in (shared / "formats/pngsuite").glob("*.png")}
    assert len(files) == 29
    for name in ("tbbn2c16", "tbgn2c16", "tbgn3p08", "tbrn2c08", "tbwn3p08", "tbyn3p08", "tp1n3p08"):
        assert np.abs(files[name] - files["tbbn3p08"]).mean() < 1, name
    assert np.abs(files["tbwn0g16"] - files["tbbn0g04"]).mean() < 5
    assert files["tbwn0g16"][0, 0] == files["tbbn0g04"][0, 0] == 255


def test_decode_image_real_radiographs_match_pillow(shared):
    for path in sorted((shared / "data/full-size").glob("*/*"))[::3]:
        expected = np.asarray(Image.open(path).convert("RGB"))
        assert (decode_image(str(path)).pixels == expected).all(), path

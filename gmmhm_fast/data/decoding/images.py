"""Image decoding, with the orientation, transparency and contrast that a viewer applies."""

import os
import re
import struct
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from gmmhm_fast import _C
from gmmhm_fast.data.decoding import dicom, png
from gmmhm_fast.data.decoding.intensity import MAX_PIXELS, check_pixel_count, scale_min_max
from gmmhm_fast.data.files import DICOM_SUFFIXES, HEADER_BYTES, has_dicom_signature

if TYPE_CHECKING:
    from torch import Tensor

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_READ_BYTES = 2**20  # most files in one read: decoding threads contend for the GIL between reads
_COLOR_16_BIT = re.compile(r"(RGB[AX]?|LA);16([BLN])")


class UnreadableImageError(ValueError):
    """The file at `path` cannot be decoded, for the reason in `cause`."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class DecodedImage(NamedTuple):
    """The result of `decode_image`."""

    pixels: np.ndarray  # [H, W, 1 or 3]: uint8, or float32 in [0, 1] for a high-bit-depth file
    full_size: tuple[int, int]  # height and width after orientation and before downsampling
    is_portable: bool  # an upright, opaque, 8-bit JPEG or PNG, which all decoders read identically


def read_image(path: str | os.PathLike[str]) -> "Tensor":
    """Read an image file as a viewer displays it.

    The EXIF orientation is applied, transparency is composited on white, and samples of more than 8 bits are scaled
    to the full range.

    Args:
        path: A JPEG, PNG, TIFF, BMP, WebP, GIF, PGM, PPM or DICOM file.

    Returns:
        float32 [C, H, W] in [0, 1]. C is 1 if all color channels are equal, and otherwise 3.

    Raises:
        UnreadableImageError: The file is missing, corrupt, too large, or has several frames.

    Example:
        >>> image = read_image("scans/001.dcm")
    """
    import torch

    pixels = decode_image(os.fspath(path)).pixels
    scale = np.float32(255 if pixels.dtype == np.uint8 else 1)
    return torch.from_numpy(np.divide(pixels.transpose(2, 0, 1), scale, dtype=np.float32, order="C"))


def decode_image(path: str, max_side: int | None = None) -> DecodedImage:
    """Decode a file as `read_image` does. With `max_side`, return uint8 with height and width at most `max_side`."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError("not a regular file")
        with open(path, "rb") as file:
            return _decode_file(file, path, max_side)
    except FileNotFoundError:
        cause = "no such file"
    except Image.DecompressionBombError:
        cause = f"more pixels than the limit of {MAX_PIXELS:,}"
    except UnidentifiedImageError:
        cause = "not a JPEG, PNG, TIFF, BMP or DICOM image that can be decoded"
    except Exception as error:  # decoders raise many exception types on corrupt files
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    raise UnreadableImageError(path, cause)


def _decode_file(file: BinaryIO, path: str, max_side: int | None) -> DecodedImage:
    header = file.read(HEADER_BYTES)
    if not header:
        raise ValueError("the file is empty")
    if has_dicom_signature(header):
        return _convert_intensities(dicom.decode_dicom(file), max_side)
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not path.lower().endswith(DICOM_SUFFIXES):
            raise
        return _convert_intensities(dicom.decode_dicom(file), max_side)  # old DICOM files have no signature
    check_pixel_count(image.height, image.width)
    _reject_multi_frame(image)
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(Tag.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_planar and max(tags.get(Tag.BitsPerSample, [8])) > 8:
        raise ValueError("a 16-bit TIFF with planar color channels, which Pillow misreads: save it interleaved")
    if image.mode in ("I", "F") or image.mode.startswith("I;16") or _COLOR_16_BIT.fullmatch(_get_raw_mode(image)):
        return _convert_intensities(_decode_high_bit_depth(image, file), max_side)
    return _decode_8_bit(image, file, max_side)


def _decode_8_bit(image: ImageFile.ImageFile, file: BinaryIO, max_side: int | None) -> DecodedImage:
    """Decode an image with at most 8 bits per sample."""
    width, height = image.size
    # A JPEG decodes faster at a scale of 1/2, 1/4 or 1/8.
    draft = image.draft(None, (min(width, max_side), min(height, max_side))) if max_side else None
    image.decodermaxblock = _READ_BYTES
    decoded = png.decode_png(image, file) or image
    decoded.load()
    orientation = _read_exif_orientation(decoded)
    if draft is None:
        width, height = decoded.size
    pixels = np.atleast_3d(np.asarray(_remove_transparency(decoded)))
    pixels = _apply_orientation(downsample_pixels(pixels, max_side, draft[1][2:] if draft else None), orientation)
    if orientation in _TRANSPOSED_ORIENTATIONS:
        width, height = height, width
    is_portable = image.format in ("JPEG", "PNG") and image.mode in ("L", "RGB") and not image.has_transparency_data
    return DecodedImage(_collapse_equal_channels(pixels), (height, width), is_portable and orientation == 1)


def _read_exif_orientation(image: Image.Image) -> int:
    """Return the orientation still to be applied. Pillow applies a TIFF's on loading, and removes the tag."""
    try:
        return image.getexif().get(Tag.Orientation, 1)
    except (SyntaxError, struct.error):  # viewers ignore corrupt EXIF data
        return 1


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _reject_multi_frame(image: Image.Image) -> None:
    """Raise if the first two frames have equal sizes. Otherwise the second is a thumbnail, as in phones' JPEGs."""
    if image.format != "MPO" and getattr(image, "is_animated", False):
        size = image.size
        image.seek(1)
        if image.size == size:
            raise ValueError(f"a multi-frame {image.format}: save each frame as a separate file")
        image.seek(0)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Convert to mode L or RGB, compositing any transparency on white."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")


def downsample_pixels(pixels: np.ndarray, max_side: int | None, extent: tuple[float, ...] | None = None) -> np.ndarray:
    """Downsample uint8 [H, W, C] by area means. `extent` is the (width, height) of the valid region."""
    height, width, channels = pixels.shape
    if max_side is None or max(height, width) <= max_side:
        return pixels
    output = np.empty((min(height, max_side), min(width, max_side), channels), np.uint8)
    extent_x, extent_y = extent or (width, height)
    _C.downsample_area(np.ascontiguousarray(pixels), extent_y=extent_y, extent_x=extent_x, output=output)
    return output


def _collapse_equal_channels(pixels: np.ndarray) -> np.ndarray:
    is_grayscale = all(np.array_equal(pixels[..., 0], pixels[..., channel]) for channel in range(1, pixels.shape[2]))
    return np.ascontiguousarray(pixels[..., :1] if is_grayscale else pixels)


def _convert_intensities(intensities: np.ndarray, max_side: int | None) -> DecodedImage:
    """Convert float32 [H, W] or [H, W, C] in [0, 1]."""
    pixels = np.atleast_3d(intensities if max_side is None else (intensities * 255 + 0.5).astype(np.uint8))
    return DecodedImage(
        _collapse_equal_channels(downsample_pixels(pixels, max_side)), (len(pixels), pixels.shape[1]), False
    )


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decode_raw_samples(file: BinaryIO, raw_mode: str) -> np.ndarray:
    """Decode and orient the image, with Pillow's unpacker for `raw_mode`."""
    image = Image.open(file, formats=_FORMATS)
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return _apply_orientation(np.asarray(image), _read_exif_orientation(image))


def _decode_high_bit_depth(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """Decode more than 8 bits per sample. Files seldom declare their significant bits, so apply min-max scaling."""
    color_match = _COLOR_16_BIT.fullmatch(_get_raw_mode(image))
    if color_match is None:
        samples = _apply_orientation(np.asarray(image), _read_exif_orientation(image))[..., None]
    elif color_match[1] == "LA":
        samples = _decode_raw_samples(file, "RGBA").view(">u2")
    else:
        # Pillow keeps the high byte of 16-bit color. With the opposite byte order, it keeps the low byte.
        low_bytes = _decode_raw_samples(file, f"{color_match[1]};16{'L' if color_match[2] == 'B' else 'B'}")
        samples = _decode_raw_samples(file, color_match[0]).astype(np.uint16) << 8 | low_bytes
    channels = 3 if samples.shape[2] >= 3 else 1
    intensities = scale_min_max(samples[..., :channels])
    if image.format == "TIFF" and image.getexif().get(Tag.PhotometricInterpretation) == 0:  # white is zero
        intensities = 1 - intensities
    if samples.shape[2] > channels:
        intensities = 1 - (1 - intensities) * (samples[..., channels:] / np.float32(65535))
    elif "transparency" in image.info:
        intensities[(samples == image.info["transparency"]).all(axis=2)] = 1
    return intensities

"""DICOM's display pipeline (PS3.3 C.11): modality transform, then VOI table or window, then polarity."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from gmmhm_fast.data.decoding.intensity import check_pixel_count, scale_min_max

if TYPE_CHECKING:
    from pydicom import Dataset

_HALF_LEVEL = 0.5 / 255


def decode_dicom(file: BinaryIO) -> np.ndarray:
    """Decode a single-frame DICOM file to float32 [H, W] or [H, W, 3] in [0, 1]."""
    if find_spec("pydicom") is None:
        raise ValueError("reading DICOM needs pydicom: run `pip install pydicom`")
    from pydicom import dcmread, pixels, uid

    file.seek(0)
    header = dcmread(file, stop_before_pixels=True, force=True)
    if not header.get("Rows") or not header.get("Columns"):
        raise ValueError("no DICOM image in the file")
    if (frame_count := int(header.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"a multi-frame DICOM ({frame_count} frames): save each frame as a separate file")
    check_pixel_count(header.Rows, header.Columns)

    file.seek(0)
    dataset = dcmread(file, force=True)
    if not any(f"{prefix}PixelData" in dataset for prefix in ("", "Float", "DoubleFloat")):
        raise ValueError("the DICOM file is truncated, or has no pixels")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # the standard's default
    stored_values = _decode_stored_values(dataset)
    photometric = dataset.get("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        colors = pixels.apply_color_lut(stored_values, dataset)[..., :3]
        return colors / np.float32(255 if colors.max() < 256 else 65535)
    if stored_values.ndim == 3:
        return (stored_values / (2**dataset.BitsStored - 1)).astype(np.float32)
    _merge_functional_groups(dataset)
    intensities = _compute_intensities(dataset, stored_values).astype(np.float32)
    # A MONOCHROME1 radiograph also specifies INVERSE; both describe the same single inversion.
    is_inverted = photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return 1 - intensities if is_inverted else intensities


def _decode_stored_values(dataset: "Dataset") -> np.ndarray:
    """Return the frame's stored values, without the bits above BitsStored."""
    from pydicom import encaps, pixels, uid

    if dataset.file_meta.TransferSyntaxUID not in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        return pixels.pixel_array(dataset, index=0, decoding_plugin=_select_plugin(dataset))
    import imagecodecs  # pydicom decodes HTJ2K only with pylibjpeg

    samples = imagecodecs.jpeg2k_decode(encaps.get_frame(dataset.PixelData, 0, number_of_frames=1))
    if samples.shape[:2] != (dataset.Rows, dataset.Columns):
        raise ValueError(
            f"the HTJ2K frame has shape {samples.shape}, but Rows={dataset.Rows}, Columns={dataset.Columns}"
        )
    if dataset.get("PhotometricInterpretation") == "YBR_FULL":  # the codec converts YBR_RCT and YBR_ICT
        samples = pixels.convert_color_space(samples, "YBR_FULL", "RGB")
    unused_bits = dataset.BitsAllocated - dataset.BitsStored
    return samples.astype(pixels.utils.pixel_dtype(dataset)) << unused_bits >> unused_bits  # extends the sign


def _merge_functional_groups(dataset: "Dataset") -> None:
    """Copy the rescale and the window of an enhanced image's frame to the top level of `dataset`."""
    for groups_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for groups in (dataset.get(groups_keyword) or [])[:1]:
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (groups.get(keyword) or [])[:1]:
                    dataset.update({element.tag: element for element in item})


def _select_plugin(dataset: "Dataset") -> str:
    """Return the decoding plugin, or raise if it is a codec of the `dicom` extra that is not installed.

    Other plugins are preferred to pydicom's default, GDCM, which can abort the process on a corrupt file.
    """
    from pydicom import pixels, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    needs_codec = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)
    if needs_codec and not pixels.get_decoder(syntax).is_available:
        raise ValueError(
            f"no decoder for the transfer syntax '{syntax.name}': run `pip install pyjpegls python-gdcm` "
            "on Python 3.14 (they have no build for 3.15), or convert the file to uncompressed DICOM"
        )
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless) and dataset.SamplesPerPixel == 1:
        return "pillow"
    return "pyjpegls" if syntax in uid.JPEGLSTransferSyntaxes and find_spec("jpeg_ls") else ""


def _compute_intensities(dataset: "Dataset", stored_values: np.ndarray) -> np.ndarray:
    """Apply the modality transform, then the VOI transform, or min-max scaling if that misses every pixel."""
    values, is_signed = _apply_modality_transform(dataset, stored_values)
    valid_mask = _compute_valid_mask(dataset, stored_values)
    if (intensities := _apply_voi_transform(dataset, values, is_signed)) is not None:
        minimum, maximum = np.min(intensities[valid_mask]), np.max(intensities[valid_mask])
        has_unclipped_pixel = ((intensities > _HALF_LEVEL) & (intensities < 1 - _HALF_LEVEL))[valid_mask].any()
        if (has_unclipped_pixel and maximum - minimum > _HALF_LEVEL) or values.min() == values.max():
            return intensities
    if values.dtype == np.uint8 and dataset.BitsStored == 8:
        return values / np.float32(255)
    return scale_min_max(values, values[valid_mask])


def _apply_modality_transform(dataset: "Dataset", stored_values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the transformed values, and whether their possible range includes negative values (C.11.2.1.1)."""
    is_signed = stored_values.dtype.kind != "u"
    if table := _get_lookup_table(dataset, "ModalityLUTSequence"):
        return _apply_lookup_table(dataset, table, stored_values, is_signed), False
    slope, intercept = (
        _get_first_value(dataset, "RescaleSlope") or 1,
        _get_first_value(dataset, "RescaleIntercept") or 0,
    )
    if (slope, intercept) == (1, 0):
        return stored_values, is_signed
    value_count = 2.0 ** dataset.get("BitsStored", dataset.BitsAllocated)
    stored_range = np.array([0, value_count - 1]) - is_signed * value_count / 2
    return stored_values * np.float32(slope) + np.float32(intercept), min(stored_range * slope + intercept) < 0


def _apply_voi_transform(dataset: "Dataset", values: np.ndarray, is_signed: bool) -> np.ndarray | None:
    """Apply the VOI table or else the first window. Return None if `dataset` has neither."""
    if table := _get_lookup_table(dataset, "VOILUTSequence"):
        return np.minimum(_apply_lookup_table(dataset, table, values, is_signed) / (2 ** table.LUTDescriptor[2] - 1), 1)
    center, width = _get_first_value(dataset, "WindowCenter"), _get_first_value(dataset, "WindowWidth")
    if center is None or width is None or width <= 0:
        return None
    return _apply_window(values, center, width, dataset.get("VOILUTFunction"))


def _compute_valid_mask(dataset: "Dataset", stored_values: np.ndarray) -> np.ndarray | slice:
    """Return an index of the pixels outside the padding range (C.7.5.1.1.2), or of all pixels if there are none."""
    limits = [_get_first_value(dataset, keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if limits[0] is None:
        return slice(None)
    padding = np.array([limit for limit in limits if limit is not None], np.int64)
    if stored_values.dtype == np.int16:
        padding = padding.astype(np.int16)  # some writers encode a negative value as US
    valid_mask = (stored_values < padding.min()) | (stored_values > padding.max())
    return valid_mask if valid_mask.any() else slice(None)


def _get_lookup_table(dataset: "Dataset", keyword: str) -> "Dataset | None":
    """Return the first lookup table of the sequence `keyword`, or None if it is absent or empty."""
    table = (dataset.get(keyword) or [None])[0]
    return table if table and table.get("LUTDescriptor") and table.get("LUTData") else None


def _apply_lookup_table(dataset: "Dataset", table: "Dataset", values: np.ndarray, is_signed: bool) -> np.ndarray:
    """Apply a lookup table. pydicom's `apply_voi` wraps indices at 256 in a table of 8-bit entries."""
    entry_count, first_input, _ = table.LUTDescriptor
    # Under implicit VR, pydicom gives `first_input` the sign of the stored values, not that of the table's input.
    if is_signed and first_input >= 2**15:
        first_input -= 2**16
    elif not is_signed and dataset.file_meta.TransferSyntaxUID.is_implicit_VR:
        first_input %= 2**16
    entries = table.LUTData
    if isinstance(entries, bytes):
        word_dtype = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * (entry_count or 2**16) else word_dtype)
    return np.asarray(entries, np.uint16).take(np.rint(values).astype(np.int32) - first_input, mode="clip")


def _get_first_value(dataset: "Dataset", keyword: str) -> float | None:
    """Return the first value of an element, or None. Of several windows, viewers display the first by default."""
    if keyword not in dataset or dataset[keyword].is_empty:
        return None
    element = dataset[keyword]
    return float(element.value[0] if element.VM > 1 else element.value)


def _apply_window(values: np.ndarray, center: float, width: float, function: str | None) -> np.ndarray:
    """Apply a VOI window (C.11.2.1.2 and C.11.2.1.3) with the output range [0, 1]."""
    values = values.astype(np.float32)
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - center) / width)
    if function != "LINEAR_EXACT":
        center, width = center - 0.5, width - 1
    return np.clip((values - center) / width + 0.5, 0, 1) if width > 0 else np.heaviside(values - center, 0)

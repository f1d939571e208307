import os
from importlib.util import find_spec

import numpy as np
import pytest

from gmmhm_fast import read_image
from gmmhm_fast.data import UnreadableImageError, read_manifest
from gmmhm_fast.data.decoding import dicom
from tests.data.support import make_pixels, read_intensities

pydicom = pytest.importorskip("pydicom")
GRAY = make_pixels()
GRAY_12_BIT = GRAY.astype(np.uint16) * 16
needs_pyjpegls = pytest.mark.skipif(not find_spec("jpeg_ls"), reason="needs pyjpegls, which has no Python 3.15 build")
needs_gdcm = pytest.mark.skipif(not find_spec("gdcm"), reason="needs python-gdcm, which has no Python 3.15 build")


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=12, syntax=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(tags)
    if syntax:
        dataset.compress(syntax)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_voi_table(entries, first_input):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first_input, 8])
    table.add_new("LUTData", "US", entries.tolist())
    return [table]


def make_functional_groups(keyword, **tags):
    groups, item = pydicom.Dataset(), pydicom.Dataset()
    item.update(tags)
    setattr(groups, keyword, [item])
    return [groups]


HOUNSFIELD = 2.0 * GRAY_12_BIT - 1000
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1000}
CASES = {
    "no window": (GRAY_12_BIT, {}, GRAY),
    "MONOCHROME1": (GRAY_12_BIT, {"photometric": "MONOCHROME1"}, 255 - GRAY),
    "MONOCHROME1 with INVERSE": (
        GRAY_12_BIT,
        {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        255 - GRAY,
    ),
    "signed": (GRAY_12_BIT.astype(np.int16) - 2048, {}, GRAY),
    "negative slope": (GRAY_12_BIT, {"RescaleSlope": -1, "RescaleIntercept": 0}, 255 - GRAY),
    "empty window": (GRAY_12_BIT, {"WindowCenter": None, "WindowWidth": None}, GRAY),
    "the first of two windows": (
        GRAY_12_BIT,
        RESCALE | {"WindowCenter": [3000, 40], "WindowWidth": [2001, 400]},
        255 * np.clip((HOUNSFIELD - 1999.5) / 2000, 0, 1),
    ),
    "sigmoid": (
        GRAY_12_BIT,
        RESCALE | {"WindowCenter": 3000, "WindowWidth": 2000, "VOILUTFunction": "SIGMOID"},
        255 / (1 + np.exp(-4 * (HOUNSFIELD - 3000) / 2000)),
    ),
    "VOI table": (
        GRAY_12_BIT,
        {"VOILUTSequence": make_voi_table(np.arange(2048) // 8, 1024)},
        np.clip(2.0 * GRAY - 128, 0, 255),
    ),
    "VOI table from a negative value": (
        GRAY_12_BIT,
        {
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
            "VOILUTSequence": make_voi_table(np.arange(4096) // 16, 2**16 - 1024),
        },
        GRAY,
    ),
    "window below every pixel": (GRAY_12_BIT + 1000, {"bits": 16, "WindowCenter": 100, "WindowWidth": 200}, GRAY),
    "window between two values": (GRAY_12_BIT, {"WindowCenter": 2056, "WindowWidth": 4}, GRAY),
    "sigmoid above every pixel": (
        GRAY_12_BIT,
        {"WindowCenter": 9000, "WindowWidth": 200, "VOILUTFunction": "SIGMOID"},
        GRAY,
    ),
    "VOI table above every pixel": (GRAY_12_BIT, {"VOILUTSequence": make_voi_table(np.arange(9, 99), 9000)}, GRAY),
    "functional groups": (
        GRAY_12_BIT,
        {
            "NumberOfFrames": 1,
            "SharedFunctionalGroupsSequence": make_functional_groups("PixelValueTransformationSequence", **RESCALE),
            "PerFrameFunctionalGroupsSequence": make_functional_groups(
                "FrameVOILUTSequence", WindowCenter=3000, WindowWidth=2001
            ),
        },
        255 * np.clip((HOUNSFIELD - 1999.5) / 2000, 0, 1),
    ),
    "empty VOI table": (GRAY_12_BIT, {"VOILUTSequence": make_voi_table(np.arange(0), 0)}, GRAY),
    "8 bits": (GRAY // 2, {"bits": 8}, GRAY // 2),
    "colour": (make_pixels(channels=3), {"photometric": "RGB", "bits": 8}, make_pixels(channels=3)),
    "RLE": (GRAY_12_BIT, {"syntax": pydicom.uid.RLELossless}, GRAY),
    "JPEG-LS": (GRAY_12_BIT, {"syntax": pydicom.uid.JPEGLSLossless}, GRAY),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=needs_pyjpegls if case == "JPEG-LS" else ()) for case in CASES]
)
def test_read_image_dicom_applies_display_pipeline(tmp_path, case):
    pixels, tags, expected = CASES[case]
    np.testing.assert_allclose(read_intensities(write_dicom(tmp_path / "IM0001", pixels, **tags)), expected, atol=0.01)


@pytest.mark.parametrize("is_signed", [False, True])
def test_read_image_implicit_vr_voi_table_takes_sign_from_possible_range(tmp_path, is_signed):
    # The table's first input is -1024 for unsigned stored values, and 37952 for signed ones. No pixel is negative.
    stored_values = (GRAY.astype(np.int16) * 8 + (-1024 if is_signed else 1024)).astype("i2" if is_signed else "u2")
    intercept, first_input = (40_000, 37_952) if is_signed else (-1024, 2**16 - 1024)
    table = make_voi_table(np.arange(4096) // 16, first_input)
    path = write_dicom(tmp_path / "a.dcm", stored_values, RescaleSlope=1, RescaleIntercept=intercept)
    dataset = pydicom.dcmread(path)
    dataset.VOILUTSequence, dataset.file_meta.TransferSyntaxUID = table, pydicom.uid.ImplicitVRLittleEndian
    dataset.save_as(path)
    np.testing.assert_allclose(read_intensities(path), 64 + GRAY // 2, atol=0.01)


@pytest.mark.parametrize("tags", [{}, {"WindowCenter": 100, "WindowWidth": 200}], ids=["no window", "padding only"])
def test_read_image_dicom_padding_range_is_excluded_from_scaling(tmp_path, tags):
    pixels = np.vstack([np.arange(64, dtype=np.uint16), GRAY_12_BIT + 1000])
    path = write_dicom(tmp_path / "a.dcm", pixels, bits=16, PixelPaddingValue=63, PixelPaddingRangeLimit=0, **tags)
    np.testing.assert_allclose(read_intensities(path)[1:], GRAY, atol=0.01)


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless], ids=["native", "RLE"])
@pytest.mark.parametrize("pixels", [GRAY_12_BIT, GRAY_12_BIT.astype(np.int16) - 2048], ids=["unsigned", "signed"])
def test_read_image_dicom_bits_above_bits_stored_are_masked(tmp_path, syntax, pixels):
    pixels = pixels.copy()
    pixels[::3] ^= 0x5000
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", pixels, bits=16, syntax=syntax))
    dataset.BitsStored, dataset.HighBit = 12, 11
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_intensities(tmp_path / "a.dcm"), GRAY, atol=0.01)


@pytest.mark.parametrize("case", ["no window", "signed", "colour"])
def test_read_image_htj2k_dicom_is_decoded(tmp_path, case):
    imagecodecs = pytest.importorskip("imagecodecs")
    pixels, tags, expected = CASES[case]
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", pixels, **tags))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.HTJ2KLossless
    frame = imagecodecs.htj2k_encode(pixels, bitspersample=dataset.BitsStored)
    dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate([frame]))
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_intensities(tmp_path / "a.dcm"), expected, atol=0.01)


def test_read_image_dicom_without_preamble_is_decoded(tmp_path):
    dataset = pydicom.Dataset(pydicom.dcmread(write_dicom(tmp_path / "new.dcm", GRAY_12_BIT)))
    dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    dataset.save_as(tmp_path / "old.dcm", implicit_vr=True, little_endian=True)
    np.testing.assert_allclose(read_intensities(tmp_path / "old.dcm"), GRAY, atol=0.01)


def test_read_manifest_dicom_without_suffix_is_found(tmp_path):
    for name in ("a/IM0001", "b/1.2.840.10008.77", "b/DICOMDIR"):
        write_dicom(tmp_path / name, GRAY_12_BIT)
    assert list(read_manifest(tmp_path).images) == ["a/IM0001", "b/1.2.840.10008.77"]


@pytest.mark.filterwarnings("ignore:End of file")
def test_read_image_invalid_dicom_error_names_cause(tmp_path, monkeypatch):
    os.truncate(write_dicom(tmp_path / "half.dcm", GRAY_12_BIT), 3000)
    truncated_path = write_dicom(tmp_path / "cut.dcm", GRAY_12_BIT, syntax=pydicom.uid.RLELossless)
    os.truncate(truncated_path, truncated_path.stat().st_size - 100)
    (tmp_path / "text.dcm").write_text("Not found")
    write_dicom(tmp_path / "frames.dcm", np.stack([GRAY_12_BIT] * 3))
    write_dicom(tmp_path / "huge.dcm", GRAY_12_BIT, Rows=20_000, Columns=20_000)
    causes = {
        "half": "less than expected",
        "cut": "truncated",
        "text": "no DICOM image",
        "frames": r"\(3 frames",
        "huge": "limit of",
    }
    for name, cause in causes.items():
        with pytest.raises(UnreadableImageError, match=cause):
            read_image(tmp_path / f"{name}.dcm")
    monkeypatch.setattr(dicom, "find_spec", lambda name: None)
    with pytest.raises(UnreadableImageError, match="pip install pydicom"):
        read_image(tmp_path / "frames.dcm")


@pytest.mark.parametrize("syntax", [pydicom.uid.JPEGLosslessSV1, pydicom.uid.JPEGLSLossless], ids=["JPEG", "JPEG-LS"])
def test_read_image_missing_codec_error_names_syntax_and_remedy(tmp_path, monkeypatch, syntax):
    path = write_dicom(tmp_path / "compressed.dcm", GRAY_12_BIT, syntax=pydicom.uid.RLELossless)
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
    monkeypatch.setattr(pydicom.pixels.get_decoder(syntax), "_available", {})
    with pytest.raises(UnreadableImageError, match=r"pip install pyjpegls python-gdcm` on Python 3\.14") as caught:
        read_image(path)
    assert syntax.name in str(caught.value)


@pytest.mark.parametrize(
    "name",
    [pytest.param("JLSL_16_15_1_1F", marks=needs_pyjpegls), pytest.param("JPEG-LL", marks=needs_gdcm), "RG3_J2KI"],
)
def test_read_image_public_compressed_dicom_spans_full_range(shared, name):
    assert np.ptp(read_intensities(shared / f"formats/dicom/{name}.dcm")) > 240


def test_read_image_public_dicom_files_have_expected_content(shared):
    directory = shared / "formats/dicom"
    chest = read_intensities(directory / "RG1_J2KI.dcm")
    height, width = chest.shape
    assert chest[2 * height // 3, width // 2] > chest[height // 3, 2 * width // 3] + 40  # spine and lung
    assert (
        np.abs(read_intensities(directory / "mlut_18.dcm") - read_intensities(directory / "vlut_04.dcm")).mean() < 2
    )  # the same test pattern
    with pytest.raises(UnreadableImageError, match="multi-frame"):
        read_image(directory / "emri_small_RLE.dcm")

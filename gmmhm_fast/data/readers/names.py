"""Conventional names of directories and files that are not classes or images: storage, masks and metadata."""

import re
from collections.abc import Sequence

from gmmhm_fast.data.files import normalize_stems
from gmmhm_fast.data.readers.splits import parse_split_name

_STORAGE_PATTERN = re.compile(
    r"(jpeg|png|dicom|raw|all|original)?[ _-]?(images?|imgs?|files|data|scans|photos|pictures)"
    r"|.*(?<![a-z])(images|imgs|part|batch|shard|chunk|folder|fold|patient|subject|study|case)[ _-]?\d+([ _-].*)?"
    r"|.*[ _-]images|p\d\d+",
    re.IGNORECASE,
)
_MASK_PATTERN = re.compile(
    r"((lung|infection|binary|manual|seg|gt)[ _-]?)?masks?|segmentations?(class|object)?|seg|ground[ _-]?truths?|gt"
    r"|trimaps|annotations?|labels?|thumbnails|thumbs",
    re.IGNORECASE,
)
_METADATA_PATTERN = re.compile(
    r"(labels?|annotations?|meta(data)?|csvs?|tables|splits?|lists)([ _-](csv|files))?", re.IGNORECASE
)
_SPLIT_MASK_PATTERN = re.compile(r"(.+?)[ _-]?(masks?|segmentations?)", re.IGNORECASE)  # `train_masks`
_MASK_WORDS = ("mask", "seg", "segmentation", "gt", "superpixels")
_MASK_STEM_PATTERN = re.compile(rf"(.+?)[ _.-]({'|'.join(_MASK_WORDS)})([ _-]?\d+)?")


def is_storage_name(name: str) -> bool:
    """Return whether a directory groups images by something other than their class, as `images_001` does."""
    return bool(_STORAGE_PATTERN.fullmatch(name))


def is_mask_name(name: str) -> bool:
    """Return whether a directory has a usual name for masks or other derived images."""
    return bool(_MASK_PATTERN.fullmatch(name))


def is_metadata_name(name: str) -> bool:
    """Return whether a directory has a usual name for a dataset's label files."""
    return bool(_METADATA_PATTERN.fullmatch(name))


def select_mask_directories(subdirectories: Sequence[str]) -> list[str]:
    """Return the directories of masks among siblings. Without an `images` directory beside it, `mask` is a class."""
    mask_names = list(filter(is_mask_name, subdirectories))
    matches = filter(None, map(_SPLIT_MASK_PATTERN.fullmatch, subdirectories))
    names = [match[0] for match in matches if parse_split_name(match[1])]
    return names + mask_names if mask_names and any(map(is_storage_name, subdirectories)) else names


def select_mask_files(file_names: Sequence[str]) -> set[str]:
    """Return the names such as `1_mask.png` for which `file_names` also has `1.png`."""
    text = "/".join(file_names).lower()
    if not any(word in text for word in _MASK_WORDS):
        return set()
    stems = normalize_stems(file_names)
    known_stems, matches = set(stems), map(_MASK_STEM_PATTERN.fullmatch, stems)
    return {name for name, match in zip(file_names, matches, strict=True) if match and match[1] in known_stems}

"""Datasets: manifests and their readers, image decoding, checks, the image cache, and loaders."""

from typing import TYPE_CHECKING, Any

from gmmhm_fast.data.decoding.images import UnreadableImageError, read_image
from gmmhm_fast.data.files import find_images
from gmmhm_fast.data.manifest import SPLITS, UNCERTAIN, Manifest
from gmmhm_fast.data.readers import read_manifest
from gmmhm_fast.data.readers.options import TableOptions
from gmmhm_fast.data.readers.table import escape_formula
from gmmhm_fast.data.transforms import Augmentation, Preprocessing
from gmmhm_fast.data.votes import Votes
from gmmhm_fast.utils.lazy_names import import_name

if TYPE_CHECKING:
    from gmmhm_fast.data.checks import DatasetCheckResult, check_dataset
    from gmmhm_fast.data.dataset import LOADERS, Dataset, open_dataset
    from gmmhm_fast.data.loaders.loader import Batch, Loader, load_file_batches

__all__ = [
    "LOADERS",
    "SPLITS",
    "UNCERTAIN",
    "Augmentation",
    "Batch",
    "Dataset",
    "DatasetCheckResult",
    "Loader",
    "Manifest",
    "Preprocessing",
    "TableOptions",
    "UnreadableImageError",
    "Votes",
    "check_dataset",
    "escape_formula",
    "find_images",
    "load_file_batches",
    "open_dataset",
    "read_image",
    "read_manifest",
]

# These load on first use, so that reading a label file or an image imports no torch.
_MODULE_BY_NAME = {
    **dict.fromkeys(["DatasetCheckResult", "check_dataset"], "checks"),
    **dict.fromkeys(["LOADERS", "Dataset", "open_dataset"], "dataset"),
    **dict.fromkeys(["Batch", "Loader", "load_file_batches"], "loaders.loader"),
}


def __getattr__(name: str) -> Any:
    return import_name(__name__, _MODULE_BY_NAME, name)

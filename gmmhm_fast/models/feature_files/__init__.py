"""Files of precomputed features: those of `gmmhm embed`, and NumPy and Parquet files from other programs."""

import os
from dataclasses import replace
from pathlib import Path

from gmmhm_fast.data import Manifest
from gmmhm_fast.models.feature_files import embedding_file, external_files
from gmmhm_fast.models.feature_files.table import FeatureTable
from gmmhm_fast.utils.errors import convert_errors

_READERS = {
    embedding_file.SUFFIX: embedding_file.read_table,
    ".npy": external_files.read_numpy,
    ".npz": external_files.read_numpy,
    ".parquet": external_files.read_parquet,
}


def check_feature_file(path: str | Path) -> None:
    """Raise unless `path` is a file with a supported suffix."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of features at {path}: pass its path with --features")
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"features must be a file that ends in one of {', '.join(_READERS)}, not {path}")


def select_ordered_manifest(manifest: Manifest, data: str | os.PathLike[str]) -> Manifest | None:
    """Return `manifest` if `data` is one label file. Programs list directories, and join files, in different orders."""
    return manifest if manifest.layout == "csv" and os.path.isfile(data) else None


def read_feature_table(path: str | os.PathLike[str], manifest: Manifest | None) -> FeatureTable:
    """Read a feature file. Rows without image names get those of `manifest`, from `select_ordered_manifest`."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    check_feature_file(path)
    with convert_errors(f"cannot read the features in {path}"):
        table = _READERS[path.suffix.lower()](path)
    return table if table.images else _name_rows_by_order(table, manifest)


def _name_rows_by_order(table: FeatureTable, manifest: Manifest | None) -> FeatureTable:
    remedy = "save the image names too, as in `np.savez(path, features=features, images=names)`"
    if manifest is None:
        raise ValueError(f"{table.path} has no image names, and only one CSV of labels gives rows an order: {remedy}")
    if len(table.values) != len(manifest):
        raise ValueError(
            f"{table.path} has {len(table.values):,} rows without image names, "
            f"and {manifest.source} lists {len(manifest):,} images: {remedy}"
        )
    note = f"{table.path.name} has no image names, so its rows are read in the order of {manifest.source.name}"
    return replace(table, images=manifest.images.tolist(), notes=(*table.notes, note))

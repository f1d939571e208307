"""The page's review section: the labels of a `ReviewQueue`, with their images as data URLs."""

import base64
import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.evidence import Evidence
from gmmhm_fast.audit.verdicts.csv_file import format_digests
from gmmhm_fast.data import UnreadableImageError, escape_formula
from gmmhm_fast.data.parallel import get_cpu_count, prefetch_map
from gmmhm_fast.report.images import encode_image
from gmmhm_fast.report.review_queue import ReviewQueue, get_labels_per_image
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.storage import compute_file_digest

MAX_TOTAL_IMAGE_BYTES = 12_000_000  # base64-encoded; keeps a page without a budget under 15 MB
MAX_DEFAULT_MODEL_BYTES = 400_000_000  # a larger model takes seconds to load, so its heat maps must be requested
_PROGRESS_TASK = "Writing the report"


class Gallery(NamedTuple):
    """The content of the page's review section."""

    items: list[dict[str, Any]]  # one JSON object per label, in display order
    rows: list[int]  # the row in the evidence of each item
    image_urls: list[str]  # JPEG data URLs, indexed by an item's "imageIndex"
    image_digests: list[str]  # the `digest` cell of the file that each URL was encoded from
    sample_count: int  # the items that were drawn at random
    omitted_count: int  # flagged labels without a verdict that are not among the items
    class_counts: list[tuple[int, int, int]]  # for each class with an item: its index, items and pending flags
    read_errors: list[UnreadableImageError]


def build_gallery(evidence: Evidence, queue: ReviewQueue, has_budget: bool, progress: Progress) -> Gallery:
    """Encode the images of `queue`: all of them if it `has_budget`, and otherwise up to MAX_TOTAL_IMAGE_BYTES."""
    labels_per_image, pending = get_labels_per_image(evidence), queue.pending.copy()
    rows = list(dict.fromkeys((queue.label_indices // labels_per_image).tolist()))
    urls_by_row, digests, read_errors, total_bytes = {}, [], [], 0
    results = prefetch_map(partial(_load_image, evidence), rows, 2 * get_cpu_count())
    for row, result in zip(rows, progress.track_items(_PROGRESS_TASK, results, len(rows)), strict=True):
        if isinstance(result, UnreadableImageError):
            read_errors.append(result)
            pending[row * labels_per_image : (row + 1) * labels_per_image] = False
        elif (total_bytes := total_bytes + len(result[0])) > MAX_TOTAL_IMAGE_BYTES and not has_budget:
            progress.update_task(_PROGRESS_TASK, len(rows), len(rows))
            break
        else:
            urls_by_row[row] = result[0]
            digests.append(result[1])

    is_included = np.isin(queue.label_indices // labels_per_image, list(urls_by_row))
    included = queue.label_indices[is_included][np.argsort(queue.display_keys[is_included], kind="stable")]
    image_indices = {row: index for index, row in enumerate(urls_by_row)}
    items = [_build_item(evidence, index // labels_per_image, index, image_indices) for index in included.tolist()]
    pending_classes = np.flatnonzero(pending) % labels_per_image if evidence.multilabel else evidence.given[pending]
    pending_counts = np.bincount(pending_classes, minlength=len(evidence.classes)).tolist()
    item_counts = sorted(Counter(item["classIndex"] for item in items).items())
    return Gallery(
        items=items,
        rows=(included // labels_per_image).tolist(),
        image_urls=list(urls_by_row.values()),
        image_digests=digests,
        sample_count=int(queue.is_sampled[is_included].sum()),
        omitted_count=len(pending_classes) - int(pending[included].sum()),
        class_counts=[(index, count, pending_counts[index]) for index, count in item_counts],
        read_errors=read_errors,
    )


def encode_heat_maps(
    run: Path, evidence: Evidence, gallery: Gallery, count: int | None, progress: Progress
) -> list[str]:
    """Return the base64 maps of the first `count` items: for the finding, or else for the suggested class."""
    model_path = run / files.MODEL
    if count == 0 or not gallery.items or not model_path.is_file():
        return []
    if count is None and model_path.stat().st_size > MAX_DEFAULT_MODEL_BYTES:
        return []
    from gmmhm_fast.report.heat_maps import compute_heat_maps  # it imports the models

    class_indices = [item["classIndex" if evidence.multilabel else "suggested"] for item in gallery.items]
    maps = compute_heat_maps(run, [evidence.paths[row] for row in gallery.rows], class_indices, count)
    if count:
        maps = progress.track_items("Computing heat maps", maps, min(count, len(class_indices)))
    try:
        return [base64.b64encode(values.tobytes()).decode() for values in maps]
    except (ImportError, ValueError, RuntimeError) as error:
        if count:
            raise ValueError(f"cannot compute heat maps for {run}: {error}") from error
        progress.log_message(f"The report has no heat maps: {error}")  # the rest of the page needs no model
        return []


def _build_item(evidence: Evidence, row: int, label_index: int, image_indices: dict[int, int]) -> dict[str, Any]:
    """Return one label's JSON object. "csvCells" holds the image, finding and given columns of verdicts.csv."""
    given, image = int(evidence.given.flat[label_index]), evidence.images[row]
    class_index = label_index % len(evidence.classes) if evidence.multilabel else given
    class_name = evidence.classes[class_index]
    csv_cells = (image, class_name, str(given)) if evidence.multilabel else (image, "", class_name)
    probability = math.nan if evidence.error_probability is None else evidence.error_probability.flat[label_index]
    return {
        "image": image,
        "imageIndex": image_indices[row],
        "classIndex": class_index,
        "given": given,
        "suggested": int(evidence.suggested.flat[label_index]),
        "score": f"{evidence.score.flat[label_index]:.3g}",
        "errorProbability": None if math.isnan(probability) else round(float(probability), 3),
        "flagged": bool(evidence.flagged.flat[label_index]),
        "findings": np.flatnonzero(evidence.given[row] == 1).tolist() if evidence.multilabel else [],
        "csvCells": list(map(escape_formula, csv_cells)),
    }


def _load_image(evidence: Evidence, row: int) -> tuple[str, str] | UnreadableImageError:
    """Return the data URL and the digest of an image, or an error if it is not the image that was audited."""
    path = evidence.paths[row]
    try:
        url = encode_image(path)
    except UnreadableImageError as error:
        return error
    [digest] = format_digests([compute_file_digest(path)])
    if evidence.digests and digest != evidence.digests[row]:
        return UnreadableImageError(path, "the file has changed since the audit")
    return url, digest

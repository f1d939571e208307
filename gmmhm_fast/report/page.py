"""Renders a run's report.html: a self-contained page of results, with a gallery for reviewing flagged labels."""

import base64
import dataclasses
import datetime
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.evidence import Evidence, read_evidence
from gmmhm_fast.audit.labeled_dataset import load_manifest
from gmmhm_fast.audit.verdicts.csv_file import COLUMNS
from gmmhm_fast.config.settings import PATH_SETTINGS, SETTINGS, TrainConfig
from gmmhm_fast.data import Manifest, escape_formula
from gmmhm_fast.report import charts
from gmmhm_fast.report.data_section import build_data_context
from gmmhm_fast.report.gallery import Gallery, build_gallery, encode_heat_maps
from gmmhm_fast.report.results import build_results_context
from gmmhm_fast.report.review_queue import VerdictRow, build_review_queue, check_budget
from gmmhm_fast.report.review_rounds import PAGE_VERDICTS_FILE, build_next_commands, merge_verdicts
from gmmhm_fast.report.tsne import compute_tsne
from gmmhm_fast.runtime.progress import Progress

MAX_CLASS_BUTTONS = 9  # one per digit key
_SCRIPT_FILES = ("local_rows.js", "verdict_store.js", "gallery.js", "viewport.js", "viewer.js")  # one module

type PathLike = str | os.PathLike[str]


def write_report(
    run: PathLike,
    *,
    verdicts: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    image_directory: PathLike | None = None,
    budget: int | None = None,
    heat_maps: int | None = 0,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> Path:
    """Write report.html from a finished run's files and the dataset's images.

    Args:
        run: Directory of the run.
        verdicts: One or more CSV files of verdicts. The labels that they resolve are replaced in the gallery by the
            next highest-scoring ones. Their rows are included in the download of this page and of later ones.
        data: Current path of the dataset, if it has moved since training.
        image_directory: Current directory of a label file's images, if they have moved.
        budget: The number of images to review. By default the gallery has the flagged labels that fit on the page.
        heat_maps: The number of labels, from the first, that get a heat map, which needs the model. None selects
            as many as a fixed amount of computation covers, as `gmmhm train` does.
        progress: Receives progress updates and warnings.
        executor: Computes the t-SNE plot while the gallery is built. The default is a thread.

    Returns:
        The path of report.html.

    Raises:
        FileNotFoundError: The run is unfinished, or report.html exists and no gallery image is readable.
        ValueError: `verdicts` or `data` does not match the run's images, or a number is out of range.

    Example:
        >>> write_report("runs/chest", verdicts="verdicts.csv", budget=200)
        PosixPath('runs/chest/report.html')
    """
    check_budget(budget)
    if heat_maps is not None and heat_maps < 0:
        raise ValueError(f"heat_maps must be at least 0, not {heat_maps}")
    run, progress = Path(run), progress or Progress()
    evidence, config = read_evidence(run), TrainConfig.from_yaml(run / files.CONFIG)
    moved_paths = {"data": data, "image_directory": image_directory}
    new_settings: dict[str, Any] = {name: os.fspath(path) for name, path in moved_paths.items() if path is not None}
    get_manifest = cache(lambda: load_manifest(dataclasses.replace(config, **new_settings)))
    if new_settings:
        evidence = _update_image_paths(evidence, get_manifest())
    paths = [verdicts] if isinstance(verdicts, str | os.PathLike) else verdicts or []
    evidence, verdict_rows = merge_verdicts(evidence, run, [os.fspath(path) for path in paths], progress)
    context = build_results_context(evidence, run) | build_data_context(run, evidence, get_manifest, progress)

    report_path = run / files.REPORT
    with ThreadPoolExecutor(1) as pool:
        tsne_future = (executor or pool).submit(compute_tsne, evidence.components)
        queue = build_review_queue(evidence, verdict_rows, budget)
        gallery = build_gallery(evidence, queue, budget is not None, progress)
        if errors := gallery.read_errors:
            message = f"{len(errors):,} of the gallery's images cannot be read, such as {errors[0]}"
            remedy = "if the dataset has moved, pass its new path to `gmmhm report` with --data or --image-directory"
            if not gallery.items and report_path.exists():
                raise FileNotFoundError(f"{message}. {report_path} is kept; {remedy}")
            progress.log_message(f"{message}; {remedy}")
        tsne_plots = charts.plot_tsne(evidence, tsne_future.result())
    # After t-SNE: side by side, the two OpenMP thread pools take twice as long.
    maps = encode_heat_maps(run, evidence, gallery, heat_maps, progress)
    context |= {
        "run_name": run.resolve().name,
        "dataset_name": os.path.basename(config.data),
        "date": datetime.date.today().isoformat(),
        "settings": _list_settings(config),
        "commands": build_next_commands(run.resolve().name, config, new_settings.keys(), budget, len(maps)),
        "gallery": gallery,
        "tsne_plots": tsne_plots,
        "script_data": _build_script_data(evidence, verdict_rows, gallery) | {"heatMaps": maps},
    }
    if paths:
        files.write_csv(run / PAGE_VERDICTS_FILE, COLUMNS, [row.values() for row in verdict_rows])
    files.write_text(report_path, _render_page(context))
    return report_path


def _build_script_data(evidence: Evidence, verdict_rows: list[VerdictRow], gallery: Gallery) -> dict[str, Any]:
    """Return the JSON object that gallery.js reads as `reportData`."""
    return {
        "datasetId": evidence.id,
        "classes": evidence.classes,
        "multilabel": evidence.multilabel,
        "csvLabels": ["0", "1"] if evidence.multilabel else list(map(escape_formula, evidence.classes)),
        "importedRows": [[escape_formula(row.get(column, "")) for column in COLUMNS] for row in verdict_rows],
        "items": gallery.items,
        "imageUrls": gallery.image_urls,
        "imageDigests": gallery.image_digests,
        "hasRandomSample": gallery.sample_count > 0,
        "csvColumns": COLUMNS,
    }


def _list_settings(config: TrainConfig) -> list[tuple[str, Any, str]]:
    """Return (name, value, description) for each non-empty setting. Reports are shared, so paths are base names."""
    values = config.to_dict()
    values |= {name: os.path.basename(values[name] or "") for name in PATH_SETTINGS if name != "verdicts"}
    values["verdicts"] = ", ".join(map(os.path.basename, config.verdict_paths)) or "none"
    values["backbone"] = config.backbone_label
    values |= {name: ", ".join(values[name]) for name in ("finding_columns", "vote_columns")}
    return [
        (name, value, SETTINGS[name].metadata["description"])
        for name, value in values.items()
        if value not in (None, "")
    ]


def _update_image_paths(evidence: Evidence, manifest: Manifest) -> Evidence:
    """Return `evidence` with the path from `manifest` for each image that both list."""
    new_paths = dict(zip(manifest.images.tolist(), manifest.paths.tolist(), strict=True))
    if new_paths.keys().isdisjoint(evidence.images):
        raise ValueError(f"{manifest.source} has none of the run's images, such as {evidence.images[0]}")
    return evidence._replace(paths=list(map(new_paths.get, evidence.images, evidence.paths)))


def _render_page(context: dict[str, Any]) -> str:
    """Render page.html. Its content security policy allows the inline script and style by hash, and no request."""
    assets = resources.files(__package__) / "assets"
    style = (assets / "page.css").read_text("utf-8")
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPT_FILES)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_number": format, "sha256": _compute_csp_hash}
    limits = {"max_curves": charts.MAX_CURVES, "max_class_buttons": MAX_CLASS_BUTTONS}
    return environment.get_template("page.html").render(context | limits, style=style, script=script)


def _compute_csp_hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

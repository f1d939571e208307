"""What links a page to other rounds of review: the verdicts of earlier rounds, and the commands for the next."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.evidence import Evidence
from gmmhm_fast.audit.pipeline import update_noise_estimate
from gmmhm_fast.audit.verdicts import apply_verdicts
from gmmhm_fast.audit.verdicts.csv_file import parse_verdict
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Manifest
from gmmhm_fast.report.review_queue import VerdictRow
from gmmhm_fast.runtime.progress import Progress

PAGE_VERDICTS_FILE = "report-verdicts.csv"  # the verdicts given to `write_report`, for the pages that follow


def merge_verdicts(
    evidence: Evidence, run: Path, paths: Sequence[str], progress: Progress
) -> tuple[Evidence, list[VerdictRow]]:
    """Combine the run's verdicts, those of its earlier pages and those in `paths`, validated as for training.

    Returns:
        `evidence` with the noise rate that they give, and the verdicts.
    """
    if (run / PAGE_VERDICTS_FILE).exists():
        paths = [str(run / PAGE_VERDICTS_FILE), *paths]
    if not paths:
        return evidence, evidence.verdicts
    # Images marked unusable were not audited, but the files may still name them.
    excluded = sorted({row["image"] for row in evidence.verdicts}.difference(evidence.images))
    manifest = Manifest(
        source=run,
        layout="csv",
        classes=tuple(evidence.classes),
        images=np.array(evidence.images + excluded, dtype=object),
        paths=np.array(evidence.paths + excluded, dtype=object),
        targets=np.concatenate([evidence.given, np.zeros((len(excluded), *evidence.given.shape[1:]), np.int8)]),
        splits=np.array(evidence.splits + ["train"] * len(excluded)),
        patients=np.full(len(evidence.images) + len(excluded), ""),
    )
    rows, digests = np.arange(len(evidence.images)), evidence.digests or [""] * len(evidence.images)
    applied = [parse_verdict(str(run / files.VERDICTS), line, row) for line, row in enumerate(evidence.verdicts, 2)]
    reviewed = apply_verdicts(paths, manifest, manifest.select_rows(rows), evidence.given, rows, digests, applied)
    progress.log_message(reviewed.notes[0])
    # `evidence.given` includes the applied corrections, so a revised verdict is valid only with the one it replaces.
    revisions = {(row["image"], row["finding"]): int(row["revision"] or 0) for row in reviewed.rows}
    replaced = [old for old in applied if old.label and old.revision < revisions.get((old.image, old.finding), 0)]
    evidence = update_noise_estimate(evidence, reviewed)
    if evidence.noise_estimate and evidence.noise_estimate.sample_count:
        progress.log_message(evidence.noise_estimate.format_summary())
    return evidence, [*(old.to_row() for old in replaced), *reviewed.rows]


def build_next_commands(
    run_name: str, config: TrainConfig, moved_settings: Collection[str], budget: int | None, heat_map_count: int
) -> dict[str, str]:
    """Return shell commands for the run's parent directory. A page is shared, so they contain no other path.

    Args:
        run_name: The name of the run's directory.
        config: The run's settings.
        moved_settings: "data" or "image_directory", if config.yaml has an outdated path for it.
        budget: The page's budget, which the next page keeps.
        heat_map_count: Its number of heat maps, likewise.
    """
    run = f"./{run_name}" if run_name.startswith("-") else run_name
    match = re.fullmatch(r"(.*)-round([0-9]+)", run, re.DOTALL)
    next_run = f"{match[1]}-round{int(match[2]) + 1}" if match else f"{run}-round2"
    verdicts, budget_option = ["--verdicts", "verdicts.csv"], ["--budget", str(budget)] if budget else []
    data = ["NEW_DATA"] if "data" in moved_settings else []
    images = ["--image-directory", "NEW_IMAGE_DIRECTORY"] if "image_directory" in moved_settings else []
    stored_run = [run, *(["--data", *data] if data else []), *images]
    # The download has the earlier verdicts too, and the files that config.yaml names may be gone.
    reset = ["--verdicts", "none"] if config.verdict_paths else []
    commands = {
        "train": ["train", *data, "--config", f"{run}/{files.CONFIG}", "--out", next_run, *images, *reset, *verdicts],
        "report": ["report", *stored_run, *verdicts],
    }
    commands = {name: arguments + budget_option for name, arguments in commands.items()}
    commands["report"] += ["--heat-maps", str(heat_map_count)] if heat_map_count else []
    if config.noise == "none":  # the verdicts of an experiment are not on the label file's labels
        commands["apply"] = ["apply-verdicts", *stored_run, *verdicts, "--out", f"{run}-labels"]
    return {name: shlex.join(["gmmhm", *arguments]) for name, arguments in commands.items()}

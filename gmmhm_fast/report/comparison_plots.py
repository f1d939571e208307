"""t-SNE plots of the features that each method's head receives, as in the paper's Figures 1 and 3."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gmmhm_fast.artifacts.comparison import RunResult, slugify
from gmmhm_fast.artifacts.files import write_atomically
from gmmhm_fast.report.label_groups import group_by_label
from gmmhm_fast.report.tsne import compute_tsne
from gmmhm_fast.runtime.progress import Progress

PANELS_PER_ROW = 4


def write_tsne_plots(directory: Path, results: Sequence[RunResult], classes: Sequence[str], progress: Progress) -> None:
    """Write tsne-NOISE.png to `directory` for each noise setting, from the `results` of the first seed."""
    first_seed_results = [result for result in results if result.seed == results[0].seed]
    noises = dict.fromkeys(result.noise for result in first_seed_results)
    with matplotlib.rc_context({"text.parse_math": False}):  # a class name may contain $x$
        for noise in progress.track_items("Drawing t-SNE", noises, len(noises)):
            noise_results = [result for result in first_seed_results if result.noise == noise]
            figure = build_tsne_figure(noise_results, classes)
            with write_atomically(directory / f"tsne-{slugify(noise)}.png") as temporary_path:
                figure.savefig(temporary_path, dpi=120)


def build_tsne_figure(results: Sequence[RunResult], classes: Sequence[str]) -> Figure:
    """Return a figure with one panel per run, colored by label. All `results` must have the same test images."""
    first = results[0]
    groups = group_by_label(first.labels, classes)
    column_count, row_count = min(len(results), PANELS_PER_ROW), math.ceil(len(results) / PANELS_PER_ROW)
    figure = Figure((3.6 * column_count + 1.8, 3.6 * row_count + 0.4), layout="constrained")
    for panel_number, result in enumerate(results, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number, xticks=[], yticks=[])
        points = compute_tsne(result.features)
        for group in reversed(groups):
            axes.scatter(points[group.mask, 0], points[group.mask, 1], s=10, c=group.color, linewidths=0)
        axes.set_title(result.method, fontsize="medium")
    figure.suptitle(f"t-SNE of {len(first.labels):,} test images; noise {first.noise}, seed {first.seed}")
    handles = [Line2D([], [], marker="o", linestyle="", color=group.color) for group in groups]
    figure.legend(handles, [group.name for group in groups], loc="outside right center", frameon=False)
    return figure

"""Draws the plots of docs/benchmarks.md from bench/results/: `python -m bench.plots`."""

import json
import re
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

ROOT = Path(__file__).resolve().parents[1]
NUMBER_FORMATTER = StrMethodFormatter("{x:,g}")
# The Okabe-Ito palette. Each color has its own marker, so that the plots are legible in grayscale.
GMMHM_STYLE = {"color": "#0072b2", "marker": "o"}
BASELINE_STYLES = [
    {"color": "#e69f00", "marker": "s"},
    {"color": "#009e73", "marker": "^"},
    {"color": "#cc79a7", "marker": "D"},
]


def load_results(file_name: str, pattern: str) -> pd.DataFrame:
    """Return one row per benchmark whose name matches `pattern`: its named groups, minimum ms and `extra_info`."""
    benchmarks = json.loads((ROOT / "bench/results" / file_name).read_text())["benchmarks"]
    return pd.DataFrame(
        {**match.groupdict(), "ms": 1e3 * result["stats"]["min"], **result["extra_info"]}
        for result in benchmarks
        if (match := re.fullmatch(pattern, result["name"]))
    )


def plot_timings(axes: Axes, title: str, table: pd.DataFrame, labels: dict[str, str]) -> None:
    """Plot each implementation's minimum time, one row per case. The first key of `labels` is gmmhm-fast's."""
    times = table.pivot_table("ms", "case", "implementation", "min", sort=False)
    for (implementation, label), style in zip(labels.items(), [GMMHM_STYLE, *BASELINE_STYLES], strict=False):
        axes.plot(times[implementation], times.index, linestyle="", markersize=7, alpha=0.85, label=label, **style)
    axes.set(title=title, xscale="log", xlabel="ms, on a log scale", ylim=(len(times) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(NUMBER_FORMATTER)
    axes.grid(color="0.9")
    axes.figure.legend(loc="outside lower center", ncols=len(labels), frameon=False)


def plot_ops(figure: Figure) -> None:
    table = load_results("cpu_ops.json", r"test_speed\[C=(?P<classes>\d+)-(?P<implementation>mc|eager|compile|jax)\b.*")
    table["case"] = [f"{int(count):,} classes" for count in table["classes"]]
    labels = {"mc": "gmmhm-fast", "eager": "Eager PyTorch", "compile": "torch.compile", "jax": "JAX jit"}
    plot_timings(figure.subplots(), "Loss and gradient, 10,000 samples", table, labels)


def plot_em(figure: Figure) -> None:
    table = load_results("cpu_em.json", r"test_em\[(?P<losses>\d+)-(?P<groups>\d+)-(?P<implementation>.*)\]")
    table["case"] = [f"{int(row.losses):,} in {int(row.groups):,}" for row in table.itertuples()]
    labels = {"gmmhm": "gmmhm-fast", "eager": "Eager PyTorch", "scikit-learn": "scikit-learn"}
    axes = figure.subplots()
    plot_timings(axes, "The EM fit, 20 iterations", table, labels)
    axes.set_ylabel("Losses in groups")


def plot_estimators(figure: Figure) -> None:
    pattern = r"test_error_against_time\[C=(?P<classes>\d+)-spread=1-(?P<estimator>mc|sobol)-\d+\]"
    tables_by_class_count = load_results("cpu_estimators.json", pattern).groupby("classes", sort=False)
    panels = figure.subplots(1, len(tables_by_class_count), sharex=True, sharey=True)
    for axes, (class_count, table) in zip(panels, tables_by_class_count, strict=True):
        for (estimator, rows), style in zip(table.groupby("estimator"), [BASELINE_STYLES[0], GMMHM_STYLE], strict=True):
            axes.loglog(rows["ms"], rows["gradient_error"], label=estimator, **style)
            offset, alignment = (5, "left") if estimator == "mc" else (-5, "right")
            for row in rows.itertuples():
                placement = {"xytext": (offset, offset), "textcoords": "offset points", "ha": alignment, "va": "center"}
                axes.annotate(f"{row.samples:,}", (row.ms, row.gradient_error), fontsize=7, **placement)
        axes.set(title=f"{class_count} classes", xlabel="ms")
        axes.margins(0.38, 0.1)
        axes.grid(color="0.9")
    for axis in (panels[0].xaxis, panels[0].yaxis):
        axis.set(major_formatter=NUMBER_FORMATTER, minor_formatter=NullFormatter())
    panels[0].set_ylabel("Relative error of the gradient")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=2, frameon=False)


def main() -> None:
    for name, plot in {"ops": plot_ops, "estimators": plot_estimators, "em": plot_em}.items():
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        plot(figure)
        path = ROOT / "docs/plots" / f"{name}.png"
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()

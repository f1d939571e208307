"""The commands that take a trained run: `evaluate`, `predict` and `export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from gmmhm_fast.cli.console import ConsoleProgress, print_line, print_table
from gmmhm_fast.cli.options import add_label_file_options, drop_unset
from gmmhm_fast.cli.process import suspend_garbage_collection
from gmmhm_fast.utils.messages import format_count

RunArgument = Annotated[Path, typer.Argument(help="The directory that `gmmhm train` or `gmmhm audit` wrote.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
FeaturesOption = Annotated[Path | None, typer.Option(help="The images' features, for a run without a backbone.")]

_EVALUATION_PATTERN = r'\{\s*"format_version": \d+,\s*"split":'
_COLUMN_TITLES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auc": "AUC",
    "average_precision": "Average precision",
}


@add_label_file_options
def evaluate(
    run: RunArgument,
    data: Annotated[Path | None, typer.Argument(help="Labelled images; by default the run's own.")] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the metrics to this .json file.")] = None,
    resamples: Annotated[int, typer.Option(help="Bootstrap resamples; 0 gives no intervals.")] = 1000,
    device: DeviceOption = "auto",
    match_patients: Annotated[bool, typer.Option(help="Leave out the patients that the run has seen, by ID.")] = True,
    features: FeaturesOption = None,
    group_by: Annotated[str | None, typer.Option(help="Also score each value of this label file column.")] = None,
    **settings: Any,
) -> None:
    """Score a run on the test split, with 95% bootstrap intervals."""
    _check_suffix(out, ".json")
    with suspend_garbage_collection():
        from gmmhm_fast.artifacts.files import write_json
        from gmmhm_fast.artifacts.output_guard import check_replaceable
        from gmmhm_fast.evaluation.run import load_run

    if out:
        check_replaceable(out, _EVALUATION_PATTERN, "an evaluation")
    with ConsoleProgress() as progress:
        model = load_run(run, device, progress)
        metrics = model.evaluate(
            data, resamples, features=features, match_patients=match_patients, group_by=group_by, **drop_unset(settings)
        )
    _print_metrics(metrics)
    if out:
        write_json(out, metrics)


def predict(
    run: RunArgument,
    paths: Annotated[list[Path], typer.Argument(help="Image files, and directories to search for them.")],
    out: Annotated[Path, typer.Option(help="The CSV to write.")],
    device: DeviceOption = "auto",
    features: FeaturesOption = None,
) -> None:
    """Write each image's probabilities, uncertainty and predicted labels to a CSV."""
    with suspend_garbage_collection():
        from gmmhm_fast.evaluation.quick_prediction import write_quick_predictions

        count = write_quick_predictions(run, paths, out) if device in ("auto", "cpu") and not features else None
    if count is None:
        with suspend_garbage_collection():
            from gmmhm_fast.evaluation.run import load_run

        with ConsoleProgress() as progress:
            count = load_run(run, device, progress).write_predictions(out, *paths, features=features)
    print_line(f"Wrote {format_count(count, 'row')} to {out}")


def export(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(help="The .onnx file; by default model.onnx in the run.")] = None,
) -> None:
    """Write the model as ONNX, with its class names, thresholds and preprocessing."""
    _check_suffix(out, ".onnx")
    with suspend_garbage_collection():
        from gmmhm_fast.evaluation.run import load_run

    print_line(f"Wrote {load_run(run, 'cpu').export(out)}, on which onnxruntime agrees with PyTorch")


def _check_suffix(path: Path | None, suffix: str) -> None:
    """The file will be overwritten, so a mistyped path must not name labels or weights."""
    if path and path.suffix.lower() != suffix:
        raise ValueError(f"--out must end in {suffix}, not {path}")


def _print_metrics(metrics: Mapping[str, Any]) -> None:
    intervals = metrics.get("intervals", {})
    scope = "the whole dataset" if metrics["split"] == "all" else f"the {metrics['split']} split"
    if metrics["split"] != "val" and any(metrics["excluded"].values()):
        scope = f"the rest of {scope.replace('whole ', '')}"
    interval_note = (
        f"; 95% intervals from {intervals['resamples']:,} resamples of {intervals['resampled']}" if intervals else ""
    )
    print_line(f"{metrics['images']:,} images, {scope}{interval_note}")
    _print_scores(metrics, metrics["thresholds"])
    for name, group in metrics.get("groups", {}).items():
        print_line("")
        print_line(f"{metrics['group_by']} = {name}: {format_count(group['images'], 'image')}")
        _print_scores(group, None)


def _print_scores(metrics: Mapping[str, Any], thresholds: Mapping[str, float] | None) -> None:
    intervals = metrics.get("intervals", {})
    for name in ("accuracy", "calibration_error"):
        if name in metrics:
            print_line(f"{name.replace('_', ' ').capitalize()} {_format_metric(metrics, intervals, name)}")
    groups = [
        (name, values, intervals.get("per_class", {}).get(name, {})) for name, values in metrics["per_class"].items()
    ]
    has_undefined_auc = any(values["auc"] is None for values in metrics["per_class"].values())
    groups.append((f"Mean (AUC over {metrics['auc_classes']})" if has_undefined_auc else "Mean", metrics, intervals))
    groups.append(("Weighted mean", metrics["weighted"], intervals.get("weighted", {})))
    header = ["", "Positives", *_COLUMN_TITLES.values()]
    rows = [
        [title, str(values.get("positives", "")), *(_format_metric(values, bounds, key) for key in _COLUMN_TITLES)]
        for title, values, bounds in groups
    ]
    if thresholds:
        header.append("Threshold")
        for row, threshold in zip(rows, thresholds.values(), strict=False):  # the means have none
            row.append(f"{threshold:.3g}")
    print_table(header, rows)


def _format_metric(metrics: Mapping[str, Any], intervals: Mapping[str, Any], name: str) -> str:
    if metrics[name] is None:
        return "n/a"
    low, high = intervals.get(name, (None, None))
    return f"{metrics[name]:.4f}" + ("" if low is None else f" ({low:.3f}-{high:.3f})")

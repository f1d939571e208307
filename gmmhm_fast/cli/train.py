"""`gmmhm train`, `gmmhm audit` and `gmmhm demo`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gmmhm_fast.cli.console import ConsoleProgress, format_summary, print_line
from gmmhm_fast.cli.options import add_setting_options, merge_settings
from gmmhm_fast.cli.process import suspend_garbage_collection
from gmmhm_fast.cli.report import BudgetOption
from gmmhm_fast.config.settings import CONFIG_FILE, TrainConfig

if TYPE_CHECKING:
    from concurrent.futures import Executor

DataArgument = Annotated[
    Path | None, typer.Argument(help="A directory of class directories, a chest X-ray download, or a label file.")
]
ConfigOption = Annotated[Path | None, typer.Option(help="A YAML file of settings. Options override it.")]
OutputOption = Annotated[Path, typer.Option(help="The run's directory.")]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Resume the run in --out.")]

AUDIT_BACKBONE = "resnet18"


@add_setting_options
def train(
    data: DataArgument = None,
    *,
    out: OutputOption,
    config: ConfigOption = None,
    resume: ResumeOption = False,
    budget: BudgetOption = None,
    **settings: Any,
) -> None:
    """Train a classifier on labels that may be wrong."""
    _train_and_report({"data": data, **settings}, config, out, resume, budget)


@partial(add_setting_options, exclude=["freeze_backbone"], backbone=AUDIT_BACKBONE)
def audit(
    data: DataArgument = None,
    *,
    out: OutputOption,
    config: ConfigOption = None,
    resume: ResumeOption = False,
    budget: BudgetOption = None,
    **settings: Any,
) -> None:
    """List the labels to re-check, and write a page to review them in. It freezes the backbone, and needs no GPU."""
    options = {"data": data, **settings, "freeze_backbone": True}
    _train_and_report(options, config, out, resume, budget, backbone=AUDIT_BACKBONE)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Convert a CUDA out-of-memory error to a one-line error that names the remedy."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"lower --batch-size or --image-size: {str(error)[:150]}") from error


def _train_and_report(
    options: dict[str, Any], config_path: Path | None, out: Path, resume: bool, budget: int | None, **defaults: Any
) -> None:
    from gmmhm_fast.report.tsne import start_tsne_worker

    config = merge_settings(options, config_path, out / CONFIG_FILE if resume else None, **defaults)
    # A whole network trains for too long to keep an idle process.
    with start_tsne_worker() if config.freeze_backbone else nullcontext() as executor:
        _run_training(config, out, resume, budget, executor)


def _run_training(
    config: TrainConfig, out: Path, resume: bool, budget: int | None, executor: "Executor | None"
) -> None:
    with suspend_garbage_collection():
        from gmmhm_fast.artifacts import files
        from gmmhm_fast.artifacts.evidence import read_evidence
        from gmmhm_fast.report import write_report
        from gmmhm_fast.report.review_queue import check_budget
        from gmmhm_fast.training.trainer import Trainer

    check_budget(budget)
    try:
        with ConsoleProgress() as progress, explain_out_of_memory():
            trainer = Trainer(config, out, resume=resume, progress=progress)
            metrics = trainer.fit()
            if not trainer.session.context.is_main_process:
                return
            scores = [f"{split} {format_summary(metrics[split])}" for split in ("val", "test") if metrics[split]]
            progress.log_message("; ".join([f"Selected epoch {metrics['selected_epoch']}", *scores]))
            report_path = write_report(out, budget=budget, heat_maps=None, progress=progress, executor=executor)
    except KeyboardInterrupt:
        print_line("Stopped. Run the same command with --resume to continue from the last finished epoch.", stderr=True)
        raise
    evidence = read_evidence(out)
    flagged_count, label_count = evidence.flagged.sum(), (evidence.given >= 0).sum()
    fraction = flagged_count / max(label_count, 1)
    if evidence.noise_estimate:
        print_line(evidence.noise_estimate.format_summary())
    print_line(f"The audit flags {flagged_count:,} of {label_count:,} labels ({fraction:.1%}): {out / files.AUDIT}")
    print_line(f"Open {report_path} in a browser to review them")


def demo() -> None:
    """Train on handwritten digits with 40% wrong labels, with and without GMM-HM. Downloads nothing."""
    with suspend_garbage_collection():
        from gmmhm_fast.experiments.demo import run_demo

    with tempfile.TemporaryDirectory() as directory, ConsoleProgress() as progress:
        os.environ["GMMHM_CACHE"] = directory  # so the demo leaves nothing behind
        accuracies, flipped, flagged = run_demo(Path(directory), progress)
    print_line("")
    for method, accuracy in accuracies.items():
        print_line(f"{method:<6} test accuracy {accuracy:.1%}")
    print_line(
        f"gmm-hm found {flagged[flipped].sum()} of the {flipped.sum()} flipped training labels, "
        f"and flagged {flagged[~flipped].sum()} of the {(~flipped).sum()} right ones"
    )

"""`gmmhm report`."""

from pathlib import Path
from typing import Annotated

import typer

from gmmhm_fast.cli.console import ConsoleProgress, print_line
from gmmhm_fast.cli.process import suspend_garbage_collection
from gmmhm_fast.cli.runs import RunArgument

BudgetOption = Annotated[
    int | None, typer.Option(help="The number of images to review. Default: the flagged ones that fit on the page.")
]


def report(
    run: RunArgument,
    verdicts: Annotated[
        list[Path] | None, typer.Option(help="Omit the labels reviewed in this CSV, and show the next. Repeatable.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Where the dataset is now, if it has moved.")] = None,
    image_directory: Annotated[Path | None, typer.Option(help="Where a label file's images are now.")] = None,
    budget: BudgetOption = None,
    heat_maps: Annotated[int, typer.Option(help="Run the model for heat maps of this many labels.")] = 0,
) -> None:
    """Write a run's report.html again, without training."""
    from gmmhm_fast.report.tsne import start_tsne_worker

    with start_tsne_worker() as executor, ConsoleProgress() as progress:
        with suspend_garbage_collection():
            from gmmhm_fast.report import write_report

        report_path = write_report(
            run,
            verdicts=verdicts,
            data=data,
            image_directory=image_directory,
            budget=budget,
            heat_maps=heat_maps,
            progress=progress,
            executor=executor,
        )
    print_line(f"Open {report_path} in a browser")

"""`gmmhm check`: one report on a dataset."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from gmmhm_fast.cli.console import ConsoleProgress, escape_unprintable, print_line, print_table
from gmmhm_fast.cli.options import add_label_file_options, drop_unset
from gmmhm_fast.cli.process import suspend_garbage_collection
from gmmhm_fast.config.settings import SETTINGS, TrainConfig


@add_label_file_options
def check(
    data: Annotated[Path, typer.Argument(help="Class directories, a chest X-ray download or a label file.")],
    match_copies: Annotated[bool, typer.Option(help=SETTINGS["match_copies"].metadata["description"])] = True,
    dicom_patients: Annotated[bool, typer.Option(help=SETTINGS["dicom_patients"].metadata["description"])] = True,
    **settings: Any,
) -> None:
    """Count the classes and splits, and list unreadable files, flat images, duplicates, and leaks between splits."""
    with suspend_garbage_collection():
        from gmmhm_fast.data import SPLITS, TableOptions, check_dataset, read_manifest
        from gmmhm_fast.utils.messages import format_count

    manifest = read_manifest(data, TableOptions(**TrainConfig(**drop_unset(settings)).get_label_file_settings()))
    kind = "multi-label" if manifest.multilabel else "single-label"
    print_line(f"{data}: {manifest.layout}, {format_count(len(manifest), 'image')}, {kind}")
    with ConsoleProgress() as progress:
        callback = partial(progress.update_task, "Reading images")
        result = check_dataset(manifest, callback, match_copies=match_copies, dicom_patients=dicom_patients)
    manifest = result.manifest
    for note in manifest.notes:
        print_line(note)

    splits = {split: rows for split in SPLITS if len(rows := manifest.rows(split))}
    counts = [*zip(manifest.classes, *map(manifest.count_classes, splits.values()), strict=True)]
    counts.append(("all images", *map(len, splits.values())))
    if manifest.patients.any():
        counts.append(("patients", *(len(set(manifest.patients[rows]) - {""}) for rows in splits.values())))
    header = ["finding" if manifest.multilabel else "class", *splits]
    print_table(header, ([name, *(f"{number:,}" for number in numbers)] for name, *numbers in counts))

    problems = result.list_errors()
    for heading, cases in (result.list_warnings() | problems).items():
        print_line(f"{'Problem' if heading in problems else 'Warning'}: {heading}")
        typer.echo("\n".join(f"  {escape_unprintable(case)}" for case in cases))  # rich is slow on long lists
    print_line("Training will refuse this dataset." if problems else "No problems found.")
    raise typer.Exit(1 if problems else 0)

"""Printing: plain lines, progress bars and tables. Control characters and markup in names are escaped."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from gmmhm_fast.runtime.progress import Progress

if TYPE_CHECKING:  # rich is imported where it is used, since it would add a third to `--help`
    from rich.console import Console

CLASSES_PER_LINE = 5


def create_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that a file name cannot inject terminal commands."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_line(text: str, stderr: bool = False) -> None:
    create_console(stderr).print(escape_unprintable(text), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    console = create_console()
    if not console.is_terminal:
        console.width = 200  # so that rows in a log file do not wrap
    console.print(table)


def format_summary(metrics: Mapping[str, Any], prefix: str = "") -> str:
    """Format the accuracy and the AUC, where they are defined."""
    accuracy, auc = metrics.get(f"{prefix}accuracy"), metrics.get(f"{prefix}auc")
    parts = [] if accuracy is None else [f"accuracy {accuracy:.2%}"]
    return ", ".join([*parts, "no AUC" if auc is None else f"AUC {auc:.4f}"])


class ConsoleProgress(Progress):
    """Shows a bar for the current task on a terminal, and prints a line for each message and epoch."""

    def __init__(self) -> None:
        import rich.progress

        self._console = create_console()
        columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), rich.progress.TimeRemainingColumn()
        self._display = rich.progress.Progress(
            "{task.description}",
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, rich.progress.TaskID] = {}

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop()

    def log_message(self, text: str) -> None:
        self._console.print(escape_unprintable(text), soft_wrap=True)

    def update_task(self, description: str, completed: int, total: int) -> None:
        if description not in self._tasks:
            self._tasks[description] = self._display.add_task(description, total=total)
        self._display.update(self._tasks[description], completed=completed)
        if completed >= total:
            self._display.remove_task(self._tasks.pop(description))

    def log_epoch(self, record: Mapping[str, Any], epoch_count: int) -> None:
        parts = [f"epoch {record['epoch']:>{len(str(epoch_count))}}/{epoch_count}", f"loss {record['loss']:.4f}"]
        if record["val_loss"] is not None:
            parts.append(f"val {format_summary(record, 'val_')}")
        fractions = {name.removeprefix("flagged/"): fraction for name, fraction in record.items() if "/" in name}
        names = list(fractions)
        if len(names) > CLASSES_PER_LINE:
            names = sorted(fractions, key=fractions.__getitem__, reverse=True)[:CLASSES_PER_LINE]
        by_class = [f"{name} {fractions[name]:.0%}" for name in names] + ["..."] * (len(names) < len(fractions))
        parts.append(f"flagged {record['flagged']:.1%} ({', '.join(by_class)})")
        self.log_message("  ".join([*parts, f"{record['images_per_second']:,.0f} images/s"]))

"""The `gmmhm` command. Each command imports torch only when it runs, so that `--help` is fast."""

import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from gmmhm_fast import __version__
from gmmhm_fast.cli.apply_verdicts import apply_verdicts
from gmmhm_fast.cli.check import check
from gmmhm_fast.cli.compare import compare
from gmmhm_fast.cli.console import print_line
from gmmhm_fast.cli.embed import embed
from gmmhm_fast.cli.help import GroupedHelpCommand
from gmmhm_fast.cli.process import disable_malloc_trimming, skip_finalization, suspend_garbage_collection
from gmmhm_fast.cli.report import report
from gmmhm_fast.cli.runs import evaluate, export, predict
from gmmhm_fast.cli.train import audit, demo, train

# typer names only this subclass of the error that its parser raises, whose module differs between versions.
_UsageError: Any = typer.BadParameter.__base__
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError, MemoryError)

app = typer.Typer(
    help="Train image classifiers on noisy labels with GMM-HM, and find the labels to re-check.",
    add_completion=False,
    rich_markup_mode=None,  # its panels take longer to draw than the rest of `--help` takes to run
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_line(f"gmmhm-fast {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """The options that come before a command."""


def doctor() -> None:
    """Show what is installed and which kernels will run, and check them on this machine."""
    with suspend_garbage_collection():
        from gmmhm_fast.diagnostics.doctor import run_diagnostics

    all_passed = True
    for line in run_diagnostics():
        print_line(line.text)
        all_passed &= line.ok
    raise typer.Exit(0 if all_passed else 1)


for command in (demo, check, audit, train, embed, report, apply_verdicts, compare, evaluate, predict, export, doctor):
    # Without `short_help`, the summary is truncated to one line.
    app.command(cls=GroupedHelpCommand, short_help=str(command.__doc__).partition("\n")[0])(command)


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run a command. Without `args` it reads `sys.argv`, and changes settings of the whole process."""
    if args is not None:
        _run_command(args)
    disable_malloc_trimming()
    with skip_finalization():
        _run_command(sys.argv[1:])


def _run_command(args: Sequence[str]) -> NoReturn:
    """Invalid input prints one line on stderr, and SIGTERM stops the command as Ctrl-C does."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(app(args or ["--help"], prog_name="gmmhm", standalone_mode=False) or 0)
    except _UsageError as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except _USER_ERRORS as error:
        _exit_with_error(str(error) or type(error).__name__)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_with_error(message: str, exit_code: int = 1) -> NoReturn:
    for index, line in enumerate(message.split("\n- ")):  # a list of errors gets one line for each
        print_line(f"{'-' if index else 'error:'} {' '.join(line.split())}", stderr=True)
    sys.exit(exit_code)

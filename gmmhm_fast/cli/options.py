"""`TrainConfig`'s fields as command-line options, and how they combine with files of settings."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gmmhm_fast.cli.help import get_section_title
from gmmhm_fast.config.settings import LABEL_FILE, SETTINGS, TrainConfig, get_choices, get_value_type

_ALIASES = {"learning_rate": ["--lr"]}
_METAVARS = {int: "<int>", float: "<float>", bool: "<bool>"}  # as typer shows a command's own options


def add_setting_options(
    command: Callable[..., None], exclude: Collection[str] = (), **defaults: Any
) -> Callable[..., None]:
    """Add an option for each setting not in `exclude` to a command that takes `**settings`. An unset one is None.

    The help shows `defaults` instead of those of `TrainConfig`.
    """
    signature = inspect.signature(command)
    declared = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    names = [name for name in SETTINGS if name not in (*signature.parameters, *exclude)]
    options = [_create_option(name, defaults.get(name, SETTINGS[name].default)) for name in names]
    command.__signature__ = signature.replace(parameters=declared + options)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in declared + options}
    return command


def add_label_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each label file setting."""
    return add_setting_options(
        command, [name for name, field in SETTINGS.items() if field.metadata["group"] != LABEL_FILE]
    )


def drop_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def merge_settings(
    options: Mapping[str, Any], path: Path | None, resumed_path: Path | None, **defaults: Any
) -> TrainConfig:
    """Merge, in decreasing precedence: `options`, the file at `path`, a resumed run's config.yaml, and `defaults`.

    The verdict files of `options` are added to those of the file at `path`, unless one of them is "none".
    """
    from gmmhm_fast.config.yaml_file import read_settings  # `--help` needs no YAML parser

    from_file = read_settings(path) if path else {}
    stored = read_settings(resumed_path) if resumed_path and resumed_path.exists() else {}
    config = TrainConfig(**(defaults | stored | from_file | drop_unset(options)))
    if "verdicts" in from_file and "none" not in map(str.lower, options.get("verdicts") or ["none"]):
        config = replace(
            config, verdicts=TrainConfig(verdicts=from_file["verdicts"]).verdict_paths + config.verdict_paths
        )
    if from_file.get("preset", config.preset) != config.preset:
        raise ValueError(f"{path} has the preset {from_file['preset']}, and its settings would override --preset")
    return config


def _create_option(name: str, default: Any) -> inspect.Parameter:
    """Values stay strings: `TrainConfig` converts and validates them, as it does those of a file."""
    flag, is_flag = name.replace("_", "-"), SETTINGS[name].type is bool or "is_flag" in SETTINGS[name].metadata
    choices = f" One of {', '.join(get_choices(name))}." if get_choices(name) else ""
    default = "auto" if default in (None, ()) else str(default).lower()
    option = typer.Option(
        f"--{flag}/--no-{flag}" if is_flag else f"--{flag}",
        *_ALIASES.get(name, []),
        help=f"{SETTINGS[name].metadata['description']}{choices} Default: {default}.",
        metavar=None if is_flag else _METAVARS.get(get_value_type(name), "<str>"),
        show_default=False,
        rich_help_panel=get_section_title(name),
    )
    value_type: Any = bool if is_flag else list[str] if name == "verdicts" else str  # a list's option may be repeated
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

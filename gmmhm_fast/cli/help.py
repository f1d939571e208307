"""A command's `--help` in sections by topic. typer groups options only with rich, which would double its time."""

from typing import Any

from typer.core import TyperCommand

from gmmhm_fast.config.settings import SETTINGS

ARGUMENTS_TITLE, COMMON_TITLE = "Arguments", "Common options"
# These settings are listed first, with the command's own options. Any other is listed under its group in `TrainConfig`.
COMMON_SETTINGS = (
    "verdicts",
    "backbone",
    "freeze_backbone",
    "image_size",
    "epochs",
    "batch_size",
    "learning_rate",
    "skip_bad_images",
    "device",
)


class GroupedHelpCommand(TyperCommand):
    """Lists the arguments, then the common options, then the others by their `rich_help_panel`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {ARGUMENTS_TITLE: [], COMMON_TITLE: []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):  # None for a hidden option
                default_title = ARGUMENTS_TITLE if parameter.param_type_name == "argument" else COMMON_TITLE
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or default_title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section("Options" if title == COMMON_TITLE and len(sections) == 2 else title):
                    formatter.write_dl(records)


def get_section_title(name: str) -> str:
    """Return the title of the section that lists the setting `name`."""
    return COMMON_TITLE if name in COMMON_SETTINGS else f"{SETTINGS[name].metadata['group']} options"

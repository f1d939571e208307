"""`gmmhm embed`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from gmmhm_fast.cli.console import ConsoleProgress
from gmmhm_fast.cli.options import add_setting_options, merge_settings
from gmmhm_fast.cli.process import suspend_garbage_collection
from gmmhm_fast.cli.train import ConfigOption, DataArgument, explain_out_of_memory
from gmmhm_fast.config.settings import LABEL_FILE, SETTINGS

_USED_SETTINGS = ("skip_bad_images", "backbone", "weights", "image_size", "seed", "precision", "device")
_UNUSED_SETTINGS = [
    name for name, field in SETTINGS.items() if name not in _USED_SETTINGS and field.metadata["group"] != LABEL_FILE
]


@partial(add_setting_options, exclude=_UNUSED_SETTINGS)
def embed(
    data: DataArgument = None,
    *,
    out: Annotated[Path, typer.Option(help="The .safetensors file to write.")],
    config: ConfigOption = None,
    **settings: Any,
) -> None:
    """Write a backbone's features for every image, which `audit` and `train` take as --features."""
    merged_config = merge_settings({"data": data, **settings}, config, None)
    with suspend_garbage_collection():
        from gmmhm_fast.training.embedding import write_features

    with ConsoleProgress() as progress, explain_out_of_memory():
        write_features(merged_config, out, progress)

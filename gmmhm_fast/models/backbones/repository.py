"""`ModelRepository`: the files of a pretrained model, in a local directory or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import Tensor

CONFIG_FILE = "config.json"
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")  # by preference
_HUB_PREFIXES, _DIRECTORY_PREFIX = ("hf-hub:", "hf_hub:"), "local-dir:"  # timm's spellings


def is_repository_name(name: str) -> bool:
    """A name in timm's registry never means a directory: `--backbone resnet18 --out resnet18` is valid."""
    if "/" in name or name.startswith((*_HUB_PREFIXES, _DIRECTORY_PREFIX)):
        return True
    if not os.path.exists(name):
        return False
    import timm

    return not timm.is_model(name)


def resolve_directory(name: str) -> str | None:
    """Return the absolute path that the repository name `name` means, or None if it is a name on the hub."""
    if name.startswith(_HUB_PREFIXES):
        return None
    is_local = name.startswith((_DIRECTORY_PREFIX, ".", "~")) or os.path.isabs(name) or os.path.exists(name)
    return os.path.abspath(os.path.expanduser(name.removeprefix(_DIRECTORY_PREFIX))) if is_local else None


def read_weights_file(path: str | Path) -> dict[str, Tensor]:
    """Read a safetensors file, or a PyTorch file with the unpickler that constructs only tensors and containers."""
    import timm

    try:
        return dict(timm.models.load_state_dict(str(path), weights_only=True))
    except Exception as error:  # safetensors and pickle raise many exception types
        # torch's own message recommends unrestricted unpickling.
        raise ValueError(f"it is damaged, or holds objects other than tensors ({type(error).__name__})") from error


class ModelRepository:
    """Reads JSON and weights, and never code. A file in the hub's cache is used without a request.

    Args:
        name: A directory, or `[hf-hub:]owner/model[@revision]`.

    Attributes:
        config: The content of config.json.
        directory: The directory that contains config.json, and every other file once `find_file` has returned it.
    """

    def __init__(self, name: str) -> None:
        self.name, local_directory = name, resolve_directory(name)
        self._hub_id, self._revision = "", ""
        if local_directory is None:
            self._hub_id, _, self._revision = name.rpartition(":")[2].partition("@")
        elif os.path.isfile(local_directory):
            raise ValueError(f"backbone={name} is a file: name its directory, or pass a file of weights as --weights")
        elif not os.path.isdir(local_directory):
            raise FileNotFoundError(f"backbone={name} does not exist")
        self.directory = Path(local_directory or "")
        if (config_path := self.find_file(CONFIG_FILE)) is None:
            raise FileNotFoundError(f"{name} has no {CONFIG_FILE}, so it is not a timm or transformers model")
        self.directory, self.config = config_path.parent, _read_json_object(config_path)
        self._revision = self.directory.name  # on the hub, the commit: all files come from the same one

    def find_file(self, *file_names: str) -> Path | None:
        """Return the local path of the first of `file_names` that exists, preferring one that needs no download."""
        if not self._hub_id:
            return next(filter(Path.is_file, map(self.directory.joinpath, file_names)), None)
        revision = self._revision or None
        try:
            for file_name in file_names:
                path = huggingface_hub.try_to_load_from_cache(self._hub_id, file_name, revision=revision)
                if isinstance(path, str):
                    return Path(path)
            for file_name in file_names:
                try:
                    return Path(huggingface_hub.hf_hub_download(self._hub_id, file_name, revision=revision))
                except huggingface_hub.errors.RemoteEntryNotFoundError:
                    continue
        except Exception as error:  # the hub's client raises many exception types
            raise OSError(
                f"backbone={self.name} is not a local directory, and its {file_name} cannot be downloaded from Hugging "
                f"Face. Check the name, or pass a directory that holds the model's files: {str(error)[:300]}"
            ) from error
        return None

    def read_weights(self) -> dict[str, Tensor]:
        """Return the tensors of the first of WEIGHT_FILES that exists."""
        if (path := self.find_file(*WEIGHT_FILES)) is None:
            raise FileNotFoundError(f"{self.name} has none of {', '.join(WEIGHT_FILES)}")
        if path.suffix != ".json":
            return read_weights_file(path)
        weights: dict[str, Tensor] = {}
        for shard_name in sorted(set(_read_json_object(path)["weight_map"].values())):
            if (shard_path := self.find_file(os.path.basename(shard_name))) is None:
                raise FileNotFoundError(f"{self.name} has no {shard_name}, which {path.name} lists")
            weights |= read_weights_file(shard_path)
        return weights


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content

"""`BackboneSource`: a library or location from which backbones are loaded."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from gmmhm_fast.artifacts.model_file import Architecture
from gmmhm_fast.config import TrainConfig


class Backbone(NamedTuple):
    """A module from images [B, 3, S, S] to features [B, F], and the per-channel normalization that it expects.

    `architecture` is stored with the weights. It is None if the backbone's name alone determines the module.
    """

    module: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    architecture: Architecture | None = None


class BackboneSource(NamedTuple):
    """A loader for the values of the `backbone` setting that it accepts.

    Attributes:
        accepts_name: Whether a value of `backbone` belongs to this source.
        load_backbone: Builds the backbone for `config.backbone`, `config.weights` and `config.image_size`. Without
            `create_module`, a stored run is opened with `weights="none"`, which must not access the network.
        resolve_name: Returns the name to store in the run, for a source that completes abbreviated names.
        create_module: Builds the module with random weights from a stored `Backbone.architecture` and an image size.
            That input is untrusted, and must cause no access to files or to the network.
        name: Identifies a source with `create_module` in stored files.

    Example:
        >>> BACKBONE_SOURCES.insert(0, BackboneSource(lambda name: name.startswith("mine:"), load_my_backbone))
    """

    accepts_name: Callable[[str], bool]
    load_backbone: Callable[[TrainConfig], Backbone]
    resolve_name: Callable[[TrainConfig], str] = lambda config: config.backbone
    create_module: Callable[[Architecture, int], nn.Module] | None = None
    name: str = ""

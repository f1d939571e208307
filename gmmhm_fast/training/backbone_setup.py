"""The origin of a run's backbone: its source, a file of features, or the run's own model file on resume."""

import os
from dataclasses import replace

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.fingerprint import BACKBONE_KEY, FEATURES_KEY, INT8_KEY, WEIGHTS_FILE_KEY, Fingerprint
from gmmhm_fast.artifacts.model_file import read_model_file
from gmmhm_fast.artifacts.run_directory import RunDirectory
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Dataset
from gmmhm_fast.models.backbones import find_backbone_source
from gmmhm_fast.models.classifier import restore_classifier_extractor
from gmmhm_fast.models.extractor import Extractor, create_external_extractor, load_extractor
from gmmhm_fast.models.feature_files import FeatureTable, check_feature_file, embedding_file
from gmmhm_fast.models.features import compute_weights_digest
from gmmhm_fast.models.int8.pretrained import read_pretrained_resnet
from gmmhm_fast.models.int8.selection import quantize_extractor, should_quantize
from gmmhm_fast.models.resnet_layers import is_int8
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.errors import convert_errors
from gmmhm_fast.utils.storage import compute_file_digest


def resolve_backbone_settings(config: TrainConfig) -> TrainConfig:
    """Complete the backbone's name. A file of features freezes the backbone, and determines which one it is."""
    if config.features == "none":
        return replace(config, backbone=find_backbone_source(config.backbone).resolve_name(config))
    if config.has_weights_file:
        raise ValueError("features replace the backbone, so pass either --features or --weights")
    check_feature_file(config.features)
    config = replace(config, freeze_backbone=True)
    if embedding_file.is_embedding_file(config.features):
        return embedding_file.apply_stored_settings(config)
    return replace(config, backbone="none")


def create_extractor(
    config: TrainConfig, table: FeatureTable | None, directory: RunDirectory, is_resuming: bool, expects_int8: bool
) -> Extractor:
    """Return the backbone with its initial weights. `table` is the content of `config.features`.

    If the run `expects_int8`, the module may be `ResNetWeights`.
    """
    if table is not None and embedding_file.is_embedding_file(config.features):
        return embedding_file.read_extractor(config, table.feature_count)
    if table is not None:
        return create_external_extractor(table.feature_count, config.image_size)
    model_path = directory.path / files.MODEL
    # Only a frozen run still has its initial weights, from which the teacher and the audit are computed.
    if is_resuming and config.freeze_backbone and model_path.exists():
        with convert_errors(f"{model_path} does not hold the model that it describes"):
            if (model := read_model_file(model_path)).architecture is not None:
                return restore_classifier_extractor(model)
    return (expects_int8 and read_pretrained_resnet(config)) or load_extractor(config)


def select_int8(
    config: TrainConfig,
    extractor: Extractor,
    dataset: Dataset,
    stored_fingerprint: Fingerprint | None,
    context: DistributedContext,
    progress: Progress,
) -> Extractor | None:
    """Return the untrained backbone in int8, if the run embeds with that. A resumed run keeps its first choice."""
    if is_int8(extractor.architecture):
        return extractor
    if stored_fingerprint is not None:
        is_selected = is_required = INT8_KEY in stored_fingerprint
    else:
        is_selected = should_quantize(config, len(dataset.manifest), context.device) and not extractor.architecture
        is_required = config.precision == "int8"
    return quantize_extractor(extractor, dataset, is_required, context, progress) if is_selected else None


def compute_backbone_fingerprint(
    config: TrainConfig, extractor: Extractor, table: FeatureTable | None
) -> dict[str, str]:
    """Return the digests of the inputs that may change under the same `features`, `weights` or `backbone`."""
    if table is not None:
        return {FEATURES_KEY: table.compute_digest()}
    if config.has_weights_file and os.path.isfile(config.weights):
        return {WEIGHTS_FILE_KEY: f"{compute_file_digest(config.weights):016x}"}
    if extractor.architecture and config.weights == "pretrained" and not config.freeze_backbone:
        return {BACKBONE_KEY: compute_weights_digest(extractor.module.state_dict())}
    return {}


def describe_input_size(config: TrainConfig, extractor: Extractor) -> list[str]:
    """Return a message if the backbone's own image size is known, and differs from `config.image_size`."""
    input_size = (extractor.architecture or {}).get("input_size")
    if input_size in (None, config.image_size) or config.weights == "none" or config.features != "none":
        return []
    return [f"Image size: {config.image_size}; the backbone's own is {input_size}, which --image-size selects"]

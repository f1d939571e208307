"""`gmmhm embed`: a frozen backbone's features for every image of a dataset, written to a file."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from gmmhm_fast.audit.labeled_dataset import load_labeled_dataset, load_manifest
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.labels.task import infer_task
from gmmhm_fast.models.extractor import load_extractor
from gmmhm_fast.models.feature_files.embedding_file import check_overwrite, write_embedding_file
from gmmhm_fast.models.features import embed_dataset
from gmmhm_fast.models.int8.selection import check_int8_settings
from gmmhm_fast.models.resnet_layers import is_int8
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training import builder
from gmmhm_fast.training.backbone_setup import describe_input_size, select_int8


def write_features(config: TrainConfig, out: str | os.PathLike[str], progress: Progress | None = None) -> None:
    """Write the features on which a frozen run of `config` trains to the .safetensors file `out`.

    Example:
        >>> write_features(TrainConfig(data="scans", backbone="facebook/dinov2-small"), "features.safetensors")
    """
    path = Path(out)
    check_overwrite(path)
    context = DistributedContext.initialize(config.device)
    progress = progress if progress is not None and context.is_main_process else Progress()
    manifest = load_manifest(config)
    # Features depend on neither the labels nor the hold-out.
    config = replace(config, freeze_backbone=True, features="none", verdicts="none", noise="none", val_fraction=0)
    config = builder.resolve_config(config, len(manifest.classes), infer_task(manifest.targets))
    torch.manual_seed(config.seed)
    check_int8_settings(config)
    extractor = load_extractor(config)
    extractor.module.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    dataset = load_labeled_dataset(config, manifest, extractor.preprocessing, context.device, progress).dataset
    for message in (*dataset.manifest.notes, *describe_input_size(config, extractor)):
        progress.log_message(message)
    extractor = select_int8(config, extractor, dataset, None, context, progress) or extractor
    features = embed_dataset(extractor.module, extractor.architecture, dataset, torch.float32, 0, context, progress)
    if context.is_main_process:
        write_embedding_file(path, features.values, dataset, extractor, config.backbone_label)
    row_count, feature_count = features.values.shape
    backbone = config.backbone + " in int8" * is_int8(extractor.architecture)
    progress.log_message(f"Wrote {feature_count:,} features of {backbone} for {row_count:,} images to {path}")

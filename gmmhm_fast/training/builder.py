"""Construction of a run's components from its settings: data, classifier, features, tracker and teacher."""

import os
from dataclasses import dataclass, replace

import torch
from torch import nn

from gmmhm_fast.artifacts import files
from gmmhm_fast.artifacts.fingerprint import BACKBONE_KEY, GROUPS_KEY, INT8_KEY, Fingerprint, check_fingerprint
from gmmhm_fast.artifacts.run_directory import Checkpoint, RunDirectory, import_summary_writer, inherit_stored_settings
from gmmhm_fast.audit.labeled_dataset import LabeledDataset, load_labeled_dataset, load_manifest, restore_grouping
from gmmhm_fast.backends.registry import select_backend
from gmmhm_fast.config import ResolvedConfig, TrainConfig
from gmmhm_fast.config.presets import apply_preset
from gmmhm_fast.data import Dataset, Manifest
from gmmhm_fast.evaluation.stored_reading import check_stored_task
from gmmhm_fast.evaluation.thresholds import check_threshold_settings
from gmmhm_fast.labels import NoiseTracker
from gmmhm_fast.labels.class_weights import compute_class_weights
from gmmhm_fast.labels.task import Task, infer_task
from gmmhm_fast.models.classifier import Classifier, FeatureNeck, build_classifier, initialize_bias_from_prevalence
from gmmhm_fast.models.extractor import PooledStages
from gmmhm_fast.models.feature_files import read_feature_table, select_ordered_manifest
from gmmhm_fast.models.features import FeatureDataset, embed_dataset, limit_feature_count
from gmmhm_fast.models.int8.pretrained import ResNetWeights
from gmmhm_fast.models.int8.selection import check_int8_settings, should_quantize
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.precision import DTYPES, resolve_precision
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.training import backbone_setup, preflight
from gmmhm_fast.training.data_review import RunConsensus, apply_consensus
from gmmhm_fast.training.teacher import can_fit_probe, fit_teacher
from gmmhm_fast.utils.messages import format_count


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingSession:
    """The components of a run in one process."""

    config: ResolvedConfig
    directory: RunDirectory
    context: DistributedContext
    progress: Progress
    backend: str  # of the Monte Carlo ops
    precision: str
    task: Task
    data: LabeledDataset
    consensus: RunConsensus | None  # if the training labels in `data` are a consensus of votes
    fingerprint: dict[str, str]
    features: FeatureDataset | None  # of the untrained backbone; None if neither training nor a probe uses them
    source: Dataset | FeatureDataset  # the inputs of `model`
    network: Classifier
    model: Classifier  # the trainable part: `network`, or all but its backbone if the backbone is frozen
    tracker: NoiseTracker

    @property
    def manifest(self) -> Manifest:
        return self.data.manifest

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def resolve_config(config: TrainConfig, class_count: int, task: Task, image_count: int = 0) -> ResolvedConfig:
    """Apply the preset for `image_count` images outside the test split, and complete the backbone's name."""
    return apply_preset(backbone_setup.resolve_backbone_settings(config), class_count, task, image_count)


def build_session(
    config: TrainConfig,
    output_directory: str | os.PathLike[str],
    resume: bool,
    progress: Progress | None,
    grouping: Fingerprint | None = None,
) -> tuple[TrainingSession, Checkpoint | None]:
    """Return the components of a run, and the checkpoint to resume from. Nothing is written to `output_directory`.

    The cheap checks come first, so that invalid settings are reported before the images are decoded and embedded.
    """
    directory, context = RunDirectory(output_directory, resume), DistributedContext.initialize(config.device)
    progress = progress if progress is not None and context.is_main_process else Progress()
    backend, _ = select_backend(config.backend, context.device)
    if config.tensorboard:
        import_summary_writer()
    manifest = load_manifest(config)
    task, class_count = infer_task(manifest.targets), len(manifest.classes)
    if task.count_label_values(class_count) < 2:
        raise ValueError(f"{config.data} has only the class {manifest.classes[0]}, and training needs two")
    compute_class_weights(config.class_weights, manifest.classes, manifest.targets[:0])  # validates the entries
    if (directory.path / files.CHECKPOINT).exists():
        check_stored_task(directory.path, task)
    config = inherit_stored_settings(config, directory.path)
    config = directory.locate_verdicts(resolve_config(config, class_count, task, manifest.count_outside_test()))
    check_int8_settings(config)
    checkpoint = directory.read_checkpoint(config)
    stored_fingerprint, resume_error = checkpoint.fingerprint if checkpoint else {}, f"cannot resume {directory.path}"

    table = None
    if config.features != "none":
        table = read_feature_table(config.features, select_ordered_manifest(manifest, config.data))
    torch.manual_seed(config.seed)
    expects_int8 = should_quantize(config, len(manifest), context.device)
    extractor = backbone_setup.create_extractor(config, table, directory, checkpoint is not None, expects_int8)
    network, preprocessing = build_classifier(config, class_count, task, extractor)
    data_config = restore_grouping(config, stored_fingerprint or grouping or {})
    data = load_labeled_dataset(data_config, manifest, preprocessing, context.device, progress)
    check_threshold_settings(config, data.manifest)
    train_rows = data.manifest.rows("train")
    fingerprint = data.fingerprint | backbone_setup.compute_backbone_fingerprint(config, extractor, table)
    check_fingerprint(stored_fingerprint, fingerprint, resume_error)
    precision = "fp32" if config.freeze_backbone else resolve_precision(config.precision, context.device)
    embeds_images = table is None and (config.freeze_backbone or can_fit_probe(config, data.manifest))
    # A new run in a comparison of format version 1 gets float features, as the stored ones have.
    stored_inputs = stored_fingerprint or (grouping if grouping and GROUPS_KEY not in grouping else None)
    int8_extractor = None
    if embeds_images:
        int8_extractor = backbone_setup.select_int8(config, extractor, data.dataset, stored_inputs, context, progress)
    if int8_extractor:
        fingerprint[INT8_KEY] = "true"
        if config.freeze_backbone:
            network.backbone, network.architecture = int8_extractor.module, int8_extractor.architecture
    elif isinstance(extractor.module, ResNetWeights):
        torch.manual_seed(config.seed)
        network, _ = build_classifier(config, class_count, task)
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if task.multilabel and config.preset != "paper":
        initialize_bias_from_prevalence(network.head, torch.from_numpy(data.labels[train_rows]))
    messages = _describe_run(config, data, context, f"{network.get_precision(precision)}, {backend} backend")
    for message in (*messages, *backbone_setup.describe_input_size(config, extractor), *(table.notes if table else ())):
        progress.log_message(message)
    if context.device.type == "cuda":
        preflight.check_kernels(config, data, context, DTYPES[precision])

    features, model = None, network
    source: Dataset | FeatureDataset = data.dataset
    if table is not None:
        names, paths = data.manifest.images.tolist(), data.manifest.paths.tolist()
        values = table.select_features(names, paths, data.dataset.cache.entries["digest"])
        features = FeatureDataset(values, "", config.dropout, context.device)
    elif embeds_images:
        module: nn.Module = network.backbone if config.freeze_backbone else PooledStages(network.backbone)
        module = int8_extractor.module if int8_extractor else module
        dtype = torch.bfloat16 if precision == "bf16" and not int8_extractor else torch.float32  # fp16 can overflow
        if not config.freeze_backbone and config.probe == "kernel":
            module = limit_feature_count(module, data.dataset, dtype, context)
        features = embed_dataset(module, network.architecture, data.dataset, dtype, config.dropout, context, progress)
        if config.freeze_backbone:
            # The digest includes the backbone's repr, which changes between torch releases while the weights do not.
            is_unchanged = checkpoint and directory.stores_backbone(network.backbone.state_dict())
            fingerprint[BACKBONE_KEY] = stored_fingerprint[BACKBONE_KEY] if is_unchanged else features.weights_digest
            check_fingerprint(stored_fingerprint, fingerprint, resume_error)
    if features is not None and isinstance(network.neck, FeatureNeck):
        network.neck.fit_standardization(features.values[train_rows])
        source, model = features, Classifier(nn.Identity(), network.neck, network.head)

    data, consensus = apply_consensus(config, data, features, checkpoint.state if checkpoint else {}, context, progress)
    tracker = _create_tracker(config, data, backend).to(context.device)
    frozen_fit = fit_teacher(tracker, features, data, config, progress) if config.teacher else None
    initial_state = fingerprint, len(checkpoint.curves) if checkpoint else 0
    if any(state != initial_state for state in context.all_gather_object(initial_state)):
        raise ValueError("the processes see different data or checkpoints: put both on storage that all share")
    if frozen_fit is not None and features is not None:
        network.probe = model.probe = frozen_fit.probe.to(context.device)
        context.broadcast_tensors(frozen_fit.probe.buffers())  # other hardware may have selected other penalties
        source = replace(features, dropout=frozen_fit.dropout, reuses_draws=True)
    session = TrainingSession(
        config=directory.use_stored_verdicts(config),
        directory=directory,
        context=context,
        progress=progress,
        backend=backend,
        precision=precision,
        task=task,
        data=data,
        consensus=consensus,
        fingerprint=fingerprint,
        features=features,
        source=source,
        network=network,
        model=model,
        tracker=tracker,
    )
    return session, checkpoint


def _create_tracker(config: ResolvedConfig, data: LabeledDataset, backend: str) -> NoiseTracker:
    return NoiseTracker(
        data.labels,
        rule=config.split_rule,
        threshold=config.threshold,
        warm_up=config.warm_up,
        confirmed=data.confirmed,
        names=list(data.manifest.images),
        backend=preflight.get_em_backend(backend),
    )


def _describe_run(config: ResolvedConfig, data: LabeledDataset, context: DistributedContext, kernels: str) -> list[str]:
    manifest, class_count = data.manifest, len(data.manifest.classes)
    sizes = ", ".join(f"{len(manifest.rows(split)):,} {split}" for split in ("train", "val", "test"))
    classes = format_count(class_count, "finding") if manifest.multilabel else f"{class_count:,} classes"
    messages = [*manifest.notes, f"Data: {sizes}; {classes}"]
    if data.noise:
        messages.append(f"Noise: changed {data.noise['share_changed']:.1%} of the labels outside the test split")
    model = f"{config.method} on {'frozen ' * config.freeze_backbone}{config.backbone}"
    if config.features != "none":
        origin = f"backbone={config.backbone}, image_size={config.image_size}"
        model = f"{config.method} on the features in {os.path.basename(config.features)} ({origin})"
    processes = f" × {context.world_size} processes" if context.is_distributed else ""
    messages.append(f"Loader: {data.dataset.loader_name} ({data.dataset.loader_reason})")
    return [*messages, f"Model: {model}; {context.device.type}{processes}, {kernels}"]

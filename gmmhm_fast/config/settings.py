"""`TrainConfig` and `ResolvedConfig`. One list of fields defines the Python API, config.yaml and the CLI options."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args, get_origin

from gmmhm_fast.backends.registry import list_backend_names
from gmmhm_fast.methods import METHODS
from gmmhm_fast.methods.spec import MethodSpec

CONFIG_FILE = "config.yaml"
LABEL_FILE = "Label file"  # the group of settings that specify how a label file is read
PATH_SETTINGS = ("data", "verdicts", "weights", "features", "image_directory")
# These select where or how fast a run executes, so they may change when it is resumed.
EXECUTION_SETTINGS = ("backend", "loader", "device", "cuda_graphs", "fuse_layers", "compile", "tensorboard")
# These are applied after the last epoch, so resuming a finished run fits them again without training.
CALIBRATION_SETTINGS = ("calibrate", "target_sensitivity", "positive_class")
# The fingerprint covers the effect of the first five.
MUTABLE_ON_RESUME = (
    "data",
    "verdicts",
    "image_directory",
    "split_column",
    "task",
    *EXECUTION_SETTINGS,
    *CALIBRATION_SETTINGS,
)

Schedule = Literal["cosine", "step", "constant"]
SplitRule = Literal["guarded", "paper"]
ProbeKind = Literal["kernel", "linear"]
ConsensusKind = Literal["features", "majority"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Estimator = Literal["mc", "sobol", "quadrature"]


def _define(default: Any, group: str, description: str, **constraints: Any) -> Any:
    """Define a field. `constraints` are `ge` (0 by default) and `le` for a number, `choices` for a string, or
    `is_flag` for an optional boolean that takes no value on the command line.
    """
    return dataclasses.field(default=default, metadata={"group": group, "description": description, **constraints})


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainConfig:
    """Every setting of a run; `gmmhm train --help` lists them. None, or `auto` in text, selects the preset's value.

    The constructor converts each value, which may be a string, to the field's type, and raises `ValueError` for an
    invalid one.

    Example:
        >>> config = TrainConfig(data="scans", backbone="resnet18", epochs=10)
        >>> dataclasses.replace(config, learning_rate="1e-3").learning_rate
        0.001
    """

    data: str = _define("", "Data", "A directory of class directories, a chest X-ray download, or a label file.")
    verdicts: str | tuple[str, ...] = _define("none", "Data", "One or more CSV files of verdicts on labels.")
    noise: str = _define("none", "Data", "Corrupt the labels outside the test split, as in symmetric:0.4.")
    val_fraction: float = _define(0.1, "Data", "Fraction held out if there is no usable val split.", le=0.9)
    skip_bad_images: bool = _define(False, "Data", "Skip unreadable images instead of stopping.")
    match_copies: bool = _define(True, "Data", "Treat re-encoded and resized copies as identical files.")
    dicom_patients: bool = _define(True, "Data", "Take patients from DICOM's PatientID where no column gives them.")
    consensus: ConsensusKind | None = _define(None, "Data", "How several annotators' votes become training labels.")
    image_column: str | None = _define(None, LABEL_FILE, "The label file's column of image paths.")
    label_column: str | None = _define(None, LABEL_FILE, "The label file's column of labels.")
    finding_columns: tuple[str, ...] = _define((), LABEL_FILE, "The columns of findings, comma-separated.")
    vote_columns: tuple[str, ...] = _define((), LABEL_FILE, "The columns of labels by annotator, comma-separated.")
    annotator_column: str | None = _define(None, LABEL_FILE, "The column of annotator IDs, or none.")
    split_column: str | None = _define(None, LABEL_FILE, "The column of train, val and test, a flag column, or none.")
    patient_column: str | None = _define(None, LABEL_FILE, "The label file's column of patient IDs.")
    image_directory: str | None = _define(None, LABEL_FILE, "The directory that contains a label file's images.")
    task: Literal["auto", "multiclass", "multilabel"] = _define("auto", LABEL_FILE, "One class per image, or findings.")
    uncertain: Literal["mask", "positive", "negative"] = _define("mask", LABEL_FILE, "How to treat a label of -1.")

    preset: Literal["default", "paper"] = _define("default", "Model", "Supplies the settings left on auto.")
    method: str = _define("gmm-hm", "Model", "GMM-HM, or one of its baselines.", choices=METHODS)
    backbone: str = _define("resnet50", "Model", "A timm model, a Hugging Face owner/model, or a directory.")
    weights: str = _define("pretrained", "Model", "The backbone's initial weights: pretrained, none, or a file.")
    freeze_backbone: bool = _define(False, "Model", "Embed each image once and train a small MLP on the features.")
    features: str = _define("none", "Model", "A file of features to train on, in place of a backbone.")
    image_size: int = _define(224, "Model", "Side length of the square input, in pixels.", ge=1, le=4096)

    epochs: int | None = _define(None, "Training", "Passes over the training split.", ge=1)
    batch_size: int | None = _define(None, "Training", "Images per step, over all processes.", ge=1)
    optimizer: Literal["sgd", "adamw"] = _define("sgd", "Training", "The optimizer.")
    learning_rate: float | None = _define(None, "Training", "The schedule's peak learning rate.")
    schedule: Schedule | None = _define(None, "Training", "Cosine has a warm-up; step divides by 10 every 30 epochs.")
    momentum: float = _define(0.9, "Training", "SGD's momentum, or AdamW's first beta.", le=0.9999)
    weight_decay: float = _define(5e-4, "Training", "Applied to every parameter.")
    min_crop: float | None = _define(None, "Training", "Minimum area fraction of a random crop.", ge=0.01, le=1)
    flip: bool = _define(True, "Training", "Flip half of the training images horizontally.")
    dropout: float | None = _define(None, "Training", "Of frozen features; a kernel probe may lower it.", le=0.99)
    class_weights: tuple[str, ...] = _define((), "Training", "balanced, or weights by name as in cat=2,dog=0.5.")
    weight_average: float | None = _define(
        None, "Training", "Keep the weights' moving average over this fraction of the steps; 0 keeps none.", le=1
    )
    selection_margin: float | None = _define(
        None, "Training", "Keep the latest epoch within this many standard errors of the best validation score."
    )
    seed: int = _define(0, "Training", "Seeds the weights, order, crops, hold-out and noise.", le=2**32 - 1)

    split_rule: SplitRule | None = _define(None, "Method", "How losses are split into clean and noisy.")
    threshold: float = _define(0.5, "Method", "T: the minimum clean probability of a clean label.", le=1)
    warm_up: int | None = _define(None, "Method", "Epochs before the first split.", ge=1)
    teacher: bool | None = _define(None, "Method", "true: train on a probe's posterior over the true label.")
    adapt_teacher: bool | None = _define(None, "Method", "true: lower the probe's weight as the network surpasses it.")
    probe: ProbeKind | None = _define(None, "Method", "The teacher's probe. On frozen features, kernel also predicts.")
    audit_model: ProbeKind | None = _define(None, "Method", "linear: the audit of 0.1, with no noise estimate.")
    noise_input: Literal["logits", "features"] = _define("logits", "Method", "The input of the noisy branch.")
    noisy_labels: Literal["flagged", "all"] = _define("flagged", "Method", "The labels that train the noisy branch.")
    bottleneck: int | None = _define(None, "Method", "The hidden size of the noisy branch, or 0 for none.", le=4096)
    parameter_efficient: bool = _define(False, "Method", "Scale one learned matrix of noise factors for each image.")
    distribution: Literal["normal", "logistic", "gumbel"] = _define("normal", "Method", "Of each class's own noise.")
    joint_likelihood: bool = _define(False, "Method", "Train on the joint likelihood of an image's findings.")
    rank: int | None = _define(None, "Method", "R: the rank of the correlated noise.", le=1024)
    temperature: float = _define(1.5, "Method", "τ of the noisy branch, or the initial value of a learned τ.")
    learn_temperature: bool | None = _define(None, "Method", "true: learn τ between its minimum and maximum.")
    min_temperature: float = _define(0.3, "Method", "The lower bound of a learned τ.")
    max_temperature: float = _define(3.0, "Method", "The upper bound of a learned τ.")
    estimator: Estimator | None = _define(None, "Method", "The estimator of the mean over the noise.")
    samples: int | None = _define(None, "Method", "S: noise samples per image.", ge=1, le=2**30)

    calibrate: bool | None = _define(None, "Prediction", "true: fit probabilities, thresholds and an outlier detector.")
    target_sensitivity: float | None = _define(
        None, "Prediction", "Fit thresholds for this sensitivity, not by Youden's index.", ge=0.01, le=0.999
    )
    positive_class: str | None = _define(None, "Prediction", "Of two classes, the one with the target sensitivity.")

    backend: str = _define("auto", "Speed", "The head's kernels.", choices=list_backend_names())
    loader: Literal["auto", "cache", "cpu", "dali"] = _define("auto", "Speed", "The source of batches.")
    precision: Precision = _define("auto", "Speed", "The backbone's precision; int8 is for a frozen ResNet.")
    device: str = _define("auto", "Speed", "auto, cpu, cuda or cuda:N.")
    cuda_graphs: bool = _define(True, "Speed", "Replay each GPU step as one CUDA graph.")
    fuse_layers: bool = _define(False, "Speed", "Train a ResNet on fused GPU kernels.")
    compile: bool | None = _define(None, "Speed", "Use torch.compile; auto does in long bf16 CPU runs.", is_flag=True)
    tensorboard: bool = _define(False, "Speed", "Also write the curves for TensorBoard.")

    def __post_init__(self) -> None:
        from gmmhm_fast.config.validation import validate_setting  # it imports this module

        for name in SETTINGS:
            object.__setattr__(self, name, validate_setting(name, getattr(self, name)))

    def __eq__(self, other: object) -> bool:
        """Compare by value, so that a `ResolvedConfig` equals the `TrainConfig` read from its config.yaml."""
        return isinstance(other, TrainConfig) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(dataclasses.astuple(self))

    @property
    def method_spec(self) -> MethodSpec:
        return METHODS[self.method]

    @property
    def temperature_bounds(self) -> tuple[float, float] | None:
        """The heads' argument of that name."""
        return (self.min_temperature, self.max_temperature) if self.learn_temperature else None

    @property
    def has_weights_file(self) -> bool:
        return self.weights not in ("pretrained", "none")

    @property
    def verdict_paths(self) -> tuple[str, ...]:
        paths = (self.verdicts,) if isinstance(self.verdicts, str) else self.verdicts
        return tuple(path for path in paths if path != "none")

    @property
    def backbone_label(self) -> str:
        """`backbone` for files that are shared: a local directory is reduced to its base name."""
        return os.path.basename(self.backbone) if os.path.isabs(self.backbone) else self.backbone

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML file of settings. An error names the file and the line."""
        from gmmhm_fast.config.yaml_file import read_settings

        return cls(**read_settings(path))

    def to_yaml(self) -> str:
        """Return the content of config.yaml, which `from_yaml` reads back."""
        from gmmhm_fast.config.yaml_file import format_settings

        return format_settings(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return every setting as a JSON-compatible value."""
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in dataclasses.asdict(self).items()
        }

    def get_label_file_settings(self) -> dict[str, Any]:
        """Return the keyword arguments of `data.TableOptions`."""
        return {name: getattr(self, name) for name, field in SETTINGS.items() if field.metadata["group"] == LABEL_FILE}

    def inherit_auto_settings(self, stored: "TrainConfig") -> Self:
        """Return a copy with the value in `stored` for each setting that is left to the preset.

        Another kind of model inherits nothing: those values may be invalid for it, and `check_resumable` rejects it.
        """
        if (self.method, self.freeze_backbone or self.features != "none") != (stored.method, stored.freeze_backbone):
            return self
        names = [name for name in (*ResolvedConfig.__annotations__, "compile") if getattr(self, name) is None]
        return dataclasses.replace(self, **{name: getattr(stored, name) for name in names})

    def check_resumable(self, stored: "TrainConfig", error_prefix: str, fixed: tuple[str, ...] = ()) -> None:
        """Raise `ValueError` if a setting in `fixed` or outside `MUTABLE_ON_RESUME` differs from that in `stored`."""
        if changes := [
            f"{name} was {getattr(stored, name)} and is now {getattr(self, name)}"
            for name in SETTINGS
            if (name in fixed or name not in MUTABLE_ON_RESUME) and getattr(stored, name) != getattr(self, name)
        ]:
            raise ValueError(f"{error_prefix} with other settings: {'; '.join(changes)}")


SETTINGS = {field.name: field for field in dataclasses.fields(TrainConfig)}


@dataclass(frozen=True, kw_only=True, eq=False)
class ResolvedConfig(TrainConfig):
    """A `TrainConfig` with a value for every setting that a preset supplies. `presets.apply_preset` returns one."""

    epochs: int
    batch_size: int
    learning_rate: float
    schedule: Schedule
    min_crop: float
    dropout: float
    weight_average: float
    selection_margin: float
    split_rule: SplitRule
    warm_up: int
    teacher: bool
    adapt_teacher: bool
    bottleneck: int
    learn_temperature: bool
    probe: ProbeKind
    audit_model: ProbeKind
    rank: int
    consensus: ConsensusKind
    estimator: Estimator
    samples: int
    calibrate: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if unresolved := [name for name in ResolvedConfig.__annotations__ if getattr(self, name) is None]:
            raise ValueError(f"a ResolvedConfig needs a value for {', '.join(unresolved)}")


def get_value_type(name: str) -> Any:
    """Return the type of the setting `name` without `| None`."""
    field = SETTINGS[name]
    return get_args(field.type)[0] if field.default is None else field.type


def get_choices(name: str) -> tuple[str, ...]:
    """Return the allowed values of the setting `name`, or () if it is not an enumeration."""
    value_type = get_value_type(name)
    return get_args(value_type) if get_origin(value_type) is Literal else (*SETTINGS[name].metadata.get("choices", ()),)

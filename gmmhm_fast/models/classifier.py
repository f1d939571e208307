"""`Classifier`: a backbone, a neck and the method's head."""

import torch
from torch import Tensor, nn

from gmmhm_fast.artifacts.files import select_prefix
from gmmhm_fast.artifacts.model_file import Architecture, ModelFile
from gmmhm_fast.config import TrainConfig
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.labels.kernel_regression import KernelPredictor
from gmmhm_fast.labels.probe import compute_standardization
from gmmhm_fast.labels.task import Task, get_task
from gmmhm_fast.models.extractor import (
    EXTERNAL_ARCHITECTURE,
    Extractor,
    create_external_extractor,
    load_extractor,
    restore_extractor,
)
from gmmhm_fast.models.resnet_layers import is_int8
from gmmhm_fast.nn import Head, HeteroscedasticHead
from gmmhm_fast.runtime.precision import create_autocast

HIDDEN_UNITS = 128


class Classifier(nn.Module):
    """Maps images [B, 3, S, S] to logits [B, C]. The attribute names are the prefixes of the stored weights.

    Attributes:
        backbone: From images to features.
        neck: A `FeatureNeck` after a frozen backbone, and otherwise `nn.Identity`.
        head: From the neck's output to logits. It also computes the loss.
        architecture: The backbone's, if its name does not determine it.
        probe: After a frozen backbone, a second classifier whose logits are blended with the head's; or None.

    Example:
        >>> network = load_run("run").network
        >>> network.classify_features(network.backbone(images)).equal(network(images))
        True
    """

    def __init__(
        self,
        backbone: nn.Module,
        neck: nn.Module,
        head: Head,
        architecture: Architecture | None = None,
        probe: "BlendedProbe | None" = None,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head, self.architecture = backbone, neck, head, architecture
        self.probe = probe

    @property
    def has_backbone(self) -> bool:
        """False after training on another program's features: the inputs are then such features [B, F]."""
        return self.architecture != EXTERNAL_ARCHITECTURE

    def get_precision(self, float_precision: str) -> str:
        """Return the name of the backbone's precision, in a run whose floating-point one is `float_precision`."""
        return "int8" if is_int8(self.architecture) else float_precision

    def extract_features(self, inputs: Tensor) -> Tensor:
        """Return the head's input [B, F]."""
        return self.neck(self.backbone(inputs))

    def classify_features(self, features: Tensor) -> Tensor:
        """Map the backbone's output [B, F] to logits [B, C]."""
        logits = self.head(self.neck(features))
        return logits if self.probe is None else self.probe(features, logits)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classify_features(self.backbone(inputs))


class BlendedProbe(nn.Module):
    """Interpolates from the head's logits [B, C] to those of `predictor`, by `weight`. No step trains it."""

    def __init__(self, predictor: KernelPredictor, weight: float = 0.0) -> None:
        super().__init__()
        self.predictor, self.weight = predictor, nn.Buffer(torch.tensor(float(weight)))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        # The predictor's weights cancel each other, which bfloat16 would not preserve.
        with create_autocast(features.device, torch.float32):
            return self.blend_logits(logits, self.predictor(features.to(self.weight.dtype)))

    def blend_logits(self, logits: Tensor, predictor_logits: Tensor) -> Tensor:
        weight = self.weight.to(logits.device)
        return (1 - weight) * logits + weight * predictor_logits


class FeatureNeck(nn.Module):
    """Standardizes frozen features [B, F], and applies one hidden layer."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(feature_count)), nn.Buffer(torch.ones(feature_count))
        self.linear = nn.Linear(feature_count, HIDDEN_UNITS)

    def fit_standardization(self, features: Tensor) -> None:
        """Set `mean` and `scale` from the training features [N, F]."""
        mean, scale = compute_standardization(features)
        self.mean.copy_(mean)
        self.scale.copy_(scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) * self.scale).relu()


def build_classifier(
    config: TrainConfig, class_count: int, task: Task, extractor: Extractor | None = None
) -> tuple[Classifier, Preprocessing]:
    """Return the classifier that `config` specifies, in evaluation mode, and the preprocessing of its inputs.

    By default `extractor` is loaded from the source of `config.backbone`.
    """
    backbone, feature_count, preprocessing, architecture = extractor or load_extractor(config)
    neck = FeatureNeck(feature_count) if config.freeze_backbone else nn.Identity()
    options = {name: getattr(config, name) for name in config.method_spec.head_settings}
    in_features = HIDDEN_UNITS if config.freeze_backbone else feature_count
    head = config.method_spec.create_head(in_features, class_count, multilabel=task.multilabel, **options)
    return Classifier(backbone, neck, head, architecture).eval(), preprocessing


def restore_classifier(model: ModelFile) -> Classifier:
    """Return the classifier in a model file. It reads no other file, and does not access the network."""
    with torch.random.fork_rng([]):
        extractor = restore_classifier_extractor(model)
        network, _ = build_classifier(model.config, len(model.classes), get_task(model.multilabel), extractor)
    if (weight := model.weights.get("probe.predictor.weight")) is not None:
        network.probe = BlendedProbe(KernelPredictor(extractor.feature_count, *weight.shape)).eval()
    network.load_state_dict(model.weights)
    return network


def restore_classifier_extractor(model: ModelFile) -> Extractor:
    if model.architecture == EXTERNAL_ARCHITECTURE:
        return create_external_extractor(len(model.weights["neck.mean"]), model.config.image_size)
    weights = select_prefix("backbone", model.weights)
    return restore_extractor(model.config, model.preprocessing, model.architecture, weights)


@torch.no_grad()
def initialize_bias_from_prevalence(head: Head, labels: Tensor) -> None:
    """Set the biases to the log-odds of the training findings [N, C], so that no step is spent on learning them."""
    positive_counts, negative_counts = ((labels == value).sum(dim=0) + 1 for value in (1, 0))
    scale = head.noise.temperature if isinstance(head, HeteroscedasticHead) else 1  # that head divides by τ
    head.classifier.bias.copy_(scale * (positive_counts / negative_counts).log())

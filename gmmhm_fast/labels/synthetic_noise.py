"""Synthetic label noise, for evaluating a method against known true labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gmmhm_fast.labels.task import infer_task
from gmmhm_fast.labels.validation import find_class, to_finite_float32, to_label_tensor
from gmmhm_fast.utils.validation import check_choice

NOISE_KINDS = ("symmetric", "uniform", "asymmetric", "instance")
# The standard deviation of the log-weight with which an image is selected for instance-dependent noise.
INSTANCE_SPREAD = 1.5
MAX_DENSE_ELEMENTS = 2**22  # of `NoisyLabels.matrix`, which is 2,048 classes
_INSTANCE_DIMENSIONS = 16  # of the random projection of the features
_PNEUMONIA_PREFIXES = ("bacteri", "vir")  # of ChestX-ray2017's two confusable classes, as nouns or adjectives


@dataclass(frozen=True)
class NoiseSpec:
    """The corruption that is applied to a random fraction `rate` of the labels.

    kind        classes [N]                                      findings [N, C]
    symmetric   replaced by a different class                    inverted
    uniform     resampled from all classes                       resampled from 0 and 1
    asymmetric  mapped by `class_map`, (source, target) names    a positive becomes negative
    instance    replaced by a class that depends on the image    inverted

    Instance-dependent noise is a random function of the features: within each class, or finding and value, similar
    images are about equally likely to be corrupted, and get the same wrong class.

    Asymmetric noise samples among the labels that it can change. Without `class_map` it swaps the bacterial and the
    viral class if both exist, and otherwise maps each class to the next.

    Example:
        >>> NoiseSpec.parse("asymmetric:20%:cat=dog")
        NoiseSpec(kind='asymmetric', rate=0.2, class_map=(('cat', 'dog'),))
    """

    kind: str
    rate: float
    class_map: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        check_choice("the kind of noise", self.kind, NOISE_KINDS)
        if not 0 <= self.rate <= 1:
            raise ValueError(f"the rate of noise must be from 0 to 1 (0.4 is 40%), not {self.rate:g}")
        if self.class_map and self.kind != "asymmetric":
            raise ValueError(f"only asymmetric noise takes a class map, not {self.kind} noise")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `symmetric:0.4`, `uniform:40%` or `asymmetric:0.2:cat=dog,dog=cat`."""
        try:
            kind, rate_text, *map_text = (field.strip() for field in text.split(":", 2))
            rate = float(rate_text[:-1]) / 100 if rate_text.endswith("%") else float(rate_text)
            pairs = [entry.split("=") for entry in "".join(map_text).split(",") if entry.strip()]
            class_map = tuple((source.strip(), target.strip()) for source, target in pairs)
        except ValueError:
            raise ValueError(
                f"noise must look like symmetric:0.4 or asymmetric:0.2:FROM=TO,FROM=TO, not {text!r}"
            ) from None
        return cls(kind.lower(), rate, class_map)


class NoisyLabels(NamedTuple):
    """The result of `add_noise`."""

    labels: Tensor  # int64 [N] or int8 [N, C]
    changed: Tensor  # bool, of the same shape
    share_changed: float  # fraction of the valid labels; below the rate for uniform and most asymmetric noise
    # Counts by [true, given] class, [C, C]; or by [finding, true, given] value, [C, 2, 2]. Above MAX_DENSE_ELEMENTS
    # it is a sparse COO tensor.
    matrix: Tensor

    def to_metrics(self) -> dict[str, Any]:
        """Return the `noise` entry of metrics.json. A sparse matrix is listed as rows of its indices and counts."""
        if not self.matrix.is_sparse:
            return {"share_changed": self.share_changed, "matrix": self.matrix.tolist()}
        entries = torch.cat([self.matrix.indices(), self.matrix.values()[None]]).T
        return {"share_changed": self.share_changed, "matrix": None, "matrix_entries": entries.tolist()}


def add_noise(
    labels: Tensor | ArrayLike,
    noise: NoiseSpec | str,
    classes: Sequence[str],
    seed: int,
    *,
    features: Tensor | ArrayLike | None = None,
) -> NoisyLabels:
    """Corrupt a copy of `labels`.

    Args:
        labels: Classes [N] or findings [N, C]. Negative labels are not changed.
        noise: A `NoiseSpec`, or a string for `NoiseSpec.parse`.
        classes: The C class or finding names.
        seed: Determines the result; torch's global generator is not used.
        features: [N, F], such as pixels. Only instance-dependent noise reads them.

    Returns:
        The corrupted labels and their statistics, on the CPU.

    Example:
        >>> add_noise([0, 1] * 5, "symmetric:0.2", ["cat", "dog"], seed=0).share_changed
        0.2
    """
    spec = NoiseSpec.parse(noise) if isinstance(noise, str) else noise
    labels, classes = to_label_tensor(labels).cpu(), [str(name) for name in classes]
    task, valid_mask = infer_task(labels), labels >= 0
    true_values = labels[valid_mask].long()
    value_count, required_count = task.count_label_values(len(classes)), task.count_classes(labels)
    if task.multilabel and required_count != len(classes):
        raise ValueError(f"labels has {required_count} findings, but there are {len(classes)} names")
    if task.multilabel and spec.class_map:
        raise ValueError("a class map needs one class per image; on findings, asymmetric noise drops positives")
    if value_count < 2:
        raise ValueError(f"label noise needs at least two classes, not {len(classes)}")
    if required_count > len(classes):
        raise ValueError(f"labels has the class {required_count - 1}, but there are {len(classes)} names")

    generator = torch.Generator().manual_seed(int(seed))
    if spec.kind == "asymmetric":
        value_map = torch.zeros(2, dtype=torch.int64) if task.multilabel else _resolve_class_map(spec, classes)
        replacements = value_map[true_values]
        candidates = (replacements != true_values).nonzero()[:, 0]
        candidates = candidates[torch.randperm(len(candidates), generator=generator)]
    elif spec.kind == "instance":
        offsets, candidates = _sample_instance_noise(labels, features, len(classes), generator)
        replacements = (true_values + offsets) % value_count
    else:
        offsets = torch.randint(int(spec.kind == "symmetric"), value_count, true_values.shape, generator=generator)
        replacements = (true_values + offsets) % value_count
        candidates = torch.randperm(len(true_values), generator=generator)
    selected = candidates[: round(spec.rate * len(candidates))]
    noisy_values = true_values.index_put((selected,), replacements[selected])

    noisy_labels = labels.masked_scatter(valid_mask, noisy_values.to(labels.dtype))
    matrix_shape = (*task.get_group_shape(len(classes)), value_count)
    matrix_indices = task.assign_groups(labels)[valid_mask] * value_count + noisy_values
    if math.prod(matrix_shape) <= MAX_DENSE_ELEMENTS:
        matrix = matrix_indices.bincount(minlength=math.prod(matrix_shape)).view(matrix_shape)
    else:
        matrix_indices, counts = matrix_indices.unique(return_counts=True)
        coordinates = torch.stack(torch.unravel_index(matrix_indices, matrix_shape))
        matrix = torch.sparse_coo_tensor(coordinates, counts, matrix_shape, check_invariants=True).coalesce()
    changed = noisy_labels != labels
    return NoisyLabels(noisy_labels, changed, int(changed.sum()) / max(len(true_values), 1), matrix)


def check_noise(labels: Tensor | ArrayLike, noise: str, classes: Sequence[str]) -> None:
    """Raise the ValueError that `add_noise` would raise for `noise`, without the images' features."""
    labels = to_label_tensor(labels)
    add_noise(labels, noise, classes, 0, features=torch.zeros(len(labels), 1))


def _sample_instance_noise(
    labels: Tensor, features: Tensor | ArrayLike | None, class_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return each valid label's offset to its wrong value, and the order in which the valid labels are corrupted."""
    if features is None:
        raise ValueError("instance noise needs features")
    task, valid_mask = infer_task(labels), labels >= 0
    features = to_finite_float32("features", features, [len(labels), "F"])
    projected = features @ torch.randn(features.shape[1], _INSTANCE_DIMENSIONS, generator=generator)
    rows, groups = valid_mask.nonzero()[:, 0], task.assign_groups(labels)[valid_mask].long()
    offsets, log_weights = torch.ones_like(rows), torch.zeros(len(rows))
    for members in groups.argsort(stable=True).split(groups.bincount().tolist()):
        if not len(members):
            continue
        # Column 0 weights the selection. Column k scores the value k above the true one, cyclically.
        directions = torch.randn(_INSTANCE_DIMENSIONS, task.count_label_values(class_count), generator=generator)
        scores = projected[rows[members]] @ directions
        variance, mean = torch.var_mean(scores, dim=0, correction=0)
        scores = (scores - mean) * variance.clamp_min(1e-12).rsqrt()
        log_weights[members], offsets[members] = INSTANCE_SPREAD * scores[:, 0], 1 + scores[:, 1:].argmax(dim=1)
    # Sorting by log-weight plus Gumbel noise samples without replacement.
    gumbel_noise = -torch.empty(len(rows)).exponential_(generator=generator).log()
    return offsets, (log_weights + gumbel_noise).argsort(descending=True, stable=True)


def _resolve_class_map(spec: NoiseSpec, classes: Sequence[str]) -> Tensor:
    """Return the index of each class's target class, [C]."""
    targets, find_index = torch.arange(len(classes)), partial(find_class, classes=classes, source="the class map")
    pairs = [(find_index(source), find_index(target)) for source, target in spec.class_map]
    if not pairs:
        matches = [
            [index for index, name in enumerate(classes) if name.lower().startswith(prefix)]
            for prefix in _PNEUMONIA_PREFIXES
        ]
        if any(len(indices) != 1 for indices in matches):
            return targets.roll(-1)
        (bacterial,), (viral,) = matches
        pairs = [(bacterial, viral), (viral, bacterial)]
    if len(dict(pairs)) != len(set(pairs)):
        raise ValueError("the class map maps one class to two different classes")
    for source, target in pairs:
        targets[source] = target
    return targets

"""From labels to calibrated logits by kernel ridge regression: the targets, the penalties and the calibration.

Squared error is robust to label noise, which shrinks the optimal prediction uniformly and has bounded influence per
label. For classes, no array has the shape [N, C] or [C, C] unless C is at most MAX_CANDIDATES.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmmhm_fast.labels.kernel_ridge import KernelMap, KernelRidge
from gmmhm_fast.labels.probe import MAX_ROTATED_CLASSES, compute_contrast_axes
from gmmhm_fast.utils.optimizers import minimize_objective

MAX_CANDIDATES = 32  # classes per row in `Predictions`
PENALTIES = 3.0 ** torch.arange(-3, 8)
MAX_SELECTION_ROWS, MAX_SELECTION_COLUMNS = 6_000, 32
MAX_CALIBRATION_ELEMENTS, MIN_CALIBRATION_ROWS = 2**18, 500
MIN_SPARSITY = 32  # classes per nonzero target, from which a sparse product is faster
REFERENCE_DROPOUT = 0.9  # of the model with which `capacity_gain` compares
GAIN_PSEUDO_COUNT = 300  # in perfectly predicted labels: it shrinks a ratio of two barely significant values to 0


class KernelPredictor(nn.Module):
    """Maps features [B, F] to logits [B, C]. It has buffers and no parameters."""

    weight: Tensor
    bias: Tensor

    def __init__(self, feature_count: int, landmark_count: int, class_count: int) -> None:
        super().__init__()
        self.kernel = KernelMap(feature_count, landmark_count)
        self.weight = nn.Buffer(torch.zeros(landmark_count, class_count))
        self.bias = nn.Buffer(torch.zeros(class_count))

    def forward(self, features: Tensor) -> Tensor:
        return self.kernel(features) @ self.weight + self.bias


class Predictions(NamedTuple):
    """Out-of-fold predictions for K classes per row.

    For findings, and for up to MAX_CANDIDATES classes, K = C and each row of `classes` is 0, 1, …, C − 1. Otherwise
    a row has its given class and the most probable other classes, K = MAX_CANDIDATES in all, in no fixed order.
    """

    classes: Tensor  # int64 [N, K]
    logits: Tensor  # [N, K]: log-probabilities, normalized over all C classes; for findings, log-odds


class Targets(NamedTuple):
    """Regression targets in the layout of `Predictions`."""

    classes: Tensor  # int64 [N, K]
    values: Tensor  # [N, K]; negative for an ignored label
    means: Tensor  # [C], over the valid labels
    multilabel: bool

    @classmethod
    def from_values(cls, classes: Tensor, values: Tensor, class_count: int, multilabel: bool = False) -> Self:
        if multilabel:
            means = values.clamp_min(0).sum(dim=0) / (values >= 0).sum(dim=0).clamp_min(1)
        else:
            row_mask = (values >= 0).all(dim=1)
            sums = classes[row_mask].flatten().bincount(values[row_mask].flatten().double(), minlength=class_count)
            means = sums / row_mask.sum().clamp_min(1)
        return cls(classes, values, means.float(), multilabel)

    @classmethod
    def from_labels(cls, labels: Tensor, class_count: int, multilabel: bool) -> Self:
        """`labels` are class indices [N], or values [N, C] in [0, 1]. A negative label is ignored."""
        if labels.dim() == 1:
            return cls.from_values(labels.long().clamp_min(0)[:, None], (labels[:, None] >= 0) * 2.0 - 1, class_count)
        return cls.from_values(torch.arange(class_count).expand_as(labels), labels, class_count, multilabel)

    @property
    def labeled_mask(self) -> Tensor:
        """bool [N]: the rows that have a valid label."""
        return (self.values >= 0).any(dim=1) if self.multilabel else (self.values >= 0).all(dim=1)

    def read_dense(self, rows: Tensor) -> Tensor:
        """Return the targets [B, C] of `rows`, with -1 for an ignored label."""
        values = self.values[rows].float()
        if self.multilabel:
            return values
        dense = torch.zeros(len(rows), len(self.means)).scatter_add_(1, self.classes[rows], values)
        return dense.masked_fill_((values < 0).any(dim=1, keepdim=True), -1)

    def read_centered(self, rows: Tensor) -> Tensor:
        """Return the targets [B, C] minus `means`, with 0 for an ignored label."""
        dense = self.read_dense(rows)
        return (dense - self.means).mul_(dense >= 0)


class RegressionFit(NamedTuple):
    predictor: KernelPredictor
    predictions: Predictions
    z_scores: Tensor  # [C]: the correlation of each class's predictions with the given labels, in standard errors


class KernelRegression:
    """Selects the penalties by the out-of-fold squared error on the `given` labels, and fits any targets with them.

    Up to MAX_ROTATED_CLASSES classes, each contrast between classes has its own penalty, since frequently confused
    classes need a larger one.

    Attributes:
        penalties: [A], by contrast, class or finding.
        capacity_gain: The relative gain in explained variance over the penalty that is equivalent to dropout of
            REFERENCE_DROPOUT on the features. It is large if the labels depend on features of low variance.
    """

    def __init__(self, ridge: KernelRidge, given: Targets) -> None:
        self.ridge, self.given, self._axes = ridge, given, None
        self._given_moments = moments = self._compute_moments(given)
        class_count = len(given.means)
        # Dropout at the rate p is the penalty N·p / (1 − p) on standardized features, whose inner product has the
        # coefficient 1 / (e·F) in the kernel.
        reference = int(ridge.labeled_mask.sum()) / (1 / REFERENCE_DROPOUT - 1) / (math.e * ridge.features.shape[1])
        if not given.multilabel and 2 <= class_count <= MAX_ROTATED_CLASSES:
            self._axes = projection = compute_contrast_axes(moments.T / (ridge.eigenvalues + reference) @ moments)
        elif class_count <= MAX_SELECTION_COLUMNS:
            projection = torch.eye(class_count)
        else:  # a random projection preserves squared errors in expectation
            projection = torch.randn(class_count, MAX_SELECTION_COLUMNS, generator=torch.Generator().manual_seed(0))
        products, squares, variances = self._cross_validate(projection, F.pad(PENALTIES, (0, 1), value=reference))
        errors = (squares - 2 * products)[:-1]
        indices = errors.sum(dim=1).argmin().expand(class_count) if self._axes is None else errors.argmin(dim=0)
        self.penalties = PENALTIES[indices]
        explained = products.sum(dim=1).clamp_min(0).square() / squares.sum(dim=1).clamp_min(1e-30)  # at the best scale
        baseline = explained[-1] + GAIN_PSEUDO_COUNT * variances.mean()
        self.capacity_gain = ((explained.max() - explained[-1]) / baseline.clamp_min(1e-30)).item()

    def fit_predictor(self, targets: Targets, penalty_factor: float) -> KernelPredictor:
        """Return the predictor of `fit_targets(targets, penalty_factor, targets)`, with less computation."""
        return self._start_fit(targets, penalty_factor, targets)[0]

    def fit_targets(self, targets: Targets, penalty_factor: float, calibration_targets: Targets) -> RegressionFit:
        """Regress on `targets` with `penalties * penalty_factor`, and calibrate the logits to `calibration_targets`."""
        predictor, scale, blocks = self._start_fit(targets, penalty_factor, calibration_targets)
        given, class_count = self.given, len(scale)
        is_dense = given.multilabel or class_count <= MAX_CANDIDATES
        logits = torch.empty(len(given.values), class_count if is_dense else MAX_CANDIDATES)
        classes = (
            torch.arange(class_count).expand_as(logits) if is_dense else torch.empty_like(logits, dtype=torch.int64)
        )
        sums = torch.zeros(2, class_count)
        for rows, scores in blocks:
            products = scores * given.read_centered(rows)
            sums += torch.stack([products.sum(dim=0), products.square().sum(dim=0)])
            block = torch.addcmul(predictor.bias, scale, scores)
            block = block if given.multilabel else block.log_softmax(dim=1)
            if not is_dense:
                given_classes = given.classes[rows].gather(1, given.values[rows].argmax(dim=1, keepdim=True))
                classes[rows] = block.scatter(1, given_classes, math.inf).topk(MAX_CANDIDATES).indices
                block = block.gather(1, classes[rows])
            logits[rows] = block
        return RegressionFit(predictor, Predictions(classes, logits), sums[0] / sums[1].sqrt().clamp_min(1e-30))

    def _compute_moments(self, targets: Targets) -> Tensor:
        if len(targets.means) >= MIN_SPARSITY * targets.classes.shape[1]:
            return self.ridge.compute_sparse_moments(targets.classes, targets.values, len(targets.means))
        return self.ridge.compute_moments(targets.read_centered)

    def _start_fit(
        self, targets: Targets, penalty_factor: float, calibration_targets: Targets
    ) -> tuple[KernelPredictor, Tensor, Iterator[tuple[Tensor, Tensor]]]:
        """Return the predictor, the calibration's scale [C], and a lazy iterator over rows and out-of-fold scores."""
        ridge, axes, class_count = self.ridge, self._axes, len(targets.means)
        penalties = self.penalties * penalty_factor

        def project(values: Tensor) -> Tensor:
            return values if axes is None else values @ axes

        def unproject(values: Tensor) -> Tensor:
            return values if axes is None else values @ axes.T

        moments = project(self._given_moments if targets is self.given else self._compute_moments(targets))
        projected = ridge.predict_out_of_fold(lambda rows: project(targets.read_centered(rows)), moments, penalties)
        blocks = ((rows, unproject(scores)) for rows, scores in projected)
        sample = _take_blocks(
            blocks, ridge.labeled_mask, max(MIN_CALIBRATION_ROWS, MAX_CALIBRATION_ELEMENTS // class_count)
        )
        rows, scores = map(torch.cat, zip(*sample, strict=True))
        scale, bias = _calibrate_scores(scores, calibration_targets, rows)
        predictor = KernelPredictor(ridge.features.shape[1], len(moments), class_count)
        predictor.kernel.load_state_dict(ridge.kernel.state_dict())
        predictor.weight, predictor.bias = unproject(ridge.compute_weights(moments, penalties)) * scale, bias
        return predictor, scale, itertools.chain(sample, blocks)

    def _cross_validate(self, projection: Tensor, penalties: Tensor) -> Tensor:
        """Return Σ score · target, Σ score² and mean target², [3, P, A], by penalty and column of `projection`."""

        def read_targets(rows: Tensor) -> Tensor:
            return (self.given.read_centered(rows) @ projection).repeat(1, len(penalties))

        ridge, moments = self.ridge, (self._given_moments @ projection).repeat(1, len(penalties))
        blocks = ridge.predict_out_of_fold(read_targets, moments, penalties.repeat_interleave(projection.shape[1]))
        sums, row_count = torch.zeros(3, moments.shape[1]), 0
        for rows, scores in _take_blocks(blocks, ridge.labeled_mask, MAX_SELECTION_ROWS):
            targets, mask = read_targets(rows), ridge.labeled_mask[rows]
            sums += torch.stack([scores * targets, scores.square(), targets.square()])[:, mask].sum(dim=1)
            row_count += int(mask.sum())
        sums[2] /= max(1, row_count)
        return sums.view(3, len(penalties), -1)


def _take_blocks(
    blocks: Iterator[tuple[Tensor, Tensor]], labeled_mask: Tensor, row_count: int
) -> list[tuple[Tensor, Tensor]]:
    """Consume `blocks` of rows and scores until they have `row_count` labeled rows together."""
    selected = []
    for rows, scores in blocks:
        selected.append((rows, scores))
        if (row_count := row_count - int(labeled_mask[rows].sum())) <= 0:
            break
    return selected


def _calibrate_scores(scores: Tensor, targets: Targets, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale [C] and the bias [C] that map the scores [B, C] of `rows` to logits, by maximum a posteriori."""
    dense_targets = targets.read_dense(rows)
    valid_mask, dense_targets = dense_targets >= 0, dense_targets.clamp_min(0)
    frequencies = targets.means.clamp(1e-6, 1 - 1e-6)
    base_bias = frequencies.logit() if targets.multilabel else frequencies.log()
    deviations = (frequencies * (1 - frequencies)).sqrt()
    base_scale = 1 / (deviations * (scores / deviations).square().mean().sqrt()).clamp_min(1e-10)
    scale, class_scales, biases = parameters = [
        torch.zeros(shape, requires_grad=True) for shape in ((), frequencies.shape, frequencies.shape)
    ]

    def compute_coefficients() -> tuple[Tensor, Tensor]:
        return base_scale * F.softplus(scale, beta=4) * (0.2 * class_scales).exp(), base_bias + biases

    def compute_objective() -> Tensor:
        slope, intercept = compute_coefficients()
        logits = torch.addcmul(intercept, slope, scores)
        if targets.multilabel:
            loss = F.binary_cross_entropy_with_logits(logits, dense_targets, valid_mask.float(), reduction="sum")
        else:
            loss = -(logits.log_softmax(dim=1) * dense_targets).sum()
        return (loss + (scale.square() / 25 + class_scales.square().sum() + biases.square().sum()) / 2) / len(scores)

    minimize_objective(compute_objective, parameters, max_iter=25, history_size=10)
    with torch.no_grad():
        return compute_coefficients()

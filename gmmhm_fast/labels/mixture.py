"""Two-component Gaussian mixtures that map losses to clean probabilities (Eq. 4 and 5), with or without guards."""

import math
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from gmmhm_fast import functional as GF
from gmmhm_fast.labels.task import infer_task

MAX_ITER, TOL, REG_COVAR = 10, 1e-2, 5e-4  # DivideMix's values, for losses scaled to [0, 1]
BIN_COUNT = 256  # of the histogram that initializes EM; the variance within a bin is far below REG_COVAR
MIN_RANGE = 1e-6  # a smaller range of losses is rounding error, which scaling would amplify
MIN_GROUP_SIZE = 10  # two losses for each of a mixture's five parameters
RARE_FRACTION = 0.25  # a group is rare below this fraction of the largest group's size
# Divided by √n: the minimum distance between the means, in log-odds. An untrained network's are up to 1 apart.
MIN_SEPARATION = 8


class MixtureFitStatus(StrEnum):
    """The outcome of one group's fit. With any status but SPLIT, its labels are clean, except for far outliers.

    `str(status)` is `status.description`, the sentence that a run stores.
    """

    # Part of the file format: a changed sentence makes stored runs unreadable.
    SPLIT = "split by the mixture"
    TOO_FEW = "too few losses"
    CONSTANT = "all losses are equal"
    MEANS_TOO_CLOSE = "the two components are too close for so few labels"
    RARE_UNIMODAL = "one Gaussian fits a rare label's losses as well as two"
    RARE_MAJORITY_FLAGGED = "most of a rare label would be flagged, and rarity alone raises its loss"

    @property
    def description(self) -> str:
        return self.value

    @classmethod
    def from_description(cls, description: str) -> "MixtureFitStatus":
        """Return the status for a sentence read from a stored run. An unknown sentence raises ValueError."""
        if description not in cls:
            raise ValueError(f"unknown mixture status {description!r}")
        return cls(description)


class MixtureFit(NamedTuple):
    """The mixtures of G groups, in the units of the fitted values, with the low-loss component first."""

    weights: Tensor  # [G, 2]
    means: Tensor  # [G, 2]
    variances: Tensor  # [G, 2]
    verdicts: list[MixtureFitStatus]  # [G]


def fit_single_mixture(losses: Tensor, backend: str) -> tuple[Tensor, MixtureFit]:
    """Fit one mixture to losses [N]. Return the unmodified posterior [N] of its clean component, and the fit."""
    mixtures = _ScaledMixtures(losses, torch.zeros_like(losses, dtype=torch.int64), 1, backend)
    return mixtures.build_result(mixtures.fit.clean_prob, mixtures.groups, mixtures.find_failures())


def compute_scores(losses: Tensor) -> Tensor:
    """Return the values for `fit_guarded_mixtures`: log-odds for losses [N]; multi-label losses [N, C] unchanged."""
    return losses if infer_task(losses).multilabel else compute_log_odds(losses)


def compute_log_odds(losses: Tensor) -> Tensor:
    """Return log((1 − p) / p) for cross-entropies −log p.

    Losses concentrate at 0, and a Gaussian fitted to the remainder covers only their far tail. Log-odds are
    differences of logits, whose two modes are approximately Gaussian. p is clamped to 0.999, since larger values
    would dominate the range.
    """
    losses = losses.clamp_min(1e-3)
    return losses + (-torch.expm1(-losses)).log()


def find_rare_groups(sizes: Tensor) -> Tensor:
    """Return the mask [G] of the groups whose size is below RARE_FRACTION of the largest."""
    return sizes < RARE_FRACTION * sizes.max()


def fit_guarded_mixtures(
    scores: Tensor, labels: Tensor, mask: Tensor, class_count: int, threshold: float, backend: str
) -> tuple[Tensor, MixtureFit]:
    """Apply the guarded rule to `scores[mask]`; `scores`, `labels` and `mask` are all [N] or all [N, C].

    Returns:
        The clean probabilities in that shape (1 outside `mask`), and one mixture for each of the task's label groups.
    """
    task, clean_prob = infer_task(labels), torch.ones_like(scores)
    fit_mixtures = _fit_group_mixtures if task.multilabel else _fit_class_mixtures
    groups, group_count = task.assign_groups(labels)[mask], task.count_groups(class_count)
    clean_prob[mask], fit = fit_mixtures(scores[mask], groups, group_count, threshold, backend)
    return clean_prob, fit


def _fit_class_mixtures(
    scores: Tensor, classes: Tensor, class_count: int, threshold: float, backend: str
) -> tuple[Tensor, MixtureFit]:
    """Fit log-odds [N] with one mixture for all common classes and one for each rare class; return them by class.

    A separate mixture for every class was less accurate at high noise rates.
    """
    if len(scores):  # log-odds have a long lower tail, which would widen a component: clamp the lowest 2%
        inlier_count = int((scores <= _compute_outlier_threshold(scores)).sum())
        scores = scores.clamp_min(scores.kthvalue(inlier_count // 50 + 1).values)
    sizes = classes.bincount(minlength=class_count)
    class_groups = torch.arange(class_count, device=classes.device).where(find_rare_groups(sizes), sizes.argmax())
    clean_prob, (weights, means, variances, statuses) = _fit_group_mixtures(
        scores, class_groups[classes], class_count, threshold, backend, MIN_SEPARATION
    )
    # At low noise rates EM bisects the mode of the correct labels, and the harder half would never be learned. A
    # wrong label is rarely predicted above chance, so a label with a probability above 1 / (C − 1), or 1/2, is clean.
    above_chance = scores < math.log(max(int(sizes.count_nonzero()) - 2, 1))
    statuses = [statuses[group] for group in class_groups.tolist()]
    fit = MixtureFit(weights[class_groups], means[class_groups], variances[class_groups], statuses)
    return clean_prob.masked_fill(above_chance, 1), fit


def _fit_group_mixtures(
    losses: Tensor, groups: Tensor, group_count: int, threshold: float, backend: str, min_separation: float = 0
) -> tuple[Tensor, MixtureFit]:
    """Fit one mixture per group. Within a group, the clean probability [N] is non-increasing in the loss."""
    inlier_mask = losses <= _compute_outlier_threshold(losses)
    mixtures = _ScaledMixtures(losses[inlier_mask], groups[inlier_mask], group_count, backend)
    scaled_losses = mixtures.scale_losses(losses, groups)
    clean_prob = _compute_monotone_posterior(scaled_losses, groups, mixtures.fit).to(losses.dtype)

    sizes = mixtures.sum_by_group(torch.ones_like(mixtures.values))
    majority_flagged = mixtures.sum_by_group(clean_prob[inlier_mask] < threshold) > sizes / 2
    separation = mixtures.fit.means.diff()[:, 0] * mixtures.range * sizes.sqrt()
    # Large groups are exempt from the RARE checks: at high noise rates their modes overlap, and flagging still helps.
    rare_mask = find_rare_groups(sizes)
    failures = mixtures.find_failures() | {
        MixtureFitStatus.TOO_FEW: sizes < MIN_GROUP_SIZE,
        MixtureFitStatus.RARE_UNIMODAL: rare_mask & ~_find_bimodal_groups(mixtures, sizes),
        MixtureFitStatus.RARE_MAJORITY_FLAGGED: rare_mask & majority_flagged,
        MixtureFitStatus.MEANS_TOO_CLOSE: separation < min_separation,
    }
    clean_prob, fit = mixtures.build_result(clean_prob, groups, failures)
    return clean_prob.masked_fill(~inlier_mask & (sizes >= MIN_GROUP_SIZE)[groups], 0), fit


class _ScaledMixtures:
    """Each group's losses, min-max scaled to [0, 1], and the mixtures fitted to them."""

    def __init__(self, losses: Tensor, groups: Tensor, group_count: int, backend: str) -> None:
        self.groups, self.group_count = groups, group_count
        zeros = losses.new_zeros(group_count)
        self.minimum = zeros.scatter_reduce(0, groups, losses, "amin", include_self=False)
        self.range = zeros.scatter_reduce(0, groups, losses, "amax", include_self=False) - self.minimum
        self.values = self.scale_losses(losses, groups)
        init = _compute_kmeans_init(self.values, groups, group_count)
        self.fit = GF.fit_loss_gmm(self.values, groups, group_count, MAX_ITER, TOL, REG_COVAR, init, backend)

    def scale_losses(self, losses: Tensor, groups: Tensor) -> Tensor:
        return (losses - self.minimum[groups]) / self.range.clamp_min(MIN_RANGE)[groups]

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Return the sum of values [N] over each group, float64 [G]."""
        return values.new_zeros(self.group_count, dtype=torch.float64).index_add_(0, self.groups, values.double())

    def find_failures(self) -> dict[MixtureFitStatus, Tensor]:
        """Return the masks [G] of the groups that EM could not fit."""
        return {
            MixtureFitStatus.TOO_FEW: self.fit.status == GF.GMMStatus.TOO_FEW,
            MixtureFitStatus.CONSTANT: self.range < MIN_RANGE,
        }

    def build_result(
        self, clean_prob: Tensor, groups: Tensor, failures: dict[MixtureFitStatus, Tensor]
    ) -> tuple[Tensor, MixtureFit]:
        """Set `clean_prob` to 1 in failed groups and unscale the mixtures. A group's status is its first failure."""
        failure_mask, reasons = torch.stack(list(failures.values()), dim=1), list(failures)
        statuses = [reasons[row.index(True)] if any(row) else MixtureFitStatus.SPLIT for row in failure_mask.tolist()]
        offset, scale = self.minimum[:, None], self.range[:, None]
        weights, means, variances = self.fit[:3]
        fit = MixtureFit(weights, offset + means * scale, variances * scale.square(), statuses)
        return clean_prob.masked_fill(failure_mask.any(dim=1)[groups], 1), fit


def _compute_kmeans_init(values: Tensor, groups: Tensor, group_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return EM's initial weights, means and variances [G, 2], from each group's optimal 2-means partition.

    scikit-learn also initializes with k-means, and with a tolerance as large as TOL the initialization affects the
    result. In one dimension the optimal cut maximizes Σ size · mean² over its two sides, so it needs no random seed.
    """
    bins = groups * BIN_COUNT + (values * BIN_COUNT).long().clamp_max(BIN_COUNT - 1)
    counts = bins.bincount(minlength=group_count * BIN_COUNT).view(group_count, BIN_COUNT)
    centers = (torch.arange(BIN_COUNT, dtype=torch.float64, device=values.device) + 0.5) / BIN_COUNT
    moments = torch.stack([counts * centers**power for power in range(3)]).cumsum(dim=2)
    sizes, sums, squares = torch.stack([moments, moments[..., -1:] - moments], dim=3)  # each [G, cut, side]
    sizes = sizes.clamp_min(1)
    best_cut = (sums.square() / sizes).sum(dim=2).argmax(dim=1)[:, None, None]
    sizes, sums, squares = (moment.take_along_dim(best_cut, dim=1)[:, 0] for moment in (sizes, sums, squares))
    means = sums / sizes
    return sizes / sizes.sum(dim=1, keepdim=True), means, squares / sizes - means.square() + REG_COVAR


def _compute_outlier_threshold(losses: Tensor) -> float:
    """Return the loss above which a value is excluded from the fit, where it would occupy a component alone.

    Ten times the 90th percentile includes the wrong labels if they are many, and the lower bound of 30 nats
    (a probability of 1e-13) includes them if they are few.
    """
    if not len(losses) or losses.max() <= 30:
        return math.inf
    return max(30, 10 * losses.kthvalue(max(1, 9 * len(losses) // 10)).values.abs().item())


def _compute_log_joint(x: Tensor, groups: Tensor, fit: GF.LossGMM) -> tuple[Tensor, Tensor]:
    """Return log(weight · density) + log √2π under the clean and the noisy component, each float64 [N]."""
    weights, means, variances = (parameter.double().T for parameter in fit[:3])
    log_peaks = weights.log() - variances.log() / 2
    clean, noisy = (log_peaks[k][groups] - (x - means[k][groups]).square() / (2 * variances[k])[groups] for k in (0, 1))
    return clean, noisy


def _compute_monotone_posterior(x: Tensor, groups: Tensor, fit: GF.LossGMM) -> Tensor:
    """Return the clean component's posterior [N], held constant where it would increase with `x`.

    Its log-odds is a parabola with its vertex at (μ₀σ₁² − μ₁σ₀²) / (σ₁² − σ₀²). The vertex is below both
    means if the clean component has the smaller variance, and above both if it has the larger.
    """
    (mean0, mean1), (var0, var1) = fit.means.double().T, fit.variances.double().T
    vertex = (mean0 * var1 - mean1 * var0) / (var1 - var0)
    minimum, maximum = vertex.where(var0 < var1, -math.inf), vertex.where(var0 > var1, math.inf)
    clean, noisy = _compute_log_joint(x.double().clamp(minimum[groups], maximum[groups]), groups, fit)
    return (clean - noisy).sigmoid()


def _find_bimodal_groups(mixtures: _ScaledMixtures, sizes: Tensor) -> Tensor:
    """Return the mask [G] of the groups where the Bayesian information criterion prefers two Gaussians to one."""
    x = mixtures.values.double()
    mixture_likelihood = mixtures.sum_by_group(torch.logaddexp(*_compute_log_joint(x, mixtures.groups, mixtures.fit)))
    variance = mixtures.sum_by_group(x.square()) / sizes - (mixtures.sum_by_group(x) / sizes).square()
    gaussian_likelihood = -sizes / 2 * ((variance + REG_COVAR).log() + variance / (variance + REG_COVAR))
    return mixture_likelihood - gaussian_likelihood > 3 / 2 * sizes.log()  # the mixture has three more parameters

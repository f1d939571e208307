"""A model of the true label and of label noise, fitted to a probe's out-of-fold predictions.

    P(true = c | image) = softmax(scales · probe + biases)_c        P(given = y | true = c) = transition_matrix[c, y]

Label noise is identifiable as an error floor: a fraction of the labels disagrees even with the probe's most
confident predictions.
"""

import math
from typing import ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.labels.mixture import RARE_FRACTION, find_rare_groups
from gmmhm_fast.labels.probe import ProbeResult, cross_validate_probe
from gmmhm_fast.labels.task import infer_task
from gmmhm_fast.utils.optimizers import minimize_objective

MIN_Z_SCORE = 3  # below it the probe is uninformative, and all labels are treated as correct
# Plus log C: the prior margin of the true class's logit. It matters only where the labels do not determine it.
PRIOR_MARGIN = 3.6
RARE_PSEUDO_COUNT = 5  # the prior treats a rare class as having this many verified labels
MAX_ASYMMETRY_IMAGES = 3_000  # maximum effective sample size for the asymmetry of false positives and false negatives
MAX_FIT_ELEMENTS = 2**22  # images × classes in a multi-class fit; a multi-label fit uses every image
MIN_ASYMMETRIC_GAIN = 8  # in nats, plus one per class
LOW_NOISE_RATE = 0.02
NOISE_FREE_LOG_ODDS = -20


class LabelPosterior(NamedTuple):
    """The factors of the posterior over the true class, [N, C]; or over a finding's absence and presence, [N, C, 2]."""

    log_prior: Tensor  # log P(true | image)
    log_likelihood: Tensor  # log P(given | true); 0 for an invalid label
    is_informative: bool  # whether the probe is better than chance
    classes: Tensor | None = None  # int64 [N, K]: the classes of the factors [N, K], if they omit improbable ones

    def compute_log_posterior(self) -> Tensor:
        return (self.log_prior + self.log_likelihood).log_softmax(dim=-1)


class NoiseModel(Protocol):
    MAX_ITER: ClassVar[int]
    parameters: list[Tensor]
    image_count: int

    def compute_loss(self) -> Tensor: ...


@torch.inference_mode(False)
def fit_label_posterior(
    features: Tensor, labels: Tensor, class_count: int, groups: Tensor | None = None, prefer_asymmetric: bool = False
) -> LabelPosterior:
    """Cross-validate the linear probe, fit the noise model to its predictions, and return the true labels' posterior.

    The noise rates between two classes are symmetric unless asymmetric rates fit far better: asymmetric rates are
    confounded with the biases, and their estimation error can shift a decision boundary more than label noise does.

    Args:
        features: float32 [N, F] on the CPU, from a network that was not trained on the labels.
        labels: Classes [N] or findings [N, C].
        class_count: C.
        groups: Integers [N]. Images with equal values are in the same fold.
        prefer_asymmetric: Also use asymmetric rates if the symmetric model's noise rate is below LOW_NOISE_RATE.
    """
    return fit_noise_model(cross_validate_probe(features, labels, class_count, groups), labels, prefer_asymmetric)


def fit_noise_model(probe: ProbeResult, labels: Tensor, prefer_asymmetric: bool = False) -> LabelPosterior:
    """The part of `fit_label_posterior` after the probe. For classes it has C × C parameters."""
    z_scores = probe.z_scores.clamp_min(0)
    probe = probe._replace(predictions=_normalize_rms(probe.predictions), z_scores=z_scores)
    is_informative = bool(z_scores.square().sum() > MIN_Z_SCORE**2 + len(z_scores) - 1)
    model = (_MultiLabelNoiseModel if infer_task(labels).multilabel else _MultiClassNoiseModel)(probe, labels)
    if is_informative:
        loss = minimize_loss(model)
        if isinstance(model, _MultiClassNoiseModel):
            asymmetric_model = _MultiClassNoiseModel(probe, labels, asymmetric=True)
            fits_better = loss - minimize_loss(asymmetric_model) > MIN_ASYMMETRIC_GAIN + len(probe.axes)
            if fits_better or (prefer_asymmetric and model.estimate_noise_rate() < LOW_NOISE_RATE):
                model = asymmetric_model
    with torch.no_grad():
        if not is_informative:
            model.rate.fill_(NOISE_FREE_LOG_ODDS / model.RATE_SCALE)
        return LabelPosterior(*model.compute_posterior_factors(), is_informative)


def _normalize_rms(values: Tensor) -> Tensor:
    return values / values.square().mean(dim=0).sqrt().clamp_min(1e-30)


def minimize_loss(model: NoiseModel) -> float:
    """Minimize the model's loss with L-BFGS, and return the final loss in nats."""
    minimize_objective(
        lambda: model.compute_loss() / model.image_count, model.parameters, max_iter=model.MAX_ITER, history_size=10
    )
    with torch.no_grad():
        return model.compute_loss().item()


class _MultiClassNoiseModel:
    """Each parameter's prior has its mode at 0. For a rare class, it favors false negatives over false positives."""

    MAX_ITER: ClassVar[int] = 40
    RATE_SCALE = 1

    def __init__(self, probe: ProbeResult, labels: Tensor, asymmetric: bool = False) -> None:
        class_count, axis_count = probe.axes.shape
        # Predictions along an axis with a low z-score are mostly noise, so they are shrunk.
        self.predictions = (probe.predictions * probe.z_scores / (probe.z_scores.square() + 1).sqrt()).T
        self.labels, self.asymmetric = labels, asymmetric
        rows = (labels >= 0).nonzero()[:, 0]
        counts = labels[rows].bincount(minlength=class_count)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        rows = rows[order[: max(MAX_FIT_ELEMENTS // class_count, 20 * class_count)]]
        self.fit_data, self.image_count = (self.predictions[:, rows].contiguous(), labels[rows]), len(rows)

        self.axes = probe.axes * (PRIOR_MARGIN + math.log(class_count)) / math.sqrt(class_count)
        self.rare_mask = find_rare_groups(counts) & (counts > 0)
        self.log_frequencies = ((counts + 1) / (counts + 1).sum()).log()[:, None]
        rarity = (self.log_frequencies.max() + math.log(RARE_FRACTION) - self.log_frequencies).clamp_min(0)
        self.prior_log_odds = (rarity - rarity.T) / 2 - rarity.maximum(rarity.T) / 2 - math.log(4 * class_count)
        shapes = (), (axis_count, 1), (class_count, 1), (class_count, 1), (), (class_count, class_count)
        self.parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
        self.scale, self.axis_scales, self.class_scales, self.biases, self.rate, self.pair_rates = self.parameters

    def compute_posterior_factors(self) -> tuple[Tensor, Tensor]:
        log_likelihood = self._compute_log_transition_matrix().T[self.labels.clamp_min(0)]
        return self._compute_log_prior(self.predictions).T.contiguous(), log_likelihood.mul_(self.labels[:, None] >= 0)

    def estimate_noise_rate(self) -> float:
        return 1 - (self.log_frequencies[:, 0] + self._compute_log_transition_matrix().diagonal()).exp().sum().item()

    def compute_loss(self) -> Tensor:
        """Return the negative log joint density of the labels and the parameters."""
        predictions, labels = self.fit_data
        prior = self._compute_log_prior(predictions).clamp_min(-50).exp()  # subnormal numbers are slow
        transition_matrix = self._compute_log_transition_matrix().exp()
        log_likelihood = ((prior * transition_matrix.index_select(1, labels)).sum(dim=0) + 1e-12).log().sum()
        joint = prior.mean(dim=1, keepdim=True) * transition_matrix + 1e-12
        rare_log_precision = (joint.diagonal() / joint.sum(dim=0)).log()[self.rare_mask].sum()
        scale_penalty = self.scale.square() + self.axis_scales.square().sum() + self.class_scales.square().sum()
        # The prior of the pair rates is heavy-tailed: most pairs have the common rate, and a few are far above it.
        rate_penalty = self.rate.square() / 20 + (self.pair_rates + self._get_tied_rates()).square().log1p().sum() / (
            2 if self.asymmetric else 4
        )
        penalty = 2 * scale_penalty + self.biases.square().sum() / 2 + rate_penalty
        return penalty - RARE_PSEUDO_COUNT * rare_log_precision - log_likelihood

    def _compute_log_prior(self, predictions: Tensor) -> Tensor:
        """Map predictions [A, N] to [C, N]. For small C, torch's softmax is faster over the first dimension."""
        weights = self.class_scales.exp() * self.axes * (self.scale + self.axis_scales.T).exp()
        biases = self.log_frequencies + self.biases
        if len(weights) == len(predictions):  # unrotated axes: `weights` is diagonal
            return torch.addcmul(biases, weights.diagonal()[:, None], predictions).log_softmax(dim=0)
        return torch.addmm(biases, weights, predictions).log_softmax(dim=0)

    def _get_tied_rates(self) -> Tensor:
        """Return the second term of each pair's rate; in the symmetric model, that of the opposite direction."""
        return self.pair_rates if self.asymmetric else self.pair_rates.T

    def _compute_log_transition_matrix(self) -> Tensor:
        """Return log P(given | true), indexed [true, given]. No entry exceeds the diagonal entry of its row."""
        log_odds = F.logsigmoid(self.prior_log_odds + self.rate + self.pair_rates + self._get_tied_rates())
        return log_odds.fill_diagonal_(0).log_softmax(dim=1)


class _MultiLabelNoiseModel:
    """Each parameter has a standard normal prior, and is either shared by all findings or specific to one.

    At some rate, a label is resampled from Bernoulli(prevalence). Rarity alone therefore makes no positive label
    suspect, and the prevalence is preserved. Only an accurate probe can identify an asymmetry in the resampling.
    """

    MAX_ITER: ClassVar[int] = 60
    RATE_SCALE = 0.25

    def __init__(self, probe: ProbeResult, labels: Tensor) -> None:
        self.predictions, self.positive_mask, self.valid_mask = probe.predictions, labels == 1, labels >= 0
        self.image_count = len(labels)
        # Findings are correlated, so each one's prediction is evidence for the others.
        self.common_factor = _normalize_rms(probe.predictions @ probe.z_scores)[:, None]
        self.prevalence = (self.positive_mask.sum(dim=0) + 1) / (self.valid_mask.sum(dim=0) + 2)
        self.parameters = [torch.zeros(shape, requires_grad=True) for shape in ((), (3,), (5, len(self.prevalence)))]
        self.rate, self.shared, self.per_finding = self.parameters

    def compute_posterior_factors(self) -> tuple[Tensor, Tensor]:
        logits, false_positive_rate, false_negative_rate = self._compute_logits_and_error_rates()
        rows = (false_positive_rate, 1 - false_positive_rate), (1 - false_negative_rate, false_negative_rate)
        log_likelihood = torch.stack([torch.where(self.positive_mask, *row) for row in rows], dim=2).log_()
        return F.logsigmoid(torch.stack([-logits, logits], dim=2)), log_likelihood.mul_(self.valid_mask[..., None])

    def compute_loss(self) -> Tensor:
        """Return the negative log joint density of the labels and the parameters."""
        logits, false_positive_rate, false_negative_rate = self._compute_logits_and_error_rates()
        slope = 1 - false_positive_rate - false_negative_rate
        positive_prob = torch.addcmul(false_positive_rate, slope, logits.sigmoid())
        given_prob = torch.where(self.positive_mask, positive_prob, 1 - positive_prob)
        log_likelihood = (given_prob + 1e-12).log().mul(self.valid_mask).sum()
        # With many images, the misspecification of the logistic curve would be fitted as an asymmetry.
        extra_weight = max(0, len(logits) / MAX_ASYMMETRY_IMAGES - 1)
        asymmetry_penalty = (self.shared[2].square() + self.per_finding[2].square().sum()) * extra_weight
        return (sum(parameter.square().sum() for parameter in self.parameters) + asymmetry_penalty) / 2 - log_likelihood

    def _compute_logits_and_error_rates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits [N, C] of the true findings, and the false positive and false negative rates [C]."""
        (scale, loading, asymmetry), (scales, loadings, asymmetries, rates, biases) = self.shared, self.per_finding
        logits = torch.addcmul(self.prevalence.logit() + 2 * biases, scale + 0.3 * scales, self.predictions)
        logits = logits.addcmul(loading + 0.3 * loadings, self.common_factor)
        rates, asymmetries = self.RATE_SCALE * self.rate + 0.3 * rates, 0.05 * (asymmetry + asymmetries)
        false_positive_rate = (rates + asymmetries).sigmoid() * self.prevalence
        return logits, false_positive_rate, (rates - asymmetries).sigmoid() * (1 - self.prevalence)

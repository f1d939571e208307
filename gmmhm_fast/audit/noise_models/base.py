"""`NoiseModel`, and its fit: the posterior mode, and the least and the most noise that the labels are consistent with.

A stratum is a set of labels with one overall noise rate: all classes, or all findings that have one given value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gmmhm_fast.utils.optimizers import minimize_objective

Z_95 = 1.96
MAX_FIT_ITERATIONS, MAX_BOUND_ITERATIONS = 50, 20
HISTORY_SIZE = 50  # of L-BFGS; with 10, the fit to few wrong labels does not converge
MIN_ROWS = 20
MAX_FIT_ELEMENTS = 2**19  # predictions in the fit, and in each block of the evaluation
# Weak features and heavy noise have similar likelihoods. The noise counts as identified if the predictions explain
# the first fraction of the true labels' variance even under the least plausible noise, or the second at the mode,
# which takes distinct clusters.
MIN_EXPLAINED_AT_BOUND, MIN_EXPLAINED_AT_MODE = 0.35, 0.5


class LabelTerms(NamedTuple):
    """A model's output. All are per label: [B] for classes, [B, C] for findings."""

    correct: Tensor  # the joint probability of the observation and a correct label
    wrong: Tensor  # the same for a wrong label
    impurity: Tensor  # the probability that two draws of the true value from the prediction differ


class NoiseFit(NamedTuple):
    """A fitted model's posterior. "Per label" is [N] for classes and [N, C] for findings."""

    log_odds: Tensor  # per label: that it is wrong
    low_probability: Tensor  # per label: that it is wrong, under the least plausible noise
    high_probability: Tensor  # the same under the most
    impurity: Tensor  # per label, as in `LabelTerms`
    is_identified: Tensor  # bool, [] for classes or [C] for findings; False is "cannot tell"
    alternatives: Tensor  # [N, A] or [N, C, 1]: the values that a wrong label may have, the most probable first
    alternative_weights: Tensor  # their probabilities if the label is wrong

    @property
    def is_mostly_identified(self) -> bool:
        """Whether the noise is identified for the classes, or for at least half of the findings."""
        return bool(self.is_identified.float().mean() >= 0.5)


class NoiseModel(ABC):
    """Each parameter's prior has its mode at 0. `rate` is the parameter that raises the noise of all labels."""

    parameters: list[Tensor]
    rate: Tensor

    def __init__(self, labels: Tensor, width: int) -> None:
        """`width` is the number of predictions per row."""
        self.labels, self.block_size = labels, max(MAX_FIT_ELEMENTS // width, 256)
        rows = (labels >= 0).view(len(labels), -1).any(dim=1).nonzero()[:, 0]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        self.fit_rows = rows[order[: self.block_size]]

    @abstractmethod
    def bind_rows(self, rows: Tensor) -> Callable[[], LabelTerms]:
        """Return a function that evaluates `rows` at the current parameters."""

    @abstractmethod
    def compute_penalty(self) -> Tensor:
        """Return the negative log prior density of the parameters."""

    @abstractmethod
    def compute_explained_variance(self) -> Tensor:
        """Return the fraction of the true labels' variance that the predictions explain, [] or [C]."""

    def rank_alternatives(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return `NoiseFit.alternatives` and their weights for `rows`. This default is for binary labels."""
        alternatives = (1 - self.labels[rows].clamp_min(0))[..., None]
        return alternatives, torch.ones(()).expand(alternatives.shape)

    def create_parameters(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        self.parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
        return self.parameters


def get_strata(labels: Tensor) -> list[Tensor]:
    """Return the mask of each stratum: all valid classes; or the positive findings, then the negative ones."""
    return [labels >= 0] if labels.dim() == 1 else [labels == 1, labels == 0]


def fit_noise_model(model: NoiseModel, is_informative: bool = True) -> NoiseFit:
    """Fit `model`, and then the bounds of a 95% profile interval on each stratum's noise rate.

    If `is_informative` is False, or below MIN_ROWS, the parameters stay at the prior's mode, and nothing is identified.
    """
    labels = model.labels[model.fit_rows]
    is_informative &= len(labels) >= MIN_ROWS
    evaluate_terms, valid_mask = model.bind_rows(model.fit_rows), labels >= 0
    weights = torch.stack([mask.flatten() / mask.sum() for mask in get_strata(labels) if mask.any()])

    def compute_loss() -> tuple[Tensor, Tensor]:
        """Return the negative log posterior and the log noise rates."""
        correct, wrong, _ = evaluate_terms()
        total = correct + wrong + 1e-20
        log_rates = (weights @ (wrong / total).flatten() + 1e-9).log()
        # The last term makes the prior flat in the rates. Without it, a rate that the labels do not determine is 0.
        return model.compute_penalty() - (total.log() * valid_mask).sum() - log_rates.sum(), log_rates

    if is_informative:
        _minimize(model, lambda: compute_loss()[0], MAX_FIT_ITERATIONS)
    mode = [parameter.detach().clone() for parameter in model.parameters]
    with torch.no_grad():
        (mode_loss, mode_log_rates), (log_odds, impurity) = compute_loss(), _evaluate_all_rows(model)
        is_clustered = model.compute_explained_variance() >= MIN_EXPLAINED_AT_MODE
        blocks = [model.rank_alternatives(rows) for rows in torch.arange(len(log_odds)).split(model.block_size)]
    alternatives, alternative_weights = map(torch.cat, zip(*blocks, strict=True))

    def fit_bound(direction: int) -> Tensor:
        """For a quadratic loss, (2 · excess / Z²)² − 4 · log|x − mode| is lowest Z standard errors from the mode."""

        def compute_objective() -> Tensor:
            loss, log_rates = compute_loss()
            distances = torch.nn.functional.softplus(direction * (log_rates - mode_log_rates), beta=200)
            excess = 2 * (loss - mode_loss).clamp_min(0) / (Z_95**2 * len(distances))
            return excess.square() - 4 * (distances + 1e-12).log().mean()

        with torch.no_grad():
            for parameter, value in zip(model.parameters, mode, strict=True):
                parameter.copy_(value)
            model.rate += 0.2 * direction
        if is_informative:
            _minimize(model, compute_objective, MAX_BOUND_ITERATIONS)
        return _evaluate_all_rows(model)[0].sigmoid_()

    high_probability, low_probability = fit_bound(1), fit_bound(-1)
    with torch.no_grad():
        is_identified = (is_clustered | (model.compute_explained_variance() >= MIN_EXPLAINED_AT_BOUND)) & is_informative
    return NoiseFit(
        log_odds, low_probability, high_probability, impurity, is_identified, alternatives, alternative_weights
    )


def compute_student_penalty(values: Tensor, degrees_of_freedom: float = 3) -> Tensor:
    """Return the negative log density of Student's t, whose heavy tails let a few values be far from 0."""
    return (degrees_of_freedom + 1) / 2 * (values.square() / degrees_of_freedom).log1p().sum()


@torch.no_grad()
def _evaluate_all_rows(model: NoiseModel) -> tuple[Tensor, Tensor]:
    """Return each label's error log-odds and impurity."""
    log_odds, impurities = torch.empty(model.labels.shape), torch.empty(model.labels.shape)
    for rows in torch.arange(len(log_odds)).split(model.block_size):
        correct, wrong, impurities[rows] = model.bind_rows(rows)()
        log_odds[rows] = (wrong + 1e-30).log() - (correct + 1e-30).log()
    return log_odds, impurities


@torch.enable_grad()
def _minimize(model: NoiseModel, compute_objective: Callable[[], Tensor], max_iterations: int) -> None:
    minimize_objective(
        compute_objective, model.parameters, max_iter=max_iterations, tolerance_change=1e-3, history_size=HISTORY_SIZE
    )

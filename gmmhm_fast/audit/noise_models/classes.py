"""Instance-dependent noise on classes, fitted to out-of-fold predictions of the given labels.

    P(true = t | image) ∝ frequency_t · exp(z_t)             z is a linear map of the predicted logits
    P(given = y | true = t, image) ∝ odds[t, y] + extra[t, y] · exp(ρ · (z_y − z_t))       and 1 for y = t

`odds` alone is a class-conditional transition matrix: a floor of errors under the most confident predictions. People
err more on ambiguous images, and towards the classes that an image resembles, which `extra` adds. Such errors alone
cannot be told from the predictions' own, so `extra` is a fitted multiple of `odds`, and bounded: without a floor,
there is no noise.

Tensors are [class, row], because torch's softmax is faster over the first dimension if there are few classes.
"""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.audit.noise_models.base import LabelTerms, NoiseModel, compute_student_penalty
from gmmhm_fast.labels.kernel_regression import Predictions
from gmmhm_fast.labels.mixture import RARE_FRACTION

DEPENDENCE = 0.35  # ρ
MAX_EXTRA_RATIO, MAX_EXTRA_ODDS = 30, 0.35
PRIOR_LOG_SCALE, LOG_SCALE_DEVIATION = 0.5, 0.7  # noise shrinks the logits of the given labels
PRIOR_LOG_ODDS, LOG_ODDS_DEVIATION = -2, 2  # of any error
BEST_CLASS_DISCOUNT = 0.15
MAX_ALTERNATIVES = 4
MIN_PAIR_COUNT = 3  # with many classes, the confusions that a pair needs for a parameter of its own

# The classes, the probabilities P(true | image), and the joint probabilities P(true, given | image); each [K, B].
type Joint = tuple[Tensor, Tensor, Tensor]


class _ClassModel(NoiseModel):
    def __init__(self, predictions: Predictions, labels: Tensor, class_count: int, *shapes: tuple[int, ...]) -> None:
        super().__init__(labels, predictions.logits.shape[1])
        self.predictions = predictions
        counts = labels[labels >= 0].bincount(minlength=class_count) + 0.5
        self.log_frequencies = (counts / counts.sum()).log()
        # Errors into a rare class are proportionally rare. Otherwise they would explain all of its labels.
        typical_count = counts.square().sum() / counts.sum()
        rarity = (counts / (RARE_FRACTION * typical_count)).log().clamp_max(0)
        self.prior_log_odds = PRIOR_LOG_ODDS - math.log(class_count - 1) + rarity
        self.scale, self.rate, self.extra_ratio, *self.own_parameters = self.create_parameters((), (), (), *shapes)

    @abstractmethod
    def bind_joint(self, rows: Tensor) -> Callable[[], Joint]:
        """Return a function that evaluates `rows` at the current parameters."""

    def bind_rows(self, rows: Tensor) -> Callable[[], LabelTerms]:
        compute_joint, labels = self.bind_joint(rows), self.labels[rows]

        def evaluate_terms() -> LabelTerms:
            classes, prior, joint = compute_joint()
            correct = joint * (classes == labels)
            return LabelTerms(correct.sum(dim=0), (joint - correct).sum(dim=0), 1 - prior.detach().square().sum(dim=0))

        return evaluate_terms

    def compute_penalty(self) -> Tensor:
        scale, rate = self.scale / LOG_SCALE_DEVIATION, self.rate / LOG_ODDS_DEVIATION
        return (scale.square() + rate.square() + self.extra_ratio.square()) / 2

    def compute_explained_variance(self) -> Tensor:
        """Return the fraction over all classes, discounted if not even the best class is well separated."""
        classes, prior, _ = self.bind_joint(self.fit_rows)()
        prior, indices = prior * (classes >= 0), classes.clamp_min(0).flatten()
        means, squares = (indices.bincount(values.flatten()) / prior.shape[1] for values in (prior, prior.square()))
        explained, total = squares - means.square(), (means * (1 - means)).clamp_min(1e-6)
        return (explained.sum() / total.sum()).minimum((explained / total).max() - BEST_CLASS_DISCOUNT)

    def rank_alternatives(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        classes, _, joint = self.bind_joint(rows)()
        joint = (joint + 1e-30) * ((classes != self.labels[rows]) & (classes >= 0))
        weights, indices = joint.topk(min(MAX_ALTERNATIVES, len(joint) - 1), dim=0)
        return classes.gather(0, indices).T, (weights / weights.sum(dim=0)).T

    def compute_scale(self) -> Tensor:
        return (PRIOR_LOG_SCALE + self.scale).exp()

    def compute_odds(self, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """Return `odds` and `extra` for log-odds that lack the common rate."""
        odds = (log_odds + self.rate).sigmoid()
        ratio = MAX_EXTRA_RATIO * (0.4 + 0.4 * self.extra_ratio).sin().square()  # smooth at both bounds
        # odds + extra stays below 1, or two classes could exchange their names.
        return odds, MAX_EXTRA_ODDS * (1 - odds) * (odds * (ratio / MAX_EXTRA_ODDS)).tanh()


class DenseClassModel(_ClassModel):
    """Every pair of classes has its own odds. Noise within a pair shrinks the logits along that pair's axis only."""

    def __init__(self, predictions: Predictions, labels: Tensor, class_count: int, *shapes: tuple[int, ...]) -> None:
        matrix, column = (class_count, class_count), (class_count, 1)
        super().__init__(predictions, labels, class_count, matrix, matrix, column, column, *shapes)
        logits = predictions.logits - self.log_frequencies
        self.logits, self.identity = logits - logits.mean(dim=1, keepdim=True), torch.eye(class_count)

    def bind_joint(self, rows: Tensor) -> Callable[[], Joint]:
        logits, (classes, given) = self.logits[rows].T.contiguous(), self.encode_rows(rows)

        def compute_joint() -> Joint:
            prior, resemblance = self.compute_prior(logits)
            return classes, prior, prior * self.average_over_labels(given, resemblance, *self.compute_pair_odds())

        return compute_joint

    def encode_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes [C, B] of `Joint`, and the one-hot labels [C, B]."""
        classes = torch.arange(len(self.identity))[:, None].expand(-1, len(rows))
        return classes, (classes == self.labels[rows].clamp_min(0)).float()

    def compute_pair_odds(self) -> tuple[Tensor, Tensor]:
        """Return `odds` and `extra`, each [true, given] with a diagonal of 0."""
        pair_rates, _, class_rates, *_ = self.own_parameters
        odds, extra = self.compute_odds(self.prior_log_odds + 1.5 * pair_rates + 0.5 * pair_rates.T + 0.3 * class_rates)
        return odds * (1 - self.identity), extra * (1 - self.identity)

    def compute_prior(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return P(true | image), and the resemblance softmax(ρ · z), each [C, B]."""
        _, mixing, _, biases, *_ = self.own_parameters
        root = self.identity + 0.12 * (mixing + mixing.T)
        z = (self.compute_scale() * root @ root) @ logits
        return compute_softmax(z + (self.log_frequencies[:, None] + biases)), compute_softmax(DEPENDENCE * z)

    def average_over_labels(self, values: Tensor, resemblance: Tensor, odds: Tensor, extra: Tensor) -> Tensor:
        """Return Σ_y P(given = y | true, image) · values[y] for each true class. Both are [..., C, B]."""
        weights = torch.addcmul(extra @ (values * resemblance), (odds + self.identity) @ values, resemblance)
        return weights / torch.addcmul(extra @ resemblance, 1 + odds.sum(dim=1, keepdim=True), resemblance)

    def compute_penalty(self) -> Tensor:
        pair_rates, *others = self.own_parameters
        symmetric = (pair_rates + pair_rates.T) / 2
        pair_penalty = compute_student_penalty(symmetric) / 2 + compute_student_penalty(pair_rates - symmetric) / 2
        return super().compute_penalty() + pair_penalty + sum(values.square().sum() for values in others) / 2


class SparseClassModel(_ClassModel):
    """Each row has its K candidate classes, and one entry, with the class −1, for the mean of all other classes.

    Only the frequent confusions of a row's predicted class have odds of their own, so nothing has the shape [C, C].
    """

    def __init__(self, predictions: Predictions, labels: Tensor, class_count: int) -> None:
        self.predicted = predictions.classes.gather(1, predictions.logits.argmax(dim=1, keepdim=True))[:, 0]
        keys = (self.predicted * class_count + labels)[(labels >= 0) & (labels != self.predicted)]
        keys, counts = keys.unique(return_counts=True)
        chance_count = counts.sum() / class_count**2
        is_frequent = counts >= MIN_PAIR_COUNT + chance_count + 3 * chance_count.sqrt()
        self.pair_keys = F.pad(keys[is_frequent], (0, 1), value=class_count**2)
        super().__init__(predictions, labels, class_count, (len(self.pair_keys),))

    def bind_joint(self, rows: Tensor) -> Callable[[], Joint]:
        candidates, logits = (values[rows].T for values in self.predictions)
        class_count, log_frequencies = len(self.log_frequencies), self.log_frequencies[candidates]
        other_logit, other_frequency = (
            (1 - values.exp().sum(dim=0, keepdim=True)).clamp_min(1e-7).log() for values in (logits, log_frequencies)
        )
        other_count = class_count - len(candidates)
        # The given class is a candidate whatever its rank, so the second lowest bounds the other classes.
        other_logit = other_logit.minimum(logits.kthvalue(2, dim=0).values + math.log(other_count))
        log_frequencies = torch.cat([log_frequencies, other_frequency])
        logits = torch.cat([logits, other_logit]) - log_frequencies
        classes = F.pad(candidates, (0, 0, 0, 1), value=-1)
        multiplicity = torch.where(classes < 0, other_count, 1)
        is_given, is_predicted = classes == self.labels[rows].clamp_min(0), classes == self.predicted[rows]
        keys = self.predicted[rows] * class_count + classes
        pair_indices = torch.searchsorted(self.pair_keys, keys.contiguous())
        has_pair = (self.pair_keys[pair_indices] == keys) & (classes >= 0)
        log_odds = torch.cat([self.prior_log_odds, self.prior_log_odds.mean()[None]])[classes]

        def compute_joint() -> Joint:
            z = self.compute_scale() * logits
            prior, resemblance = compute_softmax(z + log_frequencies), compute_softmax(DEPENDENCE * z)

            def compute_likelihood(log_odds: Tensor) -> Tensor:
                """Return P(given | true, image) [K, B], if each true class had the `log_odds` [K, B]."""
                odds, extra = self.compute_odds(log_odds)
                extra = extra * resemblance
                weights = (odds * is_given).sum(dim=0) * resemblance + (extra * is_given).sum(dim=0)
                other_odds, other_extra = ((values * multiplicity).sum(dim=0) - values for values in (odds, extra))
                return resemblance.where(is_given, weights) / ((1 + other_odds) * resemblance + other_extra)

            paired = compute_likelihood(log_odds + 2 * self.own_parameters[0][pair_indices] * has_pair)
            return classes, prior, prior * paired.where(is_predicted, compute_likelihood(log_odds))

        return compute_joint

    def compute_penalty(self) -> Tensor:
        return super().compute_penalty() + compute_student_penalty(self.own_parameters[0])


def compute_softmax(logits: Tensor) -> Tensor:
    """The floor avoids subnormal numbers, which are slow."""
    return logits.log_softmax(dim=0).clamp_min(-30).exp()

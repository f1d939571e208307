"""Missed and false findings, fitted to predictions of the given labels.

    P(present | image) = sigmoid(scale · bend(predicted logit) + bias + context)
    P(given = 0 | present) = miss rate          P(given = 1 | absent) = false rate · prevalence

Misses appear as a ceiling on the fraction of positives among the most confident predictions, and false findings as
a floor among the least. Each parameter is the sum of a shared part and a finding's own. `bend` lowers the slope
below the prevalence: a finding varies in severity, and its mildest cases would otherwise be fitted as that floor.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gmmhm_fast.audit.noise_models.base import (
    LabelTerms,
    NoiseFit,
    NoiseModel,
    compute_student_penalty,
    fit_noise_model,
)
from gmmhm_fast.audit.noise_models.classes import LOG_ODDS_DEVIATION, PRIOR_LOG_ODDS

MAX_MISS_RATE, MAX_FALSE_RATE = 0.8, 0.8
PRIOR_LOG_SCALE = 0.3
PRIOR_BEND, MAX_BEND = -1, 0.9


def fit_finding_model(logits: Tensor, labels: Tensor, is_informative: bool = True) -> NoiseFit:
    """A true finding that the features do not show looks exactly like a false one, so the lower bound has none."""
    fit = fit_noise_model(FindingModel(logits, labels), is_informative)
    return fit._replace(low_probability=fit.low_probability.masked_fill_(labels == 1, 0))


class FindingModel(NoiseModel):
    """`logits` [N, C] are log-odds of the findings `labels` [N, C]."""

    def __init__(self, logits: Tensor, labels: Tensor) -> None:
        super().__init__(labels, labels.shape[1])
        self.logits = logits
        self.prevalence = ((labels == 1).sum(dim=0) + 1) / ((labels >= 0).sum(dim=0) + 2)
        self.rate, self.shared, self.own = self.create_parameters((2,), (5,), (6, labels.shape[1]))

    def bind_rows(self, rows: Tensor) -> Callable[[], LabelTerms]:
        compute_logits, is_positive = self._bind_logits(rows), self.labels[rows] == 1

        def evaluate_terms() -> LabelTerms:
            logits = compute_logits()
            present, absent = logits.sigmoid(), (-logits).sigmoid()
            miss_rate, false_rate = (PRIOR_LOG_ODDS + self.rate[:, None] + 0.4 * self.own[4:]).sigmoid()
            missed, false = (
                present * (MAX_MISS_RATE * miss_rate),
                absent * (MAX_FALSE_RATE * false_rate * self.prevalence),
            )
            correct = torch.where(is_positive, present - missed, absent - false)
            return LabelTerms(correct, false.where(is_positive, missed), (2 * present * absent).detach())

        return evaluate_terms

    def compute_penalty(self) -> Tensor:
        penalty = (self.rate / LOG_ODDS_DEVIATION).square().sum() + self.shared.square().sum()
        return (penalty + self.own[:4].square().sum()) / 2 + compute_student_penalty(self.own[4:])

    def compute_explained_variance(self) -> Tensor:
        variance, mean = torch.var_mean(self._bind_logits(self.fit_rows)().sigmoid(), dim=0, correction=0)
        return variance / (mean * (1 - mean)).clamp_min(1e-12)

    def _bind_logits(self, rows: Tensor) -> Callable[[], Tensor]:
        logits, labels, base = self.logits[rows], self.labels[rows], self.prevalence.logit()
        # Findings are correlated, so the other findings' labels and predictions are evidence for each one.
        residuals, deviations = (labels - logits.sigmoid()) * (labels >= 0), logits.sigmoid() - self.prevalence
        context = [values.sum(dim=1, keepdim=True) - values for values in (residuals, deviations)]
        logits = logits - base
        deficits = torch.nn.functional.softplus(-logits, beta=2)

        def compute_logits() -> Tensor:
            scale, bias, label_weight, prediction_weight = 0.5 * self.shared[:4, None] + 0.2 * self.own[:4]
            bent_logits = logits + (PRIOR_BEND + self.shared[4]).sigmoid() * MAX_BEND * deficits
            values = torch.addcmul(base + 3 * bias, (PRIOR_LOG_SCALE + scale).exp(), bent_logits)
            return values.addcmul(label_weight, context[0]).addcmul(prediction_weight, context[1]).clamp(-30, 30)

        return compute_logits

"""The class noise model, with the labels and predictions of a group's other images, such as a patient's, as evidence.

    true class  →  the group's label  →  given label

A fitted fraction of the noise is in the first step, which a whole group shares. Only the second step's errors are
revealed by the other labels. Another fitted fraction, the coherence, is that of images that have their group's label.

A label that all of its group repeats is certain given the others, whatever the features show. The likelihood is
therefore the geometric mean of a label's probabilities with and without the other labels.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.audit.noise_models.classes import DenseClassModel, Joint, compute_softmax
from gmmhm_fast.labels.kernel_regression import Predictions

MIN_GROUPED_FRACTION, MIN_Z_SCORE = 0.05, 4
PRIOR_COHERENCE, PRIOR_SHARED_FRACTION = 2, -2  # log-odds
MEAN_RESEMBLANCE = 0.4  # the factor of `extra` for an image whose predictions are not read


def has_group_evidence(labels: Tensor, groups: Tensor, class_count: int) -> bool:
    """Return whether enough labels share a group, and agree within it more often than by chance."""
    valid_labels = labels[labels >= 0]
    one_hot = F.one_hot(valid_labels, class_count).float()
    votes = _sum_other_rows(one_hot, groups[labels >= 0])
    has_votes = votes.any(dim=1)
    agreement = ((votes * one_hot).sum(dim=1) / votes.sum(dim=1))[has_votes]
    excess = agreement - one_hot.mean(dim=0)[valid_labels[has_votes]]
    return bool(has_votes.float().mean() >= MIN_GROUPED_FRACTION and excess.sum() > MIN_Z_SCORE * excess.norm())


class GroupedClassModel(DenseClassModel):
    """`groups` are integers [N]. No prediction may depend on a label of its own group."""

    def __init__(self, predictions: Predictions, labels: Tensor, class_count: int, groups: Tensor) -> None:
        super().__init__(predictions, labels, class_count, (4,))
        self.votes = _sum_other_rows((labels[:, None] == torch.arange(class_count)).float(), groups)
        other_counts = _sum_other_rows(torch.ones(len(labels), 1), groups)
        self.other_logits = _sum_other_rows(self.logits, groups) / (other_counts + 1)
        self.other_fractions = other_counts / (other_counts + 1)

    def bind_joint(self, rows: Tensor) -> Callable[[], Joint]:
        classes, given = self.encode_rows(rows)
        own_logits, other_logits, other_fractions, votes = (
            values[rows].T.contiguous() for values in (self.logits, self.other_logits, self.other_fractions, self.votes)
        )

        def compute_joint() -> Joint:
            coherence, shared_fraction, other_weight, own_discount = self.own_parameters[-1]
            coherence = (PRIOR_COHERENCE + 2 * coherence).sigmoid()
            shared_fraction = (PRIOR_SHARED_FRACTION + 2 * shared_fraction).sigmoid()
            logits = own_logits * (1 - own_discount * other_fractions) + other_weight * other_logits
            (prior, resemblance), pair_odds = self.compute_prior(logits), torch.stack(self.compute_pair_odds())
            odds, extra = (1 - shared_fraction) * pair_odds
            likelihood = self.average_over_labels(given, resemblance, odds, extra)
            # The likelihood ratio of the other labels, by the group's label.
            transition_matrix = F.normalize(self.identity + odds + MEAN_RESEMBLANCE * extra, p=1)
            evidence = compute_softmax((transition_matrix + 1e-12).log() @ votes)
            evidence = coherence * evidence / (self.log_frequencies.exp() @ evidence) + (1 - coherence)
            values = torch.stack([likelihood, evidence, likelihood * evidence])
            terms = prior * self.average_over_labels(values, resemblance, *(shared_fraction * pair_odds))
            single_total, prior_total, joint_total = terms.sum(dim=1) + 1e-20
            return classes, terms[1] / prior_total, terms[2] * (single_total / (prior_total * joint_total)).sqrt()

        return compute_joint


def _sum_other_rows(values: Tensor, groups: Tensor) -> Tensor:
    """Return the sum of `values` [N, K] over the other rows of each row's group."""
    distinct_groups, indices = groups.unique(return_inverse=True)
    return torch.zeros(len(distinct_groups), values.shape[1]).index_add_(0, indices, values)[indices] - values

"""The log-odds that a label is wrong, under a noise model of a user's own out-of-sample probabilities."""

import torch
from torch import Tensor

from gmmhm_fast.audit.signals.base import AuditInputs, AuditSignal, SignalScores
from gmmhm_fast.audit.signals.predictions import fit_predictions, select_candidates

MIN_PROBABILITY = 1e-6  # a forest or a rounded table has exact zeros
INVERSE_TEMPERATURES = torch.logspace(-4, 2, 25, base=2)
BLOCK_ELEMENTS = 2**19


def compute_probability_scores(inputs: AuditInputs) -> SignalScores:
    """The noise model expects logits that are calibrated to the given labels, so a temperature is fitted first."""
    probabilities, labels, task = inputs.probabilities, inputs.labels, inputs.task
    assert probabilities is not None
    block_size = max(1, BLOCK_ELEMENTS // probabilities.shape[1])
    valid_mask = (labels >= 0).view(len(labels), -1)
    counts = (labels == 1).sum(dim=0) if task.multilabel else labels[labels >= 0].bincount(minlength=inputs.class_count)

    def compute_logits(values: Tensor) -> Tensor:
        values = values.float()
        return values.logit(MIN_PROBABILITY) if task.multilabel else values.clamp_min(MIN_PROBABILITY).log()

    base = compute_logits((counts + 0.5) / (valid_mask.sum(dim=0) + 1))
    rows = valid_mask.any(dim=1).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: max(block_size, 500)]]
    sample = compute_logits(probabilities[rows])
    losses = [task.compute_label_losses(base.lerp(sample, scale), labels[rows]).sum() for scale in INVERSE_TEMPERATURES]
    scale = INVERSE_TEMPERATURES[torch.stack(losses).argmin()]
    blocks = (base.lerp(compute_logits(block), scale) for block in probabilities.split(block_size))
    return SignalScores.from_fit(fit_predictions(inputs, select_candidates(blocks, labels)))


SIGNAL = AuditSignal("probabilities", ("probabilities",), compute_probability_scores, ranks_labels=True)

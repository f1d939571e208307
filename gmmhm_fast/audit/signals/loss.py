"""The log-odds that a label is wrong, under a noise model of its training losses."""

import torch

from gmmhm_fast.audit.noise_models.base import fit_noise_model
from gmmhm_fast.audit.noise_models.findings import fit_finding_model
from gmmhm_fast.audit.noise_models.losses import LossModel
from gmmhm_fast.audit.signals.base import AuditInputs, AuditSignal, SignalScores
from gmmhm_fast.audit.signals.predictions import summarize_network
from gmmhm_fast.labels.mixture import compute_log_odds

MAX_MARGIN = 15
# Added to the fitted log-odds, for the estimate and for its bounds. A network partly learns wrong labels, above all
# on ambiguous images, so the fit to its losses finds only about half of people's errors.
LOG_ODDS_SHIFT, LOW_SHIFT, HIGH_SHIFT = 1, -2, 3


def compute_loss_scores(inputs: AuditInputs) -> SignalScores:
    assert inputs.losses is not None
    labels, class_count = inputs.labels, inputs.class_count
    losses = inputs.losses if inputs.losses.dim() > labels.dim() else inputs.losses[None]
    margins = -compute_log_odds(losses).mean(dim=0).clamp_max(MAX_MARGIN)
    if inputs.task.multilabel:
        fit = fit_finding_model(margins * (2 * labels - 1), labels)
    else:
        fit = fit_noise_model(LossModel(margins, labels, class_count))
        if class_count > 2:  # the losses do not show which class is right
            network = summarize_network(inputs)
            alternatives = (labels if network is None else network.alternative).clamp_min(0)[:, None]
            weights = torch.full(alternatives.shape, float(network is not None))
            fit = fit._replace(alternatives=alternatives, alternative_weights=weights)
    low_probability = fit.low_probability.minimum((fit.log_odds + LOW_SHIFT).sigmoid())
    high_probability = fit.high_probability.maximum((fit.log_odds + HIGH_SHIFT).sigmoid())
    fit = fit._replace(low_probability=low_probability, high_probability=high_probability)
    return SignalScores.from_fit(fit._replace(log_odds=fit.log_odds + LOG_ODDS_SHIFT))


SIGNAL = AuditSignal("loss", ("losses",), compute_loss_scores, ranks_labels=True)

"""The public ops. Each has a reference implementation of the same name in `gmmhm_fast.reference`."""

from gmmhm_fast.functional.gmm import fit_loss_gmm
from gmmhm_fast.functional.joint import mc_joint_binary_cross_entropy, mc_joint_cross_entropy
from gmmhm_fast.functional.monte_carlo import (
    mc_binary_cross_entropy,
    mc_cross_entropy,
    mc_log_softmax,
    mc_sigmoid_logits,
)
from gmmhm_fast.functional.variance import mc_sigmoid_variance, mc_softmax_variance
from gmmhm_fast.reference.gmm import GMMStatus, LossGMM

__all__ = [
    "GMMStatus",
    "LossGMM",
    "fit_loss_gmm",
    "mc_binary_cross_entropy",
    "mc_cross_entropy",
    "mc_joint_binary_cross_entropy",
    "mc_joint_cross_entropy",
    "mc_log_softmax",
    "mc_sigmoid_logits",
    "mc_sigmoid_variance",
    "mc_softmax_variance",
]

"""The eager PyTorch specification of every op. It draws the same noise as the kernels and depends only on torch."""

from gmmhm_fast.reference.gmm import GMMStatus, LossGMM, fit_loss_gmm
from gmmhm_fast.reference.monte_carlo import (
    mc_binary_cross_entropy,
    mc_cross_entropy,
    mc_joint_binary_cross_entropy,
    mc_joint_cross_entropy,
    mc_log_softmax,
    mc_sigmoid_logits,
    mc_sigmoid_variance,
    mc_softmax_variance,
    sample_logits,
)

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
    "sample_logits",
]

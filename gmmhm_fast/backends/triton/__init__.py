"""The GPU backend of the Monte Carlo ops. docs/gpu-kernels.md explains the design."""

from gmmhm_fast.backends.triton.joint import joint_binary_cross_entropy, joint_cross_entropy
from gmmhm_fast.backends.triton.monte_carlo import (
    apply_jacobian,
    binary_cross_entropy,
    cross_entropy,
    log_softmax,
    log_softmax_backward,
    sigmoid_logits,
    sigmoid_variance,
    softmax_variance,
)
from gmmhm_fast.backends.triton.quadrature import quadrature_binary_cross_entropy, quadrature_logits

__all__ = [
    "apply_jacobian",
    "binary_cross_entropy",
    "cross_entropy",
    "joint_binary_cross_entropy",
    "joint_cross_entropy",
    "log_softmax",
    "log_softmax_backward",
    "quadrature_binary_cross_entropy",
    "quadrature_logits",
    "sigmoid_logits",
    "sigmoid_variance",
    "softmax_variance",
]

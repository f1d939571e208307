"""The mean sigmoid as a one-dimensional integral. docs/quadrature.md derives the rule.

A logistic variable is a normal one whose deviation λ is itself random, so σ(x) = E Φ(x / λ), and for a normal
x of mean m and variance v

    E σ(x) = E Φ(m / √(v + λ²))

which is smooth in λ for every m and v, 0 included.
"""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr


def _compute_density(scale: float) -> float:
    """The unnormalized density of log λ at λ = `scale`. λ / 2 has Kolmogorov's distribution."""
    return sum((-1) ** (n + 1) * (n * scale) ** 2 * math.exp(-((n * scale) ** 2) / 2) for n in range(1, 40))


# The trapezoid rule in log λ, with an error below 1e-11.
SCALES = tuple(0.45 * math.exp(0.15 * node) for node in range(20))
_DENSITY_SUM = sum(map(_compute_density, SCALES))
LOG_WEIGHTS = tuple(math.log(_compute_density(scale) / _DENSITY_SUM) for scale in SCALES)


def quadrature_logits(loc: Tensor, diag: Tensor, factors: Tensor, temperature: float | Tensor) -> Tensor:
    """The logit of E σ(u / τ), [B, C]. In float64, which the gradient of log Φ needs in the tails."""
    if loc.is_mps:  # which has no float64
        cpu_inputs = (torch.as_tensor(value).cpu() for value in (loc, diag, factors, temperature))
        return quadrature_logits(*cpu_inputs).to(loc.device)
    tau = temperature.double().reshape(()) if isinstance(temperature, Tensor) else temperature
    variance = (diag.double().square() + factors.double().square().sum(2)) / tau**2
    sign = torch.where(loc > 0, -1, 1)  # the logit is odd in m, and the smaller probability is the accurate one
    mean = sign * loc.double() / tau

    # In the far tail, σ(x) = eˣ σ(−x) gives E σ(x) = exp(m + v/2) · E σ(x′), for x′ of mean −m − v.
    is_far_tail = mean < -variance / 2
    log_factor = torch.where(is_far_tail, mean + variance / 2, 0)
    mean = torch.where(is_far_tail, -mean - variance, mean)

    z_scores = mean[..., None] / (variance[..., None] + mean.new_tensor(SCALES).square()).sqrt()
    log_p = log_factor + (mean.new_tensor(LOG_WEIGHTS) + log_ndtr(z_scores)).logsumexp(2)
    return (sign * (log_p - torch.log1p(-log_p.exp()))).to(loc.dtype)

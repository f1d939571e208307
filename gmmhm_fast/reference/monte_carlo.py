"""The Monte Carlo ops as the paper writes them, with every sample in memory."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast.reference.losses import (
    binary_cross_entropy,
    compute_class_masses,
    cross_entropy,
    joint_binary_cross_entropy,
    mask_ignored_labels,
    reduce_joint_likelihoods,
)
from gmmhm_fast.reference.noise import DISTRIBUTIONS, draw_mc_noise, draw_sobol_noise, make_seed_tensor
from gmmhm_fast.reference.quadrature import quadrature_logits
from gmmhm_fast.utils.validation import check_choice

TEMPERATURE = 1.5
SAMPLES = 10_000
_NOISE_GENERATORS = {"mc": draw_mc_noise, "sobol": draw_sobol_noise}
_LOG_ZERO = -1e30  # replaces a loc of -inf, whose gradient would be NaN


class SamplingOptions(NamedTuple):
    """The options of all ops. `backend` is ignored here, and accepted for parity with `functional`."""

    temperature: float | Tensor = TEMPERATURE
    samples: int = SAMPLES
    estimator: str = "mc"
    shared_noise: bool = False
    seed: int | Tensor | None = None
    row_ids: Tensor | None = None
    backend: str = "reference"
    distribution: str = "normal"


def sample_logits(loc: Tensor, diag: Tensor | None, factors: Tensor | None = None, **options: Any) -> Tensor:
    """Sample u / τ, where u = loc + diag ⊙ ε_C + factors @ ε_R (Eq. 6).

    Args:
        loc, diag, factors: The logit distribution: [B, C], [B, C] or None, and [B, C, R] or None.
        options: The fields of `SamplingOptions`.

    Returns:
        The samples, [B, C, S].

    Example:
        >>> sample_logits(torch.zeros(2, 3), torch.ones(2, 3), samples=100, seed=0).shape
        torch.Size([2, 3, 100])
    """
    temperature, samples, estimator, shared_noise, seed, row_ids, _, distribution = SamplingOptions(**options)
    check_choice("estimator", estimator, _NOISE_GENERATORS)
    check_choice("distribution", distribution, DISTRIBUTIONS)
    loc, diag, factors = _promote_inputs(loc, diag, factors)
    batch_size, class_count, rank = factors.shape
    if shared_noise:
        row_ids = torch.zeros(1, dtype=torch.int64, device=loc.device)
    elif row_ids is None:
        row_ids = torch.arange(batch_size, device=loc.device)
    draw_noise, seed = _NOISE_GENERATORS[estimator], make_seed_tensor(seed, loc.device)
    u = loc[..., None]
    if diag is not None:
        class_channels = slice(rank, rank + class_count)
        u = u + diag[..., None] * draw_noise(seed, row_ids, class_channels, int(samples), loc.dtype, distribution)
    with torch.autocast("cpu" if loc.is_meta else loc.device.type, enabled=False):
        u = u + factors @ draw_noise(seed, row_ids, slice(0, rank), int(samples), loc.dtype)
    return u / (temperature.reshape(()) if isinstance(temperature, Tensor) else temperature)


def _mask_inputs(
    mask: Tensor, loc: Tensor, diag: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The inputs with zeros for the skipped rows or entries, so that a NaN there reaches no gradient."""
    loc, diag, factors = _promote_inputs(loc, diag, factors)
    return loc.where(mask, 0), None if diag is None else diag.where(mask, 0), factors.where(mask[..., None], 0)


def _promote_inputs(loc: Tensor, diag: Tensor | None, factors: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """The inputs in one dtype, float32 at least, and no factors as rank 0."""
    factors = loc.new_zeros(*loc.shape, 0) if factors is None else factors
    dtypes = (loc.dtype, factors.dtype, loc.dtype if diag is None else diag.dtype)
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    return loc.to(dtype), None if diag is None else diag.to(dtype), factors.to(dtype)


def mc_log_softmax(loc: Tensor, diag: Tensor | None, factors: Tensor | None = None, **options: Any) -> Tensor:
    """log mean softmax(u / τ), [B, C]. See `functional.mc_log_softmax`."""
    loc, diag, factors = _promote_inputs(loc, diag, factors)
    u = sample_logits(loc.clamp_min(_LOG_ZERO), diag, factors, **options)
    return u.log_softmax(dim=1).logsumexp(dim=2) - math.log(u.shape[2])


def mc_sigmoid_logits(loc: Tensor, diag: Tensor | None, factors: Tensor | None = None, **options: Any) -> Tensor:
    """The logit of mean sigmoid(u / τ), [B, C]. See `functional.mc_sigmoid_logits`."""
    if options.get("estimator") == "quadrature":
        sampling_options = SamplingOptions(**options)
        check_choice("distribution with estimator='quadrature'", sampling_options.distribution, ("normal",))
        loc, diag, factors = _promote_inputs(loc, diag, factors)
        diag = torch.zeros_like(loc) if diag is None else diag
        return quadrature_logits(loc, diag, factors, sampling_options.temperature)
    u = sample_logits(loc, diag, factors, **options)
    return F.logsigmoid(u).logsumexp(dim=2) - F.logsigmoid(-u).logsumexp(dim=2)


def mc_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **options: Any,
) -> Tensor:
    """-log of the mean softmax, not the mean of -log softmax. See `functional.mc_cross_entropy`."""
    if not target.is_floating_point():
        loc, diag, factors = _mask_inputs(target[:, None] != ignore_index, loc, diag, factors)
    log_probs = mc_log_softmax(loc, diag, factors, **options)
    return cross_entropy(log_probs, target, weight, ignore_index, reduction, label_smoothing)


def mc_binary_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """The binary cross-entropy of the mean sigmoid. See `functional.mc_binary_cross_entropy`."""
    if weight is not None and not weight.requires_grad:
        loc, diag, factors = _mask_inputs(weight != 0, loc, diag, factors)
    return binary_cross_entropy(mc_sigmoid_logits(loc, diag, factors, **options), target, weight, reduction)


def mc_joint_binary_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -1,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """-log of the mean product of a row's label probabilities. See `functional.mc_joint_binary_cross_entropy`."""
    mask = mask_ignored_labels(target, None if weight is None or weight.requires_grad else weight, ignore_index) != 0
    loc, diag, factors = _mask_inputs(mask, loc, diag, factors)
    u = sample_logits(loc.clamp(_LOG_ZERO, -_LOG_ZERO), diag, factors, **options)
    return joint_binary_cross_entropy(u, target, mask_ignored_labels(target, weight, ignore_index), reduction)


def mc_joint_cross_entropy(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **options: Any,
) -> Tensor:
    """-log of the mean product of a row's positions' probabilities. See `functional.mc_joint_cross_entropy`."""
    loc, diag, factors = _promote_inputs(loc, diag, factors)
    masses = compute_class_masses(target, loc, weight, ignore_index, label_smoothing)
    if not masses.requires_grad:
        loc, diag, factors = _mask_inputs((masses != 0).any(dim=2, keepdim=True), loc, diag, factors)
    u = sample_logits(*flatten_positions(loc.clamp_min(_LOG_ZERO), diag, factors), **options)
    log_probs = u.unflatten(1, loc.shape[1:]).log_softmax(dim=2)
    return reduce_joint_likelihoods((masses[..., None] * log_probs).sum(dim=(1, 2)), reduction)


def flatten_positions(
    loc: Tensor, diag: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Merge the axes P and C of [B, P, C] and [B, P, C, R], so that a row's positions share one low-rank sample."""
    return (
        loc.flatten(1, 2),
        None if diag is None else diag.flatten(1, 2),
        None if factors is None else factors.flatten(1, 2),
    )


def mc_softmax_variance(loc: Tensor, diag: Tensor | None, factors: Tensor | None = None, **options: Any) -> Tensor:
    """The variance of softmax(u / τ) over the samples, [B, C]. See `functional.mc_softmax_variance`."""
    loc, diag, factors = _promote_inputs(loc, diag, factors)
    probs = sample_logits(loc.clamp_min(_LOG_ZERO), diag, factors, **options).softmax(dim=1)
    # 1 - p has the variance of p. For the class of the largest loc it is the sum of the others, which does not round.
    is_top_class = (torch.arange(loc.shape[1], device=loc.device) == loc.argmax(dim=1, keepdim=True))[..., None]
    complement = probs.masked_fill(is_top_class, 0).sum(dim=1, keepdim=True)
    return _compute_sample_variance(torch.where(is_top_class, complement, probs))


def mc_sigmoid_variance(loc: Tensor, diag: Tensor | None, factors: Tensor | None = None, **options: Any) -> Tensor:
    """The variance of sigmoid(u / τ) over the samples, [B, C]. See `functional.mc_sigmoid_variance`."""
    u = sample_logits(loc, diag, factors, **options)
    return _compute_sample_variance(torch.where(loc[..., None] > 0, -u, u).sigmoid())  # σ(-u) has the same variance


def _compute_sample_variance(probs: Tensor) -> Tensor:
    """The mean squared deviation over the last axis. `Tensor.var` warns on an empty batch."""
    return (probs - probs.mean(dim=2, keepdim=True)).square().mean(dim=2)

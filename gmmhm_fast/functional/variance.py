"""The predictive variance, which keeps its relative precision for probabilities near 0 and near 1.

Only backend="reference" has a gradient: on the kernels, a backward pass through the result raises.
"""

from torch import Tensor

from gmmhm_fast import reference
from gmmhm_fast.functional import checks, ops
from gmmhm_fast.functional.arguments import make_kernel_arguments, validate_and_select_backend
from gmmhm_fast.reference.monte_carlo import SAMPLES, TEMPERATURE, SamplingOptions


def mc_softmax_variance(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None = None,
    *,
    temperature: float | Tensor = TEMPERATURE,
    samples: int = SAMPLES,
    estimator: str = "mc",
    distribution: str = "normal",
    shared_noise: bool = False,
    seed: int | Tensor | None = None,
    row_ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute the variance of softmax(u / τ) over the samples that `mc_log_softmax` averages for the same options.

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc" or "sobol".
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        Each probability's mean squared deviation, [B, C]. It has a gradient only with backend="reference".

    Example:
        >>> variance = mc_softmax_variance(torch.randn(16, 3), torch.ones(16, 3), samples=1000)
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SOFTMAX_ESTIMATORS)
    if backend == "reference":
        return reference.mc_softmax_variance(loc, diag, factors, **options._asdict())
    return ops.call_op("softmax_variance", make_kernel_arguments(loc, diag, factors, options), backend)


def mc_sigmoid_variance(
    loc: Tensor,
    diag: Tensor | None,
    factors: Tensor | None = None,
    *,
    temperature: float | Tensor = TEMPERATURE,
    samples: int = SAMPLES,
    estimator: str = "mc",
    distribution: str = "normal",
    shared_noise: bool = False,
    seed: int | Tensor | None = None,
    row_ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute the variance of sigmoid(u / τ) over the samples that `mc_sigmoid_logits` averages for the same options.

    Args:
        loc: The mean of the logits, [B, C].
        diag: The scale of each logit's independent noise, [B, C], or None.
        factors: The loadings of the low-rank noise, [B, C, R], or None.
        temperature: τ, a positive number or a one-element tensor.
        samples: S, the number of samples.
        estimator: "mc" or "sobol".
        distribution: Of ε_C: "normal", "logistic" or "gumbel".
        shared_noise: Whether all rows use the same noise.
        seed: An int or an int64 tensor. None draws one from torch's generator.
        row_ids: Integers [B], which select each row's noise stream. None is 0 to B - 1.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        Each probability's mean squared deviation, [B, C]. It has a gradient only with backend="reference".

    Example:
        >>> variance = mc_sigmoid_variance(torch.randn(16, 3), torch.ones(16, 3), samples=1000)
    """
    options = SamplingOptions(temperature, samples, estimator, shared_noise, seed, row_ids, backend, distribution)
    backend = validate_and_select_backend(loc, diag, factors, options, checks.SOFTMAX_ESTIMATORS)
    if backend == "reference":
        return reference.mc_sigmoid_variance(loc, diag, factors, **options._asdict())
    return ops.call_op("sigmoid_variance", make_kernel_arguments(loc, diag, factors, options), backend)

"""`NoiseSampler`: the temperature and the sampling options of a head, and its calls of the Monte Carlo ops."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gmmhm_fast import functional as GF
from gmmhm_fast.backends.registry import list_backend_names
from gmmhm_fast.functional import checks
from gmmhm_fast.labels.task import IGNORE_INDEX, Task
from gmmhm_fast.nn import onnx_ops
from gmmhm_fast.nn.head import to_count
from gmmhm_fast.nn.loss_inputs import LossInputs
from gmmhm_fast.reference.monte_carlo import SAMPLES, TEMPERATURE
from gmmhm_fast.reference.noise import DISTRIBUTIONS
from gmmhm_fast.utils.validation import check_choice

EVAL_SEED = 0


class Gaussian(NamedTuple):
    """u = loc + diag ⊙ ε_C + factors @ ε_R. The fields are the first three arguments of every op."""

    loc: Tensor  # [N, C]
    diag: Tensor | None  # [N, C]
    factors: Tensor  # [N, C, R]


def distribute_row_losses(row_losses: Tensor, valid_mask: Tensor) -> Tensor:
    """Divide joint losses [B] equally among the labels in `valid_mask` [B, L], so that each reduction applies."""
    return (row_losses / valid_mask.sum(dim=1).clamp_min(1))[:, None] * valid_mask


def _resolve_temperature(temperature: float | None, bounds: tuple[float, float] | None) -> float:
    """Validate both arguments, and return the initial τ."""
    match bounds:
        case None:
            minimum, maximum = 0.0, math.inf
        case (minimum, maximum) if 0 < minimum < maximum < math.inf:
            pass
        case _:
            raise ValueError(f"temperature_bounds must be (minimum, maximum), both positive, not {bounds!r}")
    if temperature is None:
        return TEMPERATURE if minimum < TEMPERATURE < maximum else (minimum + maximum) / 2
    if not isinstance(temperature, (float, int)) or not minimum < temperature < maximum:
        raise ValueError(f"temperature must be a number between {minimum} and {maximum}, not {temperature!r}")
    return temperature


class NoiseSampler(nn.Module):
    """Averages the link function of `task` over a `Gaussian`. A subclass registers `temperature_logit`.

    Args:
        task: Selects the link function.
        temperature: τ, or the initial value of a learned τ. None is 1.5, or the middle of bounds that exclude 1.5.
        temperature_bounds: (minimum, maximum): learn τ in this interval.
        samples: S in training mode.
        eval_samples: S in evaluation mode; None selects `samples`.
        joint_likelihood: Multi-label only: the loss is that of all of a row's findings together.
        estimator, distribution, shared_noise, backend: As for the ops. Evaluation mode always uses shared noise and a
            fixed seed. With "quadrature", the joint likelihood and the variance use Sobol points.
    """

    temperature_logit: nn.Parameter
    applies_temperature = True  # False if the head passes distributions of u / τ

    def __init__(
        self,
        task: Task,
        *,
        temperature: float | None = None,
        temperature_bounds: tuple[float, float] | None = None,
        samples: int = SAMPLES,
        eval_samples: int | None = None,
        joint_likelihood: bool = False,
        estimator: str = "mc",
        distribution: str = "normal",
        shared_noise: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.samples = to_count("samples", samples)
        self.eval_samples = self.samples if eval_samples is None else to_count("eval_samples", eval_samples)
        check_choice("distribution", distribution, DISTRIBUTIONS)
        has_quadrature = task.multilabel and distribution == "normal"
        check_choice("estimator", estimator, checks.SIGMOID_ESTIMATORS if has_quadrature else checks.SOFTMAX_ESTIMATORS)
        check_choice("backend", backend, list_backend_names())
        if joint_likelihood and not task.multilabel:
            raise ValueError("joint_likelihood must be False for multi-class labels: it combines an image's findings")
        self.task, self.joint_likelihood, self.distribution = task, joint_likelihood, distribution
        self.estimator, self.shared_noise, self.backend = estimator, shared_noise, backend
        self.initial_temperature = _resolve_temperature(temperature, temperature_bounds)
        self.temperature_bounds = temperature_bounds

    @property
    def temperature(self) -> float | Tensor:
        if self.temperature_bounds is None:
            return self.initial_temperature
        minimum, maximum = self.temperature_bounds
        return minimum + (maximum - minimum) * self.temperature_logit.float().sigmoid()

    def reset_temperature(self) -> None:
        if self.temperature_bounds is not None:
            minimum, maximum = self.temperature_bounds
            odds = (self.initial_temperature - minimum) / (maximum - self.initial_temperature)
            nn.init.constant_(self.temperature_logit, math.log(odds))

    def get_op_options(
        self, seed: int | Tensor | None = None, index: Tensor | None = None, *, allow_quadrature: bool = True
    ) -> dict[str, Any]:
        """Return the ops' keyword arguments. In evaluation mode, results are deterministic and batch-independent."""
        return {
            "temperature": self.temperature if self.applies_temperature else 1.0,
            "samples": self.samples if self.training else self.eval_samples,
            "estimator": "sobol" if self.estimator == "quadrature" and not allow_quadrature else self.estimator,
            "distribution": self.distribution,
            "shared_noise": self.shared_noise or not self.training,
            "seed": EVAL_SEED if seed is None and not self.training else seed,
            "row_ids": index,
            "backend": self.backend,
        }

    def compute_logits(self, gaussian: Gaussian) -> Tensor:
        """Return the log of the mean softmax, or the logit of the mean sigmoid: [N, C]."""
        if onnx_ops.is_exporting():
            options = self._get_eval_options(allow_quadrature=True)
            return onnx_ops.compute_mean_logits(*gaussian, multilabel=self.task.multilabel, **options)
        return getattr(GF, self.task.logits_op_name)(*gaussian, **self.get_op_options())

    def compute_variance(self, gaussian: Gaussian) -> Tensor:
        """Return the variance [N, C] of each probability over the noise samples of evaluation mode."""
        return getattr(GF, self.task.variance_op_name)(*gaussian, **self._get_eval_options(allow_quadrature=False))

    def compute_losses(self, gaussian: Gaussian, inputs: LossInputs) -> Tensor:
        """Return each label's training loss: its own, or its part of the row's joint loss."""
        if not self.joint_likelihood:
            return self.compute_marginal_losses(gaussian, inputs)
        target, weight = inputs.criterion.reweight_binary_targets(inputs.target, inputs.valid_mask)
        options = self.get_op_options(inputs.seed, inputs.row_ids, allow_quadrature=False)
        row_losses = GF.mc_joint_binary_cross_entropy(*gaussian, target, weight=weight, reduction="none", **options)
        return distribute_row_losses(row_losses, inputs.valid_mask)

    def compute_marginal_losses(self, gaussian: Gaussian, inputs: LossInputs) -> Tensor:
        """Return each label's loss under the mean probabilities; 0 outside `inputs.valid_mask`."""
        criterion, options = inputs.criterion, self.get_op_options(inputs.seed, inputs.row_ids)
        if self.task.multilabel:
            target, weight = criterion.reweight_binary_targets(inputs.target, inputs.valid_mask)
            return GF.mc_binary_cross_entropy(*gaussian, target, weight=weight, reduction="none", **options)
        options |= {"weight": criterion.weight, "label_smoothing": criterion.label_smoothing, "reduction": "none"}
        if inputs.target.is_floating_point():
            return GF.mc_cross_entropy(*gaussian, inputs.target, **options) * inputs.valid_mask
        return GF.mc_cross_entropy(*gaussian, torch.where(inputs.valid_mask, inputs.target, IGNORE_INDEX), **options)

    def _get_eval_options(self, allow_quadrature: bool) -> dict[str, Any]:
        options = self.get_op_options(EVAL_SEED, allow_quadrature=allow_quadrature)
        return options | {"samples": self.eval_samples, "shared_noise": True}

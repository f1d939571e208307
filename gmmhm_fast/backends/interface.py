"""The interface of a Monte Carlo backend, which is a module with the functions of `Backend`.

Arguments are validated, contiguous and on one device; floats are float32; B·C is at least 1.

A *Jacobian* is float32 [B, C, 2 + R]: derivatives by loc, diag and the R factors, in that order. Each output
of the one-pass ops depends on its own row or entry alone, so one such tensor holds all of them, and the backward
pass is `apply_jacobian`. Skipped rows and entries are 0 in every output, for any inputs.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from gmmhm_fast.reference.noise import get_sobol_directions


class KernelArguments(NamedTuple):
    """A batch of Gaussian distributions over logits, and the sampling options."""

    loc: Tensor  # [B, C]
    diag: Tensor  # [B, C]
    factors: Tensor  # [B, C, R]; R may be 0
    seed: Tensor  # int64 scalar
    row_ids: Tensor | None  # int64 [B]; None is 0..B-1
    temperature: float
    samples: int
    sobol: bool
    shared_noise: bool  # every row draws row 0's noise
    distribution: str = "normal"  # of ε_C. With "none" it is not drawn, and `diag` holds zeros

    def get_sobol_directions(self) -> Tensor | None:
        if not self.sobol:
            return None
        _, class_count, rank = self.factors.shape
        return get_sobol_directions(self.loc.device, rank + (0 if self.distribution == "none" else class_count))

    def allocate_jacobian(self) -> Tensor:
        batch_size, class_count, rank = self.factors.shape
        return self.loc.new_empty(batch_size, class_count, 2 + rank)


class Backend(Protocol):
    def log_softmax(self, arguments: KernelArguments, active: Tensor | None) -> tuple[Tensor, Tensor]:
        """log mean softmax [B, C], and a residual [B, C] for `log_softmax_backward`.

        The residual holds the result's float32 rounding error, which is 1e-3 near -1e4 and would otherwise be
        the gradient's relative error. Rows where `active` (bool [B]) is false are skipped.
        """

    def log_softmax_backward(
        self, arguments: KernelArguments, active: Tensor | None, log_probs: Tensor, residual: Tensor, upstream: Tensor
    ) -> Tensor:
        """The gradient of Σ upstream · log_probs, packed as a Jacobian. It regenerates the noise."""

    def cross_entropy(
        self,
        arguments: KernelArguments,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        compute_jacobian: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The loss ([B] or a scalar) and, with `compute_jacobian`, its Jacobian, weighted and reduced.

        `target` is int64 [B] and `weight` [C]. Ignored rows and rows of weight 0 are skipped. An empty mean
        is 0. A target out of range is an IndexError, or on CUDA a device-side assertion.
        """

    def sigmoid_logits(self, arguments: KernelArguments, compute_jacobian: bool) -> tuple[Tensor, Tensor | None]:
        """The logit of the mean sigmoid [B, C] and, with `compute_jacobian`, its Jacobian."""

    def binary_cross_entropy(
        self, arguments: KernelArguments, target: Tensor, weight: Tensor | None, reduction: str, compute_jacobian: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The loss ([B, C] or a scalar) and, with `compute_jacobian`, its Jacobian, weighted and reduced.

        `target` and `weight` are [B, C]. Entries of weight 0 are skipped. The mean divides by B·C.
        """

    def joint_binary_cross_entropy(
        self, arguments: KernelArguments, target: Tensor, weight: Tensor, reduction: str, compute_jacobian: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The loss ([B] or a scalar) and, with `compute_jacobian`, its Jacobian, reduced.

        `target` and `weight` are [B, C]. Entries of weight 0 are skipped. The mean divides by B.
        """

    def joint_cross_entropy(
        self, arguments: KernelArguments, masses: Tensor, reduction: str, compute_jacobian: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`joint_binary_cross_entropy` for rows of P positions, each with a softmax over K classes, where C = P·K.

        `masses` [B, P, K] are the exponents of the probabilities. Positions whose masses are all 0 are skipped.
        """

    def softmax_variance(self, arguments: KernelArguments) -> tuple[Tensor, None]:
        """The variance of the softmax over the samples, [B, C], and no Jacobian."""

    def sigmoid_variance(self, arguments: KernelArguments) -> tuple[Tensor, None]:
        """The variance of the sigmoid over the samples, [B, C], and no Jacobian."""

    def quadrature_logits(self, arguments: KernelArguments, compute_jacobian: bool) -> tuple[Tensor, Tensor | None]:
        """`sigmoid_logits` by quadrature. It reads the Gaussians and the temperature, and no seed."""

    def quadrature_binary_cross_entropy(
        self, arguments: KernelArguments, target: Tensor, weight: Tensor | None, reduction: str, compute_jacobian: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`binary_cross_entropy` by quadrature."""

    def apply_jacobian(self, jacobian: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Contiguous gradients of loc, diag and factors. `upstream` is a scalar, [B] or [B, C], of any strides."""


def apply_jacobian(jacobian: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`Backend.apply_jacobian` in torch ops, which `torch.compile` fuses with the following ops."""
    if upstream.dim() == 1:
        upstream = upstream[:, None]
    return jacobian[..., 0] * upstream, jacobian[..., 1] * upstream, jacobian[..., 2:] * upstream[..., None]

"""The Monte Carlo losses as one would write them for speed in eager PyTorch, `torch.compile` and JAX.

The peers use their library's own generator, average probabilities without guarding against underflow, and average
only the target's probability. They run on whatever device the inputs are on.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gmmhm_fast.reference.monte_carlo import SAMPLES, TEMPERATURE

Step = Callable[[], Any]


class Workload(NamedTuple):
    """One loss to time. The target is classes [B] for the softmax, and labels [B, C] for the sigmoid."""

    loc: Tensor
    diag: Tensor
    factors: Tensor
    target: Tensor
    samples: int = SAMPLES
    shared_noise: bool = False
    gradient: bool = True

    def get_noise_shapes(self, samples_last: bool) -> list[tuple[int, ...]]:
        """The shapes of ε_C and ε_R. Shared noise has no batch axis, so the factors' product is one large matmul."""
        batch, classes, rank = self.factors.shape
        rows = () if self.shared_noise else (batch,)
        return [(*rows, n, self.samples) if samples_last else (*rows, self.samples, n) for n in (classes, rank)]


def compute_torch_loss(
    samples_last: bool,
    loc: Tensor,
    diag: Tensor,
    factors: Tensor,
    target: Tensor,
    class_noise: Tensor,
    low_rank_noise: Tensor,
) -> Tensor:
    """The loss on logits laid out as [B, C, S] or [B, S, C]."""
    loc, diag, factors = loc / TEMPERATURE, diag / TEMPERATURE, factors / TEMPERATURE
    class_axis, sample_axis = (1, 2) if samples_last else (2, 1)
    u = torch.addcmul(loc.unsqueeze(sample_axis), diag.unsqueeze(sample_axis), class_noise)
    u = u + (factors @ low_rank_noise if samples_last else low_rank_noise @ factors.mT)
    if target.dim() == 2:
        p = u.sigmoid().mean(sample_axis)
        return -(target * p.log() + (1 - target) * (-p).log1p()).mean()
    return -u.softmax(class_axis).take_along_dim(target[:, None, None], class_axis).mean(sample_axis).log().mean()


def make_torch_step(workload: Workload, samples_last: bool, compiled: str | None = None) -> Step:
    """`compiled` is None for eager, "all", or "loss" to leave the noise to eager's generator."""
    leaves = [tensor.detach().requires_grad_(workload.gradient) for tensor in workload[:3]]
    shapes, tensor_options = (
        workload.get_noise_shapes(samples_last),
        {"dtype": workload.loc.dtype, "device": workload.loc.device},
    )
    loss = partial(compute_torch_loss, samples_last)

    def sample_and_compute_loss(*inputs: Tensor) -> Tensor:
        return loss(*inputs, *[torch.randn(shape, **tensor_options) for shape in shapes])

    if compiled:
        torch.compiler.reset()  # otherwise a few shapes exhaust the recompilation limit
    if compiled == "loss":
        loss = torch.compile(loss, fullgraph=True, dynamic=False)
    forward = (
        torch.compile(sample_and_compute_loss, fullgraph=True, dynamic=False)
        if compiled == "all"
        else sample_and_compute_loss
    )

    def step() -> Any:
        value = forward(*leaves, workload.target)
        return (value, *torch.autograd.grad(value, leaves)) if workload.gradient else (value,)

    return step


def make_jax_step(workload: Workload, samples_last: bool, generator: str) -> Step:
    """`jit` of `value_and_grad`. Like torch's steps, it waits for the CPU and not for a GPU."""
    import jax
    import jax.numpy as jnp

    class_axis, sample_axis = (1, 2) if samples_last else (2, 1)
    class_noise_shape, low_rank_shape = workload.get_noise_shapes(samples_last)

    def loss(gaussians: Any, target: Any, keys: Any) -> Any:
        loc, diag, factors = (array / TEMPERATURE for array in gaussians)
        class_noise = jax.random.normal(keys[0], class_noise_shape, loc.dtype)
        low_rank_noise = jax.random.normal(keys[1], low_rank_shape, loc.dtype)
        u = jnp.expand_dims(loc, sample_axis) + jnp.expand_dims(diag, sample_axis) * class_noise
        u = u + (factors @ low_rank_noise if samples_last else low_rank_noise @ factors.mT)
        if target.ndim == 2:
            p = jax.nn.sigmoid(u).mean(sample_axis)
            return -(target * jnp.log(p) + (1 - target) * jnp.log1p(-p)).mean()
        target_probs = jnp.take_along_axis(jax.nn.softmax(u, class_axis), target[:, None, None], class_axis)
        return -jnp.log(target_probs.mean(sample_axis)).mean()

    @jax.jit
    def run(gaussians: Any, target: Any, key: Any) -> Any:
        keys = jax.random.split(key)
        if not workload.gradient:
            return (loss(gaussians, target, keys),)
        value, gradients = jax.value_and_grad(loss)(gaussians, target, keys)
        return value, *gradients

    target = workload.target if workload.target.is_floating_point() else workload.target.int()
    *gaussians, target = [jnp.from_dlpack(tensor.detach().clone()) for tensor in (*workload[:3], target)]
    key = jax.random.key(0, impl=generator)
    step = partial(run, gaussians, target, key)
    return step if workload.loc.is_cuda else lambda: jax.block_until_ready(step())


# Each makes a step, which returns the loss and then any gradients. A step's first call compiles.
PEERS: dict[str, Callable[[Workload], Step]] = {}
for layout, samples_last in (("BSC", False), ("BCS", True)):
    PEERS[f"eager {layout}"] = partial(make_torch_step, samples_last=samples_last)
    PEERS[f"compile {layout}"] = partial(make_torch_step, samples_last=samples_last, compiled="all")
    PEERS[f"compile {layout}, eager noise"] = partial(make_torch_step, samples_last=samples_last, compiled="loss")
    for name in ("threefry2x32", "rbg") if find_spec("jax") else ():
        PEERS[f"jax {layout}, {name}"] = partial(make_jax_step, samples_last=samples_last, generator=name)

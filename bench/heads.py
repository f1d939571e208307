"""Time and peak memory of the heads' loss and gradients on the CPU, beside eager and compiled PyTorch.

`python -m bench.heads [OUT.json]` writes bench/results/cpu_heads.json by default, and prints a Markdown table. Times
are CPU time on one thread. Every form uses the head's own layers, estimator and sample count. A peer draws plain
samples in each step, and gets Sobol points at no cost. Peak memory is the increase of the resident set in one step,
parameter gradients included, and needs Linux. It exits with 1 if a case misses its goal.
"""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.measure import measure_peak_megabytes
from bench.op_variants import MIN_RATIO, compile_peer, measure_milliseconds, run_benchmark
from gmmhm_fast import reference
from gmmhm_fast.nn import BatchEnsembleHead, HeteroscedasticHead, HetSNGPHead, HetXLHead, SegmentationHead
from gmmhm_fast.nn.sampler import Gaussian

SEED = 1
COLUMNS = {
    "fused_ms": "gmmhm-fast",
    "eager_ms": "Eager",
    "compiled_ms": "`torch.compile`",
    "ratio": "Ratio",
    "layers_ms": "Layers alone",
    "feature_space_ms": "edward2's form",
    "fused_mb": "Peak MB",
    "eager_mb": "Eager's",
}


class Case(NamedTuple):
    head: str
    shape: tuple[int, ...]  # of the features
    class_count: int
    multilabel: bool = False


HEAD_FACTORIES: dict[str, Callable[..., HeteroscedasticHead]] = {
    "HetXLHead": HetXLHead,
    "SegmentationHead": SegmentationHead,
    "HetSNGPHead": HetSNGPHead,
    "BatchEnsembleHead": partial(BatchEnsembleHead, ensemble_size=4),
}
CASES = (
    Case("HetXLHead", (64, 128), 14, multilabel=True),
    Case("HetXLHead", (64, 128), 100),
    Case("HetXLHead", (4, 2048), 21_843),
    Case("SegmentationHead", (8, 32, 128, 128), 1, multilabel=True),
    Case("SegmentationHead", (8, 32, 128, 128), 4),
    Case("HetSNGPHead", (64, 128), 10),
    Case("BatchEnsembleHead", (16, 4, 128), 10),
)


def run_layers(head: HeteroscedasticHead, features: Tensor) -> Gaussian:
    """The head's layers as `loss` runs them, with one row per noise sample set."""
    if not isinstance(head, SegmentationHead):
        return head._compute_gaussian(features.flatten(0, -2))
    loc, _, factors = head._compute_gaussian(head._to_sequences(features))
    return Gaussian(loc.flatten(1), None, factors.flatten(1, 2))


def compute_sampled_loss(head: HeteroscedasticHead, gaussian: Gaussian, target: Tensor, noise: Tensor) -> Tensor:
    """The head's loss on logits [B, C, S], as edward2 computes it: not in log space. `noise` is ε_R, then any ε_C."""
    loc, diag, factors = gaussian
    scale, rank = 1 / head.noise.temperature if head.noise.applies_temperature else 1.0, factors.shape[2]
    logits = torch.baddbmm(loc[..., None], factors, noise[:, :rank], beta=scale, alpha=scale)
    if diag is not None:
        logits = torch.addcmul(logits, scale * diag[..., None], noise[:, rank:])
    if not isinstance(head, SegmentationHead):
        return compute_marginal_loss(head, logits, target)
    if head.multilabel:
        log_probs = F.logsigmoid(logits * (2 * target.flatten(2).mT.flatten(1)[..., None] - 1))
    else:
        classes = target.flatten(1)[..., None, None].expand(-1, -1, 1, noise.shape[2])
        log_probs = logits.unflatten(1, (-1, head.num_classes)).log_softmax(dim=2).gather(2, classes)[:, :, 0]
    return (math.log(noise.shape[2]) - log_probs.sum(dim=1).logsumexp(dim=1)).sum() / target.numel()


def compute_marginal_loss(head: HeteroscedasticHead, logits: Tensor, target: Tensor) -> Tensor:
    if head.multilabel:
        return F.binary_cross_entropy(logits.sigmoid().mean(dim=2), target)
    return -logits.softmax(dim=1).take_along_dim(target.view(-1, 1, 1), 1).mean(dim=2).log().mean()


def compute_feature_space_loss(head: HeteroscedasticHead, features: Tensor, target: Tensor, noise: Tensor) -> Tensor:
    """edward2's form of HET-XL: the classifier runs on every sample of the features."""
    _, scale, factors = head.noise(features, features)
    samples = features[:, None] + noise.mT @ torch.cat([factors, scale[..., None]], dim=2).mT
    return compute_marginal_loss(head, (head.classifier(samples) / head.noise.temperature).mT, target)


def make_noise_source(head: HeteroscedasticHead, gaussian: Gaussian) -> Callable[[], Tensor]:
    row_count, class_count, rank = gaussian.factors.shape
    if head.noise.estimator == "mc":
        return partial(torch.randn, row_count, rank + class_count, head.noise.samples)
    identity = torch.eye(rank).expand(row_count, rank, rank)
    options = {"temperature": 1.0, "samples": head.noise.samples, "estimator": "sobol", "seed": SEED}
    points = reference.sample_logits(torch.zeros(row_count, rank), None, identity, **options)
    return lambda: points


def measure_case(case: Case, include_compiled: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    is_dense = case.head == "SegmentationHead"
    head = HEAD_FACTORIES[case.head](case.shape[1 if is_dense else -1], case.class_count, multilabel=case.multilabel)
    features = torch.randn(case.shape, requires_grad=True)
    if case.multilabel:
        target = torch.randint(2, (case.shape[0], case.class_count, *case.shape[2:])).float()
    else:
        target = torch.randint(case.class_count, (case.shape[0], *case.shape[2:]) if is_dense else case.shape[:-1])
    leaves = [features, *head.parameters()]
    gaussian = run_layers(head, features)
    draw_noise = make_noise_source(head, gaussian)
    upstream = [torch.randn(tensor.shape) for tensor in gaussian if tensor is not None]

    def run_fused_step() -> Any:
        return torch.autograd.grad(head.loss(features, target, seed=SEED), leaves)

    def run_peer_step(compute: Callable[..., Tensor] = compute_sampled_loss) -> Any:
        return torch.autograd.grad(compute(head, run_layers(head, features), target, draw_noise()), leaves)

    def run_layers_step() -> Any:
        return torch.autograd.grad([x for x in run_layers(head, features) if x is not None], leaves, upstream)

    if head.noise.estimator == "sobol":  # the peer has the same points
        torch.testing.assert_close(run_peer_step()[0], run_fused_step()[0], rtol=0.01, atol=1e-4)
    result: dict[str, Any] = {"fused_ms": measure_milliseconds(run_fused_step)}
    result["eager_ms"] = measure_milliseconds(run_peer_step)
    if include_compiled:
        result["compiled_ms"] = measure_milliseconds(partial(run_peer_step, compile_peer(compute_sampled_loss)))
    result["ratio"] = round(min(result["eager_ms"], result.get("compiled_ms", math.inf)) / result["fused_ms"], 1)
    result["layers_ms"] = measure_milliseconds(run_layers_step)
    result |= {"fused_mb": measure_peak_megabytes(run_fused_step), "eager_mb": measure_peak_megabytes(run_peer_step)}
    if isinstance(head, HetXLHead):  # timed once, since it takes tens of seconds at 21,843 classes
        start_time = time.process_time()
        torch.autograd.grad(compute_feature_space_loss(head, features, target, draw_noise()), leaves)
        result["feature_space_ms"] = round(1000 * (time.process_time() - start_time))
    return case._asdict() | result | {"samples": head.noise.samples, "meets_goal": result["ratio"] >= MIN_RATIO}


def describe_case(result: dict[str, Any]) -> dict[str, str]:
    return {
        "Head": f"`{result['head']}`, {'sigmoid' if result['multilabel'] else 'softmax'}",
        "Features": ", ".join(map(str, result["shape"])),
        "C": f"{result['class_count']:,}",
        "S": f"{result['samples']:,}",
    }


if __name__ == "__main__":
    sys.exit(run_benchmark("cpu_heads.json", CASES, measure_case, describe_case, COLUMNS))

"""The joint losses, the variances, logistic and Gumbel noise, and `diag=None` on the CPU, beside PyTorch.

`python -m bench.op_variants [OUT.json]` writes bench/results/cpu_op_variants.json by default, and prints a Markdown
table. Times are CPU time on one thread. It exits with 1 if a case misses its goal.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.measure import disable_malloc_trimming
from bench.peers import Step
from gmmhm_fast import _C
from gmmhm_fast import functional as GF
from gmmhm_fast.backends import cpu
from gmmhm_fast.backends.interface import KernelArguments
from gmmhm_fast.diagnostics.kernel_parity import JOINT_OP, JOINT_SOFTMAX_OP, VARIANCE_OPS, make_random_inputs
from gmmhm_fast.reference.monte_carlo import TEMPERATURE

MIN_RATIO = 15  # of the fastest peer's time to ours
MIN_MATMUL_RANK = 50  # from which the matrix products are timed alone
MEASUREMENT_SECONDS = 0.3
COLUMNS = {
    "fused_ms": "gmmhm-fast",
    "eager_ms": "Eager",
    "compiled_ms": "`torch.compile`",
    "ratio": "Ratio",
    "noise_ms": "Noise alone",
    "matmul_ms": "Matmuls alone",
}


class Case(NamedTuple):
    op: str
    shape: tuple[int, int, int]  # B, C, R
    samples: int
    noise: str = "normal"  # a distribution, or "none" for diag=None
    shared_noise: bool = False
    position_count: int = 1  # P, for JOINT_SOFTMAX_OP


CASES = (
    Case("mc_binary_cross_entropy", (64, 14, 4), 10_000),  # relates this machine to that of the other tables
    Case(JOINT_OP, (64, 14, 4), 10_000),
    Case(JOINT_OP, (64, 14, 4), 10_000, shared_noise=True),
    Case(JOINT_OP, (4, 16_384, 10), 256, "none"),
    Case(JOINT_SOFTMAX_OP, (16, 3, 2), 1000, position_count=32),
    Case(JOINT_SOFTMAX_OP, (2, 21, 10), 64, "none", position_count=4096),
    Case("mc_softmax_variance", (16, 3, 2), 10_000),
    Case("mc_softmax_variance", (8, 1000, 15), 2000),
    Case("mc_sigmoid_variance", (64, 14, 4), 10_000),
    Case("mc_sigmoid_variance", (8, 1000, 15), 2000),
    Case("mc_cross_entropy", (16, 3, 0), 10_000, "logistic"),
    Case("mc_cross_entropy", (8, 1000, 0), 2000, "logistic"),
    Case("mc_cross_entropy", (16, 3, 0), 10_000, "gumbel"),
    Case("mc_cross_entropy", (8, 1000, 0), 2000, "gumbel"),
    Case("mc_cross_entropy", (64, 10, 3), 10_000, "none"),
    Case("mc_cross_entropy", (1, 21_843, 50), 1000, "none"),
    Case("mc_binary_cross_entropy", (1, 21_843, 50), 1000, "none"),
)


def compute_peer(case: Case, samples_last: bool, inputs: list[Tensor], raw_noise: list[Tensor]) -> Tensor:
    """The op on logits laid out as [B, C, S] or [B, S, C]. `raw_noise` is ε_R, then ε_C or its uniform values."""
    class_axis, sample_axis = (1, 2) if samples_last else (2, 1)
    loc, diag, factors = (tensor / TEMPERATURE for tensor in inputs[:3])
    if case.op == JOINT_SOFTMAX_OP:
        loc, diag, factors = (tensor.flatten(1, 2) for tensor in (loc, diag, factors))
    u = loc.unsqueeze(sample_axis)
    if case.noise != "none":
        eps = raw_noise[1]
        if case.noise != "normal":
            eps = eps.logit(1e-7) if case.noise == "logistic" else -(-eps.log()).log()
        u = torch.addcmul(u, diag.unsqueeze(sample_axis), eps)
    if case.shape[2]:
        low_rank_noise = raw_noise[0].expand(len(u), -1, -1)
        u = torch.baddbmm(u, factors, low_rank_noise) if samples_last else torch.baddbmm(u, low_rank_noise, factors.mT)
    if case.op == JOINT_SOFTMAX_OP:
        log_probs = u.unflatten(class_axis, inputs[0].shape[1:]).log_softmax(class_axis + 1)
        classes = inputs[3][..., None, None] if samples_last else inputs[3][:, None, :, None]
        return -log_probs.take_along_dim(classes, class_axis + 1).sum((class_axis, class_axis + 1)).logsumexp(1).mean()
    if case.op == JOINT_OP:
        target = inputs[3].unsqueeze(sample_axis).expand_as(u)
        return -(-F.binary_cross_entropy_with_logits(u, target, reduction="none").sum(class_axis)).logsumexp(1).mean()
    probs = u.softmax(class_axis) if case.op in ("mc_cross_entropy", "mc_softmax_variance") else u.sigmoid()
    if case.op in VARIANCE_OPS:
        return (probs - probs.mean(sample_axis, keepdim=True)).square().mean(sample_axis)
    if case.op == "mc_cross_entropy":
        return -probs.take_along_dim(inputs[3][:, None, None], class_axis).mean(sample_axis).log().mean()
    return F.binary_cross_entropy(probs.mean(sample_axis), inputs[3])


def make_step(case: Case, function: Callable[[list[Tensor]], Tensor]) -> Step:
    """`function` of the case's inputs, and for a loss its gradients."""
    inputs = make_random_inputs(case.op, *case.shape, position_count=case.position_count)
    if case.op in VARIANCE_OPS:
        return partial(function, inputs)
    leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
    return lambda: torch.autograd.grad(function(inputs), leaves, allow_unused=True)


def run_fused_op(case: Case, inputs: list[Tensor]) -> Tensor:
    diag, distribution = (None, "normal") if case.noise == "none" else (inputs[1], case.noise)
    options = {"samples": case.samples, "distribution": distribution, "shared_noise": case.shared_noise}
    return getattr(GF, case.op)(inputs[0], diag, *inputs[2:], **options)


def compile_peer(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def make_peer_step(case: Case, samples_last: bool, is_compiled: bool) -> Step:
    """The compiled form leaves the noise to eager's generator, which is faster than Inductor's on the CPU."""
    batch_size, class_count, rank = case.shape
    batch_size, class_count = 1 if case.shared_noise else batch_size, class_count * case.position_count
    generators = [(torch.randn, rank)]
    if case.noise != "none":
        generators.append((torch.randn if case.noise == "normal" else torch.rand, class_count))
    compute = partial(compute_peer, case, samples_last)
    compute = compile_peer(compute) if is_compiled else compute

    def draw_noise() -> list[Tensor]:
        return [draw(batch_size, *((n, case.samples) if samples_last else (case.samples, n))) for draw, n in generators]

    return make_step(case, lambda inputs: compute(inputs, draw_noise()))


def make_noise_step(case: Case) -> Step:
    """The op's noise alone, through the same generator."""
    batch_size, class_count, rank = case.shape
    gaussians = make_random_inputs("mc_log_softmax", batch_size, class_count * case.position_count, rank)
    options = (TEMPERATURE, case.samples, False, case.shared_noise, case.noise)
    return partial(cpu.draw_noise, KernelArguments(*gaussians, torch.tensor(0), None, *options))


def make_matmul_step(case: Case) -> Step:
    """The logits' and the gradient's matrix products, into existing buffers."""
    batch_size, class_count, rank = case.shape
    factors, noise = torch.randn(batch_size, class_count, rank), torch.randn(batch_size, rank, case.samples)
    logits, gradient = torch.empty(batch_size, class_count, case.samples), torch.empty_like(factors)
    return lambda: torch.bmm(torch.bmm(factors, noise, out=logits), noise.mT, out=gradient)


def measure_milliseconds(step: Step) -> float:
    """The best CPU time of at least three calls, after one that compiles."""
    step()
    times: list[float] = []
    while len(times) < 3 or sum(times) < MEASUREMENT_SECONDS:
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return float(f"{min(times) * 1e3:.3g}")


def measure_case(case: Case, include_compiled: bool) -> dict[str, Any]:
    fused = measure_milliseconds(make_step(case, partial(run_fused_op, case)))
    eager = {layout: measure_milliseconds(make_peer_step(case, layout, False)) for layout in (True, False)}
    compiled = measure_milliseconds(make_peer_step(case, True, True)) if include_compiled else None
    matmul = measure_milliseconds(make_matmul_step(case)) if case.shape[2] >= MIN_MATMUL_RANK else None
    ratio = min(filter(None, (*eager.values(), compiled))) / fused
    return case._asdict() | {
        "fused_ms": fused,
        "eager_ms": min(eager.values()),
        "compiled_ms": compiled,
        "noise_ms": measure_milliseconds(make_noise_step(case)) if case.noise != "none" else None,
        "matmul_ms": matmul,
        "ratio": round(ratio, 1),
        "meets_goal": ratio >= MIN_RATIO,
    }


def describe_case(result: dict[str, Any]) -> dict[str, str]:
    batch_size, class_count, rank = result["shape"]
    positions = f"{result['position_count']} × " if result["op"] == JOINT_SOFTMAX_OP else ""
    return {
        "Op": f"`{result['op']}`",
        "ε_C": result["noise"] + ", shared" * result["shared_noise"],
        "B, C, R": f"{batch_size}, {positions}{class_count}, {rank}",
        "S": f"{result['samples']:,}",
    }


def run_benchmark(
    file_name: str,
    cases: Iterable[Any],
    measure: Callable[[Any, bool], dict[str, Any]],
    describe: Callable[[dict[str, Any]], dict[str, str]],
    columns: dict[str, str],
) -> int:
    """The command line of this module and of `bench.heads`. `columns` maps a result's keys to their titles."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path(__file__).parent / "results" / file_name)
    parser.add_argument("--no-compile", action="store_true", help="omit the torch.compile peer")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    disable_malloc_trimming()
    results = []
    for case in cases:
        results.append(result := measure(case, not arguments.no_compile))
        cells = describe(result)
        for key, title in columns.items():
            cells[title] = "" if result.get(key) is None else f"{result[key]:,g}" + "×" * (key == "ratio")
        if len(results) == 1:
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join(cells.values())} |", flush=True)
    machine = {
        "instruction_set": _C.get_instruction_set(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    arguments.output.write_text(json.dumps({"machine_info": machine, "benchmarks": results}, indent=1) + "\n")
    return not all(result["meets_goal"] for result in results)


if __name__ == "__main__":
    sys.exit(run_benchmark("cpu_op_variants.json", CASES, measure_case, describe_case, COLUMNS))
